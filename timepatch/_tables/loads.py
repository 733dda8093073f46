"""Match the fetch of each batch with the request for it, and with the step that consumed it."""

from __future__ import annotations

import numpy as np

from timepatch._tables.arrays import NONE, Flags, Integers
from timepatch._tables.packing import MISSING
from timepatch._tables.processes import Process
from timepatch._tables.run import Run
from timepatch._tables.timeline import Timeline


class Loads:
    """Columns with a row for each task of each pass, in that order.

    A load is usually a batch, else a fetch or a request that came to nothing.
    """

    def __init__(self, run: Run, timeline: Timeline) -> None:
        self._run = run
        self.of_fetch: dict[Process, Integers] = {}
        self.of_request: dict[Process, Integers] = {}
        self.source, task = self._identify()  # `source` is a position in `run.pass_keys`
        self._count = len(task)
        workers = {p: np.full(len(p.fetch_pass), _or_none(p.worker)) for p in run.processes}
        self.worker = self._scattered(self.of_fetch, workers, NONE)
        delivered = (self.requested("start") != MISSING) & (task != MISSING)
        self.is_batch: Flags = delivered | (self.fetched("made_batch") == 1)
        self.batch = self._numbered(task)

        self.step = np.full(self._count, NONE)
        self.consumed, self.shown = np.zeros(self._count, bool), np.ones(self._count, bool)
        self._consume(timeline)
        self._hide_those_outside(timeline)
        is_childs = run.pass_keys[self.source] >> 32 != run.snapshot.pid
        self.consumed[is_childs] = delivered[is_childs]  # a child's own loop has no steps here
        self.shown &= run.pass_counts[self.source]

    def fetched(self, name: str) -> Integers:
        """A column of each load's fetch, or MISSING."""
        return self._scattered(self.of_fetch, {p: p.fetches[name] for p in self.of_fetch}, MISSING)

    def requested(self, name: str) -> Integers:
        """A column of the request that waited for each load, or MISSING."""
        waits = {p: np.where(p.is_wait, loads, NONE) for p, loads in self.of_request.items()}
        return self._scattered(waits, {p: p.requests[name] for p in waits}, MISSING)

    def overhead(self) -> Integers:
        costs = {process: process.fetch_overhead() for process in self.of_fetch}
        return self._scattered(self.of_fetch, costs, MISSING)

    def _scattered(
        self, loads: dict[Process, Integers], values: dict[Process, Integers], missing: int
    ) -> Integers:
        column = np.full(self._count + 1, missing)  # NONE writes to the spare place at the end
        for process, at in loads.items():
            column[at] = values[process]
        return column[:-1]

    def _identify(self) -> tuple[Integers, Integers]:
        notes = [
            each
            for p in self._run.processes
            for each in ((p.fetch_pass, p.fetches["task"]), (p.request_pass, p.requests["task"]))
        ]
        sources, tasks = (np.concatenate(column) for column in zip(*notes, strict=True))
        order = np.lexsort((tasks, sources))
        order = order[sources[order] != NONE]
        sources, tasks, loads = sources[order], tasks[order], np.full(len(sources), NONE)
        is_new = tasks == MISSING  # each request that got nothing is a load of its own
        is_new[:1] = True
        is_new[1:] |= (sources[1:] != sources[:-1]) | (tasks[1:] != tasks[:-1])
        loads[order] = np.cumsum(is_new) - 1
        parts = iter(np.split(loads, np.cumsum([len(column) for column, _ in notes])))
        for process in self._run.processes:
            self.of_fetch[process], self.of_request[process] = next(parts), next(parts)
        return sources[is_new], tasks[is_new]

    def _numbered(self, task: Integers) -> Integers:
        """A batch has its task's number, unless that leaves gaps which we can close."""
        passes = [self._run.passes[key] for key in self._run.pass_keys.tolist()]
        gapped = np.array([each.gapped for each in passes], bool)[self.source]
        seen_whole = np.array([each.start is not None for each in passes], bool)[self.source]
        before: Integers = np.cumsum(self.is_batch) - self.is_batch
        counted: Integers = before - before[np.searchsorted(self.source, self.source)]
        batch = np.where(gapped & seen_whole, counted, np.maximum(task, NONE))
        return np.where(gapped & ~self.is_batch, NONE, batch)

    def _consume(self, timeline: Timeline) -> None:
        main, recorded = self._run.main, timeline.recorded
        unseen = timeline.used_in_background
        self.consumed[self.of_request[main][unseen[main.requests["task"][unseen] != MISSING]]] = 1
        loads, steps = self.of_request[main][timeline.uses["request"]], timeline.uses["step"]
        self.shown[loads] = steps >= recorded.start
        inside = (steps >= recorded.start) & (steps < recorded.stop)
        self.step[loads[inside]], self.consumed[loads[inside]] = steps[inside], True

    def _hide_those_outside(self, timeline: Timeline) -> None:
        run = self._run
        was_fetched = self.fetched("start") != MISSING
        start, end = (
            np.where(was_fetched, self.fetched(name), self.requested(name))
            for name in ("start", "end")
        )
        in_window = np.isin(self.source, self.source[self.consumed])
        early = (end < timeline.opens) & ~(in_window & self.is_batch)
        late = (self.worker == NONE) & (start >= timeline.closes)
        is_ours = run.pass_keys[self.source] >> 32 == run.snapshot.pid
        self.shown &= ~(is_ours & ~self.consumed & (start != MISSING) & (early | late))


def _or_none(worker: int | None) -> int:
    return NONE if worker is None else worker
