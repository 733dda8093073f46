"""Time the loading of each batch where it happens: in a worker, or inside the loop's wait."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from threading import get_ident
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from timepatch._capture import torch_internals
from timepatch._capture.probe import Probe, Starts
from timepatch._capture.session import Session
from timepatch._capture.stopwatch import Stopwatch
from timepatch._capture.tensors import tensors_in
from timepatch._faults import warn_of_fault
from timepatch._patching.patches import Patch
from timepatch._patching.proxies import unwrapped
from timepatch._recording import clock
from timepatch._recording.rows import Fetch

_QUICK = 10_000_000  # nanoseconds; reading CPU time would add noticeably to a shorter fetch


class Job(NamedTuple):
    """What whoever loads batches needs to know about a pass."""

    pass_key: int
    collate_site: int | None
    prebatched: bool  # the dataset yields whole batches
    loader: str | None = None  # its name, if it is profiled and not just followed


class _Thread(threading.local):
    """The batch that this thread is loading, or has loaded and not yet sent."""

    expected: tuple[Job, int] | None = None  # the job and task that it is about to load itself
    fetching = False  # a loader inside a dataset is that dataset's own business
    unsent: Fetch | None = None


class Fetching(Probe):
    """Notes each batch's loading time, size and CPU time, and times its collate function."""

    starts, in_workers = Starts.ALWAYS, True

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._worker_job: Job | None = None
        self._was_quick = False  # a worker's last batch
        self.thread = _Thread()

    def start(self) -> None:
        if (names := torch_internals.need("the loading of each batch")) is not None:
            self.keep(Patch(names.MapFetcher, "fetch", self._timed_by_index).apply())
            self.intercept(names.IterableFetcher, "fetch", self._fetch)

    def stop(self) -> None:
        clock.close_statistics()

    def work_on(self, job: Job | None) -> None:
        """This process is a worker, and loads batches for this pass from now on."""
        self._worker_job = job
        if job is not None:
            clock.keep_statistics_open()

    @property
    def worker_job(self) -> Job | None:
        return self._worker_job

    @property
    def job(self) -> Job | None:
        """The pass that this thread is loading a batch for. A worker does nothing else."""
        expected = self.thread.expected
        return self._worker_job or (expected[0] if expected else None)

    def fetch_with(self, take: Callable[[], Any], job: Job, task: int) -> Any:
        """Time a plain iterable's `next` as a fetch."""
        loop = self.session.thread
        try:
            loop.loading, self.thread.expected = True, (job, task)
            return self._fetch(lambda *_: take(), SimpleNamespace(collate_fn=None), None)
        finally:
            loop.loading, self.thread.expected = False, None

    def sending(self, message: Any) -> Fetch | None:
        """A worker's batch leaves as `(task, batch)`, which is where we learn its number."""
        fetch, self.thread.unsent = self.thread.unsent, None
        if fetch is not None and type(message) is tuple and message and type(message[0]) is int:
            self.session.journal.note(fetch._replace(task=message[0]))
            return fetch
        return None

    def _timed_by_index(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Between windows a quick batch takes a short way, without its CPU time and size."""
        thread, steps, journal = self.thread, self.session.steps, self.session.journal

        @functools.wraps(original)
        def fetch(fetcher: Any, index: Any) -> Any:
            expected = (self._worker_job, -1) if self._worker_job else thread.expected
            if expected is None or thread.fetching or not self.is_on:
                return original(fetcher, index)
            job, task = expected
            is_quick = self._was_quick if self._worker_job else not steps.reads_cpu_time
            is_usual = task and type(index) is list and fetcher.auto_collation
            if journal.times_samples or not (is_quick and is_usual):
                return self._fetch(original, fetcher, index)
            start = clock.now()
            try:
                thread.fetching = True
                batch = original(fetcher, index)
            finally:
                thread.fetching = False
            end = clock.now()
            fields = job.pass_key, task, start, end, get_ident(), True, len(index), None, None, None
            if self._worker_job:
                thread.unsent, self._was_quick = tuple.__new__(Fetch, fields), end - start < _QUICK
            else:
                journal.note(tuple.__new__(Fetch, fields))
            return batch

        return fetch

    def _fetch(self, original: Callable[..., Any], fetcher: Any, index: Any) -> Any:
        since, thread, session = clock.now(), self.thread, self.session
        expected = (self._worker_job, -1) if self._worker_job else thread.expected
        if expected is None or thread.fetching:
            return original(fetcher, index)
        (job, task), collate = expected, fetcher.collate_fn
        batch, made_batch, collated = None, False, None

        def timed_collate(samples: Any) -> Any:
            nonlocal collated
            if type(samples) is list:
                collated = len(samples)
            if job.collate_site is None or not session.journal.times_samples:
                return collate(samples)
            with Stopwatch(session, job.collate_site):
                return unwrapped(collate)(samples)

        usage = clock.usage() if self._worker_job or session.steps.reads_cpu_time else None
        start = clock.now()
        try:
            thread.fetching, fetcher.collate_fn = True, timed_collate
            batch = original(fetcher, index)
            made_batch = True
            return batch
        finally:
            end = clock.now()
            fetcher.collate_fn, thread.fetching = collate, False
            try:
                spent = usage and clock.spent(usage, clock.usage())
                samples = _samples(job, fetcher, index, collated, batch) if made_batch else None
                is_sent = made_batch and self._worker_job
                # One batch's size is enough to predict what workers would cost.
                is_sized = is_sent or (made_batch and task == 0)
                tensors, size = _contents(batch) if is_sized else (None, None)
                where = (job.pass_key, task, start, end, get_ident())
                fetch = Fetch(*where, made_batch, samples, tensors, size, spent)
                if self._worker_job:
                    thread.unsent, self._was_quick = fetch, end - start < _QUICK
                else:
                    session.journal.note(fetch)
            except Exception as error:
                warn_of_fault("record a batch", error)
            session.overhead += start - since + session.cost_of_entry + clock.now() - end


def _samples(job: Job, fetcher: Any, index: Any, collated: int | None, batch: Any) -> int | None:
    if job.prebatched:
        with torch_internals.plain_tensors(), contextlib.suppress(TypeError):
            first = next(tensors_in(batch), batch)
            return len(first) if not isinstance(first, (tuple, dict)) else None
        return None
    if fetcher.auto_collation:  # a stream's last batch may be shorter than was asked for
        return (
            collated if collated is not None else len(index) if hasattr(index, "__len__") else None
        )
    return _unbatched_samples(index, batch)


def _unbatched_samples(index: Any, item: Any) -> int | None:
    """With `batch_size=None`, an item may be one sample, or a batch that the dataset made."""
    with torch_internals.plain_tensors():
        if isinstance(index, (list, range)):
            return len(index)
        if isinstance(index, (torch.Tensor, np.ndarray)) and index.ndim == 1:
            return len(index)
        tensors = [tensor for tensor in tensors_in(item) if not tensor.is_nested]
        ranks = {tensor.ndim for tensor in tensors}
        if ranks and max(ranks) <= 1:  # nothing in it has a dimension to spare for a batch
            return 1
        # Inputs beside a vector with a label for each of them. Other tensors could be either.
        if len(ranks) > 1 and min(ranks) == 1 and len({len(tensor) for tensor in tensors}) == 1:
            return len(tensors[0])
    return None


def _contents(batch: Any) -> tuple[int, int | None]:
    with torch_internals.plain_tensors():
        tensors = list(tensors_in(batch))
        dense = all(t.layout is torch.strided and not t.is_nested for t in tensors)
        return len(tensors), sum(t.nbytes for t in tensors) if dense else None
