"""Take the cost of our own timers out of a loop, to leave what it would take untimed.

That cost is not simply subtracted from a step. Where workers set the pace, ours in the main process
only shortens the wait, while ours in the workers lengthens it. Where an accelerator sets the pace,
ours on the host is hidden.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from timepatch._analysis.calibration import calibrated
from timepatch._analysis.calls import COMPUTING, Calls
from timepatch._analysis.device.work import DeviceWork
from timepatch._analysis.loader_costs import moving_time, without_waits_for_threads
from timepatch._analysis.recorded import RecordedLoop, with_own_waits
from timepatch._analysis.waits import WaitCauses, as_awaited, split_waits
from timepatch._tables.arrays import NONE, Floats, Integers, Table, mean, median, ratio, sums, total
from timepatch._tables.schema import CPU_COLUMNS

_MOST_ROUND_A_CALL = 5  # times our usual cost; more is a pause, such as the profiler's start


@dataclass(frozen=True, eq=False)
class Corrected:
    """A loop's tables without our cost. Instants, such as `start`, are still as measured."""

    steps: Table
    batches: Table
    calls: Calls
    waits: WaitCauses
    measured_durations: Floats  # of each step, with our cost but without the workers' start-up


def without_overhead(loop: RecordedLoop, device: DeviceWork | None) -> Corrected:
    """A step also gets the work that it left queued, which a longer run would have waited for."""
    corrected = _corrected(calibrated(with_own_waits(loop)), device)
    if device is None:
        return corrected
    calls = corrected.calls.table
    return replace(corrected, calls=Calls(calls, np.fmin(calls["blocked"], calls["self_time"])))


def _corrected(loop: RecordedLoop, device: DeviceWork | None) -> Corrected:
    steps = with_cpu_times(loop.steps, "duration")
    if device:
        steps = steps.replace(duration=steps["duration"] + steps["unfinished"])
    batches = with_cpu_times(loop.batches, "fetch_time")
    calls = _generation_without(loop, without_waits_for_threads(Calls(loop.calls)))
    moving = moving_time(loop.recording, loop.rank, loop.loader) if loop.workers else None
    awaited = as_awaited(batches, loop.lead)
    waits = split_waits(awaited, loop.workers, _timed_in_waits(loop, calls), moving)
    measured = steps["duration"] - sums(loop.step_of_batch, waits.startup, len(steps))
    # Our cost is an estimate, and must not leave a step shorter than the calls in it.
    timed = sums(loop.step_of_call, calls.table["self_time"] * calls.in_loop, len(steps))
    in_step = np.clip(
        np.nan_to_num(steps["overhead"]), 0.0, np.maximum(steps["duration"] - timed, 0)
    )
    # A collection of the job's garbage may begin while we clock our own work.
    pauses = calls.table["self_time"] * (calls.in_stage("gc") & calls.in_worker)
    collecting = _shared_out(sums(loop.step_of_call, pauses, len(steps)), loop.step_of_batch)
    loading = np.maximum(np.nan_to_num(batches["fetch_time"]) - collecting, 0.0)
    in_fetch = np.clip(np.nan_to_num(batches["overhead"]), 0.0, loading)
    if not in_step.any() and not in_fetch.any():
        return Corrected(steps, batches, calls, waits, measured)

    hidden = _hidden_by_device(steps, device, in_step) if device else 0.0
    in_step = in_step * (1 - hidden)
    self_time = calls.table["self_time"] + hidden * calls.table["overhead"] * calls.in_loop
    waiting = np.flatnonzero(calls.waits_for(loop.loader) & calls.in_loop)
    step_of_wait = loop.step_of_call[waiting]
    in_waits = sums(step_of_wait, calls.table["overhead_inside"][waiting], len(steps))
    in_wait = _shared_out(in_waits * (1 - hidden), loop.step_of_batch)
    wait, duration = batches["wait_time"], steps["duration"] - in_step
    if loop.workers:
        steady = _waits_without(loop, waits, in_step, in_wait, in_fetch)
        waits = _startup_without(loop, waits, steady, in_fetch)
        # Beyond our cost inside the wait, which the step and the call have lost already.
        longer = sums(loop.step_of_batch, waits.whole - (wait - in_wait), len(steps))
        self_time[waiting] += _shared_out(longer, step_of_wait)
        wait, duration = np.where(np.isnan(wait), np.nan, waits.whole), duration + longer
    else:
        wait = wait - in_wait
        beside_fetch = np.nan_to_num(wait - (batches["fetch_time"] - in_fetch))
        waits = replace(waits, in_main=np.clip(beside_fetch, 0.0, waits.in_main))
    return Corrected(
        steps=_steps_less_cpu(steps, in_step).replace(duration=np.maximum(duration, 0.0)),
        batches=_fetches_less_cpu(batches, in_fetch).replace(
            fetch_time=batches["fetch_time"] - in_fetch, wait_time=np.maximum(wait, 0.0)
        ),
        calls=Calls(calls.table.replace(self_time=np.maximum(self_time, 0.0))),
        waits=waits,
        measured_durations=measured,
    )


