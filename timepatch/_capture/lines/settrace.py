"""Line events on Python 3.11, from `sys.settrace`.

While a trace function is set, all Python code runs slower. So it is taken away whenever the user's
code calls a library, and comes back when that call ends. Only those library functions are followed
that are new, or that have been seen to lead back to the user's code. Where that is costly, as
beneath a model or a trainer, it is done only in some steps, called deep.

Those get 1% of the run's time. An `except` block may be charged to the line whose library call
raised.
"""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import sys
import threading
import traceback
from collections.abc import Callable
from statistics import median_high
from types import FrameType, TracebackType
from typing import Any

from timepatch._capture.lines.catalog import Catalog, Function
from timepatch._capture.lines.frames import running_frames
from timepatch._capture.lines.signals import deaf_at_entry, sent_again
from timepatch._capture.lines.tracer import LINE_WORK, Clocked, Tracer
from timepatch._recording import clock
from timepatch._recording.marks import NO_LINE, OUTSIDE

_DEEP_SHARE = 0.01  # of the run's time, which deep steps may cost
_MOST_SAVED_UP = 2_000_000  # nanoseconds of that allowance
_FIRST_DEEP_STEPS = 2
# A step this many times the usual one, and this much longer, is a stall. The next is followed deep.
_STALL, _SHORTEST_STALL = 3, 20_000_000  # nanoseconds
# How many calls inside libraries are followed in a step. A few get us through decorators.
_DEEP_CALLS, _SHALLOW_CALLS = 20_000, 64
# In an exploring step, a function that has not led to the user's code gets this many more chances.
# fastai sends each of a dozen events to every callback through the same few functions.
_VISITS_WHEN_EXPLORING, _EXPLORING_EVER_RARER = 128, 8
_MOST_PASSED_OVER = 32  # calls of the user's functions from one frame
# How many events of a hot loop we sit through to see it end.
_DEEP_SKIM, _SHALLOW_SKIM = 2_000_000, 256


