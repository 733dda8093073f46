"""Join segments into calls: an iterator's edges, a coroutine's slices, a layer's autograd nodes."""

from __future__ import annotations

import numpy as np
import pandas as pd

from timepatch._recording import rows as raw
from timepatch._tables.arrays import (
    FOREVER,
    NONE,
    Columns,
    Flags,
    Integers,
    Narrow,
    compact,
    inherited,
    pick,
    pick_position,
    positions,
    sums,
)
from timepatch._tables.segments import UNMEASURED, ProcessCalls, Segments


def join(segments: Segments, calls: ProcessCalls) -> None:
    """`calls` begins with a row for each segment, and ends with one for each call."""
    kind = segments.kind
    is_whole = (kind != raw.NODE) & ((kind < raw.EDGE) | (kind > raw.LAST_SLICE))
    added: Columns = {}
    if not is_whole.all():
        _join_edges(segments, calls)
        is_whole[_join_slices(segments, calls)] = True
        added = _backward_layers(segments, calls)
    calls.key[kind != raw.CALL] = raw.NO_KEY
    if not is_whole.all():
        _keep(calls, is_whole, added)
    np.maximum(calls.self_time, 0, out=calls.self_time)
    np.minimum(calls.overhead, calls.self_time, out=calls.overhead)


def _keep(calls: ProcessCalls, chosen: Flags, added: Columns) -> None:
    """Only these calls, and then those added. An orphan goes to its nearest remaining ancestor."""
    parent = np.concatenate([calls.parent, added.pop("parent", calls.parent[:0])])
    stays = np.append(chosen, np.ones(len(parent) - len(chosen), bool))
    position = inherited(np.where(stays, np.cumsum(stays, dtype=np.int32) - 1, NONE), parent, NONE)
    calls.parent = pick_position(position, parent[stays])
    del parent, position
    for name in [name for name in vars(calls) if name != "parent"]:
        column = getattr(calls, name)[chosen]
        if added:
            column = np.concatenate([column, added.pop(name)])
        setattr(calls, name, column if name in ("self_time", "overhead") else compact(column))


def _redirect_children(calls: ProcessCalls, parts: Integers, into: Integers) -> None:
    target: Narrow = np.arange(len(calls.start), dtype=np.int32)
    target[parts] = into
    calls.parent = pick_position(target, calls.parent)


def _join_edges(segments: Segments, calls: ProcessCalls) -> None:
    """Work before an iterator's first item joins that item, and work after its last joins that."""
    if not (segments.kind == raw.EDGE).any():
        return
    rows = np.flatnonzero((segments.kind == raw.EDGE) | (segments.kind == raw.ITEM))
    rows = rows[np.argsort(segments.start[rows], kind="stable")]
    is_item = segments.kind[rows] == raw.ITEM
    items = pd.Series(np.where(is_item, rows, np.nan)).groupby(calls.key[rows])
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
    first = rows[positions(calls.key[rows], calls.key[last])]
    if not len(first):
        return first
    calls.duration[first] = segments.end[last] - segments.start[first]
    calls.error[first] = calls.error[last]
    into = pick(first, positions(calls.key[first], calls.key[rows]))
    _redirect_children(calls, rows[into != NONE], into[into != NONE])
    for column in (calls.overhead, calls.outside):
        column[first] = sums(into, column[rows], len(column))[first]
    # Coroutines overlap, so what their parents lose is the time covered, not the sum.
    is_call = np.ones(len(calls.start), bool)
    is_call[rows], is_call[first] = False, True
    parents = np.setdiff1d(np.concatenate([first, calls.parent[first]]), [NONE])
    parents = parents[segments.kind[parents] != raw.NODE]  # which are no calls
    children = np.flatnonzero(is_call & np.isin(calls.parent, parents))
    children = children[np.argsort(calls.start[children], kind="stable")]
    ends, parent = calls.start + calls.duration, calls.parent[children]
    child_ends = np.minimum(ends[children], ends[parent])
    reached = pd.Series(child_ends).groupby(parent).cummax().groupby(parent).shift(fill_value=0)
    covered = np.maximum(child_ends - np.maximum(calls.start[children], reached.to_numpy()), 0)
    calls.self_time[parents] = (calls.duration - sums(parent, covered, len(ends)))[parents]
    return first


