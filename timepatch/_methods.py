"""Time one method."""

from __future__ import annotations

import functools
import inspect
import threading
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from timepatch._capture import torch_internals
from timepatch._capture.discovery import roles
from timepatch._capture.methods.timers import Scope, Timer, Timers
from timepatch._capture.runtime.replaced_timers import ReplacedTimers
from timepatch._capture.workers.processes import Processes
from timepatch._faults import contained
from timepatch._patching.identity import Reference, reference
from timepatch._patching.interrupts import uninterrupted
from timepatch._patching.lookup import describe, is_patchable, locate
from timepatch._patching.patches import ABSENT, Patch
from timepatch._patching.proxies import ComputedAttribute
from timepatch._recorder import Recorder, all_or_nothing, running_recorder
from timepatch._recording.rows import Site
from timepatch._recording.stages import STAGES

_MODULE_SCOPES = (Scope.LAYER, Scope.HOOKS)

_timed: list[_Timed] = []  # oldest first
_lock = threading.RLock()


def time_method(
    target: Any,
    name: str,
    *,
    recorder: Recorder | None = None,
    label: str | None = None,
    stage: str | None = None,
    hooks: bool = False,
) -> Recorder:
    """Time calls of `target.name` on this one object, class or Python module.

    Until it is untimed, `target.time_of_<name>` lists the durations so far.

    Args:
        recorder: where the rows go. By default a new one, which stops when its last method
            is untimed.
        label: the rows' `name`, instead of `Class.method`.
        stage: the rows' `stage`, instead of the one that the method's name suggests.
        hooks: time an `nn.Module`'s `forward` between a pre-hook and a hook of its own, without
            its other hooks. Like any hooks, they switch off its fused paths.
    """
    return _time(target, target, name, recorder, label, stage, hooks=hooks)


def untime_method(target: Any, name: str) -> Recorder:
    """Undo the newest `time_method(target, name)`, and return its recorder."""
    return _untime(target, name)


def time_method_class(
    target: Any,
    name: str,
    *,
    recorder: Recorder | None = None,
    label: str | None = None,
    stage: str | None = None,
) -> Recorder:
    """Like `time_method`, for all instances of a class. `target` is the class or an instance."""
    if isinstance(target, ModuleType):
        raise TypeError(f"{describe(target)} is not a class; use time_method for its functions")
    return _time(_class_of(target), target, name, recorder, label, stage)


def untime_method_class(target: Any, name: str) -> Recorder:
    """Undo the newest `time_method_class(target, name)`, and return its recorder."""
    return _untime(_class_of(target), name)


@dataclass(eq=False)
class _Timed:
    """One call of `time_method` that has not been undone. It keeps nothing of the user's alive."""

    target: Reference
    subject: Reference  # what the timer is on: the target, its child layer or its inner optimizer
    name: str
    options: tuple[str | None, str | None, bool]
    recorder: Recorder
    owns_recorder: bool
    timer: Timer
    time_of: Reference = lambda: None  # the patch that adds `time_of_<name>`

    def is_for(self, target: Any, name: str) -> bool:
        return self.target() is target and self.name == name

    def durations(self) -> list[float]:
        session, calls = self.recorder._session, self.recorder._recording().calls
        sites = session.probe(Timers).sites_within(self.subject(), self.timer)
        mine = calls["name"].isin([session.sites.all[site].name for site in sites])
        if self.timer.stage != "backward":  # a layer has rows of that stage under its name
            mine &= calls["stage"] != "backward"
        return calls.loc[mine, "duration"].tolist()

    def forget(self) -> None:
        _timed.remove(self)
        if (patch := self.time_of()) is not None:
            patch.undo()


def _time(
    target: Any,
    example: Any,
    name: str,
    recorder: Recorder | None,
    label: str | None,
    stage: str | None,
    *,
    hooks: bool = False,
) -> Recorder:
    _check_options(label, stage, hooks)
    options = label, stage, hooks
    subject, scope, attribute = _hooked(target, name) if hooks else _subject(target, example, name)
    with _lock:
        _forget_the_dead()
        for timed in _timed:
            same_recorder = timed.owns_recorder if recorder is None else timed.recorder is recorder
            if timed.is_for(target, name) and same_recorder and timed.options == options:
                return timed.recorder
        chosen = running_recorder(recorder)
        chosen._stops_with_last_method |= recorder is None
        with all_or_nothing(chosen, is_new=recorder is None):
            session, sites = chosen._session, chosen._session.sites
            wanted = label or _default_name(target, name, scope)
            given = stage or _default_stage(subject, attribute, scope)
            undecided = stage is None and name in ("__getitem__", "__getitems__", "__iter__")
            site = Site(
                sites.name(wanted, subject, "hooks" if hooks else attribute),
                given,
                may_be_dataset=undecided,
            )
            number = session.add_site(site)
            on_instances = scope is Scope.CLASS and locate(example, name).on_instances
            timer = Timer(scope, attribute, number, given, on_instances)
            session.probe(Timers).add(subject, timer)
            session.probe(Processes).needed_everywhere = True
            targets = reference(target), reference(subject)
            timed = _Timed(*targets, name, options, chosen, recorder is None, timer)
            _timed.append(timed)
            session.undo_last.add(timed, timed.forget)
            _add_time_of(target, timed)
    return chosen


