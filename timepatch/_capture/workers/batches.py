"""Measure what moving a batch from a worker to the main process takes, at both ends."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable
from multiprocessing import queues
from typing import Any

from timepatch._capture.loader import loader_internals
from timepatch._capture.loader.fetching import Fetching, Job
from timepatch._capture.probe import Probe, Starts
from timepatch._capture.session import Session
from timepatch._patching.identity import IdentityMap
from timepatch._patching.patches import Patch
from timepatch._recording import clock
from timepatch._recording.loader_events import RECEIVING, SENDING, WORKER_READY
from timepatch._recording.rows import Event

# A mean is all that is needed, so after a pass's first batches only a sample is noted.
_ALL_NOTED = 16  # batches
_THEN_ONE_EVERY = 100_000_000  # nanoseconds


class _Sample:
    """Chooses which batches of one pass are noted."""

    def __init__(self, job: Job) -> None:
        self.job, self._seen, self._due = job, 0, 0

    def takes_next(self) -> bool:
        self._seen += 1
        if self._seen > _ALL_NOTED and clock.now() < self._due:
            return False
        self._due = clock.now() + _THEN_ONE_EVERY
        return True


class _Thread(threading.local):
    """Lets a batch's receipt be timed until it has been pinned."""

    pinning_since: int | None = None  # when the batch that torch's pinning thread holds arrived


class BatchTransfers(Probe):
    """Also notes when a new worker is ready for work."""

    starts, in_workers = Starts.ON_DEMAND, True

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._fetching = session.probe(Fetching)
        self._received: IdentityMap[_Sample] = IdentityMap()  # by queue
        self._sent: _Sample | None = None
        self._is_ready = False
        self._thread = _Thread()

    def start(self) -> None:
        self.intercept(queues.Queue, "get", self._get)
        if hasattr(queues, loader_internals.QUEUE_PICKLER):
            self.keep(Patch(queues, loader_internals.QUEUE_PICKLER, self._timed_pickler).apply())

    def stop(self) -> None:
        self._received.clear()

    def after_fork(self) -> None:
        self._received.clear()
        self._sent, self._is_ready = None, False

    def follow(self, iterator: Any, job: Job) -> None:
        if (batches := loader_internals.batch_queue(iterator)) is not None and job.loader:
            self._received[batches] = _Sample(job)

    def _note(self, kind: str, start: int, job: Job) -> None:
        self.session.journal.note(Event(kind, start, clock.now(), None, job.loader))

    def _timed_pickler(self, pickler: Any) -> Any:
        def dumps(message: Any, *args: Any) -> Any:
            job, start = self._fetching.worker_job, clock.now()
            pickled = pickler.dumps(message, *args)
            if job is not None and job.loader and _is_batch(message):
                if self._sent is None or self._sent.job is not job:
                    self._sent = _Sample(job)
                if self._sent.takes_next():
                    self._note(SENDING, start, job)
            return pickled

        # A class, since torch's own queues and the user's may find it under this name too.
        return type(pickler.__name__, (pickler,), {"dumps": staticmethod(dumps)})

    def _get(self, get: Callable[..., Any], source: Any, *args: Any, **kwargs: Any) -> Any:
        sample, timeout = self._received.get(source), kwargs.get("timeout")
        if sample is None or timeout is None:
            job = self._fetching.worker_job
            if not self._is_ready and job is not None and job.loader and timeout is not None:
                self._is_ready = True
                self._note(WORKER_READY, clock.now(), job)
            return get(source, *args, **kwargs)

        if self._thread.pinning_since is not None:  # it is back for more, so that one is pinned
            self._note(RECEIVING, self._thread.pinning_since, sample.job)
            self._thread.pinning_since = None
        if not sample.takes_next():
            return get(source, *args, **kwargs)
        is_there = True
        with contextlib.suppress(AttributeError, OSError):  # `get` will say what is wrong
            is_there = loader_internals.has_message(source, timeout)
        if not is_there:
            raise queue.Empty
        start = clock.now()
        message = get(source, *args, **kwargs)
        if _is_batch(message) and self.session.thread.loading:
            self._note(RECEIVING, start, sample.job)
        elif _is_batch(message):
            self._thread.pinning_since = start
        return message


def _is_batch(message: Any) -> bool:
    return type(message) is tuple and len(message) == 2 and type(message[0]) is int
