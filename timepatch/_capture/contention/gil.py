"""Measure how long the loop waits for the GIL, and which thread holds it at which line.

While the loop is often off its core and other threads compute, a side thread looks at some steps
every 10 ms. To wake it needs the GIL, so it knows whether that was held, and the holder has just
been stopped at its line. A thread that waits for the GIL wakes once in each switch interval to ask
for it, which tells that wait from one for a queue, a device or a disk.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
import time
from collections import Counter, defaultdict
from typing import NamedTuple

from timepatch._capture.contention import scheduler
from timepatch._capture.lines.probe import Lines
from timepatch._capture.probe import Probe
from timepatch._capture.session import Session
from timepatch._capture.side_thread import start_side_thread
from timepatch._capture.stalls.places import place_of, was_interrupted
from timepatch._recording import clock
from timepatch._recording.events import GIL_WAIT
from timepatch._recording.rows import Event

_BETWEEN_CHECKS, _SHORTEST_ROUND = 100_000_000, 400_000_000  # nanoseconds
_LONGEST_ROUND = 60_000_000_000  # no step may follow, as when training is over
_OFTEN_ASLEEP, _OTHERS_COMPUTE = 0.1, 0.02  # of the time, from which it is worth looking
_BETWEEN_LOOKS = 10_000_000  # nanoseconds
_WAITING = ("threading.", "selectors.")  # a loop in there waits for something else
# The loop itself may have been the holder, unless it ran for less time than we waited. The looks
# which leave that open count for at most this many times those that don't.
_TRUST = 4
_NOT_THE_PROGRAMS = ("timepatch", "Dummy-")  # names of our threads, and of those that C started


class _Counts(NamedTuple):
    """Of one thread, so far. Times are nanoseconds."""

    cpu_time: int
    queued: int  # only of the loop
    sleeps: int


class _HeldAt(NamedTuple):
    """Where a thread was holding the GIL."""

    location: str | None
    code: str | None
    inside: str | None


class _Round:
    """The looks at some whole steps. The loop's thread makes it, and sets `is_over`."""

    def __init__(self, since: int) -> None:
        self.since, self.is_over = since, False  # it also stands for the steps that called for it
        self.places: dict[str, Counter[_HeldAt]] = defaultdict(Counter)  # time lost, by thread
        self._loop, self._loop_ident = threading.get_native_id(), threading.get_ident()
        self._counts: dict[int, _Counts] = {}  # by native id
        self._interrupted: set[int] = set()  # threads that have been seen to hold the GIL
        self._running = self._asleep = self._lost = self._surely_lost = 0

    def run(self) -> None:
        since, slept = time.perf_counter_ns(), scheduler.own_sleeps()
        self._count([self._loop, *_other_threads(self._loop)])
        last = since + _LONGEST_ROUND
        while not self.is_over and since < last:
            time.sleep(_BETWEEN_LOOKS / 1e9)
            now, sleeps = time.perf_counter_ns(), scheduler.own_sleeps()
            self._look(now - since, was_held=sleeps > slept + 1)
            since, slept = now, sleeps

    @property
    def share(self) -> float:
        """Of the time in which the loop did not queue for a core, which other programs lengthen."""
        lost = min(self._lost, self._asleep, _TRUST * self._surely_lost)
        return lost / (self._running + self._asleep) if lost > 0 else 0.0

    def _look(self, elapsed: int, *, was_held: bool) -> None:
        others = _other_threads(self._loop)
        spent = self._count([self._loop, *others])
        loop, ran = spent[self._loop], [thread for thread in others if spent[thread].cpu_time]
        asleep = elapsed - loop.cpu_time - loop.queued  # negative if an earlier wait has just ended
        self._running += loop.cpu_time
        self._asleep += asleep
        lost = min(asleep, round(loop.sleeps * sys.getswitchinterval() * 1e9))
        if not (was_held and ran and lost > 0):
            return
        if (place_of([self._loop_ident]).inside or "").startswith(_WAITING):
            return
        self._interrupted.update(one for one in ran if was_interrupted(others[one].ident))
        # Whoever hands over the GIL goes to sleep. A thread that computes without it seldom does.
        holder = max(
            ran,
            key=lambda one: (one in self._interrupted, spent[one].sleeps > 0, spent[one].cpu_time),
        )
        place = place_of([others[holder].ident])
        self.places[others[holder].name][_HeldAt(place.location, place.code, place.inside)] += lost
        self._lost += lost
        if spent[holder].sleeps and elapsed - _BETWEEN_LOOKS > loop.cpu_time:
            self._surely_lost += lost

    def _count(self, threads: list[int]) -> dict[int, _Counts]:
        """What each has added since the last look. Only those that ran are read in full."""
        before, self._counts, spent = self._counts, {}, {}
        for thread in threads:
            old = new = before.get(thread, _Counts(0, 0, 0))
            if (cpu_time := scheduler.cpu_time(thread)) > old.cpu_time:
                queued = scheduler.run_and_queued(thread)[1] if thread == self._loop else 0
                new = _Counts(cpu_time, queued, scheduler.sleeps(thread))
            self._counts[thread] = new
            spent[thread] = _Counts(*(b - a for a, b in zip(old, new, strict=True)))
        return spent


