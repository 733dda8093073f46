"""Replace an attribute and put it back, in any order and whoever else has wrapped it since."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import wrapt

from timepatch._patching.named_self import fit_for

ABSENT: Any = object()

# Oldest first, with those that another library's wrapper still covers. A patch that is not weak is
# its own value, which keeps it alive.
_laid: weakref.WeakKeyDictionary[Patch, Patch | None] = weakref.WeakKeyDictionary()
_lock = threading.RLock()
times_laid = 0  # changes whenever there is a new replacement


class Patch:
    """`owner.name` replaced by `build(original)`; `original` is ABSENT for an added attribute.

    `build` runs again whenever what lies beneath changes, so it must keep no state of its own.

    A `weak` patch is for what the program may drop, such as a local class. Only its replacement
    may refer to it strongly, and must, so that it is collected together with its owner.
    """

    def __init__(
        self, owner: Any, name: str, build: Callable[[Any], Any], *, weak: bool = False
    ) -> None:
        self.owner, self.name, self._build, self._weak = owner, name, build, weak
        self.active = False
        self._suspensions = 0
        self._original = self._replacement = ABSENT

    @property
    def original(self) -> Any:
        return self._original

    @property
    def replacement(self) -> Any:
        return self._replacement

    @property
    def current(self) -> Any:
        """What is in this place now, whoever put it there."""
        return self._read()

    @property
    def is_on_top(self) -> bool:
        return self._read() is self._replacement

    @property
    def is_suspended(self) -> bool:
        return self._suspensions > 0

    def apply(self) -> Patch:
        with _lock:
            self._lay()
            self.active = True
            _laid[self] = None if self._weak else self
        return self

    def undo(self) -> None:
        with _lock:
            self.active = False
            sweep()

    def rest(self) -> None:
        """Take it away until `wake`, if nothing covers it. The caller must keep it alive."""
        with _lock:
            if self.active and not self.is_suspended and self in _laid and self._lift():
                del _laid[self]

    def wake(self) -> None:
        global times_laid
        with _lock:
            if self.active and self not in _laid:
                self._put_back()
                _laid[self] = None if self._weak else self
                times_laid += 1

    def beneath(self) -> list[Patch]:
        """Our older patches of the same attribute."""
        patches = laid()
        older = patches[: patches.index(self)] if self in patches else patches
        return [patch for patch in older if patch._shares_place_with(self)]

    def _shares_place_with(self, other: Patch) -> bool:
        return self.owner is other.owner and self.name == other.name

    def _read(self) -> Any:
        return vars(self.owner).get(self.name, ABSENT)

    def _write(self, value: Any) -> None:
        write_attribute(self.owner, self.name, value)

    def _lay(self) -> None:
        global times_laid
        self._original = self._read()
        self._replacement = fit_for(self.owner, self.name, self._build(self._original))
        times_laid += 1
        self._write(self._replacement)

    def _lift(self) -> bool:
        if not self.is_on_top:
            return False
        self._write(self._original)
        return True

    def _put_back(self) -> None:
        """After `_lift`. The program may hold the replacement, so keep it if it still fits."""
        if type(self) is Patch and self._read() is self._original:
            self._write(self._replacement)
        else:
            self._lay()

    def _remove(self) -> bool:
        """Take this patch out from under our newer ones. False if a stranger's is in the way."""
        patches = laid()
        newer = [p for p in patches[patches.index(self) + 1 :] if p._shares_place_with(self)]
        lifted = [patch for patch in reversed(newer) if patch._lift()]
        try:
            return self._lift() or self._splice() or self._is_forgotten()
        finally:
            for patch in reversed(lifted):
                patch._lay()

    def _splice(self) -> bool:
        if self._read() is ABSENT or self._read() is self._original:
            return True
        if not issubclass(type(self._read()), wrapt.BaseObjectProxy):
            return False
        try:  # a wrapt wrapper above ours can be pointed at the original
            return wrapt.unwrap_object(self.owner, self.name, self._replacement) is not None
        except (wrapt.WrapperNotFoundError, wrapt.WrapperNotOutermostError):
            return False

    def _is_forgotten(self) -> bool:
        """Whether it was overwritten, and nobody has kept the replacement to call or put back."""
        # One reference is ours, and one is the argument.
        return sys.getrefcount(self._replacement) <= 2


def laid() -> list[Patch]:
    """Every patch that is in place, oldest first."""
    with _lock:
        return list(_laid)


def write_attribute(owner: Any, name: str, value: Any) -> None:
    """Set or delete, going round any `__setattr__` of the owner's own."""
    if not isinstance(owner, type):
        if value is ABSENT:
            del vars(owner)[name]
        else:
            vars(owner)[name] = value
        return
    try:
        type.__delattr__(owner, name) if value is ABSENT else type.__setattr__(owner, name, value)
    except TypeError:  # metaclasses written in C insist on their own
        delattr(owner, name) if value is ABSENT else setattr(owner, name, value)


def unpatched(owner: Any, name: str) -> Any:
    """What `owner` itself would hold under this name, were it not for us."""
    here = [patch for patch in laid() if patch.owner is owner and patch.name == name]
    # An undone patch that was overwritten no longer knows what belongs here.
    oldest = next((patch for patch in here if patch.active or patch.is_on_top), None)
    return vars(owner).get(name, ABSENT) if oldest is None else oldest.original


def sweep() -> None:
    """Remove every undone patch that nobody covers any more."""
    with _lock:
        for patch in reversed(laid()):
            if not patch.active and patch in _laid and patch._remove():
                del _laid[patch]


@contextlib.contextmanager
def suspended(select: Callable[[Patch], bool]) -> Iterator[None]:
    """Lift the selected patches for a while, for code that would otherwise keep what it finds.

    Every thread goes untimed there meanwhile, so select as few as will do.
    """
    with _lock:
        lifted = [p for p in reversed(laid()) if select(p) and (p.is_suspended or p._lift())]
        for patch in lifted:
            patch._suspensions += 1
    try:
        yield
    finally:
        with _lock:
            for patch in reversed(lifted):
                if patch._suspensions == 1 and patch in _laid:
                    patch._put_back()
                patch._suspensions -= 1


def reset_lock_after_fork() -> None:
    """The thread that held the lock does not exist in a forked child."""
    global _lock
    _lock = threading.RLock()
