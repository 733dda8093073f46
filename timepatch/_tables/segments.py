"""Unpack one process's rows, and work out which ran inside which."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from timepatch._recording import rows as raw
from timepatch._recording.rows import Block, Site, TimerCost
from timepatch._tables.arrays import (
    FOREVER,
    NONE,
    Flags,
    Floats,
    Integers,
    Narrow,
    compact,
    pick,
    positions,
    sums,
)
from timepatch._tables.intervals import containing, enclosing

UNMEASURED = NONE
_HEAD, _START, _END, _KEY, _THREAD = _FIELDS = range(5)  # of a row
_DEVICE_MASK = (1 << (raw.ERROR_SHIFT - raw.DEVICE_SHIFT)) - 1
_KINDS = (raw.KIND_MASK >> raw.KIND_SHIFT) + 1


@dataclass
class Source:
    """One process's rows, and what it takes to read them."""

    blocks: Sequence[Block]
    sites: list[Site]  # the recorder's, and from `first_own` on those that the process made itself
    first_own: int
    device_times: Integers  # rows of start, thread and time on the device's clock

    def column(self, field: int) -> Integers:
        """One field of every row."""
        pieces = [np.frombuffer(b.rows, np.int64)[field :: len(_FIELDS)] for b in self.blocks]
        return np.concatenate([np.empty(0, np.int64), *pieces])

    def place(self, numbers: Integers) -> Integers:
        """Where the sites that rows name are in `sites`."""
        own = numbers - raw.CHILD_SITES + self.first_own
        return np.where(numbers >= raw.CHILD_SITES, own, numbers)

    def site(self, number: int) -> Site:
        return self.sites[int(self.place(np.array(number)))]


@dataclass
class Segments:
    """Intervals of time, in order of start on each thread. Most are a whole call; some are a part.

    What autograd's own threads ran has the thread of its backward pass.
    """

    site: Narrow
    kind: Narrow
    start: Integers
    end: Integers
    thread: Integers
    parent: Narrow
    kept: Floats  # the share of its self time that is not our timers' cost


@dataclass
class ProcessCalls:
    """One process's calls, in nanoseconds. `parent` is a position in these same arrays."""

    site: Narrow
    is_layer_backward: Flags
    recomputing: Flags
    device: Narrow  # positions in the process's words; 0 is none
    error: Narrow
    start: Integers
    duration: Integers
    self_time: Integers
    device_time: Integers
    overhead: Integers  # what timing it and its children added to its self time
    outside: Integers  # what timing it added to its caller's
    key: Integers  # its row's; after `join`, only the index that `__getitem__` was given
    thread: Integers
    parent: Narrow


class Readings(NamedTuple):
    """READING rows, in the order they were written."""

    site: Integers
    time: Integers
    value: Integers
    thread: Integers


def unpack(source: Source) -> tuple[Segments, ProcessCalls]:
    """The segments, and a call for each of them, which is yet to be joined with others."""
    rows, start, end = _timed_rows(source)
    head, key, thread = (source.column(field)[rows] for field in (_HEAD, _KEY, _THREAD))
    kind, site = ((head & mask).astype(np.int32) for mask in (raw.KIND_MASK, raw.SITE_MASK))
    recomputing = (head & raw.RECOMPUTING) != 0
    device = ((head >> raw.DEVICE_SHIFT) & _DEVICE_MASK).astype(np.int16)
    error = (head >> raw.ERROR_SHIFT).astype(np.int16)
    overhead, outside = _timer_costs(source.blocks, rows, kind)
    del head, rows
    parent: Narrow = enclosing(thread, start, end).astype(np.int32)
    device_time = _device_times(source.device_times, start, thread)
    for rows_of_engine, passes in _run_by_engine(kind, site, key, start, end, thread):
        thread[rows_of_engine] = thread[passes]
        is_outermost = parent[rows_of_engine] == NONE
        parent[rows_of_engine[is_outermost]] = passes[is_outermost]
    thread, duration = compact(thread), end - start
    self_time = np.maximum(duration - sums(parent, duration, len(start)), 0)
    overhead += sums(parent, outside, len(start))
    kept = (1 - overhead / np.maximum(self_time, 1)).clip(0, 1)
    calls = ProcessCalls(
        site=site,
        is_layer_backward=np.broadcast_to(False, len(start)),
        recomputing=compact(recomputing),
        device=compact(device),
        error=error,
        start=start,
        duration=duration,
        self_time=self_time,
        device_time=device_time,
        overhead=overhead,
        outside=outside,
        key=key,
        thread=thread,
        parent=parent,
    )
    return Segments(site, kind, start, end, thread, parent, kept), calls


def readings_of(source: Source) -> Readings:
    head = source.column(_HEAD)
    rows = np.flatnonzero(head & raw.KIND_MASK == raw.READING)
    others = (source.column(field)[rows] for field in (_START, _KEY, _THREAD))
    return Readings(head[rows] & raw.SITE_MASK, *others)


