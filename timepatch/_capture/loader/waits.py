"""Time the loop's requests for batches, which are also what divides it into steps."""

from __future__ import annotations

import collections
import itertools
import threading
from collections.abc import Callable
from threading import get_ident
from typing import Any

from timepatch._capture.loader.fetching import Fetching
from timepatch._capture.loader.loaders import Loaders, OpenPass
from timepatch._capture.probe import Probe, Starts
from timepatch._capture.session import Session
from timepatch._faults import warn_of_fault
from timepatch._recording import clock
from timepatch._recording.rows import PassEnd, Request

Function = Callable[..., Any]
Delivered = collections.deque[tuple[OpenPass, int | None]]  # batches, by pass and task

_RAN_OUT = -1  # in place of the bits that mark a failure


class _Thread(threading.local):
    """The batches that a framework has taken in this thread, and the loop has not yet had."""

    ahead: Delivered | None = None  # set while a framework reads ahead of the loop
    gathered: list[tuple[OpenPass, Request]] | None = None  # set while it takes several at once


class Waits(Probe):
    """Patches nothing itself: whoever hands the loop a batch does so through `wait`."""

    starts = Starts.ON_DEMAND

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._loaders, self._fetching = session.probe(Loaders), session.probe(Fetching)
        self.thread = _Thread()
        self.latest: OpenPass | None = None
        self.last_use: Request | None = None
        self.leads: dict[str, int] = {}  # by loader: the batches that a framework holds back

    def describe(self, environment: dict[str, Any]) -> None:
        if self.leads:
            environment["read_ahead"] = self.leads.copy()

    def wait(
        self, current: OpenPass | None, delivered: Delivered, take: Function, *args: Any
    ) -> Any:
        """Time one request of the loop. `take(*args)` leaves what it took in `delivered`."""
        since, session = clock.now(), self.session
        usage = None if self.thread.gathered else self._end_of_step(current)
        computed, failure, start = session.steps.computed, None, clock.now()
        try:
            return take(*args)
        except BaseException as error:
            failure = self._failure(error)
            raise
        finally:
            end = clock.now()
            try:
                if failure is None and len(delivered) == 1 and self.thread.gathered is None:
                    # The common case, kept short: one batch, straight to the loop.
                    source, task = delivered.pop()
                    key, self.latest = source.job.pass_key, source
                    self._note(source, Request(key, task, start, end, get_ident(), computed, usage))
                    session.journal.write(source.loader.site, start, end)
                else:
                    request = Request(0, None, start, end, get_ident(), computed, usage)
                    self._record(request, delivered, current, failure)
            except Exception as fault:
                warn_of_fault("record a wait", fault)
            session.overhead += start - since + session.cost_of_entry + clock.now() - end

    def record_failure(self, current: OpenPass, start: int, error: BaseException) -> None:
        """Of a request that the ledger made."""
        computed = self.session.steps.computed
        request = Request(0, None, start, clock.now(), get_ident(), computed, None)
        self._record(request, collections.deque(), current, self._failure(error))

    def turn_to(self, current: OpenPass, request: Request) -> None:
        """The loop starts on a batch that was gathered earlier."""
        since, usage = clock.now(), self._end_of_step(current)
        now, computed = clock.now(), self.session.steps.computed
        use = Request(request.pass_key, request.task, now, now, request.thread, computed, usage)
        self._note(current, use._replace(is_wait=False))
        self.session.overhead += clock.now() - since

    def end_step(self) -> None:
        """For frameworks that leave a loop without exhausting or dropping its iterator."""
        if self.latest is not None:
            self._mark_end(self.latest, exhausted=False)

    def release(self, current: OpenPass, *, exhausted: bool = False) -> None:
        """Whoever stood between this pass and the loop has finished with it."""
        current.read_ahead = False
        self.end(current, exhausted=exhausted)

    def end(self, current: OpenPass, *, exhausted: bool = False, abandoned: bool = False) -> None:
        if not current.ended and not current.read_ahead and not self.session.stopped:
            current.ended, current.on_drop = True, None
            self._mark_end(current, exhausted=exhausted, abandoned=abandoned)

    def _failure(self, error: BaseException) -> int:
        return _RAN_OUT if isinstance(error, StopIteration) else self.session.journal.failure(error)

    def _end_of_step(self, current: OpenPass | None) -> clock.Usage | None:
        steps = self.session.steps
        windows = steps.windows if current is None or current.plan is not None else None
        if windows is not None and steps.ledger is not None and steps.ledger.end_step():
            return None
        if steps.modes is not None and (current is None or current.loader.site in steps.watched):
            steps.modes.boundary()
        usage = steps.end()
        if windows is not None:
            windows.asked()
        if steps.range is not None:
            if current is not None and current.loader.site in steps.watched:
                steps.range.ask(current.job.pass_key, steps.computed, usage)
            steps.check_range()
        return usage

    def _note(self, current: OpenPass, request: Request) -> None:
        steps = self.session.steps
        if request.is_use and current.loader.site in steps.watched and steps.counting:
            steps.loader_threads.add(request.thread)
            steps.mark(request)
            if request.task is not None:
                steps.has_batch, self.last_use = True, request
                if steps.windows is not None:
                    steps.windows.used(
                        current.plan, request.task, request.start, in_worker=current.workers > 0
                    )
        else:
            self.session.journal.note(request)

    def _record(
        self, request: Request, delivered: Delivered, asked: OpenPass | None, failure: int | None
    ) -> None:
        session = self.session
        taken: dict[OpenPass, int | None] = {}
        while failure is None and delivered and delivered[0][0] not in taken:
            current, task = delivered.popleft()
            taken[current] = task
        if not taken and asked is not None:
            taken[asked] = None
        for current, task in taken.items():
            gathered = self.thread.gathered
            note = request._replace(pass_key=current.job.pass_key, task=task, is_use=not gathered)
            self._note(current, note)
            if gathered is not None and task is not None:
                gathered.append((current, note))
        for current in itertools.islice(taken, 1):
            self.latest = current
            if failure == _RAN_OUT:
                self.release(current, exhausted=True)
            else:
                session.journal.write(current.loader.site | (failure or 0), *request[2:4])

    def _mark_end(self, current: OpenPass, *, exhausted: bool, abandoned: bool = False) -> None:
        if self.thread.gathered:  # the loader has run out, but the loop has batches to go
            return
        usage = None if abandoned else clock.usage()
        steps, key, last = self.session.steps, current.job.pass_key, self.last_use
        at_once = False
        if last is not None and last.pass_key == key:
            # Persistent workers keep their iterator, so we hear of its end only at the next pass.
            at_once = last.task == 0 if abandoned else last.computed == steps.computed
            at_once &= self.session.is_profiling and not exhausted
            if not at_once:
                if steps.modes is not None:
                    steps.modes.boundary()
                steps.has_batch = False
        end = PassEnd(key, clock.now(), exhausted, abandoned, usage, at_once)
        if self._loaders.is_watched(current.loader):
            steps.mark(end)
        else:
            self.session.journal.note(end)
        # No `each_step`: this may be a finalizer, which runs at any moment and swallows Ctrl-C.
        self.session.steps.check_range()
