"""Time layers, losses and batch transforms as they are called.

`nn.Module.__call__` is redirected and filtered by identity. It sees just what forward hooks see.
Hooks on a module would enter its pickles and switch off fused paths; global ones make
`torch.compile` warn, and miss their closing call on Ctrl-C.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from timepatch._capture import torch_internals
from timepatch._capture.compiler_internals import has_compiled
from timepatch._capture.delegates import GenerationTracker, LayerInspector
from timepatch._capture.device.timer import DeviceTimer
from timepatch._capture.methods.wrappers import Receivers
from timepatch._capture.model.call_state import IGNORED, NOT_ROUTINE, CallState, Layer
from timepatch._capture.model.module_call import ModuleCallPatch
from timepatch._capture.model.often_remade import OftenRemade
from timepatch._capture.model.ownership import LONGEST_TAPE, NO_OWNER, WORD_BITS, Ownership
from timepatch._capture.probe import Probe, Starts
from timepatch._capture.session import Session
from timepatch._capture.stopwatch import Stopwatch
from timepatch._capture.tensors import host_device, tensors_in
from timepatch._capture.torch_internals import (
    is_compiled,
    is_compiling,
    is_control_flow,
)
from timepatch._faults import contained, warn_of_fault
from timepatch._patching.functions import FunctionPatch, can_redirect
from timepatch._patching.identity import IdentityMap, reference
from timepatch._patching.patches import Patch, unpatched
from timepatch._patching.recursion import counting_depth
from timepatch._recording import clock
from timepatch._recording.rows import DEVICE_SHIFT, LAYER, RECOMPUTING, StepRule, pack

Function = Callable[..., Any]

_NEVER_CALLED = "it was never called as `model(x)` outside compiled code"
_TIMED_AS_A_WHOLE = "it is compiled or scripted, so it is timed as a whole"


class _PerThread(threading.local):
    """Gives each thread a `CallState` of its own."""

    def __init__(self, ownership: Ownership) -> None:
        self.running = CallState(ownership)


class Layers(Probe):
    """Times the modules that are `known`, and tells the observers of the others."""

    starts, in_workers = Starts.ON_DEMAND, True

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._device = session.probe(DeviceTimer)
        self.known: IdentityMap[Layer] = IdentityMap()
        self.ownership = Ownership()
        self.thread = _PerThread(self.ownership)
        self.next_node_number: Callable[[], int] | None = None  # set while backward is timed
        self.expected: list[int] = []  # the sites of the models that the user named
        self.passed_over = 0  # calls of ignored modules, each of which costs us a little
        self.called: set[int] = set()
        self.compiled: set[int] = set()
        self._first_model: int | None = None
        self._caller: int | None = None  # the thread of the last outermost call
        # The head of each outermost call's latest row, by site and by whether gradients were on.
        self.heads: dict[tuple[int, bool], int] = {}
        self.remade = OftenRemade[Layer]()
        self.module_call: ModuleCallPatch | None = None  # if it could be laid
        self._originals: IdentityMap[Callable[[], Any]] = IdentityMap()
        self.next_key = itertools.count().__next__
        self.memory: LayerInspector | None = None  # while that probe is on
        self.generation: GenerationTracker | None = None  # likewise
        self.on_keywords: Callable[[int, Any], None] | None = None  # hears a model's site and these
        self.on_model: Callable[[int, int, Any], None] | None = None  # its site, key and module

    def start(self) -> None:
        call: Any = unpatched(torch.nn.Module, "__call__")  # a timed transform has a wrapper there
        ModuleCallPatch.make_room()
        # TorchDynamo skips `__call__` only while it is the very function that torch defined.
        if torch_internals.is_plain_module_call(call):
            self.module_call = ModuleCallPatch(call, functools.partial(_Needs, self))
            self.keep(self.module_call.apply())
        elif can_redirect(call):  # another recorder came first
            self.keep(FunctionPatch(call, self.timed_module_call).apply())
        else:  # another library has put something else there
            self.keep(Patch(torch.nn.Module, "__call__", self.timed_module_call).apply())

    def stop(self) -> None:
        self.known.clear()
        self.module_call = None

    def set_detail(self, detailed: bool) -> None:
        # Compiled code may depend on `Module.__call__` staying as it is.
        if self.module_call is not None and has_compiled():
            self.module_call.may_step_aside = False

    def describe(self, environment: dict[str, Any]) -> None:
        sites, reasons = self.session.sites.all, environment["not_measured"]
        for site in self.expected:
            if site not in self.called:
                reasons[sites[site].name] = _NEVER_CALLED
        for site in sorted(self.compiled):
            reasons[f"{sites[site].name}.*"] = _TIMED_AS_A_WHOLE

    def set(self, target: Any, site: int, stage: str, *, as_class: bool = False) -> None:
        whole = isinstance(target, torch.jit.ScriptModule)
        whole = whole or torch_internals.compiled_original(target) is not None
        self.switch_on()
        self.known[target] = Layer(site, stage, whole)

    def clear(self, target: Any, *, as_class: bool = False) -> None:
        self.known.discard(target)
        if not (self.known or self.session.is_profiling):
            self.switch_off()

    def timed(self, original: Function, receivers: Receivers, stage: str) -> Function:
        """The same timing for a callable that is not an `nn.Module`."""

        counted = counting_depth(original)

        def timed_call(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or (running := self.thread.running).skipping:
                return original(*args, **kwargs)
            if (site := receivers.site_of_call(args)) < 0:
                return counted(*args, **kwargs)
            layer = Layer(site, stage)
            if stage == "loss" and (ledger := self.session.steps.ledger) is not None:
                result = ledger.call(running, layer, None, counted, args, kwargs)
                if result is not NOT_ROUTINE:
                    return result
            return self.run(layer, counted, args, kwargs)

        return timed_call

    def timed_module_call(self, original: Function) -> Function:
        counted = counting_depth(original)

        @functools.wraps(original)
        def timed_call(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(*args, **kwargs)
            layer = self.known.by_id.get(id(args[0])) or self._meet(args[0])
            if layer is IGNORED:
                return counted(*args, **kwargs)
            return self.run(layer, counted, args, kwargs)

        return timed_call

    def note_missed_call(self, site: int) -> None:
        """This model's call began unseen. Its layers must not be taken for the first model."""
        if self._first_model is None:
            self._first_model = site
            self.session.steps.beat(StepRule.MODEL)

    def failure(self, error: BaseException) -> int:
        return 0 if is_control_flow(error) else self.session.journal.failure(error)

    def _meet(self, module: Any) -> Layer:
        session = self.session
        if self.thread.running.skipping or (session.thread.loading and not session.steps.detailed):
            return IGNORED
        if not (session.steps.detailed or self.thread.running.stage) and (
            stand_in := self.remade.stand_ins.get(type(module).__qualname__)
        ):
            return stand_in
        since, layer = clock.now(), IGNORED
        with contained("look at a new module"):
            layer = self._recognise(module)
        session.overhead += clock.now() - since
        return layer

    def _recognise(self, module: Any) -> Layer:
        """A module that we have not seen may be a known one in disguise, or a discovery."""
        if torch_internals.is_replica(module):
            return self.known.get(self._original_of(module)) or IGNORED
        inner = self.known.get(torch_internals.compiled_original(module))
        if inner is not None and inner is not IGNORED:
            self.known[module] = inner._replace(whole=True)
        elif not self.session.is_profiling or self.session.is_child:
            return IGNORED
        elif self._is_in_the_open():
            for observer in self.session.observers:
                observer.new_model(module)
        elif self._may_be_a_new_layer(module):
            for observer in self.session.observers:
                observer.new_layer(module)
            if module not in self.known:
                self.known[module] = IGNORED
        return self.known.get(module) or IGNORED

    def _original_of(self, replica: Any) -> Any:
        shared = torch_internals.shared_with_replicas(replica)
        if shared not in self._originals:
            for module, _ in self.known.items():
                self._originals[torch_internals.shared_with_replicas(module)] = reference(module)
        if shared not in self._originals:
            self._originals[shared] = lambda: None
        return self._originals.by_id[id(shared)]()

    def _may_be_a_new_layer(self, module: Any) -> bool:
        """Such as a replaced head. One that `forward` makes each time is not worth a search."""
        running = self.thread.running
        is_inside = running.stage == "forward" and not running.muted
        return is_inside and next(module.parameters(), None) is not None

    def _is_in_the_open(self) -> bool:
        session, running = self.session, self.thread.running
        if session.stopped or session.thread.loading or running.stage:
            return False
        return not (running.muted or is_compiling() or torch_internals.in_backward())

    def run(self, layer: Layer, function: Function, args: Any, kwargs: Any) -> Any:
        """An outermost call, a loss or a compiled module."""
        inside = self.thread.running
        is_hidden = inside.muted or inside.skipping or inside.stage == layer.stage == "loss"
        if is_hidden or is_compiling():
            return function(*args, **kwargs)
        since, steps, skips = clock.now(), self.session.steps, False
        if inside.stage:
            recomputing = inside.flags & RECOMPUTING
        else:
            recomputing = 0
            try:
                recomputing = RECOMPUTING if torch_internals.in_backward() else 0
                self._before_outermost(inside, layer, args, kwargs, bool(recomputing))
            except Exception as error:
                warn_of_fault("time a layer", error)
            if not steps.detailed:
                kind = layer.site, torch.is_grad_enabled()
                skips = kind in self.heads  # or else its layers might never be seen
                if recomputing:
                    return _without_layers(inside, function, args, kwargs)
        key, tape = self.next_key(), inside.tape
        outer = inside.owner, inside.stage, inside.word, inside.flags, inside.simple, inside.muted
        try:
            try:
                stopwatch = self._enter(inside, layer, key, (args, kwargs), since, recomputing)
            except Exception as error:
                warn_of_fault("time a layer", error)
                stopwatch = None
            if stopwatch is None:
                return function(*args, **kwargs)
            first_node = inside.numbering()
            tape.log(first_node, inside.owner)
            inside.skipping = skips
            with stopwatch:
                result = function(*args, **kwargs)
        finally:
            inside.owner, inside.stage, inside.word, inside.flags, inside.simple, inside.muted = (
                outer
            )
            inside.skipping = False
            tape.log(inside.numbering(), inside.owner)
        if (memory := self.memory) is not None and memory.looking:
            memory.leave(key, result)
        if not inside.stage and self.generation is not None:
            self.generation.after_call(stopwatch.start, result)
        if not inside.stage and (modes := self.session.steps.modes) and modes.inference:
            modes.returned(layer.site, layer.stage)
        if not inside.stage and tape is not self.ownership.main_tape:
            with contained("follow a layer into backward"):
                made = range(first_node, inside.numbering())
                self.ownership.label(tape, made, (args, kwargs), result)
        return result

    def _enter(
        self, running: CallState, layer: Layer, key: int, inputs: Any, since: int, recomputing: int
    ) -> Stopwatch | None:
        """Make this call the one that the thread is inside of. None if timing has just ended."""
        session, (site, stage, whole), (args, kwargs) = self.session, layer, inputs
        module = args[0] if args and isinstance(args[0], torch.nn.Module) else None
        if session.stopped:
            return None
        device, on_device = None if self._device.in_use() else host_device(args), False
        if device != "cpu":
            device, on_device = self._device.locate(_tensors_of(module, args, kwargs))
        if device is not None:
            running.word = session.journal.word(device)
        running.flags = LAYER | running.word << DEVICE_SHIFT | recomputing
        memory = None if recomputing or not session.steps.detailed else self.memory
        if memory is not None and (memory.looking or not running.stage):
            memory.enter(site, key, running, inputs)
        if self.on_model is not None and module is not None and not (running.stage or recomputing):
            self.on_model(site, key, module)
        clocked = device if on_device and not running.stage else None
        if session.steps.windows is not None and not (running.stage or recomputing):
            self.heads[site, torch.is_grad_enabled()] = site | running.flags
        has_gradients = stage == "forward" or stage == "loss"
        running.owner = key << WORD_BITS | running.word if has_gradients else NO_OWNER
        running.stage = stage
        running.muted = whole or (module is not None and is_compiled(module) is not None)
        running.simple = stage == "forward" and not running.muted
        running.simple &= memory is None or not memory.looking
        if running.muted:
            self.compiled.add(site)
        return Stopwatch(session, site | running.flags, key, self._device, clocked, since)

    def _before_outermost(
        self, running: CallState, layer: Layer, args: Any, kwargs: Any, is_recomputed: bool
    ) -> None:
        session, tape = self.session, running.tape
        if not len(tape.owners) == len(tape.numbers) <= LONGEST_TAPE:
            tape.tidy()
        running.numbering = self.next_node_number or int
        if layer.site not in self.called:
            self.called.add(layer.site)
            is_module = bool(args) and isinstance(args[0], torch.nn.Module)
            is_remade = is_module and self.remade.count(args[0], layer)
            if session.steps.windows is not None and not is_remade:
                session.steps.windows.see_more()
        if running.thread != self._caller:
            self._note_caller(running.thread)
        if layer.stage == "forward" and not (session.thread.loading or is_recomputed):
            session.steps.computed += 1
            if self._first_model is None:
                self._first_model = layer.site
            module = args[0] if args and isinstance(args[0], torch.nn.Module) else None
            tracker = self.generation
            goes_on = tracker is not None and tracker.before_call(layer.site, module, args, kwargs)
            if layer.site == self._first_model and not goes_on:
                session.steps.beat(StepRule.MODEL)
            if kwargs and self.on_keywords is not None:
                self.on_keywords(layer.site, kwargs)
            if session.steps.modes is not None:
                session.steps.modes.forward(layer.site, module, (args, kwargs))
                if session.steps.range is not None:
                    session.steps.check_range()

    def _note_caller(self, thread: int) -> None:
        """While our patch steps aside for one thread's layers, it would miss another's models."""
        if self._caller is not None and self.module_call is not None:
            self.module_call.may_step_aside = False
        self._caller = thread


class _Needs:
    """What the new body of `Module.__call__` uses. It runs with torch's globals, not ours."""

    def __init__(self, layers: Layers, original: Function) -> None:
        journal = layers.session.journal
        self.known, self.ignored, self.slow_call = (
            layers.known.by_id,
            IGNORED,
            layers.timed_module_call(original),
        )
        self.thread, self.next_key, self.now = layers.thread, layers.next_key, clock.now
        self.write, self.pack = journal.rows.extend, pack
        self.layers, self.word_bits, self.steps = layers, WORD_BITS, layers.session.steps
        self.stand_ins, self.not_routine = layers.remade.stand_ins, NOT_ROUTINE


def _without_layers(running: CallState, function: Function, args: Any, kwargs: Any) -> Any:
    try:
        running.skipping = True
        return function(*args, **kwargs)
    finally:
        running.skipping = False


def _tensors_of(module: torch.nn.Module | None, args: Any, kwargs: Any) -> Iterator[Any]:
    """Its first parameter speaks for a layer that is given no tensor, or moves its input itself."""
    yield from args
    yield from tensors_in((args, kwargs))
    if module is not None:
        yield from itertools.islice(torch.nn.Module.parameters(module), 1)
