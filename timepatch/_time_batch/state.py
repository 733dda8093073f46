"""Remember the state of training, and put it back into the very same objects."""

from __future__ import annotations

import contextlib
import functools
import inspect
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Sampler

from timepatch._capture import torch_internals
from timepatch._capture.discovery import parts, roles
from timepatch._capture.user_code import is_users_file
from timepatch._faults import contained
from timepatch._patching.interrupts import uninterrupted

_TRAINING = (torch.nn.Module, torch.optim.Optimizer, LRScheduler, torch.amp.GradScaler)
_STATEFUL_LIBRARIES = {"fastai", "fastcore", "fasttransform", "accelerate"}
_DATA = ("dataset", "data_source", "_iterator")
_LONGEST_WALK = 100_000


class State:
    """Anything outside training (a file, a logger, a dataset's contents) is left alone."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}
        self._undo: list[Callable[[], object]] = []
        self._loaders: list[Any] = []

    def remember(self, *roots: Any) -> None:
        for root in roots:
            if id(root) not in self._seen:
                self._walk(root)
                self.remember_sources(root)

    def remember_sources(self, root: Any) -> None:
        """The random generators and loaders that `root` leads to, and nothing else of it."""
        for part, _ in parts.reachable(root):
            self._generator(part)
            if isinstance(part, DataLoader):
                self._walk(part)

    def remember_what_it_uses(self, function: Any) -> None:
        """The models, optimizers and schedulers that a function refers to by name."""
        holder = getattr(function, "__self__", function)
        used = [*parts.attributes(holder).values()]
        if inspect.isfunction(function) or inspect.ismethod(function):
            with contextlib.suppress(ValueError):  # a variable of its closure is not set yet
                names = inspect.getclosurevars(function)
                used += (*names.nonlocals.values(), *names.globals.values())
        self.remember(*(value for value in used if isinstance(value, _TRAINING)))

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
            for undo in self._undo:
                with contained("restore part of the training state"):
                    undo()

    def rewind(self) -> None:
        """Restore, and be ready to do so again."""
        with uninterrupted():
            self.restore()
            for loader in self._loaders:
                torch_internals.swap_iterator(loader, None)

    def _keep(self, action: Callable[..., object], *arguments: Any) -> None:
        self._undo.append(functools.partial(action, *arguments))

    def _first_sight(self, value: Any) -> bool:
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value
        return is_new

    def _walk(self, root: Any) -> None:
        pending = [root]
        while pending:
            value = pending.pop()
            if isinstance(value, torch.Tensor):
                if self._first_sight(value):
                    self._tensor(value)
            elif isinstance(value, functools.partial):
                pending += (*value.args, *value.keywords.values())
            elif isinstance(value, (dict, list, set, deque, tuple)):
                if self._first_sight(value):
                    pending += self._container(value)
            elif isinstance(value, type):
                continue
            elif (value is root or _is_stateful(value)) and self._first_sight(value):
                held = getattr(value, "__dict__", {})
                self._keep(_refill, held, dict(held))
                pending += (part for name, part in held.items() if name not in _DATA)
                pending += self._particulars(value)

    def _particulars(self, value: Any) -> list[Any]:
        if isinstance(value, torch.jit.ScriptModule):  # its state is kept outside Python
            self._keep(setattr, value, "training", value.training)
            return [*value.parameters(), *value.buffers(), *value.children()]
        if issubclass(type(value), DataLoader):
            # Persistent workers hold random state that we can't rewind, so they are set aside.
            self._undo.insert(
                0, lambda: torch_internals.shut_down(torch_internals.swap_iterator(value, None))
            )
            torch_internals.swap_iterator(value, None)
            self._loaders.append(value)
        return []

    def _container(self, value: Any) -> list[Any]:
        if isinstance(value, dict):
            self._keep(_refill, value, dict(value))
            items = list(value.values())
        else:
            items = list(value)
            if not isinstance(value, tuple):
                self._keep(_refill, value, items)
        return items if len(items) <= _LONGEST_WALK else []

    def _tensor(self, tensor: torch.Tensor) -> None:
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(
                "the model has lazy layers that are not initialised yet, and that can't be undone; "
                "call it on one batch first"
            )
        with torch_internals.plain_tensors():
            if tensor.is_meta or tensor.is_inference() or not tensor.is_leaf:
                return
            if tensor.is_mps and self._first_sight(torch.mps):
                self._keep(torch.mps.set_rng_state, torch.mps.get_rng_state())
            storage, gradient = tensor.data, tensor.grad
            # The copy is kept on the host, where it can't run the accelerator out of memory.
            values = storage.to("cpu", copy=True)
            self._keep(_refill_tensor, tensor, storage, values, tensor.requires_grad, gradient)
        if gradient is not None and self._first_sight(gradient):
            self._tensor(gradient)

    def _generator(self, value: Any) -> None:
        if isinstance(value, torch.Generator):
            restore, state = value.set_state, value.get_state()
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            restore, state = value.setstate, value.getstate()  # type: ignore[assignment]
        elif isinstance(value, np.random.RandomState):
            restore, state = value.set_state, value.get_state(legacy=False)  # type: ignore[assignment]
        elif isinstance(value, np.random.Generator):
            bits = value.bit_generator
            restore, state = functools.partial(setattr, bits, "state"), bits.state  # type: ignore[assignment]
        else:
            return
        if self._first_sight(value):
            self._keep(restore, state)


@contextlib.contextmanager
def preserved(*roots: Any) -> Iterator[State]:
    state = State()
    try:
        with uninterrupted():
            state.remember_globals()
            state.remember(*roots)
        yield state
    finally:
        state.restore()


def _is_stateful(value: Any) -> bool:
    if isinstance(value, (*_TRAINING, DataLoader, Sampler)):
        return True
    if {cls.__module__.partition(".")[0] for cls in type(value).__mro__} & _STATEFUL_LIBRARIES:
        return True
    # The user's own classes too, such as a sampler or a callback's helper.
    home = type(value).__module__
    file = getattr(sys.modules.get(home), "__file__", None)
    is_users = home == "__main__" or (isinstance(file, str) and is_users_file(file))
    return is_users and not roles.is_dataset(value)


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, dict):
        if list(map(id, container)) != list(map(id, contents)):
            container.clear()
        for key, value in contents.items():
            if key not in container or container[key] is not value:
                container[key] = value
    elif list(map(id, container)) != list(map(id, contents)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)


def _refill_tensor(tensor: Any, storage: Any, values: Any, learns: bool, gradient: Any) -> None:
    # An expanded tensor can't be written to, and so has not been.
    if storage.layout is not torch.strided or 0 not in storage.stride() or storage.numel() <= 1:
        storage.copy_(values)
    tensor.grad = None
    tensor.data = storage
    tensor.requires_grad, tensor.grad = learns, gradient


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())


def _leave_autocast(depth: int) -> None:
    for _ in range(_autocast_depth() - depth):
        torch.autocast_decrement_nesting()
    torch.clear_autocast_cache()
