"""Find where a callable attribute lives, or say why it cannot be patched."""

from __future__ import annotations

import builtins
import difflib
import functools
import inspect
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from timepatch._patching.functions import can_redirect
from timepatch._patching.patches import ABSENT, unpatched
from timepatch._patching.proxies import is_data_descriptor, unwrapped

HEAP_TYPE, IMMUTABLE_TYPE = 1 << 9, 1 << 8  # flags; a type written in Python has only the first
_STRONG_CACHE = getattr(inspect, "_shadowed_dict_from_mro_tuple", None)


class Place(NamedTuple):
    """What to patch: an attribute of a class, module or plain namespace, or a function's code."""

    owner: Any
    name: str
    on_instances: bool = False  # the class's instances hold it, as after `self.transform = ...`

    @property
    def is_function(self) -> bool:
        return self.name == "__code__"

    @property
    def is_class(self) -> bool:
        return isinstance(self.owner, type)


def describe(target: Any) -> str:
    if isinstance(target, ModuleType):
        return f"module {target.__name__}"
    if isinstance(target, type):
        return f"class {target.__name__}"
    return f"this {type(target).__name__}"


def is_a(value: Any, classes: Any) -> bool:
    """`isinstance` asks a proxy for its `__class__`, which may make it load or connect."""
    return issubclass(type(value), classes)


def library_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def is_patchable(cls: type) -> bool:
    return cls.__flags__ & (HEAP_TYPE | IMMUTABLE_TYPE) == HEAP_TYPE


def defining_class(cls: type, name: str) -> type | None:
    return next((base for base in cls.__mro__ if _defines(base, name)), None)


def stored_attribute(holder: Any, name: str, default: Any = ABSENT) -> Any:
    """`inspect.getattr_static`, whose cache keeps classes alive on Python 3.12.0 to 3.12.3."""
    try:
        return inspect.getattr_static(holder, name, default)
    finally:
        if _STRONG_CACHE is not None:
            _STRONG_CACHE.cache_clear()


def _defines(cls: type, name: str) -> bool:
    return name in vars(cls) and unpatched(cls, name) is not ABSENT


def locate(target: Any, name: str) -> Place:
    """The place to patch so as to see calls of `target.name`."""
    if not isinstance(name, str):
        raise TypeError(f"the method's name must be a string, such as 'forward', not {name!r}")
    if name == "__call__" and can_redirect(target):
        return Place(target, "__code__")
    if isinstance(target, ModuleType):
        value = _callable_value(target, name)
        if target is builtins and name not in ("open", "print", "input"):
            raise TypeError(f"cannot time {name}(): timing it would call it; time its caller")
        if can_redirect(value):
            return Place(value, "__code__")
        _refuse_class(target, name, value)
        return Place(target, name)
    is_class = isinstance(target, type) and defining_class(target, name) is not None
    cls: type = target if is_class else type(target)
    owner = defining_class(cls, name)
    found = ABSENT if owner is None else unpatched(owner, name)
    is_special = name.startswith("__") and name.endswith("__")
    overridden = not (is_class or is_special) and name in getattr(target, "__dict__", ())
    if isinstance(found, (property, functools.cached_property)):
        overridden = False
    elif is_class and isinstance(found, MemberDescriptorType):
        pass  # a slot: only an instance can say what it holds
    elif type(found) is not FunctionType or overridden:
        _refuse_class(target, name, _callable_value(target, name))
    if owner is None or (overridden and not is_data_descriptor(found)):
        if is_patchable(cls):
            return Place(cls, name, on_instances=True)
        if overridden:
            return Place(target, name)
    # The defining class is patched, so that no subclass resolves the name differently.
    for host in (owner, cls):
        if host is not None and is_patchable(host):
            return Place(host, name)
    raise TypeError(
        f"cannot time {cls.__name__}.{name}: {cls.__name__} is a built-in type, which Python does "
        "not let anyone patch. Time a subclass or the function that calls it, or use "
        "`with recorder.span(name):`"
    )


def _callable_value(target: Any, name: str) -> Any:
    try:
        value = unwrapped(getattr(target, name))
    except AttributeError:
        known = [known for known in dir(target) if not known.startswith("time_of_")]
        nearest = difflib.get_close_matches(name, known, n=1)
        advice = f"did you mean {nearest[0]!r}?" if nearest else "dir() lists what it has"
        raise AttributeError(f"{describe(target)} has no attribute {name!r}; {advice}") from None
    if not callable(value):
        raise TypeError(
            f"cannot time {name!r} of {describe(target)}: its value, of type "
            f"{type(value).__name__}, is not callable. Name a method, property or function"
        )
    return value


def _refuse_class(target: Any, name: str, value: Any) -> None:
    if isinstance(value, type):
        raise TypeError(
            f"cannot time {name!r} of {describe(target)}: it is a class, and a proxy would "
            f"break type checks. Use time_method_class({value.__name__}, '__init__')"
        )
