"""Unpack one process's rows, and work out which ran inside which."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from timepatch._recording import rows as raw
from timepatch._recording.rows import Block, Site, TimerCost
from timepatch._tables.arrays import FOREVER, NONE, Flags, Integers, pick, positions, sums
from timepatch._tables.intervals import containing, enclosing

UNMEASURED = NONE
_KINDS = (raw.KIND_MASK >> raw.KIND_SHIFT) + 1


@dataclass
class Source:
    """One process's rows, and what it takes to read them."""

    blocks: Sequence[Block]
    sites: list[Site]  # the recorder's, and from `first_own` on those that the process made itself
    first_own: int
    device_times: Integers  # rows of start, thread and time on the device's clock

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

    site: Integers
    kind: Integers
    recomputing: NDArray[np.bool_]
    device: Integers  # positions in the process's words; 0 is none
    error: Integers
    start: Integers
    end: Integers
    key: Integers
    thread: Integers
    parent: Integers
    self_time: Integers
    device_time: Integers
    overhead: Integers  # what timing it and its children added to its self time
    outside: Integers  # what timing it added to its caller's


class Readings(NamedTuple):
    """READING rows, in the order they were written."""

    site: Integers
    time: Integers
    value: Integers
    thread: Integers


def unpack(source: Source) -> tuple[Segments, Readings]:
    """Calls that began after their site was untimed are left out."""
    table = np.frombuffer(b"".join(block.rows for block in source.blocks), np.int64)
    table = table.reshape(-1, 5).T
    kind, site = table[0] & raw.KIND_MASK, table[0] & raw.SITE_MASK
    is_reading, is_node = kind == raw.READING, kind == raw.NODE
    readings = Readings(*(column[is_reading] for column in (site, table[1], table[3], table[4])))

    until = np.array([FOREVER if s.until is None else s.until for s in source.sites], np.int64)
    is_timed = is_node | (table[1] <= until[source.place(np.where(is_node, 0, site))])
    generates = np.array([each.stage == "generate" for each in source.sites], bool)
    is_generated = generates[source.place(np.where(kind == raw.CALL, site, 0))] & (kind == raw.CALL)
    if is_generated.any():
        table = _widened(table, np.flatnonzero(is_generated))
    order = _order(table[1], table[4])
    order = order[(is_timed & ~is_reading)[order]]
    kind, site, is_node = kind[order], site[order], is_node[order]
    head, start, end, key, thread = (column[order] for column in table)
    del table
    inside, outside = _timer_costs(source.blocks, order, kind)
    # One node's end is the next one's start, so none of their cost lies between them.
    inside, outside = inside + outside * is_node, outside * ~is_node
    parent, duration = enclosing(thread, start, end), end - start
    device_time = _device_times(source.device_times, start, thread)
    for rows_of_engine, passes in _run_by_engine(kind, site, key, start, end, thread):
        thread[rows_of_engine] = thread[passes]
        is_outermost = parent[rows_of_engine] == NONE
        parent[rows_of_engine[is_outermost]] = passes[is_outermost]
    segments = Segments(
        site=site,
        kind=kind,
        recomputing=(head & raw.RECOMPUTING) != 0,
        device=(head >> raw.DEVICE_SHIFT) & ((1 << (raw.ERROR_SHIFT - raw.DEVICE_SHIFT)) - 1),
        error=head >> raw.ERROR_SHIFT,
        start=start,
        end=end,
        key=key,
        thread=thread,
        parent=parent,
        self_time=np.maximum(duration - sums(parent, duration, len(start)), 0),
        device_time=device_time,
        overhead=inside + sums(parent, outside, len(start)),
        outside=outside,
    )
    return segments, readings


def _timer_costs(
    blocks: Sequence[Block], rows: Integers, kind: Integers
) -> tuple[Integers, Integers]:
    """The `TimerCost` of these rows. A block that has none takes the last, or else the first."""
    costs = next((block.costs for block in blocks if block.costs), ())
    by_block = []
    for block in blocks:
        given = dict(costs := block.costs or costs)
        usual = given.get(raw.CALL, TimerCost(0, 0))
        by_block.append([given.get(each << raw.KIND_SHIFT, usual) for each in range(_KINDS)])
    inside, outside = np.rint(np.reshape(by_block, (-1, 2))).clip(min=0).astype(np.int64).T
    ends = np.cumsum([len(block.rows) // raw.ROW.size for block in blocks])
    place = np.searchsorted(ends, rows, side="right") * _KINDS + (kind >> raw.KIND_SHIFT)
    return inside[place], outside[place]


def _widened(table: Integers, generated: Integers) -> Integers:
    """A row of generation reaches from one model call to another. Take in any span round those."""
    head, start, end, key, thread = table
    generated = generated[np.argsort(start[generated])]
    first, last = (
        pick(generated, containing(start[generated], end[generated], at)) for at in (start, end)
    )
    start, end = start.copy(), end.copy()
    crosses = (first != last) & (thread == thread[generated[0]])
    rows = np.flatnonzero(crosses & (first == NONE))
    np.minimum.at(start, last[rows], start[rows])
    rows = np.flatnonzero(crosses & (last == NONE))
    np.maximum.at(end, first[rows], end[rows])
    return np.stack([head, start, end, key, thread])


def _order(starts: Integers, threads: Integers) -> Integers:
    """Rows are written as calls end, so of two that start together the later is the outer."""
    order = len(starts) - 1 - np.argsort(starts[::-1], kind="stable")
    if len(threads) and threads.min() != threads.max():
        order = order[np.argsort(threads[order], kind="stable")]
    return order


def _run_by_engine(
    kind: Integers, site: Integers, key: Integers, start: Integers, end: Integers, thread: Integers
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
    level = chosen.astype(np.int64)
    change = level - pick(level, segments.parent, 0)
    edges = np.flatnonzero(change)
    if not len(edges):
        return np.zeros_like(times)
    at = np.concatenate([segments.start[edges], segments.end[edges]])
    order = np.argsort(at, kind="stable")
    at, inside = at[order], np.cumsum(np.concatenate([change[edges], -change[edges]])[order])
    before = np.concatenate([[0], np.cumsum(inside[:-1] * np.diff(at))])
    last = np.searchsorted(at, times, side="right") - 1
    total: Integers = np.where(last == NONE, 0, before[last] + inside[last] * (times - at[last]))
    return total
