"""How much each rank of a job works beyond the others, over the whole run, in fixed memory."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from timepatch._tables.arrays import Floats, Integers, Table, groups

_WAITS = ("communication", "sync", "backward")
COLUMNS = ("step", "mode", "duration", "overhead", "device_memory", *_WAITS)
# The shares of a step at which a picture's shade changes. Ranks on like machines differ by less.
SHADES = (0.05, 0.1, 0.2, 0.4)
_PERIODS = 1024
_FEWEST_STEPS = 10  # in a column; in any single step some rank is late by chance


class ExtraWork(NamedTuple):
    """Each rank's own work beyond the middle rank's, as a share of a step. NaN with no step."""

    ranks: Integers
    edges: Integers  # the first step of each column, and the one after the last
    shares: Floats  # a row for each rank

    def standing_out(self) -> Integers:
        """The rows, from the one that is furthest beyond the others over the run."""
        return np.argsort(-np.nansum(self.shares.clip(min=0) ** 2, axis=1), kind="stable")


class RankGrid:
    """Training steps are added up in periods, which are joined in pairs whenever they run out."""

    def __init__(self) -> None:
        self._period, self._first, self._end = 1, np.iinfo(np.int64).max, 0
        self._sums: dict[int, Floats] = {}  # rows of steps, of their time, and of own work in it

    @classmethod
    def of(cls, steps: Table) -> RankGrid:
        grid = cls()
        for rank, rows in groups(steps.codes("rank").clip(min=0)).items():
            grid.add(rank, steps.take(rows))
        return grid

    def add(self, rank: int, steps: Table) -> None:
        """A rank's own work is its step, less the places where it waits for the others."""
        steps = steps.take(~steps.is_among("mode", "eval") & (steps["step"] >= 0))
        if not len(steps):
            return
        numbers = steps.codes("step")
        self._first = min(self._first, int(numbers.min()))
        self._end = max(self._end, int(numbers.max()) + 1)
        while self._end > self._period * _PERIODS:
            self._join_pairs()
        # On an accelerator, and where exchanges were not timed, the wait may lie in backward.
        is_exact = (steps["communication"] > 0).any() and not (steps["device_memory"] > 0).any()
        waits = _WAITS[:1] if is_exact else _WAITS
        time = np.nan_to_num(steps["duration"]) - np.nan_to_num(steps["overhead"])
        own = time - sum(np.nan_to_num(steps[stage]) for stage in waits)
        periods, sums = (
            numbers // self._period,
            self._sums.setdefault(rank, np.zeros((3, _PERIODS))),
        )
        sums += [np.bincount(periods, values, _PERIODS) for values in (None, time, own)]

    def excess(self, most_columns: int, since: int = 0) -> ExtraWork | None:
        """None unless several ranks have steps."""
        first, end = max(self._first, since) // self._period, -(-self._end // self._period)
        if len(self._sums) < 2 or first >= end:
            return None
        columns = min(most_columns, max((end - first) * self._period // _FEWEST_STEPS, 1))
        starts = first + np.unique(np.arange(columns) * (end - first) // columns)
        ranks = sorted(self._sums)
        sums = np.add.reduceat([self._sums[rank] for rank in ranks], starts, axis=2)
        steps, time, own = sums.transpose(1, 0, 2)
        work = own / np.where(steps > 0, steps, np.nan)
        # Of two ranks, the quicker is the middle one. Sorting puts those with no step last.
        middle = (np.count_nonzero(steps, axis=0) - 1) // 2
        usual = np.sort(work, axis=0)[middle, np.arange(len(starts))]
        step_time = time.sum(axis=0) / steps.sum(axis=0).clip(min=1)
        edges = np.append(starts * self._period, self._end).clip(min=self._first)
        shares = (work - usual) / np.where(step_time > 0, step_time, np.nan)
        return ExtraWork(np.array(ranks), edges, shares)

    def _join_pairs(self) -> None:
        self._period *= 2
        for rank, sums in self._sums.items():
            self._sums[rank] = np.pad(sums[:, ::2] + sums[:, 1::2], ((0, 0), (0, _PERIODS // 2)))


def shades(shares: Floats) -> Integers:
    """From 0, for a rank like the others, to the number of `SHADES`. -1 where it has no step."""
    return np.where(np.isnan(shares), -1, np.digitize(shares, SHADES))