def _backward_layers(segments: Segments, calls: ProcessCalls) -> Columns:
    """A new call for each layer call in each backward pass, nested as the forward calls were."""
    count, kind = len(segments.start), segments.kind
    nodes, made_by, ran_in = _known_nodes(segments, calls)
    if not len(nodes):
        return {}
    pass_of, layer_of, above, row = _pairs(segments, nodes, made_by, ran_in)
    del made_by, ran_in
    size = len(pass_of)

    # Recomputation, and the nodes that follow from it, are not the cost of the node they ran in.
    is_node = kind == raw.NODE
    guests = np.flatnonzero(
        (is_node | calls.recomputing) & np.append(is_node, False)[segments.parent]
    )
    hosted = sums(segments.parent[guests], np.maximum(calls.duration[guests], 0), count)[nodes]
    unhosted: Integers = np.maximum(calls.duration[nodes] - hosted, 0)
    duration = sums(row, unhosted, size)
    del hosted, unhosted
    start = np.full(size, FOREVER)
    np.minimum.at(start, row, segments.start[nodes])
    for level in _deepest_first(above):
        np.minimum.at(start, above[level], start[level])
        np.add.at(duration, above[level], duration[level])

    _redirect_children(calls, nodes, count + row)
    recomputed = guests[calls.recomputing[guests]]
    host = positions(nodes, segments.parent[recomputed])
    calls.parent[recomputed] = pick(pass_of, pick(row, host))
    parent: Narrow = np.where(above == NONE, pass_of, count + above).astype(np.int32)

    # The pass loses its layers' time, and that of the recomputation which has moved up to it.
    passes = np.flatnonzero(kind == raw.BACKWARD)
    inner = sums(np.where(is_node, NONE, calls.parent), calls.duration, count + size)[passes]
    inner += sums(parent, duration, count + size)[passes]
    calls.self_time[passes] = np.maximum(calls.duration[passes] - inner, 0)
    return {
        "site": segments.site[layer_of],
        "is_layer_backward": np.broadcast_to(True, size),
        "recomputing": np.broadcast_to(False, size),
        "device": calls.device[layer_of],
        "error": np.zeros(size, calls.error.dtype),
        "start": start,
        "duration": duration,
        "self_time": sums(row, calls.self_time[nodes], size),
        "device_time": np.broadcast_to(UNMEASURED, size),
        "overhead": sums(row, calls.overhead[nodes], size),
        "outside": np.broadcast_to(0, size),
        "key": np.broadcast_to(raw.NO_KEY, size),
        "thread": compact(segments.thread[pass_of]),
        "parent": parent,
    }


def _known_nodes(segments: Segments, calls: ProcessCalls) -> tuple[Integers, Integers, Integers]:
    """Autograd's nodes, the layer call that made each, and the backward pass that it ran in."""
    layers, passes, nodes = (
        np.flatnonzero(segments.kind == kind) for kind in (raw.LAYER, raw.BACKWARD, raw.NODE)
    )
    made_by = pick_position(layers, positions(calls.key[layers], calls.key[nodes]))
    ran_in = pick(passes, positions(calls.key[passes], segments.site[nodes]))
    known = (made_by != NONE) & (ran_in != NONE)
    return nodes[known], made_by[known], ran_in[known]


def _pairs(
    segments: Segments, nodes: Integers, made_by: Integers, ran_in: Integers
) -> tuple[Integers, Integers, Integers, Integers]:
    """Each pair of a pass and a layer call that has nodes in it, or whose inner calls have.

    Gives each pair's pass, its layer call and the pair around it, and then each node's pair.
    """
    count = len(segments.start)
    # The layer call that each one was made in. A recomputed one is made in a node of that call.
    stands_for = np.where(segments.kind == raw.LAYER, np.arange(count, dtype=np.int32), NONE)
    stands_for[nodes] = made_by
    outer_layer = pick_position(inherited(stands_for, segments.parent, NONE), segments.parent)
    del stands_for

    pairs = frontier = _distinct(ran_in * count + made_by)
    while len(frontier):
        outer = outer_layer[frontier % count]
        frontier = _distinct((frontier - frontier % count + outer)[outer != NONE])
        frontier = frontier[pick(pairs, np.searchsorted(pairs, frontier)) != frontier]
        pairs = np.sort(np.concatenate([pairs, frontier]), kind="stable")
    row = np.searchsorted(pairs, ran_in * count + made_by)
    pass_of, layer_of = np.divmod(pairs, count)
    outer = outer_layer[layer_of]
    above = np.where(outer == NONE, NONE, np.searchsorted(pairs, pass_of * count + outer))
    return pass_of, layer_of, above, row


def _distinct(values: Integers) -> Integers:
    """As `np.unique`, whose hash table is slow and large where few values are alike."""
    ordered = np.sort(values)
    distinct: Integers = ordered[np.diff(ordered, prepend=NONE) != 0]
    return distinct


def _deepest_first(parent: Integers) -> list[Integers]:
    """The positions at each depth below the roots."""
    levels, at_depth = [], parent == NONE
    while (at_depth := np.append(at_depth, False)[parent]).any():
        levels.append(np.flatnonzero(at_depth))
    return levels[::-1]
