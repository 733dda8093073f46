"""Vectorised questions about intervals of time."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
NONE = -1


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
    return np.where((position >= 0) & (times < ends[position]), position, NONE)


def total_by(group: Integers, values: Integers, groups: int) -> Integers:
    """The sum of `values` in each group, leaving out those whose group is NONE."""
    return np.bincount(group + 1, values, groups + 1)[1:].astype(np.int64)


def inherited(values: Integers, parent: Integers, missing: int) -> Integers:
    """Fill each missing value from the nearest ancestor that has one."""
    values, source = values.copy(), parent.copy()
    empty = np.flatnonzero((values == missing) & (source != NONE))
    while len(empty):
        above = source[empty]
        values[empty], source[empty] = values[above], source[above]
        empty = empty[(values[empty] == missing) & (source[empty] != NONE)]
    return values


def lookup(keys: Integers, wanted: Integers) -> Integers:
    """The position of each wanted value among `keys`, or NONE."""
    if not len(keys):
        return np.full(len(wanted), NONE)
    order = np.argsort(keys, kind="stable")
    position = order[np.minimum(np.searchsorted(keys, wanted, sorter=order), len(keys) - 1)]
    return np.where(keys[position] == wanted, position, NONE)


def pick(values: Integers, position: Integers, missing: int = NONE) -> Integers:
    """`values[position]`, with `missing` where the position is NONE."""
    picked: Integers = np.append(values, missing)[position]
    return picked
