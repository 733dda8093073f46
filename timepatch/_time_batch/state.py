"""Remember the state of training, and put it back into the very same objects."""

from __future__ import annotations

import contextlib
import functools
import math
import random
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MemberDescriptorType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from timepatch._capture import torch_internals
from timepatch._capture.discovery import parts, roles
from timepatch._capture.loader.generators import GENERATORS, as_generator
from timepatch._faults import contained, warn
from timepatch._patching.interrupts import uninterrupted
from timepatch._patching.lookup import is_a
from timepatch._time_batch import kinds, state_internals, undo, watching
from timepatch._time_batch.cursors import watch_cursors
from timepatch._time_batch.first_use import FirstUse
from timepatch._time_batch.walk import Found, ObjectWalk, names_of_other_threads

NOT_RESTORED = "these were not restored:"  # how the warning begins

_MOST_COPIED = 256 << 20  # bytes of tensors and arrays that may be data
_LEAST_COST = 128 << 10  # bytes that a small one counts as, which bounds their number
_MOST_AVERAGES = 4  # of one model
_MOST_NAMED = 8


class State:
    """Anything outside training (a file, a logger, a dataset's contents) is left alone."""

    def __init__(self) -> None:
        self._search = ObjectWalk(names_of_other_threads())
        self._search_of_data = ObjectWalk()
        self._seen: dict[object, Any] = {}
        self._undo: list[Callable[[], object]] = []
        self._watched: list[tuple[Found, Callable[[], bool]]] = []
        self._loaders: list[Any] = []
        # A tensor in the shape of a model's may be its average, and is copied however big.
        self._averages: Counter[tuple[int, ...]] = Counter()
        self._room = _MOST_COPIED

    def remember(self, *roots: Any) -> None:
        """Models, optimizers, loaders and the like, with all that they and their code reach."""
        # An optimizer is shown again inside each timed step, where even an empty walk would count.
        if new := [root for root in roots if self._first_sight(root, "as a root")]:
            self._remember(Found(root, type(root).__name__, of_training=True) for root in new)

    def remember_step(self, step: Any) -> None:
        """All that a function reaches. Unlike a model's parts, that may be data or a log."""
        self._remember([Found(step, "step_fn")])

    def remember_sources(self, data: Any, *, is_dataset: bool = False) -> None:
        """The random generators and loaders that `data` leads to, and nothing else of it."""
        if data is None or not self._first_sight(data, "as data"):
            return
        code = []
        for part, _ in parts.reachable(data):
            if is_a(part, (*GENERATORS, DataLoader)):
                self.remember(part)
            elif not is_a(part, kinds.IMMUTABLE):
                is_code = is_a(part, (FunctionType, functools.partial))
                code.append(Found(part if is_code else type(part), ""))
        named = self._search_of_data.follow(code)
        for found in named.restorable:
            self._generator(found.value)
        if is_dataset:
            with contained("look at a dataset"):
                self._keep(FirstUse(data, named).take_back)
                self._watched += watch_cursors(data)

    def changed_for_good(self) -> list[str]:
        """The names of what has changed and can't be put back."""
        changed = []
        for (value, name, _), has_changed in self._watched:
            with contained(f"tell whether {name} has changed"):
                if id(value) not in self._seen and has_changed():
                    changed.append(f"{name} ({type(value).__name__})")
        return list(dict.fromkeys(changed))

    def remember_globals(self) -> None:
        self._keep(random.setstate, random.getstate())
        self._keep(np.random.set_state, np.random.get_state())
        self._keep(torch.set_rng_state, torch.get_rng_state())
        self._keep(torch.set_grad_enabled, torch.is_grad_enabled())
        for backend in (torch.cuda, torch.xpu):
            if backend.is_initialized():
                self._keep(backend.set_rng_state_all, backend.get_rng_state_all())
        # A callback enters autocast before a batch and leaves it later, which Ctrl-C can prevent.
        for device in ("cpu", "cuda", "xpu", "mps"):
            self._keep(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            self._keep(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
        self._keep(_leave_autocast, _autocast_depth())

    def restore(self) -> None:
        with uninterrupted(), torch_internals.plain_tensors():
            for put_back in self._undo:
                with contained("restore part of the training state"):
                    put_back()

    def rewind(self) -> None:
        """Restore, and be ready to do so again."""
        with uninterrupted():
            self.restore()
            for loader in self._loaders:
                torch_internals.swap_iterator(loader, None)

    def close(self) -> None:
        self._search.close()
        self._search_of_data.close()

    def _keep(self, action: Callable[..., object], *arguments: Any) -> None:
        self._undo.append(functools.partial(action, *arguments))

    def _first_sight(self, value: Any, *role: str) -> bool:
        key = (id(value), *role) if role else id(value)
        is_new = key not in self._seen
        self._seen[key] = value
        return is_new

    def _remember(self, roots: Iterable[Found]) -> None:
        reached, loose = self._search.follow(roots), []
        for found in reached.restorable:
            value, name, of_training = found
            if not of_training and self._search.is_another_threads(name) and _is_filled(value):
                continue
            if is_a(value, torch.Tensor) and of_training:
                self._tensor(value)
            elif is_a(value, kinds.ARRAYS):
                loose.append(found)
            elif is_a(value, GENERATORS):
                self._generator(value)
            elif self._first_sight(value):
                self._holder(found)
        for found in loose:
            with contained(f"copy {found.name}, to restore it"):
                self._copy_or_watch(found)
        for variable in reached.variables:
            if self._first_sight(variable.owner, variable.name):
                self._keep(undo.assign, variable, undo.value_of(variable))
        for found in reached.opaque:
            self._watch(found)
            for part in watching.inside(found.value):
                self._generator(part)
        for dataset in reached.datasets:
            is_a_pass = is_a(dataset, Iterator) and not roles.is_dataset(dataset)  # a loader's own
            self.remember_sources(dataset, is_dataset=not is_a_pass)

    def _copy_or_watch(self, found: Found) -> None:
        """For a tensor or an array of no model or optimizer, which may be a whole dataset."""
        value = found.value
        if id(value) in self._seen:
            return
        if is_a(value, np.memmap) or not self._has_room_for(value):
            self._watch(found)
        elif is_a(value, torch.Tensor):
            self._tensor(value, may_be_data=True)
        elif value.flags.writeable and self._first_sight(value):
            self._keep(undo.refill_array, value, value.copy())

    def _has_room_for(self, array: Any) -> bool:
        with torch_internals.plain_tensors():
            if is_a(array, torch.Tensor) and (array.is_nested or torch.nn.parameter.is_lazy(array)):
                return False
            shape, size = tuple(array.shape), math.prod(array.shape) * array.itemsize
        if self._averages[shape]:
            self._averages[shape] -= 1
            return True
        size = max(size, _LEAST_COST)
        fits = size <= self._room / 2  # so that one big table leaves room for the rest
        self._room -= size if fits else 0
        return bool(fits)

    def _watch(self, found: Found) -> None:
        if self._first_sight(found.value, "watched"):
            with contained(f"look at {found.name}"):
                self._watched.append((found, watching.watch(found.value)))

    def _holder(self, found: Found) -> None:
        value = found.value
        is_left = (lambda name: False) if found.of_training else self._search.is_another_threads
        if is_a(value, dict):
            self._keep(undo.refill_dict, value, dict(value.items()), is_left)
        elif is_a(value, (list, set, deque)):
            self._keep(undo.refill, value, list(value))
        if type(value) not in kinds.CONTAINERS:
            with contextlib.suppress(AttributeError):
                held = object.__getattribute__(value, "__dict__")
                self._keep(undo.refill_dict, held, dict(held), is_left)
            for cls in type(value).__mro__:
                for name, slot in vars(cls).items() if vars(cls).get("__slots__") else ():
                    if isinstance(slot, MemberDescriptorType) and not is_left(name):
                        self._keep(undo.refill_slot, value, slot, undo.in_slot(value, slot))
        self._particulars(value)

    def _particulars(self, value: Any) -> None:
        if is_a(value, torch.jit.ScriptModule):  # its state is kept outside Python
            self._keep(setattr, value, "training", value.training)
        elif is_a(value, DataLoader):
            # Persistent workers hold random state that we can't rewind, so they are set aside.
            self._undo.insert(
                0, lambda: torch_internals.shut_down(torch_internals.swap_iterator(value, None))
            )
            torch_internals.swap_iterator(value, None)
            self._loaders.append(value)

    def _tensor(self, tensor: torch.Tensor, *, may_be_data: bool = False) -> None:
        if not self._first_sight(tensor):
            return
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(
                "the model has lazy layers that are not initialised yet, and that can't be undone; "
                "call it on one batch first"
            )
        with torch_internals.plain_tensors():
            if tensor.is_meta or tensor.is_nested:
                return
            if tensor.is_mps and self._first_sight(torch.mps):
                self._keep(torch.mps.set_rng_state, torch.mps.get_rng_state())
            if not may_be_data:
                self._averages[tuple(tensor.shape)] += _MOST_AVERAGES
            storage = tensor.data
            # The copy is kept on the host, where it can't run the accelerator out of memory.
            self._keep(undo.refill_values, storage, storage.to("cpu", copy=True), may_be_data)
            if not tensor.is_leaf or tensor.is_inference():
                return
            gradient = tensor.grad
            self._keep(undo.refill_leaf, tensor, storage, tensor.requires_grad, gradient)
        if gradient is not None:
            self._tensor(gradient)

    def _generator(self, value: Any) -> None:
        if (generator := as_generator(value)) and self._first_sight(generator.source):
            self._keep(generator.set_state, generator.get_state())


@contextlib.contextmanager
def preserved(*roots: Any) -> Iterator[State]:
    state = State()
    try:
        with uninterrupted():
            state.remember_globals()
            state.remember(*roots)
            state.remember_step(state_internals.global_hooks())
        yield state
    finally:
        state.restore()
        state.close()
        if names := state.changed_for_good():
            more = f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else ""
            warn(
                f"{NOT_RESTORED} {', '.join(names[:_MOST_NAMED])}{more}. The steps changed them, "
                "so make anew any that training depends on"
            )


def _is_filled(value: Any) -> bool:
    return is_a(value, (*kinds.CONTAINERS, *kinds.ARRAYS))


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())


def _leave_autocast(depth: int) -> None:
    for _ in range(_autocast_depth() - depth):
        torch.autocast_decrement_nesting()
    torch.clear_autocast_cache()
