"""Give the saving of checkpoints rows, and note the line that asked for each."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from timepatch._capture.probe import Probe
from timepatch._capture.session import Session
from timepatch._capture.stopwatch import Stopwatch
from timepatch._capture.torch_internals import is_compiling
from timepatch._capture.user_code import users_location
from timepatch._recording import clock
from timepatch._recording.events import CHECKPOINT
from timepatch._recording.rows import Event

# Each module, and its function that writes a checkpoint.
_SAVERS = {
    "torch": "save",
    "safetensors.torch": "save_file",
    "torch.distributed.checkpoint": "save",
}


class _Thread(threading.local):
    """Whether this thread is inside a save that already has a row."""

    is_saving = False


class Checkpoints(Probe):
    """The functions keep their identity, so `from torch import save` is seen as well."""

    in_workers = True

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._thread = _Thread()

    def start(self) -> None:
        for module, function in _SAVERS.items():
            self.when_imported(module, partial(self._follow, function))

    def _follow(self, function: str, module: Any) -> None:
        self.intercept(module, function, partial(self._save, f"{module.__name__}.{function}"))

    def _save(self, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # One saver may use another, and pickling any tensor calls `torch.save` on its storage.
        if is_compiling() or self._thread.is_saving or (args and torch.is_storage(args[0])):
            return original(*args, **kwargs)
        session, location, start = self.session, users_location(), clock.now()
        self._thread.is_saving = True
        try:
            with Stopwatch(session, session.site_named(name, "checkpoint")):
                return original(*args, **kwargs)
        finally:
            self._thread.is_saving = False
            session.journal.note(Event(CHECKPOINT, start, clock.now(), location, name))
