"""The finding `periodic_stall`, where checkpoints are saved between steps, as at an epoch's end."""

from __future__ import annotations

import numpy as np

from timepatch._analysis.findings import Finding
from timepatch._analysis.loops import Loop
from timepatch._analysis.phases import saves_between_steps
from timepatch._analysis.rules.excess import commonest_location
from timepatch._analysis.rules.rule import Evidence, RuleResult
from timepatch._analysis.units import percent, seconds
from timepatch._tables.arrays import groups, median, total

_LEAST_SAVES = 3  # the last model is saved anyway, and one more gives no period
_OF_ALL_TIME = 0.15  # a smaller share is a fair price for being able to resume


def checkpoint_stall(loop: Loop) -> RuleResult | None:
    steps = loop.all_steps
    saves = saves_between_steps(loop.recording, loop.rank, since=steps["start"][0])
    stalls = groups(np.searchsorted(steps["start"], saves["start"]))  # by the steps before
    spent, training = total(saves["duration"]), total(steps["duration"])
    if len(stalls) < _LEAST_SAVES or spent < _OF_ALL_TIME * (spent + training):
        return None

    name = saves.labels("name")[saves.codes("name")[np.argmax(saves["duration"])]]
    seen = Evidence(
        period=round(median(np.diff(list(stalls)).astype(np.float64))),
        extra_time=spent / len(stalls),
        stalls=len(stalls),
        first_step=int(steps["step"][min(stalls) - 1]),
        share=spent / (spent + training),
        runs_with=None,
    )
    summary = (
        f"Every {seen.period} steps, training stops for {seconds(seen.extra_time)} in {name}, "
        f"{percent(seen.share)} of all the time."
    )
    advice = f"Saving half as often would save {percent(seen.share / 2)} of the time."
    message = f"{summary} It lies between steps, so their figures leave it out. {advice}"
    location = commonest_location(loop.events("checkpoint"))
    # A rule gives shares of its own loop's time, which these saves are no part of.
    finding = Finding("periodic_stall", name, message, spent / training, location, vars(seen))
    return RuleResult(finding, advice, summary, spent / training)
