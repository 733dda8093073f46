"""One run of the job with some changes made, whoever drives its loop."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from timepatch._capture import torch_internals
from timepatch._patching.imports import ImportWatcher
from timepatch._patching.interrupts import uninterrupted
from timepatch._patching.patches import Patch, suspended
from timepatch._tune import inspection
from timepatch._tune.changes import in_order
from timepatch._tune.data_check.reader import Reader
from timepatch._tune.facts import Facts, LoaderInfo
from timepatch._tune.fingerprints import Fingerprinter
from timepatch._tune.internals import never_compiled
from timepatch._tune.live_job import LiveJob, stop_workers
from timepatch._tune.pace import Feed, Pace
from timepatch._tune.plan import Measurement, Plan


class Trial:
    """Follows the job's loader, models and backward passes. Its owner says when a step ends.

    `on_sight` is shown each model and optimizer before it first runs.
    """

    def __init__(self, plan: Plan, on_sight: Callable[[Any], None] = lambda found: None) -> None:
        self.live = LiveJob()
        self.pace = Pace(plan, self.live.synchronize)
        self.has_backward = False
        self.after_backward: Callable[[], None] = lambda: None
        self._plan, self._on_sight, self._changes = plan, on_sight, in_order(plan.changes)
        self._printer = Fingerprinter(self.live) if plan.takes_fingerprint else None
        self._reader = Reader(plan.reading, self.live) if plan.reading else None
        self._facts: Facts | None = None
        self._names: list[str] = []
        self._uses_autocast = False
        self._calls: Patch | None = None
        self._loader: LoaderInfo | None = plan.facts.loader if plan.facts else None
        self._changed_loaders: weakref.WeakSet[Any] = weakref.WeakSet()
        self._passes: weakref.WeakSet[_Pass] = weakref.WeakSet()
        self._latest_pass: _Pass | None = None  # kept, so that its workers can be stopped

    def start(self) -> None:
        live, imports = self.live, ImportWatcher()
        with uninterrupted():
            live.undo.callback(imports.close)
            self._follow_loaders(torch.utils.data)
            imports.when_imported("fastai.data.load", self._follow_loaders)
            live.intercept(torch.autograd, "backward", never_compiled(self._backward))
            self._calls = live.intercept(torch.nn.Module, "__call__", self._call_model)
            hook = register_optimizer_step_pre_hook(never_compiled(self._before_update))
            live.undo.enter_context(hook)
            for change in self._changes:
                change.at_start(live)
            if self._reader:
                self._reader.start()

    def close(self) -> None:
        with uninterrupted(), self.live.undo:
            self._stop_workers()

    def step_ended(self) -> bool:
        """Whether the run is over."""
        self.live.leave_forward()
        is_warming_up, is_over = self.pace.is_warming_up, self.pace.step_ended()
        if is_warming_up:
            if self._printer:
                with self.pace.paused():
                    self._printer.step_ended()
            if self.pace.steps == 1:
                self._after_first_step()
        return self._reader.step_ended() if self._reader else is_over

    def saw_output(self, output: Any) -> None:
        """It stands for the loss, in a job that has no backward pass."""
        if not self.has_backward:
            self._saw_loss(output)

    def _saw_loss(self, loss: Any) -> None:
        if self._printer and self.pace.is_warming_up:
            self.live.synchronize()
            with self.pace.paused():
                self._printer.loss(loss)

    def measurement(self) -> Measurement:
        began = self.pace.clock()
        self._stop_workers()
        if self._reader:
            return Measurement(reading=self._reader.reading)
        found = self.pace.measurement(stopping=self.pace.clock() - began)
        found.facts, found.fingerprint = self._facts, self._printer.taken if self._printer else None
        return found

    def _after_first_step(self) -> None:
        with self.pace.paused(), uninterrupted():
            if self._calls:
                self._calls.undo()
        # A forked script that can't reach its GPU may fall back on the CPU without a word.
        if (usual := self._plan.facts) and usual.device != self.live.device:
            raise RuntimeError(f"it ran on {self.live.device}, and at first on {usual.device}")
        for change in self._changes:
            change.after_first_step(self.live)
        if self._plan.is_first:
            with self.pace.paused():
                self._facts = inspection.describe(
                    self.live, self._names, self._loader, uses_autocast=self._uses_autocast
                )

    def _call_model(self, original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Sees the outermost calls of the first step, and is out of the way inside them."""
        if torch_internals.is_compiling():
            return original(module, *args, **kwargs)
        models = self.live.models
        if all(module is not known for known in models):
            self._on_sight(module)
            if next(module.parameters(), None) is not None:
                models.append(module)
                self.live.framework, self.live.trainer = inspection.running_framework()
                self._names += [inspection.name_of(module)] if self._plan.is_first else []
        self._uses_autocast |= any(map(torch.is_autocast_enabled, ("cpu", "cuda", "xpu")))
        # Accelerate enters autocast inside the call.
        self._uses_autocast |= "_original_forward" in vars(module)
        with suspended(lambda patch: patch is self._calls):
            return original(module, *args, **kwargs)

    def _before_update(self, optimizer: Any, *_: Any) -> None:
        if all(optimizer is not known for known in self.live.optimizers):
            self._on_sight(optimizer)
            self.live.optimizers.append(optimizer)

    def _backward(self, original: Any, tensors: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch_internals.in_backward():  # checkpointing runs one inside another
            return original(tensors, *args, **kwargs)
        self.live.leave_forward()
        self.has_backward = True
        self._saw_loss(tensors)
        result = original(tensors, *args, **kwargs)
        if self._printer and self.pace.is_warming_up:
            self.live.synchronize()
            with self.pace.paused():
                self._printer.after_backward()
        self.after_backward()
        return result

    def _follow_loaders(self, module: Any) -> None:
        self.live.intercept(module.DataLoader, "__iter__", self._begin_pass)

    def _begin_pass(self, original: Any, loader: Any) -> Any:
        # In the first run, the training loader is the last to give a batch before a step ends.
        is_undecided = self._plan.is_first and not self.pace.steps
        is_ours = self._loader is not None and inspection.key_of(loader) == self._loader.key
        if torch.utils.data.get_worker_info():
            return original(loader)
        if not (is_undecided or is_ours):
            return self._reader.other_pass(original(loader)) if self._reader else original(loader)
        settings = inspection.settings_of(loader)
        if loader not in self._changed_loaders:
            self._changed_loaders.add(loader)
            with uninterrupted():
                for change in self._changes:
                    change.on_loader(settings, self.live)
            if self._plan.shuffle_seed is not None:
                # Not `torch.manual_seed`: it also seeds devices whose state is not put back.
                torch.default_generator.manual_seed(self._plan.shuffle_seed)
        if self._reader:
            return self._reader.training_pass(original, loader)
        info = inspection.describe_loader(loader) if is_undecided else self._loader
        assert info is not None
        workers = settings.num_workers
        ahead = workers * (settings.prefetch_factor or 0)
        began, self._latest_pass = self.pace.clock(), None
        self._latest_pass = begun = _Pass(original(loader), info, self._take_batch)
        self._passes.add(begun)
        feed = Feed(workers, ahead, info.batches, settings.persistent_workers)
        self.pace.pass_began(feed, launch=self.pace.clock() - began)
        return begun

    def _take_batch(self, source: _Pass) -> Any:
        pace = self.pace
        began = pace.clock()
        try:
            while pace.to_discard:
                self._fingerprint_batch(next(source.iterator))
                pace.discarded()
                began = pace.clock()
            batch = next(source.iterator)
        except StopIteration:
            pace.pass_ended(pace.clock() - began)
            raise
        pace.batch_arrived(pace.clock() - began)
        if not pace.steps and self._plan.is_first:
            self._loader = source.info
        if pace.wants_batches:
            self._fingerprint_batch(batch)
        return batch

    def _fingerprint_batch(self, batch: Any) -> None:
        if self._printer:
            with self.pace.paused():
                self._printer.batch(batch)

    def _stop_workers(self) -> None:
        for one in list(self._passes):
            stop_workers(one.iterator)
        if self._reader:
            self._reader.close()
        self._latest_pass = None


class _Pass:
    """Stands for a loader's iterator."""

    def __init__(self, iterator: Any, info: LoaderInfo, take: Callable[[_Pass], Any]) -> None:
        self.iterator, self.info, self._take = iterator, info, take

    def __iter__(self) -> _Pass:
        return self

    def __next__(self) -> Any:
        return self._take(self)

    def __len__(self) -> int:
        return len(self.iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.iterator, name)
