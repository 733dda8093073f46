"""Find all that a step can reach, by following objects and the names that its code uses.

Nothing is run or traced, so timed steps and torch.compile are not disturbed, and a branch that is
taken only at every hundredth step is found like any other.
"""

from __future__ import annotations

import functools
import io
import sys
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, NamedTuple

import torch

from timepatch._capture.code_names import Names, names_in, visible_values
from timepatch._capture.discovery import parts, roles
from timepatch._capture.loader.generators import GENERATORS
from timepatch._capture.user_code import users_frames
from timepatch._faults import contained
from timepatch._patching.lookup import is_a, library_of
from timepatch._patching.originals import Originals
from timepatch._patching.proxies import unwrapped
from timepatch._time_batch import kinds, state_internals

_DATA = ("dataset", "data_source", "_iterator")  # attributes of loaders and samplers
_GROWING = (list, set, deque)
_NEVER_CALL_BACK = {"abc", "builtins", "typing"}  # their classes call no subclass's own methods
# A container that is longer holds data, and is not entered.
_LONGEST, _LONGEST_OF_TRAINING = 10_000, 100_000
_MOST_ITEMS, _SHORT = 20_000, 64  # beyond so many in one list, only its short parts are entered


class Found(NamedTuple):
    value: Any
    name: str  # as the user's code would write it, or nearly
    of_training: bool = False  # a part of a model, optimizer, loader or the like


class Binding(NamedTuple):
    """A global, a variable of a closure, or an attribute of a class or module."""

    owner: dict[str, Any] | CellType | type | ModuleType
    name: str


class Reached(NamedTuple):
    restorable: list[Found]
    opaque: list[Found]  # these can only be watched
    variables: list[Binding]
    datasets: list[Any]


