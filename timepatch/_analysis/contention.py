"""Who takes the GIL and the cores from a loop. `_recording/events.py` says what was measured."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from timepatch._analysis.events import Noted, noted
from timepatch._analysis.loops import Loop
from timepatch._analysis.thresholds import MOSTLY
from timepatch._recording.events import CORE_USE, GIL_WAIT
from timepatch._tables.arrays import Flags, Table, mean, ratio, total

_NOTICEABLE = 0.05  # of a step; the looks are no finer
# Threads that compute at once in a process with a pool. A count of those that want a core is
# lower, since it includes the time between operators, in which a pool rests.
_POOL_COMPUTES, _POOL_WANTS = 1.5, 1.3


class GilWait(NamedTuple):
    """Seconds per steady step, and the thread that caused most of them."""

    time: float
    thread: str
    time_of_thread: float
    location: str | None
    code: str | None
    inside: str | None


@dataclass(frozen=True)
class Demand:
    """What some threads of the job asked of the cores, in the mean. NaN is not measured."""

    wanted: float  # cores
    used: float
    cpu_share: float  # of the time of the thread that runs a step or loads a batch
    queued_share: float
    has_pool: bool  # whether several threads compute at once in one process


class BusyChild(NamedTuple):
    """The busiest kind of process that the job started, other than a loader's workers."""

    name: str
    number: int
    location: str | None


class CoreDemand(NamedTuple):
    """Who in the job wants the cores."""

    main: Demand
    workers: Demand = Demand(0.0, 0.0, np.nan, np.nan, has_pool=False)
    children: Demand = Demand(0.0, 0.0, np.nan, np.nan, has_pool=False)
    child: BusyChild | None = None

    @property
    def wanted(self) -> float:
        return self.main.wanted + self.workers.wanted + self.children.wanted

    @property
    def used(self) -> float:
        return self.main.used + self.workers.used + self.children.used


def gil_wait(loop: Loop) -> GilWait | None:
    time, latest = 0.0, {}
    of_threads: dict[str, float] = defaultdict(float)
    of_lines: dict[tuple[str, str | None], float] = defaultdict(float)
    running, not_queued = loop.steps["cpu_time"], loop.durations - loop.steps["runqueue_time"]
    for (location, *_, facts), steps in _measured(loop, GIL_WAIT):
        # Steps that ran throughout have lost nothing, whatever those before them did.
        at_most = 1 - ratio(total(running[steps]), total(not_queued[steps]))
        lost = max(np.fmin(facts["share"], at_most), 0.0) * loop.per_step(loop.durations * steps)
        time += lost
        to_thread = lost * facts["share_of_thread"]
        of_threads[facts["thread"]] += to_thread
        of_lines[facts["thread"], location] += to_thread
        latest[facts["thread"], location] = facts
    if not time >= _NOTICEABLE * loop.step_time > 0:
        return None
    thread, location = max(of_lines, key=lambda key: (of_threads[key[0]], of_lines[key]))
    facts = latest[thread, location]
    return GilWait(time, thread, of_threads[thread], location, facts["code"], facts["inside"])


def core_demand(loop: Loop) -> CoreDemand | None:
    """From the CPU times of steps and batches, and from counts of threads if a child ran."""
    steps, batches = loop.steps.take(loop.steady), loop.batches.take(loop.steady_batches)
    elapsed = total(steps["duration"])
    if not (elapsed and total(steps["cpu_time"])):
        return None
    demand = CoreDemand(_timed(steps, "duration", elapsed))
    if loop.workers and total(batches["cpu_time"]):
        demand = demand._replace(workers=_timed(batches, "fetch_time", elapsed))
    counts = [(one, total(loop.durations[steps])) for one, steps in _measured(loop, CORE_USE)]
    if sum(time for _, time in counts) < MOSTLY * total(loop.durations[loop.steady]):
        return demand
    busiest, _ = max(counts, key=lambda pair: pair[0].facts["children_used"] * pair[1])
    return demand._replace(
        main=_counted(counts, "main"),
        children=_counted(counts, "children"),
        child=BusyChild(busiest.facts["child"], busiest.facts["count"], busiest.location),
    )


def _timed(rows: Table, length: str, elapsed: float) -> Demand:
    processes = total(rows[length]) / elapsed
    cpu, queued, all_threads = (
        ratio(mean(rows[name]), mean(rows[length]))
        for name in ("cpu_time", "runqueue_time", "process_cpu_time")
    )
    threads = float(np.fmax(ratio(all_threads, cpu), 1.0))
    # Where the system does not report waits for a core, all the time off it may be that.
    runnable = 1.0 if np.isnan(queued) else cpu + queued
    wanted, used = threads * runnable * processes, threads * cpu * processes
    return Demand(wanted, used, cpu, queued, has_pool=threads >= _POOL_COMPUTES)


def _counted(counts: Sequence[tuple[Noted, float]], owner: str) -> Demand:
    """Each count comes with the seconds that it stands for."""
    weights = [time for _, time in counts]
    wanted, used = (
        float(np.average([one.facts.get(key, 0.0) for one, _ in counts], weights=weights))
        for key in (f"{owner}_wanted", f"{owner}_used")
    )
    on_a_core = ratio(used, wanted)
    return Demand(wanted, used, on_a_core, 1 - on_a_core, has_pool=wanted >= _POOL_WANTS)


def _measured(loop: Loop, kind: str) -> Iterator[tuple[Noted, Flags]]:
    """Each event, and the loop's steady steps that it stands for."""
    middles = loop.steps["start"] + loop.steps["duration"] / 2
    left = loop.steady.copy()
    for one in noted(loop.events(kind)):
        end = one.start + one.duration + one.facts.get("rest", 0.0)
        if (steps := left & (middles >= one.start) & (middles < end)).any():
            left &= ~steps
            yield one, steps
