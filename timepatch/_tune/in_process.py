"""`tune` for a model or a Learner in this process, which is put back after every run."""

from __future__ import annotations

import contextlib
import functools
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from timepatch._faults import contained
from timepatch._frameworks.fastai import is_learner
from timepatch._recording.liveness import descendants
from timepatch._recording.rank import current_rank
from timepatch._time_batch import model as plain_steps
from timepatch._time_batch.learner import begin_fit, time_learner
from timepatch._time_batch.state import NOT_RESTORED, State, preserved
from timepatch._timings import Timings
from timepatch._tune import internals
from timepatch._tune.plan import CannotTune, Measurement, Plan, cut_short_after, reason
from timepatch._tune.progress import progress
from timepatch._tune.search import Search, check
from timepatch._tune.time_limit import CutShort, end_processes_since, time_limit
from timepatch._tune.trial import Trial
from timepatch._tune.trials import Trials

_RECORDED_STEPS = (3, 30)  # at least and at most
_RECORDED_WINDOWS = 2
_RECORDING_SHARE = 0.3  # of the time limit

_MOST_BATCHES = 1_000_000  # a Learner is told how long its epoch is

Step = Callable[[Any], object]


def tune(
    model: Any = None,
    loader: Iterable[Any] | None = None,
    *,
    loss_fn: Callable[..., Any] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    step_fn: Step | None = None,
    seconds: float = 60,
    allow: str = "rounding",
    learner: Any = None,
) -> Trials:
    """Try changes that might make training faster, and hand back those that did.

    It takes a fastai Learner, or a model with its loader and the rest as `time_batch` does.
    Everything is restored, and printing the result gives the lines to paste.

    Args:
        seconds: how long it may take. On Ctrl-C it gives what it has.
        allow: the most that a chosen change may do to the results: "identical", "rounding"
            (float32 noise, or another random stream) or "precision" (fewer bits).
    """
    check(seconds, allow)
    if current_rank().world_size > 1:
        raise ValueError("tune() can't keep several ranks in step; tune the job as one process")
    job = job_for(model if learner is None else learner, loader, loss_fn, optimizer, step_fn)
    with warnings.catch_warnings(), internals.compiler_restored(), progress() as show:
        warnings.filterwarnings("ignore", module=r"torch\.")  # about settings that are only tried
        with job as repeatable:
            try:
                return Search(repeatable, float(seconds), allow, show).run()
            except CannotTune as error:
                raise ValueError(f"tune() could not measure the unchanged job: {error}") from None


def job_for(
    subject: Any,
    loader: Any = None,
    loss_fn: Any = None,
    optimizer: Any = None,
    step_fn: Any = None,
) -> contextlib.AbstractContextManager[InProcessJob]:
    """Leaving the block restores the state of training."""
    if is_learner(subject):
        if any(given is not None for given in (loader, loss_fn, optimizer, step_fn)):
            raise TypeError("tune(learner) takes its loader, loss and optimizer from the Learner")
        return _learner_job(subject)
    if not isinstance(subject, torch.nn.Module):
        raise TypeError(
            "tune() takes a fastai Learner, or a torch.nn.Module and its loader, not a "
            f"{type(subject).__name__}. For a Trainer, run `timepatch tune script.py`"
        )
    try:
        batches = plain_steps.checked_batches(loader, loss_fn, optimizer, step_fn)
    except TypeError as error:
        raise TypeError(str(error).replace("time_batch(", "tune(")) from None
    if isinstance(batches, Iterator):
        raise TypeError(
            f"tune() reads the same batches many times, and a {type(batches).__name__} is used up; "
            "pass the loader itself, or a list of batches"
        )
    return _model_job(subject, batches, loss_fn, optimizer, step_fn)


@contextlib.contextmanager
def _model_job(
    model: Any, batches: Any, loss_fn: Any, optimizer: Any, step_fn: Any
) -> Iterator[InProcessJob]:
    def new_step(trial: Trial) -> Step:
        if step_fn is not None:
            return lambda batch: trial.saw_output(step_fn(batch))
        plain_steps.set_mode(model, training=loss_fn is not None)
        forward = model if loss_fn is not None else lambda x: trial.saw_output(model(x))
        move = plain_steps.mover(model)
        return functools.partial(plain_steps.take_step, forward, loss_fn, optimizer, move)

    parts = {"loss_fn": loss_fn, "optimizer": optimizer, "step_fn": step_fn}
    record = functools.partial(plain_steps.time_model, model, batches, **parts)
    with plain_steps.preserved_job(model, batches, **parts) as state:
        yield InProcessJob(state, batches, new_step, record)


@contextlib.contextmanager
def _learner_job(learner: Any) -> Iterator[InProcessJob]:
    loader = learner.dls[0]

    def new_step(trial: Trial) -> Step:
        return begin_fit(learner, loader, _MOST_BATCHES, training=True)[0]

    with preserved(learner, loader) as state:
        yield InProcessJob(state, loader, new_step, functools.partial(time_learner, learner))


@dataclass
class InProcessJob:
    """Runs a plan with the steps that `time_batch` takes, and puts the training state back."""

    state: State
    batches: Iterable[Any]
    new_step: Callable[[Trial], Step]  # called as each run begins
    time_batch: Callable[..., Timings]  # given `num_batch`
    restarts = is_isolated = False

    def survey(self, plan: Plan) -> tuple[Measurement, Timings | None]:
        began, found = time.monotonic(), self.run(plan)
        if found.step_time is None:
            return found, None
        least, most = _RECORDED_STEPS
        steps = min(max(int(_RECORDED_WINDOWS * plan.window / found.step_time), least), most)
        limit = min(_RECORDING_SHARE * plan.limit, plan.limit - (time.monotonic() - began))
        if (steps + 1) * found.step_time > limit:
            return found, None
        before = descendants(psutil.Process())
        try:
            with contained("record the unchanged job"), time_limit(2 * limit):
                with warnings.catch_warnings():
                    # It is said once, when all trials are over.
                    warnings.filterwarnings("ignore", f"timepatch: {NOT_RESTORED} ")
                    timings = self.time_batch(num_batch=steps)
                return found, timings
        except CutShort:
            end_processes_since(before)
        finally:
            self.state.rewind()
        return found, None

    def run(self, plan: Plan) -> Measurement:
        trial, before = Trial(plan, self.state.remember), descendants(psutil.Process())
        try:
            with time_limit(plan.limit):
                trial.start()
                self._train(trial, time.monotonic() + plan.limit)
                return trial.measurement()
        except (CutShort, KeyboardInterrupt) as error:
            end_processes_since(before)
            with contained("reset the compiler"):
                internals.forget_unfinished_kernels()
            if isinstance(error, KeyboardInterrupt):
                raise
            return Measurement(failure=cut_short_after(plan))
        except Exception as error:
            if not plan.changes and not plan.reading:
                raise
            failure = reason(error)
        finally:
            try:
                trial.close()
            finally:
                self.state.rewind()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        return Measurement(failure=failure)

    def _train(self, trial: Trial, deadline: float) -> None:
        step = self.new_step(trial)
        while True:
            done = trial.pace.steps
            for batch in self.batches:
                step(batch)
                if trial.step_ended():
                    return
                if time.monotonic() > deadline:  # no signal reaches any but the main thread
                    raise CutShort
                if trial.pace.awaits_an_epoch:
                    break
            if trial.pace.steps == done:
                return
