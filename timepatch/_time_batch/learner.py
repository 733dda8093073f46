"""`time_batch` for a fastai Learner: its own `one_batch`, with only the callbacks that shape it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from timepatch._faults import contained
from timepatch._profile import profile
from timepatch._time_batch import dry_run
from timepatch._time_batch.batch_changes import ChangeFinder
from timepatch._time_batch.state import preserved
from timepatch._timings import Timings

_PART_OF_THE_COMPUTATION = {
    "AdaptiveGANSwitcher",
    "BnFreeze",
    "CastToTensor",
    "ChannelsLast",
    "FixedGANSwitcher",
    "GANTrainer",
    "GradientAccumulation",
    "GradientClip",
    "MixHandler",
    "MixedPrecision",
    "ModelResetter",
    "ModelToHalf",
    "NonNativeMixedPrecision",
    "RNNCallback",
    "RNNRegularizer",
    "Recorder",  # it logs only at the end of an epoch, and others read it
    "TrainEvalCallback",
}
# A change in place at any other time comes too late to matter, as when a picture is drawn.
_COMPUTING_EVENTS = ("before_batch", "after_pred", "after_loss", "before_backward", "__call__")
_REPORTING_EVENTS = ("after_step", "after_batch")
_WHY_LEFT_OUT = "time_batch runs only callbacks that it can see change the batch or the loss"


def time_learner(
    learner: Any, ds_type: str = "train", num_batch: int = 10, *, warmup: int = 2
) -> Timings:
    step_range = dry_run.step_range(num_batch, warmup)
    if ds_type not in ("train", "valid"):
        raise ValueError(f"ds_type must be 'train' or 'valid', not {ds_type!r}")
    training = ds_type == "train"
    if not training and len(learner.dls.loaders) < 2:
        raise ValueError("this Learner has no validation loader")
    loader = learner.dls[0 if training else 1]
    with preserved(learner, loader):
        step, left_out = begin_fit(learner, loader, sum(step_range.values()), training=training)
        recorder = profile(learner, **step_range)
        for callback in left_out:
            if not type(callback).__module__.startswith("fastai."):
                recorder._session.not_measured[type(callback).__name__] = _WHY_LEFT_OUT
        return dry_run.run(recorder, lambda: loader, step, **step_range)


def begin_fit(
    learner: Any, loader: Any, batches: int, *, training: bool
) -> tuple[Callable[[Any], object], list[Any]]:
    """The step to give each batch to, and the callbacks that it leaves out.

    This changes the Learner and the gradient mode, so call it where both are `preserved`.
    """
    torch.set_grad_enabled(training)
    left_out = [one for one in learner.cbs if not _shapes_the_batch(learner, one)]
    learner.cbs = learner.cbs.filter(lambda callback: callback not in left_out)
    for callback in learner.cbs:
        _silence_reporting(learner, callback)
    learner.logger, learner.create_mbar = lambda *args, **kwargs: None, False
    if not learner.opt:
        learner.create_opt()
    if learner.wd is not None:
        learner.opt.set_hypers(wd=learner.wd)
    learner.opt.set_hypers(lr=learner.lr)
    learner.n_epoch, learner.epoch, learner.n_iter, learner.dl = 1, 0, batches, loader
    learner(["before_fit", "before_epoch", "before_train" if training else "before_validate"])
    numbers = itertools.count()
    return lambda batch: learner.one_batch(next(numbers), batch), left_out


def _shapes_the_batch(learner: Any, callback: Any) -> bool:
    """Whether it is part of the computation. Any other callback may log or write files."""
    if any(cls.__name__ in _PART_OF_THE_COMPUTATION for cls in _fastai_classes(callback)):
        return True
    return _changes_batch(learner, callback, _users_attributes(callback))


def _silence_reporting(learner: Any, callback: Any) -> None:
    """Once the work of a batch is done, a user's callback can only be reporting on it."""
    for event in _REPORTING_EVENTS:
        if event in _users_attributes(callback) and not _changes_batch(learner, callback, [event]):
            inherited = getattr(_fastai_classes(callback)[0], event, lambda callback: None)
            setattr(callback, event, functools.partial(inherited, callback))


def _changes_batch(learner: Any, callback: Any, methods: list[str]) -> bool:
    with contained(f"read the code of {type(callback).__name__}"):
        finder = ChangeFinder(learner, callback)
        computing = [name for name in methods if name in _COMPUTING_EVENTS]
        return finder.assigns_batch(methods) or finder.changes_in_place(computing)
    return False


def _fastai_classes(callback: Any) -> list[type]:
    """Those of its classes that are not the user's, nearest first."""
    return [
        cls
        for cls in type(callback).__mro__
        if cls is object or cls.__module__.startswith(("fastai.", "fastcore."))
    ]


def _users_attributes(callback: Any) -> list[str]:
    """The names that the user's classes define, and those set on the callback itself."""
    classes = [cls for cls in type(callback).__mro__ if cls not in _fastai_classes(callback)]
    return list(dict.fromkeys(name for owner in (*classes, callback) for name in vars(owner)))
