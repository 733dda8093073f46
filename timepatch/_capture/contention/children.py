"""Measure how many cores the processes that the program has started use, and would like to."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import psutil

from timepatch._capture.contention import scheduler
from timepatch._capture.contention.gil import GilWaits
from timepatch._capture.memory.workers import WorkerMemory
from timepatch._capture.probe import Probe
from timepatch._capture.session import Session
from timepatch._capture.user_code import is_users_file, users_location
from timepatch._faults import contained
from timepatch._recording import clock
from timepatch._recording.events import CORE_USE
from timepatch._recording.multiprocessing_internals import process_names, target_of
from timepatch._recording.rows import Event

_WORTH_NOTING = 0.05  # cores that the children use
_MOST_REMEMBERED = 4096
_MAIN, _WORKERS = 0, -1  # in place of a child's pid


class _Child(NamedTuple):
    """What to call a process, and the user's line that started it."""

    name: str
    location: str | None = None


class ChildProcesses(Probe):
    """A child's own children count as a part of it. Only on Linux."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._known: dict[int, _Child | None] = {}  # by pid; None is a helper of ours
        self._counts: dict[int, tuple[int, int]] = {}  # by thread: on a core, and queued
        self._read_at = self._due = 0

    def start(self) -> None:
        if scheduler.counts_queueing():
            self.intercept(BaseProcess, "start", self._start)
        else:
            self._due = clock.NEVER

    def each_step(self) -> None:
        if (now := clock.now()) < self._due:
            return
        self._due, since = clock.NEVER, time.thread_time_ns()  # a fault leaves it so
        families, before, self._counts = self._families(), self._counts, {}
        if families.keys() - {_MAIN, _WORKERS}:
            spent = {owner: self._count(family, before) for owner, family in families.items()}
            if before:
                self._note(spent, now)
        cost = time.thread_time_ns() - since
        if self.session.probe(GilWaits).has_found_a_wait:  # listing a folder waits for the GIL too
            cost = clock.now() - now
        rest = scheduler.rest_after(cost, now - self.session.began)
        self._read_at, self._due = now, now + rest

    def _families(self) -> dict[int, dict[int, int]]:
        """By whom they count for: threads, each with its process."""
        workers, main = self.session.probe(WorkerMemory).pids(), os.getpid()
        families: dict[int, dict[int, int]] = defaultdict(dict)
        waiting = [(main, _MAIN)]
        while waiting:
            pid, owner = waiting.pop()
            if pid in workers:
                owner = _WORKERS
            elif pid in self._known or (owner == _MAIN and pid != main):  # or a forkserver's
                owner = pid
                if self._child(pid) is None:
                    continue
            for thread in scheduler.threads_of(pid):
                families[owner][thread] = pid
                waiting += [(child, owner) for child in scheduler.children_of(thread, pid)]
        return families

    def _count(self, family: dict[int, int], before: dict[int, tuple[int, int]]) -> tuple[int, int]:
        """Nanoseconds on a core since the last reading, and on one or queued for one."""
        used = wanted = 0
        for thread, pid in family.items():
            run, queued = self._counts[thread] = scheduler.run_and_queued(thread, pid)
            run_before, queued_before = before.get(thread, (0, 0))
            used += max(run - run_before, 0)
            wanted += max(run + queued - run_before - queued_before, 0)
        return used, wanted

    def _note(self, spent: dict[int, tuple[int, int]], now: int) -> None:
        elapsed, alike = now - self._read_at, Counter[_Child]()
        facts: dict[str, Any] = defaultdict(float)
        for owner, (used, wanted) in spent.items():
            whose = {_MAIN: "main", _WORKERS: "workers"}.get(owner, "children")
            facts[f"{whose}_used"] += used / elapsed
            facts[f"{whose}_wanted"] += wanted / elapsed
            if child := self._known.get(owner):
                alike[child] += used
        if facts["children_used"] >= _WORTH_NOTING:
            child = max(alike, key=alike.__getitem__)
            facts |= {"child": child.name, "count": sum(self._known.get(p) == child for p in spent)}
            event = Event(CORE_USE, self._read_at, now, child.location, json.dumps(facts))
            self.session.journal.note(event)

    def _child(self, pid: int) -> _Child | None:
        if pid not in self._known:
            given = process_names().get(pid)
            name = _without_number(given) if given else _program_of(pid)
            self._remember(pid, _Child(name) if name else None)
        return self._known[pid]

    def _remember(self, pid: int, child: _Child | None) -> None:
        if len(self._known) >= _MOST_REMEMBERED:
            self._known = dict([*self._known.items()][_MOST_REMEMBERED // 2 :])
        self._known[pid] = child

    def _start(self, original: Callable[..., Any], process: Any) -> Any:
        target = target_of(process)  # which starting removes
        result = original(process)
        with contained("name a new process"):
            function = target.__func__ if type(target) is MethodType else target
            name = _without_number(process.name)
            if type(function) is FunctionType and is_users_file(function.__code__.co_filename):
                name = function.__name__
            self._remember(process.pid, _Child(name, users_location()))
        return result


def _without_number(name: str) -> str:
    """So that a pool's processes count as alike."""
    return name.rstrip("-:0123456789") or name


def _program_of(pid: int) -> str | None:
    """Its script or executable, and no argument, which may be a secret. None if it is ours."""
    with contextlib.suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        words = process.cmdline()
        if not (words[1:2] == ["-I"] and "timepatch" in "".join(words)):
            script = next((word for word in words[1:3] if word.endswith(".py")), None)
            return os.path.basename(script) if script else process.name()
    return None
