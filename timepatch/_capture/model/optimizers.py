"""Time optimizer steps through torch's global hooks, since an LR scheduler replaces `step`."""

from __future__ import annotations

import builtins
import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch.autograd.profiler import record_function
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from timepatch._capture import torch_internals
from timepatch._capture.device.timer import DeviceTimer
from timepatch._capture.methods.wrappers import Receivers
from timepatch._capture.model.backward import Backward
from timepatch._capture.model.often_remade import OftenRemade
from timepatch._capture.probe import Probe, Starts
from timepatch._capture.session import Session
from timepatch._capture.stopwatch import Stopwatch
from timepatch._capture.torch_internals import is_compiling
from timepatch._faults import contained, warn_of_fault
from timepatch._patching.identity import IdentityMap
from timepatch._patching.patches import Patch
from timepatch._recording import clock
from timepatch._recording.rows import DEVICE_SHIFT, NO_KEY, StepRule

_Timing = Stopwatch | tuple[int, int]  # for the ledger, only the row's head and start

_listeners: list[Optimizers] = []
_handles: list[Any] = []


class _Thread(threading.local):
    """The optimizer's step that this thread is inside of."""

    update: tuple[int, _Timing] | None = None  # the site and timing of the step under way
    frame = 0  # the identity of the frame that `update` belongs to
    wrapped = False  # inside a framework's step, which is the row


