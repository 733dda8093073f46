"""Predict the step time after a change that has not been made yet."""

from __future__ import annotations

import difflib
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from timepatch._analysis import units
from timepatch._analysis.hazards import after_repair, repair_for_workers
from timepatch._analysis.loading import Loading
from timepatch._analysis.loops import UNTIMED, Loop, find_loops
from timepatch._analysis.names import ShownNames
from timepatch._analysis.predict.predictor import Predictor
from timepatch._analysis.predict.workload import Scenario
from timepatch._analysis.ranks import slowest_rank
from timepatch._analysis.thresholds import NO_TIME
from timepatch._arguments import whole_number
from timepatch._recording.stages import RECOMPUTED, STAGES
from timepatch._tables.arrays import median, ratio
from timepatch._tables.schema import Recording

# Beyond these, a question is a slip: no machine runs so many processes or holds so many batches,
# and a factor would stretch each millisecond to over a quarter of an hour.
_MOST_WORKERS, _MOST_PREFETCH, _LARGEST_FACTOR = 100_000, 1_000_000, 1_000_000

# What widens a prediction's range.
_LEAST_DOUBT = 0.05  # two runs of one job differ by about this much
_DRIFT = 1.15  # and a shared machine computes this many times faster or slower from run to run
_UNKNOWN_NOISE = 0.25  # of the step time, where there are too few steps to measure it
_STANDARD_ERRORS = 2  # about 95% of means lie within this many
# A recording can't show how much its threads slow each other down, so both sides are replayed.
_MORE_CROWDED, _LESS_CROWDED = 1.35, 0.85
# A core that has been idle computes more slowly for a while. On virtual machines, a model that
# waited for 70% of each step took up to half as much CPU time again as one that never waited.
_SLOWER_AFTER_IDLING = 0.7  # for a process that is nearly always idle


@dataclass(frozen=True, repr=False)
class Prediction:
    """Seconds per step, without warm-up and worker start-up. `low` and `high` are rough."""

    step_time: float
    speedup: float
    low: float
    high: float
    repair: str | None = None  # what to mend first, where these workers would damage the data
    _most_workers: int | None = None  # that the data keeps busy, if more were asked about

    def __repr__(self) -> str:
        if self._most_workers:
            busy = units.count(self._most_workers, "worker")
            limited = f"{self._in_words()}: the data keeps only {busy} busy."
            return f"{limited} {self.repair}" if self.repair else limited
        return after_repair(self.repair, self._in_words())

    def _in_words(self) -> str:
        if math.isinf(self.speedup):
            return "Predicted: nothing that takes time would be left of a step"
        if round(self.speedup, 2) == 1:
            effect = "the same as now"
        elif self.speedup > 1:
            effect = f"{units.times(self.speedup)} faster"
        else:
            effect = f"{units.times(1 / self.speedup)} slower"
        spread = f"roughly {units.seconds(self.low)} to {units.seconds(self.high)}"
        return f"Predicted: {units.seconds(self.step_time)} a step ({spread}), {effect}"


def predict(
    recording: Recording,
    *,
    num_workers: int | None = None,
    prefetch_factor: int | None = None,
    scale: Mapping[str, float] | None = None,
    loader: str | None = None,
) -> Prediction:
    _check_count("num_workers", num_workers, least=0, most=_MOST_WORKERS)
    _check_count("prefetch_factor", prefetch_factor, least=1, most=_MOST_PREFETCH)
    loops = find_loops(recording, prefer=loader)
    loop = _choose_loop(recording, loops, loader)
    has_unseen_workers = loop.settings.get("has_workers")
    if recording.is_trace and (has_unseen_workers or num_workers or prefetch_factor):
        raise ValueError(
            "a trace shows neither a loader's workers nor the machine's cores, so they can't be "
            "replayed; record the job with `timepatch run`"
        )
    predictor = Predictor(loop)
    if not predictor.knows_fetches:
        raise ValueError(
            f"the workers of {loop.loader!r} sent no timings, so there is nothing to replay; "
            "start timing before the loader's iterator is made"
        )
    workers = loop.workers if num_workers is None else num_workers
    if num_workers or prefetch_factor:
        _check_workers(loop, workers)
    change = replace(
        _scaled(loop, {} if scale is None else scale, loops),
        workers=None if num_workers is None else int(num_workers),
        prefetch=None if prefetch_factor is None else int(prefetch_factor),
    )
    step_time = predictor.step_time(change)
    slow = Predictor(loop, crowding=_MORE_CROWDED)
    quick = Predictor(loop, crowding=_LESS_CROWDED, computing=0.0)
    pace = _pace_after(predictor, change, step_time)
    answers = [
        step_time,
        slow.step_time(
            predictor.with_computing(change, host=max(pace, 1) * _DRIFT, loading=_DRIFT)
        ),
        quick.step_time(
            predictor.with_computing(
                _with_less_of_ours(loop, change), host=min(pace, 1) / _DRIFT, loading=1 / _DRIFT
            )
        ),
    ]
    noise = float(np.nan_to_num(ratio(loop.step_error, loop.step_time), nan=_UNKNOWN_NOISE))
    doubt = 1 + _LEAST_DOUBT + math.hypot(_STANDARD_ERRORS * noise, predictor.misfit)
    return Prediction(
        step_time=step_time,
        speedup=predictor.baseline / step_time if step_time > NO_TIME else math.inf,
        low=min(answers) / doubt,
        high=max(answers) * doubt,
        repair=repair_for_workers(loop.settings, loop.workers, workers),
        _most_workers=int(most) if (num_workers or 0) > (most := predictor.most_workers) else None,
    )


