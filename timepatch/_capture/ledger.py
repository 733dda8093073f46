"""The short way to record a routine training step between windows. All of this is a hot path.

Between two operators the processor's caches are cold, and each function that we call costs some
microseconds, in C too. So for a step like those before it, the ledger writes the wait, the
outermost calls and backward by itself, with few calls. Anything else, such as evaluation, it leaves
to the probes, which write the same rows at their usual cost.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch

from timepatch._capture import torch_internals
from timepatch._capture.loader.fetching import Fetching
from timepatch._capture.loader.iterators import Iterators
from timepatch._capture.loader.loaders import OpenPass
from timepatch._capture.loader.padding import Padding
from timepatch._capture.loader.waits import Waits
from timepatch._capture.model.backward import Backward
from timepatch._capture.model.call_state import NOT_ROUTINE, CallState, Layer
from timepatch._capture.model.layers import Layers
from timepatch._capture.probe import Probe, Starts
from timepatch._capture.session import Session
from timepatch._faults import contained
from timepatch._patching.patches import Patch, unpatched
from timepatch._recording import clock
from timepatch._recording.rows import NO_KEY, READING, Beat, Request, StepRule, pack

Function = Callable[..., Any]

_new_tuple = tuple.__new__  # makes a named tuple with no Python frame
# Before Python 3.12, an enum is slow to give its members.
_BY_MODEL, _BY_REQUEST, _BY_HAND = StepRule.MODEL, StepRule.LOADER, StepRule.BY_HAND


class Ledger(Probe):
    """Has the steps from `take_over` until `hand_back`, or until one of its limits is reached."""

    starts = Starts.ON_DEMAND

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._steps, self._journal = session.steps, session.journal
        self._layers, self._backward = session.probe(Layers), session.probe(Backward)
        self._waits, self._fetching = session.probe(Waits), session.probe(Fetching).thread
        self._passes, self._fields = session.probe(Iterators).passes.by_id, session.journal.unpacked
        self._routine_pass: OpenPass | None = None  # whose waits it times itself
        self.step = 0  # under way; 0 is the program's set-up
        self.computed_before = -1  # `Steps.computed` as a request last began a step
        self.cost = 0  # nanoseconds of ours in the steps that it has ended
        self._until = self._last_step = self._stall = self._thread = 0

    def start(self) -> None:
        self._detailed, self._overhead = (
            self.session.site_named(column, "call") | READING for column in ("detailed", "overhead")
        )
        if (names := torch_internals.need("waits for batches", warns=False)) is not None:
            build = functools.partial(self._timed_next, unpatched(names.Iterator, "__next__"))
            self.keep(Patch(names.Iterator, "__next__", build).apply())

    def stop(self) -> None:
        self.hand_back()

    def take_over(self, *, until: int, last_step: int, stall: int) -> None:
        """It ends no step after that time, from that step on, or longer than a `stall`."""
        self._until, self._last_step, self._stall = until, last_step, stall
        self._thread, self._steps.ledger = get_ident(), self

    def hand_back(self) -> None:
        self._until, self._routine_pass, self._steps.ledger = 0, None, None

    def label(self, time: int) -> None:
        """Say whether the step that holds this moment is in a window."""
        row = pack(self._detailed, time, time, self._steps.detailed, get_ident())
        self._journal.rows.extend(row)

    def end_step(self, rule: StepRule = _BY_REQUEST) -> bool:
        """And begin the next. Returns False, with nothing done, if that is for the probes to do."""
        steps, session, now, thread = self._steps, self.session, clock.now(), get_ident()
        if now > self._until or now - steps.last_end > self._stall or self.step >= self._last_step:
            return False
        if thread != self._thread:
            return False
        if rule is not _BY_REQUEST:
            self._journal.note(_new_tuple(Beat, (rule, now, thread, None)))
        else:
            modes, has_computed = steps.modes, steps.computed != self.computed_before
            if not has_computed or steps.rule is _BY_HAND or modes is None or modes.inference:
                return False
            modes.boundary()
            self.computed_before = steps.computed
        spent, session.overhead = session.overhead, 0
        self._fields += self._overhead, now, now, spent, thread
        self._fields += self._detailed, now + 1, now + 1, False, thread
        steps.done, steps.last_end = self.step, now
        self.step += 1
        self.cost += spent
        return True

    def _timed_next(self, plain: Function, usual: Function) -> Function:
        """The probes time `usual`, but not `plain`."""

        @functools.wraps(usual)
        def timed_next(iterator: Any) -> Any:
            current = self._passes.get(id(iterator))
            if current is not self._routine_pass or current is None:
                batch = usual(iterator)
                if self._until and isinstance(current, OpenPass) and self._is_routine(current):
                    self._routine_pass = current
                return batch
            session, steps, watch = self.session, self._steps, current.loader.watch
            is_look_due = watch is not None and watch.until_look <= 0
            if is_look_due or session.thread.loading or not self.end_step():
                return usual(iterator)
            if watch is not None:
                watch.until_look -= 1
            start, task, thread = steps.last_end, next(current.tasks), self._thread
            loop, fetching, waits = session.thread, self._fetching, self._waits
            try:
                loop.loading, fetching.expected = True, (current.job, task)
                session.overhead += clock.now() - start
                batch = plain(iterator)
            except BaseException as error:
                loop.loading = False
                with contained("record a wait"):
                    waits.record_failure(current, start, error)
                raise
            finally:
                loop.loading, fetching.expected = False, None
            end, key = clock.now(), current.job.pass_key
            fields = key, task, start, end, thread, steps.computed, None, True, True
            waits.latest, steps.has_batch = current, True
            waits.last_use = request = _new_tuple(Request, fields)
            self._journal.note(request)
            self._fields += current.loader.site, start, end, NO_KEY, thread
            session.overhead += clock.now() - end
            return batch

        return timed_next

    def _is_routine(self, current: OpenPass) -> bool:
        """Whether the loop itself loads these batches, each as it needs it, and none is padded."""
        if current.workers or current.plan is None or current.plan.is_ahead:
            return False
        return current.loader.site in self.session.probe(Padding).unpadded

    def call(
        self, running: CallState, layer: Layer, module: Any, function: Function, *inputs: Any
    ) -> Any:
        """An outermost call of a model or a loss, with its positional and keyword `inputs`.

        `module` is None for a function. Returns NOT_ROUTINE, with nothing called, unless it trains.
        """
        since, session, steps, layers = clock.now(), self.session, self._steps, self._layers
        (site, stage, _), (args, kwargs), modes = layer, inputs, steps.modes
        head, patch = layers.heads.get((site, True)), None
        if head is None or modes is None or modes.inference or running.stage:
            return NOT_ROUTINE
        if running.thread != self._thread or self._backward.under_way:
            return NOT_ROUTINE
        if not torch.is_grad_enabled() or (module is not None and not module.training):
            return NOT_ROUTINE
        if stage == "forward":
            begins_step = steps.rule is _BY_MODEL and not steps.loader_trains
            if kwargs or begins_step or session.thread.loading:
                return NOT_ROUTINE
            steps.computed += 1
            modes.forward(site, module, args)
            patch = layers.module_call
        start = clock.now()
        try:
            running.skipping = True
            if patch is not None:
                patch.step_aside()
            return function(*args, **kwargs)
        except BaseException as error:
            head |= layers.failure(error)
            raise
        finally:
            end, running.skipping = clock.now(), False
            if patch is not None:
                patch.step_back()
            self._fields += head, start, end, NO_KEY, running.thread
            session.overhead += start - since + clock.now() - end

    def run_backward(self, head: int, original: Function, outputs: Any, *inputs: Any) -> Any:
        since, backward = clock.now(), self._backward
        self._steps.learn()
        key = backward.begin_pass()
        start = clock.now()
        try:
            return original(outputs, *inputs[0], **inputs[1])
        except BaseException as error:
            head |= self._journal.failure(error)
            raise
        finally:
            end = clock.now()
            self._fields += head, start, end, key, get_ident()
            self.session.overhead += start - since + clock.now() - end
            backward.end_pass(key)
