"""What a loop's steps would take if they never had to wait for a core.

These times still hold our own cost. On a busy machine most of what we clock of that is queueing,
so it can't be taken out as well.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from timepatch._analysis.loading import Loading
from timepatch._analysis.loops import Loop
from timepatch._analysis.overhead import with_cpu_times
from timepatch._tables.arrays import Floats, Table, mean, positions, ratio


class Unqueued(NamedTuple):
    """Seconds in each steady step."""

    steps: Floats  # by whichever would set the pace: the loop, its workers, the cores or a device
    loading: Floats
    rest: Floats  # the loop's own work


def queued_share(loop: Loop) -> float:
    """Of the loop's time. NaN where it was not measured."""
    return ratio(mean(loop.steps["runqueue_time"]), mean(loop.steps["duration"]))


def unqueued(loop: Loop) -> Unqueued:
    steps = loop.all_steps.take(positions(loop.all_steps["step"], loop.steps["step"]))
    batches = loop.measured_batches
    loading, computing = map(loop.of_batches, _alone(batches, "fetch_time"))
    waited = loop.of_batches(batches["wait_time"]) if loop.workers else 0.0
    own, on_core = _alone(steps, "duration", less=waited)
    paces = [own, loop.on_device]
    if loop.workers:
        paces += [loading / Loading(loop).working, (on_core + computing) / (loop.cores or np.inf)]
    pace = max((each[loop.steady] for each in paces), key=mean)
    rest = np.maximum(own if loop.workers else own - loading, loop.on_device)
    return Unqueued(pace, loading[loop.steady], rest[loop.steady])


def _alone(table: Table, length: str, less: Floats | float = 0.0) -> tuple[Floats, Floats]:
    """Each row's length without queueing, and how much of that is on a core."""
    table = with_cpu_times(table, length)
    on_core, queued = np.nan_to_num(table["cpu_time"]), np.nan_to_num(table["runqueue_time"])
    return np.maximum(table[length] - less - queued, on_core), on_core