class SettraceTracer(Tracer):
    """Must be made on the thread that it is to follow."""

    def __init__(self, catalog: Catalog, clocked: Clocked) -> None:
        super().__init__(catalog, clocked)
        self._thread = threading.get_ident()
        self._on_call, self._on_frame_event = self._call_event, self._frame_event
        self._resumptions: dict[tuple[int, int], Callable[[], None]] = {}
        self._resumption = {
            (self._thread, id(None)): functools.partial(sys.settrace, self._on_call)
        }
        self._resumer = _resumer_class(self._resumptions)
        self._stalls: collections.deque[int] = collections.deque(maxlen=3)  # their steps
        self._due: set[int] = set()
        self._lengths: collections.deque[int] = collections.deque(maxlen=5)  # of the latest steps
        self._cost_in_step = 0
        self._visits: dict[Function, int] = {}
        self._is_deep = False
        self._passed_over: dict[int, int] = {}  # by the calling frame
        self._most_visits = self._calls_left = self._skimmed = self._next_exploration = 0
        self._allowance, self._step_start = 0.0, clock.now()

    def obstacle(self) -> str | None:
        if sys.gettrace() in (None, self._on_call):
            return None
        return "a debugger, coverage or another recorder was tracing the program"

    def end_step(self, frames: list[FrameType]) -> int:
        cost, now = super().end_step(frames), self._now()
        self._cost_in_step += cost
        self._allowance += _DEEP_SHARE * (now - self._step_start) - cost * self._is_deep
        self._allowance, self._step_start = min(self._allowance, _MOST_SAVED_UP), now
        return cost

    def attach(self, frames: list[FrameType]) -> None:
        self._plan_step()
        followed, outermost = {running.frame for running in self.stack}, None
        is_beneath_top = True
        for frame in frames:
            if id(frame) in followed:
                frame.f_trace, is_beneath_top = self._on_frame_event, False
            elif is_beneath_top and not self.catalog.function(frame.f_code).is_resumable:
                outermost = frame
        self._resumptions.update(self._resumption)
        if self._is_deep or outermost is None:
            sys.settrace(self._on_call)
        else:
            self.mark_unseen()
            self._suspend(outermost)

    def detach(self) -> None:
        self._resumptions.clear()
        if sys.gettrace() is self._on_call:
            sys.settrace(None)

    def release(self) -> None:
        """Another thread can't do it, so then the next event does."""
        if threading.get_ident() == self._thread:
            self.detach()
            self.stop_watching()
            for frame in running_frames(sys._getframe()):
                if frame.f_trace is self._on_frame_event or type(frame.f_trace) is self._resumer:
                    frame.f_trace = None

    def begin_skimming(self) -> None:
        super().begin_skimming()
        self._skimmed = 0

    def _plan_step(self) -> None:
        self._is_deep = self.steps > 0 and (self.steps <= _FIRST_DEEP_STEPS or self._allowance > 0)
        self._is_deep |= self._is_stall_due()
        self._calls_left = _DEEP_CALLS if self._is_deep else _SHALLOW_CALLS
        self._most_visits, self._passed_over = min(self.steps, 1), {}
        if self._is_deep and self.steps >= self._next_exploration:
            self._visits.clear()
            self._most_visits = _VISITS_WHEN_EXPLORING
            if self.steps >= _FIRST_DEEP_STEPS:
                self._next_exploration = self.steps * _EXPLORING_EVER_RARER

    def _call_event(self, frame: FrameType, event: str, _: Any) -> None:
        try:
            if self.stopped:
                return self.release()
            if self.skimming:
                return self._sit_through(frame)
            function = self.catalog.functions.get(id(frame.f_code))
            function = function or self.catalog.function(frame.f_code)
            if not function.is_users:
                return self._library_call(frame, function)
            if id(frame.f_back) != self.top.frame:
                self._learn_the_way(frame)
            if self.enter(frame, function):
                frame.f_trace = self._on_frame_event
            else:
                self._pass_over(frame, function)
        except Exception as error:
            self.fail(error)
        return None

    @deaf_at_entry
    def _frame_event(self, frame: FrameType, event: str, raised: Any) -> None:
        try:
            if self.stopped or sys.gettrace() is not self._on_call:
                frame.f_trace = None
                return self.release()
            if event == "return":
                frame.f_trace = None  # a generator's frame lives on
                self.leave(frame, raised)
            elif event == "line":
                line = frame.f_lineno
                if loop := self.skimming:
                    if id(frame) != self.top.frame or loop.first <= line <= loop.last:
                        return self._sit_through(frame)
                    self.skimming = None
                self.on_line(frame, line)
            elif raised and raised[0] is not StopIteration:
                self._learn_what_raises(raised[2])
        except KeyboardInterrupt as interrupt:
            [_] = sent_again(interrupt)
        except Exception as error:
            self.fail(error)
        return None

    def _library_call(self, frame: FrameType, function: Function) -> None:
        self.work += 2
        if id(frame.f_back) == self.top.frame:
            self.count_event()
        else:
            self._calls_left -= 1
            if self._calls_left < 0:
                return self._suspend_outermost(frame)
        may_follow = self._is_deep or not function.is_ours
        if function.raises and may_follow:
            return None
        if function.leads_to_user:
            if may_follow or function.is_resumable:
                self.top.beneath = self.top.line or OUTSIDE
                return None
            self.mark_unseen()
        elif not function.is_closed and may_follow:
            visits = self._visits.get(function, 0)
            if visits < self._most_visits:
                self._visits[function] = visits + 1
                return None
        if not function.is_resumable:
            self._suspend(frame)
        return None

    def _pass_over(self, frame: FrameType, function: Function) -> None:
        """If a comprehension or an `apply` keeps calling it, that caller goes unseen too."""
        caller = frame.f_back
        while caller is not None and self.catalog.function(caller.f_code).is_ours:
            caller = caller.f_back
        repeats = self._passed_over[id(caller)] = self._passed_over.get(id(caller), 0) + 1
        if (
            repeats > _MOST_PASSED_OVER
            and caller is not None
            and id(caller) != self.top.frame
            and not self.catalog.function(caller.f_code).is_resumable
        ):
            self._suspend(caller)
        elif not function.is_resumable:
            self._suspend(frame)

    def _learn_the_way(self, frame: FrameType) -> None:
        caller = frame.f_back
        while caller is not None and id(caller) != self.top.frame:
            function = self.catalog.function(caller.f_code)
            function.leads_to_user = not function.is_closed
            caller = caller.f_back

    def _learn_what_raises(self, trace: TracebackType | None) -> None:
        """Its traceback keeps a frame alive, so tracing would resume only after `except`."""
        for frame, _ in traceback.walk_tb(trace):
            function = self.catalog.function(frame.f_code)
            function.raises = not (function.is_closed or function.is_ours)

    def _is_stall_due(self) -> bool:
        """Whether stalls have come at a steady beat that falls on this step."""
        # With our own cost in it, each deep step could pass for a stall and bring on the next.
        last, self._cost_in_step = max(self.last_step - self._cost_in_step, 0), 0
        if self.steps <= _FIRST_DEEP_STEPS + 1:
            self._lengths.clear()
        elif last > _STALL * median_high(self._lengths) + _SHORTEST_STALL:
            self._stalls.append(self.steps - 1)
            # After one stall, the beat is taken to have begun with the first step.
            beats = {self._stalls[-1] - earlier for earlier in (0, 1, *self._stalls)} - {0}
            due = {self._stalls[-1] + beat for beat in beats}
            self._due = {step for step in self._due if step >= self.steps} | due
        self._lengths.append(last)
        return self.steps in self._due

    def _sit_through(self, frame: FrameType) -> None:
        """An event of a hot loop. Unless the step is deep, we soon stop waiting for its end."""
        self.work += 1
        self._skimmed += 1
        if self._skimmed == _SHALLOW_SKIM and self._is_deep:
            # What follows in this frame shows how to share out the steps in which we don't wait.
            self.top.inherited = self.top.beneath = self.top.line
            self.mark()
        elif self._skimmed >= (_DEEP_SKIM if self._is_deep else _SHALLOW_SKIM):
            self._leave_hot_loop(frame)

    def _leave_hot_loop(self, frame: FrameType) -> None:
        top, self.skimming = self.top, None
        frames = itertools.dropwhile(lambda each: id(each) != top.frame, running_frames(frame))
        if top.function.is_resumable:  # we won't see it yield
            top.line = NO_LINE
        top.since = self._now()  # what follows is no part of this run of the line
        self.mark_unseen()
        sys.settrace(None)
        for each in frames:
            if not self.catalog.function(each.f_code).is_resumable:
                return self._suspend(each)
        return None

    def _suspend_outermost(self, frame: FrameType | None) -> None:
        outermost, leads_to_user = None, False
        while frame is not None and id(frame) != self.top.frame:
            function = self.catalog.function(frame.f_code)
            leads_to_user |= function.leads_to_user
            outermost = outermost if function.is_resumable else frame
            frame = frame.f_back
        if leads_to_user:
            self.mark_unseen()
        if outermost is None:
            self.count_event()
        else:
            self._suspend(outermost)

    def _suspend(self, frame: FrameType) -> None:
        """Until this frame is freed, which is when it ends unless a traceback holds it."""
        self.work += LINE_WORK
        frame.f_trace = self._resumer()
        sys.settrace(None)


def _resumer_class(resumptions: dict[tuple[int, int], Callable[[], None]]) -> type[Any]:
    """When an instance is freed, what `resumptions` has for the thread and trace function is run.

    That is written with built-ins alone. Python code there could be hit by Ctrl-C, and an exception
    in `__del__` is swallowed.
    """
    forever = object()
    keys = zip(iter(threading.get_ident, forever), map(id, iter(sys.gettrace, forever)))  # noqa: B905
    actions = map(resumptions.get, keys, itertools.repeat(int))
    finalizer = functools.partial(next, map(operator.methodcaller("__call__"), actions))
    members = {"__slots__": (), "__del__": staticmethod(finalizer), "__call__": _ignore}
    return type("Resumer", (), members)


def _ignore(*_: object) -> None:
    pass
