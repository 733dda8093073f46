"""Note each step's memory and peak, on the host and on the accelerator, and their limits."""

from __future__ import annotations

import sys
from threading import get_ident
from typing import Any

from timepatch._capture.memory.causes import Causes, is_out_of_memory
from timepatch._capture.memory.gauges import free_in_heap
from timepatch._capture.memory.limits import host_limit
from timepatch._capture.memory.meter import Meter
from timepatch._capture.probe import Probe
from timepatch._capture.session import Session
from timepatch._faults import contained
from timepatch._recording import clock
from timepatch._recording.rows import READING, pack

_COLUMNS = ("memory", "peak_memory", "device_memory", "device_peak_memory")
_WEIGHING_EVER_RARER = 1.25  # of our rows, the heap's holes and garbage, which are no leak


class ProcessMemory(Probe):
    """Owns the meter, which the tracer of lines also reads."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.meter = Meter(session)
        self.causes = Causes(session)
        self._heads: list[int] = []
        self._steps, self._next_weighing = 0, 1.0
        self._read_after = 0  # how many steps were done by the last reading

    def start(self) -> None:
        self._heads = [self.session.site_named(name, "call") | READING for name in _COLUMNS]
        self.meter.open(is_child=False)

    def stop(self) -> None:
        self.meter.close()

    def each_step(self) -> None:
        since, session, thread = clock.now(), self.session, get_ident()
        if session.steps.done > self._read_after + 1:
            self.meter.forget_level()
        self._read_after = session.steps.done
        readings = self.meter.end_step()
        # As `write_reading` does, without three calls for each.
        for head, value in zip(self._heads, readings, strict=True):
            if value is not None:
                session.journal.rows.extend(pack(head, since, since, value, thread))
        self._steps = max(session.steps.done, self._steps + session.steps.detailed)
        if (in_use := (readings[0] or 0) + self.meter.on_device) > self.causes.search_above:
            self.causes.search_variables(self._steps, in_use)
        if self._steps >= self._next_weighing:
            self._next_weighing = self._steps * _WEIGHING_EVER_RARER + 1
            session.write_reading("own_memory", session.journal.size())
            session.write_reading("python_objects", sys.getallocatedblocks())
            if (free := free_in_heap()) is not None:
                session.write_reading("free_in_heap", free)

    def set_detail(self, detailed: bool) -> None:
        self.meter.set_detail(detailed)

    def note_now(self, time: int) -> None:
        """For a step that ended at that time with no reading. It is safe in a finalizer."""
        if (resident := self.meter.host.resident()) is not None:
            for head in self._heads[:2]:
                self.session.journal.rows.extend(pack(head, time, time, resident, get_ident()))

    def note_ending(self, error: BaseException | None) -> bool:
        """The program leaves the recorder with this. Returns whether memory ran out."""
        if not self.is_on or error is None or not is_out_of_memory(error):
            return False
        with contained("say what held the memory"):
            device = self.meter.device.level()
            self.causes.ran_out(error, self.meter.host.resident(), device and device[0])
        return True

    def describe(self, environment: dict[str, Any]) -> None:
        if self._heads:
            host, source = host_limit()
            device = self.meter.device.capacity
            environment["memory_limit"] = {"host": host, "host_source": source, "device": device}
