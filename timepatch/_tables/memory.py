"""The columns of memory in the tables of lines and of batches."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from timepatch._recording.memory import ESTIMATED, ON_DEVICE, POLLED, WorkerReading
from timepatch._tables.arrays import NONE, Columns, Integers, drained, numbered, pick, positions
from timepatch._tables.events import steps_at
from timepatch._tables.loads import Loads
from timepatch._tables.notes import integers
from timepatch._tables.packing import MISSING
from timepatch._tables.processes import Process
from timepatch._tables.run import Run
from timepatch._tables.timeline import Timeline

_RISE_TYPE = np.dtype(
    [(name, np.int64) for name in ("time", "rise", "kept")]
    + [(name, np.int32) for name in ("line", "how")]
)


def rises_of(
    run: Run, timeline: Timeline, loads: Loads, process: Process, numbers: Integers
) -> Columns:
    """A row for each reading. `numbers` gives the run's number for each line of the process."""
    rises = np.frombuffer(bytes(process.notes.rises), _RISE_TYPE)
    rises = rises[rises["line"] < len(numbers) - 1]
    line, how, polled = rises["line"], rises["how"], np.flatnonzero(rises["how"] == POLLED)
    last_polled = np.full(len(numbers), NONE)
    np.maximum.at(last_polled, line[polled], polled)
    # An estimate gives way to the measurement that it asked for.
    is_replaced = (how == ESTIMATED) & (np.arange(len(rises)) < last_polled[line])
    return {
        "step": steps_at(run, timeline, loads, process, rises["time"]),
        "line": numbers[line],
        "in_worker": np.full(len(rises), int(process is not run.main)),
        "rise": np.where(is_replaced, rises["kept"].clip(min=0), rises["rise"]),
        "kept": rises["kept"],
        "on_device": (how == ON_DEVICE).astype(np.int64),
        "estimated": ((how == ESTIMATED) & ~is_replaced).astype(np.int64),
    }


def line_memory(lines: Columns, chunks: list[Columns]) -> Columns:
    """For each row of lines, the reading with the largest rise in its step, or MISSING."""
    rises = drained(chunks)
    order = np.argsort(-rises["rise"], kind="stable")
    keys = numbered(*(np.append(lines[k], rises[k][order]) for k in ("step", "line", "in_worker")))
    count = len(lines["step"])
    reading = pick(order, positions(keys[count:], keys[:count]))
    names = ("rise", "kept", "on_device", "estimated")
    return {name: pick(rises[name], reading, MISSING) for name in names}


def worker_memory(run: Run, loads: Loads) -> Columns:
    """For each load, the last reading of its worker between its start and the next one's."""
    private, allocated = np.full((2, len(loads.step)), MISSING)
    by_pid: dict[int, list[WorkerReading]] = defaultdict(list)
    for reading in run.main.notes.worker_readings:
        by_pid[reading.pid].append(reading)
    for process in run.processes:
        if readings := by_pid.get(run.pids[process]):
            starts = np.where(loads.of_fetch[process] == NONE, MISSING, process.fetches["start"])
            order, times = np.argsort(starts), integers([each.time for each in readings])
            fetch = pick(order, np.searchsorted(starts[order], times, side="right") - 1)
            load = pick(loads.of_fetch[process], fetch)
            found = load != NONE
            private[load[found]] = integers([each.private for each in readings])[found]
            allocated[load[found]] = integers([each.allocated for each in readings])[found]
    return {"worker_memory": private, "worker_allocated": allocated}
