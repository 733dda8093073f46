"""Join segments into calls: an iterator's edges, a coroutine's slices, a layer's autograd nodes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from timepatch._recording import rows as raw
from timepatch._tables.arrays import (
    FOREVER,
    NONE,
    Flags,
    Integers,
    inherited,
    pick,
    positions,
    sums,
)
from timepatch._tables.segments import UNMEASURED, Segments


@dataclass
class ProcessCalls:
    """One process's calls, in nanoseconds. `parent` is a position in these same arrays."""

    site: Integers
    is_layer_backward: NDArray[np.bool_]
    recomputing: NDArray[np.bool_]
    device: Integers
    error: Integers
    start: Integers
    duration: Integers
    self_time: Integers
    device_time: Integers
    overhead: Integers
    outside: Integers
    index: Integers
    thread: Integers
    parent: Integers

    def keep(self, rows: Integers) -> None:
        """Only these calls, in this order. An orphan goes to its nearest remaining ancestor."""
        position = np.full(len(self.start), NONE)
        position[rows] = np.arange(len(rows))
        position = inherited(position, self.parent, NONE)
        for name, column in vars(self).items():
            setattr(self, name, column[rows])
        self.parent = pick(position, self.parent)

    def extend(self, others: ProcessCalls) -> None:
        for name, column in vars(self).items():
            setattr(self, name, np.concatenate([column, getattr(others, name)]))


def join(segments: Segments) -> ProcessCalls:
    kind = segments.kind
    calls = ProcessCalls(
        site=segments.site,
        is_layer_backward=np.zeros(len(kind), bool),
        recomputing=segments.recomputing,
        device=segments.device,
        error=segments.error,
        start=segments.start,
        duration=segments.end - segments.start,
        self_time=segments.self_time,
        device_time=segments.device_time,
        overhead=segments.overhead,
        outside=segments.outside,
        index=np.where(kind == raw.CALL, segments.key, raw.NO_KEY),
        thread=segments.thread,
        parent=segments.parent,
    )
    is_part = (kind == raw.NODE) | ((kind >= raw.EDGE) & (kind <= raw.LAST_SLICE))
    if is_part.any():
        _join_parts(segments, calls, whole=~is_part)
    calls.overhead = np.minimum(calls.overhead, calls.self_time)
    return calls


def _join_parts(segments: Segments, calls: ProcessCalls, whole: Flags) -> None:
    for name in ("error", "self_time", "overhead", "outside"):  # the segments keep theirs
        setattr(calls, name, getattr(calls, name).copy())
    _join_edges(segments, calls)
    whole[_join_slices(segments, calls)] = True
    _add_backward_layers(segments, calls)
    added = np.arange(len(whole), len(calls.start))
    calls.keep(np.concatenate([np.flatnonzero(whole), added]))
    calls.self_time = calls.self_time.clip(min=0)


def _redirect_children(calls: ProcessCalls, parts: Integers, into: Integers) -> None:
    target = np.arange(len(calls.start))
    target[parts] = into
    calls.parent = pick(target, calls.parent)


def _join_edges(segments: Segments, calls: ProcessCalls) -> None:
    """Work before an iterator's first item joins that item, and work after its last joins that."""
    if not (segments.kind == raw.EDGE).any():
        return
    rows = np.flatnonzero((segments.kind == raw.EDGE) | (segments.kind == raw.ITEM))
    rows = rows[np.argsort(segments.start[rows], kind="stable")]
    is_item = segments.kind[rows] == raw.ITEM
    items = pd.Series(np.where(is_item, rows, np.nan)).groupby(segments.key[rows])
    nearest = items.ffill().fillna(items.bfill()).fillna(NONE).to_numpy().astype(np.int64)
    joins = ~is_item & (nearest != NONE)
    edges, into = rows[joins], nearest[joins]
    for column in (calls.duration, calls.self_time, calls.overhead, calls.outside):
        np.add.at(column, into, column[edges])
    _redirect_children(calls, edges, into)


