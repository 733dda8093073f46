"""Time copies to the accelerator, and the calls that make the host wait for it.

Nothing here is patched until the program itself has started an accelerator.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from timepatch._capture import torch_internals
from timepatch._capture.device.timer import DeviceTimer
from timepatch._capture.probe import Probe
from timepatch._capture.session import Session
from timepatch._capture.stopwatch import Stopwatch
from timepatch._capture.torch_internals import is_compiling
from timepatch._patching.patches import ABSENT, Patch
from timepatch._patching.proxies import callable_proxy, wrap_class_attribute
from timepatch._recording import clock
from timepatch._recording.rows import DEVICE_SHIFT

_COPIES = ("to", "cuda", "xpu")
_READS = ("item", "cpu", "tolist", "__bool__", "__float__", "__int__")


class _Transfer(NamedTuple):
    """What one call turns out to be: a copy to a device, or a wait for one."""

    stage: str
    device: str | None


class _Thread(threading.local):
    """Whether this thread is inside a timed copy or wait."""

    busy = False  # a tensor subclass repeats each call from its `__torch_function__`


class Transfers(Probe):
    """Gives copies the stage `to_device`, and reads of a device's values the stage `sync`."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._device, self._thread = session.probe(DeviceTimer), _Thread()
        self._is_due = False

    def start(self) -> None:
        self._is_due = torch_internals.need("copies to the device and waits for it") is not None
        self.each_step()

    def each_step(self) -> None:
        if self._is_due and self._device.clock.in_use():
            self._is_due = False
            self._patch()

    def _patch(self) -> None:
        self.session.imports.shield(torch_internals.COMPILER)
        for name in (*_COPIES, *_READS):
            self.keep(Patch(torch.Tensor, name, functools.partial(self._descriptor, name)).apply())
        for owner, name in self._device.clock.waiting_calls():
            self.intercept(owner, name, functools.partial(self._wait, f"{owner.__name__}.{name}"))

    def _descriptor(self, name: str, original: Any) -> Any:
        """It must look like the method that Tensor inherits, or Dynamo takes it for an override."""
        if original is ABSENT:
            original = getattr(torch.Tensor.__base__, name)
        wrap = functools.partial(self._wrap_method, name)
        return wrap_class_attribute(torch.Tensor, name, original, wrap)

    def _wrap_method(self, name: str, method: Any, tensor: Any, cls: type) -> Any:
        """`Tensor.to` itself stays what it was: `__torch_function__` tables are keyed by it."""
        if tensor is None or is_compiling():
            return method
        if name in _READS:  # Adam reads each parameter's count of steps, on the host, twice a step
            with torch_internals.plain_tensor(tensor):
                if self._device.clock.device_of(tensor) is None:
                    return method
        return callable_proxy(method, functools.partial(self._call, name, method, tensor))

    def _call(self, name: str, method: Any, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or self._thread.busy or not self.is_on:
            return method(*args, **kwargs)
        since = clock.now()
        try:
            transfer = self._classify(name, tensor, args, kwargs)
        except Exception:  # bad arguments are for the call itself to report
            transfer = None
        if transfer is None:
            self.session.overhead += clock.now() - since
            return method(*args, **kwargs)
        return self._time(f"Tensor.{name}", transfer, since, method, args, kwargs)

    def _classify(self, name: str, tensor: Any, args: Any, kwargs: Any) -> _Transfer | None:
        with torch_internals.plain_tensors():
            source = self._device.clock.device_of(tensor)
            if name in _READS:
                return _Transfer("sync", source) if source else None
            destination = self._device.clock.destination(name, args, kwargs)
            if destination is not None:
                return None if destination == source else _Transfer("to_device", destination)
            leaves = source and torch_internals.parsed_device(args, kwargs) == torch.device("cpu")
            return _Transfer("sync", source) if leaves else None

    def _wait(self, name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or self._thread.busy:
            return original(*args, **kwargs)
        return self._time(name, _Transfer("sync", None), clock.now(), original, args, kwargs)

    def _time(
        self, name: str, transfer: _Transfer, since: int, call: Callable[..., Any], *arguments: Any
    ) -> Any:
        session, (stage, device) = self.session, transfer
        head = session.site_named(name, stage) | session.journal.word(device or "") << DEVICE_SHIFT
        copied_to = device if stage == "to_device" else None  # a wait is no work of the device's
        try:
            self._thread.busy = True
            with Stopwatch(session, head, timer=self._device, device=copied_to, since=since):
                return call(*arguments[0], **arguments[1])
        finally:
            self._thread.busy = False
