"""Give each thread that takes steps a tracer, and hand on what they mark."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import FrameType

from timepatch._capture.lines.catalog import Catalog
from timepatch._capture.lines.frames import running_frames
from timepatch._capture.lines.monitoring import EventRouter, MonitoringTracer
from timepatch._capture.lines.settrace import SettraceTracer
from timepatch._capture.lines.slow_lines import SlowLines
from timepatch._capture.lines.tracer import Tracer
from timepatch._capture.memory.meter import Meter
from timepatch._capture.session import Session
from timepatch._recording.marks import NO_LINE, Marks

_MOST_THREADS = 16
# On 3.10, tracing keeps a frame's locals alive after it has ended.
_TOO_OLD = "they need Python 3.11 or later" if sys.version_info < (3, 11) else None


class Tracers:
    """The line timing of one recorder in one process."""

    def __init__(self, session: Session, write: Callable[[Marks], None], meter: Meter) -> None:
        self._meter = meter
        self._metered: Tracer | None = None
        self._session, self._write, self._catalog = session, write, Catalog()
        self._slow_lines = SlowLines(session, self._catalog.place)
        self._router = EventRouter(self._catalog) if hasattr(sys, "monitoring") else None
        self._by_thread: dict[int, Tracer] = {}
        self._lock = threading.RLock()
        self.obstacle = _TOO_OLD  # why some or all steps have no lines
        self._stopped = _TOO_OLD is not None

    def begin(self) -> None:
        """Follow this thread through the program's set-up, as cheaply as can be."""
        self.next_step(counts=False)

    def next_step(self, *, counts: bool = True, callers: int | None = None) -> None:
        """In a worker, a batch counts as a step, and only the nearest `callers` belong to it."""
        tracer = self._by_thread.get(threading.get_ident()) or self._new_tracer()
        if tracer is None or tracer.stopped:
            return
        try:
            tracer.detach()
            frames = running_frames(sys._getframe(1))[:callers]
            self._end_step(tracer, frames)
            if (obstacle := tracer.obstacle()) is not None:
                self.obstacle = obstacle
                tracer.release()
                tracer.meter.line = NO_LINE
            else:
                if tracer is not self._metered and (callers is None or self._metered is None):
                    self._give_meter_to(tracer)
                tracer.steps += counts
                tracer.begin_step(frames)
        except Exception as error:
            tracer.fail(error)

    def pause(self) -> None:
        """Until the next step."""
        if (tracer := self._by_thread.get(threading.get_ident())) is not None:
            tracer.detach()
            self._end_step(tracer, running_frames(sys._getframe(1)))

    def place(self, line: int) -> tuple[str, int]:
        return self._catalog.place(line)

    def flush(self) -> None:
        for thread, tracer in list(self._by_thread.items()):
            self._hand_on(thread, tracer)

    def stop(self) -> None:
        self._stopped, self._meter.line = True, NO_LINE
        while self._by_thread:
            tracer = self._by_thread.popitem()[1]
            tracer.stopped = True
            tracer.release()
        self._catalog.functions.clear()

    def _give_meter_to(self, tracer: Tracer) -> None:
        """The thread that takes the steps, or in a worker the one that loads the batches."""
        if self._metered is not None:
            self._metered.meter = self._metered.idle_meter
        self._metered, tracer.meter = tracer, self._meter

    def _end_step(self, tracer: Tracer, frames: list[FrameType]) -> None:
        cost = tracer.end_step(frames)
        self._session.overhead += cost
        self._hand_on(threading.get_ident(), tracer)

    def _hand_on(self, thread: int, tracer: Tracer) -> None:
        with self._lock:
            marks, rises = tracer.take_marks(), tracer.meter.take_rises()
            if marks or rises:
                self._write(Marks(thread, marks, *self._catalog.news(), rises))

    def _new_tracer(self) -> Tracer | None:
        if self._stopped or len(self._by_thread) >= _MOST_THREADS:
            return None
        if self._router is None:
            tracer: Tracer = SettraceTracer(self._catalog, self._session)
        else:
            tracer = MonitoringTracer(self._catalog, self._session, self._router)
        tracer.slow_lines = self._slow_lines
        self._by_thread[threading.get_ident()] = tracer
        return tracer
