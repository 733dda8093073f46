"""Time only some steps in detail, and keep the others, called coarse, nearly free.

A coarse step keeps its outer calls, its wait and its memory. Its layers, samples and lines are not
timed, and the probes' `each_step` runs only now and then. Between operators our code runs cold, so
quick coarse steps end *quietly*: they share one reading of memory, and are decided on together.
"""

from __future__ import annotations

import struct
from threading import get_ident
from typing import TYPE_CHECKING

from timepatch._capture.budget_schedule import PassPlan, Schedule
from timepatch._capture.device.timer import DeviceTimer
from timepatch._capture.memory.process import ProcessMemory
from timepatch._capture.methods.timers import Timers
from timepatch._capture.model.layers import Layers
from timepatch._capture.probe import Probe, Starts
from timepatch._capture.runtime.overhead import Overhead
from timepatch._capture.session import Session
from timepatch._capture.workers.processes import Processes
from timepatch._faults import contained, warn_of_fault
from timepatch._recording import clock
from timepatch._recording.rows import CALL, LAYER, NODE, READING, StepRule, pack

if TYPE_CHECKING:
    from timepatch._capture.loader.loaders import OpenPass

_BETWEEN_FULL_ENDS = 250_000_000  # nanoseconds, so that the probes' checks cost a thousandth
# Ends that are not quiet may cost this share of the budget, and are at most this far apart.
_FOR_ENDS, _LONGEST_QUIET = 0.25, 100_000_000
_pack_three = struct.Struct("=15q").pack  # rows


