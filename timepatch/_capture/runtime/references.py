"""Judge whether what has replaced a patch may still call it."""

from __future__ import annotations

import gc
import sys
from collections import deque
from collections.abc import Collection
from types import FunctionType, ModuleType
from typing import Any

from timepatch._capture.code_names import names_in
from timepatch._capture.memory.variables import is_ours

# A wrapper is a few references away from what it wraps. This many take a few milliseconds.
_MOST_OBJECTS = 2000


def may_call(value: Any, wanted: Collection[int], holder: Any) -> bool:
    """Whether `value` leads to an object whose id is wanted. In doubt, it is taken to.

    Classes and modules lead everywhere, so in them we follow only the names that some function on
    the way uses. `holder` is the object whose attribute `value` is: a wrapper may keep ours there.
    """
    if id(value) in wanted:
        return True
    waiting = deque([value])
    seen: dict[int, Any] = {}
    names: set[str] = set()
    namespaces = _namespaces_of(holder)
    while waiting:
        while waiting:
            found = waiting.popleft()
            if id(found) in wanted or len(seen) > _MOST_OBJECTS:
                return True
            is_new, seen[id(found)] = id(found) not in seen, found
            if not is_new or is_ours(found):  # a recorder leads to every patch, and calls none
                continue
            if (inner := _behind_mock(found)) is not None:
                waiting += inner
            elif type(found) is FunctionType:
                names.update(names_in(found.__code__).all)
                namespaces.append(found.__globals__)
                waiting += [found.__closure__, found.__defaults__, found.__kwdefaults__]
                waiting.append(vars(found))
            elif issubclass(type(found), (type, ModuleType)):
                namespaces += _namespaces_of(found)
                names.add("__call__")
            else:
                waiting += gc.get_referents(found)[: _MOST_OBJECTS + 1]
        named = (space.get(name) for space in namespaces for name in names)
        waiting.extend(one for one in named if id(one) not in seen)
    return False


def _behind_mock(value: Any) -> list[Any] | None:
    """All that a mock may call. It also remembers what it replaced, and every argument."""
    mock_class = getattr(sys.modules.get("unittest.mock"), "NonCallableMock", ())
    if type(value) is FunctionType:  # as `autospec` makes
        value = vars(value).get("mock")
    if not issubclass(type(value), mock_class):
        return None
    return [value.side_effect, vars(value).get("_mock_wraps")]


def _namespaces_of(holder: Any) -> list[Any]:
    if issubclass(type(holder), type):
        return [vars(base) for base in holder.__mro__]
    return [getattr(holder, "__dict__", {}), *(vars(base) for base in type(holder).__mro__)]
