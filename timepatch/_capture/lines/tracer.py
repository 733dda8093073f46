"""Follow one thread through the user's lines, and mark when each begins. This is a hot path.

How the events arrive depends on the version of Python, and is left to the subclasses.
"""

from __future__ import annotations

import abc
import contextlib
import itertools
import sys
from types import FrameType
from typing import Any

from timepatch._capture.lines.catalog import Catalog, Function
from timepatch._capture.lines.frames import UserFrame
from timepatch._capture.lines.hot_loops import HotLoop, hot_loop
from timepatch._capture.lines.libraries import library_of_builtin, library_of_frame
from timepatch._capture.lines.signals import deaf_at_entry, is_from_signal_handler, sent_again
from timepatch._capture.lines.slow_lines import SLOW_LINE, SlowLines
from timepatch._capture.memory.meter import Clocked as Clocked
from timepatch._capture.memory.meter import Meter
from timepatch._faults import warn_of_fault
from timepatch._recording import clock
from timepatch._recording.marks import (
    IN_LIBRARY,
    MARK,
    NO_LINE,
    OUTSIDE,
    PLAIN,
    SKIMMED,
    UNSEEN,
    WATCHED,
)

# Our work is counted in units of writing one mark. A line's event takes about this many.
LINE_WORK = 3
# We first review how dense a step's events are after this many, and then after every so many more.
_FREE_EVENTS, _REVIEW_EVERY = 512, 64
_MARKS_TIMED = 64  # to learn what writing one costs
_EVENTS_A_WATCHED_MARK = 64  # each counts as so many of the watched events, which bounds the marks
_DENSE = 10_000  # nanoseconds between events, below which following them costs a tenth or more
_MOST_MARKS = 4096  # in a step, unless it has lasted so long that they are not dense
# A function that libraries call is followed this often in a step, or less if the calls come fast.
_MOST_CALLS, _MOST_QUICK_CALLS, _QUICK_CALLS_APART = 128, 8, 200_000
# The runs of a line in which its calls into libraries are timed. The first may import them.
_WATCHED_RUNS = frozenset((1, 2, *(16**power for power in range(1, 8))))
_STEP_TIME_PER_CALL = 400_000  # nanoseconds of the last step that pay for following one more
_MOST_WATCHED_EVENTS = 1500

_pack = MARK.pack


