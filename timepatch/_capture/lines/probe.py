"""Time the user's lines in the loop's thread, and in workers while they load a batch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from threading import get_ident
from types import FrameType
from typing import Any

from timepatch._capture import torch_internals
from timepatch._capture.lines.threads import Tracers
from timepatch._capture.memory.process import ProcessMemory
from timepatch._capture.memory.variables import users_file_of
from timepatch._capture.methods.timers import Timers
from timepatch._capture.probe import Observer
from timepatch._capture.session import Session, sessions
from timepatch._capture.user_code import blanked_lines
from timepatch._faults import contained
from timepatch._recording import clock
from timepatch._recording.marks import MARK, NO_LINE, Marks

_LEAST_LIMIT = 1_000_000  # marks; otherwise as many are kept as `max_events` says


class Lines(Observer):
    """Its `each_step` must come before the others, so that their work is seen to be ours."""

    in_workers = True

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._tracers: Tracers | None = None
        self._room = max(session.options.max_events, _LEAST_LIMIT) * MARK.size
        self._follows_fetches = False
        self._memory = session.probe(ProcessMemory)
        self._loader_thread: int | None = None  # in a worker
        self._loading: set[int] = set()  # threads

    def start(self) -> None:
        self._tracers = Tracers(self.session, self._write, self._memory.meter)
        self._loader_thread, self._memory.meter.on_large = None, self._on_large_rise
        if not self.session.is_child:
            # Python 3.11 has room for one tracer. The newest recorder gets it, since the user's
            # own is newer than a command's.
            for other in list(sessions.values()):
                if other is not self.session and not other.is_child:
                    other.probe(Lines).pause()
            self._tracers.begin()
            self._memory.causes.without_lines = self._paused
        elif not self._follows_fetches:
            self._follows_fetches, self.session.journal.around_item = True, self._follow
            if (names := torch_internals.need("the loading of each batch")) is not None:
                self.intercept(names.MapFetcher, "fetch", self._follow)
                self.intercept(names.IterableFetcher, "fetch", self._follow)

    def after_fork(self) -> None:
        self.stop()
        self._loading = set()
        self.start()

    def before_pass(self, loader: Any) -> None:
        """Forked workers inherit the source that we blank now, and don't redo it every epoch."""
        with contained("read the source of timed code"):
            if getattr(loader, "num_workers", 0):
                targets = self.session.probe(Timers).by_target.items()
                for file in filter(None, {users_file_of(target) for target, _ in targets}):
                    blanked_lines(file)

    def each_step(self) -> None:
        if self._room <= 0:
            self.stop()
        elif self.session.steps.detailed:
            self.set_detail(True)

    def set_detail(self, detailed: bool) -> None:
        if self._tracers is not None and not (self.session.is_child or self.session.steps.traced):
            self._tracers.next_step() if detailed else self._tracers.pause()

    def pause(self) -> None:
        """Until the next step."""
        self.set_detail(False)

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        """For long work of ours, with which the line that ends the step must not be charged."""
        self.pause()
        try:
            yield
        finally:
            self.each_step()

    def before_stop(self) -> None:
        if self._tracers is not None:
            if not self.session.is_child and self._memory.is_on:
                self._memory.meter.read(clock.now(), None, NO_LINE)
            self._tracers.pause()
            self._tracers.flush()

    def stop(self) -> None:
        if self.session.is_child:
            self._memory.meter.close()
        if self._tracers is not None:
            self._tracers.stop()

    def collect(self) -> None:
        if self._tracers is not None:
            self._tracers.flush()

    def describe(self, environment: dict[str, Any]) -> None:
        if self._room <= 0:
            environment["not_measured"]["later lines"] = "they would have outgrown max_events"
        elif self._tracers is not None and self._tracers.obstacle is not None:
            environment["not_measured"]["lines"] = self._tracers.obstacle

    def _write(self, marks: Marks) -> None:
        step_range = self.session.steps.range
        if step_range is not None and step_range.skipping:
            if not (marks.lines or marks.libraries):
                return
            marks = marks._replace(marks=b"", rises=b"")
        self._room -= len(marks.marks)
        self.session.journal.note(marks)

    def _on_large_rise(
        self, line: int, frame: FrameType | None, rise: int, peak_time: int | None
    ) -> None:
        if self._tracers is not None:
            self._memory.causes.large_rise(*self._tracers.place(line), frame, rise, peak_time)

    def _read_memory_in_worker(self, thread: int) -> None:
        """What went on between two batches is no line's."""
        meter = self._memory.meter
        if self._loader_thread is None:
            self._loader_thread = thread
            meter.open(is_child=True)
            meter.on_large = self._on_large_rise
        elif self._loader_thread == thread:
            meter.line = NO_LINE
            meter.end_step()

    def _follow(self, load: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A worker's loading of a batch, or of an item in a thread that a stream has started."""
        thread = get_ident()
        if not self.session.steps.detailed or thread in self._loading or self._tracers is None:
            return load(*args, **kwargs)
        began, meter = clock.now(), self._memory.meter
        try:
            self._loading.add(thread)
            with contained("time lines"):
                self.session.overhead = 0  # as in the loop, where it starts again with each step
                since = clock.now()
                self._read_memory_in_worker(thread)
                self.session.overhead += clock.now() - since
                self._tracers.next_step(callers=1) if self._room > 0 else self.stop()
            began, meter.computed = clock.now(), 0
            return load(*args, **kwargs)
        finally:
            self._loading.discard(thread)
            with contained("time lines"):
                # A batch's queueing is measured apart, so only what we computed in it counts.
                clocked = self.session.overhead
                self._tracers.pause()
                spent = self.session.overhead - clocked + meter.computed
                # A reading belongs to the batch that was loading at its time.
                self.session.write_reading("overhead", spent, (began + clock.now()) // 2)
