"""What an accelerator did during one loop's steps, and how long the host waited for it."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from timepatch._analysis.calls import COMPUTING, Calls
from timepatch._analysis.recorded import RecordedLoop
from timepatch._tables.arrays import (
    NONE,
    Flags,
    Floats,
    Integers,
    Table,
    groups,
    numbered,
    positions,
    sums,
    total,
)

# Short kernels that are launched one by one never leave the device this many seconds behind.
_CLEARLY_BEHIND = 0.5e-3
# Code that ends within this share of the device's backlog after the device does was waiting for it.
_ENDS_TOGETHER = 0.05
# A backlog that changes by under this share of a step's work is being kept at its length.
_STEADY_BACKLOG = 0.1


class DeviceWork:
    """The stretches of the busiest stream, in order. Others run beside it, so they do not add up.

    A stretch is an outermost call, a copy, a wait, or the untimed gap between two of these.
    """

    def __init__(self, loop: RecordedLoop, every_stream: Table) -> None:
        self._loop, self._every_stream = loop, every_stream
        work = _work(every_stream)
        streams = groups(numbered(every_stream["device"], every_stream["stream"])).values()
        busiest = max(streams, key=lambda rows: total(work[rows]))
        self.rows, self.work = every_stream.take(busiest), work[busiest]
        self.step = positions(loop.steps["step"], self.rows["step"])
        self.name = self.rows.labels("device")[self.rows.codes("device")[0]]
        self.is_untimed: Flags = np.isnan(self.rows["stage"])
        self.is_computing = self.in_stage(*COMPUTING)

    def in_stage(self, *stages: str) -> Flags:
        return self.rows.is_among("stage", *stages)

    def by_step(self, values: Floats) -> Floats:
        """Values of stretches, added up for each step."""
        return sums(self.step, values, len(self._loop.steps))

    def during(self, instants: Floats) -> Integers:
        """The stretch that the host was in at each instant, or NONE."""
        return _containing(self.rows["start"], self.rows["duration"], instants)

    @cached_property
    def kind(self) -> Integers:
        """The same number for stretches that are the same part of different steps."""
        return numbered(*(self.rows[name] for name in ("stage", "name", "location")))

    @cached_property
    def unfinished(self) -> Floats:
        """For each step, the work that it left queued and that no later step waited for."""
        growth = self._growth
        added = np.maximum(growth, 0.0)
        return added * (total(growth) / total(added) if total(growth) > 0 else 0.0)

    @cached_property
    def queue_is_full(self) -> bool:
        """Whether the host mostly keeps the same lead. Then any launch may wait for a place."""
        caught_up = self.by_step(np.where(self.rows["end_lag"] < _CLEARLY_BEHIND, 1.0, 0.0)) > 0
        keeps_pace = abs(self._growth) < _STEADY_BACKLOG * self.by_step(self.work)
        return bool(2 * np.count_nonzero(keeps_pace & ~caught_up) > len(caught_up))

    @cached_property
    def _growth(self) -> Floats:
        """Of the device's backlog, in each step."""
        return self.by_step(self.rows["end_lag"] - self.rows["lag"])

    @cached_property
    def untimed_wait(self) -> Floats:
        """Many operators wait for the device inside C, as `nonzero` and `print` do."""
        lag = self.rows["lag"]
        seems_to = self.is_untimed & (lag >= _CLEARLY_BEHIND)
        seems_to &= abs(self.rows["duration"] - lag) <= _ENDS_TOGETHER * lag
        seems_to &= self.rows["end_lag"] < _CLEARLY_BEHIND
        seems_to &= self.loading < _ENDS_TOGETHER * lag
        # Once may be chance.
        usually = 2 * np.bincount(self.kind, seems_to) > np.bincount(self.kind)
        waited: Floats = np.where(usually[self.kind], np.minimum(lag, self.rows["duration"]), 0.0)
        return waited

    @cached_property
    def blocked(self) -> Floats:
        """How long the host waited in each stretch for work queued earlier, on any stream."""
        return self.untimed_wait + self._blocked_in(self.rows["start"], self.rows["duration"])

    @cached_property
    def drains(self) -> Flags:
        """Whether the host began the stretch by waiting for all that it had queued."""
        # A wait for an earlier event, or for another stream, can end with work still queued.
        is_whole = _outlasts_backlog(self.rows) | (self.rows["lag"] < _CLEARLY_BEHIND)
        drains: Flags = (self.rows["blocks"] == 1) & is_whole
        drains |= 2 * self.blocked > self.rows["lag"]
        return drains

    @cached_property
    def loading(self) -> Floats:
        """How much of each stretch the host spent asking for a batch."""
        start, length = self._loop.batches["wait_start"], self._loop.batches["wait_time"]
        known = np.flatnonzero(~np.isnan(start + length))
        if not len(known):
            return np.zeros(len(self.rows))
        known = known[np.argsort(start[known], kind="stable")]
        edges = np.maximum.accumulate(np.column_stack([start, start + length])[known].ravel())
        so_far = np.repeat(np.append(0.0, np.cumsum(length[known])), 2)[1:-1]
        ends = self.rows["start"] + self.rows["duration"]
        before, after = np.interp([self.rows["start"], ends], edges, so_far)
        spent: Floats = after - before
        return spent

    @cached_property
    def blocked_in_waits(self) -> Floats:
        """For each batch. A loader that copies to the device waits for it inside `next()`."""
        return self._blocked_in(self._loop.batches["wait_start"], self._loop.batches["wait_time"])

    def blocked_in_calls(self, calls: Calls) -> Floats:
        waiting = np.flatnonzero(calls.in_stage("sync", "to_device") & ~calls.in_worker)
        table, blocked = calls.table.take(waiting), np.zeros(len(calls))
        found = self._blocked_in(table["start"], table["duration"])
        blocked[waiting] = np.fmin(found, table["self_time"])
        return blocked

    def _blocked_in(self, start: Floats, length: Floats) -> Floats:
        """The time that copies and waits, which lie in these intervals, spent on earlier work."""
        waits = self._every_stream.take(_is_wait(self._every_stream))
        inside = _containing(start, length, waits["start"] + waits["duration"] / 2)
        return sums(inside, np.minimum(waits["lag"], waits["duration"]), len(start))


