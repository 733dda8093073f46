"""Which changes are worth trying on a job, and how much each might save.

A promise is a rough share of the step, and only puts the trials in order. It comes from the
recording's findings and predictions, or from the stage that the change acts on.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from timepatch._analysis.rules.worker_count import LEAST_BATCHES_EACH, STARTING_A_WORKER
from timepatch._faults import contained
from timepatch._recording.gradients import NO_OPTIMIZER
from timepatch._recording.stages import LOADING
from timepatch._tune import changes
from timepatch._tune.changes import Change
from timepatch._tune.facts import Facts, LoaderInfo
from timepatch._tune.plan import Measurement

if TYPE_CHECKING:
    from timepatch._timings import Timings

WORTH_A_TRIAL = 0.02
_USUAL_WORKERS = (0, 1, 2, 4, 8, 16)  # those that wait for I/O need no core, but each needs memory
_NEAR_THE_BEST = 1.05  # times the best predicted step: not worth more processes
_LONG_SHOT = 0.03  # the promise of a cheap trial that nothing speaks for
_UNMEASURED = 0.3  # that of a finding which gives no saving
_OPTIMIZER_SHARE = 0.2  # of the computing, where there is no recording

# By the key of a finding's action.
_ACTIONS: dict[str, Change] = {
    "detect_anomaly": changes.AnomalyOff(),
    "gc.collect": changes.NoCollect(),
    "gc.freeze": changes.QuietCollector(),
    "profiler": changes.NoProfiler(),
    "tracemalloc": changes.NoTracemalloc(),
    "OMP_NUM_THREADS": changes.WorkerThreads(),
    "persistent_workers": changes.PersistentWorkers(),
    "pin_memory": changes.PinMemory(),
    "autocast": changes.AutocastOff(),
    "deterministic": changes.DeterminismOff(),
}
# These are offered anyway where they can be made, so a finding only raises their promise.
_IF_POSSIBLE: dict[str, Change] = {
    "tf32": changes.TensorFloat32(),
    "channels_last": changes.ChannelsLast(),
    "fused": changes.OptimizerKernel("fused"),
}


def offers(first: Measurement, facts: Facts, baseline: Timings | None) -> dict[Change, float]:
    """Every change that can be made, with its promise, the most promising first."""
    found = _of_computing(facts, 1 - first.waiting, _optimizer_share(baseline))
    if facts.loader is not None:
        found |= _of_loader(facts, facts.loader, first, baseline)
    with contained("read the findings"):
        for change, promise in _advised(baseline) if baseline else ():
            if change in found or not (change.of_loader or change in _IF_POSSIBLE.values()):
                found[change] = max(found.get(change, 0.0), promise)
    return dict(sorted(found.items(), key=lambda offer: -offer[1]))


def _advised(baseline: Timings) -> Iterator[tuple[Change, float]]:
    for finding in baseline.report().findings:
        for key, value in (finding.action or {}).items():
            if (change := _change_for(key, value, finding.code, baseline)) is not None:
                yield change, finding.saving or _UNMEASURED


def _change_for(key: str, value: Any, code: str, baseline: Timings) -> Change | None:
    if key == "requires_grad":
        parts = baseline.environment["wasted_gradients"][NO_OPTIMIZER]["parts"]
        return changes.Freeze(tuple(parts.items()))
    if key == "num_threads":
        return changes.Threads(value)
    if key == "num_workers" and code != "loader_starved":  # that one is predicted below
        return changes.Workers(value)
    return changes.Unset(key) if value is None else (_ACTIONS | _IF_POSSIBLE).get(key)


def _optimizer_share(baseline: Timings | None) -> float:
    """Of the time that is not spent waiting for batches."""
    if baseline is None:
        return _OPTIMIZER_SHARE
    steps = baseline.steps()
    waiting = steps[["wait", "sampler", *LOADING]].sum(axis=1)  # each is a self time
    share = (steps["optimizer"] / (steps["duration"] - waiting)).median()
    return float(share) if 0 < share <= 1 else _OPTIMIZER_SHARE


def _of_computing(facts: Facts, share: float, optimizer: float) -> dict[Change, float]:
    if facts.device != "cpu":  # the host's time says little about the device's
        optimizer = max(optimizer, _OPTIMIZER_SHARE)
    model = 1 - optimizer
    # With the share of the computing that each saves on a job that it suits.
    by_name = {
        "fused": (changes.OptimizerKernel("fused"), 0.7 * optimizer),
        "foreach": (changes.OptimizerKernel("foreach"), 0.3 * optimizer),
        "channels_last": (changes.ChannelsLast(), 0.15 * model),
        "autotuner": (changes.CudnnAutotuner(), 0.1 * model),
        "compile": (changes.Compile(), 0.2 * model),
        "autocast": (changes.Autocast(facts.device), 0.4 * model),
        "tf32": (changes.TensorFloat32(), 0.4 * model),
    }
    found = {one: share * saves for name, (one, saves) in by_name.items() if name in facts.possible}
    counts = {1, max(facts.cores // 2, 1), facts.cores} if facts.device == "cpu" else {1}
    for count in sorted(counts - {facts.threads}):
        is_off = facts.threads > facts.cores or (facts.device == "cpu" and count > facts.threads)
        found[changes.Threads(count)] = share * _UNMEASURED if is_off else _LONG_SHOT
    return found


def _of_loader(
    facts: Facts, loader: LoaderInfo, first: Measurement, baseline: Timings | None
) -> dict[Change, float]:
    most = (loader.batches or max(_USUAL_WORKERS) ** 2) // LEAST_BATCHES_EACH
    for_cores = {facts.cores, facts.cores // 2}
    counts = sorted(count for count in {*_USUAL_WORKERS, *for_cores} if count <= most)
    found: dict[Change, float] = {changes.Workers(n): 0.0 for n in counts if n != loader.workers}
    if loader.workers:
        found[changes.Workers(0)] = max(first.starting, _LONG_SHOT)
    more = [count for count in counts if count > loader.workers]
    if more and first.waiting >= WORTH_A_TRIAL:
        found[changes.Workers(_best_predicted(more, facts, loader, baseline))] = first.waiting
    if facts.device == "cuda" and not loader.is_pinned:
        found[changes.PinMemory()] = 2 * _LONG_SHOT
    if not loader.is_fastai:
        found[changes.Prefetch(2 * (loader.prefetch or 2))] = first.waiting / 10
        if not loader.is_persistent:
            found[changes.PersistentWorkers()] = first.starting
        if facts.framework != "transformers":
            found[changes.WorkerThreads()] = first.waiting / 10
    return found


def _best_predicted(
    counts: list[int], facts: Facts, loader: LoaderInfo, baseline: Timings | None
) -> int:
    with contextlib.suppress(ValueError):  # the recording has nothing to replay
        if baseline is not None:
            starting = STARTING_A_WORKER / (loader.batches or math.inf)
            times = {n: baseline.what_if(num_workers=n).step_time + n * starting for n in counts}
            return next(n for n in counts if times[n] <= _NEAR_THE_BEST * min(times.values()))
    return min(counts, key=lambda count: abs(count - facts.cores))
