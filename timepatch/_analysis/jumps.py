"""Find the step since which a loop has been slower than it was before."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from timepatch._analysis.condense import step_rows
from timepatch._analysis.rises import first_slow
from timepatch._analysis.steps import LoopSteps
from timepatch._analysis.thresholds import MOSTLY
from timepatch._recording.stages import LOADING, STEP_PARTS
from timepatch._tables.arrays import Flags, Floats, Table, mean, ratio, total

_LEAST_LOST = 0.25  # seconds in all; less is a hiccup
_A_STALL = 3  # a step that alone takes this many times its block's usual time

# If every part of a step slows alike it is the machine, which is news only if it lasts.
_LASTING = 60.0  # seconds, before and after
_A_PART = 0.02  # of a step
_KEEPS_PACE = 0.3  # a part slows by no more than this share of what the guilty one does
_FAR_SLOWER = 3.0  # times; no machine's speed wanders so far
_TOGETHER = (("wait", "sampler", *LOADING), ("forward", "loss", "backward"))
_PARTS = (
    *_TOGETHER,
    *((stage,) for stage in STEP_PARTS if not any(stage in part for part in _TOGETHER)),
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

    def after(self, loop: LoopSteps) -> Flags:
        """That loop's steps since the jump. It may be another rank's."""
        return self._usual(loop, self.late) & (loop.steps["step"] >= self.step)

    def before(self, loop: LoopSteps) -> Flags:
        return self._usual(loop, self.early) & (loop.steps["step"] < self.step)

    def _usual(self, loop: LoopSteps, level: float) -> Flags:
        """Without stalls, which would take the blame though they are not the rise."""
        return loop.steady & (loop.durations <= _A_STALL * self.block * level)

    def growth(self, loop: LoopSteps, values: Floats) -> float:
        """By how much the mean of one value for each step has risen."""
        return mean(values[self.after(loop)]) - mean(values[self.before(loop)])

    def queued_share(self, loop: LoopSteps) -> float:
        """The share of the rise that the loop spent waiting for a core. NaN if unknown."""
        # The loop gives unmeasured steps the whole run's share, which can't show a change.
        recorded = Table.of(loop.recording.steps)
        rows = step_rows(recorded, loop.steps["rank"], loop.steps["step"])
        took = recorded["duration"][rows]
        queued = np.minimum(recorded["runqueue_time"][rows], took)

        def per_step(side: Flags) -> float:
            read = side & ~np.isnan(queued)
            return ratio(total(queued[read]), total(took[read])) * mean(loop.durations[side])

        return (per_step(self.after(loop)) - per_step(self.before(loop))) / self.rise


def find_jump(loop: LoopSteps) -> Jump | None:
    if loop.rise is None:
        return None
    first, early, late, block = loop.rise
    jump = Jump(
        _exact_step(loop, int(np.flatnonzero(loop.steady)[first]), (early + late) / 2),
        early,
        late,
        block,
    )
    if jump.rise * (loop.steady_steps - first) < _LEAST_LOST:
        return None
    lasts = min(early * first, late * (loop.steady_steps - first)) >= _LASTING
    return jump if lasts or _is_not_the_machine(loop, jump) else None


def _exact_step(loop: LoopSteps, row: int, halfway: float) -> int:
    """A long run's loop has only some of its steps, and the jump may lie among those before."""
    before, step = loop.steps["step"][[max(row - 1, 0), row]]
    every = loop.recording.steps
    between = every[(every["step"] > before) & (every["step"] <= step)]
    between = between[between["rank"] == loop.rank]
    between = between[between["mode"].isin(["eval"]) == (loop.mode == "eval")]
    left_out = between[between["thinned"].fillna(False).astype(bool)]
    first = first_slow(left_out["duration"].to_numpy(np.float64), halfway)
    return int(left_out["step"].iloc[first] if first < len(left_out) else step)


def _is_not_the_machine(loop: LoopSteps, jump: Jump) -> bool:
    if jump.queued_share(loop) >= MOSTLY:
        return False
    if jump.late >= _FAR_SLOWER * jump.early:
        return True
    return bool(others_keep_pace(loop, jump.after(loop), jump.before(loop)).all())


def others_keep_pace(loop: LoopSteps, slow: Flags, usual: Flags) -> Flags:
    """For each part of a step beside the one that grew most. A slower machine slows them all."""
    parts = np.array([np.nansum([loop.steps[stage] for stage in part], axis=0) for part in _PARTS])
    early = parts[:, usual].mean(axis=1)
    growth = parts[:, slow].mean(axis=1) - early
    guilty = int(np.argmax(growth))
    others = np.delete(np.arange(len(parts)), guilty)
    least = min(_A_PART * mean(loop.durations[usual]), early[others].max())
    others = others[early[others] >= least]
    keeps_pace: Flags = (growth * early[guilty] <= _KEEPS_PACE * growth[guilty] * early)[others]
    return keeps_pace