class Tracer(abc.ABC):
    """Keeps a stack of the user's frames, and gives up on what would cost too much to follow."""

    slow_lines: SlowLines  # set by whoever makes it

    def __init__(self, catalog: Catalog, clocked: Clocked) -> None:
        self.catalog, self._clocked, self._now = catalog, clocked, clock.now
        self.marks = bytearray()
        self.meter = self.idle_meter = Meter(clocked)  # only one thread has the one that is open
        self.stopped = False
        self.steps = 0
        self.work = 0  # in this step
        # The bottom of the stack stands for all that runs outside the user's code.
        self.top = UserFrame(0, Function(UserFrame.__init__.__code__), NO_LINE, 0)
        self.stack = [self.top]
        self.skimming: HotLoop | None = None  # in the frame that is on top
        self._left = _FREE_EVENTS
        self._reviewed_bytes = self._reviewed_at = self._marked_before_step = 0
        self._has_skimmed = False
        self.step_start, self.last_step, self._quick_calls = self._now(), 0, _MOST_QUICK_CALLS
        self._calls: dict[Function, tuple[int, int]] = {}  # in this step: how many, and when last
        self._watcher, self._watch_left = self._on_watched_event, 0
        self.unit = 0
        self.unit = self._time_a_mark()

    @abc.abstractmethod
    def attach(self, frames: list[FrameType]) -> None:
        """Have events arrive from now on. `frames` are all that run, the innermost first."""

    @abc.abstractmethod
    def detach(self) -> None:
        """Have no events arrive until `attach`."""

    @abc.abstractmethod
    def release(self) -> None:
        """Leave no trace in the interpreter. It may be called on any thread."""

    def obstacle(self) -> str | None:
        """Why lines can't be followed just now."""
        return None

    def end_step(self, frames: list[FrameType]) -> int:
        """Stop following, and return the nanoseconds that it cost since `begin_step`."""
        self.detach()
        self.stop_watching()
        top = self.top
        if top.frame and top.state not in (UNSEEN, SKIMMED) and not self._is_at(top, frames):
            self._forget_last_mark()  # events were lost, so it may have covered other lines
        self.marks += _pack(self._now(), 0, self._ours(), NO_LINE, NO_LINE, PLAIN)
        cost, self.work = self.work * self.unit, 0
        return cost

    def begin_step(self, frames: list[FrameType]) -> None:
        """The frames that hold the end of a step are the loop, however they were reached."""
        known, now = {each.frame: each for each in self.stack}, self._now()
        self.stack = stack = self.stack[:1]
        stack[0].state, functions = PLAIN, self.catalog.functions
        for frame in reversed(frames):
            function = functions.get(id(frame.f_code)) or self.catalog.function(frame.f_code)
            if function.starts_program:
                del stack[1:]
            elif function.is_users:
                line = self.catalog.line(function, frame.f_lineno or 0).number
                running = known.get(id(frame))
                if running is None or running.function is not function or running.line != line:
                    running = UserFrame(id(frame), function, NO_LINE, now + len(stack))
                running.line, running.state = line, PLAIN
                running.inherited = running.beneath = NO_LINE
                stack.append(running)
        self.top, self.skimming = stack[-1], None
        self.top.beneath = self.top.line or OUTSIDE
        self._left = _REVIEW_EVERY if self._has_skimmed else _FREE_EVENTS
        self._reviewed_bytes = self._marked_before_step = len(self.marks)
        self._reviewed_at, self._has_skimmed = now, False
        self._calls.clear()
        self.step_start, self.last_step = now, now - self.step_start
        affordable = self.last_step // _STEP_TIME_PER_CALL
        self._quick_calls = min(max(affordable, _MOST_QUICK_CALLS), _MOST_CALLS)
        top = self.top
        if top.frame and self.steps in _WATCHED_RUNS:
            top.state = self._library_running(frames)
        self.marks += _pack(self._now(), top.since, 0, top.line, top.beneath, top.state)
        # Memory that was taken while no line was followed is not this line's.
        if self.meter.line == NO_LINE:
            self.meter.since = now
        self.meter.line = top.line
        self.work += 2 * LINE_WORK + len(frames)
        self.attach(frames)

    def take_marks(self) -> bytes:
        """The thread may be adding more just now."""
        marks = bytes(self.marks)
        del self.marks[: len(marks)]
        self._reviewed_bytes = max(self._reviewed_bytes - len(marks), 0)
        self._marked_before_step -= len(marks)
        return marks

    def on_line(self, frame: FrameType, position: int) -> None:
        top = self.top
        if id(frame) != top.frame:
            top = self._catch_up(frame)
        line = top.function.lines.get(position) or self.catalog.line(top.function, position)
        if self._watch_left:
            self.stop_watching()
        ended = top.line
        top.line, top.beneath, top.state = line.number, top.inherited, PLAIN
        if self.steps:
            line.runs += 1
            if line.runs in _WATCHED_RUNS and sys.getprofile() is None:
                top.state, self._watch_left = WATCHED, _MOST_WATCHED_EVENTS
                sys.setprofile(self._watcher)
        self.work += LINE_WORK
        now, meter = self._now(), self.meter
        if now - top.since > SLOW_LINE or top.run or line.number in self.slow_lines.known:
            self.meter.computed += self.slow_lines.between(top, frame, ended, line.number)
            now = self._now()
        if now >= meter.due or line.number in meter.in_doubt:
            meter.read(now, frame, line.number)
            now = self._now()
        top.since = meter.since = now
        meter.line = line.number
        ours = self._clocked.overhead + self.work * self.unit
        self.marks += _pack(now, now, ours, line.number, top.inherited, top.state)
        self._left -= 1
        if self._left <= 0:
            self._review()

    def enter(self, frame: FrameType, function: Function) -> bool:
        """A function of the user's starts or resumes. False if it is not to be followed."""
        top, now = self.top, self._now()
        self.work += LINE_WORK
        if id(frame.f_back) == top.frame:
            beneath = top.inherited
        else:
            calls, last = self._calls.get(function, (0, now))
            most = self._quick_calls if now - last < _QUICK_CALLS_APART else _MOST_CALLS
            if calls >= most or (top.state == UNSEEN and self._is_users(frame.f_back)):
                self._calls[function] = _MOST_CALLS, now
                self.mark_unseen()
                return False
            self._calls[function] = calls + 1, now
            top.beneath = beneath = top.line or OUTSIDE
        self.top = UserFrame(id(frame), function, beneath, now)
        self.stack.append(self.top)
        if function.is_resumable:  # it goes on in the middle of a line
            self.top.line = self.catalog.line(function, frame.f_lineno or 0).number
            self.mark()
        return True

    def leave(self, frame: FrameType, returned: object = None) -> None:
        """A function of the user's returns, yields or raises."""
        if id(frame) != self.top.frame and not self._unwind_to(frame):
            return
        if self._watch_left:
            self.stop_watching()
        top, now = self.top, self._now()
        if now - top.since > SLOW_LINE:
            self.meter.computed += self.slow_lines.between(top, frame, top.line, NO_LINE, returned)
            now = self._now()
        if now >= self.meter.due:
            self.meter.read(now, frame, NO_LINE)
        self.meter.since = now
        self.stack.pop()
        self.top, self.skimming = self.stack[-1], None
        if self.top.state >= WATCHED:
            self.top.state = PLAIN
        self.work += LINE_WORK
        self.mark()
        self.count_event()

    def mark(self) -> None:
        top = self.top
        self.meter.line = top.line
        self.marks += _pack(self._now(), top.since, self._ours(), top.line, top.beneath, top.state)

    def mark_unseen(self) -> None:
        """What the line calls from here on may hold lines that we will not see."""
        top = self.top
        if top.state != UNSEEN:
            self.stop_watching()
            top.beneath, top.state = top.line or OUTSIDE, UNSEEN
            self.mark()

    def count_event(self) -> None:
        self._left -= 1
        if self._left <= 0:
            self._review()

    def stop_watching(self) -> None:
        self._watch_left = 0
        if sys.getprofile() is self._watcher:
            sys.setprofile(None)

    def fail(self, error: Exception) -> None:
        """Near the recursion limit there is no room for us, which ends only this step's lines."""
        if not isinstance(error, RecursionError) and is_from_signal_handler(error):
            raise error
        with contextlib.suppress(RecursionError):
            self.detach()
            self.stop_watching()
            self._forget_last_mark()
            if not isinstance(error, RecursionError):
                self.stopped = True
                self.release()
                warn_of_fault("time lines", error)

    def begin_skimming(self) -> None:
        """`skimming` has just been set."""
        self._has_skimmed = True

    def _review(self) -> None:
        now, marks = self._now(), bytes(self.marks[self._reviewed_bytes :])
        started, marked = self._reviewed_at, len(self.marks) - self._marked_before_step
        is_first = self._reviewed_bytes == self._marked_before_step and not self._has_skimmed
        self._left, self._reviewed_bytes, self._reviewed_at = _REVIEW_EVERY, len(self.marks), now
        if self.skimming or (is_first and marks):  # those marks began before any inner loop
            return
        if marked // MARK.size > max(_MOST_MARKS, (now - self.step_start) // _DENSE):
            self._skim_long_loop()
        elif now - started < _REVIEW_EVERY * _DENSE:
            self.work += _REVIEW_EVERY
            self._skim(marks, started)

    def _skim_long_loop(self) -> None:
        """The step has too many marks. Find their loop among all of them, or else give up."""
        marks = bytes(self.marks[max(self._marked_before_step, 0) :])
        self.work += len(marks) // MARK.size
        for depth, running in enumerate(self.stack[1:], 1):
            loop = hot_loop(running.function, marks, running.entered)
            if loop is not None:
                # The tables divide the skimmed time as the time since then was divided.
                running.since = loop.since
                self._marked_before_step = len(self.marks)
                return self._skim_loop(depth, loop)
        self.detach()
        self.stop_watching()
        self.marks += _pack(self._now(), 0, self._ours(), NO_LINE, NO_LINE, UNSEEN)
        self.top.state, self.meter.line = UNSEEN, NO_LINE
        return None

    def _skim(self, marks: bytes, started: int) -> None:
        """Charge the outermost loop that made these marks to one line, until it ends."""
        for depth, running in enumerate(self.stack):
            if not running.frame or running.entered > started:
                continue
            loop = hot_loop(running.function, marks)
            if loop is None and running is self.top and running.since <= started:
                lines = running.function.lines.items()
                only = next(position for position, line in lines if line.number == running.line)
                loop = HotLoop(only, only, only, running.since)
            if loop is not None:
                return self._skim_loop(depth, loop)
        return None

    def _skim_loop(self, depth: int, loop: HotLoop) -> None:
        self.stop_watching()
        running = self.stack[depth]
        del self.stack[depth + 1 :]
        self.top, self.skimming = running, loop
        running.line = running.function.lines[loop.charged].number
        running.beneath, running.state = running.inherited, SKIMMED
        self.mark()
        self.begin_skimming()

    @deaf_at_entry
    def _on_watched_event(self, frame: FrameType, event: str, function: Any) -> None:
        try:
            top, is_builtin = self.top, event[1] == "_"
            self.work += 1
            self._watch_left -= 1
            if self.stopped or self._watch_left <= 0:
                self.stop_watching()
            elif event == "call" and self.catalog.function(frame.f_code).is_ours:
                self.stop_watching()  # a timed call, whose time is not the line's
                top.state = PLAIN if top.state >= WATCHED else top.state
                self.mark()
            elif id(frame if is_builtin else frame.f_back) == top.frame and top.state >= WATCHED:
                name = None
                if event.endswith("call"):
                    name = library_of_builtin(function) if is_builtin else library_of_frame(frame)
                state = WATCHED if name is None else IN_LIBRARY + self.catalog.library(name)
                if state != top.state:
                    self.work += LINE_WORK
                    self._watch_left -= _EVENTS_A_WATCHED_MARK
                    self._watch_left, top.state = max(self._watch_left, 1), state
                    self.mark()
        except KeyboardInterrupt as interrupt:
            [_] = sent_again(interrupt)
        except Exception as error:
            self.fail(error)

    def _catch_up(self, frame: FrameType) -> UserFrame:
        """For a frame whose start, or whose callees' end, went by unseen."""
        if not self._unwind_to(frame):
            function = self.catalog.function(frame.f_code)
            self.top = UserFrame(id(frame), function, self.top.beneath, self._now())
            self.stack.append(self.top)
        return self.top

    def _unwind_to(self, frame: FrameType) -> bool:
        for depth, running in enumerate(self.stack):
            if running.frame == id(frame) and running.function.code is frame.f_code:
                del self.stack[depth + 1 :]
                self.top, self.skimming = running, None
                return True
        return False

    def _library_running(self, frames: list[FrameType]) -> int:
        """For a line such as `trainer.fit()`, which began before any step."""
        for callee, frame in itertools.pairwise(frames):
            if id(frame) == self.top.frame and not self.catalog.function(callee.f_code).is_ours:
                name = library_of_frame(callee)
                return PLAIN if name is None else IN_LIBRARY + self.catalog.library(name)
        return PLAIN

    def _is_users(self, frame: FrameType | None) -> bool:
        return frame is not None and self.catalog.function(frame.f_code).is_users

    def _is_at(self, running: UserFrame, frames: list[FrameType]) -> bool:
        for frame in frames:
            if id(frame) == running.frame:
                line = running.function.lines.get(frame.f_lineno or 0)
                return line is not None and line.number == running.line
        return False

    def _forget_last_mark(self) -> None:
        self.meter.line = NO_LINE
        if self.marks:
            time, _, ours, *_ = MARK.unpack(self.marks[-MARK.size :])
            self.marks[-MARK.size :] = _pack(time, 0, ours, NO_LINE, NO_LINE, UNSEEN)

    def _ours(self) -> int:
        return self._clocked.overhead + self.work * self.unit

    def _time_a_mark(self) -> int:
        for _ in range(_MARKS_TIMED):
            self.mark()
        times = [mark[0] for mark in MARK.iter_unpack(self.take_marks())]
        gaps = sorted(later - time for time, later in itertools.pairwise(times))
        return int(gaps[len(gaps) // 2])
