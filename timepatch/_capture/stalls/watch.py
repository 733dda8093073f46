"""Note where a long step spends its time, from a thread that otherwise only counts steps."""

from __future__ import annotations

import collections
import json
import statistics
import threading
import time
from dataclasses import asdict, replace

from timepatch._capture.lines.probe import Lines
from timepatch._capture.probe import Probe, Starts
from timepatch._capture.session import Session
from timepatch._capture.side_thread import start_side_thread
from timepatch._capture.stalls.places import place_of
from timepatch._capture.stalls.workers import WorkerPlaces
from timepatch._recording import clock
from timepatch._recording.events import STALL
from timepatch._recording.rows import Event
from timepatch._storage.heartbeat import IDLE, Whereabouts

_LOOKS_A_STALL, _RAREST_LOOK = 2, 1.0  # in the shortest that is noted; and seconds
_USUAL_STEPS = 3  # steps have stopped coming after this many
# A stall is noted from this many seconds, and this share of the run so far: so a long run has few.
_SHORTEST_STALL, _OF_THE_RUN = 0.5, 0.01
_SPACING = 1.25  # each look at a stall comes when it is this many times as old as at the last
_REMEMBERED_PACES = 9
_LATE = 0.5  # seconds by which a look is overdue if the job may have been suspended


class StallWatch(Probe):
    """A rare stall seldom falls in a window, so only this can say which line it was in."""

    starts = Starts.ON_DEMAND

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._over = threading.Event()
        self._paces: collections.deque[float] = collections.deque(maxlen=_REMEMBERED_PACES)
        self._steps = self._last_end = 0
        self._noted = 0.0  # seconds of the stall under way that its rows stand for
        self._quiet = 0.0  # at the last look
        self.usual_step: float | None = None
        self.longest_pause = 0.0  # of those that have ended

    def start(self) -> None:
        self.session.probe(WorkerPlaces).switch_on()
        start_side_thread(self._watch_until_stopped)

    def stop(self) -> None:
        if not self.session.is_child:  # there the thread is gone, and may have left a lock held
            self._over.set()

    def is_stall(self, quiet: float, shortest: float) -> bool:
        """Whether so many seconds without a step are unusual."""
        return quiet >= max(shortest, _USUAL_STEPS * (self.usual_step or 0.0))

    def places(self) -> list[Whereabouts]:
        """Where the loop is now, and then each worker."""
        main, takers = threading.main_thread().ident, self.session.steps.loader_threads.copy()
        threads = [main] if main in takers else [*takers, main]
        places = [place_of(threads), *self.session.probe(WorkerPlaces).places()]
        has_text = Lines in self.session.listed
        return places if has_text else [replace(place, code=None) for place in places]

    def _watch_until_stopped(self) -> None:
        started = since = time.monotonic()
        cpu_time = time.process_time()
        # Each look takes the GIL from the loop, so they get rarer as only longer stalls matter.
        while not self._over.wait(wait := _time_between_looks(since - started)):
            # A job that was suspended wakes at any line. If that is to blame, it is still there
            # at the next look.
            if not _was_suspended(time.monotonic() - since - wait, time.process_time() - cpu_time):
                self._look(time.monotonic() - started)
            since, cpu_time = time.monotonic(), time.process_time()

    def _look(self, age: float) -> None:
        steps = self.session.steps
        done, last_end = steps.done, steps.last_end
        if last_end != self._last_end:
            if self._last_end and done > self._steps:
                self._paces.append((last_end - self._last_end) / 1e9 / (done - self._steps))
                self.usual_step = statistics.median_low(self._paces)
            self.longest_pause = max(self.longest_pause, self._quiet)
            self._steps, self._last_end, self._noted, self._quiet = done, last_end, 0.0, 0.0
        elif last_end:
            now = clock.now()
            self._quiet = quiet = (now - last_end) / 1e9
            if self.is_stall(quiet, max(_shortest_stall(age), _SPACING * self._noted)):
                self._note(last_end + round(self._noted * 1e9), now)
                self._noted = quiet

    def _note(self, start: int, end: int) -> None:
        """Each place stands for the time since the last look."""
        places = self.places()
        if self.session.steps.last_end != self._last_end:  # it ended while we looked
            return
        for place in places:
            if place.doing != IDLE:
                facts = {name: value for name, value in asdict(place).items() if value is not None}
                del facts["pid"], facts["unmoved"]
                location = facts.pop("location", None)
                self.session.journal.note(Event(STALL, start, end, location, json.dumps(facts)))


def _shortest_stall(age: float) -> float:
    return max(_SHORTEST_STALL, _OF_THE_RUN * age)


def _time_between_looks(age: float) -> float:
    return min(_shortest_stall(age) / _LOOKS_A_STALL, _RAREST_LOOK)


def _was_suspended(overdue: float, cpu_time: float) -> bool:
    """A look is also late behind a call into C that holds the GIL, but that computes."""
    return overdue >= _LATE and cpu_time < max(_LATE / 2, overdue / 10)
