"""Look inside an object, without running its code, for the objects that it is made of."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Iterator
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from timepatch._patching.instance_dict import copy_of_dict

Path = tuple[Any, ...]

_LEAVES = (int, float, complex, str, bytes, type(None), type, ModuleType, FunctionType)
_MOST_OBJECTS = 50_000


def attributes(holder: Any) -> dict[str, Any]:
    """Stored attributes only: no property is evaluated."""
    found: dict[str, Any] = {}
    if issubclass(type(holder), functools.partial):  # asking for `__dict__` changes its pickle
        state: Any = functools.partial.__reduce__(holder)[2]
        return dict(state[3] or {})
    with contextlib.suppress(AttributeError):
        found |= copy_of_dict(holder, lambda one: object.__getattribute__(one, "__dict__"))
    for cls in type(holder).__mro__:
        for name in (vars(cls).get("__slots__") and vars(cls)) or ():
            member = vars(cls)[name]
            if isinstance(member, MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found[name] = getattr(member, "__wrapped__", member).__get__(holder)
    return found


def entries(value: Any) -> dict[Any, Any]:
    """What a list, tuple or dict holds, unless it is evidently data."""
    if isinstance(value, dict):
        return dict(dict.items(value)) if len(value) <= 256 else {}
    if isinstance(value, (list, tuple)) and type(value).__module__ == "builtins":
        is_data = len(value) > 256 and not hasattr(type(value[0]), "__getitems__")
        if is_data and "Dataset" not in (base.__name__ for base in type(value[0]).__mro__):
            return {}
        return dict(enumerate(value))
    return {}


def reachable(root: Any, depth: int = 10) -> Iterator[tuple[Any, Path]]:
    """Each object that `root` leads to, nearest first, with a path that `follow` can retrace."""
    seen, pending = {id(root)}, collections.deque[tuple[Any, Path]]([(root, ())])
    while pending and len(seen) < _MOST_OBJECTS:
        value, path = pending.popleft()
        yield value, path
        if len(path) == depth or isinstance(value, _LEAVES):
            continue
        for key, part in _parts(value).items():
            if id(part) not in seen and type(key) in (int, str):
                seen.add(id(part))
                pending.append((part, (*path, key)))


def follow(root: Any, path: Path) -> Any:
    for key in path:
        root = _parts(root)[key]
    return root


def _parts(value: Any) -> dict[Any, Any]:
    return entries(value) or attributes(value)
