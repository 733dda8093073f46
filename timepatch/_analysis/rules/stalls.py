"""Findings about steps that take longer than the rest: the first ones, and periodic ones."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from timepatch._analysis.cycles import without_rhythm
from timepatch._analysis.epochs import step_counters
from timepatch._analysis.findings import Finding
from timepatch._analysis.loops import UNTIMED, Loop
from timepatch._analysis.path import CriticalPath
from timepatch._analysis.rules.device import QUEUED_EARLIER
from timepatch._analysis.rules.excess import Excess, find_excess
from timepatch._analysis.rules.interruptions import checkpoint_stall, evaluation_stall
from timepatch._analysis.rules.rule import Context, Evidence, Explanation, Role
from timepatch._analysis.thresholds import MOSTLY
from timepatch._analysis.units import listed, percent, seconds
from timepatch._analysis.wording import quoted_at, way_to_time
from timepatch._recording.events import FIRST_COMPILE
from timepatch._tables.arrays import (
    Flags,
    Floats,
    Integers,
    mean,
    median,
    sums,
    total,
    weighted_median,
)

_LEAST_WARM_UP = 0.02  # seconds; nobody notices less
_AGAIN = 0.25  # of a warm-up step's extra time; a second compilation is often that much quicker

# Which steps are slow.
_QUICK_QUANTILE = 0.1  # its distance from the usual step measures noise, whatever the stalls do
_USUAL_QUANTILE = 0.4  # below the median, since every second step may be a stall
_OF_A_STEP = 0.5  # the least excess; steps with larger batches or inputs vary by less
_TIMES_THE_NOISE = 6  # the least excess; random variation hardly ever reaches it
_LEAST_EXCESS = 2e-3  # seconds; the system's scheduler causes shorter pauses
_OF_A_TYPICAL_STALL = 0.25  # smaller delays are a busy machine's, and would hide the period
_TRACED_STALL = 3  # times the quickest traced step, which tracing slows just as much

# Whether they recur with a period.
_SHORTEST_PERIOD = 2  # steps
_LEAST_STALLS = 3  # any two slow steps are evenly spaced
_PERIODS_TRIED = 12  # the commonest gaps between slow steps; trying more invites chance matches
_ON_SCHEDULE = 0.8  # of the steps that are due must be slow, since noise hides a few
_CHANCE = 0.01  # how likely stray slow steps may be to line up as well as the stalls do
_OF_ALL_DELAY = 0.5  # the stalls must outweigh the slow steps that are off the schedule
_OF_ALL_TIME = 0.03  # stalls that cost less are not worth reporting

# Which calls run with the stalls.
_NEARLY_EVERY_STEP = 0.75  # with this share of steps in or before a stall, every call is near one
_WITH_MOST_STALLS = 0.6  # calls for each stall
_MOSTLY_NEAR_STALLS = 0.75  # of its calls
_TIMES_AS_OFTEN = 4  # near stalls than elsewhere, so that a call of every step is not named


def warm_up(context: Context) -> Explanation | None:
    loop = context.loop
    excess = total(loop.own_work[loop.warming] - loop.per_step(loop.own_work))
    if excess < max(loop.step_time, _LEAST_WARM_UP):
        return None
    place = find_excess(loop, loop.warming, loop.steady, with_waits=not loop.workers)
    seen = Evidence(steps=loop.warm_up, extra_time=excess)
    first = "The first step" if seen.steps == 1 else f"The first {seen.steps} steps"
    took = f"{first} took {seconds(seen.extra_time)} longer than later ones, {place.in_words}."
    later = "This is paid once, and the figures here leave it out."
    if _recurs(loop, place.name, excess):
        later = "The figures here leave that out, but some later steps are slow there too."
    finding = Finding("warm_up", place.name, f"{took} {later}", None, place.location, vars(seen))
    # If a rule has explained that place's time in later steps, it has explained this too.
    return Explanation(finding, took, context.path.named(place.name), Role.REMARK)


def _recurs(loop: Loop, name: str, excess: float) -> bool:
    """Whether later steps compile something new, or lose much of a warm-up step's time there."""
    later = loop.steps.codes("step")[loop.steady]
    if loop.events(FIRST_COMPILE)["step"].isin(later).any():
        return True
    inside = loop.calls.with_children(loop.calls.named(name)) & loop.calls.in_loop
    by_step = loop.untimed if name == UNTIMED else loop.of_calls(loop.self_time, inside)
    spent = by_step[loop.steady]
    return bool(spent.max() - median(spent) > max(_AGAIN * excess / loop.warm_up, loop.step_time))


