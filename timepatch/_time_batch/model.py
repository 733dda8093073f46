"""`time_batch` for plain PyTorch."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from timepatch._capture import torch_internals
from timepatch._capture.compiler_internals import hide_from_compiler
from timepatch._capture.discovery import parts
from timepatch._capture.discovery.discovery import Discovery
from timepatch._capture.discovery.instruments import Instruments
from timepatch._capture.methods.wrappers import Receivers, timed
from timepatch._capture.probe import Observer
from timepatch._capture.session import Session
from timepatch._frameworks import fastai
from timepatch._profile import start
from timepatch._time_batch import dry_run
from timepatch._time_batch.state import State, preserved
from timepatch._timings import Timings


def time_model(
    model: torch.nn.Module,
    loader: Iterable[Any] | None = None,
    *,
    loss_fn: Callable[..., Any] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    step_fn: Callable[[Any], object] | None = None,
    num_batch: int = 10,
    warmup: int = 2,
) -> Timings:
    step_range = dry_run.step_range(num_batch, warmup)
    batches = checked_batches(loader, loss_fn, optimizer, step_fn)
    loaders = _loaders_behind(batches)

    def instrument(instruments: Instruments) -> None:
        instruments.named_model(model)
        for each in loaders:
            instruments.loader(each)
        if not loaders:
            instruments.watch(batches, None)
        if loss_fn is not None:
            instruments.loss(loss_fn)
        if optimizer is not None:
            instruments.optimizer(optimizer)
        if step_fn is not None:
            _Remembering(instruments.session, state).switch_on()
            instruments.session.probe(Discovery).switch_on()

    with (
        preserved_job(model, batches, loss_fn, optimizer, step_fn) as state,
        # A `step_fn` may use an optimizer that we were not given.
        register_optimizer_step_pre_hook(lambda optimizer, *_: state.remember(optimizer)),
        start(instrument, operators=True, **step_range) as recorder,
    ):
        if step_fn is None:
            session = recorder._session
            site = session.site_named("to_device", "to_device")
            move = timed(mover(model), Receivers(site), session.journal)
            set_mode(model, training=loss_fn is not None)
            step_fn = functools.partial(take_step, model, loss_fn, optimizer, move)
        follow = functools.partial(dry_run.followed, recorder, batches)
        new_pass = (lambda: batches) if loaders else follow
        return dry_run.run(recorder, new_pass, step_fn, **step_range)


@contextlib.contextmanager
def preserved_job(
    model: Any, batches: Any, loss_fn: Any, optimizer: Any, step_fn: Any
) -> Iterator[State]:
    with preserved(model, loss_fn, optimizer, *_loaders_behind(batches)) as state:
        state.remember_sources(batches)
        state.remember_step(step_fn)
        yield state


class _Remembering(Observer):
    """Keeps the state of each model that a `step_fn` turns out to use."""

    def __init__(self, session: Session, state: State) -> None:
        super().__init__(session)
        self._state = state
        hide_from_compiler(self.new_model.__code__)

    def new_model(self, module: Any) -> None:
        # Inside a compiled step, an older compiler would go on to compile our walk.
        watching = torch_internals.set_frame_compiler(None)
        try:
            self._state.remember(module)
        finally:
            torch_internals.set_frame_compiler(watching)


def _loaders_behind(batches: Any) -> list[Any]:
    """The loader itself, or those that a wrapper such as a progress bar holds."""
    if fastai.is_loader(batches):
        return [batches]
    return [held for held in parts.attributes(batches).values() if fastai.is_loader(held)]


def checked_batches(loader: Any, loss_fn: Any, optimizer: Any, step_fn: Any) -> Iterable[Any]:
    iterable = isinstance(loader, Iterable) or hasattr(loader, "__getitem__")
    is_one_batch = type(loader) is tuple and [*map(torch.is_tensor, loader)] == [True, True]
    if not iterable or is_one_batch or isinstance(loader, (str, dict, torch.Tensor)):
        raise TypeError(
            f"time_batch(model, loader) needs an iterable of batches, not {type(loader).__name__}; "
            "for one batch, pass [(input, target)]"
        )
    for name, value in (("loss_fn", loss_fn), ("step_fn", step_fn)):
        if value is not None and (not callable(value) or isinstance(value, type)):
            raise TypeError(f"{name} must be a function or a module's instance, not {value!r}")
    if optimizer is not None and (isinstance(optimizer, type) or not hasattr(optimizer, "step")):
        raise TypeError(f"optimizer must be an optimizer's instance, not {optimizer!r}")
    if optimizer is not None and loss_fn is None and step_fn is None:
        raise ValueError("an optimizer needs gradients: pass loss_fn, or your own step_fn")
    return loader  # type: ignore[no-any-return]


def set_mode(model: torch.nn.Module, *, training: bool) -> None:
    if not (training and model.training):  # a model in training may have parts frozen on purpose
        model.train(training)


def take_step(model: Any, loss_fn: Any, optimizer: Any, move: Any, batch: Any) -> None:
    fields = tuple(batch) if isinstance(batch, (tuple, list)) else (batch,)
    if isinstance(batch, dict) or len(fields) not in ((1, 2) if loss_fn is None else (2,)):
        shape = f"{len(fields)} items" if len(fields) > 1 else f"a {type(batch).__name__}"
        raise TypeError(
            f"a batch must be (input, target), but this is {shape}; pass step_fn(batch)"
        )
    inputs, *target = move(fields)
    if loss_fn is None:
        with torch.no_grad():
            model(inputs)
        return

    def closure() -> Any:
        model.zero_grad()
        loss = loss_fn(model(inputs), *target)
        loss.backward()
        return loss

    with torch.enable_grad():
        if isinstance(optimizer, torch.optim.LBFGS):
            optimizer.step(closure)
        else:
            closure()
            if optimizer is not None:
                optimizer.step()


def mover(model: torch.nn.Module) -> Callable[[Any], Any]:
    first = next(itertools.chain(model.parameters(), model.buffers()), None)

    def move(batch: Any) -> Any:
        if isinstance(batch, torch.Tensor):
            return batch if first is None else batch.to(first.device)
        if type(batch) in (list, tuple):
            return type(batch)(map(move, batch))
        return {key: move(item) for key, item in batch.items()} if type(batch) is dict else batch

    return move
