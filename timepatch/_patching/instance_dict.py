"""Read an object's `__dict__` without leaving the object slower than it was."""

from __future__ import annotations

import sys
from typing import Any

_SLOWS_OBJECTS = (3, 11) <= sys.version_info < (3, 13)


class _SameName(str):
    """Equal to a name, but of a type that CPython's shared tables of names can't hold."""


def copy_of(attributes: dict[str, Any]) -> dict[str, Any]:
    """Call it on an instance's `__dict__` as soon as you have asked for that.

    Python 3.11 and 3.12 make that dict only on demand, with names that it shares with the class's
    other instances, and from then on take twice as long to read an attribute. Once the dict has
    its own names, they are quick again. Looking up an entry in this way does that and no more.
    """
    copy = dict(attributes)
    if _SLOWS_OBJECTS and type(attributes) is dict and type(next(iter(copy), None)) is str:
        # With no Python code in between, no other thread can delete the entry before its lookup.
        next(map(attributes.setdefault, map(_SameName, attributes)), None)
    return copy