def device_work(loop: RecordedLoop) -> DeviceWork | None:
    """None without a device's clock, and for files from before its stretches were recorded."""
    if not len(loop.recording.device_stretches):
        return None
    table = Table.of(loop.recording.device_stretches)
    own = positions(loop.steps["step"], table["step"]) != NONE
    rows = np.flatnonzero(own & table.in_rank(loop.rank))
    if not len(rows):
        return None
    return DeviceWork(loop, table.take(rows[np.argsort(table["start"][rows], kind="stable")]))


def _work(rows: Table) -> Floats:
    """Between the certain work and the certain idling lies time in which the host was launching.

    A model launches all the time, so if the device is behind, that was work. Other code may have
    been doing anything before it launched.
    """
    is_behind = np.maximum(rows["lag"], rows["end_lag"]) >= _CLEARLY_BEHIND
    at_most = rows["device_time"] - rows["starved_time"]
    return np.where(rows.is_among("stage", *COMPUTING) & is_behind, at_most, rows["busy_time"])


def _is_wait(rows: Table) -> Flags:
    """The driver may hold up a copy of memory that is not pinned, even with `non_blocking`."""
    was_held = rows.is_among("stage", "to_device") & _outlasts_backlog(rows)
    was_held &= rows["lag"] >= _CLEARLY_BEHIND
    is_wait: Flags = (rows["blocks"] == 1) | was_held
    return is_wait


def _outlasts_backlog(rows: Table) -> Flags:
    """Whether the host stayed in the stretch until the device had done all that came before."""
    outlasts: Flags = rows["duration"] >= (1 - _ENDS_TOGETHER) * rows["lag"]
    return outlasts


def _containing(start: Floats, length: Floats, instants: Floats) -> Integers:
    """Of intervals that do not overlap, the one that holds each instant, or NONE."""
    if not len(start):
        return np.full(len(instants), NONE)
    order = np.argsort(start, kind="stable")
    latest = order[np.maximum(np.searchsorted(start[order], instants, "right") - 1, 0)]
    since = instants - start[latest]
    return np.where((since >= 0) & (since <= length[latest]), latest, NONE)
