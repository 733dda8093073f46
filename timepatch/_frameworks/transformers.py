"""The Transformers Trainer makes its loaders and optimizer in `train`, so they are discovered."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from timepatch._capture.discovery.discovery import Discovery
from timepatch._capture.discovery.instruments import Instruments
from timepatch._capture.loader.loaders import OpenPass
from timepatch._capture.loader.waits import Waits
from timepatch._capture.model.layers import Layers
from timepatch._capture.probe import Probe
from timepatch._capture.session import Session
from timepatch._faults import contained
from timepatch._frameworks.hooks import TrainerHooks
from timepatch._frameworks.imported import inherits_from
from timepatch._patching.lookup import defining_class
from timepatch._recording.rows import Request

Function = Callable[..., Any]

# The Trainer's own work: which method, and the stage and name of its row.
_CHORES = (
    ("_prepare_inputs", "call", "moving the batch"),
    ("floating_point_ops", "call", "counting operations"),
    ("log", "callback", "Trainer.log"),
    ("_save_checkpoint", "checkpoint", "saving a checkpoint"),
    ("save_model", "checkpoint", "Trainer.save_model"),
)


def plan(target: Any) -> Callable[[Instruments, str | None], None] | None:
    if not inherits_from(target, "transformers.trainer", "Trainer"):
        return None

    def time_trainer(instruments: Instruments, name: str | None) -> None:
        instruments.session.probe(Discovery).switch_on()
        if target.model is not None:
            instruments.model(target.model, name)

    return time_trainer


class Transformers(Probe):
    """Tells the steps apart where the Trainer takes several batches at once, or stops early."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._waits, self._hooks = session.probe(Waits), session.probe(TrainerHooks)
        self._discovery, self._layers = session.probe(Discovery), session.probe(Layers)
        self._waiting: list[tuple[OpenPass, Request]] = []

    def start(self) -> None:
        self.when_imported("transformers.trainer", self._patch)

    def _patch(self, module: Any) -> None:
        self.intercept(module.CallbackHandler, "on_epoch_end", self._end_epoch)
        for method in ("train", "evaluate", "predict"):
            self.intercept(module.Trainer, method, self._run)
        if hasattr(module.Trainer, "get_batch_samples"):
            self.intercept(module.Trainer, "get_batch_samples", self._gather)
            self.intercept(module.CallbackHandler, "on_substep_end", self._next_batch)

    def _run(self, original: Function, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        with contained("follow Transformers"):
            self._time_parts(trainer)
        return original(trainer, *args, **kwargs)

    def _time_parts(self, trainer: Any) -> None:
        hooks, model = self._hooks, trainer.model
        if not (self._discovery.is_on or model in self._layers.known):
            return
        for callback in hooks.unseen(trainer.callback_handler.callbacks):
            hooks.time_hooks(callback, ("on_",))
        for scheduler in hooks.unseen([trainer.lr_scheduler]):
            hooks.time(scheduler, "step")
        if hooks.unseen([model]):
            hooks.time(model, "zero_grad")
            # torch's own `train` is called for every layer, each of which would pay for the patch.
            if defining_class(type(model), "train") is not torch.nn.Module:
                hooks.time(model, "train")
        if hooks.unseen([trainer]):
            hooks.time(trainer.accelerator, "clip_grad_norm_", name="gradient clipping")
            for method, stage, name in _CHORES:
                # A subclass may do anything there: one generates in place of moving a batch.
                owner = defining_class(type(trainer), method)
                is_plain = stage != "call" or owner is None or owner.__name__ == "Trainer"
                hooks.time(trainer, method, stage, name if is_plain else None)

    def _gather(self, original: Function, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """To accumulate gradients, it takes all of an update's batches before it uses one."""
        if self._hooks.looks_at_each_step:
            with contained("follow Transformers"):
                self._time_parts(trainer)
        thread, gathered = self._waits.thread, list[tuple[OpenPass, Request]]()
        try:
            thread.gathered = gathered
            return original(trainer, *args, **kwargs)
        finally:
            thread.gathered, self._waiting = None, gathered[1:]

    def _next_batch(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if self._waiting:
            self._waits.turn_to(*self._waiting.pop(0))
        return result

    def _end_epoch(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        """It counts its batches, so it leaves an epoch without exhausting the loader."""
        self._waits.end_step()
        return original(*args, **kwargs)
