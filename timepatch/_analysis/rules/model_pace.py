"""Findings that the model sets the pace, alone or together with the loader."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from timepatch._analysis.caveats import FEW_STEPS
from timepatch._analysis.findings import Finding
from timepatch._analysis.loops import Loop
from timepatch._analysis.predict.predictor import Predictor
from timepatch._analysis.predict.workload import Change, faster
from timepatch._analysis.rules.balance import (
    STANDS_OUT,
    STARVED,
    computing_calls,
    costliest_loading,
    evenly_matched,
    starved_share,
)
from timepatch._analysis.rules.rule import WORTH_TRYING, Context, Evidence, RuleResult
from timepatch._analysis.thresholds import MOSTLY
from timepatch._analysis.units import percent, seconds
from timepatch._tables.arrays import ratio, total

_WITH_INNER_CALLS = 1.05  # times its own cost: a layer's inner calls then need a mention


def compute_bound(context: Context) -> RuleResult | None:
    loop, predictor = context.loop, context.predictor
    costs = loop.costs(computing_calls(loop))
    computing = sum(costs.values())
    if len(loop.accelerators) > 1:  # they work side by side
        computing = min(computing, loop.step_time - loop.exposed_wait)
    share = min(ratio(computing, loop.step_time), 1.0)
    if not share >= MOSTLY or evenly_matched(loop):
        return None
    if (loop.workers and starved_share(loop) >= STARVED) or loop.lives_on_first_batches:
        return None  # the workers set the pace, however much of the step the model fills
    name, cost = next(iter(costs.items()))
    named = loop.calls.named(name)
    seen = Evidence(computing_share=share, time=cost, share=min(cost / loop.step_time, 1.0))
    is_whole_backward = (named & loop.calls.outermost(loop.calls.in_stage("backward"))).any()
    if (loop.environment.get("world_size") or 1) > 1 and is_whole_backward:
        return _one_long_wait(loop, name, seen) or _exchanging_gradients(name, seen)

    headline = f"Limited by the model: computing takes {percent(seen.computing_share)} of a step"
    if loop.device and loop.device_time >= MOSTLY * loop.step_time:
        headline = f"Limited by the device: the model takes {percent(share)} of a step there"
    message = f"{name} costs the most, {seconds(seen.time)} a step"
    seen.forward = loop.costs(named & loop.calls.in_stage("forward")).get(name)
    seen.backward = loop.costs(named & loop.calls.in_stage("backward")).get(name)
    if seen.forward is not None and seen.backward is not None:
        message += f" ({seconds(seen.forward)} forward, {seconds(seen.backward)} backward)"
    if sum(loop.costs(loop.calls.with_children(named)).values()) > _WITH_INNER_CALLS * cost:
        message += ", not counting the calls inside it"
    seen.stands_out = cost >= STANDS_OUT * computing
    saving = predictor.saving(faster(named if seen.stands_out else computing_calls(loop)))
    seen.saving_if_twice_as_fast = saving
    if seen.stands_out:
        headline += f", and {name} costs the most ({percent(seen.share)})."
        message += "."
    else:
        headline += f", spread over many layers; {name} costs the most, at {percent(seen.share)}."
        message += ", but no layer stands out."
    rates = context.rates
    if rates and rates.model and rates.is_normal and rates.model.time >= MOSTLY * loop.step_time:
        headline += " The model is simply large: it computes at a normal rate for this machine."
    message += _rule_out_loading(predictor, seen)
    finding = Finding("compute_bound", name, message, saving, evidence=vars(seen))
    return RuleResult(finding, None, headline, share, can_be_tuned=True)


def both_bound(context: Context) -> RuleResult | None:
    loop, predictor = context.loop, context.predictor
    if not evenly_matched(loop):
        return None
    (loading_name, loading_share), _ = costliest_loading(loop)
    faster_model = faster(computing_calls(loop))
    seen = Evidence(
        loading_time=loop.pace,
        main_time=loop.step_time - loop.exposed_wait,
        costliest_loading=loading_name if loading_share else None,
        costliest_computing=next(iter(loop.costs(computing_calls(loop)))),
        saving_from_model=predictor.saving(faster_model),
        saving_from_loading=predictor.saving(Change(loading=0.5)),
        saving_from_both=predictor.saving(replace(faster_model, loading=0.5)),
    )
    message = (
        f"The workers deliver a step's data every {seconds(seen.loading_time)} (most of all "
        f"{seen.costliest_loading or 'loading that is not timed'}), and the main process needs "
        f"{seconds(seen.main_time)} for it (most of all {seen.costliest_computing}). "
        "Either one would hold up the other, so both must get faster."
    )
    name = loading_name if seen.loading_time > seen.main_time else seen.costliest_computing
    return RuleResult(
        Finding("both_bound", name, message, seen.saving_from_both, evidence=vars(seen)),
        headline="Limited by both data loading and the model, which take about as long: "
        "speeding up one alone gains little.",
        share_explained=1.0,
        can_be_tuned=True,
    )


def _one_long_wait(loop: Loop, name: str, seen: Evidence) -> RuleResult | None:
    """A rank that hangs or dies holds the others up once, which says nothing of the exchange."""
    spent = loop.of_calls(loop.cost, loop.calls.named(name)) * loop.steady
    worst = np.argmax(spent)
    if loop.steady_steps < FEW_STEPS or spent[worst] < MOSTLY * total(spent):
        return None
    seen.slowest_step, seen.longest_time = int(loop.steps["step"][worst]), spent[worst]
    seen.stands_out = False
    message = (
        f"In step {seen.slowest_step:,} alone, rank {loop.rank} spent {seconds(seen.longest_time)} "
        "in backward but in no layer, where ranks wait for each other. Look for a rank that "
        "stalled or failed then."
    )
    finding = Finding("compute_bound", name, message, None, evidence=vars(seen))
    return RuleResult(finding, None, message, seen.computing_share)


def _exchanging_gradients(name: str, seen: Evidence) -> RuleResult:
    message = (
        f"{name} spends {seconds(seen.time)} a step in no layer. That is where ranks exchange "
        "gradients and wait for the slowest. With every rank's file loaded and no straggler found, "
        "suspect the exchange itself: the network, or the size of the gradients."
    )
    headline = (
        f"{percent(seen.share)} of a step is in backward but in no layer, which may be a wait for "
        "other ranks or the exchange of gradients."
    )
    finding = Finding("compute_bound", name, message, None, evidence=vars(seen))
    return RuleResult(finding, None, headline, seen.computing_share)


def _rule_out_loading(predictor: Predictor, seen: Evidence) -> str:
    loop = predictor.loop
    if not loop.batches_per_step or not predictor.knows_fetches:
        return ""
    free = seen.saving_if_loading_were_free = predictor.saving(Change(loading=0.0, transfer=0.0))
    if loop.workers:
        seen.workers_busy_share = min(loop.pace / loop.step_time, 1.0)
    if free >= WORTH_TRYING:
        return ""
    if not loop.workers and loop.accelerators:
        # The table shows a long wait for each batch, which needs explaining. A short one does not.
        if loop.wait < WORTH_TRYING * max(loop.step_time, loop.device_time):
            return ""
        return " The device has work queued while a batch loads, which hides that time."
    if not loop.workers:
        return " Loading is not the limit."
    who = "The worker keeps" if loop.workers == 1 else "The workers keep"
    busy = percent(seen.workers_busy_share)
    return f" {who} up (busy {busy} of the time), so loading is not the limit."
