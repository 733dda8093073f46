"""See which costly debugging switches are on while the steps run."""

from __future__ import annotations

import os
import tracemalloc
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from timepatch._capture import torch_internals
from timepatch._capture.probe import Probe
from timepatch._capture.runtime.environment import is_distributed
from timepatch._capture.session import Session
from timepatch._capture.user_code import users_location

# Each variable, the value that is costly, and when it has any effect. No value is ever stored.
_VARIABLES: dict[str, tuple[str, Callable[[], bool]]] = {
    "CUDA_LAUNCH_BLOCKING": ("1", lambda: torch.cuda.is_initialized()),
    "PYTORCH_NO_CUDA_MEMORY_CACHING": ("1", lambda: torch.cuda.is_initialized()),
    "TORCH_DISTRIBUTED_DEBUG": ("DETAIL", is_distributed),
}


class Switches(Probe):
    """Counts the steps in which each switch was on, if only for a part of the step."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._steps = self._done = 0
        self._steps_on = Counter[str]()
        self._locations: dict[str, str | None] = {}
        self._switched_on: dict[str, set[int]] = {}  # in which steps; they may be off again by now
        self._variables: list[str] = []

    def start(self) -> None:
        autograd = torch.autograd
        self.intercept(autograd.set_detect_anomaly, "__init__", self._set_anomaly)
        self.intercept(autograd.detect_anomaly, "__enter__", self._set_anomaly)
        for owner, name in torch_internals.profiler_starters():
            self.intercept(owner, name, self._start_profiler)

    def each_step(self) -> None:
        on, step_range, done = set[str](), self.session.steps.range, self.session.steps.done
        passed, self._done = max(done - self._done, 1), done  # several, between windows
        if torch.is_anomaly_enabled():
            on.add("detect_anomaly")
        if torch_internals.is_profiler_on() and not self.session.steps.traced:  # that is ours
            on.add("profiler")
        if tracemalloc.is_tracing():
            on.add("tracemalloc")
        if step_range is None or not step_range.skipping:
            before, self._steps = self._steps, self._steps + passed
            if self._steps.bit_length() > before.bit_length():  # at steps 1, 2, 4, 8 and so on
                self._variables = _variables_in_effect()
            if on or self._switched_on:
                steps = {name: min(len(at), passed) for name, at in self._switched_on.items()}
                self._steps_on.update(steps | dict.fromkeys(on, passed))
        self._switched_on = {}

    def describe(self, environment: dict[str, Any]) -> None:
        shares = {name: steps / self._steps for name, steps in self._steps_on.copy().items()}
        shares |= dict.fromkeys(self._variables, 1.0)
        if shares:
            environment["switches"] = {
                name: {"share_of_steps": share, "location": self._locations.get(name)}
                for name, share in shares.items()
            }

    def _set_anomaly(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch_internals.is_compiling():  # the compiler uses it for a moment
            return original(*args, **kwargs)
        was_on, result = torch.is_anomaly_enabled(), original(*args, **kwargs)
        if torch.is_anomaly_enabled() and not was_on:
            self._note("detect_anomaly")
        return result

    def _start_profiler(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._note("profiler")
        return original(*args, **kwargs)

    def _note(self, switch: str) -> None:
        self._switched_on.setdefault(switch, set()).add(self.session.steps.done)
        self._locations[switch] = users_location()


def _variables_in_effect() -> list[str]:
    return [
        name
        for name, (costly, has_effect) in _VARIABLES.items()
        if os.environ.get(name, "").upper() == costly and has_effect()
    ]
