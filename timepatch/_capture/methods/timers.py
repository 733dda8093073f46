"""The list of what one recorder times. Each entry can be sent to another process."""

from __future__ import annotations

import enum
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from timepatch._capture.compiler_internals import has_compiled, intercept_compiling
from timepatch._capture.methods import lazy, wrappers
from timepatch._capture.methods.attributes import TimedAttribute, TimedItems
from timepatch._capture.model.forward_hooks import ForwardHooks
from timepatch._capture.model.layers import Layers
from timepatch._capture.model.optimizers import Optimizers
from timepatch._capture.probe import Probe, Starts
from timepatch._capture.session import Session
from timepatch._faults import contained
from timepatch._patching.identity import IdentityMap, Reference
from timepatch._patching.lookup import Place, defining_class, locate
from timepatch._recording.stages import LAYER_STAGES, LOADING


class Scope(enum.Enum):
    """What a timer's target is, which decides how its calls are seen."""

    OBJECT = enum.auto()  # one instance, function or Python module
    CLASS = enum.auto()
    TRAINER = enum.auto()  # one instance that is part of a trainer, so no worker ever calls it
    ITEMS = enum.auto()  # an object that holds transforms which have no patch of their own
    LAYER = enum.auto()  # an `nn.Module` being called
    HOOKS = enum.auto()  # the same, seen through its own forward hooks
    OPTIMIZER = enum.auto()


class Timer(NamedTuple):
    """Which calls of a target are timed, and under which site. It can be pickled."""

    scope: Scope
    attribute: str
    site: int
    stage: str
    on_instances: bool = False  # for a class: the callable is in each instance's `__dict__`


