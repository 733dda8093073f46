"""Turn a monitored program's spool into parts, and write them when they are due."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa

from timepatch._recording.feed import Reply
from timepatch._recording.stages import LOADING, STEP_PARTS
from timepatch._rerun.launch import rerun
from timepatch._storage import folder
from timepatch._storage.folder_writer import FolderWriter, Sequel
from timepatch._storage.parts import as_part
from timepatch._storage.replay import SpoolReplay
from timepatch._storage.spool import Position, SpoolReader
from timepatch._tables.arrays import Table, total
from timepatch._tables.backlog import Tables
from timepatch._writer.program import Program

# Only in a detailed step is the loading in the loop's own process told apart from its wait.
_GETTING_DATA = (*LOADING, "wait")
_FIRST_VERDICT = 1.0  # seconds after the first step


class Writer:
    """A disk that fails costs what could not be written, and is tried again each time."""

    def __init__(self, directory: Path, program: Program, reply: Callable[[Reply], None]) -> None:
        self._directory, self._program, self._reply = directory, program, reply
        self._spool = SpoolReader(directory, Position())
        self._replay = SpoolReplay(None, self._may_send_more, self._keep)
        self._files, self._figures = FolderWriter(directory), _Figures()
        self._has_new_part = False
        self._failure: str | None = None
        self._traced: Tables = {}  # the latest steps that have operators

    def run(self) -> None:
        due, has_news, early = 0.0, False, EarlyWrites(self._program.every)
        while True:
            is_over = self._program.is_over  # asked first, so that its last record is still read
            message, request = self._spool.read(), 0
            if message:
                request, has_news = self._replay.add(message), self._replay.has_begun
            if self._replay.is_complete or (is_over and not message):
                self._finish(request)
                return
            began = time.monotonic()
            # A new part's write stands in for a regular one that is near, which saves a build.
            leeway = self._program.every / 2 if self._has_new_part else 0.0
            if request or (has_news and began >= due - leeway):
                self._write()
                self._answer(request)
                took = time.monotonic() - began
                due, has_news = began + max(self._program.every - took, 2 * took), False
            # A new part is written at once, which keeps the spool short however quick steps are.
            elif early.is_due(self._replay.steps, began) or self._has_new_part:
                self._write()
                self._reply(Reply(0, None, None))  # whoever waits for a write is not forgotten
            if not message:
                self._program.wait(due - time.monotonic() if has_news else math.inf)

    def _may_send_more(self, pid: int) -> bool:
        return self._spool.has_more or psutil.pid_exists(pid)

    def _finish(self, request: int) -> None:
        is_complete = self._replay.is_complete
        if self._replay.has_begun and self._write(is_last=True):
            if is_complete and self._traced:
                self._add_reruns()
            self._files.finish(self._spool.position)
        folder.mark_ended(self._directory, folder.FINISHED if is_complete else folder.ABRUPT)
        self._answer(request)

    def _add_reruns(self) -> None:
        """They take some seconds, so all else is on disk first."""
        environment = self._replay.tail()[1]["environment"]
        if len(reruns := rerun(environment, **self._traced)):
            self._write(is_last=True, more={"reruns": reruns})

    def _note(self, tables: Tables) -> None:
        self._figures.add(Table.of(tables["steps"]))
        if len(tables.get("operator_calls", ())):
            self._traced = {name: tables[name] for name in ("operator_calls", "kernels", "steps")}

    def _answer(self, request: int) -> None:
        self._reply(Reply(request, self._figures.take(), self._failure or self._replay.failure))
        self._failure = self._replay.failure = None

    def _keep(self, sealed: Tables) -> None:
        self._note(sealed)
        try:
            self._files.add(as_part(sealed))
            if not self._program.keeps_all:
                self._files.tidy()
        except OSError as error:
            self._failure = folder.why_unwritable(error)
        self._has_new_part = True
        pa.default_memory_pool().release_unused()

    def _write(self, *, is_last: bool = False, more: Tables | None = None) -> bool:
        tail, index = self._replay.tail()
        self._has_new_part = False
        self._note(tail)
        program = self._program
        index["environment"]["monitor"] |= {"silence": program.silence, "memory": program.memory}
        sequel = None if is_last else Sequel(self._replay.saved(), self._spool.position)
        try:
            with contextlib.suppress(ValueError):
                folder.add_to_identity(self._directory, self._replay.launch)
            self._files.publish(as_part(tail | (more or {})), index, sequel)
        except OSError as error:
            self._failure = folder.why_unwritable(error)
            return False
        return True


class EarlyWrites:
    """Further writes soon after the first step, at doubling intervals, so that `watch` need not
    wait `every` seconds for its first verdict.
    """

    def __init__(self, every: float) -> None:
        self._until = every if every < folder.UNWATCHED else 0.0
        self._first_step_at: float | None = None
        self._after = _FIRST_VERDICT

    def is_due(self, steps: int, now: float) -> bool:
        if self._first_step_at is None:
            self._first_step_at = now if steps else None
            return False
        if self._after >= self._until or now - self._first_step_at < self._after:
            return False
        self._after = 2 * (now - self._first_step_at)
        return True


class _Figures:
    """Means over the steps since the last write. Evaluation counts only if nothing else ran."""

    def __init__(self) -> None:
        self._last_step = -1
        self._sums: dict[bool, dict[str, float]] = {}  # by whether the steps evaluate
        self._shares: dict[bool, dict[str, float]] = {}  # of _GETTING_DATA, as last seen
        self._memory: dict[str, float] = {}

    def add(self, table: Table) -> None:
        table = table.take(table["step"] > self._last_step)
        if not len(table):
            return
        self._last_step = int(table["step"][-1])
        table = table.take(table["traced"] != 1)
        evaluates = table.is_among("mode", "eval")
        for mode in np.unique(evaluates).tolist():
            steps = table.take(evaluates == mode)
            stages = [name for name in STEP_PARTS if not np.isnan(steps[name]).all()]
            new = {"steps": len(steps), "step_time": total(steps["duration"])}
            new |= {stage: total(steps[stage]) for stage in stages}
            seen = {stage: total(steps[stage][steps["detailed"] != 0]) for stage in _GETTING_DATA}
            if whole := sum(seen.values()):
                self._shares[mode] = {stage: time / whole for stage, time in seen.items() if time}
            waited = sum(new.get(stage, 0.0) for stage in _GETTING_DATA)
            new |= {stage: share * waited for stage, share in self._shares.get(mode, {}).items()}
            sums = self._sums.setdefault(mode, {})
            sums |= {name: sums.get(name, 0) + value for name, value in new.items()}
        for name in ("memory", "device_memory"):
            if len(read := table[name][~np.isnan(table[name])]):
                self._memory[name] = int(read[-1])
        for name in ("peak_memory", "device_peak_memory"):
            if len(read := table[name][~np.isnan(table[name])]):
                self._memory[name] = max(int(read.max()), self._memory.get(name, 0))

    def take(self) -> dict[str, float] | None:
        if not self._sums:
            return None
        sums, memory = self._sums[min(self._sums)], self._memory
        self._sums, self._memory = {}, {}
        steps = sums.pop("steps")
        means = {name: value / steps for name, value in sums.items()}
        return {"step": self._last_step, "steps": steps, **means, **memory}
