"""The finding `slow_line`: a line of the user's, around the model, takes much of a step."""

from __future__ import annotations

import numpy as np

from timepatch._analysis.findings import Finding
from timepatch._analysis.lines import LineCost, line_costs, line_times
from timepatch._analysis.loops import Loop
from timepatch._analysis.predict.workload import Change, faster
from timepatch._analysis.rules.device import QUEUED_EARLIER
from timepatch._analysis.rules.rule import WORTH_TRYING, Context, Evidence, RuleResult
from timepatch._analysis.units import percent, seconds
from timepatch._analysis.wording import line_name, place, quoted
from timepatch._recording.stages import COMPUTE_STAGES
from timepatch._tables.arrays import Flags, median, ratio, total

MUCH_OF_A_STEP = 0.2  # every loop has lines for its loss and its bookkeeping, which take less
_LEAST_TIME = 1e-3  # seconds a step; in a tiny step, any call into torch has a large share
_WORTH_NAMING_TOO = 0.1  # of a step
_NEARLY_ALL = 0.8  # of a line's time: if a line that it calls takes this, blame that one


def slow_line(context: Context) -> RuleResult | None:
    loop = context.loop
    costs = _suspects(loop)
    least = max(MUCH_OF_A_STEP * loop.step_time, _LEAST_TIME)
    slow = [line for line in costs if costs[line] >= least and _not_by_chance(loop, line, least)]
    if not slow:
        return None
    longest = max(costs[line] for line in slow)
    line = max(
        (line for line in slow if costs[line] >= _NEARLY_ALL * longest),
        key=lambda line: (line.per_step >= _NEARLY_ALL * longest, -costs[line]),
    )
    saving = context.predictor.saving(_twice_as_fast(loop, line, costs[line]))
    if saving < WORTH_TRYING:  # the workers or the device set the pace
        return None

    seen = Evidence(
        time=costs[line],
        share=min(costs[line] / loop.step_time, 1.0),
        function=line.function,
        code=line.code,
        library=line.library,
        inside=line.inside,
        saving_if_twice_as_fast=saving,
    )
    name = line_name(line)
    within = "" if name == place(line) else f" of {name}"
    message = (
        f"One line{within} takes {seconds(seen.time)} a step ({percent(seen.share)}): "
        f"{quoted(line)}. "
    )
    others = [one for one in costs if one != line]
    if (second := max(others, key=lambda one: one.per_step, default=None)) and (
        second.per_step >= _WORTH_NAMING_TOO * loop.step_time
    ):
        seen.runner_up, seen.runner_up_time = second.location, second.per_step
        message += f"Next is {place(second)}, at {seconds(seen.runner_up_time)}. "
    if loop.accelerators:
        message += f"{QUEUED_EARLIER} "
    return RuleResult(
        Finding("slow_line", name, message.strip(), saving, line.location, vars(seen)),
        headline=f"Limited by one line{within}, which takes {percent(seen.share)} of a step: "
        f"{quoted(line)}.",
        share_explained=seen.share,
    )


def _suspects(loop: Loop) -> dict[LineCost, float]:
    """The cost per step of each line outside loading and the model, which have their own rules."""
    calls = loop.calls
    around = calls.in_loop & ~loop.loading & ~calls.in_stage("wait", "sampler", *COMPUTE_STAGES)
    names, callbacks = loop.costs(around), loop.costs(around & calls.in_stage("callback"))
    # A line may have only waited for the device, inside an operator that is not timed.
    at_most = loop.per_step(loop.untimed_work) if loop.device else np.inf

    def cost(line: LineCost) -> float:
        if line.inside in callbacks:
            return _with_its_calls(loop, line)
        return line.per_step if line.inside else min(line.per_step, at_most)

    return {
        line: cost(line)
        for line in line_costs(loop)
        if not line.in_worker and (line.inside is None or line.inside in names)
    }


def _with_its_calls(loop: Loop, line: LineCost) -> float:
    """A callback's line answers for the loggers that it calls, though they have their own rows."""
    rows = loop.recording.lines
    rows = rows[(rows["inside"] == line.inside) & (rows["rank"] == loop.rank)]
    # Python 3.11 follows a callback only in some steps. Its estimates for the rest hold no calls.
    measured = rows["step"][rows["total_time"] > rows["self_time"]].dropna().to_numpy(float)
    followed = np.isin(loop.steps["step"], measured) & loop.steady
    same = (rows["file"] == line.file) & (rows["line"] == line.line)
    same &= rows["step"].isin(loop.steps["step"][followed])
    inside = loop.calls.with_children(loop.calls.named(str(line.inside))) & loop.calls.in_loop
    callback = loop.of_calls(loop.self_time, inside)
    share = np.nan_to_num(ratio(float(rows["total_time"][same].sum()), total(callback[followed])))
    return max(min(float(share), 1.0) * loop.per_step(callback), line.per_step)


def _not_by_chance(loop: Loop, line: LineCost, least: float) -> bool:
    """On a busy machine, a quick line looks slow if the loop lost its core there a few times."""
    times = line_times(loop).get(line)
    if times is None:
        return True
    on_a_core = np.maximum(times - np.nan_to_num(loop.steps["runqueue_time"]), 0.0)
    return max(median(times[loop.steady]), loop.per_step(on_a_core)) >= least / 2


def _twice_as_fast(loop: Loop, line: LineCost, cost: float) -> Change:
    def factor(whole: float) -> float:
        return 1 - float(np.fmin(ratio(cost, whole), 1.0)) / 2

    if line.inside is None:
        return Change(untimed=factor(loop.per_step(loop.untimed_work)))
    calls: Flags = loop.calls.named(line.inside)
    if cost > line.per_step:
        calls = loop.calls.with_children(calls)
    return faster(calls, factor(loop.mean_of(loop.self_time, calls)))
