"""The finding `loader_restarted`."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from timepatch._analysis.findings import Finding
from timepatch._analysis.loops import Loop
from timepatch._analysis.rules.excess import commonest_location
from timepatch._analysis.rules.rule import Context, Evidence, RuleResult, gain
from timepatch._analysis.units import count, percent, seconds
from timepatch._recording.events import NEW_PASS
from timepatch._tables.arrays import known, mean, median, total

_OF_ALL_TIME = 0.1  # restarting a plain loader costs less, and does no harm
_LEAST_COST = 2e-4  # seconds a restart; making any iterator takes about this long
# What else the time of a restart looks like.
_SYMPTOMS = (
    "both_bound",
    "loader_starved",
    "periodic_stall",
    "slow_line",
    "slow_sampler",
    "slow_startup",
    "slow_transfer",
    "unused_prefetch",
)


def loader_restarted(context: Context) -> RuleResult | None:
    loop = context.loop
    if not loop.is_restarted:
        return None
    passes = len(loop.epochs)
    seen = Evidence(
        restarts=passes,
        batches_per_pass=np.count_nonzero(loop.step_of_batch >= 0) / passes,
        workers=loop.workers,
        startup=np.nan_to_num(mean(loop.epochs["iter_time"])) + _extra_first_wait(loop),
        shutdown=loop.epoch_shutdown,
    )
    cost = seen.startup + (seen.shutdown or 0.0)
    seen.share = min(cost * passes / _whole_time(loop), 1.0)
    if not (seen.share >= _OF_ALL_TIME and cost >= _LEAST_COST):
        return None

    batches = round(seen.batches_per_pass)
    often = "each batch" if batches == 1 else f"every {batches} batches"
    headline = (
        f"A new iterator over {loop.loader} is made for {often}, which takes "
        f"{percent(seen.share)} of the time."
    )
    workers = f", with {count(seen.workers, 'worker')}," if seen.workers else ""
    stopping = f", and stopping it {seconds(seen.shutdown)}" if seen.shutdown else ""
    fix = f"Making one iterator before the loop would {gain(seen.share)}."
    message = (
        f"{headline} Starting one{workers} takes {seconds(seen.startup)}{stopping}. Call iter() "
        "once before the loop, take batches with next(), and make a new one only when it runs "
        f"out: that would {gain(seen.share)}."
    )
    name = str(loop.loader)
    location = where_passes_begin(loop, [name])
    finding = Finding("loader_restarted", name, message, seen.share, location, vars(seen))
    return RuleResult(finding, fix, headline, seen.share, _SYMPTOMS)


def where_passes_begin(loop: Loop, loaders: Collection[str]) -> str | None:
    """The user's line that most often made an iterator over these loaders."""
    epochs, begun = loop.recording.epochs, loop.events(NEW_PASS)
    theirs = epochs["loader"].isin(loaders) & (epochs["rank"] == loop.rank)
    last = np.searchsorted(begun["start"], epochs["start"][theirs].dropna(), side="right") - 1
    return commonest_location(begun.iloc[last[last >= 0]])


def _extra_first_wait(loop: Loop) -> float:
    """How much longer a pass's first batch is waited for than a kept iterator's would be."""
    used, batches = loop.step_of_batch >= 0, loop.batches
    first, later = used & (batches["batch"] == 0), used & (batches["batch"] > 0)
    if loop.workers:  # they load while the loop computes
        computing = loop.per_step(loop.own_work) - _restarting(loop, in_steps=True) / len(
            loop.steps
        )
        anyway = max(median(batches["fetch_time"]) / loop.workers - computing, 0.0)
    else:
        anyway = known(mean(batches["wait_time"][later])) or mean(batches["fetch_time"][first])
    return float(np.fmax(mean(batches["wait_time"][first]) - anyway, 0.0))


def _whole_time(loop: Loop) -> float:
    return total(loop.steps["duration"]) + _restarting(loop, in_steps=False)


def _restarting(loop: Loop, *, in_steps: bool) -> float:
    """The time of making and stopping iterators, either inside the loop's steps or outside them."""
    epochs, starts = loop.epochs, loop.steps["start"]
    ends = starts + loop.steps["duration"] + np.nan_to_num(loop.steps["overhead"])
    took = np.append(epochs["iter_time"], epochs["shutdown_time"])
    middle = np.append(epochs["start"], epochs["shutdown_start"]) + took / 2
    inside = middle <= np.append(ends, -np.inf)[np.searchsorted(starts, middle) - 1]
    return total(took[inside == in_steps])
