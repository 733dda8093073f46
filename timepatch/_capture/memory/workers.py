"""Read the private memory of loaders' workers: rarely, from outside, and off the loop's thread.

A reading takes milliseconds, since the kernel walks all of a worker's pages. So a short-lived
thread takes it, less often the longer the workers have lived.

Readings are 0.1 s or more apart, so a worker that copies all its pages within two or three of them
raises no finding.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from typing import Any

import psutil

from timepatch._capture.loader import loader_internals
from timepatch._capture.probe import Probe
from timepatch._capture.session import Session
from timepatch._capture.side_thread import start_side_thread
from timepatch._patching.identity import IdentityMap
from timepatch._recording import clock
from timepatch._recording.clock import NEVER
from timepatch._recording.memory import WorkerReading

_SOONEST, _LATEST = 100_000_000, 60_000_000_000  # nanoseconds between rounds of readings
_SHARE_OF_AGE = 0.1
# Rounds are this many times their CPU time apart. The first are closer, for a short run's sake.
_FIRST_ROUNDS, _FIRST_SPACING, _SPACING = 12, 10, 200


class WorkerMemory(Probe):
    """Is told of each pass that has workers."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._pids: IdentityMap[list[int]] = IdentityMap()  # by iterator
        self._due, self._rested, self._born, self._rounds = NEVER, 0, 0, 0
        self._is_reading = False

    def follow(self, iterator: Any) -> None:
        if self.is_on and (pids := loader_internals.worker_pids(iterator)):
            self._pids[iterator], self._born = pids, clock.now()
            self._due = max(self._born, self._rested)

    def pids(self) -> list[int]:
        """A worker that has ended is left out, since another process may get its number."""
        return [
            pid
            for iterator, pids in self._pids.items()
            if not loader_internals.has_shut_down(iterator)
            for pid in pids
        ]

    def each_step(self) -> None:
        if self._due == NEVER or self._is_reading or clock.now() < self._due:
            return
        self._due = NEVER
        if pids := self.pids():
            with contextlib.suppress(RuntimeError):  # no more threads can be had
                self._is_reading = True
                start_side_thread(functools.partial(self._read, pids))

    def stop(self) -> None:
        self._pids.clear()

    def _read(self, pids: list[int]) -> None:
        started = time.thread_time_ns()
        for pid in pids:
            with contextlib.suppress(OSError, ValueError, KeyError, psutil.Error):
                self.session.journal.note(WorkerReading(pid, clock.now(), *memory_of(pid)))
        now, self._rounds = clock.now(), self._rounds + 1
        spacing = _FIRST_SPACING if self._rounds < _FIRST_ROUNDS else _SPACING
        self._rested = now + spacing * (time.thread_time_ns() - started)
        pause = min(max(round(_SHARE_OF_AGE * (now - self._born)), _SOONEST), _LATEST)
        self._due, self._is_reading = max(now + pause, self._rested), False


def memory_of(pid: int) -> tuple[int, int]:
    """Private and allocated bytes. On Linux, neither counts a mapped file that was only read."""
    if sys.platform != "linux":
        info = psutil.Process(pid).memory_full_info()
        return info.uss, info.rss
    with open(f"/proc/{pid}/smaps_rollup", "rb") as file:
        fields = {words[0]: words[1] for words in map(bytes.split, file.read().splitlines())}
    allocated = int(fields[b"Anonymous:"]) * 1024
    return min(int(fields[b"Private_Dirty:"]) * 1024, allocated), allocated