def _with_less_of_ours(loop: Loop, change: Scenario) -> Scenario:
    """What we clock of our own work is a lower bound, and the times may hold as much again."""

    def left(work: float, ours: float) -> float:
        return work / (work + ours) if work > 0 and ours > 0 else 1.0

    loading = Loading(loop)
    host = left(loop.per_step(loop.own_work), median(loop.steps["overhead"][loop.steady]))
    fetch = left(loading.fetch_time, loading.fetch_overhead)
    return replace(change, host=change.host * host, loading=change.loading * fetch)


def _pace_after(predictor: Predictor, change: Scenario, step_time: float) -> float:
    """The factor by which the main process's work may change, since it idles more or less."""
    before = predictor.idle_share(Scenario(), predictor.baseline)
    after = predictor.idle_share(change, step_time)
    return (1 + _SLOWER_AFTER_IDLING * after) / (1 + _SLOWER_AFTER_IDLING * before)


def _check_count(name: str, value: object, least: int, most: int) -> None:
    if value is not None and whole_number(name, value, least=least) > most:
        raise ValueError(f"{name} must be at most {most:,}; no real loader could have more")


def _check_workers(loop: Loop, workers: int) -> None:
    if loop.loader is None:
        raise ValueError("these steps used no loader, so it has no workers or prefetch to change")
    if loop.settings.get("kind") == "iterable":
        raise ValueError(f"{loop.loader!r} is not a DataLoader, so it can't have workers")
    if not workers:
        raise ValueError("prefetch_factor has no effect without workers; give num_workers too")


def _choose_loop(recording: Recording, loops: Sequence[Loop], loader: str | None) -> Loop:
    if not loops:
        raise ValueError(
            "what_if() replays steps, and this recording has none; "
            "time a loop with profile(), or end each step with step()"
        )
    chosen = [loop for loop in loops if loader in (None, loop.loader)]
    if not chosen:
        used = recording.batches["loader"][recording.batches["step"].notna()]
        names = [repr(name) for name in used.dropna().unique()]
        there = f"choose from {units.listed(names, 10)}" if names else "its steps used no loader"
        raise ValueError(f"no steps of a loader named {loader!r} are in this recording; {there}")
    return slowest_rank([loop for loop in chosen if loop.name == chosen[0].name])


def _scaled(loop: Loop, scale: Mapping[str, float], loops: Sequence[Loop]) -> Scenario:
    if not isinstance(scale, Mapping):
        raise TypeError(f"scale must map names to factors, like {{'Resize': 0.5}}, not {scale!r}")
    calls, factors, loading, untimed = loop.calls, np.ones(len(loop.calls)), 1.0, 1.0
    waits = calls.in_stage("wait") & loop.own_calls & ~calls.in_worker
    for key, factor in scale.items():
        if isinstance(factor, bool) or not isinstance(factor, numbers.Real):
            raise TypeError(f"scale[{key!r}] must be a number, not {factor!r}")
        if not 0 <= factor < math.inf:
            raise ValueError(f"scale[{key!r}] must be finite and at least 0, not {factor}")
        if factor > _LARGEST_FACTOR:
            raise ValueError(f"scale[{key!r}] must be at most {_LARGEST_FACTOR:,}")
        is_known = key in (*STAGES, "other") or calls.named(key).any()
        name = key if is_known else ShownNames(loop.recording, rank=loop.rank).in_tables(key)
        chosen = calls.with_children(calls.named(name, f"{name}{RECOMPUTED}")) | calls.in_stage(key)
        if not chosen.any() and key not in (*STAGES, "other", UNTIMED):
            raise ValueError(_unknown_key_message(loop, key, loops))
        if (chosen & waits).any():  # a wait is only as long as the loading behind it
            loading *= factor
            chosen &= ~loop.loading_calls & ~calls.with_children(waits)
        untimed *= factor if key in ("other", UNTIMED) else 1.0
        factors[chosen] *= factor
    return Scenario(
        calls=factors, loading=loading, transfer=loading, serial=loading, untimed=untimed
    )


def _unknown_key_message(loop: Loop, key: str, loops: Sequence[Loop]) -> str:
    names = [loop.calls.names[code] for code in np.unique(loop.calls.name)]
    close = difflib.get_close_matches(str(key), [*STAGES, *names])
    hint = f"did you mean {' or '.join(map(repr, close))}?" if close else "summary() lists them"
    elsewhere = (one.loader for one in loops if one.calls.named(key).any())
    if other := next((name for name in elsewhere if name and name != loop.loader), None):
        hint = f"it ran in another loop, so give loader={other!r}"
    where = f"the steps of {loop.loader!r}" if loop.loader else "the steps"
    return f"scale has {key!r}, which is neither a stage nor a name timed in {where}; {hint}"
