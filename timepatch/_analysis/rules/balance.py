"""How a step divides between loading and computing, which several rules ask."""

from __future__ import annotations

import numpy as np

from timepatch._analysis.breakdown import wait_name
from timepatch._analysis.calls import COMPUTING
from timepatch._analysis.loader_costs import in_stream_threads
from timepatch._analysis.loops import Loop
from timepatch._analysis.thresholds import MOSTLY
from timepatch._recording.loader_events import THREADED_STAGE
from timepatch._tables.arrays import Flags, ratio

STARVED = 0.15  # of a step spent waiting for loading; a healthy loader stays well below this
STANDS_OUT = 0.15  # of all computing, or of all loading: a smaller part is not worth naming
# The workers' pace over the main process's. In this range, speeding up one gains a third at most.
_EVEN_PACE = (0.8, 1.33)
_CLEARLY_STARVED = 0.3  # of a step: with such a wait the loader is to blame, whatever its pace


def computing_calls(loop: Loop) -> Flags:
    """The main process's own work on a batch: transforms, layers, loss and optimizer."""
    return loop.calls.in_loop & loop.calls.in_stage(*COMPUTING) & ~loop.loading


def computing_time(loop: Loop) -> float:
    return sum(loop.costs(computing_calls(loop)).values())


def computing_share(loop: Loop) -> float:
    return min(ratio(computing_time(loop), loop.step_time), 1.0)


def starved_share(loop: Loop) -> float:
    """The share of a step that waits for loading, and not for a sampler or a finished batch."""
    waits = loop.waits
    if not loop.workers:
        sampling = loop.calls.with_children(loop.calls.in_stage("sampler")) & loop.loading
        return ratio(loop.exposed_wait - loop.mean_of(loop.self_time, sampling), loop.step_time)
    others = waits.in_main
    if loop.device:  # which `exposed_wait` has lost already
        others = np.maximum(others - loop.device.blocked_in_waits, 0.0)
    if not loop.workers_never_rest:  # else the loop would wait for loading in place of these
        others = others + waits.transfer + waits.unexplained
    return ratio(loop.exposed_wait - loop.per_step(loop.of_batches(others)), loop.step_time)


def evenly_matched(loop: Loop) -> bool:
    """Whether the workers and the model take about as long as each other."""
    work, (least, most) = loop.step_time - loop.exposed_wait, _EVEN_PACE
    if not least <= ratio(loop.pace, work) <= most or starved_share(loop) > _CLEARLY_STARVED:
        return False
    return computing_time(loop) >= MOSTLY * work


def costliest_loading(loop: Loop) -> list[tuple[str, float]]:
    """The two costliest names, with their shares of loading. The wait, at 0, fills any gap."""
    costs = loop.costs(_fetching_calls(loop))
    whole = max(loop.fetching, sum(costs.values()))
    shares = [(name, cost / whole) for name, cost in costs.items()]
    return (shares + [(wait_name(loop), 0.0)] * 2)[:2]


def untimed_loading(loop: Loop) -> float:
    """The share of loading that lies in no timed call."""
    timed = sum(loop.costs(_fetching_calls(loop)).values())
    return 1 - ratio(timed, max(loop.fetching, timed))


def _fetching_calls(loop: Loop) -> Flags:
    """The calls that a worker makes, or would if there were one."""
    sampling = loop.calls.with_children(loop.calls.in_stage("sampler"))
    fetching = loop.loading & ~loop.calls.in_stage("wait") & ~sampling
    if (in_threads := in_stream_threads(loop.calls)).any():
        return (fetching | in_threads) & ~loop.calls.named(THREADED_STAGE)
    return fetching