def periodic_stall(context: Context) -> Explanation | None:
    loop = context.loop
    found = _stall_in_steps(context.path), evaluation_stall(loop), checkpoint_stall(loop)
    return max(filter(None, found), key=lambda one: one.part.time, default=None)


def _stall_in_steps(path: CriticalPath) -> Explanation | None:
    loop = path.loop
    for with_waits in (False, True):
        times, phase = without_rhythm(path, loop.durations if with_waits else loop.own_work)
        for counter in step_counters(loop):
            if not (
                found := _find_period(times, counter, loop.steady | _traced_stalls(loop, times))
            ):
                continue
            period, stalls = found
            if with_waits and _is_whole_rounds(path, period):
                continue
            usual = loop.steady & ~stalls
            alike = usual & np.isin(phase, phase[stalls])
            usual = alike if alike.any() else usual
            place = find_excess(loop, stalls, usual, with_waits=with_waits or not loop.workers)
            result = _describe_stalls(path, place, period, stalls, times)
            # Where steps alternate between quick and slow, a slow one is hardly above the mean.
            return result if path.share(result.part) >= _OF_ALL_TIME else None
    return None


def _traced_stalls(loop: Loop, times: Floats) -> Flags:
    """On an accelerator a stall is traced on purpose, and must not go missing for that."""
    if not (loop.device and loop.traced.any()):
        return np.zeros(len(times), dtype=bool)
    stalls: Flags = loop.traced & (times > _TRACED_STALL * np.min(times[loop.traced]))
    return stalls


def _find_period(times: Floats, counter: Integers, among: Flags) -> tuple[int, Flags] | None:
    """The period of `counter` on which nearly every step is slow, and those steps."""
    if np.count_nonzero(among) < _LEAST_STALLS * _SHORTEST_PERIOD:
        return None
    quick, usual = np.quantile(times[among], [_QUICK_QUANTILE, _USUAL_QUANTILE])
    excess = np.where(among, times - usual, 0.0)
    excess = np.minimum(excess, np.sort(excess)[-2])  # so that one long pause hides no period
    late = excess > max(_OF_A_STEP * usual, _TIMES_THE_NOISE * (usual - quick), _LEAST_EXCESS)
    if np.count_nonzero(late) < _LEAST_STALLS:
        return None
    delays = excess[late]
    slow = late & (excess > _OF_A_TYPICAL_STALL * weighted_median(delays, delays))
    least_cost = max(_OF_ALL_DELAY * delays.sum(), _OF_ALL_TIME * times[among].sum())
    for period in _likely_periods(counter[slow]):
        phase = np.bincount(counter[slow] % period, excess[slow]).argmax()
        due = among & (counter % period == phase)
        stalls = slow & due
        count = np.count_nonzero(stalls)
        if count < max(_LEAST_STALLS, _ON_SCHEDULE * np.count_nonzero(due)):
            continue
        slow_by_chance = mean(slow[among & ~due].astype(np.float64))
        if period * slow_by_chance**count > _CHANCE:
            continue
        # By the median stall, since three chance delays may well be evenly spaced.
        if median(excess[stalls]) * count >= least_cost:
            return period, stalls
    return None


def _likely_periods(slow_steps: Integers) -> list[int]:
    # A stray slow step splits a gap in two, so gaps over one and two others count too.
    gaps = np.concatenate([slow_steps[apart:] - slow_steps[:-apart] for apart in (1, 2, 3)])
    commonest = Counter(gaps.tolist()).most_common(_PERIODS_TRIED)
    # Of a long run only stretches are examined, so every gap may be several periods long.
    shared = math.gcd(*(gap for gap, _ in commonest[:_LEAST_STALLS]))
    return sorted({gap for gap, _ in (*commonest, (shared, 0)) if gap >= _SHORTEST_PERIOD})


