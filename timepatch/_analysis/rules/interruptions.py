"""The finding `periodic_stall`, where training stops between steps, to evaluate or to save."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from timepatch._analysis.epochs import step_counters
from timepatch._analysis.events import commonest_location
from timepatch._analysis.findings import Finding
from timepatch._analysis.loops import Loop
from timepatch._analysis.path import Part
from timepatch._analysis.phases import evaluating, saves_between_steps
from timepatch._analysis.rules.restarts import where_passes_begin
from timepatch._analysis.rules.rule import Evidence, Explanation
from timepatch._analysis.units import percent, seconds
from timepatch._recording.events import CHECKPOINT, EVALUATION
from timepatch._tables.arrays import Table, groups, median, ratio, total

_LEAST_EVALUATIONS = 2  # one has no period
_LEAST_SAVES = 3  # the last model is saved anyway, and one more gives no period
_OF_ALL_TIME = 0.15  # every job evaluates and saves, and a smaller share is a fair price


class _Wording(NamedTuple):
    """The parts of the message that depend on what training stops for."""

    spent_on: str  # such as "in torch.save"
    left_out: str  # a sentence on why the report's table lacks this time
    doing: str  # such as "Saving"


def evaluation_stall(loop: Loop) -> Explanation | None:
    """Evaluating between a loader's epochs interrupts nothing, and is left to the run's phases."""
    steps = Table.of(loop.recording.steps)
    steps = steps.take(evaluating(steps) & steps.in_rank(loop.rank))
    if loop.mode != "train" or not len(steps):
        return None
    after = np.searchsorted(loop.all_steps["step"], steps["step"])  # how many training steps
    if loop.loader and not loop.is_restarted:
        epoch = np.full(len(loop.all_steps) + 1, np.nan)
        used = loop.step_of_batch >= 0
        epoch[step_counters(loop)[0][loop.step_of_batch[used]]] = loop.batches["epoch"][used]
        in_epoch = epoch[after - 1] == epoch[after]
        if len(np.unique(after[in_epoch])) < _LEAST_EVALUATIONS:
            return None
    stalls = list(groups(after))
    if len(stalls) < _LEAST_EVALUATIONS:
        return None
    return _interruption(
        loop,
        stalls,
        spent=total(steps["duration"]),
        first_step=int(steps["step"].min()),
        name="evaluation",
        location=commonest_location(loop.events(EVALUATION)) or _where_passes_begin(loop, steps),
        wording=_Wording(
            "of evaluation", "It is kept apart from training's figures.", "Evaluating"
        ),
    )


def checkpoint_stall(loop: Loop) -> Explanation | None:
    """Where checkpoints are saved between steps, as at an epoch's end."""
    steps = loop.all_steps
    saves = saves_between_steps(loop.recording, loop.rank, since=steps["start"][0])
    stalls = list(groups(np.searchsorted(steps["start"], saves["start"])))
    if len(stalls) < _LEAST_SAVES:
        return None
    name = str(saves.text("name", int(np.argmax(saves["duration"]))))
    left_out = "It lies between steps, so their figures leave it out."
    return _interruption(
        loop,
        stalls,
        spent=total(saves["duration"]),
        first_step=int(steps["step"][min(stalls) - 1]),
        name=name,
        location=commonest_location(loop.events(CHECKPOINT)),
        wording=_Wording(f"in {name}", left_out, "Saving"),
    )


def _interruption(
    loop: Loop,
    stalls: list[int],
    *,
    spent: float,
    first_step: int,
    name: str,
    location: str | None,
    wording: _Wording,
) -> Explanation | None:
    """`stalls` has, for each one, the number of the loop's steps before it."""
    training = total(loop.all_steps["duration"])
    if spent < _OF_ALL_TIME * (spent + training):
        return None
    seen = Evidence(
        period=round(median(np.diff(stalls).astype(np.float64))),
        extra_time=spent / len(stalls),
        stalls=len(stalls),
        first_step=first_step,
        share=spent / (spent + training),
        runs_with=None,
    )
    summary = (
        f"Every {seen.period} steps, training stops for {seconds(seen.extra_time)} "
        f"{wording.spent_on}, {percent(seen.share)} of all the time."
    )
    advice = f"{wording.doing} half as often would save {percent(seen.share / 2)} of the time."
    message = f"{summary} {wording.left_out} {advice}"
    # These stalls have nodes of their own in the tree, beside the loop's.
    part = Part({f"{name}, between steps": spent / len(loop.all_steps)})
    saving = ratio(part.time, loop.step_time)
    finding = Finding("periodic_stall", name, message, saving, location, vars(seen))
    return Explanation(finding, summary, part)


def _where_passes_begin(loop: Loop, steps: Table) -> str | None:
    names = {steps.labels("loader")[code] for code in np.unique(steps.codes("loader")) if code >= 0}
    return where_passes_begin(loop, names - {str(loop.loader)})
