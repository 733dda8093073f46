"""Follow every pass over a loader in the process that consumes it, and time the loop's waits."""

from __future__ import annotations

import collections
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import get_worker_info

from timepatch._faults import contained
from timepatch._patching.identity import IdentityMap
from timepatch._probes import private
from timepatch._probes.fetching import Fetching, Job
from timepatch._probes.loader_facts import LoaderFacts, batches_per_epoch, torch_facts
from timepatch._probes.session import Session
from timepatch._probes.taps import Taps
from timepatch._recording import clock
from timepatch._recording.rows import Pass, PassEnd, Request, Shutdown, Site

Function = Callable[..., Any]


@dataclass(eq=False)
class Loader:
    site: int
    name: str
    collate_site: int | None = None
    epochs: Iterator[int] = field(default_factory=itertools.count)


@dataclass(eq=False)
class OpenPass:
    job: Job
    loader: Loader
    workers: int
    tasks: Iterator[int]
    last_received: int | None = None
    ended: bool = False
    read_ahead: bool = False  # a framework stands between it and the loop, and says when it ends
    on_drop: Any = None


ReadAhead = collections.deque[tuple[OpenPass, int | None]]


class _Thread(threading.local):
    starting: OpenPass | None = None  # the pass whose workers are being started or resumed
    resuming = False
    gathered: list[tuple[OpenPass, Request]] | None = None
    ahead: ReadAhead | None = None


