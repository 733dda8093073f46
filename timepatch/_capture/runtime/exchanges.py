"""Time how long a rank is blocked in each exchange with the others. It starts none of its own.

Whatever Python starts, FSDP's exchanges too, goes through a process group's methods. DDP starts its
own from C++, and waits for them in a callback at the end of backward, which two of ours enclose.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from threading import get_ident
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from timepatch._capture import torch_internals
from timepatch._capture.device.timer import DeviceTimer
from timepatch._capture.model.backward import Backward
from timepatch._capture.probe import Probe
from timepatch._capture.runtime import exchanges_internals as internals
from timepatch._capture.runtime.exchanges_internals import sequence_number, shared_name
from timepatch._capture.session import Session
from timepatch._capture.torch_internals import in_backward, is_compiling
from timepatch._capture.user_code import users_location
from timepatch._faults import contained
from timepatch._patching.patches import Patch
from timepatch._patching.proxies import wrap_class_attribute
from timepatch._recording import clock, exchanges
from timepatch._recording.exchanges import Exchange

Function = Callable[..., Any]

_NO_WAIT = 100_000  # nanoseconds; a wait that is shorter found the exchange over already


class _Started(NamedTuple):
    """An exchange that is under way."""

    name: str
    group: str
    number: int | None
    size: int | None
    time: int


class _Wrapper(NamedTuple):
    """A DDP model whose gradients are to be exchanged."""

    model: weakref.ref[DistributedDataParallel]
    forward_end: int
    entered: int | None = None  # collectives of its group, when backward came to it


class Exchanges(Probe):
    """Each wait gets a row of the stage `communication`, and a note that says what it was for."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._device = session.probe(DeviceTimer)
        self._under_way: weakref.WeakKeyDictionary[Any, _Started] = weakref.WeakKeyDictionary()
        self._pass, self._in_pass = -1, dict[int, _Wrapper]()
        self._longest = 0, 0  # start and end of the longest run of callbacks in that pass
        self._in_window = True

    def start(self) -> None:
        if not dist.is_available():
            return
        for kind, methods in internals.COLLECTIVES.items():
            for method in vars(dist.ProcessGroup).keys() & methods:
                self._follow(dist.ProcessGroup, method, functools.partial(self._collective, kind))
        self._follow(dist.Work, "wait", self._wait)
        self.intercept(DistributedDataParallel, internals.AFTER_FORWARD, self._after_forward)
        self.intercept(DistributedDataParallel, internals.BROADCAST_BUFFERS, self._buffers)
        self.session.probe(Backward).on_inner_pass = self._inner_pass

    def stop(self) -> None:
        self.session.probe(Backward).on_inner_pass = None

    def set_detail(self, detailed: bool) -> None:
        self._in_window = detailed

    def _follow(self, cls: type, name: str, around: Function) -> None:
        """Not in a subclass: C++ would take our wrapper for its override, and call it for ever."""

        def wrap(method: Function, instance: Any, owner: type) -> Function:
            if type(instance) is not cls or is_compiling() or not self.is_on:
                return method
            # With an accelerator these calls only queue work, which no step needs a time for.
            if not self._in_window and self._device.in_use():
                return method
            return functools.partial(around, method, instance)

        self.keep(Patch(cls, name, lambda it: wrap_class_attribute(cls, name, it, wrap)).apply())

    def _collective(self, kind: str, method: Function, group: Any, /, *args: Any, **kw: Any) -> Any:
        start = clock.now()
        work = method(*args, **kw)
        end = clock.now()
        with contained("time an exchange between ranks"):
            if group.size() > 1:
                started = _started(_name_of(kind), group, _size([*args, *kw.values()]), start)
                if work is None:  # it has waited, or has made a stream of the device wait
                    self._record(started, start, end)
                else:
                    self._under_way[work] = started
        self.session.overhead += clock.now() - end
        return work

    def _wait(self, method: Function, work: Any, /, *args: Any, **kwargs: Any) -> Any:
        start = clock.now()
        try:
            return method(*args, **kwargs)
        finally:
            end = clock.now()
            with contained("time an exchange between ranks"):
                if (started := self._under_way.pop(work, None)) is not None:
                    start = started.time if internals.is_waited_for_at_once() else start
                    is_whole = start == started.time or end - start > _NO_WAIT
                    self._record(started, start, end, end - started.time if is_whole else None)
            self.session.overhead += clock.now() - end

    def _buffers(self, original: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(model, *args, **kwargs)
        start = clock.now()
        result = original(model, *args, **kwargs)
        end = clock.now()
        with contained("time an exchange between ranks"):
            if (group := model.process_group).size() > 1:
                started = _started(exchanges.BUFFERS, group, _size(args), start)
                self._record(started, start, end, end - start)
        self.session.overhead += clock.now() - end
        return result

    def _after_forward(self, original: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = original(model, *args, **kwargs)
        if is_compiling() or torch_internals.is_autograd_compiled():
            return output
        now = clock.now()
        with contained("time the exchange of gradients"), torch_internals.plain_tensors():
            if internals.will_exchange_gradients(model) and model.process_group.size() > 1:
                reached = functools.partial(self._reached, _Wrapper(weakref.ref(model), now))
                for node in internals.last_nodes(output):
                    node.register_prehook(reached)
        self.session.overhead += clock.now() - now
        return output

    def _reached(self, wrapper: _Wrapper, gradients: Any) -> None:
        """Backward has come to a model, which has not yet queued its own callback."""
        if is_compiling() or not self.is_on:
            return
        with contained("time the exchange of gradients"):
            if (task := torch_internals.graph_task()) != self._pass:
                self._pass, self._in_pass, self._longest = task, {}, (0, 0)
                self._enclose_callbacks(then=self._after_reducers)
            if (model := wrapper.model()) is not None and id(model) not in self._in_pass:
                entered = sequence_number(model.process_group)
                self._in_pass[id(model)] = wrapper._replace(entered=entered)

    def _inner_pass(self, outputs: Any) -> None:
        """DDP waits as the pass with its last gradient ends, and that may be a checkpoint's."""
        if self._in_pass and not torch_internals.is_autograd_compiled():
            with contained("time the exchange of gradients"), torch_internals.plain_tensors():
                for node in internals.last_nodes(outputs):
                    node.register_prehook(lambda _: self._enclose_callbacks())

    def _enclose_callbacks(self, then: Callable[[], None] | None = None) -> None:
        """Time those that are queued from now on, in the pass that is running."""

        def before() -> None:
            with contained("time the exchange of gradients"):
                internals.after_pass(functools.partial(after, clock.now()))

        def after(start: int) -> None:
            self._longest = max(self._longest, (start, clock.now()), key=lambda it: it[1] - it[0])
            if then is not None:
                then()

        with contained("time the exchange of gradients"):
            internals.after_pass(before)

    def _after_reducers(self) -> None:
        now, (start, end) = clock.now(), self._longest
        reached, self._in_pass = self._in_pass, {}
        with contained("time the exchange of gradients"):
            # A pass that stores no gradient, as for a gradient penalty, exchanges none.
            ends = {
                model: it.forward_end
                for it in reached.values()
                if (model := it.model()) is not None
                and (it.entered is None or it.entered != sequence_number(model.process_group))
            }
            if models := list(ends):
                size = in_flight = None
                if self._in_window:  # asking takes longer the more parameters there are
                    sizes = [internals.gradient_bytes(model) for model in models]
                    size = sum(filter(None, sizes)) if all(sizes) else None
                    launches = [
                        (ends[model] + after, bucket)
                        for model in models
                        for bucket, after in internals.buckets(model)
                    ]
                    in_flight = _time_in_flight(sorted(launches), end)
                started = _started(exchanges.GRADIENTS, models[0].process_group, size, start)
                self._record(started, start, end, in_flight)
        self.session.overhead += clock.now() - now

    def _record(
        self, started: _Started, start: int, end: int, in_flight: int | None = None
    ) -> None:
        session, (name, group, number, size, _) = self.session, started
        session.journal.write(session.site_named(name, "communication"), start, end)
        thread = None if in_backward() else get_ident()
        location = users_location() if self._in_window else None
        session.journal.note(
            Exchange(name, group, number, start, end, thread, in_flight, size, location)
        )


def _started(name: str, group: Any, size: int | None, time: int) -> _Started:
    number = None if name in exchanges.BETWEEN_TWO else sequence_number(group)
    return _Started(name, shared_name(group), number, size, time)


def _name_of(kind: str) -> str:
    if internals.is_called_by_sharding():
        return exchanges.of_sharded_model(kind, in_backward=in_backward())
    return kind


def _size(arguments: Any) -> int | None:
    """Of the largest tensor or list of tensors. That is the whole of what is gathered or split."""

    def size(value: Any) -> int:
        if isinstance(value, list | tuple):
            return sum(map(size, value))
        is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
        return int(value.nbytes) if is_dense else 0

    with torch_internals.plain_tensors():
        return max(map(size, arguments), default=0) or None


def _time_in_flight(launches: list[tuple[int, int]], end: int) -> int | None:
    """How long the link was busy with buckets of these launch times and sizes, at most.

    All that was launched from any moment on had been sent by the end. The highest rate that this
    implies is that of the last period in which the link never rested.
    """
    sent, rate = 0, 0.0
    for time, size in reversed(launches):
        sent += size
        rate = max(rate, sent / max(end - time, 1))
    return round(sent / rate) if sent else None
