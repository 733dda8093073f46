"""Look closely at a few runs of each slow line of loading: what it waits for, reads and gives."""

from __future__ import annotations

import dis
import io
import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from timepatch._capture.lines.frames import RunStart, UserFrame
from timepatch._capture.lines.results import result_checksum
from timepatch._capture.memory.variables import variables_of
from timepatch._capture.session import Session
from timepatch._recording import clock
from timepatch._recording.loader_events import LINE_RUN
from timepatch._recording.rows import Event

SLOW_LINE = 200_000  # nanoseconds; looking at one run takes about as long
_MOST_LINES, _MOST_LOOKS = 32, 40  # in a process, and at each
_QUICK_RUNS_EACH = 8  # a line with more quick runs for each slow one was only slow by chance
_LOWEST_SAMPLES = 3
_COUNTERS = "/proc/thread-self/io"


@dataclass
class _SlowLine:
    """Its runs are looked at ever more rarely, so that they differ in their samples.

    So are those for the lowest indices, which the next epoch will meet again, in any order.
    """

    location: str
    stored: list[str]  # the variables that it sets
    runs: int = 1
    slow_runs: int = 1
    due: int = 1  # in slow runs
    looks: int = 0
    lowest: list[int] = field(default_factory=list)


class SlowLines:
    """A tracer tells it of each line that was slow or is `known`, by the catalog's numbers."""

    def __init__(self, session: Session, place: Callable[[int], tuple[str, int]]) -> None:
        self._session, self._place, self._lines = session, place, dict[int, _SlowLine]()
        self.known: set[int] = set()  # those that are still looked at
        # No file has the key, so a stored checksum can't confirm a guess at the data.
        self._seed = zlib.crc32(session.key.encode())

    def between(
        self, top: UserFrame, frame: FrameType, ended: int, following: int, returned: Any = None
    ) -> int:
        """One line of this frame has ended, and another may begin. Returns what this cost."""
        run, top.run, session = top.run, None, self._session
        if not (session.is_child or session.thread.loading):
            return 0
        now = clock.now()
        if ended and now - top.since > SLOW_LINE:
            self._end_slow(frame, ended, run, returned)
        if following in self.known:
            top.run = self._begin(frame, following)
        session.overhead += (spent := clock.now() - now)
        return spent

    def _begin(self, frame: FrameType, number: int) -> RunStart | None:
        line = self._lines[number]
        line.runs += 1
        if line.looks >= _MOST_LOOKS or line.runs > _QUICK_RUNS_EACH * line.slow_runs:
            self.known.discard(number)
            return None
        if (sample := _sample_in(frame)) is not None:
            line.lowest = sorted({sample, *line.lowest})[:_LOWEST_SAMPLES]
        if line.slow_runs < line.due and sample not in line.lowest:
            return None
        line.looks += 1
        return RunStart(number, sample, _bytes_read(), clock.usage(), clock.now())

    def _end_slow(
        self, frame: FrameType, number: int, start: RunStart | None, returned: Any
    ) -> None:
        end, line = clock.now(), self._lines.get(number)
        if line is None:
            if len(self._lines) < _MOST_LINES:
                file, position = self._place(number)
                stored = _stored_by(frame.f_code, position)
                self._lines[number] = _SlowLine(f"{file}:{position}", stored)
                self.known.add(number)
            return
        line.slow_runs += 1
        if start is None or start.line != number or not start.usage:
            return
        (cpu, _, queued), read = clock.spent(start.usage, clock.usage()), _bytes_read()
        line.due *= 2 if line.slow_runs > line.due else 1
        variables = variables_of(frame) if line.stored else {}
        values = [variables.get(name) for name in line.stored] + [returned]
        facts = {
            "cpu_time": cpu / 1e9,
            "runqueue_time": queued and queued / 1e9,
            "sample": start.sample,
            "result": result_checksum(values, self._seed),
        }
        if read and start.read:
            facts |= {"read": read[0] - start.read[0], "from_storage": read[1] - start.read[1]}
        event = Event(LINE_RUN, start.time, end, line.location, json.dumps(facts))
        self._session.journal.note(event)


def _bytes_read() -> tuple[int, int] | None:
    """By this thread: from files, and from storage itself and not its cache. Only Linux knows."""
    try:
        with io.FileIO(_COUNTERS) as file:
            counters = dict(row.split(b":") for row in file.read(512).splitlines())
        return int(counters[b"rchar"]), int(counters[b"read_bytes"])
    except (OSError, ValueError, KeyError):
        return None


def _sample_in(frame: FrameType | None) -> int | None:
    """The index that the nearest `__getitem__` has."""
    while frame is not None and frame.f_code.co_name != "__getitem__":
        frame = frame.f_back
    if frame is None or frame.f_code.co_argcount < 2:
        return None
    index = variables_of(frame).get(frame.f_code.co_varnames[1])
    return index if type(index) is int else None


def _stored_by(code: CodeType, position: int) -> list[str]:
    starts, line, names = dict(dis.findlinestarts(code)), 0, list[str]()
    for step in dis.get_instructions(code):
        line = starts.get(step.offset) or line
        if line == position and step.opname.startswith(("STORE_FAST", "STORE_DEREF")):
            named = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            names += named[: step.opname.count("STORE")]  # one instruction may do two things
    return names