class GilWaits(Probe):
    """Starts a round of looks when one is due and could find something. Only on Linux."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._round: _Round | None = None
        self._ended = threading.Event()
        self._usage: clock.Usage | None = None
        self._checked = self._due = self._thread = 0
        self.has_found_a_wait = False

    def each_step(self) -> None:
        if (now := clock.now()) < self._due:
            return
        since, self._due = self._due - _BETWEEN_CHECKS, now + _BETWEEN_CHECKS
        if self.has_found_a_wait:
            clock.pread = scheduler.pread_with_gil
            clock.keep_statistics_open()
        if (running := self._round) is not None:
            running.is_over = True
        elif _other_threads(threading.get_native_id()) and self._is_suspect(now):
            self._round, self._due = _Round(since), now + _SHORTEST_ROUND
            self._ended.clear()
            with contextlib.suppress(RuntimeError):  # no more threads can be had
                start_side_thread(self._measure)

    def before_stop(self) -> None:
        if (running := self._round) is not None and not self.session.is_child:
            running.is_over = True
            self._ended.wait(_SHORTEST_ROUND / 1e9)

    def stop(self) -> None:
        if clock.pread is scheduler.pread_with_gil:
            clock.pread = os.pread
            clock.close_statistics()
        if (running := self._round) is not None:
            running.is_over = True

    def _is_suspect(self, now: int) -> bool:
        """Whether, since the last check, the loop was often asleep while other threads ran."""
        before = self._usage if self._thread == threading.get_ident() else None
        elapsed, self._checked = now - self._checked, now
        self._usage, self._thread = clock.usage(), threading.get_ident()
        if before is None or self._usage is None:
            return False
        own, process, queued = clock.spent(before, self._usage)
        is_asleep = queued is not None and elapsed - own - queued >= _OFTEN_ASLEEP * elapsed
        return is_asleep and process - own >= _OTHERS_COMPUTE * elapsed

    def _measure(self) -> None:
        looks, session = self._round, self.session
        assert looks is not None
        try:
            looks.run()
            now, cost = clock.now(), time.thread_time_ns()
            rest = scheduler.rest_after(cost, now - session.began)
            self._due = now + rest
            if (windows := session.steps.windows) is not None:
                windows.owe(cost)
            self._note(looks, rest)
            self._round = None  # after a fault it stays, and no other begins
        finally:
            self._ended.set()

    def _note(self, looks: _Round, rest: int) -> None:
        if not (share := looks.share):
            return
        self.has_found_a_wait = True
        thread, places = max(looks.places.items(), key=lambda item: item[1].total())
        lines = Counter[str | None]()
        for place, time_lost in places.items():
            lines[place.location] += time_lost
        location = max(lines, key=lines.__getitem__)
        place = next(one for one, _ in places.most_common() if one.location == location)
        facts = {
            "share": share,
            "thread": thread,
            "share_of_thread": places.total() / sum(map(Counter.total, looks.places.values())),
            "code": place.code if Lines in self.session.listed else None,
            "inside": place.inside,
            "rest": rest / 1e9,
        }
        event = Event(GIL_WAIT, looks.since, clock.now(), location, json.dumps(facts))
        self.session.journal.note(event)


def _other_threads(loop: int) -> dict[int, threading.Thread]:
    """By native id."""
    return {
        thread.native_id: thread
        for thread in threading.enumerate()
        if thread.native_id and thread.native_id != loop
        if not thread.name.startswith(_NOT_THE_PROGRAMS)
    }