class Budget(Probe):
    """Switches detail on and off as the `Schedule` says. In a worker, it is told of each batch."""

    starts, in_workers = Starts.ON_DEMAND, True
    share = 1.0  # of the run's time; set it before switching on

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._steps, self._journal = session.steps, session.journal
        self._memory, self._overhead = session.probe(ProcessMemory), session.probe(Overhead)
        self._layers, self._timers = session.probe(Layers), session.probe(Timers)
        self._processes, self._device = session.probe(Processes), session.probe(DeviceTimer)
        self._began = self._next_full_end = self._labelled_at = 0  # times
        self._computed, self._has_batch = -1, False  # of the step under way
        self._counts = (0, 0, 0)  # what `_count` gave as that step began, if it is detailed
        self._batches_in_workers = 0  # that were detailed, and have been used
        self._rows_a_batch = 0.0
        self.step = 0  # under way; the schedule hears of quiet ends only afterwards
        self._quiet_until = self._last_quiet_step = self._stall = 0
        self._cost_of_end = 0.0

    def start(self) -> None:
        session = self.session
        self._schedule, self._steps.budget = Schedule(self.share), self
        if session.is_child:
            self.switch(detailed=False)
        else:
            self._flag_head = session.site_named("detailed", "call") | READING
            self._overhead_head = session.site_named("overhead", "call") | READING

    def after_fork(self) -> None:
        self.switch(detailed=False)

    def before_stop(self) -> None:
        if self._steps.counting:
            self._memory.note_now(max(self._labelled_at, self._steps.last_end + 1))

    def stop(self) -> None:
        self._steps.budget, self._steps.detailed = None, True

    def each_step(self) -> None:
        self.label(clock.now())

    def pass_quietly(self) -> bool:
        """End this step and begin a coarse one, unless more is due. This is a hot path."""
        steps, now = self._steps, clock.now()
        if now > self._quiet_until or now - steps.last_end > self._stall:
            return False
        if self.step >= self._last_quiet_step:
            return False
        thread, (head, value, peak_head) = get_ident(), self._memory.latest
        self._journal.rows.extend(
            _pack_three(
                head, now, now, value, thread,
                peak_head, now, now, value, thread,
                self._flag_head, now + 1, now + 1, False, thread,
            )
        )  # fmt: skip
        steps.done, steps.last_end = self.step, now
        self.step += 1
        return True

    def asked_quietly(self) -> bool:
        """The same, as the loop asks for a batch."""
        steps, modes = self._steps, self._steps.modes
        if steps.computed == self._computed or modes is None or modes.thread != get_ident():
            return False
        if steps.rule is StepRule.BY_HAND or modes.inference or not self.pass_quietly():
            return False
        modes.boundary()
        self._computed, self._has_batch = steps.computed, False
        return True

    def end_step(self, now: int) -> None:
        """A step may be ending. Stands in for `Session.each_step`."""
        session, self._quiet_until = self.session, 0
        if (passed := self.step - self._schedule.step) > 0:
            with contained("choose the steps to time in detail"):
                self._schedule.pass_over(passed, self._steps.last_end - self._began)
            self._began = self._steps.last_end
        if self._steps.detailed or now > self._next_full_end or not self._steps.counting:
            self._next_full_end = now + _BETWEEN_FULL_ENDS
            session.each_step()
            return
        try:
            self._device.each_step()  # a device's marks round outer calls stay, in every step
            self._memory.end_coarse_step(now)
            spent, session.overhead = session.overhead, 0
            self._overhead.clocked += spent
            self._journal.rows.extend(pack(self._overhead_head, now, now, spent, get_ident()))
        except Exception as error:
            warn_of_fault("finish a step", error)

    def begin_step(self) -> None:
        steps, now = self._steps, self._steps.last_end
        try:
            claimed = self._claimed_cost() if steps.detailed else None
            is_chosen = self._schedule.next_step(now - self._began, claimed)
            steps.done, self.step, self._began = self.step, self._schedule.step, now
            if is_chosen or steps.detailed:
                self.switch(detailed=is_chosen)
            elif not (steps.window or steps.reads_cpu_time or self._device.has_marks):
                self._go_quiet(now)
        except Exception as error:
            warn_of_fault("choose the steps to time in detail", error)

    def label(self, time: int) -> None:
        """Say whether the step that holds this moment is detailed."""
        self._labelled_at = time
        self._journal.rows.extend(
            pack(self._flag_head, time, time, self._steps.detailed, get_ident())
        )

    def ends_unseen(self, time: int) -> None:
        """A step may end at this moment with no call of `end_step`, and another begin."""
        self.label(time)
        self.label(time + 1)
        self._memory.note_now(time)

    def switch(self, *, detailed: bool) -> None:
        if detailed:
            self._counts, self._quiet_until = self._count(), 0
        if detailed is not self._steps.detailed:
            self._steps.detailed = detailed
            for probe in self.session.running:
                with contained("switch detail on or off"):
                    probe.set_detail(detailed)

    def see_more(self) -> None:
        """A model has run for the first time."""
        self._insist(self.step + 1)

    def plan(self, *, is_new: bool) -> PassPlan:
        """For a pass that is about to begin. `is_new` says that it is its loader's first."""
        first = self.step + self._would_begin_step()
        if is_new:
            self._insist(first)
        return PassPlan(first)

    def asked(self) -> None:
        """The loop asks for a batch. With nothing computed since the last, they share a step."""
        if self._would_begin_step():
            self._computed, self._has_batch = self._steps.computed, False
            self.begin_step()

    def choose_batch(self, plan: PassPlan, task: int) -> bool:
        """Whether a batch that is loaded ahead of its step is timed in detail."""
        plan.is_ahead = True
        if is_chosen := self._schedule.is_chosen(plan.step_of(task)):
            plan.detailed.add(task)
        return is_chosen

    def used(self, current: OpenPass, task: int, time: int) -> None:
        """The loop has a batch. If it was loaded ahead, the step follows the choice made then."""
        plan = current.plan
        if plan is not None and plan.is_ahead:
            was_detailed = plan.use(task, self.step)
            if was_detailed and current.workers:
                self._weigh_workers_rows()
            is_first = not self._has_batch and self._is_loops_turn()
            if is_first and was_detailed is not self._steps.detailed:
                self.switch(detailed=was_detailed)
        self._has_batch = True
        self.label(time + 1)

    def _insist(self, first: int) -> None:
        self._schedule.insist(first)
        self._quiet_until = 0

    def _go_quiet(self, now: int) -> None:
        """The cost of this end tells how long it must be until the next like it."""
        if not self._memory.latest[1]:
            return
        cost = clock.now() - now
        self._cost_of_end = min(cost, 1.5 * self._cost_of_end or cost)  # it may have lost its core
        lasts = min(round(self._cost_of_end / (_FOR_ENDS * self.share)), _LONGEST_QUIET)
        self._last_quiet_step = self._schedule.last_coarse_step(lasts)
        self._quiet_until, self._stall = now + lasts, self._schedule.stall

    def _would_begin_step(self) -> bool:
        steps = self._steps
        is_new = steps.computed != self._computed or not steps.computed
        return is_new and steps.rule is not StepRule.BY_HAND and self._is_loops_turn()

    def _is_loops_turn(self) -> bool:
        """A thread that loads in the background takes no steps."""
        modes = self._steps.modes
        return modes is not None and modes.thread in (None, get_ident())

    def _weigh_workers_rows(self) -> None:
        """Ever more rarely, since it takes a word with the manager."""
        count = self._batches_in_workers = self._batches_in_workers + 1
        if count & (count - 1) == 0:
            with contained("collect the latest timings"):
                self._processes.collect()
            self._rows_a_batch = self._processes.rows_collected / count

    def _count(self) -> tuple[int, int, int]:
        return self._overhead.clocked, self._journal.written, self._layers.next_key()

    def _claimed_cost(self) -> float:
        """Of the detailed step that has just ended, in this process and in a worker."""
        clocked, rows, layers = (b - a for a, b in zip(self._counts, self._count(), strict=True))
        call, layer, node = (sum(self._journal.costs[kind]) for kind in (CALL, LAYER, NODE))
        calls = max(rows - 2 * layers, 0) + self._rows_a_batch
        return clocked + layers * (layer + node) + calls * call
