"""Note what lies behind memory that spikes, grows or runs out."""

from __future__ import annotations

import collections
import json
import math
import re
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any

import torch

from timepatch._capture.memory.broadcasts import find_broadcast
from timepatch._capture.memory.gauges import free_in_heap
from timepatch._capture.memory.holders import Holders, largest_variables
from timepatch._capture.session import Session
from timepatch._capture.user_code import is_users_file, users_frames
from timepatch._faults import contained
from timepatch._recording import clock
from timepatch._recording.memory import BROADCAST, KEPT, MEMORY_PEAK, OUT_OF_MEMORY
from timepatch._recording.rows import Event

_MOST_LOOKS = 3  # at the operands of one line
# Variables are searched once memory has grown by this much, and then by twice as much each time.
_FIRST_GROWTH, _LEAST_STEPS_APART = 4_000_000, 3
_MOST_HOLDERS, _WORTH_NAMING = 3, 0.05  # of the memory in use
_ASKED = re.compile(r"(?:[Tt]ried|Unable) to allocate ([\d.]+) ?(bytes|[KMGTPE]iB)")
_HOST_ALLOCATOR = re.compile(r"DefaultCPUAllocator: (can't allocate|not enough) memory")
_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


def is_out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)):
        return True
    return type(error) is RuntimeError and _HOST_ALLOCATOR.search(str(error)) is not None


class Causes:
    """Writes the events that `_recording/memory.py` lists."""

    def __init__(self, session: Session) -> None:
        self._session, self._holders = session, Holders()
        self._looks = collections.Counter[str]()
        self._growth, self._searched_step = _FIRST_GROWTH, 0
        self.search_above = 0  # bytes, on the host and the device together
        # Within this block no line is timed. The probe of lines sets it.
        self.without_lines: Callable[[], AbstractContextManager[None]] = nullcontext

    def large_rise(
        self, file: str, line: int, frame: FrameType | None, rise: int, peak_time: int | None
    ) -> None:
        location = f"{file}:{line}"
        if peak_time is not None:
            self._note(MEMORY_PEAK, location, {"rise": rise}, peak_time)
        self._looks[location] += 1
        if self._looks[location] <= _MOST_LOOKS:
            with contained("look for a broadcast"):
                frames = users_frames(frame)
                own = next((each for each in frames if _holds(each, file, line)), None)
                if own is not None and (shapes := find_broadcast(own, line, rise)):
                    self._note(BROADCAST, location, shapes)

    def search_variables(self, step: int, in_use: int) -> None:
        """The first call only sets the level from which growth counts."""
        if step < self._searched_step + _LEAST_STEPS_APART:
            return
        is_first = not self.search_above
        self.search_above, self._searched_step = in_use + self._growth, step
        if is_first:
            return
        since, steps = clock.now(), self._session.steps
        with contained("look for what keeps memory"), self.without_lines():
            free = free_in_heap() or 0
            for location, facts in self._holders.search(users_frames(), step, in_use, free):
                self._note(KEPT, location, facts)
        steps.charge_now(clock.now() - since)  # or it would pass for the job's stall
        if self._holders.awaits_second_search:
            self.search_above = in_use + _FIRST_GROWTH
        else:
            self._growth *= 2

    def ran_out(self, error: BaseException, host: int | None, device: int | None) -> None:
        """The traceback still holds the frames, and so all that they held."""
        walked = traceback.walk_tb(error.__traceback__)
        frames = [each for each in walked if is_users_file(each[0].f_code.co_filename)][::-1]
        on_device, asked = isinstance(error, torch.OutOfMemoryError), _bytes_asked(str(error))
        in_use = device if on_device else host
        holders = largest_variables([frame for frame, _ in frames], on_device, _MOST_HOLDERS)
        least = _WORTH_NAMING * (in_use or sum(holders.values()))
        location = f"{frames[0][0].f_code.co_filename}:{frames[0][1]}" if frames else None
        facts = {
            "error": type(error).__name__,
            "on_device": on_device,
            "asked": asked,
            "in_use": in_use,
            "holders": {name: size for name, size in holders.items() if size >= max(least, 1)},
        }
        self._note(OUT_OF_MEMORY, location, facts)
        if frames and asked and (shapes := find_broadcast(*frames[0], asked)):
            self._note(BROADCAST, location, shapes)

    def _note(
        self, kind: str, location: str | None, facts: dict[str, Any], time: int | None = None
    ) -> None:
        time = time or clock.now()
        self._session.journal.note(Event(kind, time, time, location, json.dumps(facts)))


def _holds(frame: FrameType, file: str, line: int) -> bool:
    code = frame.f_code
    return code.co_filename == file and any(each == line for _, _, each in code.co_lines())


def _bytes_asked(message: str) -> int | None:
    found = _ASKED.search(message)
    return found and math.ceil(float(found[1]) * 1024 ** _UNITS.index(found[2]))
