"""Findings about an accelerator: not using it, waiting for it, and copying to it."""

from __future__ import annotations

import numpy as np

from timepatch._analysis.findings import Finding
from timepatch._analysis.predict.workload import faster
from timepatch._analysis.rules.balance import computing_calls, computing_time
from timepatch._analysis.rules.rule import WORTH_TRYING, Context, Evidence, RuleResult, gain
from timepatch._analysis.units import listed, percent, seconds
from timepatch._tables.arrays import ratio

_SYNC_SHARE = 0.1  # of a step; reading one loss from an idle device takes less
_EXPLAINED_BY_LAYERS = 0.7  # of the wait; the rest is small work that no timer covers
_COPY_SHARE = 0.2  # of a step; every job copies its batches, and most spend less on it

QUEUED_EARLIER = (
    "On an accelerator, a call that waits may be paying for work queued earlier, by another "
    "library too."
)


def accelerator_unused(context: Context) -> RuleResult | None:
    loop, devices = context.loop, context.loop.environment.get("devices")
    placed = loop.calls.in_stage("forward") & ~np.isnan(loop.calls.table["device"])
    if not devices or loop.accelerators or not placed.any():
        return None
    device, device_name = next(iter(devices.items()))
    name = next(iter(loop.calls.by_name(loop.calls.table["duration"], placed)), device)
    saving = context.predictor.saving(faster(computing_calls(loop), 0.0))
    seen = Evidence(
        time=computing_time(loop),
        device=device,
        device_name=device_name,
        saving_if_free=saving,
    )
    there = f"{seen.device} ({seen.device_name})" if seen.device_name else seen.device
    message = (
        f"{name} runs on the CPU, for {seconds(seen.time)} a step, while {there} is there unused. "
        f"Move the model and each batch with .to({seen.device!r}). That can save at most "
        f"{percent(saving)} of a step."
    )
    action = {"device": device}
    return RuleResult(
        Finding("accelerator_unused", name, message, saving, evidence=vars(seen), action=action),
        fix=f"{name} runs on the CPU while {device} is unused.",
    )


def sync_point(context: Context) -> RuleResult | None:
    loop, calls = context.loop, context.loop.calls
    syncs = calls.in_stage("sync") & calls.in_loop & loop.steady_calls
    spent = loop.mean_by_name(loop.self_time, syncs)
    waited = sum(spent.values())
    share = ratio(waited, loop.step_time)
    if not share >= _SYNC_SHARE:
        return None

    name = next(iter(spent))
    explained = ratio(loop.mean_of(calls.blocked, syncs), waited)
    if device := loop.device:
        untimed = loop.per_step(device.by_step(device.work * device.is_untimed))
        explained *= 1 - float(np.nan_to_num(ratio(untimed, loop.device_time)))
    seen = Evidence(
        time=waited,
        share=share,
        calls=round(loop.mean_of(calls.count, syncs)),
        share_explained_by_layers=explained if loop.device_time else None,
    )
    message = (
        f"The host waits for the device in {listed(list(spent), 2)} for {seconds(seen.time)} a "
        f"step ({percent(seen.share)}){f', in {seen.calls} calls' if seen.calls > 1 else ''}. "
    )
    if explained >= _EXPLAINED_BY_LAYERS:
        saving = seen.saving_if_free = context.predictor.saving(faster(calls.in_stage("sync"), 0.0))
        message += (
            "That pays for work queued earlier, which is charged to the layers that queued it. "
        )
        fix = f"Reading values back less often would {gain(saving)}."
        costs_little = "The device stays busy, so the wait itself costs little."
        message += fix if saving >= WORTH_TRYING else costs_little
        return RuleResult(Finding("sync_point", name, message, saving, evidence=vars(seen)), fix)
    if seen.share_explained_by_layers is None:
        measured = "No device time was measured"
    else:
        measured = f"Timed layers explain {percent(seen.share_explained_by_layers)} of it"
    message += f"{QUEUED_EARLIER} {measured}: look at what ran before it."
    return RuleResult(
        Finding("sync_point", name, message, None, evidence=vars(seen)),
        headline=f"Limited by the device: {percent(seen.share)} of a step is spent waiting for it "
        f"in {name}.",
        share_explained=share * (1 - explained),
    )


def slow_copy(context: Context) -> RuleResult | None:
    loop = context.loop
    copies = loop.calls.in_stage("to_device") & loop.calls.in_loop & ~loop.loading
    costs = loop.costs(copies)
    share = ratio(sum(costs.values()), loop.step_time)
    if not costs or not loop.accelerators:
        return None
    # A quick copy can cost much: the host waits for the device, which then has nothing queued.
    of_batches = copies & ~loop.calls.with_children(computing_calls(loop))
    if_free = context.predictor.saving(faster(of_batches, 0.0)) if loop.device else np.nan
    if not (share >= _COPY_SHARE or if_free >= _COPY_SHARE):
        return None

    name, saving = next(iter(costs)), context.predictor.saving(faster(copies))
    seen = Evidence(
        time=sum(costs.values()),
        share=share,
        saving_if_twice_as_fast=saving,
        saving_if_free=if_free,
    )
    action = {} if loop.settings.get("pin_memory") else {"pin_memory": True}
    action["non_blocking"] = True
    settings = listed([f"{setting}=True" for setting in action])
    fix = f"Try {settings}."
    message = (
        f"Copying to the device in {name} takes {seconds(seen.time)} a step "
        f"({percent(seen.share)}). "
    )
    if if_free >= share + WORTH_TRYING:
        saving = if_free
        message += "The host also waits there for all that it has queued, and the device then runs "
        message += f"out of work. Copies that cost nothing would {gain(if_free)}. "
        fix = f"Copies to the device hold the loop up: try {settings}."
    message += f"Try {settings}."
    headline = f"Limited by transfer: {percent(share)} of a step goes on copying to the device."
    return RuleResult(
        Finding("slow_transfer", name, message, saving, evidence=vars(seen), action=action),
        fix=fix,
        headline=headline if share >= _COPY_SHARE else None,
        share_explained=share,
        can_be_tuned="pin_memory" in action,
    )
