"""The Transformers Trainer makes its loaders and optimizer in `train`, so they are discovered."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from timepatch._frameworks.imported import is_a
from timepatch._probes.instruments import Instruments


def plan(target: Any) -> Callable[[Instruments, str | None], None] | None:
    if not is_a(target, "transformers.trainer", "Trainer"):
        return None

    def time_trainer(instruments: Instruments, name: str | None) -> None:
        instruments.discover()
        if target.model is not None:
            instruments.model(target.model, name)

    return time_trainer


def follow(instruments: Instruments) -> None:
    def end_step(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # It counts its batches, so it leaves an epoch without exhausting the loader.
        instruments.capture.loaders.end_step()
        return original(*args, **kwargs)

    def patch(module: Any) -> None:
        instruments.session.intercept(module.CallbackHandler, "on_epoch_end", end_step)

    instruments.session.when_imported("transformers.trainer_callback", patch)