class Loaders:
    def __init__(self, session: Session, taps: Taps, fetching: Fetching) -> None:
        self._session, self._taps, self._fetching = session, taps, fetching
        self.known: IdentityMap[Loader] = IdentityMap()
        self.settings: dict[str, dict[str, Any]] = {}
        self.watched: set[int] = set()
        self.translators: list[Callable[[Any], LoaderFacts | None]] = []
        self.before_pass: list[Callable[[Any], None]] = []
        self.before_workers: Callable[[], object] = lambda: None
        self.resume_message: Callable[[Any, Job, Any], Any] = lambda dataset, job, seed: seed
        self.thread = _Thread()
        self._passes: IdentityMap[OpenPass | bool] = IdentityMap()
        self._keys = itertools.count()
        self._latest: OpenPass | None = None

    def engage(self) -> None:
        session = self._session
        self._fetching.engage()
        if not session.first_time(self) or (names := private.need("waits for batches")) is None:
            return
        session.intercept(names.LocalIterator, "__init__", self._start)
        session.intercept(names.WorkerIterator, "__init__", self._start)
        session.intercept(names.WorkerIterator, "_reset", self._resume)
        session.intercept(names.Iterator, "_reset", self._brief_running_workers)
        session.intercept(names.Iterator, "__next__", self._next)
        session.intercept(names.WorkerIterator, "_get_data", self._receive)
        session.intercept(names.WorkerIterator, "_shutdown_workers", self._shut_down)

    def register(self, loader: Any, name: str | None = None) -> Loader:
        known, sites = self.known.get(loader), self._session.sites
        if known is None:
            kind = type(loader).__name__
            given = sites.name(name or kind, loader, "loader")
            wait = given if name else f"{kind}.__next__{given.removeprefix(kind)}"
            known = self.known[loader] = Loader(
                self._session.add_site(Site(wait, "wait", given)), given
            )
        return known

    def is_watched(self, loader: Loader) -> bool:
        """Any other loader counts only if something timed runs inside it."""
        return loader.site in self.watched

    def facts(self, loader: Any) -> LoaderFacts:
        translated = (translate(loader) for translate in self.translators)
        facts = next(filter(None, translated), None)
        if facts is None:
            facts = torch_facts(loader)
            facts.settings["batches_per_epoch"] = batches_per_epoch(loader)
        return facts

    def end_step(self) -> None:
        """For frameworks that leave a loop without exhausting or dropping its iterator."""
        if self._latest is not None:
            self._mark_end(self._latest, exhausted=False)

    def release(self, current: OpenPass, *, exhausted: bool = False) -> None:
        """Whoever stood between this pass and the loop has finished with it."""
        current.read_ahead = False
        self._end(current, exhausted=exhausted)

    def forget_passes(self) -> None:
        """In a forked child, the parent's iterators mean nothing."""
        for _, current in self._passes.items():
            if isinstance(current, OpenPass):
                current.ended, current.on_drop = True, None
        self._passes.clear()
        self._latest, self.thread = None, _Thread()

    # Beginning a pass

    def open_pass(self, facts: LoaderFacts, workers: int, first_task: int = 0) -> OpenPass:
        self._session.imports.catch_up()
        for prepare in self.before_pass:
            prepare(facts.loader)
        loader = self.register(facts.loader)
        self.settings[loader.name] = facts.settings
        collate_site = self._taps.site_of(facts.loader, "collate_fn")
        if collate_site is None and self.is_watched(loader):
            collate_site = loader.collate_site
        job = Job(os.getpid() << 32 | next(self._keys), collate_site, facts.prebatched)
        return OpenPass(job, loader, workers, itertools.count(first_task))

    def announce(self, current: OpenPass, start: int | None, *, fresh: bool) -> None:
        loader, end = current.loader, None if start is None else clock.now()
        gapped = current.job.prebatched or bool(self.settings[loader.name].get("iterable"))
        when = (next(loader.epochs), start, end)
        self._session.journal.note(
            Pass(current.job.pass_key, loader.site, *when, current.workers, fresh, gapped)
        )

    def _start(self, original: Function, iterator: Any, loader: Any, *args: Any, **kw: Any) -> None:
        self._begin(lambda: original(iterator, loader, *args, **kw), iterator, loader, fresh=True)

    def _resume(self, original: Function, iterator: Any, loader: Any, *args: Any, **kw: Any) -> Any:
        if self._session.thread.loading or any(args) or any(kw.values()):  # still in `__init__`
            return original(iterator, loader, *args, **kw)
        previous = self._passes.get(iterator)
        if isinstance(previous, OpenPass):
            self._end(previous, abandoned=True)
        try:
            self._begin(lambda: original(iterator, loader), iterator, loader, fresh=False)
        finally:
            with contained("restore a loader's seed"):
                private.swap_resume_seed(iterator, lambda seed: getattr(seed, "seed", seed))
        return None

    def _begin(self, begin: Callable[[], None], iterator: Any, loader: Any, *, fresh: bool) -> None:
        current, thread = None, self._session.thread
        self._passes[iterator] = False
        if not thread.loading and get_worker_info() is None:
            with contained(f"follow a {type(loader).__name__}"):
                current = self.open_pass(self.facts(loader), loader.num_workers)
        if current is None:
            return begin()
        try:
            self.thread.starting, thread.loading = current, True
            self.thread.resuming = not fresh
            if current.workers:
                self.before_workers()  # our own start-up is not the loader's
            start = clock.now()
            begin()
        finally:
            self.thread.starting, thread.loading = None, False
        self._follow(iterator, current)
        return self.announce(current, start, fresh=fresh)

    def _brief_running_workers(
        self, original: Function, iterator: Any, *args: Any, **kw: Any
    ) -> Any:
        """Restarting persistent workers would change their data, so patches go to them instead."""
        result = original(iterator, *args, **kw)
        current = self.thread.starting
        if current is not None and self.thread.resuming:
            with contained("reach a loader's running workers"):
                dataset, job = private.dataset_of(iterator), current.job
                private.swap_resume_seed(iterator, lambda s: self.resume_message(dataset, job, s))
        return result

    def _join_midway(self, iterator: Any) -> OpenPass | bool:
        """An iterator older than the recorder: its waits can be timed, but not its workers."""
        self._passes[iterator] = False
        if get_worker_info() is not None:
            return False
        with contained("follow an iterator that was already running"):
            dataset, workers = private.dataset_of(iterator), private.worker_count(iterator)
            owners = (loader for loader, _ in self.known.items() if hasattr(loader, "dataset"))
            loader = next((owner for owner in owners if private.iterates(iterator, owner)), None)
            facts = next(filter(None, (read(dataset) for read in self.translators)), None)
            if facts is None and loader is not None:
                facts = self.facts(loader)
            if facts is None:
                self.register(iterator, "DataLoader")
                facts = LoaderFacts(iterator, {"kind": "torch", "num_workers": workers})
            current = self.open_pass(facts, workers, private.batches_delivered(iterator))
            self._follow(iterator, current)
            self.announce(current, None, fresh=False)
            return current
        return False

    def _follow(self, iterator: Any, current: OpenPass) -> None:
        self._passes[iterator] = current
        current.on_drop = weakref.ref(iterator, lambda _: self._end(current))

    # Waiting for a batch

    def _next(self, original: Function, iterator: Any) -> Any:
        if self._session.thread.loading:
            return original(iterator)
        current = self._passes.get(iterator)
        current = self._join_midway(iterator) if current is None else current
        if not isinstance(current, OpenPass):
            return original(iterator)
        load = functools.partial(self.load, lambda: original(iterator), iterator, current)
        if self.thread.ahead is not None:
            current.read_ahead = True
            return load(self.thread.ahead)
        delivered: ReadAhead = collections.deque()
        return self.wait(lambda: load(delivered), delivered, current)

    def load(self, take: Function, iterator: Any, current: OpenPass, delivered: ReadAhead) -> Any:
        thread, task = self._session.thread, next(current.tasks)
        try:
            thread.loading = True
            self._fetching.expect(current.job, task)
            batch = take()
        finally:
            thread.loading = False
            self._fetching.expect(None)
        with contained("number a batch"):
            if current.workers:
                delivered.append((current, private.delivered_task(iterator, current.last_received)))
            else:
                delivered.append((current, task))
        return batch

    def load_here(self, take: Function, current: OpenPass, delivered: ReadAhead) -> Any:
        """For a plain iterable, whose own `next` is the whole of the loading."""
        task = next(current.tasks)
        batch = self._fetching.fetch_with(take, current.job, task)
        delivered.append((current, task))
        return batch

    def wait(self, take: Function, delivered: ReadAhead, current: OpenPass | None) -> Any:
        """Time one request of the loop. `take` leaves the batch's identity in `delivered`."""
        session, usage = self._session, clock.usage()
        if not self.thread.gathered:
            self._end_of_step(current, usage)
        computed, failure, start = session.computed, None, clock.now()
        try:
            return take()
        except BaseException as error:
            failure = -1 if isinstance(error, StopIteration) else session.journal.failure(error)
            raise
        finally:
            request = Request(0, None, start, clock.now(), threading.get_ident(), computed, usage)
            with contained("record a wait"):
                self._record(request, delivered, current, failure)

    def turn_to(self, current: OpenPass, request: Request) -> None:
        """The loop starts on a batch that was gathered earlier."""
        usage = clock.usage()
        self._end_of_step(current, usage)
        now, computed = clock.now(), self._session.computed
        use = Request(request.pass_key, request.task, now, now, request.thread, computed, usage)
        self._note(current, use._replace(is_wait=False))

    def _end_of_step(self, current: OpenPass | None, usage: clock.Usage) -> None:
        session = self._session
        if session.window is not None and current is not None and self.is_watched(current.loader):
            session.window.ask(current.job.pass_key, session.computed, usage)
        session.between_steps()

    def _note(self, current: OpenPass, request: Request) -> None:
        session = self._session
        if request.is_use and self.is_watched(current.loader) and not session.is_child:
            session.loader_threads.add(request.thread)
            session.mark(request)
        else:
            session.journal.note(request)

    def _record(
        self, request: Request, delivered: ReadAhead, asked: OpenPass | None, failure: int | None
    ) -> None:
        session = self._session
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
            self._latest = current
            if failure == -1:
                self.release(current, exhausted=True)
            else:
                session.journal.write(current.loader.site | (failure or 0), *request[2:4])

    def _receive(self, original: Function, iterator: Any) -> Any:
        message, current = original(iterator), self._passes.get(iterator)
        if isinstance(current, OpenPass) and type(message[0]) is int:
            current.last_received = message[0]
        return message

    # Ending a pass

    def _shut_down(self, original: Function, iterator: Any) -> Any:
        current = self._passes.get(iterator)
        if not isinstance(current, OpenPass):
            return original(iterator)
        self._passes[iterator] = False
        exhausting = self._session.thread.loading
        if not exhausting:
            self._end(current)
        start = clock.now()
        try:
            return original(iterator)
        finally:
            self._session.journal.note(Shutdown(current.job.pass_key, start, clock.now()))

    def _end(self, current: OpenPass, *, exhausted: bool = False, abandoned: bool = False) -> None:
        if not current.ended and not current.read_ahead and not self._session.stopped:
            current.ended, current.on_drop = True, None
            self._mark_end(current, exhausted=exhausted, abandoned=abandoned)

    def _mark_end(self, current: OpenPass, *, exhausted: bool, abandoned: bool = False) -> None:
        if self.thread.gathered:  # the loader has run out, but the loop has batches to go
            return
        usage = None if abandoned else clock.usage()
        end = PassEnd(current.job.pass_key, clock.now(), exhausted, abandoned, usage)
        if self.is_watched(current.loader):
            self._session.mark(end)
        else:
            self._session.journal.note(end)
        self._session.between_steps()