def _join_slices(segments: Segments, calls: ProcessCalls) -> Integers:
    """A finished coroutine's first slice becomes its row. Returns those."""
    last = np.flatnonzero(segments.kind == raw.LAST_SLICE)
    rows = np.flatnonzero((segments.kind == raw.SLICE) | (segments.kind == raw.LAST_SLICE))
    rows = rows[np.argsort(segments.start[rows], kind="stable")]
    first = rows[positions(segments.key[rows], segments.key[last])]
    if not len(first):
        return first
    calls.duration[first] = segments.end[last] - segments.start[first]
    calls.error[first] = segments.error[last]
    into = pick(first, positions(segments.key[first], segments.key[rows]))
    _redirect_children(calls, rows[into != NONE], into[into != NONE])
    for column in (calls.overhead, calls.outside):
        column[first] = sums(into, column[rows], len(column))[first]
    # Coroutines overlap, so what their parents lose is the time covered, not the sum.
    is_call = np.ones(len(calls.start), bool)
    is_call[rows], is_call[first] = False, True
    parents = np.setdiff1d(np.concatenate([first, calls.parent[first]]), [NONE])
    children = np.flatnonzero(is_call & np.isin(calls.parent, parents))
    children = children[np.argsort(calls.start[children], kind="stable")]
    ends, parent = calls.start + calls.duration, calls.parent[children]
    child_ends = np.minimum(ends[children], ends[parent])
    reached = pd.Series(child_ends).groupby(parent).cummax().groupby(parent).shift(fill_value=0)
    covered = np.maximum(child_ends - np.maximum(calls.start[children], reached.to_numpy()), 0)
    calls.self_time[parents] = (calls.duration - sums(parent, covered, len(ends)))[parents]
    return first


def _add_backward_layers(segments: Segments, calls: ProcessCalls) -> None:
    """Append a call for each layer call in each backward pass, nested as the forward calls were."""
    count, kind = len(segments.start), segments.kind
    layers, passes = np.flatnonzero(kind == raw.LAYER), np.flatnonzero(kind == raw.BACKWARD)
    nodes = np.flatnonzero(kind == raw.NODE)
    made_by = pick(layers, positions(segments.key[layers], segments.key[nodes]))
    ran_in = pick(passes, positions(segments.key[passes], segments.site[nodes]))
    known = (made_by != NONE) & (ran_in != NONE)
    nodes, made_by, ran_in = nodes[known], made_by[known], ran_in[known]
    if not len(nodes):
        return

    # The layer call that each one was made in. A recomputed one is made in a node of that call.
    stands_for = np.where(kind == raw.LAYER, np.arange(count), NONE)
    stands_for[nodes] = made_by
    outer_layer = pick(inherited(stands_for, segments.parent, NONE), segments.parent)

    pairs = frontier = np.unique(ran_in * count + made_by)
    while len(frontier):
        outer = outer_layer[frontier % count]
        frontier = np.setdiff1d((frontier - frontier % count + outer)[outer != NONE], pairs)
        pairs = np.union1d(pairs, frontier)
    pass_of, layer_of = np.divmod(pairs, count)
    outer = outer_layer[layer_of]
    above = np.where(outer == NONE, NONE, np.searchsorted(pairs, pass_of * count + outer))
    row = np.searchsorted(pairs, ran_in * count + made_by)

    # Recomputation, and the nodes that follow from it, are not the cost of the node they ran in.
    guests = np.flatnonzero(
        ((kind == raw.NODE) | segments.recomputing) & (pick(kind, segments.parent) == raw.NODE)
    )

    hosted = sums(segments.parent[guests], np.maximum(calls.duration[guests], 0), count)
    duration = sums(row, np.maximum(calls.duration - hosted, 0)[nodes], len(pairs))
    start = np.full(len(pairs), FOREVER)
    np.minimum.at(start, row, segments.start[nodes])
    for level in _deepest_first(above):
        np.minimum.at(start, above[level], start[level])
        np.add.at(duration, above[level], duration[level])

    _redirect_children(calls, nodes, count + row)
    recomputed = guests[segments.recomputing[guests]]
    host = positions(nodes, segments.parent[recomputed])
    calls.parent[recomputed] = pick(ran_in, host)
    added = ProcessCalls(
        site=segments.site[layer_of],
        is_layer_backward=np.ones(len(pairs), bool),
        recomputing=np.zeros(len(pairs), bool),
        device=segments.device[layer_of],
        error=np.zeros(len(pairs), np.int64),
        start=start,
        duration=duration,
        self_time=sums(row, segments.self_time[nodes], len(pairs)),
        device_time=np.full(len(pairs), UNMEASURED),
        overhead=sums(row, segments.overhead[nodes], len(pairs)),
        outside=np.zeros(len(pairs), np.int64),
        index=np.full(len(pairs), raw.NO_KEY),
        thread=segments.thread[pass_of],
        parent=np.where(above == NONE, pass_of, count + above),
    )
    calls.extend(added)

    # The pass loses its layers' time, and that of the recomputation which has moved up to it.
    is_node = np.concatenate([kind == raw.NODE, np.zeros(len(pairs), bool)])
    inner = sums(np.where(is_node, NONE, calls.parent), calls.duration, len(calls.start))
    calls.self_time[passes] = np.maximum(calls.duration - inner, 0)[passes]


def _deepest_first(parent: Integers) -> list[Integers]:
    """The positions at each depth below the roots."""
    levels, at_depth = [], parent == NONE
    while (at_depth := np.append(at_depth, False)[parent]).any():
        levels.append(np.flatnonzero(at_depth))
    return levels[::-1]
