"""Lightning calls `training_step` instead of the model, and runs it inside the optimizer's step."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from timepatch._capture.discovery.discovery import Discovery
from timepatch._capture.discovery.instruments import Instruments
from timepatch._capture.loader.read_ahead import AheadReader
from timepatch._capture.loader.waits import Waits
from timepatch._capture.methods.timers import Scope
from timepatch._capture.model.layers import Layers
from timepatch._capture.probe import Probe
from timepatch._capture.session import Session
from timepatch._faults import contained
from timepatch._frameworks.hooks import TrainerHooks
from timepatch._frameworks.imported import inherits_from
from timepatch._patching.identity import IdentityMap
from timepatch._patching.lookup import defining_class
from timepatch._recording import clock

Function = Callable[..., Any]

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_LOADER_NAMES = {"sanity_check": "valid", "validate": "valid"}
_STEPS = ("training_step", "validation_step", "test_step", "predict_step")
# Lightning counts its batches, so it leaves a loop without exhausting the loader.
_AFTER_A_LOOP = (
    "on_train_epoch_end",
    "on_validation_start",
    "on_validation_epoch_end",
    "on_test_epoch_end",
    "on_predict_epoch_end",
)
# The trainer's parts are looked over at all other hooks, and in a window as each batch starts.
_WITHIN_A_STEP = re.compile("on_before_|on_after_|_batch_")
# What the trainer does for each batch: which of its parts, which method, and the name of its row.
_CHORES = (
    ("strategy", "batch_to_device", "moving the batch"),
    ("precision_plugin", "clip_grad_by_norm", "gradient clipping"),
    ("precision_plugin", "clip_grad_by_value", "gradient clipping"),
    ("_logger_connector", "on_batch_end", "gathering logged values"),
    ("_logger_connector", "update_train_step_metrics", "sending logged values"),
    ("_logger_connector", "update_eval_step_metrics", "sending logged values"),
)


def plan(target: Any) -> Callable[[Instruments, str | None], None] | None:
    """A Trainer gets its model and data only in `fit`, so they are discovered."""
    if any(inherits_from(target, f"{package}.trainer.trainer", "Trainer") for package in _PACKAGES):
        return lambda instruments, name: instruments.session.probe(Discovery).switch_on()
    return None


class Lightning(Probe):
    """Times a LightningModule's steps as its forward passes, and follows its data fetchers."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._instruments, self._discovery = session.probe(Instruments), session.probe(Discovery)
        self._layers, self._waits = session.probe(Layers), session.probe(Waits)
        self._readers: IdentityMap[AheadReader] = IdentityMap()
        self._purposes: IdentityMap[str] = IdentityMap()
        self._closures: list[type] = []
        self._hooks = session.probe(TrainerHooks)
        self._fetched_at: int | None = None

    def start(self) -> None:
        for package in _PACKAGES:
            self.when_imported(f"{package}.trainer.call", self._patch_hooks)
            self.when_imported(f"{package}.loops.utilities", self._patch_choice_of_fetcher)
            self.when_imported(f"{package}.loops.fetchers", self._patch_fetcher)
            self.when_imported(f"{package}.loops.optimization.automatic", self._patch_closure)
            self.when_imported(f"{package}.loops.training_epoch_loop", self._patch_loop)

    def _patch_loop(self, module: Any) -> None:
        self.intercept(module._TrainingEpochLoop, "advance", self._advance)

    def _patch_hooks(self, module: Any) -> None:
        self.intercept(module, "_call_callback_hooks", self._hook)

    def _patch_choice_of_fetcher(self, module: Any) -> None:
        self.intercept(module, "_select_data_fetcher", self._note_purpose)

    def _patch_fetcher(self, module: Any) -> None:
        self.intercept(module._PrefetchDataFetcher, "__iter__", self._begin)
        self.intercept(module._PrefetchDataFetcher, "__next__", self._next)

    def _patch_closure(self, module: Any) -> None:
        self._closures.append(module.Closure)

    def _hook(self, original: Function, trainer: Any, hook: str, /, *args: Any, **kw: Any) -> Any:
        with contained("follow Lightning"):
            if hook in _AFTER_A_LOOP:
                self._waits.end_step()
            if starts_batch := hook.endswith("_batch_start"):
                self._time_module(trainer.lightning_module)
            if (starts_batch and self._hooks.looks_at_each_step) or not _WITHIN_A_STEP.search(hook):
                self._time_parts(trainer)
        return original(trainer, hook, *args, **kw)

    def _advance(self, original: Function, loop: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Its row starts once the batch has come, since the wait for that begins the step."""
        self._fetched_at, session = None, self.session
        try:
            return original(loop, *args, **kwargs)
        finally:
            with contained("follow Lightning"):
                if self._fetched_at and loop.trainer.lightning_module in self._layers.known:
                    site = session.site_named("Lightning's loop", "call")
                    session.journal.write(site, self._fetched_at, clock.now())

    def _time_module(self, module: Any) -> None:
        instruments, cls = self._instruments, type(module)
        is_timed = module in self._layers.known
        if not (is_timed or self._discovery.is_on) or instruments.timer_of(module, _STEPS[0]):
            return
        if not is_timed:
            instruments.model(module)
        root = instruments.name_of_model(module)
        for step in _STEPS:
            if defining_class(cls, step) is not None:
                instruments.method(module, step, f"{root}.{step}", "forward")
        # As the optimizer's child, all that Lightning does around a step stays out of its time.
        for closure in self._closures:
            instruments.method(closure, "__call__", "Closure.__call__", "call", Scope.CLASS)

    def _time_parts(self, trainer: Any) -> None:
        hooks, module = self._hooks, trainer.lightning_module
        if not (self._discovery.is_on or module in self._layers.known):
            return
        for part in hooks.unseen([*trainer.callbacks, trainer.datamodule]):
            hooks.time_hooks(part, ("on_", "setup", "teardown"))
        for logger in hooks.unseen(trainer.loggers):
            hooks.time_hooks(logger, ("log_", "save", "finalize", "after_save_checkpoint"))
        for optimizer in hooks.unseen(trainer.optimizers):
            hooks.time(optimizer, "zero_grad")
        for scheduler in hooks.unseen(config.scheduler for config in trainer.lr_scheduler_configs):
            hooks.time(scheduler, "step")
        if hooks.unseen([module]):
            hooks.time_hooks(module, ("on_",))
            hooks.time(module, "log", "callback")
        if hooks.unseen([trainer]):
            hooks.time(trainer, "save_checkpoint", "checkpoint")
            for part, method, name in _CHORES:
                hooks.time(getattr(trainer, part, None), method, name=name)

    def _note_purpose(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        fetcher = original(*args, **kwargs)
        with contained("follow Lightning"):
            self._purposes[fetcher] = _LOADER_NAMES.get(args[1].value, args[1].value)
        return fetcher

    def _name_loaders(self, fetcher: Any) -> None:
        """By first use, the sanity check would make validation the first loader."""
        for loader in fetcher.combined_loader.flattened:
            if self._discovery.is_on and isinstance(loader, DataLoader):
                self._instruments.loader(loader, self._purposes.get(fetcher))

    def _begin(self, original: Function, fetcher: Any) -> Any:
        """With no length to count up to, the fetcher reads ahead to learn which batch is last."""
        with contained("follow Lightning"):
            self._name_loaders(fetcher)
        if (earlier := self._readers.get(fetcher)) is not None:
            earlier.close()
        reader = AheadReader(self._waits)
        result = reader.fill(lambda: original(fetcher))
        if fetcher.batches:
            self._readers[fetcher] = reader
        else:
            self._readers.discard(fetcher)
        return result

    def _next(self, original: Function, fetcher: Any) -> Any:
        reader = self._readers.get(fetcher)
        batch = original(fetcher) if reader is None else reader.next(lambda: original(fetcher))
        self._fetched_at = clock.now()
        return batch