class ObjectWalk:
    """One walk, which later calls of `follow` extend."""

    def __init__(self, other_threads: Names | None = None) -> None:
        self.names = Names({"step", "zero_grad"})  # we call these on an optimizer
        self._originals = Originals()
        self._others = other_threads or Names()
        self._seen: dict[tuple[int, bool], Any] = {}
        self._pending: deque[Found] = deque()
        # What the step reaches only on a condition, which more of its code may yet meet.
        self._waiting: list[tuple[Callable[[], bool], Found]] = []
        self._namespaces: list[type | ModuleType] = []
        self._items: Counter[str] = Counter()  # by the name of their outermost list
        self._found = Reached([], [], [], [])

    def follow(self, roots: Iterable[Found]) -> Reached:
        """What these lead to that was not found before."""
        self._found = found = Reached([], [], [], [])
        self._pending.extend(roots)
        while self._pending:
            one = self._pending.popleft()
            with contained(f"follow {one.name}, to restore it"):
                self._visit(one)
            if not self._pending:  # code first, since it tells what a list is used for
                self._release(lists=False)
            if not self._pending:
                self._release(lists=True)
        found.opaque.extend(
            one
            for _, one in self._waiting
            if is_a(one.value, _GROWING) and _last(one.name) in self.names.added_to
        )
        for owner in self._namespaces:
            held = vars(owner)
            assigned = (name for name in self.names.written & held.keys() if _is_value(held[name]))
            found.variables.extend(Binding(owner, name) for name in assigned)
        return found

    def close(self) -> None:
        """The conditions refer to this walk, and that cycle would keep all that it saw alive."""
        self._waiting.clear()

    def _release(self, *, lists: bool) -> None:
        waiting, self._waiting = self._waiting, []
        for is_reached, one in waiting:
            if is_a(one.value, _GROWING) == lists and is_reached():
                self._pending.append(one)
            else:
                self._waiting.append((is_reached, one))

    def _follow_code(self, function: FunctionType) -> None:
        code = self._originals.of(function.__code__)
        names = names_in(code)
        self.names.update(names)
        for name, value in visible_values(function, names).items():
            self._add(value, name, used_by=names)
        package = function.__globals__.get("__package__")
        for name in code.co_names:  # it may import a module itself
            for imported in (name, f"{package}.{name}", package):
                self._add(sys.modules.get(imported or ""), name)
        owners = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self._found.variables.extend(
            Binding(owners.get(name, function.__globals__), name)
            for name in names.rebound - {*code.co_cellvars}
        )

    def is_another_threads(self, name: object) -> bool:
        """Whether another thread writes to this name, and the step does not."""
        is_theirs = isinstance(name, str) and _last(name) in self._others.written
        return is_theirs and _last(str(name)) not in self.names.written

    def _add(
        self, value: Any, name: str, of_training: bool = False, used_by: Names | None = None
    ) -> None:
        if is_a(value, (*kinds.IMMUTABLE, *kinds.LOCKS)):
            return
        found, last = Found(value, name, of_training), _last(name)
        if of_training or not is_a(value, _GROWING):
            self._pending.append(found)
        else:
            self._waiting.append(
                (functools.partial(self._is_the_steps_own, last, used_by or self.names), found)
            )

    def _is_the_steps_own(self, name: str, used_by: Names) -> bool:
        """A list that the step only adds to is a log. One that a thread adds to too is shared."""
        is_shared = name in self._others.added_to and name in self.names.added_to
        return not (is_shared or used_by.only_adds_to(name))

    def _visit(self, found: Found) -> None:
        value, name = unwrapped(found.value), found.name
        is_part = found.of_training or kinds.is_of_training(value)
        if (id(value), is_part) in self._seen or (id(value), True) in self._seen:
            return
        self._seen[id(value), is_part] = value
        found = Found(value, name, is_part)
        if is_a(value, (*kinds.ARRAYS, *GENERATORS)):
            self._found.restorable.append(found)
            for hook in state_internals.hooks_of(value) if is_a(value, torch.Tensor) else ():
                self._add(hook, name)
        elif is_a(value, FunctionType):
            self._function(value, name)
        elif is_a(value, (type, ModuleType)):
            self._namespace(value, name)
        elif is_a(value, kinds.CONTAINERS):
            self._container(found)
        elif is_a(value, kinds.OUTSIDE):
            if is_a(value, (io.TextIOWrapper, io.BufferedReader)):
                self._found.opaque.append(found)
        elif not self._wrapper(found) and library_of(type(value)) != "timepatch":
            self._instance(found)

    def _function(self, function: FunctionType, name: str) -> None:
        if kinds.is_users_function(function):
            self._follow_code(function)
            for key, held in vars(function).items():  # such as a counter, or what it wraps
                self._add(held, f"{name}.{key}")
            if vars(function):
                self._found.restorable.append(Found(function, name))
            return
        # A library's decorator holds the user's function, and nothing else of theirs.
        for held in filter(_is_users_callable, visible_values(function, Names()).values()):
            self._add(held, name)
        self._add(vars(function).get("__wrapped__"), name)

    def _wrapper(self, found: Found) -> bool:
        """Follow it, if it only stands for other objects."""
        value, name, _ = found
        if is_a(value, (functools.partial, functools.partialmethod)):
            for part in (value.func, *value.args):
                self._add(part, name, found.of_training)
            for key, part in value.keywords.items():
                self._add(part, key, found.of_training)
            return True
        if is_a(value, MethodType):
            inner = [value.__func__, value.__self__]
        elif is_a(value, (BuiltinMethodType, MethodWrapperType)):
            inner = [value.__self__]
        elif is_a(value, (staticmethod, classmethod)):
            inner = [value.__func__]
        elif is_a(value, property):
            inner = [value.fget, value.fset]
        elif is_a(value, functools.cached_property):
            inner = [value.func]
        elif is_a(value, weakref.ref):
            inner = [value()]
        else:
            return False
        for part in inner:
            self._add(part, name)
        return True

    def _namespace(self, owner: Any, name: str) -> None:
        """A class or a module. Only the members that the step's code names are followed."""
        if is_a(owner, ModuleType):
            is_users, libraries = kinds.is_users_module(owner), set()
        else:
            is_users = kinds.is_users_class(owner)
            bases = [base for base in owner.__mro__ if not kinds.is_users_class(base)]
            libraries = {*map(library_of, bases)} - _NEVER_CALL_BACK
            for base in owner.__bases__ if is_users else ():
                self._add(base, base.__name__)
        if not is_users:
            return
        self._namespaces.append(owner)
        for key, member in list(vars(owner).items()):
            is_special = key.startswith("__") and key.endswith("__")
            if is_special and (not is_a(owner, type) or _is_value(member)):
                continue
            # A library may call any method of its subclasses, but the object is already made.
            if key != "__init__" and (is_special or libraries):
                self._add(member, f"{name}.{key}")
            elif not is_a(member, kinds.IMMUTABLE):
                found = Found(member, f"{name}.{key}")
                self._waiting.append((functools.partial(self._is_named, key, member), found))

    def _is_named(self, key: str, member: Any) -> bool:
        is_mentioned = self.names.mentions(key)
        if is_a(member, _GROWING):
            return is_mentioned and self._is_the_steps_own(key, self.names)
        return is_mentioned or (key == "__init__" and self._is_made(member))

    def _is_made(self, constructor: Any) -> bool:
        """Whether the step names the class, and so may make an instance."""
        owner = getattr(constructor, "__qualname__", "").rpartition(".")[0]
        return self.names.mentions(_last(owner))

    def _container(self, found: Found) -> None:
        value, name, of_training = found
        is_builtin = type(value) in kinds.CONTAINERS
        if not is_a(value, (tuple, frozenset)) or not is_builtin:
            self._found.restorable.append(found)
        if not is_builtin:
            self._attributes(found)
        if of_training:
            longest = _LONGEST_OF_TRAINING
        else:
            longest = _LONGEST if self._items[name] < _MOST_ITEMS else _SHORT
        if len(value) > longest:
            return
        self._items[name] += len(value)
        for key, item in list(value.items() if is_a(value, dict) else enumerate(value)):
            if not is_a(item, kinds.IMMUTABLE):
                self._add(item, f"{name}.{key}" if type(key) is str else name, of_training)

    def _instance(self, found: Found) -> None:
        value, name, of_training = found
        is_users = kinds.is_users_class(type(value))
        is_data = not kinds.is_of_training(value) and roles.is_dataset(value)
        if is_data and (of_training or not is_users):
            self._found.datasets.append(value)
        elif is_users or kinds.is_of_training(value) or kinds.is_restorable(value):
            self._found.restorable.append(found)
            self._attributes(found)
            if is_a(value, torch.jit.ScriptModule):  # its state is kept outside Python
                for part in (*value.parameters(), *value.buffers(), *value.children()):
                    self._add(part, name, of_training=True)
        elif is_a(value, Iterator) or not kinds.reports_outside(value):
            self._found.opaque.append(found)
            for part, _ in () if is_a(value, Iterator) else kinds.nearby(value):
                if is_a(part, (*kinds.TRAINING, *GENERATORS)) or _is_users_callable(part):
                    self._add(part, name)

    def _attributes(self, found: Found) -> None:
        value, name, of_training = found
        self._add(type(value), type(value).__name__)
        for key, part in parts.attributes(value).items():
            if of_training and key in _DATA:
                self._found.datasets.append(part)
            else:
                self._add(part, f"{name}.{key}", of_training)


