"""The finding `periodic_stall`, where what interrupts training is evaluation."""

from __future__ import annotations

import numpy as np

from timepatch._analysis.findings import Finding
from timepatch._analysis.loops import Loop
from timepatch._analysis.phases import evaluating
from timepatch._analysis.rules.excess import commonest_location
from timepatch._analysis.rules.restarts import where_passes_begin
from timepatch._analysis.rules.rule import Evidence, RuleResult
from timepatch._analysis.units import percent, seconds
from timepatch._tables.arrays import Table, groups, median, total

_LEAST_EVALUATIONS = 2  # one has no period
_OF_ALL_TIME = 0.15  # every job evaluates, and a smaller share is a fair price


def evaluation_stall(loop: Loop) -> RuleResult | None:
    """Evaluating between a loader's epochs interrupts nothing, and is left to the run's phases."""
    steps = Table.of(loop.recording.steps)
    steps = steps.take(evaluating(steps) & steps.in_rank(loop.rank))
    if loop.mode != "train" or not len(steps):
        return None
    after = np.searchsorted(loop.all_steps["step"], steps["step"])  # how many training steps
    if loop.loader and not loop.is_restarted:
        epoch = np.full(len(loop.all_steps) + 1, np.nan)
        used = loop.step_of_batch >= 0
        epoch[loop.counters[0][loop.step_of_batch[used]]] = loop.batches["epoch"][used]
        in_epoch = epoch[after - 1] == epoch[after]
        if len(np.unique(after[in_epoch])) < _LEAST_EVALUATIONS:
            return None
    stalls = groups(after)
    spent, training = total(steps["duration"]), total(loop.all_steps["duration"])
    if len(stalls) < _LEAST_EVALUATIONS or spent < _OF_ALL_TIME * (spent + training):
        return None

    seen = Evidence(
        period=round(median(np.diff(list(stalls)).astype(np.float64))),
        extra_time=spent / len(stalls),
        stalls=len(stalls),
        first_step=int(steps["step"].min()),
        share=spent / (spent + training),
        runs_with=None,
    )
    location = commonest_location(loop.events("evaluation")) or _where_passes_begin(loop, steps)
    summary = (
        f"Every {seen.period} steps, training stops for {seconds(seen.extra_time)} of evaluation, "
        f"{percent(seen.share)} of all the time."
    )
    advice = f"Evaluating half as often would save {percent(seen.share / 2)} of the time."
    message = f"{summary} It is kept apart from training's figures. {advice}"
    # A rule gives shares of its own loop's time, which evaluation is no part of.
    finding = Finding(
        "periodic_stall", "evaluation", message, spent / training, location, vars(seen)
    )
    return RuleResult(finding, advice, summary, spent / training)


def _where_passes_begin(loop: Loop, steps: Table) -> str | None:
    names = {steps.labels("loader")[code] for code in np.unique(steps.codes("loader")) if code >= 0}
    return where_passes_begin(loop, names - {str(loop.loader)})