def _untime(target: Any, name: str) -> Recorder:
    with _lock, uninterrupted():
        timed = next((timed for timed in reversed(_timed) if timed.is_for(target, name)), None)
        if timed is None:
            raise ValueError(
                f"{name!r} of {describe(target)} is not timed; {_advice(target, name)}"
            )
        recorder = timed.recorder
        with contained("check that every timer was in place"):
            recorder._session.probe(ReplacedTimers).collect()  # the last chance for this timer
        recorder._session.undo_last.run(timed)
        recorder._session.probe(Timers).remove(timed.subject(), timed.timer.site)
        recorder._session.sites.retire(timed.timer.site)
        if recorder._stops_with_last_method and all(t.recorder is not recorder for t in _timed):
            recorder.stop()
    return recorder


def _forget_the_dead() -> None:
    with uninterrupted():
        for timed in [timed for timed in _timed if timed.target() is None]:
            timed.recorder._session.undo_last.run(timed)


def _advice(target: Any, name: str) -> str:
    if any(timed.is_for(type(target), name) for timed in _timed):
        return "its class is, so use untime_method_class"
    if any(type(timed.target()) is target and timed.name == name for timed in _timed):
        return "an instance is, so use untime_method on that"
    others = sorted({timed.name for timed in _timed if timed.target() is target})
    if others:
        return f"what is timed there is {', '.join(map(repr, others))}"
    return "call time_method first. What profile() times is undone by its recorder's stop()"


def _class_of(target: Any) -> type:
    return target if isinstance(target, type) else type(target)


def _check_options(label: Any, stage: Any, hooks: Any) -> None:
    if not isinstance(hooks, bool):
        raise TypeError(f"hooks must be True or False, not {hooks!r}")
    if label is not None and (not isinstance(label, str) or not label):
        raise TypeError(f"label must be a non-empty string, not {label!r}")
    if stage is not None and stage not in STAGES:
        raise ValueError(f"there is no stage {stage!r}; choose from {', '.join(STAGES)}")


def _layer(target: Any, name: str) -> torch.nn.Module | None:
    """The module that `target.name(...)` runs: the target itself, or a child of it."""
    if not (isinstance(target, torch.nn.Module) and isinstance(name, str)):
        return None
    return target if name == "forward" else dict(target.named_children()).get(name)


def _hooked(target: Any, name: str) -> tuple[Any, Scope, str]:
    layer = _layer(target, name)
    if layer is None:
        raise TypeError(
            f"hooks=True times the 'forward' of one nn.Module, or a child of it by name, not "
            f"{name!r} of {describe(target)}; leave out hooks=True"
        )
    if isinstance(layer, torch.jit.ScriptModule):
        raise TypeError("a scripted module takes no hooks; leave out hooks=True")
    return layer, Scope.HOOKS, "forward"


def _subject(target: Any, example: Any, name: str) -> tuple[Any, Scope, str]:
    """What is really timed, and how. Raises if that can't be done."""
    if (layer := _layer(target, name)) is not None:
        return layer, Scope.LAYER, "forward"
    if issubclass(_class_of(target), torch.optim.Optimizer) and name == "step":
        inner = roles.innermost_optimizer(target)
        if isinstance(inner, type) or torch_internals.fires_step_hooks(inner):
            return inner, Scope.OPTIMIZER, name
    place = locate(example, name)
    if target is not example and not place.is_class:
        raise TypeError(f"{describe(target)} is a built-in type; use time_method on the instance")
    in_metaclass = isinstance(example, type) and not any(name in vars(c) for c in example.__mro__)
    is_class = isinstance(target, type) and not in_metaclass
    return target, Scope.CLASS if is_class else Scope.OBJECT, name


def _default_name(target: Any, name: str, scope: Scope) -> str:
    if scope in _MODULE_SCOPES:
        return roles.name_of(target) + ("" if name == "forward" else f".{name}")
    if inspect.isfunction(target):
        return roles.name_of(target)
    is_named = isinstance(target, (type, ModuleType))
    return f"{target.__name__ if is_named else type(target).__name__}.{name}"


def _default_stage(subject: Any, name: str, scope: Scope) -> str:
    cls = _class_of(subject)
    if name in ("forward", "__call__") and roles.is_transform(subject):
        return "transform"
    if issubclass(cls, torch.nn.Module) and name == "forward":
        return "loss" if scope in _MODULE_SCOPES and roles.is_loss(subject) else "forward"
    if issubclass(cls, torch.optim.Optimizer) and name == "step":
        return "optimizer"
    if name == "collate_fn":
        return "collate"
    if issubclass(cls, torch.utils.data.Dataset):
        if name in ("__getitem__", "__getitems__", "__iter__"):
            return "dataset"
        if name in ("transform", "target_transform", "transforms"):
            return "transform"
    return "call"


def _add_time_of(target: Any, timed: _Timed) -> None:
    """It lives on the class or behind a module's `__getattr__`, so no pickle or copy gets it."""
    attribute = f"time_of_{timed.name}"
    if isinstance(target, ModuleType):
        wrap = functools.partial(_module_getattr, target.__name__, attribute, timed)
        timed.time_of = reference(Patch(target, "__getattr__", wrap).apply())
        return
    is_class = isinstance(target, type) and timed.timer.scope is not Scope.OBJECT

    def compute(instance: Any, cls: type) -> Any:
        return timed.durations() if is_class or instance is timed.target() is not None else ABSENT

    def build(original: Any) -> ComputedAttribute:
        return ComputedAttribute(host, attribute, original, compute, patch)

    host = target if is_class else type(target)
    if is_patchable(host):
        patch = Patch(host, attribute, build, weak=True)
        timed.time_of = reference(patch.apply())


def _module_getattr(module: str, attribute: str, timed: _Timed, original: Any) -> Any:
    def __getattr__(name: str) -> Any:
        if name == attribute and timed in _timed:
            return timed.durations()
        if original is ABSENT:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return original(name)

    return __getattr__