def _timed_rows(source: Source) -> tuple[Integers, Integers, Integers]:
    """The rows that are segments, in their order, with the start and end of each.

    Calls that began after their site was untimed are left out.
    """
    head, start, end, thread = map(source.column, (_HEAD, _START, _END, _THREAD))
    kind = head & raw.KIND_MASK
    place = source.place(np.where(kind == raw.NODE, 0, head & raw.SITE_MASK))
    until = np.array([FOREVER if s.until is None else s.until for s in source.sites], np.int64)
    is_timed = ((kind == raw.NODE) | (start <= until[place])) & (kind != raw.READING)
    generates = np.array([each.stage == "generate" for each in source.sites], bool)
    generated = np.flatnonzero(generates[place] & (kind == raw.CALL))
    del head, kind, place
    if len(generated):
        _widen(generated, start, end, thread)
    rows = _order(start, thread)
    rows = rows[is_timed[rows]]
    return rows, start[rows], end[rows]


def _timer_costs(
    blocks: Sequence[Block], rows: Integers, kind: Narrow
) -> tuple[Integers, Integers]:
    """The `TimerCost` of these rows. A block that has none takes the last, or else the first."""
    costs = next((block.costs for block in blocks if block.costs), ())
    by_block = []
    for block in blocks:
        given = dict(costs := block.costs or costs)
        usual = given.get(raw.CALL, TimerCost(0, 0))
        by_block.append([given.get(each << raw.KIND_SHIFT, usual) for each in range(_KINDS)])
    inside, outside = np.rint(np.reshape(by_block, (-1, 2))).clip(min=0).astype(np.int64).T
    # One node's end is the next one's start, so none of their cost lies between them.
    of_nodes = slice(raw.NODE >> raw.KIND_SHIFT, None, _KINDS)
    inside[of_nodes] += outside[of_nodes]
    outside[of_nodes] = 0
    ends = np.cumsum([len(block.rows) // raw.ROW.size for block in blocks])
    place = np.searchsorted(ends, rows, side="right") * _KINDS + (kind >> raw.KIND_SHIFT)
    return inside[place], outside[place]


def _widen(generated: Integers, start: Integers, end: Integers, thread: Integers) -> None:
    """A row of generation reaches from one model call to another. Take in any span round those."""
    generated = generated[np.argsort(start[generated])]
    first, last = (
        pick(generated, containing(start[generated], end[generated], at)) for at in (start, end)
    )
    crosses = (first != last) & (thread == thread[generated[0]])
    rows = np.flatnonzero(crosses & (first == NONE))
    np.minimum.at(start, last[rows], start[rows])
    rows = np.flatnonzero(crosses & (last == NONE))
    np.maximum.at(end, first[rows], end[rows])


def _order(starts: Integers, threads: Integers) -> Integers:
    """Rows are written as calls end, so of two that start together the later is the outer."""
    order = len(starts) - 1 - np.argsort(starts[::-1], kind="stable")
    if len(threads) and threads.min() != threads.max():
        order = order[np.argsort(threads[order], kind="stable")]
    return order


def _run_by_engine(
    kind: Narrow, site: Narrow, key: Integers, start: Integers, end: Integers, thread: Integers
) -> list[tuple[Integers, Integers]]:
    """For each of autograd's own threads, its rows and the backward pass that each ran in.

    On an accelerator the nodes and their hooks run there, while the pass's own thread waits.
    """
    nodes, passes = np.flatnonzero(kind == raw.NODE), np.flatnonzero(kind == raw.BACKWARD)
    ran_in = pick(passes, positions(key[passes], site[nodes]))
    is_apart = (ran_in != NONE) & (thread[ran_in] != thread[nodes])
    found = []
    for engine in np.unique(thread[nodes[is_apart]]):
        served = np.unique(ran_in[is_apart & (thread[nodes] == engine)])
        served = served[np.argsort(start[served], kind="stable")]
        rows = np.flatnonzero(thread == engine)
        during = pick(served, containing(start[served], end[served], start[rows]))
        found.append((rows[during != NONE], during[during != NONE]))
    return found


def _device_times(times: Integers, start: Integers, thread: Integers) -> Integers:
    if not len(times):
        return np.broadcast_to(UNMEASURED, len(start))
    found, (starts, threads, elapsed) = np.full(len(start), UNMEASURED), times.T
    for each in np.unique(threads):
        rows, measured = np.flatnonzero(thread == each), threads == each
        position = positions(starts[measured], start[rows])
        found[rows] = pick(elapsed[measured], position, UNMEASURED)
    return found


def innermost_time(segments: Segments, chosen: Flags, times: Integers) -> Integers:
    """How long, up to each of `times`, a chosen segment was the innermost thing on its thread."""
    # Entering a segment changes whether we are in a chosen one only if its parent differs.
    change = chosen.astype(np.int8) - np.append(chosen, False)[segments.parent]
    is_edge = change != 0
    entered, left = (
        _time_since(at[is_edge], change[is_edge], times) for at in (segments.start, segments.end)
    )
    return entered - left


def _time_since(moments: Integers, signs: Narrow, times: Integers) -> Integers:
    """For each of `times`, the signed sum of how long ago the moments before it were."""
    ordered = np.sort(times, axis=None)
    following = np.searchsorted(ordered, moments)
    count = np.cumsum(sums(following, signs, times.size + 1))
    # These may overflow, and the difference below is exact all the same.
    total = np.cumsum(sums(following, signs * moments, times.size + 1))
    place = np.searchsorted(ordered, times)
    since: Integers = count[place] * times - total[place]
    return since
