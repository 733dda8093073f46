"""A set of calls: how they nest, where they ran, and what each one really cost."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from timepatch._recording.stages import LAYER_STAGES, STAGES
from timepatch._tables.arrays import (
    NONE,
    Flags,
    Floats,
    Integers,
    Table,
    groups,
    pick,
    positions,
    sums,
)

COMPUTING = (*LAYER_STAGES, "backward", "optimizer")


def place_of(stage: str) -> int:
    """Its place in `STAGES`. One that a later release added counts as a plain call."""
    return STAGES.index(stage if stage in STAGES else "call")


class Calls:
    """Rows of a condensed table, each of which stands for `count` like calls.

    A call whose parent lies outside the set counts as outermost. Where a device was measured,
    `blocked` is the part of each call that waited for it.
    """

    def __init__(self, table: Table, blocked: Floats | None = None) -> None:
        self.table = table
        self.blocked = np.zeros(len(table)) if blocked is None else blocked
        self.names = table.labels("name")
        self.name = table.codes("name")
        places = np.array([place_of(stage) for stage in table.labels("stage")], np.int64)
        self.stage = pick(places, table.codes("stage"), place_of("call"))
        self._stage_byte = self.stage.astype(np.int8)
        self.in_worker: Flags = ~np.isnan(table["worker"])
        self.parent = positions(table["id"], table["parent"])
        self._lift_closures()

    def _lift_closures(self) -> None:
        """Forward and backward may run inside an optimizer's step, but are not its cost."""
        is_update = self.in_stage("optimizer")
        inside = np.flatnonzero(np.append(is_update, False)[self.parent] & ~self.in_stage("sync"))
        self.ran_in = self.parent.copy() if len(inside) else self.parent
        self.parent[inside] = self.parent[self.parent[inside]]

    def __len__(self) -> int:
        return len(self.table)

    @property
    def count(self) -> Floats:
        return self.table["count"]

    def in_stage(self, *stages: str) -> Flags:
        chosen = np.zeros(len(self), dtype=bool)
        for stage in set(stages).intersection(STAGES):
            chosen |= self._stage_byte == STAGES.index(stage)
        return chosen

    def named(self, *names: str) -> Flags:
        chosen: Flags = np.array([name in names for name in self.names], dtype=bool)[self.name]
        return chosen

    def of_loader(self, loader: str | None) -> Flags:
        return self.table.is_among("loader", loader)

    def waits_for(self, loader: str | None) -> Flags:
        """The main process's waits for that loader's batches."""
        return self.in_stage("wait") & self.of_loader(loader) & ~self.in_worker

    def by_name(self, values: Floats, among: Flags) -> dict[str, float]:
        """The totals that are above nothing, largest first."""
        totals = sums(self.name[among], values[among], len(self.names))
        order = np.lexsort((np.array(self.names), -totals))[: np.count_nonzero(totals > 0)]
        return {self.names[code]: float(totals[code]) for code in order}

    @cached_property
    def levels(self) -> list[Integers]:
        """The calls at each depth, outermost first."""
        return levels_of(self.parent)

    def with_children(self, chosen: Flags) -> Flags:
        chosen = chosen.copy()
        for rows in self.levels[1:]:
            chosen[rows] |= chosen[self.parent[rows]]
        return chosen

    def outermost(self, chosen: Flags) -> Flags:
        """The chosen calls that ran inside no other chosen call."""
        inside: Flags = np.append(self.with_children(chosen), False)[self.parent]
        return chosen & ~inside

    @cached_property
    def in_loop(self) -> Flags:
        """The calls of the thread that runs the loop, the only ones that add up to a step."""
        roots = (self.parent == NONE) & ~self.in_worker
        return self.with_children(roots & (self.table["on_loop_thread"] == 1))

    @cached_property
    def device_self(self) -> Floats:
        """Time on an accelerator's clock, less the children's. NaN where there is none."""
        if np.isnan(self.table["device_time"]).all():
            return self.table["device_time"]
        whole = self.table["device_time"]
        inner, carried = np.zeros(len(self)), np.nan_to_num(whole)
        for rows in reversed(levels_of(self.ran_in)[1:]):
            # A call with no device time of its own passes its children's on up.
            carried[rows] = np.where(np.isnan(whole[rows]), inner[rows], carried[rows])
            np.add.at(inner, self.ran_in[rows], carried[rows])
        return np.maximum(whole - inner, 0.0)

    @cached_property
    def cost(self) -> Floats:
        """Self time, with an accelerator's work charged to the call that queued it."""
        on_host = np.nan_to_num(self.table["self_time"]) - self.blocked
        only_queues = self.in_stage(*COMPUTING, "to_device") & ~np.isnan(self.device_self)
        return np.where(only_queues, self.device_self, np.fmax(on_host, self.device_self))


def levels_of(parent: Integers) -> list[Integers]:
    """The rows at each depth, outermost first, given the row of each one's parent."""
    depth, above = (parent >= 0).astype(np.int64), parent.copy()
    for _ in range(len(parent).bit_length()):  # each pass doubles the distance climbed
        climbing = np.flatnonzero(above >= 0)
        depth[climbing] += depth[above[climbing]]
        above[climbing] = above[above[climbing]]
    return list(groups(depth.astype(np.min_scalar_type(depth.max(initial=0)))).values())


def with_inner(values: Floats, parent: Integers) -> Floats:
    """Each row's value, and those of all the rows below it."""
    totals = values.copy()
    for rows in reversed(levels_of(parent)[1:]):
        np.add.at(totals, parent[rows], totals[rows])
    return totals
