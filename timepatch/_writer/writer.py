"""Turn a monitored program's updates into parts, and write them when they are due."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa

from timepatch._recording.feed import Opening, Reply, Update
from timepatch._recording.stages import LOADING, STEP_PARTS
from timepatch._storage import folder
from timepatch._storage.folder_writer import FolderWriter
from timepatch._storage.parts import as_part
from timepatch._tables.arrays import Table, total
from timepatch._tables.window import Built, Window

if TYPE_CHECKING:
    from timepatch._writer.process import Program

# Only in a detailed step is the loading in the loop's own process told apart from its wait.
_GETTING_DATA = (*LOADING, "wait")
_DAY = 86_400  # seconds; a far longer timeout would overflow


class Writer:
    """A disk that fails costs what could not be written, and is tried again each time."""

    def __init__(self, opening: Opening, program: Program, reply: Callable[[Reply], None]) -> None:
        self._opening, self._program, self._reply = opening, program, reply
        self._directory = Path(opening.directory)
        self._window = Window(opening.pid, opening.start, self._may_send_more)
        self._files, self._figures = FolderWriter(self._directory), _Figures()
        self._latest: Update | None = None
        self._launch: dict[str, Any] = {}
        self._launch_on_disk: dict[str, Any] = {}
        self._failure: str | None = None

    def run(self) -> None:
        due, has_news = 0.0, False
        while True:
            try:
                update = self._program.next_update(
                    max(due - time.monotonic(), 0) if has_news else None
                )
            except EOFError:
                self._finish(folder.ABRUPT, 0)
                return
            if update is not None:
                self._add(update)
                has_news = True
                if update.is_last:
                    self._finish(folder.FINISHED, update.request)
                    return
            began, request = time.monotonic(), update.request if update else 0
            if request or began >= due:
                self._write()
                self._answer(request)
                # An update is a tick old at most, and then has to wait, and to be written.
                took, every = time.monotonic() - began, min(self._opening.every, _DAY)
                due, has_news = began + max(every - self._opening.tick - took, 2 * took), False
            elif self._window.is_full:
                self._build()
                self._reply(Reply(0, None, None))  # whoever waits for a write is not forgotten

    def _may_send_more(self, pid: int) -> bool:
        return self._program.is_ahead or psutil.pid_exists(pid)

    def _add(self, update: Update) -> None:
        if update.gap is not None:
            self._build(seal_all=True)
            self._window.skip(*update.gap)
        self._window.add(update)
        self._latest = update
        self._launch = update.description.launch if update.description else self._launch

    def _finish(self, state: str, request: int) -> None:
        if self._latest is not None and self._write() and state == folder.FINISHED:
            self._files.drop_older_index()
        folder.mark_ended(self._directory, state)
        self._answer(request)

    def _answer(self, request: int) -> None:
        self._reply(Reply(request, self._figures.take(), self._failure))
        self._failure = None

    def _build(self, *, seal_all: bool = False) -> Built:
        try:
            built = self._window.build(seal_all=seal_all)
        except Exception as error:  # a fault of ours must cost these rows, and not all later ones
            self._failure = f"its writer failed with {type(error).__name__}: {error}"
            self._window.discard()
            built = self._window.build()
        if built.sealed is not None:
            self._figures.add(built.sealed["steps"])
            try:
                self._files.add(as_part(built.sealed))
                self._files.tidy()
            except OSError as error:
                self._note(error)
            pa.default_memory_pool().release_unused()
        return built

    def _write(self) -> bool:
        built, latest = self._build(), self._latest
        assert latest is not None
        self._figures.add(built.tail["steps"])
        steps = self._window.sealed_steps + len(built.tail["steps"])
        facts = {
            "seconds": (latest.time - self._opening.start) / 1e9,
            "silence": self._program.silence,
            "memory": self._program.memory,
            "whereabouts": latest.whereabouts,
            "is_complete": latest.is_last,
        }
        index = {"steps": steps, "environment": built.environment | {"monitor": facts}}
        try:
            self._update_identity()
            self._files.publish(as_part(built.tail), index)
        except OSError as error:
            self._note(error)
            return False
        return True

    def _update_identity(self) -> None:
        if self._launch != self._launch_on_disk:
            path = self._directory / folder.IDENTITY
            with contextlib.suppress(ValueError):
                folder.write_json(path, folder.read_json(path) | self._launch)
            self._launch_on_disk = self._launch

    def _note(self, error: OSError) -> None:
        if isinstance(error, FileNotFoundError):
            self._failure = "it has been removed"
        else:
            self._failure = os.strerror(error.errno) if error.errno else str(error)


class _Figures:
    """Means over the steps since the last write. Evaluation counts only if nothing else ran."""

    def __init__(self) -> None:
        self._last_step = -1
        self._sums: dict[bool, dict[str, float]] = {}  # by whether the steps evaluate
        self._shares: dict[bool, dict[str, float]] = {}  # of _GETTING_DATA, as last seen
        self._memory: dict[str, float] = {}

    def add(self, table: pd.DataFrame) -> None:
        table = table[table["step"] > self._last_step]
        if table.empty:
            return
        self._last_step = int(table["step"].iloc[-1])
        evaluates = (table["mode"] == "eval").to_numpy()
        for mode in np.unique(evaluates).tolist():
            steps = Table.of(table).take(evaluates == mode)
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
            if len(read := table[name].dropna()):
                self._memory[name] = int(read.iloc[-1])
        for name in ("peak_memory", "device_peak_memory"):
            if len(read := table[name].dropna()):
                self._memory[name] = max(int(read.max()), self._memory.get(name, 0))

    def take(self) -> dict[str, float] | None:
        if not self._sums:
            return None
        sums, memory = self._sums[min(self._sums)], self._memory
        self._sums, self._memory = {}, {}
        steps = sums.pop("steps")
        means = {name: value / steps for name, value in sums.items()}
        return {"step": self._last_step, "steps": steps, **means, **memory}
