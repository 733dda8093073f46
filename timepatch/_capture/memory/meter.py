"""Find the peak of memory in each step, and how much each line of the user's raises it.

Memory is read as each step ends, and after any line that ran long enough to have filled much of it.
In a few *thorough* steps it is read after every line, on the accelerator too. A peak between two
readings is known exactly if it set a record for the process. Otherwise, on the host, page faults
give an estimate, which is too high if memory was taken and freed many times and too low with huge
pages. So the next run of such a line is watched by a thread, which ends with the line.
"""

from __future__ import annotations

import _thread
import contextlib
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Protocol

from timepatch._capture.memory.gauges import PAGE, DeviceGauge, HostGauge, Level, peak_between
from timepatch._recording import clock
from timepatch._recording.clock import NEVER
from timepatch._recording.marks import NO_LINE
from timepatch._recording.memory import ESTIMATED, LARGE, MEASURED, ON_DEVICE, POLLED, RISE

# Nanoseconds. Filling a few megabytes takes a millisecond, and quick steps can't afford more.
_BETWEEN_READINGS, _QUICK_STEP = 1_000_000, 5_000_000
_FIRST_THOROUGH_STEPS, _THOROUGH_READINGS = 4, 256
_THOROUGH_SPACING = 2000  # times the cost of the last thorough step
_DEVICE_SPACING = 100  # times the cost of reading it: torch builds a large dict each time
_POLL_SECONDS, _MOST_POLLS = 3e-4, 30_000
_WORTH_POLLING = 24 * PAGE  # with huge pages, 24 page faults can be 50 MB
_SLOW_ENOUGH_TO_POLL = 3_000_000  # nanoseconds
_MOST_TRIES = 4  # at polling one line
_ALIKE = 2  # runs whose page faults are within this factor are taken to have the same peak
_LOST_ITS_CORE = 1_000_000  # nanoseconds; a reading takes a tenth of this, even with cold caches


class Clocked(Protocol):
    """Whatever counts the nanoseconds of the recorder's own work."""

    overhead: int


class _Poll:
    """Reads resident memory again and again in a thread, until `is_over` is set."""

    def __init__(self, gauge: HostGauge) -> None:
        self.peak = self.peak_time = 0
        self.is_over = self.is_whole = False
        with contextlib.suppress(RuntimeError):  # no more threads can be had
            _thread.start_new_thread(self._run, (gauge,))

    def _run(self, gauge: HostGauge) -> None:
        self.is_whole = True
        for _ in range(_MOST_POLLS):
            if self.is_over:
                return
            if (resident := gauge.resident() or 0) > self.peak:
                self.peak, self.peak_time = resident, clock.now()
            time.sleep(_POLL_SECONDS)
        self.is_whole = False


