"""Give garbage collections rows, in the loop and in workers."""

from __future__ import annotations

import contextlib
import gc
import operator
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from threading import get_ident
from typing import Any

from timepatch._capture.probe import Probe
from timepatch._capture.torch_internals import is_compiling
from timepatch._capture.user_code import users_location
from timepatch._recording import clock
from timepatch._recording.events import ASKED_TO_COLLECT, COLLECT, COLLECTION
from timepatch._recording.rows import NO_KEY, Event, pack

# Nanoseconds. Young objects are collected hundreds of times a second, and far quicker than this.
NOTICEABLE = 1_000_000


class GarbageCollection(Probe):
    """Times every noticeable collection, and notes the line of each that the program asked for."""

    in_workers = True

    def start(self) -> None:
        self._site = self._unasked = self.session.site_named(COLLECTION, "gc")
        self._callback = _row_writer(self.session.journal.rows, partial(getattr, self, "_site"))
        gc.callbacks.append(self._callback)
        self.intercept(gc, "collect", self._collect)

    def stop(self) -> None:
        with contextlib.suppress(ValueError):  # the program may have emptied the list
            gc.callbacks.remove(self._callback)

    def _collect(self, original: Callable[..., int], /, *args: Any, **kwargs: Any) -> int:
        if is_compiling():
            return original(*args, **kwargs)
        self._site = self.session.site_named(COLLECT, "gc")
        start = clock.now()
        try:
            return original(*args, **kwargs)
        finally:
            end, self._site = clock.now(), self._unasked
            if end - start >= NOTICEABLE:
                self.session.journal.note(
                    Event(ASKED_TO_COLLECT, start, end, users_location(), COLLECT)
                )


def _row_writer(rows: bytearray, site: Callable[[], int]) -> Callable[..., Any]:
    """A callback for `gc.callbacks` that appends a row for each noticeable collection.

    It is put together from built-in iterators, so that it runs no Python code. Python would run
    pending signal handlers in such code, and it discards whatever a callback raises: a Ctrl-C
    during a collection would be lost. It never seals a block, since one may be half sealed.
    """
    began = [clock.now()]

    def results(function: Callable[[], int]) -> Iterator[int]:
        return iter(function, None)

    now, start = results(clock.now), results(partial(began.__getitem__, 0))
    row = map(pack, results(site), start, now, repeat(NO_KEY), results(get_ident))
    is_noticeable = map(operator.ge, map(operator.sub, now, start), repeat(NOTICEABLE))
    row_or_nothing = map(operator.mul, row, is_noticeable)  # bytes times False are empty

    class Phases:
        """Reading an attribute advances its iterator by one item."""

        start = property(partial(next, map(began.__setitem__, repeat(0), now)))
        stop = property(partial(next, map(rows.extend, row_or_nothing)))

    return partial(getattr, Phases())  # it is called with "start" or "stop", and a dict
