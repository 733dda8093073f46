"""Findings about single samples that take far longer to load than the rest."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from timepatch._analysis.calls import with_inner
from timepatch._analysis.findings import Finding
from timepatch._analysis.loops import Loop
from timepatch._analysis.predict.workload import Scenario, faster
from timepatch._analysis.rules.rule import WORTH_TRYING, Context, Evidence, Explanation, gain
from timepatch._analysis.units import listed, seconds
from timepatch._tables.arrays import (
    Flags,
    Floats,
    Integers,
    mean,
    median,
    sums,
    total,
    weighted_median,
)

_LEAST_SAMPLES = 8  # fewer have no usual time to compare with
# A slow sample passes all three of these.
_TIMES_THE_MEDIAN = 10  # ordinary files differ a few times in size, but not this much
_OF_A_BATCH = 0.5  # a smaller excess is lost among the batch's other samples
_LEAST_EXCESS = 0.02  # seconds; the system's scheduler causes shorter pauses
_QUICK = 0.5  # of the least excess: a load with less than this clears its sample
_FIRST_SAMPLE_EXCESS = 0.15  # seconds that imports and opening files may add to a process's first
_MOST_PROCESSES = 0.5  # if more than this share of them start slowly, the cause is set-up
_RARE = 0.2  # of the samples; with more, the whole loader is slow
_MOST_INDICES = 100  # kept in the evidence


@dataclass(frozen=True, eq=False)
class _Samples:
    """The loads of single samples. Each array has one value for each load, unless it says not."""

    rows: Integers  # of the calls that loaded them; fastai reads and transforms in separate calls
    sample_of_row: Integers  # for each of `rows`
    index: Integers  # in the dataset
    step: Integers
    process: Floats
    time: Floats  # of one load, without any garbage collection that ran inside it
    loads: Floats  # how many it stands for; in a long run, quick loads are merged or left out

    @cached_property
    def usual_time(self) -> float:
        return weighted_median(self.time, self.loads)

    @property
    def first_in_process(self) -> Integers:
        """The position of each process's first load."""
        return np.unique(self.process, return_index=True)[1]


def slow_sample(context: Context) -> Explanation | None:
    loop, predictor, samples = context.loop, context.predictor, _samples(context.loop)
    if total(samples.loads) < _LEAST_SAMPLES:
        return None
    slow = _slow(loop, samples)
    if not slow.any() or total(samples.loads[slow]) > _RARE * total(samples.loads):
        return None

    worst_first = np.argsort(-samples.time[slow], kind="stable")
    indices = list(dict.fromkeys(samples.index[slow][worst_first].tolist()))
    inside = np.zeros(len(loop.calls), dtype=bool)
    inside[samples.rows[slow[samples.sample_of_row]]] = True
    inside = loop.calls.with_children(inside) & ~loop.calls.in_stage("gc")
    name = next(iter(loop.calls.by_name(loop.self_time, inside)))
    usual = samples.usual_time
    seen = Evidence(
        samples=len(indices),
        loads=np.count_nonzero(slow),
        slowest_index=indices[0],
        indices=",".join(map(str, indices[:_MOST_INDICES])),
        longest_time=samples.time[slow].max(),
        median_time=usual,
        saving_at_median=predictor.saving(faster(inside, usual / mean(samples.time[slow]))),
    )
    which = f"{'Sample' if seen.samples == 1 else 'Samples'} {listed(indices)}"
    took = (
        f"took {'' if seen.loads == 1 else 'up to '}{seconds(seen.longest_time)} to load, "
        f"against a median of {seconds(seen.median_time)}, mostly in {name}."
    )
    message = f"{which} {took} "
    if seen.loads == 1 and slow[samples.first_in_process].any():
        message += "It was the first that its process loaded, so this may be one-off set-up. "
    saving, them = seen.saving_at_median, "it" if seen.samples == 1 else "them"
    message += f"Bringing {them} down to the usual cost would {gain(saving)}."

    action = None
    blocked = loop.per_step(loop.of_batches(loop.waits.blocked))
    if blocked > WORTH_TRYING * loop.step_time and loop.settings.get("kind") == "torch":
        unordered = seen.saving_out_of_order = predictor.saving(Scenario(in_order=False))
        if unordered >= WORTH_TRYING:
            action = {"in_order": False}
            message += f" If order does not matter, in_order=False would {gain(unordered)}."
    return Explanation(
        Finding("slow_sample", name, message, saving, evidence=vars(seen), action=action),
        f"Limited by slow samples: {which.lower()} {took}",
        context.path.fetching.at_most(saving * loop.step_time),
    )


def _samples(loop: Loop) -> _Samples:
    table = loop.calls.table
    rows = np.flatnonzero(
        loop.calls.outermost(loop.loading_calls & ~np.isnan(table["sample_index"]))
    )
    keys = table["sample_index"][rows] * len(loop.steps) + loop.step_of_call[rows]
    sample_of_row = pd.factorize(keys)[0]
    first_rows = rows[np.unique(sample_of_row, return_index=True)[1]]
    collecting = np.where(loop.calls.in_stage("gc"), table["self_time"], 0.0)
    own_time = (table["duration"] - with_inner(collecting, loop.calls.parent)) / loop.calls.count
    return _Samples(
        rows=rows,
        sample_of_row=sample_of_row,
        index=table["sample_index"][first_rows].astype(np.int64),
        step=loop.step_of_call[first_rows],
        process=table["pid"][first_rows],
        time=sums(sample_of_row, own_time[rows], len(first_rows)),
        loads=(loop.calls.count * loop.stands_for)[first_rows],
    )


def _slow(loop: Loop, samples: _Samples) -> Flags:
    usual = samples.usual_time
    # A sample that only waited for a core is not slow. Where that wait was not measured for its
    # batch, it may have been as long as the longest that was.
    queued = loop.batches["runqueue_time"]
    queued = np.where(np.isnan(queued), np.fmax.reduce(queued, initial=0.0), queued)
    excess = samples.time - usual - loop.of_batches(queued)[samples.step]
    batch_time = median(loop.batches["fetch_time"])
    least = max((_TIMES_THE_MEDIAN - 1) * usual, _OF_A_BATCH * batch_time, _LEAST_EXCESS)
    slow: Flags = excess > least
    first = samples.first_in_process
    is_set_up = len(first) > 1 and slow[first].mean() > _MOST_PROCESSES
    slow[first] &= (excess[first] > _FIRST_SAMPLE_EXCESS) & (not is_set_up)
    if slow.any() and len(loop.epochs) > 1:
        quickest = _quickest_loads(loop, samples.index[slow])
        slow &= ~np.isin(samples.index, quickest.index[quickest < usual + _QUICK * least])
    return slow


def _quickest_loads(loop: Loop, indices: Integers) -> pd.Series[float]:
    """The least time that each of these samples took in any epoch.

    This reads the whole recording, since the loop's own table drops the quick loads of a long run.
    """
    found = []
    for calls in loop.recording.whole_step_slices():
        calls = calls[calls["sample_index"].isin(indices)]
        calls = calls[(calls["rank"].fillna(0) == loop.rank) & calls["loader"].isin([loop.loader])]
        found.append(calls[["id", "parent", "sample_index", "epoch", "duration"]])
    calls = pd.concat(found)
    outermost = calls[~calls["parent"].isin(calls["id"])]
    in_each_epoch = outermost.groupby(["sample_index", "epoch"])["duration"].sum()
    return in_each_epoch.groupby("sample_index").min()