class Optimizers(Probe):
    """Times the optimizers that are `known`, and tells the observers of the others."""

    starts, in_workers = Starts.ON_DEMAND, True

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._device = session.probe(DeviceTimer)
        self._backward = session.probe(Backward)
        self._beat = functools.partial(session.steps.beat, StepRule.OPTIMIZER)
        self.known: IdentityMap[int] = IdentityMap()
        self.updated: set[int] = set()  # the sites that have stepped since this was cleared
        self._remade = OftenRemade[int]()
        self._first: int | None = None
        self._stepper: int | None = None
        self._heads: dict[int, int] = {}  # of each site's last row
        self._thread = _Thread()

    def start(self) -> None:
        if not _handles:
            _handles.append(register_optimizer_step_pre_hook(_before_step))
            _handles.append(register_optimizer_step_post_hook(_after_step))
        _listeners.append(self)
        # The closing hook is skipped after an error, but the step's profiler range still ends.
        self._on_range_end = Patch(record_function, "__exit__", self._leaving_range).apply()
        self.keep(self._on_range_end)

    def set_detail(self, detailed: bool) -> None:
        """Every step ends several ranges. So between windows, an update that fails gets no row."""
        self._on_range_end.wake() if detailed else self._on_range_end.rest()

    def set(self, target: Any, site: int, stage: str, *, as_class: bool) -> None:
        self.switch_on()
        self.known[target] = site
        self._remade.count(target, site)

    def clear(self, target: Any, *, as_class: bool) -> None:
        self.known.discard(target)
        if not (self.known or self.session.is_profiling):
            self.switch_off()

    def kinds_updated(self) -> builtins.set[int]:
        """A number for each optimizer in `updated`, which one made anew for a like model shares."""
        updated = [one for one, site in self.known.items() if site in self.updated]
        with torch_internals.plain_tensors():
            return {
                hash((type(one), *(getattr(p, "shape", None) for p in _first_parameters(one))))
                for one in updated
            }

    def timed(self, original: Callable[..., Any], receivers: Receivers) -> Callable[..., Any]:
        """For a step that is not torch's, such as fastai's."""

        def timed_call(*args: Any, **kwargs: Any) -> Any:
            thread = self._thread
            if is_compiling() or thread.wrapped or (site := receivers.site_of_call(args)) < 0:
                return original(*args, **kwargs)
            update, failure = self._begin(site, args[0] if args else None, clock.now()), None
            try:
                thread.wrapped = True
                return original(*args, **kwargs)
            except BaseException as error:
                failure = error
                raise
            finally:
                thread.wrapped = False
                self._end(*update, failure)
                del failure  # or this frame and the exception would keep each other alive

        return timed_call

    def before_step(self, optimizer: Any, frame: FrameType, since: int) -> None:
        if self.session.steps.ledger is None and is_compiling():
            return
        thread, self._stepper = self._thread, threading.get_ident()
        # An open step counts only if it is still running: Ctrl-C may have kept it from closing.
        if thread.wrapped or (thread.update is not None and _is_inside(frame, thread.frame)):
            return
        thread.update = None
        site = self.known.by_id.get(id(optimizer))
        if site is None and not self.session.steps.detailed:
            site = self._remade.stand_ins.get(type(optimizer).__qualname__)
        if site is None:
            for observer in self.session.observers:
                observer.new_optimizer(optimizer)
            sites = map(self.known.get, (optimizer, *type(optimizer).__mro__))
            site = next((site for site in sites if site is not None), None)
        if site is not None:
            thread.frame, thread.update = id(frame), self._begin(site, optimizer, since)

    def after_step(self, frame: FrameType, failure: BaseException | None = None) -> None:
        thread = self._thread
        if thread.update is not None and thread.frame == id(frame):
            update, thread.update = thread.update, None
            self._end(*update, failure)

    def _leaving_range(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def leave(this: Any, kind: Any, error: Any, traceback: Any) -> Any:
            if traceback is not None:
                with contained("time an optimizer"):
                    self.after_step(traceback.tb_frame, error)
            return original(this, kind, error, traceback)

        return leave

    def _begin(self, site: int, optimizer: Any, since: int) -> tuple[int, _Timing]:
        session = self.session
        session.steps.learn()
        self.updated.add(site)
        if session.steps.ledger is not None and (last := self._heads.get(site)) is not None:
            start = clock.now()
            session.overhead += start - since
            return site, (last, start)
        try:
            # A recorder may stop inside the closing hook, and only the last hook can be removed
            # while torch is iterating over them.
            if _handles:
                torch_internals.move_hook_last(_handles[-1])
            device, on_device = self._device.locate(_first_parameters(optimizer))
        except Exception as error:
            warn_of_fault("find an optimizer's device", error)
            device, on_device = None, False
        head = site | session.journal.word(device or "") << DEVICE_SHIFT
        clocked = device if on_device else None
        self._heads[site] = head
        stopwatch = Stopwatch(session, head, NO_KEY, self._device, clocked, since)
        stopwatch.__enter__()  # no `with` block can reach from one hook to the other
        return site, stopwatch

    def _end(self, site: int, timing: _Timing, failure: BaseException | None) -> None:
        if isinstance(timing, tuple):
            journal = self.session.journal
            head = timing[0] if failure is None else timing[0] | journal.failure(failure)
            journal.unpacked += head, timing[1], clock.now(), NO_KEY, threading.get_ident()
        else:
            timing.__exit__(None, failure, None)
        if self._first is None:
            self._first = site
        if site == self._first and failure is None:
            # An optimizer may step inside backward, even on autograd's own thread.
            self._backward.after_pass(self._beat) if self._backward.under_way else self._beat()

    def stop(self) -> None:
        _listeners.remove(self)
        # Another thread may be iterating over the hooks just now; then its next step removes ours.
        is_elsewhere = self._stepper not in (None, threading.get_ident())
        if not (is_elsewhere and any(map(torch_internals.has_company, _handles))):
            _remove_idle_hooks()


def _remove_idle_hooks() -> None:
    while _handles and not _listeners:
        _handles.pop().remove()


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if is_dynamo_compiling():
        return
    since = clock.now()
    try:
        for listener in _listeners.copy():
            listener.before_step(optimizer, sys._getframe(1), since)
    except Exception as error:
        warn_of_fault("time an optimizer", error)


def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if is_dynamo_compiling():
        return
    try:
        for listener in _listeners[::-1]:
            listener.after_step(sys._getframe(1))
        if not _listeners:
            _remove_idle_hooks()
    except Exception as error:
        warn_of_fault("time an optimizer", error)


def _is_inside(frame: FrameType, outer: int) -> bool:
    """Whether this step was reached from another, as by `super().step()`."""
    caller = frame.f_back
    while caller is not None:
        if id(caller) == outer and caller.f_code is frame.f_code:
            return True
        caller = caller.f_back
    return False


def _first_parameters(optimizer: Any) -> list[Any]:
    optimizer = getattr(optimizer, "__dict__", {}).get("opt", optimizer)  # a fastai Learner's
    return [
        group["params"][0] for group in getattr(optimizer, "param_groups", ()) if group["params"]
    ]
