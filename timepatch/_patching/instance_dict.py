"""Read an object's `__dict__` without leaving the object slower than it was."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from typing import Any

_SLOWS_OBJECTS = (3, 11) <= sys.version_info < (3, 13)


class _SameName(str):
    """Equal to a name, but of a type that CPython's shared tables of names can't hold."""


def copy_of_dict(holder: Any, read: Callable[[Any], Any]) -> dict[str, Any]:
    """`read(holder)` is to give its `__dict__`.

    Python 3.11 and 3.12 make a plain object's dict only when it is asked for, with names that it
    shares with the class's other objects, and from then on take twice as long to read an attribute.
    Once that dict has its own names, they are quick again. Any other dict would only get slower.
    """
    if not _SLOWS_OBJECTS or type.__getattribute__(type(holder), "__new__") is not object.__new__:
        return dict(read(holder))
    before = gc.get_referents(holder)
    attributes = read(holder)
    if _is_among(attributes, gc.get_referents(holder)) and not _is_among(attributes, before):
        # Looking up its first entry in this way gives it its own names, and changes nothing else.
        # With no Python code in between, no other thread can delete that entry first.
        next(map(attributes.setdefault, map(_SameName, attributes)), None)
    return dict(attributes)


def _is_among(value: Any, values: list[Any]) -> bool:
    return any(each is value for each in values)