def _describe_stalls(
    path: CriticalPath, place: Excess, period: int, stalls: Flags, times: Floats
) -> Explanation:
    loop = path.loop
    excess = mean(times[stalls]) - mean(times[loop.steady & ~stalls])
    steps = loop.steps.codes("step")[stalls].tolist()
    part = place.part(path, excess * loop.per_step(stalls.astype(float)))
    if location := _line_that_queued(loop, excess):
        place = replace(place, location=location)
    companions = [other for other in _run_with_stalls(loop, stalls) if other != place.name]
    seen = Evidence(
        period=period,
        extra_time=excess,
        stalls=len(steps),
        first_step=steps[0],
        share=path.share(part),
        runs_with=listed(companions, 3) or None,
    )
    message = (
        f"Every {seen.period} steps one takes {seconds(seen.extra_time)} longer (steps "
        f"{listed(steps, 3)}), {percent(seen.share)} of all the time. The stall lands "
        f"{place.in_words}. "
    )
    if seen.runs_with:
        message += f"{seen.runs_with} ran only then, or just before. "
    lands = place.in_words
    if location:
        cause = f"work on the device that is queued by {quoted_at(loop, location)}"
        message, lands = f"{message}It is a wait for {cause}. ", f"on {cause}"
    elif loop.accelerators:
        message += f"{QUEUED_EARLIER} "
    if place.name == UNTIMED and not place.location:
        message += f"What runs then was not measured: time it with {way_to_time(loop.recording)}."
    else:
        message += "Try doing what runs on that schedule less often."
    cost = f"{seconds(excess)} ({percent(seen.share)} of all the time)"
    summary = f"Every {period} steps, one stalls for {cost} {lands}."
    finding = Finding("periodic_stall", place.name, message, seen.share, place.location, vars(seen))
    return Explanation(finding, summary, part, place.role)


def _line_that_queued(loop: Loop, excess: float) -> str | None:
    """The line that, in one traced step, queued most of a stall's time more than in another."""
    lines = loop.device.lines(loop.steps["step"]) if loop.device else {}
    extra = {at: np.ptp(times) for at, times in lines.items()}
    if extra and max(extra.values()) >= MOSTLY * excess:
        return max(extra, key=extra.__getitem__)
    return None


def _is_whole_rounds(path: CriticalPath, period: int) -> bool:
    """Workers deliver in rounds. Where they set the pace, the loop waits at every one."""
    workers = path.loop.workers
    return period <= workers or (path.loading.workers_never_rest and period == 2 * workers)


def _run_with_stalls(loop: Loop, stalls: Flags) -> list[str]:
    """Names that ran about as often as the stalls, and only in them or the steps before."""
    calls, near = loop.calls, stalls | np.append(stalls[1:], False)
    if np.count_nonzero(near) > _NEARLY_EVERY_STEP * loop.steady_steps:
        return []
    among, names = ~calls.in_worker & loop.steady_calls, len(calls.names)

    def calls_per_step(steps: Flags) -> Floats:
        return sums(calls.name[among], (calls.count * loop.weights(steps))[among], names)

    rate_near, rate_elsewhere = calls_per_step(near), calls_per_step(~near)
    calls_near = rate_near * np.count_nonzero(near)
    calls_in_all = calls_near + rate_elsewhere * np.count_nonzero(~near)
    among &= ~calls.with_children(calls.in_stage("generate"))
    chosen = (
        (calls_near >= _WITH_MOST_STALLS * np.count_nonzero(stalls))
        & (calls_near >= _MOSTLY_NEAR_STALLS * calls_in_all)
        & (rate_near > _TIMES_AS_OFTEN * rate_elsewhere)
    )
    return list(calls.by_name(calls.table["duration"], calls.outermost(among & chosen[calls.name])))
