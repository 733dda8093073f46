"""Time everything only in windows of a few steps, and keep the steps between them nearly free.

Between windows a step keeps its wait and its outermost calls. Its layers, samples and lines are not
timed, and memory is read and the probes' `each_step` run only now and then.
"""

from __future__ import annotations

from threading import get_ident
from typing import Any

from timepatch._capture.ledger import Ledger
from timepatch._capture.memory.process import ProcessMemory
from timepatch._capture.model.layers import Layers
from timepatch._capture.probe import Probe, Starts
from timepatch._capture.runtime.overhead import Overhead
from timepatch._capture.session import Session, sessions
from timepatch._capture.window_schedule import FIRST_STEPS, PassPlan, Schedule
from timepatch._capture.workers.processes import Processes
from timepatch._faults import contained, warn_of_fault
from timepatch._recording import clock
from timepatch._recording.rows import CALL, LAYER, NODE, StepRule

# Between windows the probes' `each_step` runs, and memory is read, after this share of the run so
# far, kept within these nanoseconds. It takes about a millisecond.
_CHECK_SPACING, _CLOSEST_CHECKS, _FURTHEST_CHECKS = 1 / 40, 200_000_000, 1_000_000_000


class Windows(Probe):
    """Opens and closes windows as the `Schedule` says. In a worker, it is told of each batch."""

    starts, in_workers = Starts.ON_DEMAND, True
    # Set these before switching on.
    budget = 1.0  # the share of the run's time that timing may cost
    first_steps = FIRST_STEPS  # the length of the first window

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._steps, self._journal = session.steps, session.journal
        self._memory, self._overhead = session.probe(ProcessMemory), session.probe(Overhead)
        self._layers, self._ledger = session.probe(Layers), session.probe(Ledger)
        self._processes = session.probe(Processes)
        self._began = self._next_check = self._labelled_at = 0  # times
        self._batch_step = -1  # the last step that was given a batch
        self._counts = (0, 0, 0)  # what `_count` gave as the step under way began
        self._batches_in_workers = 0  # that were detailed, and have been used
        self._rows_a_batch = 0.0
        self.cost_beside = 0  # nanoseconds for which our side threads have held the GIL

    def start(self) -> None:
        self._schedule, self._steps.windows = Schedule(self.budget, self.first_steps), self
        if self.session.is_child:
            self.switch(detailed=False)
        else:
            self._ledger.switch_on()

    def describe(self, environment: dict[str, Any]) -> None:
        if self._ledger.step and not self.session.is_child:
            environment["budget"] = {"share": self.budget, "ledger": self._schedule.ledger_share}

    def after_fork(self) -> None:
        self.switch(detailed=False)

    def before_stop(self) -> None:
        if self._steps.counting:
            self._memory.note_now(max(self._labelled_at, self._steps.last_end + 1))

    def stop(self) -> None:
        self._steps.windows, self._steps.detailed = None, True

    def each_step(self) -> None:
        self.label(clock.now())

    def end_step(self, now: int) -> None:
        """A step may be ending, and the ledger has not seen to it. Stands in for `each_step`."""
        session, ledger = self.session, self._ledger
        ledger.hand_back()
        if (passed := ledger.step - self._schedule.step) > 0:
            with contained("choose the steps to time in detail"):
                self._schedule.pass_over(passed, self._steps.last_end - self._began, ledger.cost)
            self._overhead.clocked += ledger.cost
            self._journal.spill_if_due()
            self._began, self._counts, ledger.cost = self._steps.last_end, self._count(), 0
        if self._steps.detailed or now > self._next_check or not self._steps.counting:
            spacing = round(_CHECK_SPACING * (now - session.began))
            self._next_check = now + min(max(spacing, _CLOSEST_CHECKS), _FURTHEST_CHECKS)
            session.each_step()
            return
        try:
            if self._steps.reads_cpu_time and self._memory.is_on:
                self._memory.each_step()
            self._overhead.each_step()
        except Exception as error:
            warn_of_fault("finish a step", error)

    def begin_step(self) -> None:
        steps, now = self._steps, self._steps.last_end
        try:
            is_chosen = self._schedule.next_step(
                now - self._began, self._our_cost(), was_detailed=steps.detailed
            )
            steps.done, self._ledger.step, self._began = self._ledger.step, self._schedule.step, now
            self._counts = self._count()
            if is_chosen or steps.detailed:
                self.switch(detailed=is_chosen)
            elif not (steps.reads_cpu_time or len(sessions) > 1):
                self._leave_to_ledger(now)
        except Exception as error:
            warn_of_fault("choose the steps to time in detail", error)

    def label(self, time: int) -> None:
        self._labelled_at = time
        self._ledger.label(time)

    def ends_unseen(self, time: int) -> None:
        """A step may end at this moment with no call of `end_step`, and another begin."""
        self.label(time)
        self.label(time + 1)
        self._memory.note_now(time)

    def switch(self, *, detailed: bool) -> None:
        if detailed:
            self._ledger.hand_back()
        if detailed is not self._steps.detailed:
            since, self._steps.detailed = clock.now(), detailed
            for probe in self.session.running:
                with contained("open or close a window"):
                    probe.set_detail(detailed)
            self.session.overhead += clock.now() - since

    def see_more(self) -> None:
        """A model has run for the first time."""
        self._insist(self._ledger.step + 1)

    def want_detail(self, steps: range) -> None:
        self._schedule.want(steps)

    def owe(self, cost: int) -> None:
        """Something has cost these nanoseconds once, which fewer windows are to make up for."""
        self._schedule.owed += cost

    def plan(self, *, is_new: bool) -> PassPlan:
        """For a pass that is about to begin. `is_new` says that it is its loader's first."""
        first = self._ledger.step + self._would_begin_step()
        if is_new:
            self._insist(first)
        return PassPlan(first)

    def asked(self) -> None:
        """The loop asks for a batch. With nothing computed since the last, they share a step."""
        if self._would_begin_step():
            self._ledger.computed_before = self._steps.computed
            self.begin_step()

    def choose_batch(self, plan: PassPlan, task: int) -> bool:
        """Whether a batch that is loaded ahead of its step is timed in detail."""
        plan.is_ahead = True
        if is_chosen := self._schedule.is_chosen(plan.step_of(task)):
            plan.detailed.add(task)
        return is_chosen

    def used(self, plan: PassPlan | None, task: int, time: int, *, in_worker: bool) -> None:
        """The loop has a batch. If it was loaded ahead, the step follows the choice made then."""
        step = self._ledger.step
        if plan is not None and plan.is_ahead:
            was_detailed = plan.use(task, step)
            if was_detailed and in_worker:
                self._weigh_workers_rows()
            is_first = self._batch_step != step and self._is_loops_turn()
            if is_first and was_detailed is not self._steps.detailed:
                self.switch(detailed=was_detailed)
        self._batch_step = step
        self.label(time + 1)

    def _insist(self, first: int) -> None:
        self._schedule.insist(first)
        self._ledger.hand_back()

    def _leave_to_ledger(self, now: int) -> None:
        if self._steps.range is None:
            last_step = self._schedule.last_before_window(self._next_check - now)
            self._ledger.take_over(
                until=self._next_check, last_step=last_step, stall=self._schedule.stall
            )

    def _would_begin_step(self) -> bool:
        steps = self._steps
        is_new = steps.computed != self._ledger.computed_before or not steps.computed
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

    def _our_cost(self) -> float:
        """In the step that has just ended, in this process and in a worker."""
        clocked, rows, layers = (b - a for a, b in zip(self._counts, self._count(), strict=True))
        if not self._steps.detailed:
            beside, self.cost_beside = self.cost_beside, 0
            return clocked + beside
        self.cost_beside = 0  # most of it was for the window's own rows
        call, layer, node = (sum(self._journal.costs[kind]) for kind in (CALL, LAYER, NODE))
        calls = max(rows - 2 * layers, 0) + self._rows_a_batch
        return clocked + layers * (layer + node) + calls * call
