"""The findings `slowing_down` and `sudden_slowdown`."""

from __future__ import annotations

import numpy as np
import pandas as pd

from timepatch._analysis.epochs import step_counters
from timepatch._analysis.findings import Finding
from timepatch._analysis.jumps import Jump, find_jump, others_keep_pace
from timepatch._analysis.loops import Loop
from timepatch._analysis.path import CriticalPath
from timepatch._analysis.ranks import missing_ranks
from timepatch._analysis.rules.excess import NEARLY_ALL, Excess, find_excess
from timepatch._analysis.rules.rule import Context, Evidence, Explanation, Role, gain
from timepatch._analysis.thresholds import MOSTLY
from timepatch._analysis.units import percent, seconds, times
from timepatch._tables.arrays import Flags, Floats, Integers, mean, ratio, total

# The run is cut into blocks. A busy machine only adds time, so their quick steps are compared.
_BLOCKS = 6
_LEAST_STEPS = 4 * _BLOCKS
_QUICK = 0.25  # a quantile

_LEAST_RISE, _LEAST_SECONDS = 0.25, 2e-4  # of a step; a processor's own speed wanders by less
_RISES = 4  # of the five changes from block to block; a single jump makes two at most
_A_RISE = 0.06  # of the whole rise
_LARGEST_JUMP = 0.6  # likewise
_LARGEST_FALL = 0.1  # likewise

_DOING = {
    "sampler": "choosing samples",
    "dataset": "reading samples",
    "transform": "transforming samples",
    "collate": "collating",
    "wait": "waiting for data",
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer",
    "callback": "a callback",
    "sync": "waiting for the device",
}


def slowing_down(context: Context) -> Explanation | None:
    loop = context.loop
    if loop.steady_steps < _LEAST_STEPS:
        return None
    durations = _over_rounds(loop, loop.durations)
    unqueued = _over_rounds(loop, loop.durations - np.nan_to_num(loop.steps["runqueue_time"]))
    for in_each_epoch, counter in enumerate(step_counters(loop)):
        steps = np.flatnonzero(loop.steady)
        blocks = np.array_split(steps[np.argsort(counter[steps], kind="stable")], _BLOCKS)
        levels, running = _levels(durations, blocks), _levels(unqueued, blocks)
        span = float(counter[blocks[-1]].mean() - counter[blocks[0]].mean())
        if span < _BLOCKS or not (_rises_steadily(levels) and _has_risen(running)):
            continue
        late, early = (_quicker_half(loop, blocks[end]) for end in (-1, 0))
        if others_keep_pace(loop, late, early).any():
            excess = find_excess(loop, late, early)
            return _describe(context.path, excess, levels, span, bool(in_each_epoch))
    return None


def _over_rounds(loop: Loop, times: Floats) -> Floats:
    """Means over a round of the workers' deliveries, in which most steps may not wait at all."""
    steps = max(min(loop.workers, loop.steady_steps // _LEAST_STEPS), 1)
    return pd.Series(times).rolling(steps, center=True, min_periods=1).mean().to_numpy()


def _levels(values: Floats, blocks: list[Integers]) -> Floats:
    return np.array([np.quantile(values[block], _QUICK) for block in blocks])


def _has_risen(levels: Floats) -> bool:
    return bool(levels[-1] - levels[0] >= max(_LEAST_RISE * levels[0], _LEAST_SECONDS))


def _rises_steadily(levels: Floats) -> bool:
    if not _has_risen(levels):
        return False
    changes = np.diff(levels) / (levels[-1] - levels[0])
    is_smooth = changes.min() >= -_LARGEST_FALL and changes.max() <= _LARGEST_JUMP
    return bool(is_smooth and np.count_nonzero(changes >= _A_RISE) >= _RISES)


def _quicker_half(loop: Loop, block: Integers) -> Flags:
    chosen = np.zeros(len(loop.steps), dtype=bool)
    chosen[block] = loop.durations[block] <= np.median(loop.durations[block])
    return chosen


def _describe(
    path: CriticalPath, excess: Excess, levels: Floats, span: float, in_each_epoch: bool
) -> Explanation:
    seen = Evidence(
        early_step=levels[0],
        late_step=levels[-1],
        growth_per_step=(levels[-1] - levels[0]) / span,
        in_each_epoch=in_each_epoch,
    )
    saving = 1 - seen.early_step / mean(levels)
    headline = (
        f"Steps get steadily slower{' through each epoch' if in_each_epoch else ''}, from "
        f"{seconds(seen.early_step)} to {seconds(seen.late_step)} "
        f"({times(seen.late_step / seen.early_step)}). The time grows {excess.in_words}."
    )
    fix = f"Keeping that work from growing would {gain(saving)}."
    message = (
        f"{headline} Each step takes {seconds(seen.growth_per_step)} longer than the one before. "
        f"{fix}"
    )
    finding = Finding("slowing_down", excess.name, message, saving, excess.location, vars(seen))
    part = excess.part(path, saving * path.loop.step_time)
    return Explanation(finding, headline, part, excess.role)


def sudden_slowdown(context: Context) -> Explanation | None:
    loop, straggler = context.loop, context.straggler
    jump = find_jump(loop) or (straggler.since if straggler else None)
    if jump is None or (not straggler and _is_part_of_a_climb(context, jump)):
        return None
    excess = find_excess(loop, jump.after(loop), jump.before(loop))
    seen = Evidence(
        since_step=jump.step,
        early_step=jump.early,
        late_step=jump.late,
        stage=excess.stage,
        share_of_rise=excess.share,
        queued_share=jump.queued_share(loop),
        only_this_rank=bool(straggler and straggler.since),
    )
    factor = seen.late_step / seen.early_step
    headline = (
        f"Since step {seen.since_step:,} steps are "
        f"{percent(factor - 1) if factor < 2 else times(factor)} slower "
        f"({seconds(seen.early_step)} to {seconds(seen.late_step)}), {_where(excess)}"
        f"{f' on rank {loop.rank}, which the others wait for' if seen.only_this_rank else ''}."
    )
    now = 1 - 1 / factor
    fix = f"The earlier pace would {gain(now)}."
    advice = "Look at what changed at that step, in the job or on its machine."
    if seen.queued_share >= MOSTLY:
        advice = "The loop now queues for a core: look for another program on its machine."
    elif seen.stage in ("backward", "communication") and missing_ranks(loop.recording):
        advice = "That includes waiting for other ranks, whose timings are not here."
    saving = now * ratio(total(loop.durations[jump.after(loop)]), total(loop.durations))
    message = f"{headline} {advice} {fix}"
    finding = Finding("sudden_slowdown", excess.name, message, saving, excess.location, vars(seen))
    role = Role.LEADS if seen.only_this_rank else Role.CONDITION
    part = excess.part(context.path, saving * loop.step_time)
    return Explanation(finding, headline, part, role)


def _is_part_of_a_climb(context: Context, jump: Jump) -> bool:
    if (climb := slowing_down(context)) is None:
        return False
    evidence = climb.finding.evidence
    return bool(jump.rise <= evidence["late_step"] - evidence["early_step"])


def _where(excess: Excess) -> str:
    if not excess.share >= MOSTLY:
        return excess.in_words
    part = "all" if excess.share >= NEARLY_ALL else "most"
    if excess.stage not in _DOING or excess.is_spread:
        return f"{part} of it {excess.in_words}"
    return f"{part} of it in {_DOING[excess.stage]} ({excess.name})"
