"""Give rows to what a trainer runs around the model: callbacks, loggers and its own chores."""

from __future__ import annotations

from collections.abc import Iterable
from types import FunctionType
from typing import Any

from timepatch._capture.discovery import parts
from timepatch._capture.methods.timers import Scope, Timer, Timers
from timepatch._capture.probe import Probe, Starts
from timepatch._capture.session import Session
from timepatch._faults import contained
from timepatch._patching.identity import IdentityMap
from timepatch._patching.lookup import defining_class
from timepatch._patching.patches import unpatched

_FRAMEWORKS = ("lightning", "lightning_fabric", "pytorch_lightning", "transformers", "fastai")
# The frameworks' base classes, whose hooks are there only to be overridden.
_BASES = (
    "Callback",
    "CheckpointHooks",
    "DataHooks",
    "LightningDataModule",
    "LightningModule",
    "Logger",
    "ModelHooks",
    "TrainerCallback",
)


class TrainerHooks(Probe):
    """Times methods of a trainer's parts. Parts of one class share their rows."""

    starts = Starts.ON_DEMAND

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._seen: IdentityMap[bool] = IdentityMap()
        self.looks_at_each_step = True  # for parts that have joined a trainer meanwhile

    def set_detail(self, detailed: bool) -> None:
        self.looks_at_each_step = detailed

    def stop(self) -> None:
        self._seen.clear()

    def unseen(self, objects: Iterable[Any]) -> list[Any]:
        """Those that have not been asked about before. It is cheap enough for every step."""
        seen = self._seen.by_id
        new = [one for one in objects if id(one) not in seen and one is not None]
        for one in new:
            self.switch_on()
            self._seen[one] = True
        return new

    def time_hooks(self, part: Any, prefixes: tuple[str, ...]) -> None:
        """Only the hooks that it defines itself, so that the empty ones cost nothing."""
        cls = type(part)
        names = {name for name, held in parts.attributes(part).items() if callable(held)}
        names.update(name for name in dir(cls) if name.startswith(prefixes) and _defines(cls, name))
        for name in sorted(name for name in names if name.startswith(prefixes)):
            self.time(part, name, "callback")

    def time(self, part: Any, method: str, stage: str = "call", name: str | None = None) -> None:
        """Does nothing if this version of the framework has no such method."""
        cls = type(part)
        if defining_class(cls, method) is None and method not in parts.attributes(part):
            return
        name = name or f"{cls.__name__}.{method}"
        with contained(f"time {name}"):
            site = self.session.site_named(name, stage)
            self.session.probe(Timers).add(part, Timer(Scope.TRAINER, method, site, stage))


def _defines(cls: type, name: str) -> bool:
    owner = defining_class(cls, name)
    if owner is None or not isinstance(unpatched(owner, name), (FunctionType, staticmethod)):
        return False
    return not (owner.__name__ in _BASES and owner.__module__.partition(".")[0] in _FRAMEWORKS)
