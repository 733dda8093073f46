"""Time layers, losses and batch transforms as they are called.

`nn.Module.__call__` is patched and filtered by identity. It sees just what forward hooks see.
Hooks on a module would enter its pickles and switch off fused paths; global ones make
`torch.compile` warn, and miss their closing call on Ctrl-C.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from timepatch._faults import contained
from timepatch._patching.functions import FunctionPatch, can_redirect
from timepatch._patching.identity import IdentityMap
from timepatch._patching.patches import Patch
from timepatch._probes import private
from timepatch._probes.device import DeviceTimer
from timepatch._probes.ownership import NO_OWNER, WORD_BITS, Ownership
from timepatch._probes.session import Session
from timepatch._probes.tensors import tensors_in
from timepatch._probes.wrappers import Audience
from timepatch._recording import clock
from timepatch._recording.rows import DEVICE_SHIFT, LAYER, RECOMPUTING, Rule, pack

Function = Callable[..., Any]


class Layer(NamedTuple):
    site: int
    stage: str
    whole: bool = False  # compiled or scripted: what runs inside it says nothing true


UNTIMED = Layer(-1, "")


class Running:
    """What one thread is inside of."""

    __slots__ = ("accelerated", "device", "flags", "muted", "owner", "stage", "tape", "word")

    def __init__(self, ownership: Ownership) -> None:
        self.tape = ownership.new_tape()
        self.owner = NO_OWNER
        self.stage = ""
        self.device: str | None = None
        self.word = self.flags = 0
        self.accelerated = self.muted = False


class _PerThread(threading.local):
    def __init__(self, ownership: Ownership) -> None:
        self.running = Running(ownership)


class Layers:
    def __init__(self, session: Session, device: DeviceTimer) -> None:
        self._session, self._device = session, device
        self.known: IdentityMap[Layer] = IdentityMap()
        self.ownership = Ownership()
        self.thread = _PerThread(self.ownership)
        self.next_node_number: Callable[[], int] | None = None  # set while backward is timed
        self.discover: Callable[[Any], None] | None = None
        self.called: set[int] = set()
        self.compiled: set[int] = set()
        self._first_model: int | None = None
        self._keys = itertools.count()
        self._patch: Patch | None = None
        self._holders: dict[str, _Holder] = {}
        self._run = self._make_runner()

    def holder(self, stage: str) -> _Holder:
        return self._holders.setdefault(stage, _Holder(self, stage))

    def engage(self) -> None:
        if self._patch is None or not self._patch.active:
            call: Any = vars(torch.nn.Module)["__call__"]
            # TorchDynamo skips `__call__` only while it is the very function that torch defined.
            if can_redirect(call):
                self._patch = FunctionPatch(call, self._module_call)
            else:  # another library has put something else there
                self._patch = Patch(torch.nn.Module, "__call__", self._module_call)
            self._session.keep(self._patch.apply())

    def release(self) -> None:
        if self._patch is not None and not self.known and self.discover is None:
            self._session.undo(self._patch)

    def timed(self, original: Function, audience: Audience, stage: str) -> Function:
        """The same timing for a callable that is not an `nn.Module`."""

        def timed_call(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or (site := audience.site_of_call(args)) < 0:
                return original(*args, **kwargs)
            return self._run(Layer(site, stage), original, args, kwargs)

        return timed_call

    def _module_call(self, original: Function) -> Function:
        by_id, run = self.known.by_id, self._run

        @functools.wraps(original)
        def timed_call(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(*args, **kwargs)
            layer = by_id.get(id(args[0])) or self._meet(args[0])
            if layer is UNTIMED:
                return original(*args, **kwargs)
            return run(layer, original, args, kwargs)

        return timed_call

    def _meet(self, module: Any) -> Layer:
        """A module that we have not seen may be a known one in disguise, or a discovery."""
        if private.is_replica(module):
            originals = (item for item in self.known.items())
            return next((v for k, v in originals if private.is_replica_of(module, k)), UNTIMED)
        inner = self.known.get(private.compiled_original(module))
        if inner is not None and inner is not UNTIMED:
            self.known[module] = inner._replace(whole=True)
        elif self.discover is not None and self._is_in_the_open():
            with contained(f"time a {type(module).__name__}"):
                self.discover(module)
        return self.known.get(module) or UNTIMED

    def _is_in_the_open(self) -> bool:
        session, running = self._session, self.thread.running
        if session.is_child or session.stopped or session.thread.loading or running.stage:
            return False
        return not (running.muted or is_compiling() or private.in_backward())

    def _make_runner(self) -> Callable[[Layer, Function, tuple[Any, ...], dict[str, Any]], Any]:
        journal, thread, keys, now = self._session.journal, self.thread, self._keys, clock.now
        rows, is_compiled = journal.rows, private.is_compiled_in_place

        def run(layer: Layer, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
            running = thread.running
            if (
                running.stage != "forward"
                or layer.stage != "forward"
                or running.accelerated
                or running.muted
                or layer.whole
                or is_compiled(getattr(args[0], "__dict__", {}) if args else {})
            ):
                return self._run_with_care(layer, function, args, kwargs)
            # The common case: a plain layer inside another, on the CPU.
            key, outer, tape = next(keys), running.owner, running.tape
            head = layer.site | running.flags
            next_node_number = self.next_node_number
            running.owner = owner = key << WORD_BITS | running.word
            if next_node_number is not None:
                tape.numbers.append(next_node_number())
                tape.owners.append(owner)
            start = now()
            try:
                return function(*args, **kwargs)
            except BaseException as error:
                head |= self._failure(error)
                raise
            finally:
                rows.extend(pack(head, start, now(), key, get_ident()))
                running.owner = outer
                if next_node_number is not None:
                    tape.numbers.append(next_node_number())
                    tape.owners.append(outer)

        return run

    def _run_with_care(self, layer: Layer, function: Function, args: Any, kwargs: Any) -> Any:
        """An outermost call, a loss, a compiled module, or any layer on an accelerator."""
        session, running = self._session, self.thread.running
        outermost = not running.stage
        if running.muted or running.stage == layer.stage == "loss" or is_compiling():
            return function(*args, **kwargs)
        if outermost:
            self._before_outermost(layer)
        if session.journal.closed_at is not None:
            return function(*args, **kwargs)
        outer = (running.owner, running.stage, running.device, running.word, running.flags)
        was_accelerated, numbering, key = (
            running.accelerated,
            self.next_node_number,
            next(self._keys),
        )
        first_node, result, event = 0 if numbering is None else numbering(), None, None
        try:
            device, on_device = self._enter(running, layer, key, args, kwargs)
            head = layer.site | running.flags
            if numbering is not None:
                running.tape.log(first_node, running.owner)
            if device is not None and on_device:
                event = self._device.begin(device)
            start = clock.now()
            try:
                result = function(*args, **kwargs)
            except BaseException as error:
                head |= self._failure(error)
                raise
            finally:
                session.journal.write(head, start, clock.now(), key)
                if event is not None and device is not None:
                    self._device.end(device, event, start)
        finally:
            running.owner, running.stage, running.device, running.word, running.flags = outer
            running.accelerated, running.muted = was_accelerated, False
            if numbering is not None:
                running.tape.log(numbering(), running.owner)
        if outermost and numbering is not None and running.tape is not self.ownership.main_tape:
            with contained("follow a layer into backward"):
                made = range(first_node, numbering())
                self.ownership.label(running.tape, made, (args, kwargs), result)
        return result

    def _before_outermost(self, layer: Layer) -> None:
        session = self._session
        self.thread.running.tape.tidy()
        self.called.add(layer.site)
        if layer.stage != "forward" or session.thread.loading or private.in_backward():
            return
        session.computed += 1
        if self._first_model is None:
            self._first_model = layer.site
        if layer.site == self._first_model:
            session.beat(Rule.MODEL)

    def _enter(
        self, running: Running, layer: Layer, key: int, args: Any, kwargs: Any
    ) -> tuple[str | None, bool]:
        module = args[0] if args and isinstance(args[0], torch.nn.Module) else None
        device, on_device = running.device, False
        with contained("find a layer's device"):
            candidates = itertools.chain(tensors_in((args, kwargs)), _first_parameter(module))
            found, on_device = self._device.locate(candidates)
            device = found or device
        recomputing = running.flags & RECOMPUTING if running.stage else 0
        if not running.stage and private.in_backward():
            recomputing = RECOMPUTING
        running.stage, running.device = layer.stage, device
        running.accelerated = self._device.clock.in_use()
        running.word = 0 if device is None else self._session.journal.word(device)
        running.flags = LAYER | recomputing | running.word << DEVICE_SHIFT
        running.owner = NO_OWNER if layer.stage == "batch_transform" else key << WORD_BITS
        running.owner |= running.word
        if layer.whole or (module is not None and private.is_compiled_in_place(vars(module))):
            running.muted = True
            self.compiled.add(layer.site)
        return device, on_device

    def _failure(self, error: BaseException) -> int:
        if type(error).__name__ == "_StopRecomputationError":  # checkpointing's early exit
            return 0
        return self._session.journal.failure(error)


class _Holder:
    """Puts modules on the list of layers under one stage."""

    def __init__(self, layers: Layers, stage: str) -> None:
        self._layers, self._stage = layers, stage

    def set(self, target: Any, site: int, *, as_class: bool) -> None:
        whole = isinstance(target, torch.jit.ScriptModule)
        whole = whole or private.compiled_original(target) is not None
        self._layers.engage()
        self._layers.known[target] = Layer(site, self._stage, whole)

    def clear(self, target: Any, *, as_class: bool) -> None:
        self._layers.known.discard(target)
        self._layers.release()


def _first_parameter(module: torch.nn.Module | None) -> Any:
    """For a layer that is given no tensor, or that moves its input itself."""
    if module is not None:
        yield from itertools.islice(torch.nn.Module.parameters(module), 1)