def _generation_without(loop: RecordedLoop, calls: Calls) -> Calls:
    """What we clock round an outermost call of a model lies in the row that generates with it."""
    generates = calls.in_stage("generate")
    if not generates.any():
        return calls
    step, steps, table = loop.step_of_call, len(loop.steps), calls.table
    clocked = np.nan_to_num(loop.steps["overhead"])
    clocked = clocked - sums(step, table["overhead"] * calls.in_loop, steps)
    outermost = calls.count * (calls.outermost(calls.in_stage(*COMPUTING)) & calls.in_loop)
    each = np.maximum(clocked, 0.0) / np.maximum(sums(step, outermost, steps), 1.0)
    each = np.minimum(each, _MOST_ROUND_A_CALL * median(each[step[generates]]))
    inside = sums(calls.parent, outermost, len(calls)) * generates
    cost = np.minimum(inside * np.append(each, 0.0)[step], table["self_time"])
    return Calls(table.replace(self_time=table["self_time"] - np.nan_to_num(cost)))


def _timed_in_waits(loop: RecordedLoop, calls: Calls) -> Floats:
    """For each batch, the timed calls that the main process made while it was waited for."""
    waiting = calls.waits_for(loop.loader) & calls.in_loop
    inside = calls.with_children(waiting) & ~waiting
    of_steps = sums(loop.step_of_call[inside], calls.table["self_time"][inside], len(loop.steps))
    return _shared_out(of_steps, loop.step_of_batch)


def _waits_without(
    loop: RecordedLoop, waits: WaitCauses, in_step: Floats, in_wait: Floats, in_fetch: Floats
) -> WaitCauses:
    """The loop waits as much longer or shorter as the workers fall behind it more or less."""
    used = loop.step_of_batch != NONE
    if not used.any():
        return waits
    late = waits.transfer + waits.unexplained
    late_without = np.maximum(late - in_wait, 0.0)
    transfer = np.minimum(waits.transfer, late_without)
    waits = replace(waits, transfer=transfer, unexplained=late_without - transfer)
    stalled = waits.starved + waits.blocked + waits.unknown
    # Each total is over the batches that were used.
    host = total(loop.steps["duration"]) - total((waits.startup + stalled)[used])
    # In a long pause of ours, such as the profiler's start, workers stop once their queue is full.
    ahead = (loop.settings.get("prefetch_factor") or 2) * mean(loop.batches["fetch_time"][used])
    unused_pause = np.nan_to_num(np.maximum(in_step - ahead, 0.0))
    host, in_step = host - total(unused_pause), in_step - unused_pause
    host_without = host - total(in_step) + total((in_wait + late_without - late)[used])
    per_worker = np.count_nonzero(used) / loop.workers
    workers = np.nan_to_num(mean(loop.batches["fetch_time"][used])) * per_worker
    workers_without = (
        np.nan_to_num(mean((loop.batches["fetch_time"] - in_fetch)[used])) * per_worker
    )
    change = max(workers_without - host_without, 0.0) - max(workers - host, 0.0)
    if change >= 0:
        return replace(waits, starved=waits.starved + change * used / used.sum())
    left = max(1 + float(np.nan_to_num(ratio(change, total(stalled[used])))), 0.0)
    shortened = {name: getattr(waits, name) * left for name in ("starved", "blocked", "unknown")}
    return replace(waits, held=waits.held * left, **shortened)


