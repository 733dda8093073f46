"""Look at the user's variables without running their code, and without keeping anything alive."""

from __future__ import annotations

import collections
import ctypes
import inspect
import itertools
import re
import sys
from collections.abc import Iterator, Mapping
from types import (
    FrameType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import torch

from timepatch._capture.user_code import is_users_file
from timepatch._patching.instance_dict import copy_of_dict
from timepatch._patching.lookup import IMMUTABLE_TYPE, is_a, library_of

_MOST_VARIABLES = 3000
_MOST_ATTRIBUTES = 200  # of one object
_HIDDEN = re.compile(r"_+\d*|__.*__")  # IPython's results, and Python's own names
_SCALARS = (int, float, type(None))
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_OF_CLASS, _OF_MODULE = (vars(kind)["__dict__"].__get__ for kind in (type, ModuleType))
_UNSHARED_REFERENCES = 3  # to a frame's dict: the frame's, our variable, the argument


class Variable(NamedTuple):
    """A value, and the shortest way to write it, such as `trainer.history`."""

    name: str
    value: Any
    owner: Any = None  # the object whose attribute it is


def variables_of(frame: FrameType) -> dict[str, Any]:
    """A frame's own variables."""
    code, snapshot = frame.f_code, frame.f_locals
    found = dict(snapshot)
    if sys.version_info < (3, 13) and code.co_flags & inspect.CO_OPTIMIZED:
        # The frame keeps that dict, which would keep the values alive after the function drops
        # them. Told of the emptied dict, it changes no variable and does not fill it again.
        if sys.getrefcount(snapshot) <= _UNSHARED_REFERENCES:
            for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
                snapshot.pop(name, None)
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    return found


def reachable(frame: FrameType, depth: int = 2, *, into_layers: bool = False) -> Iterator[Variable]:
    return named(frame.f_globals | variables_of(frame), depth, into_layers=into_layers)


def named(names: Mapping[str, Any], depth: int, *, into_layers: bool) -> Iterator[Variable]:
    """These values and their attributes, nearest first and each object once."""
    queue = collections.deque((one, depth) for one in _variables("", names, None))
    seen: set[int] = set()
    while queue and len(seen) < _MOST_VARIABLES:
        variable, left = queue.popleft()
        name, value, _ = variable
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield variable
        if left:
            queue.extend((one, left - 1) for one in _variables(f"{name}.", _parts(value), value))
        if into_layers and is_a(value, torch.nn.Module):
            layers = _own_attributes(value).get("_modules", {})
            queue.extend((one, left) for one in _variables(f"{name}.", layers, value))


def attributes_of(value: Any) -> dict[str, Any]:
    own = _own_attributes(value)
    if is_a(value, torch.nn.Module):
        public = {name: each for name, each in own.items() if name not in _OF_EVERY_MODULE}
        held = [own.get(name) for name in ("_parameters", "_buffers")]
        return public | {k: v for each in held if isinstance(each, dict) for k, v in each.items()}
    return own


def namespace_of(value: type | ModuleType) -> Mapping[str, Any]:
    """Unlike `vars`, it doesn't make a lazy module load. Copy it to go through it."""
    read = _OF_CLASS if is_a(value, type) else _OF_MODULE
    return read(value)  # type: ignore[no-any-return]


def users_file_of(value: Any) -> str | None:
    """Where a function, a module, a class or an instance's class is defined, if the user did."""
    if type(value) is FunctionType:
        return value.__code__.co_filename if is_users_file(value.__code__.co_filename) else None
    if not is_a(value, ModuleType):
        home = namespace_of(value if is_a(value, type) else type(value)).get("__module__")
        value = sys.modules.get(home) if type(home) is str else None
    file = namespace_of(value).get("__file__") if is_a(value, ModuleType) else None
    return file if type(file) is str and is_users_file(file) else None


def is_ours(value: Any) -> bool:
    return library_of(type(value)) == "timepatch"


def _own_attributes(value: Any) -> dict[str, Any]:
    """Not of a compiled type such as `partial`, which pickles differently once asked for them."""
    kinds = type(value).__mro__[:-1]
    is_plain = all(kind is SimpleNamespace or not kind.__flags__ & IMMUTABLE_TYPE for kind in kinds)
    getter = next((vars(kind)["__dict__"] for kind in kinds if "__dict__" in vars(kind)), None)
    if not is_plain or not isinstance(getter, (GetSetDescriptorType, MemberDescriptorType)):
        return {}
    return copy_of_dict(value, getter.__get__)


def _parts(value: Any) -> dict[str, Any]:
    if is_a(value, (type, ModuleType)):
        return dict(namespace_of(value))
    attributes = itertools.islice(attributes_of(value).items(), _MOST_ATTRIBUTES)
    return {name: each for name, each in attributes if not is_a(each, torch.nn.Parameter)}


def _variables(prefix: str, names: Mapping[str, Any], owner: Any) -> Iterator[Variable]:
    """Libraries' modules and classes lead everywhere, so they are left out."""
    for name, value in names.items():
        if is_a(value, _SCALARS) or type(name) is not str or _HIDDEN.fullmatch(name):
            continue
        if users_file_of(value) if is_a(value, (type, ModuleType)) else not is_ours(value):
            yield Variable(prefix + name, value, owner)