def names_of_other_threads() -> Names:
    """Those in the user's code that other threads are running, or have been given to run."""
    search, frames, roots = ObjectWalk(), sys._current_frames(), []
    del frames[threading.get_ident()]  # a frame that holds itself keeps its callers' locals alive
    for thread in threading.enumerate():
        if thread is threading.current_thread():
            continue
        held: list[Mapping[str, Any]] = [parts.attributes(thread)]
        for frame in users_frames(frames[thread.ident]) if thread.ident in frames else ():
            names = names_in(frame.f_code)
            search.names.update(names)
            held += [frame.f_locals, {name: frame.f_globals.get(name) for name in names.globals}]
        if len(held) > 1 or any(map(_is_users_callable, held[0].values())):
            roots += [Found(value, name) for one in held for name, value in list(one.items())]
    search.follow(roots)
    search.close()
    return search.names


def _is_users_callable(value: Any) -> bool:
    if is_a(value, FunctionType):
        return kinds.is_users_function(value) or "__wrapped__" in vars(value)
    if is_a(value, (MethodType, functools.partial, torch.nn.Module)):
        return True
    return callable(value) and kinds.is_users_class(type(value))


def _is_value(member: Any) -> bool:
    """As opposed to a method, a property or another descriptor."""
    return not callable(member) and not hasattr(type(member), "__get__")


def _last(name: str) -> str:
    return name.rpartition(".")[2]