class Meter:
    """A tracer keeps `line` and `since` current, and calls `read` when that is `due`.

    It also does so before a line that is `in_doubt`. With no tracer, a step is read as one line.
    """

    def __init__(self, clocked: Clocked) -> None:
        self._clocked = clocked
        self.host, self.device = HostGauge(), DeviceGauge()
        self.line, self.since, self.due = NO_LINE, 0, NEVER
        self.in_doubt: set[int] = set()
        self.rises = bytearray()
        self.computed = 0  # nanoseconds in readings, without those that queued for a core
        self.on_device = 0  # when it was last read
        # Told of a large rise: the line, its frame if known, the bytes, and when it peaked.
        self.on_large: Callable[[int, FrameType | None, int, int | None], None] | None = None
        self.is_thorough = self._is_child = self._is_resting = False
        self._poll: _Poll | None = None
        self._polled: dict[int, tuple[int, int]] = {}  # by line: the bytes taken, and the rise
        self._tries: dict[int, int] = {}
        self._host: Level | None = None
        self._device: Level | None = None
        self._peak = self._device_peak = self._read_at = self._step_start = self._steps = 0
        self._gap, self._readings_left = _BETWEEN_READINGS, 0
        self._thorough_cost = self._thorough_due = self._device_due = 0
        self._reads_device = True

    def open(self, *, is_child: bool) -> None:
        self.in_doubt.clear()
        self._poll = None
        self.host.open()
        self.rises.clear()
        self._is_child, self._reads_device, self._steps = is_child, not is_child, 0
        self._host = self._device = None
        self.line = NO_LINE
        self._polled.clear()
        self._tries.clear()
        self.end_step()

    def close(self) -> None:
        if self._poll is not None:
            self._poll.is_over, self._poll = True, None
        self.host.close()
        self.in_doubt.clear()
        self.due, self.on_large = NEVER, None

    def take_rises(self) -> bytes:
        rises = bytes(self.rises)
        del self.rises[: len(rises)]
        return rises

    def read(self, now: int, frame: FrameType | None, following: int) -> None:
        """`line` has run until now, and `following` is about to."""
        self._read_host(now, frame)
        if self.is_thorough:
            self._read_device(now, frame, self.line)
        if following in self.in_doubt:
            self._begin_poll(following)
        self._readings_left -= 1
        self.is_thorough &= self._readings_left > 0
        self._read_at = end = clock.now()
        self.due = 0 if self.is_thorough or self._poll else end + self._gap
        self._thorough_cost += (end - now) * self.is_thorough
        self._clocked.overhead += end - now
        self.computed += end - now if end - now < _LOST_ITS_CORE else 0

    def end_step(self) -> tuple[int | None, int | None, int | None, int | None]:
        """Memory and the step's peak, on the host and on the device. The caller clocks this."""
        now = clock.now()
        self._read_host(now, None)
        host, device, was_thorough = self._host, None, self.is_thorough
        self.is_thorough = self._is_thorough_due(now)
        if self._reads_device and (was_thorough or self.is_thorough or now >= self._device_due):
            device = self._read_device(now, None, self.line if was_thorough else NO_LINE)
        found = (
            host and host[0],
            host and self._peak,
            device and device[0],
            device and self._device_peak,
        )
        if was_thorough:
            self._thorough_due = now + _THOROUGH_SPACING * max(self._thorough_cost, 1)
            self.is_thorough = self._steps < _FIRST_THOROUGH_STEPS
        if self.line in self.in_doubt:
            self._begin_poll(self.line)
        self._gap = _QUICK_STEP if now - self._step_start < _QUICK_STEP else _BETWEEN_READINGS
        self._peak = self._device_peak = self._thorough_cost = 0
        self._read_at = self._step_start = now
        self._steps, self._readings_left = self._steps + 1, _THOROUGH_READINGS
        self.due = 0 if self.is_thorough or self._poll else now + self._gap
        return found

    def set_detail(self, detailed: bool) -> None:
        """Between windows no line is followed."""
        now, self._is_resting = clock.now(), not detailed
        if self._poll is not None:
            self._poll.is_over, self._poll = True, None
        self.is_thorough = self._is_thorough_due(now)
        self.line, self._read_at, self._step_start = NO_LINE, now, now
        self.due = 0 if self.is_thorough else now + self._gap

    @contextlib.contextmanager
    def leaving_out(self) -> Iterator[None]:
        """For a block of ours that takes much memory for a moment. No line is running after it."""
        self._read_host(clock.now(), None)
        try:
            yield
        finally:
            self.line, self._host = NO_LINE, self._host and self.host.level()

    def forget_level(self) -> None:
        """Steps have gone unread, and what they held must not pass for this step's peak.

        Only a new record of the process is kept, which would otherwise be lost.
        """
        if self._host is not None and (level := self.host.level()) is not None:
            self._host = level[0], self._host[1], level[2]

    def _is_thorough_due(self, now: int) -> bool:
        is_due = self._steps < _FIRST_THOROUGH_STEPS or now > self._thorough_due
        return is_due and not self._is_resting

    def _read_host(self, now: int, frame: FrameType | None) -> None:
        poll, self._poll = self._poll, None
        if poll is not None:
            poll.is_over = True
        before, after = self._host, self.host.level()
        self._host = after
        if before is None or after is None:
            return
        line, taken, lasted = self.line, after[2] - before[2], now - self._read_at
        if taken < _WORTH_POLLING and not self.is_thorough:  # the common case, kept short
            self._peak = max(self._peak, before[0], after[0])
            return
        (least, most), how, peak_time = peak_between(before, after), MEASURED, None
        known_taken, known_rise = self._polled.get(line, (0, 0))
        # Earlier lines, too quick to be read, may have filled most of the time since the last.
        is_lines_own = 2 * (now - self.since) >= lasted
        if poll is not None and poll.is_whole:
            least = most = max(least, poll.peak)
            peak_time = poll.peak_time
            if _ALIKE * taken >= known_taken:
                how, self._polled[line] = POLLED, (taken, least - before[0])
        elif known_rise >= 0 and taken <= _ALIKE * known_taken:
            as_before = min(before[0] + known_rise, after[1])
            most = max(least, as_before if _ALIKE * taken >= known_taken else min(most, as_before))
        elif taken >= _WORTH_POLLING and lasted >= _SLOW_ENOUGH_TO_POLL and is_lines_own:
            if most > least:
                least, how = most, ESTIMATED
            if not self._is_child and self._tries.get(line, 0) < _MOST_TRIES:
                self.in_doubt.add(line)
            self._polled[line] = taken, -1  # only a polled run with as many faults counts
        if how == POLLED or self._tries.get(line, 0) >= _MOST_TRIES:
            self.in_doubt.discard(line)
        self._peak = max(self._peak, most)
        if line and is_lines_own:
            self._note(now, frame, least - before[0], after[0] - before[0], how, peak_time)

    def _read_device(self, now: int, frame: FrameType | None, line: int) -> Level | None:
        if not self._reads_device:
            return None
        self._reads_device, since = False, clock.now()  # if it fails, it is not tried again
        before, after = self._device, self.device.level()
        self._reads_device, self._device = True, after
        self._device_due = NEVER  # where there is none, only thorough steps look again
        if after is not None:
            self._device_due = since + _DEVICE_SPACING * (clock.now() - since)
            self.on_device = after[0]
            least, most = peak_between(before or (0, 0, 0), after)
            self._device_peak = max(self._device_peak, most)
            if line and before is not None:
                self._note(now, frame, least - before[0], after[0] - before[0], ON_DEVICE, None)
        return after

    def _begin_poll(self, line: int) -> None:
        self._tries[line] = self._tries.get(line, 0) + 1
        self._poll = _Poll(self.host)

    def _note(
        self, now: int, frame: FrameType | None, rise: int, kept: int, how: int, when: int | None
    ) -> None:
        self.rises += RISE.pack(
            (max(self._read_at, self.since) + now) // 2, rise, kept, self.line, how
        )
        if rise >= LARGE and self.on_large is not None:
            self.on_large(self.line, frame, rise, when)
