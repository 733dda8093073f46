"""Calls added up by the path of names that led to them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from timepatch._analysis.calls import Calls
from timepatch._recording.stages import STAGES
from timepatch._tables.arrays import Flags, Floats, sums

# Calls below this depth are charged to their ancestor: nobody reads a deeper tree.
_DEEPEST = 40
# The causes of a wait come from its batches and its time from its calls, which differ a little.
# Causes that exceed it by more than this belong to another wait of the same name.
_CAUSES_SLACK = 1.05


@dataclass(frozen=True)
class Node:
    """Seconds per step, or in all where there are no steps."""

    name: str
    stage: str | None  # None for a row that is no call, such as the cause of a wait
    time: float  # with its children
    self_time: float
    device_time: float | None = None  # with its children
    calls: float | None = None
    children: tuple[Node, ...] = ()

    @property
    def cost(self) -> float:
        return self.time if self.device_time is None else self.device_time


def grow(
    calls: Calls,
    self_time: Floats,
    among: Flags,
    weights: Floats | None = None,
    host_weights: Floats | None = None,
) -> tuple[Node, ...]:
    """The outermost nodes, in pipeline order. Recursion is folded into the outer call.

    `weights` are a loop's, for means over its steps. Without them, the nodes hold totals.
    """
    if not among.any():
        return ()
    kinds = max(len(calls.names), 1) * len(STAGES)
    kind = calls.name * len(STAGES) + calls.stage
    node = np.full(len(calls), -1)
    paths: dict[int, int] = {}
    for depth, level in enumerate(calls.levels):
        rows = level[among[level]]
        parent = calls.parent[rows]
        above = np.where(parent >= 0, node[parent], -1)
        folded = (above >= 0) & ((kind[rows] == kind[parent]) | (depth > _DEEPEST))
        node[rows[folded]] = above[folded]
        codes, keys = pd.factorize(((above + 1) * kinds + kind[rows])[~folded])
        numbers = [paths.setdefault(key, len(paths)) for key in keys.tolist()]
        node[rows[~folded]] = np.array(numbers, dtype=np.int64)[codes]

    size = len(paths)
    weights = np.ones(len(calls)) if weights is None else weights
    own = sums(node, self_time * (weights if host_weights is None else host_weights), size)
    timed = np.flatnonzero(~np.isnan(calls.device_self))
    on_device = sums(node[timed], (calls.device_self * weights)[timed], size)
    measured = np.bincount(node[timed] + 1, minlength=size + 1)[1:]
    counts = sums(node, calls.count * weights, size)
    children: list[list[Node]] = [[] for _ in range(size + 1)]
    for key, number in reversed(paths.items()):  # children were numbered after their parents
        parent_slot, rest = divmod(key, kinds)
        name, stage = divmod(rest, len(STAGES))
        inner = tuple(reversed(children[number + 1]))
        device = [child.device_time for child in inner if child.device_time is not None]
        made = Node(
            name=calls.names[name],
            stage=STAGES[stage],
            time=float(own[number]) + sum(child.time for child in inner),
            self_time=float(own[number]),
            device_time=float(on_device[number]) + sum(device)
            if device or measured[number]
            else None,
            calls=float(counts[number]),
            children=inner,
        )
        children[parent_slot].append(made)
    roots = children[0][::-1]  # in order of first call, which the sort keeps within a stage
    return tuple(sorted(roots, key=lambda root: STAGES.index(root.stage or "call")))


def with_parts(nodes: Iterable[Node], name: str, parts: tuple[Node, ...]) -> tuple[Node, ...]:
    """Explain the wait of that name, wherever it lies, by these parts of its self time."""
    explained = sum(part.time for part in parts)
    return tuple(
        replace(node, self_time=max(node.self_time - explained, 0), children=parts + node.children)
        if (node.stage, node.name) == ("wait", name) and explained <= node.self_time * _CAUSES_SLACK
        else replace(node, children=with_parts(node.children, name, parts))
        for node in nodes
    )
