"""Read compiled code for the places where it names a module's `.forward`."""

from __future__ import annotations

import dis
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from timepatch._capture.user_code import is_users_file, users_frames
from timepatch._patching.originals import Originals

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_LOCAL_LOADS = ("LOAD_FAST", "LOAD_DEREF")


class Mention(NamedTuple):
    """`self.encoder.stem.forward` has the path ("encoder", "stem"), and starts at `self`."""

    path: tuple[str, ...]
    starts_at_self: bool


def mentions_in_class(cls: type) -> set[Mention]:
    """In the methods that it defines itself, and in the user's functions that those name."""
    originals, found = Originals(), set[Mention]()
    for value in list(vars(cls).values()):
        if type(value) is FunctionType and type(method := inspect.unwrap(value)) is FunctionType:
            code = originals.of(method.__code__)
            found |= _mentions(code)
            if is_users_file(code.co_filename):
                named = map(method.__globals__.get, code.co_names)
                found |= _mentions_in_functions(named, originals)
    return found


def mentions_in_callers() -> set[Mention]:
    """In the user's code that is running, and in the functions that it names."""
    originals, found = Originals(), set[Mention]()
    for frame in users_frames():
        named = map(frame.f_globals.get, frame.f_code.co_names)
        found |= _mentions(frame.f_code, nested=False)
        found |= _mentions_in_functions(named, originals)
    return found


def _mentions_in_functions(values: Iterable[Any], originals: Originals) -> set[Mention]:
    codes = (originals.of(value.__code__) for value in values if type(value) is FunctionType)
    return {
        Mention(mention.path, starts_at_self=False)
        for code in codes
        if is_users_file(code.co_filename)
        for mention in _mentions(code)
    }


def _mentions(code: CodeType, *, nested: bool = True) -> set[Mention]:
    is_users = is_users_file(code.co_filename)
    found = set(_own_mentions(code, is_users)) if "forward" in code.co_names else set()
    for inner in code.co_consts if nested else ():
        if isinstance(inner, CodeType):
            found |= _mentions(inner)
    return found


@functools.lru_cache(maxsize=256)
def _own_mentions(code: CodeType, is_users: bool) -> tuple[Mention, ...]:
    return tuple(_read(code, calls_only=not is_users))


def _read(code: CodeType, *, calls_only: bool) -> Iterator[Mention]:
    """Libraries mostly name `forward` to read its signature, so there only a call counts."""
    path, start = list[str](), None
    for instruction in dis.get_instructions(code):
        if instruction.opname not in _ATTRIBUTE_LOADS:
            if instruction.opname != "EXTENDED_ARG":
                path, start = [], instruction
            continue
        if instruction.argval == "forward" and start is not None:
            is_super = start.opname.startswith("CALL") and "super" in code.co_names and not path
            if not is_super and (_is_called(instruction) or not calls_only):
                yield Mention(tuple(path), _loads_self(start))
        path.append(instruction.argval)


def _is_called(load: dis.Instruction) -> bool:
    if sys.version_info >= (3, 12):
        return bool((load.arg or 0) & 1)
    return load.opname == "LOAD_METHOD"


def _loads_self(load: dis.Instruction) -> bool:
    # From Python 3.13, one instruction may name two variables.
    name = load.argval[-1] if isinstance(load.argval, tuple) and load.argval else load.argval
    return any(kind in load.opname for kind in _LOCAL_LOADS) and name == "self"
