"""One process of a run: its calls, and the fetch or request that each one was part of."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from timepatch._recording.rows import Block, Fetch, Request, Site
from timepatch._recording.stages import COMPUTE_STAGES, STAGES
from timepatch._tables.arrays import (
    NONE,
    Flags,
    Integers,
    Narrow,
    compact,
    groups,
    inherited,
    pick,
    positions,
    sums,
)
from timepatch._tables.calls import join
from timepatch._tables.intervals import containing
from timepatch._tables.notes import Notes, as_columns, cpu_columns
from timepatch._tables.packing import MISSING
from timepatch._tables.segments import Readings, Source, readings_of, unpack

STAGE = {name: code for code, name in enumerate(STAGES)}


class Process:
    """A process as one snapshot shows it. Its rows number sites as it did itself."""

    def __init__(
        self,
        blocks: Sequence[Block],
        notes: Notes,
        shared: Sequence[Site],
        passes: Integers,
        device_times: bytes,
    ) -> None:
        """`passes` has the keys of every process's passes. A note of any other is left out."""
        self.notes = notes
        self.worker = next((block.worker for block in blocks if block.worker is not None), None)
        self.words: tuple[str, ...] = max((block.words for block in blocks), key=len, default=("",))
        self.own_sites: tuple[Site, ...] = max((b.sites for b in blocks), key=len, default=())
        self.has_costs = any(block.costs for block in blocks)  # whether our own cost was measured
        times = np.frombuffer(device_times, np.int64).reshape(-1, 3)
        self.source = Source(blocks, [*shared, *self.own_sites], len(shared), times)
        self._readings = readings_of(self.source)
        self.segments, self.calls = unpack(self.source)
        join(self.segments, self.calls)

        self.requests = as_columns(Request._fields, notes.requests)
        self.fetches = as_columns(Fetch._fields, notes.fetches)
        self.fetches |= cpu_columns([fetch.spent for fetch in notes.fetches])
        self.fetch_pass = positions(passes, self.fetches["pass_key"])
        self.request_pass = positions(passes, self.requests["pass_key"])
        self.is_wait = (self.request_pass != NONE) & (self.requests["is_wait"] == 1)

        stages = np.array([STAGE[site.stage] for site in self.source.sites], np.int8)
        self._stage = stages[self.source.place(self.calls.site)]
        self._during_fetch = self._fetch_at(self.calls.start, self.calls.thread, self._may_help())
        # For each call, the fetch that it was part of, or else the request. Either may be NONE.
        self.call_fetch, self.call_request = self._tie()

    def readings(self, name: str) -> Readings:
        sites = [site for site in self._sites_read if self.source.site(site).name == name]
        chosen = np.isin(self._readings.site, sites)
        return Readings(*(column[chosen] for column in self._readings))

    def datasets(self) -> Integers:
        """The sites whose `__getitem__` a loader itself called."""
        sites = np.unique(self.calls.site[self._begins_a_fetch()]).tolist()
        return np.array([s for s in sites if self.source.site(s).may_be_dataset], np.int64)

    def passes_used(self) -> Integers:
        """The positions of the passes in which something timed ran."""
        works = self._stage != STAGE["wait"]
        fetches, requests = (pd.unique(of[works]) for of in (self.call_fetch, self.call_request))
        used = np.append(pick(self.fetch_pass, fetches), pick(self.request_pass, requests))
        return np.setdiff1d(used, [NONE])

    def computes(self) -> Flags:
        """Which calls are forward, backward or an update, and no part of loading."""
        computes = np.isin(self._stage, [STAGE[name] for name in COMPUTE_STAGES])
        computes &= (self.call_fetch == NONE) & (self.call_request == NONE)
        return computes

    def fetch_overhead(self) -> Integers:
        """Our own cost inside each fetch."""
        count, calls, read = len(self.fetch_pass), self.calls, self.readings("overhead")
        if not self.has_costs:
            return np.full(count, MISSING)
        timers = calls.overhead + calls.outside * self._begins_a_fetch()
        cost = sums(self._during_fetch, timers, count)
        cost += sums(self._fetch_at(read.time, read.thread, False), read.value, count)
        return cost.clip(max=self.fetches["end"] - self.fetches["start"])

    @functools.cached_property
    def _sites_read(self) -> list[int]:
        return list(np.unique(self._readings.site))

    def _begins_a_fetch(self) -> Flags:
        """Which calls ran during a fetch, though their caller did not."""
        begins: Flags = self._during_fetch != NONE
        begins &= pick(self._during_fetch, self.calls.parent) == NONE
        return begins

    def _may_help(self) -> Flags | bool:
        """Which calls count toward a fetch of another thread.

        A dataset may use threads of its own, but in the main process so may anyone.
        """
        threads = self.fetches["thread"][self.fetch_pass != NONE]
        one_thread_fetches = bool((threads == threads[:1]).all())
        return self.worker is not None or (one_thread_fetches and self._stage <= STAGE["collate"])

    def _fetch_at(self, times: Integers, threads: Integers, any_thread: Flags | bool) -> Narrow:
        fetches = np.flatnonzero(self.fetch_pass != NONE).astype(np.int32)
        found = np.full(len(times), NONE, np.int32)
        fetches = fetches[np.argsort(self.fetches["start"][fetches], kind="stable")]
        for thread, rows in groups(self.fetches["thread"][fetches]).items():
            own = fetches[rows]
            at = containing(self.fetches["start"][own], self.fetches["end"][own], times)
            found = np.where((at != NONE) & ((threads == thread) | any_thread), own[at], found)
        return found

    def _tie(self) -> tuple[Narrow, Narrow]:
        if not self.is_wait.any():
            return self._during_fetch, np.broadcast_to(NONE, len(self._during_fetch))
        requests, waits = np.flatnonzero(self.is_wait), np.flatnonzero(self._stage == STAGE["wait"])
        asked = pick(requests, positions(self.requests["start"][requests], self.calls.start[waits]))
        # Requests count down from -2, so that a call inherits whichever of the two is nearer.
        note = self._during_fetch.copy()
        note[waits] = np.where(asked == NONE, NONE, -2 - asked)
        note = inherited(note, self.calls.parent, NONE)
        return compact(np.maximum(note, NONE)), compact(np.maximum(-2 - note, NONE))