class Timers(Probe):
    """Installs and removes timers, each by the mechanism that suits its target.

    It keeps no target alive, nor any class or function that it has patched.
    """

    starts, in_workers = Starts.ALWAYS, True

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        # Each timer, oldest first, with its mechanism: a `TimedAttribute` or another probe.
        self.by_target: IdentityMap[dict[Timer, Reference]] = IdentityMap()
        self._attributes = weakref.WeakValueDictionary[tuple[Any, ...], TimedAttribute]()
        self._resting: list[TimedAttribute] = []  # a lifted wrapper can't keep its own alive
        self._awaits_compiler = self._has_compiled = False

    @property
    def may_run_in_workers(self) -> bool:
        return any(
            attribute.receivers and key[-1] in ("call", *LOADING)
            for key, attribute in self._all_attributes()
        )

    def stop(self) -> None:
        for _, attribute in self._all_attributes():  # those whose targets have all died are left
            with contained("restore a patch"):
                attribute.unpatch()
        self.by_target.clear()
        self._attributes.clear()
        self._resting = []

    def set_detail(self, detailed: bool) -> None:
        self.time_samples(detailed)

    def time_samples(self, wanted: bool) -> None:
        """Put back the timers of samples and transforms for a window, or lift them after it."""
        if wanted is self.session.journal.times_samples:
            return
        self.session.journal.times_samples = wanted
        if wanted:
            while self._resting:
                self._resting.pop().wake()
        else:
            for key, attribute in self._all_attributes():
                self._rest(attribute, key[-1])

    def _rest(self, attribute: TimedAttribute, stage: str) -> None:
        if stage not in LOADING or attribute.receivers.resting:
            return
        if not self._awaits_compiler:
            self._awaits_compiler = True
            intercept_compiling(self, self._before_compiling)
        # Compiled code may depend on a transform, or on `Module.__call__`, staying as it was.
        may_be_compiled = stage != "dataset" and (self._has_compiled or has_compiled())
        self._resting.append(attribute)
        # An iterator that is made now will still be in use when detail is next wanted.
        attribute.rest(lift=not may_be_compiled and attribute.place.name != "__iter__")

    def _before_compiling(self, original: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
        if not self._has_compiled and not self.session.journal.times_samples:
            with contained("make way for the compiler"):
                self._has_compiled = True
                self.time_samples(True)
                self.time_samples(False)
        return original(*args, **kw)

    def add(self, target: Any, timer: Timer) -> None:
        """Adding the same timer again changes nothing."""
        timers = self.by_target.get(target) or {}
        if timer in timers and timers[timer]() is not None:
            return
        mechanism = self._mechanism(target, timer)
        mechanism.set(target, timer.site, timer.stage, as_class=timer.scope is Scope.CLASS)
        is_sample = timer.scope is not Scope.TRAINER and isinstance(mechanism, TimedAttribute)
        if is_sample and not self.session.journal.times_samples:
            self._rest(cast(TimedAttribute, mechanism), timer.stage)
        self.by_target[target] = timers | {timer: weakref.ref(mechanism)}
        self.session.undo.add_for(target, timer, lambda target: self._uninstall(target, timer))
        cls = target if timer.scope is Scope.CLASS else type(target)
        if timer.attribute == "__iter__" and defining_class(cls, "__next__") is not None:
            self.add(target, timer._replace(attribute="__next__"))

    def remove(self, target: Any, site: int) -> None:
        for timer in self.by_target.get(target) or ():
            if timer.site == site:
                self.session.undo.run_for(target, timer)

    def site_of(self, target: Any, name: str) -> int | None:
        """The site under which calls of `target.name` are timed."""
        named = [found for _, found in self._all_attributes() if found.place.name == name]
        sites = [attribute.receivers.site(target, type(target)) for attribute in named]
        return next((site for site in sites if site != wrappers.NOBODY), None)

    def sites_within(self, target: Any, timer: Timer) -> list[int]:
        """Its own site, and those of more specific timers, which take its calls."""
        mechanism = (self.by_target.get(target) or {}).get(timer)

        def covers(other_target: Any, other: Timer) -> bool:
            if timer.scope is not Scope.CLASS:
                return other_target is target
            cls = other_target if other.scope is Scope.CLASS else type(other_target)
            return target in cls.__mro__

        return [timer.site] + [
            other.site
            for other_target, timers in self.by_target.items()
            for other in timers
            if timers[other] == mechanism and covers(other_target, other)
        ]

    def _all_attributes(self) -> list[tuple[tuple[Any, ...], TimedAttribute]]:
        """Safe while another thread adds one."""
        references: list[Any] = self._attributes.valuerefs()
        return [(ref.key, found) for ref in references if (found := ref()) is not None]

    def _uninstall(self, target: Any, timer: Timer) -> None:
        remaining = dict(self.by_target.get(target) or {})
        mechanism = remaining.pop(timer)() if timer in remaining else None
        if remaining:
            self.by_target[target] = remaining
        else:
            self.by_target.discard(target)
        if mechanism is None:
            return
        mechanism.clear(target, as_class=timer.scope is Scope.CLASS)
        for older, its_mechanism in remaining.items():
            if its_mechanism() is mechanism:
                mechanism.set(target, older.site, older.stage, as_class=older.scope is Scope.CLASS)

    def _mechanism(
        self, target: Any, timer: Timer
    ) -> Layers | ForwardHooks | Optimizers | TimedAttribute:
        if timer.scope is Scope.LAYER:
            return self.session.probe(Layers)
        if timer.scope is Scope.HOOKS:
            return self.session.probe(ForwardHooks)
        if timer.scope is Scope.OPTIMIZER:
            return self.session.probe(Optimizers)
        if timer.scope is Scope.ITEMS:
            place = Place(type(target), timer.attribute, on_instances=True)
        elif timer.on_instances:
            place = Place(target, timer.attribute, on_instances=True)
        else:
            place = locate(target, timer.attribute)
        kind = TimedItems if timer.scope is Scope.ITEMS else TimedAttribute
        # Stages that need no special wrapper share one.
        stage = timer.stage if timer.stage in (*LAYER_STAGES, "optimizer") else "call"
        if timer.scope is Scope.TRAINER:
            stage = "callback"
        elif self.session.steps.windows is not None and timer.stage in LOADING:
            stage = timer.stage
        key = (kind, id(place.owner), timer.attribute, place.on_instances, stage)
        wrap = functools.partial(self._wrap, timer.attribute, stage)
        return self._attributes.setdefault(key, kind(place, wrap))

    def _wrap(
        self, name: str, stage: str, original: Callable[..., Any], receivers: wrappers.Receivers
    ) -> Callable[..., Any]:
        journal = self.session.journal
        if lazy.is_lazy(original, name):
            return lazy.timed_lazily(original, name, receivers, journal)
        if stage == "optimizer":
            return self.session.probe(Optimizers).timed(original, receivers)
        if stage in LAYER_STAGES:
            return self.session.probe(Layers).timed(original, receivers, stage)
        if name in ("__getitem__", "create_item"):
            return wrappers.timed_lookup(original, receivers, journal)
        return wrappers.timed(original, receivers, journal)
