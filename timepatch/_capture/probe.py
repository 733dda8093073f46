"""The interface of everything that measures. `timepatch/_probes.py` lists the probes."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from timepatch._capture.stopwatch import Stopwatch
from timepatch._capture.torch_internals import is_compiling
from timepatch._faults import contained
from timepatch._patching.functions import intercept
from timepatch._patching.patches import Patch
from timepatch._recording import clock

if TYPE_CHECKING:
    from timepatch._capture.session import Session


class Starts(enum.Enum):
    """When a probe is switched on."""

    ALWAYS = enum.auto()  # by any recorder that times something
    WITH_PROFILE = enum.auto()  # by `profile` and `time_batch`, but not by `time_method`
    ON_DEMAND = enum.auto()  # by another probe


class Probe:
    """Measures one kind of thing for one recorder. Override only the methods that you need.

    What it patches through its own methods is restored for it when it is switched off.
    """

    starts: ClassVar[Starts] = Starts.WITH_PROFILE
    in_workers: ClassVar[bool] = False  # whether it also runs in processes that the program starts

    def __init__(self, session: Session) -> None:
        self.session = session
        self.is_on = False
        self._patches: list[Patch] = []

    def start(self) -> None:
        """Patch whatever is to be measured."""

    def after_fork(self) -> None:
        """In a new child process, drop the parent's state. Only called if `in_workers`."""

    def each_step(self) -> None:
        """A step of the main process may be ending, so once a step or more. It must be cheap.

        Under a budget it is called after each detailed step, and otherwise a few times a second.
        """

    def set_detail(self, detailed: bool) -> None:
        """Under a budget: layers, samples and lines are timed from now on, or no longer."""

    def before_stop(self) -> None:
        """The recorder is about to stop. Every patch is still in place."""

    def stop(self) -> None:
        """Let go of the program's objects, and undo anything that is not a patch."""

    def collect(self) -> None:
        """Results are about to be read, maybe after `stop`: write down what is still pending."""

    def describe(self, environment: dict[str, Any]) -> None:
        """Add facts that JSON can hold to the recording's `environment`."""

    def switch_on(self) -> None:
        """Does nothing if it is on already."""
        if not (self.is_on or self.session.stopped):
            self.is_on = True
            self.session.update_running(self)
            self.session.undo.add(self, self._finish)
            self.start()

    def switch_off(self) -> None:
        self.session.undo.run(self)

    def keep(self, patch: Patch) -> None:
        """Take charge of a patch that has been applied."""
        self._patches.append(self.session.undo.keep(patch))

    def intercept(
        self, owner: Any, name: str, around: Callable[..., Any], *, in_place: bool = False
    ) -> None:
        """Send calls of `owner.name` to `around(original, *args, **kwargs)`."""
        self.keep(intercept(owner, name, around, in_place=in_place))

    def time_calls(self, owner: Any, name: str, label: str, stage: str) -> None:
        """Give each call of a module's function, or of a class's method, a row."""

        def timed(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(*args, **kwargs)
            since = clock.now()
            with Stopwatch(self.session, self.session.site_named(label, stage), since=since):
                return original(*args, **kwargs)

        self.intercept(owner, name, timed)

    def when_imported(self, name: str, patch: Callable[[Any], None]) -> None:
        """Call `patch(module)` now, or once the program imports that module."""

        @functools.wraps(patch)
        def safely(module: Any) -> None:
            if self.is_on:
                with contained(f"follow {name}"):
                    patch(module)

        self.session.imports.when_imported(name, safely)

    def _finish(self) -> None:
        self.is_on = False
        self.session.update_running(self)
        while self._patches:
            self.session.undo.run(self._patches.pop())
        self.stop()


class Observer(Probe):
    """A probe that is also told what the others come across."""

    def before_pass(self, loader: Any) -> None:
        """A pass over this loader is about to begin, and to start its workers."""

    def new_model(self, module: Any) -> None:
        """A module that is not timed is being called, outside any that is."""

    def new_layer(self, module: Any) -> None:
        """A module with parameters that is not timed is being called, inside a timed model."""

    def new_optimizer(self, optimizer: Any) -> None:
        """An optimizer that is not timed is about to step."""

    def after_spill(self) -> None:
        """The journal has sealed a block of rows."""