def _startup_without(
    loop: RecordedLoop, measured: WaitCauses, steady: WaitCauses, in_fetch: Floats
) -> WaitCauses:
    """Start-up is the wait for an epoch's first fetch, less the usual wait of a round."""
    starting = np.flatnonzero(measured.startup > 0)
    if not len(starting):
        return steady
    epochs = len(np.unique(loop.batches["epoch"][starting]))
    per_round = mean((steady.whole - measured.whole)[loop.step_of_batch != NONE]) * loop.workers
    shorter = (mean(in_fetch[starting]) + np.nan_to_num(per_round)) * epochs
    startup = measured.startup * max(1 - shorter / total(measured.startup), 0.0)
    return replace(steady, startup=startup, launch=np.minimum(measured.launch, startup))


def _hidden_by_device(steps: Table, device: DeviceWork, in_step: Floats) -> float:
    """The share of our cost that did not lengthen steps, since the accelerator took longer."""
    if not device.tells_idling:
        return device.share_of_our_cost_hidden
    # We can't have cost more than the device idled.
    idle = np.clip(steps["duration"] - steps["busy"], 0.0, in_step)
    return float(np.fmax(1 - ratio(total(idle), total(in_step)), device.share_of_our_cost_hidden))


def _shared_out(of_steps: Floats, step: Integers) -> Floats:
    """Divide each step's value evenly among the rows in that step."""
    rows = sums(step, np.ones(len(step)), len(of_steps))
    shares: Floats = np.append(of_steps / np.maximum(rows, 1), 0.0)[step]
    return shares


def _less_cpu(table: Table, overhead: Floats) -> Table:
    """Our timers only compute, and queue for a core as much as any other computing does."""
    own = np.maximum(table["cpu_time"] - overhead, 0.0)
    left = np.nan_to_num(own / np.maximum(table["cpu_time"], np.finfo(float).tiny), nan=1.0)
    return table.replace(
        cpu_time=own,
        process_cpu_time=np.maximum(table["process_cpu_time"] - overhead, 0.0),
        runqueue_time=table["runqueue_time"] * np.where(table["cpu_time"] > 0, left, 1.0),
    )


def _steps_less_cpu(steps: Table, overhead: Floats) -> Table:
    """Our cost is mostly clocked, so it includes its own queueing for a core."""
    runnable = np.maximum(steps["cpu_time"] + steps["runqueue_time"], np.finfo(float).tiny)
    on_a_core = np.nan_to_num(steps["cpu_time"] / runnable, nan=1.0)
    return _less_cpu(steps, overhead * on_a_core)


def _fetches_less_cpu(batches: Table, overhead: Floats) -> Table:
    """Queueing that stays in a fetch's time must not pass for I/O, which workers would overlap."""
    less = _less_cpu(batches, overhead)
    still_inside = batches["runqueue_time"] - np.maximum(overhead - batches["cpu_time"], 0.0)
    return less.replace(runqueue_time=np.maximum(less["runqueue_time"], still_inside))


def with_cpu_times(table: Table, length: str) -> Table:
    """CPU time costs too much to read at every quick step. Give the rest the sample's share."""
    filled = {}
    for name in CPU_COLUMNS:
        missing, sampled = np.isnan(table[name]) & ~np.isnan(table[length]), ~np.isnan(table[name])
        if missing.any() and sampled.any():
            as_quick = sampled & (table[length] <= table[length][missing].max())
            sampled = as_quick if as_quick.any() else sampled
            share = ratio(total(table[name][sampled]), total(table[length][sampled]))
            filled[name] = np.where(missing, share * table[length], table[name])
    return table.replace(**filled)
