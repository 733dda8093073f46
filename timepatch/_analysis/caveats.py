"""Reasons to doubt a report's numbers."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator

import numpy as np

from timepatch._analysis.calls import Calls
from timepatch._analysis.condense import condense
from timepatch._analysis.detail import recorded_in_detail
from timepatch._analysis.ending import about_folder
from timepatch._analysis.loading import STARVED
from timepatch._analysis.loops import Loop
from timepatch._analysis.path import CriticalPath
from timepatch._analysis.phases import Phases
from timepatch._analysis.queueing import queued_share
from timepatch._analysis.ranks import missing_ranks
from timepatch._analysis.units import count, listed, percent, seconds
from timepatch._analysis.wording import Aside, way_to_time
from timepatch._tables.arrays import Table, ratio, total
from timepatch._tables.schema import Recording

FEW_STEPS = 5  # under this many, a single hiccup decides the mean
_ENOUGH_STEPS = 20  # what is advised instead
# Workers deliver in rounds of a batch each. Fewer rounds than the first don't show their pace.
_FEW_ROUNDS, _ENOUGH_ROUNDS = 3, 4
_NOISY = 0.2  # a mean that is only good to this share would hide most gains worth having
_EXPLAIN_NOISE = frozenset(
    {
        "periodic_stall",
        "slow_sample",
        "slow_sampler",
        "slowing_down",
        "sudden_slowdown",
        "recompiles",
    }
)
_BUSY = 0.25  # queueing for a core for this share of the time bends every figure
# Time between loops is told from this share of the run and these seconds: less is ordinary set-up.
_GAP_SHARE, _GAP_SECONDS = 0.2, 0.5
# Our own cost is told from this share of the time, where it is more than a run's usual noise.
_NOTED_OVERHEAD = 0.05
_BENDING_OVERHEAD = 0.5  # from here on, what is left of it in the times may change the answer
# What was not measured, of things that only refine a time which the tree has anyway.
_SMALL_GAP = re.compile(r"\boperators\b|^shapes$|^later lines$")
_ONLY_CLOCKED = (
    " With no undisturbed step to compare, that is only what it clocked of its own work."
)
_FEWER_LAYERS = " A smaller depth times fewer layers."


def about_recording(recording: Recording, rank: int) -> Iterator[str]:
    environment = recording.environment_of(rank)
    if missing := missing_ranks(recording):
        size = recording.environment["world_size"]
        which = f"rank {missing[0]} is" if len(missing) == 1 else f"ranks {listed(missing)} are"
        yield f"Of this job's {size} ranks, {which} missing here: load every rank's file together."
    if any(one.get("truncated") for one in recording.rank_environments.values()):
        yield "Recording stopped early, at max_events; later steps are not included."
    by_reason = defaultdict(list)
    for name, reason in (environment.get("not_measured") or {}).items():
        by_reason[str(reason).rstrip(".")].append(name)
    for reason, names in by_reason.items():
        note = f"Not measured: {listed(names, 3)} ({reason})."
        yield Aside(note) if all(map(_SMALL_GAP.search, names)) else note
    if recording.is_trace:
        yield Aside("These times include torch.profiler's own cost, largest in short calls.")
    yield from about_folder(recording, rank)
    yield from _about_overhead(recording, rank)


def about_loop(path: CriticalPath, codes: Collection[str]) -> Iterator[str]:
    """`codes` are those of the findings, which may explain what would otherwise be noise."""
    loop = path.loop
    steps, noise = loop.steady_steps, ratio(2 * loop.step_error, loop.step_time)
    if steps < FEW_STEPS:
        enough = max(_ENOUGH_STEPS, _ENOUGH_ROUNDS * loop.workers)
        yield Aside(f"Too few steps to judge: only {steps}. Time {enough} or more.")
    elif steps < _FEW_ROUNDS * loop.workers and len(loop.steps) < (loop.epoch_length or np.inf):
        yield (
            f"Too few steps to judge {loop.workers} workers, which deliver in rounds: "
            f"time {_ENOUGH_ROUNDS * loop.workers} or more."
        )
    elif noise > _NOISY and not _EXPLAIN_NOISE.intersection(codes):
        times = loop.durations[loop.steady]
        yield Aside(
            f"Too much noise to judge closely: steps took from {seconds(times.min())} to "
            f"{seconds(times.max())}, so their mean is only good to {percent(noise)}."
        )
    if (queued := busy_share(loop)) and "oversubscribed" not in codes:
        yield f"The machine was busy: the loop queued for a core {percent(queued)} of the time."
    counts = np.unique(loop.epochs.codes("workers"))
    if np.count_nonzero(counts >= 0) > 1:
        yield f"Epochs with {listed(counts[counts >= 0].tolist())} workers are mixed here."
    if loop.accelerators and not loop.device:
        yield (
            f"No device time was measured on {listed(loop.accelerators)}: layers show only the "
            "time to queue their work, and a later call pays for it."
        )
    if loop.device and not loop.device.tells_idling:
        yield (
            f"No kernels were recorded on {loop.device.name}, so only outermost calls have a "
            "time there, and it includes any idling."
        )
    yield from _about_detail(loop)
    yield from _about_loop_overhead(loop)
    if path.share(path.fetching) >= STARVED and not path.is_starved:
        yield (
            f"Loading shows as {percent(path.share(path.fetching))} of a step, but its samples are "
            "so cheap that much of this may be the cost of timing them. monitor() times only a few."
        )


def _about_detail(loop: Loop) -> Iterator[str]:
    seen = np.count_nonzero(loop.detailed & loop.steady)
    if not seen:
        yield "No step had its layers and samples timed, so only outer calls are shown."
    elif seen < loop.steady_steps:
        yield Aside(
            f"Layers and samples are estimated from {seen:,} of {loop.steady_steps:,} steps, seen "
            "in detail. The step time and the waits are of all steps."
        )
    budget = loop.environment.get("budget") or {}
    if (budget.get("ledger") or 0) > budget.get("share", 1):
        yield (
            f"Recording the steps at all took {budget['ledger']:.1%} of the time or more, which is "
            f"over the budget of {100 * budget['share']:.2g}%."
        )


def _about_loop_overhead(loop: Loop) -> Iterator[str]:
    if loop.overhead >= _NOTED_OVERHEAD * loop.step_time > 0:
        calls = loop.calls
        layers = loop.mean_of(calls.table["overhead"], calls.in_stage("forward", "backward"))
        only_clocked = _ONLY_CLOCKED if recorded_in_detail(loop.recording, loop.steps).all() else ""
        note = (
            f"Timing itself added {seconds(loop.overhead)} to each step, which took "
            f"{seconds(loop.step_time + loop.overhead)} as measured. Every other time and share "
            f"here leaves that out, and is of a step of {seconds(loop.step_time)}."
            f"{only_clocked}{_FEWER_LAYERS if layers > loop.overhead / 2 else ''}"
        )
        yield note if loop.overhead >= _BENDING_OVERHEAD * loop.step_time else Aside(note)


def about_gaps(recording: Recording, rank: int, phases: Phases) -> Iterator[str]:
    """Time between loops belongs to no step, so no table shows what of it is untimed."""
    starts = Table.of(recording.steps).of_rank(rank)["start"]
    calls = condense(recording).calls.of_rank(rank)
    between = (calls["start"] > np.nanmin(starts)) & (calls["start"] < np.nanmax(starts))
    between &= np.isnan(calls["step"]) & np.isnan(calls["worker"])
    between &= ~calls.is_among("stage", "checkpoint", "sampler")  # which have nodes of their own
    untimed = phases.unexplained - total((calls["self_time"] + calls["overhead"])[between])
    running = phases.total - (phases.set_up or 0.0)
    if untimed >= max(_GAP_SHARE * running, _GAP_SECONDS):
        yield (
            f"Between loops, {seconds(untimed)} passed in code that is not timed, "
            f"{percent(untimed / running)} of the time from the first step to the last. "
            f"These figures leave it out: time it with {way_to_time(recording)}."
        )


def _about_overhead(recording: Recording, rank: int) -> Iterator[str]:
    """For a run with no steps, and for files that have only a rough total of our cost."""
    table, steps = condense(recording).calls, Table.of(recording.steps)
    calls = Calls(table.take(table.in_rank(rank) & np.isnan(table["worker"])))
    steps = steps.of_rank(rank)
    measured, in_calls = total(calls.table["overhead"]), total(calls.table["self_time"])
    timed = count(total(calls.count), "call")
    if measured or total(steps["overhead"]):
        if not len(steps) and measured >= _NOTED_OVERHEAD * in_calls:
            yield f"Timing {timed} added {seconds(measured)} to them, which these times leave out."
        return
    rough = recording.environment_of(rank).get("overhead") or 0.0
    share = min(ratio(rough, max(in_calls, total(steps["duration"]))), 1.0)
    if share >= _NOTED_OVERHEAD:
        layers = total(calls.count[calls.in_stage("forward", "backward")])
        yield (
            f"Timing {timed} cost about {percent(share)} of this time itself, so short calls look "
            f"longer than they are.{_FEWER_LAYERS if layers > total(calls.count) / 2 else ''}"
        )


def busy_share(loop: Loop) -> float | None:
    """Of the time that the main process queued for a core, if that is enough to matter."""
    return queued if (queued := queued_share(loop)) >= _BUSY else None
