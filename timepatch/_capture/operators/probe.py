"""Start and stop torch's profiler between steps, and give way to any other."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident, main_thread
from typing import Any

import torch

from timepatch._capture.compiler_internals import has_compiled
from timepatch._capture.device.timer import DeviceTimer
from timepatch._capture.lines.probe import Lines
from timepatch._capture.memory.gauges import trim_heap
from timepatch._capture.memory.process import ProcessMemory
from timepatch._capture.model.optimizers import Optimizers
from timepatch._capture.operators import profiler_internals
from timepatch._capture.operators.follower import MOST_EVENTS
from timepatch._capture.operators.pace import UntracedSteps
from timepatch._capture.operators.schedule import (
    INFERENCE,
    STALL,
    STEPS_A_TRACE,
    TRAINING,
    TraceSchedule,
    Work,
)
from timepatch._capture.operators.trace import Trace, may_start_or_stop
from timepatch._capture.probe import Observer
from timepatch._capture.runtime.environment import is_distributed
from timepatch._capture.session import Session
from timepatch._faults import contained
from timepatch._patching.interrupts import uninterrupted
from timepatch._recording import clock
from timepatch._recording.operators import CUT_SHORT
from timepatch._recording.rows import StepRule

_MOST_TRACES = 6
_OF_A_RANGE = 3  # where the number of steps is given, at most one in so many is traced
_WORTH_TRIMMING = 2000  # events, which leave some 10 MB free in the heap
_LONGEST_WAIT = 5.0  # seconds for which another thread's profiler waits for ours to stop
# Profilers that start the program set one of these.
_OUTSIDE_PROFILERS = {
    "Nsight": (
        "NSYS_PROFILING_SESSION_ID",
        "NV_COMPUTE_PROFILER_PERFWORKS_DIR",
        "CUDA_INJECTION64_PATH",
    ),
    "rocprof": ("ROCP_TOOL_LIB", "ROCP_TOOL_LIBRARIES"),
    "dynolog": ("KINETO_USE_DAEMON",),
}
_OWN_PROFILER = "the program runs a profiler of its own, and there can be only one"


class Operators(Observer):
    """Its `each_step` must come before that of `Lines`, which rests in the steps that it traces."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._steps, self._lines = session.steps, session.probe(Lines)
        self._meter = session.probe(ProcessMemory).meter
        self._optimizers = session.probe(Optimizers)
        self._schedule, self._pace = TraceSchedule(), UntracedSteps()
        self._trace: Trace | None = None
        self._traces_left = _MOST_TRACES
        self._starting_thread = get_ident()
        self._step = -1  # the last that has ended
        self._rule, self._beating_thread = StepRule.MODEL, 0
        self._computed, self._learnt = 0, 0  # `Steps` had these counts as that step ended
        self._traced_steps = self._cost = 0
        self._has_rival = False  # whether the program has used a profiler of its own
        self.needs_a_trace = False  # if so, the next step is traced unless an earlier one was
        self._gaps: dict[str, str] = {}  # what was not measured, and why

    @property
    def may_trace(self) -> bool:
        """Whether operators are recorded, or still may be."""
        return self.is_on and (self._trace is not None or self._traces_left > 0)

    def start(self) -> None:
        _watch_forks()
        for tool, variables in _OUTSIDE_PROFILERS.items():
            if any(map(os.environ.get, variables)):
                self._give_up("operators", f"{tool} is profiling the program")
                return
        if profiler_internals.is_profiling() and not _open_traces:
            self._give_up("operators", _OWN_PROFILER)
        for owner, name in profiler_internals.STARTS_OF_A_PROFILER:
            self.intercept(owner, name, self._give_way)
        self.intercept(torch.cuda.CUDAGraph, "capture_begin", self._before_capture)

    def each_step(self) -> None:
        steps = self._steps
        if not (steps.detailed and (self.may_trace or self._pace.is_checking)):
            return
        if steps.ending is not StepRule.LOADER:
            self._beating_thread = get_ident()
        elif steps.rule is StepRule.BY_HAND or self._beating_thread not in (0, get_ident()):
            return
        with self._between_steps():
            if steps.computed != self._computed or steps.ending is StepRule.BY_HAND:
                self._end_step()
            if self._trace is None and self._may_begin():
                self._open()

    def set_detail(self, detailed: bool) -> None:
        self._count_from_here()
        self._pace.begin_step()
        if not detailed:
            self.interrupt()

    def before_pass(self, loader: Any) -> None:
        if getattr(loader, "num_workers", 0):  # now, so that it is no part of their start-up
            self.interrupt()

    def interrupt(self) -> None:
        """Something is about to run that is not to be traced, such as the compiler."""
        if (trace := self._trace) is not None:
            since = clock.now()
            if is_distributed():  # within a step, the device may wait for a rank that waits for us
                trace.device = None
            if self._close(trace):
                self.session.overhead += clock.now() - since

    def before_stop(self) -> None:
        self.collect()

    def collect(self) -> None:
        """The step under way may not be over, so it serves only if there is no other."""
        trace = self._trace
        if trace is not None and trace.can_close():
            if not (trace.is_cut or trace.steps):
                trace.whole_until = clock.now()
            self.interrupt()

    def stop(self) -> None:
        self.interrupt()

    def describe(self, environment: dict[str, Any]) -> None:
        environment["not_measured"].update(self._gaps)

    def _end_step(self) -> None:
        steps, trace = self._steps, self._trace
        self._step = self._step + 1 if steps.windows is None else steps.done
        if steps.rule is not self._rule:  # what was counted so far were no steps
            self._rule, self._schedule = steps.rule, TraceSchedule(first_step=self._step)
            self._traced_steps = 0
        held: set[Work] = {TRAINING if steps.learnt != self._learnt else INFERENCE}
        held |= self._optimizers.kinds_updated()
        is_usual = trace is None and (TRAINING in held or not self._schedule.has_seen(TRAINING))
        if is_usual and self._pace.add_step() and profiler_internals.device_in_use():
            held.add(STALL)  # only kernels can show what an earlier step left the device to do
        self._count_from_here()
        if trace is not None:
            if TRAINING in held and not self._schedule.has_seen(TRAINING):
                trace.is_cut = True  # the first is warm-up
            if not trace.is_cut:
                trace.steps, trace.whole_until = trace.steps + 1, clock.now()
        is_whole = trace is not None and not trace.is_cut
        for first in self._schedule.observe(self._step, held, was_traced=is_whole):
            if steps.windows is not None and self._can_afford_trace():
                steps.windows.want_detail(range(first, first + STEPS_A_TRACE + 1))
        if trace is not None and self._is_over(trace):
            self._close(trace)
        elif self._pace.has_slowed():
            self._undo_slowdown()

    def _count_from_here(self) -> None:
        self._computed, self._learnt = self._steps.computed, self._steps.learnt
        self._optimizers.updated.clear()

    def _is_over(self, trace: Trace) -> bool:
        has_room = trace.follower.room > MOST_EVENTS * 0.6  # for another step like this
        is_enough = trace.steps >= STEPS_A_TRACE or not self._range_allows(trace.steps + 1)
        return trace.is_cut or is_enough or not has_room

    def _may_begin(self) -> bool:
        is_due = self._schedule.is_due(self._step + 1) and self._range_allows(1)
        return (
            self._traces_left > 0
            and (is_due or (self.needs_a_trace and not self._traced_steps))
            and self._can_afford_trace()
            and not _open_traces  # another recorder's
            and may_start_or_stop()
        )

    def _range_allows(self, more_steps: int) -> bool:
        if (given := self._steps.range) is None:
            return True
        most = None if given.steps is None else given.steps // _OF_A_RANGE
        return not given.skipping and (most is None or self._traced_steps + more_steps <= most)

    def _can_afford_trace(self) -> bool:
        """The first is part of the first window, which is timed whatever it costs."""
        windows, age = self._steps.windows, clock.now() - self.session.began
        return windows is None or not self._traced_steps or self._cost < windows.budget * age

    def _open(self) -> None:
        if profiler_internals.is_profiling():
            self._give_up("operators", _OWN_PROFILER)
            return
        if get_ident() not in (self._starting_thread, main_thread().ident):
            # It might end in a traced step, and no other thread could stop the profiler.
            self._give_up("operators", "the loop runs in a thread that did not start the recorder")
            return
        left, self._traces_left = self._traces_left, 0  # unless it starts
        self._lines.pause()
        with uninterrupted(), self._meter.leaving_out():
            self._trace = Trace(
                self._on_limit,
                with_lines=self._lines.is_on,
                with_kernels=self.session.options.device_time,
            )
            _open_traces.append(self)
            self._steps.traced, self._traces_left = True, left - 1

    def _close(self, trace: Trace) -> bool:
        """Any thread may ask at any moment. If it can't be done now, the follower asks again."""
        since, trace.is_cut = clock.now(), True
        if not trace.can_close():
            trace.follower.room = 0
            return False
        trace.follower.detach()
        if self._trace is None:  # the follower has just done it
            return False
        with uninterrupted(), contained("read the operators"), self._meter.leaving_out():
            self._trace, self._steps.traced = None, False
            _open_traces.remove(self)
            self.session.journal.note(events := trace.close())
            for observer in self.session.observers:
                observer.new_trace(events)
            if trace.events > _WORTH_TRIMMING:
                trim_heap()
        self._traced_steps += trace.steps
        if trace.has_kernels:
            self.session.probe(DeviceTimer).enabled = False
        if trace.follower.obstacle is not None:
            self._gaps["the lines of operators"] = trace.follower.obstacle
        self._pace.after_trace(trace)
        # Recording an event costs less than reading it.
        cost = 2 * (clock.now() - since)
        self._cost += cost
        if self._steps.windows is not None:
            self._steps.windows.owe(cost)
        return True

    def _on_limit(self) -> None:
        if (trace := self._trace) is not None and not trace.is_cut:
            self._traces_left = 0
            if not trace.steps:  # a part of one is better than none
                trace.whole_until = clock.now()
                self._give_up(CUT_SHORT, "it has too many to keep")
        self.interrupt()

    def _undo_slowdown(self) -> None:
        self._give_up("operators in later steps", "the job ran slower after they were recorded")
        # Detaching can hang a program that replays CUDA graphs, as compiled code may yet do.
        if not (
            self._pace.has_graphs
            or has_compiled()
            or profiler_internals.is_profiling()
            or self._has_rival
        ):
            profiler_internals.detach_from_driver(profiler_internals.device_in_use())

    def _give_up(self, what: str, reason: str) -> None:
        self._gaps[what], self._traces_left = reason, 0

    def _give_way(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with contained("give way to the program's profiler"):
            trace, is_first, self._has_rival = self._trace, not self._has_rival, True
            self.interrupt()
            if is_first and trace is not None and not trace.is_in_this_thread:
                trace.closed.wait(_LONGEST_WAIT)
            if self._traces_left or trace is not None:
                later = " in later steps" if self._traced_steps else ""
                self._give_up(f"operators{later}", _OWN_PROFILER)
        return original(*args, **kwargs)

    def _before_capture(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._pace.has_graphs = True
        self.interrupt()
        return original(*args, **kwargs)

    @contextmanager
    def _between_steps(self) -> Iterator[None]:
        """Starting the profiler can take seconds. That is charged to the step that it lies in."""
        since = clock.now()
        try:
            yield
        finally:
            self._steps.charge_now(clock.now() - since)
            self._pace.begin_step()


_open_traces: list[Operators] = []  # at most one, since a process has one profiler


def _before_fork() -> None:
    """A child would inherit the profiler, and record for ever."""
    for probe in _open_traces.copy():
        if probe._trace is not None and probe._trace.is_in_this_thread:
            probe.interrupt()


@functools.cache
def _watch_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before_fork, after_in_child=_open_traces.clear)
