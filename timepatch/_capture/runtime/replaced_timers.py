"""Say so when something has replaced a timer, so that calls go past it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch

from timepatch._capture.methods.attributes import TimedAttribute
from timepatch._capture.methods.timers import Scope, Timers
from timepatch._capture.model.call_state import IGNORED
from timepatch._capture.model.layers import Layers
from timepatch._capture.probe import Probe, Starts
from timepatch._capture.runtime.references import may_call
from timepatch._faults import contained
from timepatch._patching import patches
from timepatch._patching.lookup import stored_attribute
from timepatch._patching.originals import named_like
from timepatch._patching.patches import ABSENT, Patch

_CHECK_EVERY = 0.1  # seconds, at the most often; what is put back sooner may go unnoticed
_SHARE_OF_TIME = 0.001  # checks get rarer when there is so much to check that they cost more

_CODE = "__code__"  # the name of a patch that redirects a function in place

_REPLACED = "something else was put in its place, and calls of that were not timed"
_REDEFINED = "its class was defined again, and calls of the new one were not timed"

_Note = tuple[str, str]  # what was not timed, and why


class ReplacedTimers(Probe):
    """Checks that calls still come through our patches: now and then, and before any result."""

    starts = Starts.ALWAYS
    _next_check = 0.0

    def start(self) -> None:
        self.when_imported("unittest.mock", self._watch_mocks)

    def each_step(self) -> None:
        # Not the recorder's clock, whose readings are the run's.
        if (now := time.monotonic()) >= self._next_check:
            self.collect()
            cost = time.monotonic() - now
            self._next_check = now + max(_CHECK_EVERY, cost / _SHARE_OF_TIME)

    def before_stop(self) -> None:
        self.collect()

    def collect(self) -> None:
        active = [patch for patch in patches.laid() if patch.active]
        if not self.is_on or any(patch.is_suspended for patch in active):
            return
        # The ids of the objects whose calls come to us: wrappers, and functions patched in place.
        ours = {id(patch.replacement) for patch in active}
        ours |= {id(patch.owner) for patch in active if patch.name == _CODE and patch.is_on_top}
        notes = *self._in_probes(active, ours), *self._in_layers(ours), *self._in_timers(ours)
        for name, reason in notes:
            self.session.not_measured.setdefault(name, reason)

    def _watch_mocks(self, mock: ModuleType) -> None:
        """A mock may come and go between two checks, or in a program that has no steps."""

        def enter(original: Callable[..., Any], patcher: Any) -> Any:
            replacement = original(patcher)
            with contained("check that every timer was in place"):
                self.collect()
            return replacement

        self.intercept(type(mock.patch.object(self, "start")), "__enter__", enter)

    def _in_probes(self, active: list[Patch], ours: set[int]) -> Iterator[_Note]:
        of_this_session = self.session.undo.checkpoint()
        for patch in active:
            if patch in of_this_session and not may_call(patch.current, ours, patch.owner):
                yield _name(patch.owner, patch.name), _REPLACED

    def _in_layers(self, ours: set[int]) -> Iterator[_Note]:
        """A class's own `__call__` may go round the one of torch's that we patched."""
        known = self.session.probe(Layers).known.items()
        for cls in {type(module) for module, layer in known if layer is not IGNORED}:
            if issubclass(cls, (torch.nn.ParameterDict, torch.nn.ParameterList)):
                continue  # they are never called, and theirs only raises
            call = stored_attribute(cls, "__call__")
            asks_its_base = "__call__" in getattr(getattr(call, "__code__", None), "co_names", ())
            if not (asks_its_base or may_call(call, ours, None)):
                yield _name(cls, "__call__"), _REPLACED

    def _in_timers(self, ours: set[int]) -> Iterator[_Note]:
        """Looks where a caller would, since an instance or a subclass may hide our wrapper."""
        for target, timers in self.session.probe(Timers).by_target.items():
            for timer, mechanism in list(timers.items()):
                found = mechanism()  # None if our wrapper was overwritten, and has been collected
                if found and (not isinstance(found, TimedAttribute) or found.receivers.resting):
                    continue
                is_function = type(target) is FunctionType and timer.attribute == "__call__"
                attribute = _CODE if is_function else timer.attribute
                if not _leads_to_us(target, attribute, ours):
                    yield _name(target, attribute), _REPLACED
                elif timer.scope is Scope.CLASS:
                    new = named_like(target)
                    if isinstance(new, type) and not _leads_to_us(new, attribute, ours):
                        yield _name(target, attribute), _REDEFINED


def _leads_to_us(target: Any, attribute: str, ours: set[int]) -> bool:
    if attribute == _CODE:
        return id(target) in ours
    is_special = attribute.startswith("__") and attribute.endswith("__")
    # Python looks for a special method on the class alone.
    holder = type(target) if is_special and not isinstance(target, (type, ModuleType)) else target
    found = stored_attribute(holder, attribute)
    return found is ABSENT or may_call(found, ours, target)  # no attribute, no calls


def _name(owner: Any, attribute: str) -> str:
    if attribute == _CODE:
        return str(owner.__name__)
    named = owner if isinstance(owner, (type, ModuleType)) else type(owner)
    return f"{named.__name__}.{attribute}"
