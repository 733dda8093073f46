"""Keep our patches out of pickles that hold classes and functions by value.

fastai exports with cloudpickle, and Hugging Face datasets fingerprints with dill. They are shown
the originals, while the patches stay in place for every other thread.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

from timepatch._capture.probe import Probe, Starts
from timepatch._capture.session import Session
from timepatch._patching.originals import Originals, named_like
from timepatch._patching.patches import ABSENT, Patch, suspended
from timepatch._patching.proxies import unwrapped

_CLOUDPICKLES = (
    "cloudpickle.cloudpickle",
    "joblib.externals.cloudpickle.cloudpickle",
    "ray.cloudpickle.cloudpickle",
)


class _Dump:
    """What one call of a pickler's `dump` is shown."""

    def __init__(self) -> None:
        self.originals = Originals()
        self._lifted = contextlib.ExitStack()

    def visit(self, value: Any) -> None:
        """Pickle refuses to save a function by a name that leads to our wrapper of it.

        So that one patch is lifted, until the pickler comes to its next object.
        """
        self.close()
        if type(value) in (FunctionType, BuiltinFunctionType) and value.__module__ != "__main__":
            found = named_like(value)
            if found is not value and self.originals.of(found) is value:
                name = value.__qualname__.rpartition(".")[2]
                self._lifted.enter_context(suspended(lambda patch: patch.name == name))

    def close(self) -> None:
        self._lifted.close()

    def for_dill(self, value: Any) -> Any:
        """What dill is to save in place of `value`."""
        if type(value) in (dict, OrderedDict):
            # dill knows a module's globals by their identity, and saves only the module's name.
            return value if _is_globals(value) else self.originals.of_entries(value)
        if type(value) is tuple:
            return _plain_function_state(value)
        original = self.originals.of(value)
        if original is value or original is ABSENT or _is_saved_by_name(value):
            return value
        return original

    def reduce(self, reducer: Callable[[Any], Any], pickler: Any, value: Any) -> Any:
        """What cloudpickle's `reducer` would make of `value`, were nothing patched."""
        originals = self.originals
        if unwrapped(value) is not value:
            return _same_as(unwrapped(value))
        if type(value) is MethodType:
            function = originals.of(value.__func__)
            if function is value.__func__ or _is_saved_by_name(value.__func__):
                return reducer(value)
            return pickler.dispatch_table[MethodType](MethodType(function, value.__self__))
        reduced = reducer(value)
        if reduced is NotImplemented:
            if not originals.is_patched(type(value)) or type(value) in pickler.dispatch_table:
                return reduced
            reduced = value.__reduce_ex__(pickler.proto)  # its `__getstate__` may read a proxy
        elif type(value) is FunctionType:
            function = originals.of_function(originals.of(value))
            if function is not value and (reduced := reducer(function)) is NotImplemented:
                return _same_as(function)
        if type(reduced) is not tuple or len(reduced) < 3:
            return reduced
        return *reduced[:2], self._state(reduced[2]), *reduced[3:]

    def _state(self, state: Any) -> Any:
        """It is a dict of attributes, or a pair of that and a dict of slots."""
        if type(state) is tuple:
            parts = tuple(map(self._state, state))
            return state if all(map(operator.is_, parts, state)) else parts
        if type(state) is not dict:
            return state
        names = state.get("__globals__")
        if type(names) is dict and self.originals.of_entries(names) is not names:
            return state | {"__globals__": self.originals.of_entries(names)}
        return self.originals.of_entries(state)


class _Thread(threading.local):
    """The pickle that this thread is making."""

    dump: _Dump | None = None


class Picklers(Probe):
    """Stands between cloudpickle or dill and each object that they save."""

    starts, in_workers = Starts.ALWAYS, True

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._thread = _Thread()

    def start(self) -> None:
        for name in _CLOUDPICKLES:
            self.when_imported(name, self._patch_cloudpickle)
        self.when_imported("dill._dill", self._patch_dill)
        self.when_imported("dill.detect", self._patch_dill_detect)

    def _patch_cloudpickle(self, module: Any) -> None:
        if "reducer_override" in vars(module.Pickler):
            self.intercept(module.Pickler, "dump", self._dump)
            self.intercept(module.Pickler, "reducer_override", self._reduce)

    def _patch_dill(self, module: Any) -> None:
        self.intercept(module.Pickler, "dump", self._dump)
        self.keep(Patch(module.Pickler, "save", self._wrap_save).apply())

    def _patch_dill_detect(self, module: Any) -> None:
        self.intercept(module, "nestedglobals", self._names_in)

    def _dump(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer, dump = self._thread.dump, _Dump()
        try:
            self._thread.dump = dump
            return original(*args, **kwargs)
        finally:
            self._thread.dump = outer
            dump.close()

    def _reduce(self, original: Callable[..., Any], pickler: Any, value: Any) -> Any:
        dump = self._thread.dump
        if dump is None:  # it began before timing did
            return original(pickler, value)
        dump.visit(value)
        return dump.reduce(functools.partial(original, pickler), pickler, value)

    def _wrap_save(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Not `intercept`, whose two frames would count twice against a recursive pickle."""

        @functools.wraps(original)
        def save(pickler: Any, obj: Any, save_persistent_id: bool = True) -> Any:
            dump = self._thread.dump
            if dump is not None:
                obj = dump.for_dill(obj)
                dump.visit(obj)
            return original(pickler, obj, save_persistent_id)

        return save

    def _names_in(self, original: Callable[..., Any], /, func: Any, *args: Any, **more: Any) -> Any:
        """dill reads a function's code to learn which globals must go with it."""
        dump = self._thread.dump
        if dump is not None:
            func = func.__code__ if type(func) is FunctionType else func
            func = dump.originals.of(func) if type(func) is CodeType else func
        return original(func, *args, **more)


def _same_as(value: Any) -> Any:
    """A reduction that unpickles as `value`."""
    return operator.getitem, ((value,), 0)


def _is_saved_by_name(value: Any) -> bool:
    """Then our wrapper gives the same bytes as the original."""
    is_importable = type(value) is FunctionType and value.__module__ != "__main__"
    return is_importable and named_like(value) is value


def _is_globals(entries: dict[Any, Any]) -> bool:
    name = entries.get("__name__")
    return type(name) is str and getattr(sys.modules.get(name), "__dict__", None) is entries


def _plain_function_state(state: tuple[Any, ...]) -> tuple[Any, ...]:
    """A timed function's `__dict__` is a subclass of ours, which dill files among its slots."""
    if len(state) == 2 and state[0] is None and type(state[1]) is dict:
        slots = state[1]
        if type(slots.get("__dict__")).__module__.startswith("timepatch."):
            others = {name: value for name, value in slots.items() if name != "__dict__"}
            return dict(slots["__dict__"]), others
    return state
