"""Find the step since which a loop has been slower than it was before."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from timepatch._analysis.loops import Loop
from timepatch._analysis.noise import beyond_noise
from timepatch._recording.stages import LOADING, STAGES
from timepatch._tables.arrays import Flags, Floats, mean

# Steps are averaged in blocks, since starved workers make one long step and several short ones.
_MOST_BLOCKS, _LEAST_BLOCK = 400, 2
_BLOCKS_EACH_SIDE = 6
_LEAST_RISE = 0.2  # of a step; a processor's own speed wanders by less
_LEAST_LOST = 0.25  # seconds in all; less is a hiccup
_AT_ONCE = 0.6  # of the rise must come at the jump, and still be there at the end
_STEEPER = 4  # times the rise over the next few blocks
_A_STALL = 3  # a step that alone takes this many times its block's usual time
_ERROR_OF_MEDIAN = 0.93  # times the range between the quartiles, over the root of their number

# If every part of a step slows alike it is the machine, which is news only if it lasts.
_LASTING = 60.0  # seconds, before and after
_A_PART = 0.02  # of a step
_KEEPS_PACE = 0.3  # a part slows by no more than this share of what the guilty one does
_FAR_SLOWER = 3.0  # times; no machine's speed wanders so far
_MOSTLY = 0.5
_TOGETHER = (("wait", "sampler", *LOADING), ("forward", "loss", "backward"))
_PARTS = (
    *_TOGETHER,
    *((stage,) for stage in (*STAGES, "other") if not any(stage in part for part in _TOGETHER)),
)


@dataclass(frozen=True)
class Jump:
    """A lasting rise of the step time, from one step on."""

    step: int  # the number of the first slow one
    early: float  # the usual step before it
    late: float
    block: int  # how many steps were averaged to find it

    @property
    def rise(self) -> float:
        return self.late - self.early

    def after(self, loop: Loop) -> Flags:
        """That loop's steps since the jump. It may be another rank's."""
        return self._usual(loop, self.late) & (loop.steps["step"] >= self.step)

    def before(self, loop: Loop) -> Flags:
        return self._usual(loop, self.early) & (loop.steps["step"] < self.step)

    def _usual(self, loop: Loop, level: float) -> Flags:
        """Without stalls, which would take the blame though they are not the rise."""
        return loop.steady & (loop.durations <= _A_STALL * self.block * level)

    def growth(self, loop: Loop, values: Floats) -> float:
        """By how much the mean of one value for each step has risen."""
        return mean(values[self.after(loop)]) - mean(values[self.before(loop)])

    def queued_share(self, loop: Loop) -> float:
        """The share of the rise that the loop spent waiting for a core. NaN if unknown."""
        queued = np.minimum(loop.steps["runqueue_time"], self.late)  # one stall is not the rise
        return self.growth(loop, queued) / self.rise


def find_jump(loop: Loop) -> Jump | None:
    durations, workers = loop.durations[loop.steady], max(loop.workers, 1)
    size = -(-max(len(durations) // _MOST_BLOCKS, _LEAST_BLOCK) // workers) * workers
    count = len(durations) // size
    blocks = durations[: count * size].reshape(count, size).mean(axis=1)
    if (cut := jump_among(blocks)) is None:
        return None
    early, late = float(np.median(blocks[:cut])), float(np.median(blocks[cut:]))

    near, halfway = (cut - 2) * size, (early + late) / 2
    first = near + _first_slow(durations[near : near + 4 * size], halfway)
    jump = Jump(_exact_step(loop, loop.warm_up + first, halfway), early, late, size)
    if jump.rise * (len(durations) - first) < _LEAST_LOST:
        return None
    lasts = min(early * first, late * (len(durations) - first)) >= _LASTING
    return jump if lasts or _is_not_the_machine(loop, jump) else None


def _first_slow(durations: Floats, halfway: float) -> int:
    """The time lost so far, against a pace between the two, is least just before the jump."""
    return int(np.argmin(np.append(0.0, np.cumsum(durations - halfway))))


def _exact_step(loop: Loop, row: int, halfway: float) -> int:
    """A long run's loop has only some of its steps, and the jump may lie among those before."""
    before, step = loop.steps["step"][[max(row - 1, 0), row]]
    every = loop.recording.steps
    between = every[(every["step"] > before) & (every["step"] <= step)]
    between = between[between["rank"] == loop.rank]
    between = between[between["mode"].isin(["eval"]) == (loop.mode == "eval")]
    left_out = between[between["thinned"].fillna(False).astype(bool)]
    first = _first_slow(left_out["duration"].to_numpy(np.float64), halfway)
    return int(left_out["step"].iloc[first] if first < len(left_out) else step)


def jump_among(blocks: Floats) -> int | None:
    """The first slow one among the mean step times of successive blocks, if they jump."""
    if len(blocks) < 2 * _BLOCKS_EACH_SIDE:
        return None
    cut = _best_cut(blocks)
    return cut if _jumps(blocks[:cut], blocks[cut:]) else None


def _best_cut(blocks: Floats) -> int:
    """Where the later blocks stand out most. A few stalls count as no more than slow blocks."""
    logs = np.log(np.maximum(blocks, np.finfo(float).tiny))
    logs = np.minimum(logs, np.sort(logs)[-_BLOCKS_EACH_SIDE])
    cuts = np.arange(_BLOCKS_EACH_SIDE, len(blocks) - _BLOCKS_EACH_SIDE + 1)
    shortfall = -np.cumsum(logs - logs.mean())[cuts - 1]
    return int(cuts[np.argmax(shortfall / np.sqrt(cuts * (len(blocks) - cuts)))])


def _jumps(before: Floats, after: Floats) -> bool:
    (_, early, high), (low, late, _) = quartiles = [
        np.quantile(side, [0.25, 0.5, 0.75]) for side in (before, after)
    ]
    errors = [
        _ERROR_OF_MEDIAN * (q[2] - q[0]) / np.sqrt(len(side))
        for q, side in zip(quartiles, (before, after), strict=True)
    ]
    rise, few = late - early, _BLOCKS_EACH_SIDE
    if rise < _LEAST_RISE * early or low <= high or not beyond_noise(rise, *errors):
        return False
    at_jump = np.median(after[:few]) - np.median(before[-few:])
    at_end = np.median(after[-few // 2 :]) - early
    # A steady climb also rises across the cut, but hardly more than it does just after it.
    beside = np.median(after[few // 2 : few]) - np.median(after[: few // 2])
    is_sudden = at_jump >= _AT_ONCE * rise and at_jump > _STEEPER * beside
    return bool(is_sudden and at_end >= _AT_ONCE * rise)


def _is_not_the_machine(loop: Loop, jump: Jump) -> bool:
    if jump.queued_share(loop) >= _MOSTLY:
        return False
    if jump.late >= _FAR_SLOWER * jump.early:
        return True
    parts = [sum(np.nan_to_num(loop.steps[stage]) for stage in part) for part in _PARTS]
    early = np.array([mean(np.asarray(part)[jump.before(loop)]) for part in parts])
    growth = np.array([jump.growth(loop, np.asarray(part)) for part in parts])
    guilty = int(np.argmax(growth))
    others = (np.arange(len(parts)) != guilty) & (early >= _A_PART * jump.early)
    others[np.argmax(np.where(np.arange(len(parts)) == guilty, -1.0, early))] = True
    keeps_pace = growth * early[guilty] <= _KEEPS_PACE * growth[guilty] * early
    return bool(keeps_pace[others].all())
