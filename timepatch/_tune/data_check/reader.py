"""One run that reads the training loader and times nothing, whoever drives its loop."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from timepatch._capture.loader import dataset_state
from timepatch._capture.loader.generators import Generator
from timepatch._capture.loader.loader_internals import NEXT_INDICES
from timepatch._capture.torch_internals import dataset_of
from timepatch._tune import inspection
from timepatch._tune.data_check import internals
from timepatch._tune.data_check.fetching import Described, WorkerStart, seed_fetchers
from timepatch._tune.data_check.generators import (
    generators,
    own_generators,
    replace_entropy,
    seed_all,
    seeded,
)
from timepatch._tune.data_check.readings import COMPARED_EPOCHS, Epoch, LoaderOutput, ReadingPlan
from timepatch._tune.data_check.variables import variables
from timepatch._tune.live_job import LiveJob, stop_workers

_FOR_THE_LOOP = 3  # batches of each pass, so that what its steps tell the dataset is seen
_LEAST_BATCHES, _MOST_BATCHES = 4, 64  # of a pass; the latter is several for each worker
_MOST_IDLE_STEPS = 10  # with no batch from the loader; then the loop is not coming back to it
_ORDERING = ("sampler", "batch_sampler", "generator", "rng")  # the last is fastai's


class Reader:
    """The loop trains on the first batches of each pass, and more are read without training."""

    def __init__(self, plan: ReadingPlan, live: LiveJob) -> None:
        self.reading = LoaderOutput()
        self._plan, self._live, self._pid = plan, live, os.getpid()
        self._prepared: weakref.WeakSet[Any] = weakref.WeakSet()
        self._dataset: Any = None  # as torch's iterator has it
        self._iterator: Any = None  # of the pass that is being read
        self._drawing: Any = None  # torch's own iterator in that pass, which fastai's hides
        self._begun: weakref.WeakSet[Any] = weakref.WeakSet()
        self._epoch = Epoch()
        self._outlines: dataset_state.Outlines = {}
        self._ordering: dict[str, Generator] = {}
        self._drawn = self._most_batches = self._idle_steps = 0
        self._until = float("inf")  # when the later epochs have had their time
        self._has_trained = self._is_done = False

    def start(self) -> None:
        live = self._live
        replace_entropy(live)
        seed_fetchers(live, lambda one: one is self._dataset, is_whole=self._plan.is_whole)
        live.intercept(internals.ITERATOR, NEXT_INDICES, self._next_indices)
        live.intercept(internals.ITERATOR, "__next__", self._next_batch)

    def step_ended(self) -> bool:
        """Whether the run is over."""
        self._has_trained = True
        self._idle_steps += 1
        return self._is_done or (bool(self.reading.epochs) and self._idle_steps > _MOST_IDLE_STEPS)

    def other_pass(self, iterator: Any) -> Any:
        """Evaluation between epochs is cut short too."""
        is_between = self._plan.ends_passes and self.reading.epochs and self._iterator is None
        return itertools.islice(iterator, _FOR_THE_LOOP) if is_between else iterator

    def training_pass(self, begin: Callable[[Any], Any], loader: Any) -> Iterator[Any]:
        settings = inspection.settings_of(loader)
        if loader not in self._prepared:
            self._prepared.add(loader)
            start = WorkerStart(settings.worker_init_fn, self._plan.is_whole)
            self._live.set(settings, "worker_init_fn", start)
        self._dataset = settings.dataset
        with contextlib.suppress(TypeError, NotImplementedError):
            self.reading.length = len(loader.dataset)
        self._begin(begin, loader)
        return self._batches_for_the_loop(begin, loader, self._iterator)

    def close(self) -> None:
        for iterator in list(self._begun):
            stop_workers(iterator)

    def _begin(self, begin: Callable[[Any], Any], loader: Any) -> None:
        number = len(self.reading.epochs)
        self._epoch, self._drawn = Epoch(), 0
        self._most_batches = _MOST_BATCHES if number < COMPARED_EPOCHS else _FOR_THE_LOOP
        self._epoch.set_by_the_loop = self._changes(loader)
        ordering = {name: vars(loader).get(name) for name in _ORDERING}
        # A sampler holds the dataset, whose own generators must go on as they really would.
        own = own_generators({"dataset": loader.dataset})
        self.reading.own_generators = list(own)
        sources = {id(one.source) for one in own.values()}
        self._ordering = {
            name: one for name, one in generators(ordering).items() if id(one.source) not in sources
        }
        seed_all(self._ordering, number)
        with self._watching_files(loader):
            self._iterator = begin(loader)
        self._begun.add(self._iterator)
        self._epoch.set_by_reading = self._changes(loader)

    def _batches_for_the_loop(
        self, begin: Callable[[Any], Any], loader: Any, iterator: Any
    ) -> Iterator[Any]:
        batches, held = self._epoch.batches, self._read(loader, iterator)
        self._epoch.set_by_reading += self._changes(loader)
        # A Trainer that knows the length never asks for more than that.
        while held and len(batches) != inspection.length_of(loader):
            if self._has_trained and len(batches) >= _FOR_THE_LOOP:
                break
            yield held[0]
            held = self._read(loader, iterator)
        if not self._has_trained:  # it is no epoch: the script may be working out a mean
            yield from held
            return
        self._read_on(loader, iterator)
        if not self._plan.ends_passes and not self._is_done:
            self._begin(begin, loader)
            self._read_on(loader, self._iterator)
        yield from held
        while held and self._is_done:  # until the step ends, which may take many batches
            yield held[0]

    def _read_on(self, loader: Any, iterator: Any) -> None:
        """The rest of what is wanted of this epoch."""
        plan, epoch, epochs = self._plan, self._epoch, self.reading.epochs
        if len(epochs) < COMPARED_EPOCHS:
            by_steps = self._changes(loader)
            epoch.set_by_the_loop += by_steps if inspection.settings_of(loader).num_workers else []
            is_too_long = plan.is_whole and epochs and not epochs[0].is_whole
            until = time.monotonic() + (0.0 if is_too_long else plan.seconds[len(epochs)])
            while len(epoch.batches) < _LEAST_BATCHES or time.monotonic() < until:
                if not self._read(loader, iterator):
                    break
            epoch.set_by_reading += self._changes(loader)
        # A sampler may keep count, so each run draws as much from it, however much it loaded.
        with contextlib.suppress(StopIteration):
            while self._drawing is not None:
                getattr(self._drawing, NEXT_INDICES)()
        self._drawing = None
        epochs.append(epoch)
        if len(epochs) == COMPARED_EPOCHS:
            self._until = time.monotonic() + plan.later_seconds
        self._is_done, self._iterator = time.monotonic() >= self._until, None
        if not inspection.settings_of(loader).persistent_workers:
            stop_workers(iterator)
        seed_all(generators({}), -len(epochs))  # for what the script draws between epochs

    def _read(self, loader: Any, iterator: Any) -> list[Any]:
        """The next batch, if there is one."""
        with self._watching_files(loader), _one_thread():
            batches = list(itertools.islice(iterator, 1))
        self._epoch.is_whole = not batches and self._plan.is_whole
        self._idle_steps = 0
        return batches

    def _changes(self, loader: Any) -> list[str]:
        """The name of a variable that loading reads, if one was set since the last look."""
        found = variables({"dataset": loader.dataset, "collate_fn": vars(loader).get("collate_fn")})
        changed = dataset_state.first_changed(found, self._outlines)
        self._outlines = dataset_state.outlines(found)
        return [] if changed is None else [changed.where]

    @contextlib.contextmanager
    def _watching_files(self, loader: Any) -> Iterator[None]:
        """This process only waits for its workers, so it is they who move its files."""
        has_workers = inspection.settings_of(loader).num_workers > 0
        positions = dataset_state.positions(dataset_state.open_descriptors() if has_workers else ())
        yield
        self.reading.shares_a_file |= bool(dataset_state.moved(positions))

    def _next_indices(self, original: Any, iterator: Any) -> Any:
        """The same in every run, however far ahead they are drawn."""
        is_ours = os.getpid() == self._pid and dataset_of(iterator) is self._dataset
        if self._plan.is_whole or not is_ours:
            return original(iterator)
        if self._has_trained and self._drawn >= self._most_batches:
            raise StopIteration
        self._drawn, self._drawing = self._drawn + 1, iterator
        with seeded(self._ordering, len(self.reading.epochs) * _MOST_BATCHES + self._drawn, set()):
            return original(iterator)

    def _next_batch(self, original: Any, iterator: Any) -> Any:
        found = original(iterator)
        if not isinstance(found, Described):
            return found
        self._epoch.batches.append(found.about)
        return found.batch


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """As a worker has. Several may round a transform's sums differently."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
