"""The function that stands in a timed method's place. This is the hot path."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from threading import get_ident
from typing import Any

from torch.compiler import is_dynamo_compiling

from timepatch._patching.identity import IdentityMap
from timepatch._patching.patches import sweep
from timepatch._patching.recursion import DEEP, counting_depth, with_headroom
from timepatch._recording import clock
from timepatch._recording.journal import Journal
from timepatch._recording.rows import NO_KEY, pack

NOBODY = -1


class Receivers:
    """Whose calls of one method are timed, and under which site."""

    __slots__ = ("classes", "everyone", "instances", "resting")

    def __init__(self, everyone: int = NOBODY) -> None:
        self.instances: IdentityMap[int] = IdentityMap()
        self.classes: dict[type, int] = {}
        self.everyone = everyone  # set only while one site covers every caller
        self.resting = False  # set between windows, when none of them is timed

    def __bool__(self) -> bool:
        return bool(self.instances or self.classes or self.everyone != NOBODY)

    def site(self, instance: Any, cls: type) -> int:
        """The most specific site wins, so that one real call is one row."""
        site = self.instances.by_id.get(id(instance), self.everyone)
        if site == NOBODY and self.classes:
            return next((self.classes[base] for base in cls.__mro__ if base in self.classes), site)
        return site

    def site_of_call(self, args: tuple[Any, ...]) -> int:
        if not self:
            sweep()  # another library covered us when we were undone, and may have left since
        return self.site(args[0], type(args[0])) if args else self.everyone


def timed(
    original: Callable[..., Any], receivers: Receivers, journal: Journal, *, has_index: bool = False
) -> Callable[..., Any]:
    """Read the clock twice and append one row. Nesting is worked out afterwards.

    With `has_index`, as for `__getitem__`, the row also holds the last argument.
    """
    now, rows, by_id = clock.now, journal.rows, receivers.instances.by_id
    depth, deeper, passed_on = 0, with_headroom(original), counting_depth(original)

    def timed_call(*args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        if is_dynamo_compiling() or receivers.resting:
            return original(*args, **kwargs)
        head = by_id.get(id(args[0]), receivers.everyone) if by_id and args else receivers.everyone
        if head < 0 and (head := receivers.site_of_call(args)) < 0:
            return passed_on(*args, **kwargs)
        index = args[-1] if has_index and args else NO_KEY
        if has_index and (type(index) is not int or not NO_KEY < index < -NO_KEY):
            index = _as_index(index)
        depth += 1
        start = now()
        try:
            return (original if depth % DEEP else deeper)(*args, **kwargs)
        except BaseException as error:
            head |= journal.failure(error)
            raise
        finally:
            rows.extend(pack(head, start, now(), index, get_ident()))
            depth -= 1
            if len(rows) > journal.room:
                journal.spill()

    return timed_call


timed_lookup = functools.partial(timed, has_index=True)


def _as_index(value: Any) -> int:
    """NumPy and CPU tensor scalars are indices too. Anything else is left untouched."""
    library = type(value).__module__
    if library == "numpy" or (library == "torch" and getattr(value, "is_cpu", False)):
        try:
            index = operator.index(value)
        except (TypeError, RuntimeError):
            return NO_KEY
        return index if NO_KEY < index < -NO_KEY else NO_KEY
    return NO_KEY
