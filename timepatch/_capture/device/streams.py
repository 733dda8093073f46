"""The marks on one stream: when the host recorded each, and when the device reached it."""

from __future__ import annotations

import bisect
import inspect
import struct
import threading
from array import array
from typing import Any

import numpy as np

from timepatch._capture.device.clocks import EventClock
from timepatch._patching.interrupts import uninterrupted
from timepatch._recording import clock
from timepatch._recording.rows import BEHIND, DEVICE_TIME, INNER, Activity

_FIELDS = 3  # of a mark: its event, when the host recorded it, and its label
pack_call = struct.Struct("=4q").pack  # the start and thread of a row, and its first and last mark


class Labels:
    """Numbers what marks say about themselves. A record holds the number, which is negative."""

    def __init__(self) -> None:
        self.numbers: dict[tuple[str, int, Activity | str], int] = {}
        self._lock = threading.RLock()

    def number(self, device: str, stream: int, meaning: Activity | str) -> int:
        with self._lock:
            return self.numbers.setdefault((device, stream, meaning), -1 - len(self.numbers))


class StreamLog:
    """Marks are numbered from 0. Each is read once, against the one before it."""

    def __init__(self, device_clock: EventClock, device: str, number: int, labels: Labels) -> None:
        self.device, self._number, self._labels = device, number, labels
        self._spare, self._new_event = device_clock.spare_events(device), device_clock.new_event
        self.unread: list[Any] = []  # flat, with `_FIELDS` for each mark
        self._last_read: list[Any] = []  # that one event, from which the next is measured
        self._stream = device_clock.backend.current_stream(int(device.partition(":")[2]))
        self._inner = labels.number(device, number, INNER)
        self._behind = labels.number(device, number, BEHIND)
        self._seen_behind: dict[int, int] = {}  # by mark, when it was last seen to be pending
        self._lock = threading.RLock()  # marks must be listed in the order they were queued
        self.calls = bytearray()  # those whose last mark has not been read, by `pack_call`
        self._positions = array("q")  # of the marks that were read, in nanoseconds from the first
        self._forgotten = 0  # how many earlier positions have been dropped
        self._still_needed: dict[int, int] = {}  # of those, by mark
        self.latest = -1
        self.look_again_at = 0  # the mark at which the backlog is next checked
        self.open: list[Activity] = []  # the calls that are queueing work here, outermost first
        self.open_marks: list[int] = []  # the first mark of each
        # Until when, and up to which autograd node, the next call may begin with the latest mark.
        self.shared_until = self.shared_node = 0

    def mark(self, begins: Activity | None = None) -> int:
        """Record an event. If it `begins` an activity, it ends one stretch and starts the next."""
        label = self._labels.number(self.device, self._number, begins) if begins else self._inner
        with self._lock:
            event = self._spare.pop() if self._spare else self._new_event()
            recorded = clock.now()
            event.record(self._stream)
            self.unread.extend((event, recorded, label))
            earlier = self._forgotten + len(self._positions)
            self.latest = latest = earlier + len(self.unread) // _FIELDS - 1
            self.shared_until = 0
        return latest

    @property
    def backlog(self) -> int:
        """How many marks have not been read."""
        return len(self.unread) // _FIELDS

    @property
    def _read_count(self) -> int:
        return self._forgotten + len(self._positions)

    def has_unread_from(self, time: int) -> bool:
        """Whether a mark that was recorded before then has not been read."""
        with self._lock:
            return bool(self.unread) and self.unread[1] < time

    def forget(self, keep: int) -> None:
        """Drop all positions but the latest, and those at which an unfinished call began."""
        with self._lock, uninterrupted():
            if (count := len(self._positions) - keep) < keep:
                return
            firsts = {*self.open_marks, *array("q", bytes(self.calls))[2::4]}
            known = {mark: self._position(mark) for mark in firsts if mark < self._read_count}
            self._still_needed = {mark: at for mark, at in known.items() if at is not None}
            del self._positions[:count]
            self._forgotten += count

    def _position(self, mark: int) -> int | None:
        place = mark - self._forgotten
        return self._positions[place] if place >= 0 else self._still_needed.get(mark)

    def is_busy(self) -> bool:
        with self._lock:
            return bool(self.unread) and self._is_pending(self.backlog - 1)

    def wait(self) -> None:
        event = self.unread[-_FIELDS]
        inspect.unwrap(type(event).synchronize)(event)  # round our own patch

    def read(self, records: bytearray, most: int) -> int:
        """Write down up to `most` marks that the device has passed, and the calls that they end."""
        with self._lock:
            count = min(most, self.backlog)
            if count and self._is_pending(count - 1):  # a stream reaches its marks in order
                count = bisect.bisect_left(range(count - 1), True, key=self._is_pending)
            if count:
                records += self._read_marks(count)
            if self.calls:
                records += self._read_calls()
            return count

    def _read_marks(self, count: int) -> bytes:
        passed, positions = self.unread[: count * _FIELDS], self._positions
        events = self._last_read + passed[::_FIELDS]
        milliseconds = map(type(events[0]).elapsed_time, events, events[1:])
        steps = np.rint(np.fromiter(milliseconds, float) * 1e6).astype(np.int64)
        found = np.cumsum(np.append(positions[-1] if positions else 0, steps))[-count:]
        with uninterrupted():
            del self.unread[: len(passed)]
            positions.frombytes(found.tobytes())
            self._last_read = events[-1:]
            self._spare += events[:-1]
        marks = np.array([passed[1::_FIELDS], passed[2::_FIELDS], found], np.int64).T.tobytes()
        reached = [mark for mark in self._seen_behind if mark < self._read_count]
        return marks + b"".join(
            DEVICE_TIME.pack(self._seen_behind.pop(mark), self._behind, self._position(mark))
            for mark in reached
        )

    def _read_calls(self) -> bytes:
        calls = np.frombuffer(bytes(self.calls), np.int64).reshape(-1, 4)
        calls = calls[np.logical_and.accumulate(calls[:, 3] < self._read_count)]
        if not len(calls):
            return b""
        del self.calls[: calls.nbytes]
        earliest = int(calls[:, 2].min())
        if earliest < self._forgotten:
            return b"".join(self._read_old_call(*call) for call in calls.tolist())
        latest = self._positions[earliest - self._forgotten :]
        at_ends = np.frombuffer(latest, np.int64)[calls[:, 2:] - earliest]
        return np.column_stack([calls[:, :2], np.diff(at_ends)]).tobytes()

    def _read_old_call(self, start: int, thread: int, first: int, last: int) -> bytes:
        began, ended = self._position(first), self._position(last)
        if began is None or ended is None:
            return b""
        return DEVICE_TIME.pack(start, thread, ended - began)

    def _is_pending(self, place: int) -> bool:
        asked = clock.now()
        if self.unread[place * _FIELDS].query():
            return False
        self._seen_behind[self._read_count + place] = asked
        return True

    def __del__(self) -> None:
        self._spare += self._last_read + self.unread[::_FIELDS]
