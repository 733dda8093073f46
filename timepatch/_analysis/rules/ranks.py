"""Findings that one rank holds up the others: always the same one, or another at each step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from timepatch._analysis.breakdown import stage_costs
from timepatch._analysis.calls import COMPUTING
from timepatch._analysis.caveats import FEW_STEPS
from timepatch._analysis.exchanges import exchanges_of
from timepatch._analysis.findings import Finding
from timepatch._analysis.lines import guilty_line, line_costs
from timepatch._analysis.loops import UNTIMED, Loop
from timepatch._analysis.operators import traced_in
from timepatch._analysis.ranks import STRAGGLES, Straggler, own_work, waits_for_ranks
from timepatch._analysis.rules.excess import Excess, find_excess
from timepatch._analysis.rules.rule import Context, Evidence, Explanation, Role, gain
from timepatch._analysis.thresholds import MOSTLY
from timepatch._analysis.units import percent, seconds
from timepatch._analysis.wording import in_words
from timepatch._tables.arrays import Floats, mean

# Seconds a step. The scheduler alone makes ranks that do the same work differ by about this much.
_JITTER = 2e-3
_SELDOM_WAITS = 0.25  # of the mean wait; a rank that waits less is nearly always the late one


def rank_straggler(context: Context) -> Explanation | None:
    loop, straggler = context.loop, context.straggler
    # If it turned slow only lately, `sudden_slowdown` says so, and means over the run say little.
    if straggler is None or straggler.delay < STRAGGLES * loop.step_time:
        return None
    name, time, usual = _beyond_others(straggler, _own_calls)
    waits_for_data = (loop.calls.named(name) & loop.calls.in_stage("wait")).any()
    in_workers = bool(waits_for_data and loop.costs(loop.calls.in_worker))
    if in_workers:
        name, time, usual = _beyond_others(straggler, lambda one: one.costs(one.calls.in_worker))

    part = context.path.step.at_most(straggler.delay)
    seen = Evidence(
        other_ranks=len(loop.recording.rank_environments) - 1,
        host=loop.environment.get("machine"),
        is_always_the_same=True,
        delay=straggler.delay,
        share=context.path.share(part),
        others_wait_in=_stage_where_others_wait(straggler),
        in_workers=in_workers,
        time=time,
        time_elsewhere=usual,
    )
    rank = _rank_in_words(loop)
    rest = "the other rank" if seen.other_ranks == 1 else f"the other {seen.other_ranks} ranks"
    where = " in its workers" if seen.in_workers else " there"
    if _is_slow_in_backward(straggler, name):
        where += ", mostly in backward"
    elsewhere = f"against {seconds(seen.time_elsewhere)}" if usual else "and does not run"
    headline = f"{rank} holds up {rest} for {seconds(seen.delay)} a step ({percent(seen.share)})."
    cause = in_words(name)
    message = (
        f"{headline} {'Code' + cause[4:] if name == UNTIMED else cause} takes "
        f"{seconds(seen.time)} a step{where}, {elsewhere} elsewhere. Check that rank's share of "
        f"the data, its machine, and work that only it does: the others' pace would "
        f"{gain(seen.share)}."
    )
    location = _line_at_fault(straggler, in_workers, least=MOSTLY * (time - usual))
    return Explanation(
        Finding("rank_straggler", name, message, seen.share, location, vars(seen)),
        f"{headline[:-1]}, because of {cause}.",
        part,
        Role.LEADS,  # the tree and the other findings are about this rank
    )


def _beyond_others(
    straggler: Straggler, costs: Callable[[Loop], Mapping[str, float]]
) -> tuple[str, float, float]:
    """What costs the straggler most beyond the median rank, with its cost there and elsewhere."""
    own, others = costs(straggler.loop), [costs(loop) for loop in straggler.others]
    usual = {key: float(np.median([other.get(key, 0.0) for other in others])) for key in own}
    key = max(own, key=lambda key: own[key] - usual[key], default="")
    return key, own.get(key, 0.0), usual.get(key, 0.0)


def _own_calls(loop: Loop) -> dict[str, float]:
    spent = loop.costs(loop.calls.in_loop & ~waits_for_ranks(loop))
    return {**spent, UNTIMED: loop.per_step(loop.untimed_work)}


def _line_at_fault(straggler: Straggler, in_workers: bool, least: float) -> str | None:
    """The line that takes longest beyond its time on the others, wherever it ran."""

    def costs(loop: Loop) -> dict[str, float]:
        found: dict[str, float] = defaultdict(float)
        for line in line_costs(loop):
            found[line.location] += line.per_step * (line.in_worker == in_workers)
        return found

    location, time, usual = _beyond_others(straggler, costs)
    return location if location and time - usual >= least else None


def _is_slow_in_backward(straggler: Straggler, name: str) -> bool:
    """A layer has one name for both directions."""

    def costs(loop: Loop) -> dict[str, float]:
        named, in_stage = loop.calls.named(name), loop.calls.in_stage
        return {it: loop.mean_of(loop.cost, named & in_stage(it)) for it in ("forward", "backward")}

    stage, time, usual = _beyond_others(straggler, costs)
    return "backward" not in name and stage == "backward" and time > usual


def _stage_where_others_wait(straggler: Straggler) -> str:
    own, others = stage_costs(straggler.loop), [stage_costs(loop) for loop in straggler.others]
    return max(own, key=lambda stage: sum(other.get(stage, 0.0) - own[stage] for other in others))


def changing_straggler(context: Context) -> Explanation | None:
    """Every exchange waits for whichever rank is late, so all pay for each one's slow steps."""
    path, step_time = context.path, context.loop.step_time
    if context.straggler or len(context.ranks) < 2 or not path.exchanges:
        return None
    waits = _waits_by_step(context)
    if len(waits) < FEW_STEPS:
        return None
    loop = min(context.ranks, key=lambda one: waits[one.rank].mean())  # the one that is late most
    is_always_the_same = waits[loop.rank].mean() < _SELDOM_WAITS * waits.to_numpy().mean()
    # Were each step's work shared out evenly, every rank would be spared the mean wait. Were one
    # rank's extra work gone, the others would be spared all of theirs.
    spared = (waits.drop(columns=loop.rank) if is_always_the_same else waits).mean(axis="columns")
    if (delay := float(spared.mean())) < max(STRAGGLES * step_time, _JITTER):
        return None
    work = own_work(loop)
    is_slow = loop.steady & (work > loop.per_step(work))
    is_usual = loop.steady & ~is_slow
    if spared.max() >= MOSTLY * spared.sum() or not (is_slow.any() and is_usual.any()):
        return None  # one stall is another finding's

    def more_when_slow(times: Floats) -> float:
        return mean(times[is_slow]) - mean(times[is_usual])

    # Ranks that queue for a core are late by turns too, though their work is even.
    measured = loop.all_steps.take(np.isin(loop.all_steps["step"], loop.steady_numbers))
    is_crowded = mean(measured["runqueue_time"]) >= delay
    # Queueing stretches their waits but not their CPU time, so it is enough if that doubles.
    enough = np.fmin(delay, mean(measured["cpu_time"]))
    if is_crowded and not more_when_slow(loop.steps["cpu_time"]) >= enough:
        return None
    if (extra_time := more_when_slow(work)) < MOSTLY * delay:
        return None

    excess = find_excess(loop, is_slow, is_usual)
    # A shared machine can make the same operators take twice as long in one step as in the next.
    is_in_model = (loop.calls.named(excess.name) & loop.calls.in_stage(*COMPUTING)).any()
    may_be_noise = is_in_model and extra_time < mean(work[is_usual])
    if may_be_noise and not guilty_line(loop, excess.name) and _has_even_work(context):
        return None
    seen = Evidence(
        rank=loop.rank,
        other_ranks=len(loop.recording.rank_environments) - 1,
        host=loop.environment.get("machine"),
        is_always_the_same=is_always_the_same,
        delay=delay,
        share=delay / step_time,
        others_wait_in="communication",
        extra_time=extra_time,
    )
    who, change = "A different rank is late from step to step", _evening_out(excess)
    if seen.is_always_the_same:
        who = f"{_rank_in_words(loop)} is late in some steps"
        change = "Doing that less often, or beside the loop, at best"
    headline = f"{who}, so ranks wait for {seconds(seen.delay)} a step ({percent(seen.share)})."
    message = (
        f"{headline} In its slower steps rank {loop.rank} works {seconds(seen.extra_time)} longer, "
        f"{excess.in_words}. {change} would {gain(seen.share)}."
    )
    name, location = excess.name, excess.location
    # As with one slow rank, other findings then say only why some rank's work is slow.
    leads = delay >= MOSTLY * sum(one.time for one in path.exchanges) and not path.is_starved
    return Explanation(
        Finding("rank_straggler", name, message, seen.share, location, vars(seen)),
        headline,
        path.named(*(one.name for one in path.exchanges)).at_most(delay),
        Role.LEADS if leads else Role.CAUSE,
    )


def _has_even_work(context: Context) -> bool:
    """Whether the forward pass had the same shapes in every traced step of every rank."""
    calls = pd.concat(traced_in(loop).calls for loop in context.ranks)
    steps = calls[calls["stage"] == "forward"].groupby(["rank", "step"])["input_shapes"]
    return len({frozenset(shapes.dropna()) for _, shapes in steps}) == 1


def _rank_in_words(loop: Loop) -> str:
    host = loop.environment.get("machine")
    return f"Rank {loop.rank}, on {host}," if host else f"Rank {loop.rank}"


def _waits_by_step(context: Context) -> pd.DataFrame:
    """A column for each rank, in the steps in which each has exchanges that could be divided."""
    waits = {
        loop.rank: exchanges_of(loop).groupby("step")["waiting"].sum(min_count=1)
        for loop in context.ranks
    }
    return pd.DataFrame(waits).dropna()


def _evening_out(excess: Excess) -> str:
    if excess.stage == "gc":
        return "Collecting in the same steps on every rank, after `gc.disable()`,"
    if excess.is_loading:
        return "Loading ahead, with more workers or a larger `prefetch_factor`,"
    return "Giving the ranks equal work in each step, as with samples of like length,"
