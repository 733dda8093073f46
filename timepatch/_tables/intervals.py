"""Vectorised questions about intervals of time."""

from __future__ import annotations

import numpy as np

from timepatch._tables.arrays import NONE, Floats, Integers


def enclosing(lane: Integers, start: Integers, end: Integers) -> Integers:
    """For each interval, the position of the innermost one that contains it in the same lane.

    They must be sorted by lane and start, the longer first.
    """
    count = len(start)
    parent = np.arange(-1, count - 1)
    parent[1:][lane[1:] != lane[:-1]] = NONE
    parent[1:][np.maximum.accumulate(end)[:-1] < end[1:]] = NONE
    # Begin with the interval before. While that ends too soon, take its own candidate instead:
    # the jumps double, so a run of a million siblings takes twenty rounds.
    unsure = np.flatnonzero((parent != NONE) & (end[parent] < end))
    while len(unsure):
        candidates = parent[parent[unsure]]
        parent[unsure] = candidates
        unsure = unsure[(candidates != NONE) & (end[candidates] < end[unsure])]
    return parent


def containing(starts: Integers, ends: Integers, times: Integers) -> Integers:
    """For each time, the position of the interval that holds it. They are sorted and disjoint."""
    if not len(starts):
        return np.full(len(times), NONE)
    position = np.searchsorted(starts, times, side="right") - 1
    position[times >= ends[position]] = NONE
    return position


class Coverage:
    """The union of intervals that may overlap, as sorted and disjoint ones."""

    def __init__(self, start: Floats, end: Floats) -> None:
        order = np.argsort(start, kind="stable")
        start, reached = start[order], np.maximum.accumulate(end[order])
        opens = np.ones(len(start), dtype=bool)
        opens[1:] = start[1:] > reached[:-1]
        self.start, self.end = start[opens], reached[np.roll(opens, -1)]
        self._before = np.append(0.0, np.cumsum(self.end - self.start))

    def during(self, start: Floats, end: Floats) -> Floats:
        """How much of each of these intervals it covers."""
        return self._until(end) - self._until(start)

    def _until(self, times: Floats) -> Floats:
        begun = np.searchsorted(self.start, times)
        still_to_come = np.maximum(np.append(-np.inf, self.end)[begun] - times, 0.0)
        covered: Floats = self._before[begun] - still_to_come
        return covered


def innermost(start: Floats, end: Floats, parent: Integers, times: Floats) -> Integers:
    """For each time, the position of the innermost of these nested intervals that holds it."""
    order = np.argsort(start, kind="stable")
    found = np.append(NONE, order)[np.searchsorted(start[order], times, side="right")]
    climbing = np.flatnonzero(found != NONE)
    while len(climbing := climbing[end[found[climbing]] < times[climbing]]):
        found[climbing] = parent[found[climbing]]
        climbing = climbing[found[climbing] != NONE]
    return found
