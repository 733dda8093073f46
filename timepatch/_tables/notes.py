"""One process's notes, sorted by kind."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from timepatch._recording.clock import Usage
from timepatch._recording.exchanges import Exchange
from timepatch._recording.marks import Marks, SourceLine
from timepatch._recording.memory import WorkerReading
from timepatch._recording.operators import OperatorTrace
from timepatch._recording.rows import (
    Beat,
    Block,
    Evaluation,
    Event,
    Fetch,
    ModeChange,
    Note,
    Pass,
    PassEnd,
    Request,
    Shutdown,
)
from timepatch._tables.arrays import Columns, Integers
from timepatch._tables.packing import MISSING
from timepatch._tables.schema import CPU_COLUMNS


class Notes:
    """In the order in which they were written."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        noted: dict[type[Note], list[Any]] = defaultdict(list)
        for block in blocks:
            for note in block.noted():
                noted[type(note)].append(note)
        self.passes: list[Pass] = noted[Pass]
        self.pass_ends: list[PassEnd] = noted[PassEnd]
        self.shutdowns: list[Shutdown] = noted[Shutdown]
        self.requests: list[Request] = noted[Request]
        self.fetches: list[Fetch] = noted[Fetch]
        self.beats: list[Beat] = noted[Beat]
        self.mode_changes: list[ModeChange] = noted[ModeChange]
        self.evaluations: list[Evaluation] = noted[Evaluation]
        self.events: list[Event] = noted[Event]
        self.exchanges: list[Exchange] = noted[Exchange]
        self.traces: list[OperatorTrace] = noted[OperatorTrace]
        self.worker_readings: list[WorkerReading] = noted[WorkerReading]

        self.marks: dict[int, bytearray] = {}  # by thread
        self.rises = bytearray()
        self.source_lines: list[SourceLine] = []
        self.libraries: list[str] = []
        for marks in noted[Marks]:
            self.marks.setdefault(marks.thread, bytearray()).extend(marks.marks)
            self.rises += marks.rises
            self.source_lines += marks.lines
            self.libraries += marks.libraries


def as_columns(names: Sequence[str], notes: Sequence[Sequence[Any]]) -> Columns:
    """A column for each field of these notes, but for their usage of the CPU."""
    fields = zip(*notes, strict=True) if notes else [()] * len(names)
    return {
        name: integers(values)
        for name, values in zip(names, fields, strict=True)
        if name not in ("usage", "spent")
    }


def cpu_columns(usages: Sequence[Usage | None]) -> Columns:
    if not any(usages):
        return {name: np.full(len(usages), MISSING) for name in CPU_COLUMNS}
    return as_columns(CPU_COLUMNS, [usage or (None, None, None) for usage in usages])


def integers(values: Sequence[int | None]) -> Integers:
    """None becomes MISSING."""
    try:
        return np.fromiter(values, np.int64, len(values))
    except TypeError:
        return np.array([MISSING if value is None else value for value in values], np.int64)
