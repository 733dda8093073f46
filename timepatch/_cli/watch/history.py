"""Step time and memory over a whole run, in a fixed amount of memory."""

from __future__ import annotations

import numpy as np

from timepatch._analysis.rises import jump_among
from timepatch._tables.arrays import Floats, Integers, Table, ratio

_BUCKETS = 1024
# Starved workers make one long step and several short ones, so a pace needs many steps.
_LATEST = 48
_POINTS = (_BUCKETS, _BUCKETS // 8)  # among which a jump is looked for
_MEMORY = ("memory", "device_memory")


class History:
    """Steps are added up in buckets, which are joined in pairs whenever they run out."""

    COLUMNS = ("step", "mode", "duration", *_MEMORY)

    def __init__(self) -> None:
        self.steps = 0  # the number of the next one
        self.latest_memory: float | None = None
        self.bucket = 1  # steps in each
        # A row for training and one for evaluation, which is only shown if there is nothing else.
        self._time, self._count = np.zeros((2, _BUCKETS)), np.zeros((2, _BUCKETS))
        self._memory = {name: np.full(_BUCKETS, np.nan) for name in _MEMORY}

    def add(self, steps: Table) -> None:
        steps = steps.take(steps["step"] >= self.steps)
        if not len(steps):
            return
        numbers = steps.codes("step")
        self.steps = int(numbers.max()) + 1
        while self.steps > self.bucket * _BUCKETS:
            self._join_pairs()
        bucket, durations = numbers // self.bucket, steps["duration"]
        known = ~np.isnan(durations)
        at = (steps.is_among("mode", "eval").astype(np.int64)[known], bucket[known])
        np.add.at(self._time, at, durations[known])
        np.add.at(self._count, at, 1)
        for name in _MEMORY:
            np.fmax.at(self._memory[name], bucket, steps[name])
        if len(read := steps["memory"][~np.isnan(steps["memory"])]):
            self.latest_memory = float(read[-1])

    def step_time(self, points: int = _BUCKETS) -> Floats:
        """Means over that many equal periods of the run, or fewer. NaN where none is known."""
        row, starts = int(not self._count[0].any()), self._starts(points)
        time, count = (np.add.reduceat(one[row], starts) for one in (self._time, self._count))
        return np.asarray(time / np.where(count > 0, count, np.nan), np.float64)

    def latest_step_time(self) -> float:
        row = int(not self._count[0].any())
        counts = self._count[row][::-1]
        enough = int(np.searchsorted(np.cumsum(counts), _LATEST)) + 1
        return ratio(float(self._time[row][::-1][:enough].sum()), float(counts[:enough].sum()))

    def memory(self, name: str, points: int) -> Floats:
        """Likewise, the most in each period."""
        return np.asarray(np.fmax.reduceat(self._memory[name], self._starts(points)), np.float64)

    def jump(self) -> int | None:
        """About the step since which steps have been slower, if there is one."""
        for points in _POINTS:
            means = self.step_time(points)
            known = np.flatnonzero(~np.isnan(means))
            if (cut := jump_among(means[known])) is not None:
                return int(self._starts(points)[known[cut]]) * self.bucket
        return None

    def _starts(self, points: int) -> Integers:
        used = -(-self.steps // self.bucket)
        return np.unique(np.arange(points) * used // points)

    def _join_pairs(self) -> None:
        self.bucket *= 2
        self._time, self._count = (
            np.hstack([one[:, ::2] + one[:, 1::2], np.zeros((2, _BUCKETS // 2))])
            for one in (self._time, self._count)
        )
        for name, one in self._memory.items():
            self._memory[name] = np.append(np.fmax(one[::2], one[1::2]), [np.nan] * (_BUCKETS // 2))
