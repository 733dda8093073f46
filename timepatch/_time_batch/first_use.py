"""Take back the files, connections and random generators that a dataset makes on first use.

It does so to give each worker its own. Had this process made them, later workers would share them.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import io
import operator
import os
import socket
import stat
from collections.abc import Iterable, Iterator
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any

from torch.utils.data import DataLoader

from timepatch._capture.discovery import parts
from timepatch._capture.loader.dataset_state import open_descriptors
from timepatch._capture.loader.generators import GENERATORS, as_own_generator
from timepatch._patching.lookup import is_a
from timepatch._patching.patches import ABSENT
from timepatch._time_batch import kinds, undo
from timepatch._time_batch.walk import Reached

_MUTABLE = (dict, list, set, collections.deque)
_METHODS = (MethodType, BuiltinMethodType)
_LONGEST = 10_000  # a longer container holds data, and is not searched for what is new
_MOST_SEARCHED = 64  # of the values that were added to one container


class FirstUse:
    """`named` is what the dataset's code finds by name, such as a global table of open files."""

    def __init__(self, dataset: Any, named: Reached) -> None:
        held = [*_inside(dataset, {}), *(found.value for found in named.restorable)]
        containers = [one for one in held if is_a(one, _MUTABLE)]
        containers += [
            object.__getattribute__(one, "__dict__") for one in held if _has_own_attributes(one)
        ]
        self._known = {id(one): one for one in held}
        self._contents = [(one, _copy(one)) for one in containers]
        self._variables = [(one, undo.value_of(one)) for one in named.variables]
        self._open = _files_and_sockets()

    def take_back(self) -> None:
        """All of the dataset or nothing, since a cache and its index must agree."""
        if not self._has_made_something():
            return
        for container, before in self._contents:
            if is_a(container, dict):
                undo.refill_dict(container, before, lambda key: False, stays=operator.is_)
            else:
                undo.refill(container, before)
        for variable, value in self._variables:
            undo.assign(variable, value, stays=operator.is_)

    def _has_made_something(self) -> bool:
        pairs = [(_values(one), _values(old)) for one, old in self._contents if len(old) < _LONGEST]
        pairs += [([undo.value_of(one)], [old]) for one, old in self._variables]
        added = [value for now, old in pairs for value in _beyond(now, old)]
        removed = [value for now, old in pairs for value in _beyond(old, now)]
        if any(_may_be_open(part) for value in removed for part in _inside(value, {})):
            return False  # it has moved on to another file, and has probably closed the earlier one
        new = [part for value in added for part in _inside(value, self._known)]
        if any(map(as_own_generator, new)):
            return True
        opened = {descriptor for descriptor, _ in _files_and_sockets() - self._open}
        has_a_descriptor = any(type(value) is int and value in opened for value in added)
        return has_a_descriptor or (bool(opened) and any(map(_may_be_open, new)))


def _inside(root: Any, known: dict[int, Any]) -> Iterator[Any]:
    """The root and its parts, but not those of a logger, say, which the whole program shares."""
    closed: set[parts.Path] = set()
    for part, path in parts.reachable(root):
        if path[:-1] in closed or id(part) in known or is_a(part, DataLoader):
            closed.add(path)
            continue
        if is_a(part, kinds.OUTSIDE):
            closed.add(path)
        yield part


def _has_own_attributes(part: Any) -> bool:
    """Asking a partial for them would change its pickle."""
    is_left = is_a(part, (type, ModuleType, functools.partial, *kinds.OUTSIDE))
    return bool(type(part).__dictoffset__) and not is_left


def _may_be_open(part: Any) -> bool:
    """Any object that is written in C may hold a descriptor, as those of h5py and LMDB do."""
    if is_a(part, (io.IOBase, socket.socket)):
        return True
    is_data = is_a(part, (*kinds.IMMUTABLE, *kinds.ARRAYS, *kinds.CONTAINERS, *GENERATORS))
    return not (is_data or is_a(part, _METHODS) or type(part).__dictoffset__ or part is ABSENT)


def _copy(container: Any) -> Any:
    return dict(container.items()) if is_a(container, dict) else list(container)


def _values(container: Any) -> list[Any]:
    return list(container.values() if is_a(container, dict) else container)


def _beyond(these: Iterable[Any], those: Iterable[Any]) -> list[Any]:
    others = set(map(id, those))
    return [value for value in these if id(value) not in others][:_MOST_SEARCHED]


def _files_and_sockets() -> set[tuple[int, int]]:
    """Each descriptor with its inode, since numbers are used again."""
    found = set()
    for descriptor in open_descriptors():
        with contextlib.suppress(OSError):
            status = os.fstat(descriptor)
            if stat.S_ISREG(status.st_mode) or stat.S_ISSOCK(status.st_mode):
                found.add((descriptor, status.st_ino))
    return found
