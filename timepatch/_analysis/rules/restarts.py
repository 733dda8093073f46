"""The finding `loader_restarted`."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from timepatch._analysis.epochs import REST_OF_ITER, SHUTDOWN, STARTING_WORKERS
from timepatch._analysis.events import commonest_location
from timepatch._analysis.findings import Finding
from timepatch._analysis.loops import Loop
from timepatch._analysis.path import CriticalPath
from timepatch._analysis.rules.rule import Context, Evidence, Explanation, gain
from timepatch._analysis.units import count, percent, seconds
from timepatch._recording.events import NEW_PASS
from timepatch._tables.arrays import known, mean, median, ratio, total

_OF_ALL_TIME = 0.1  # restarting a plain loader costs less, and does no harm
_LEAST_COST = 2e-4  # seconds a restart; making any iterator takes about this long


def loader_restarted(context: Context) -> Explanation | None:
    path, loop, epochs = context.path, context.loop, context.path.epochs
    if not loop.is_restarted:
        return None
    passes, first_wait = len(loop.epochs), _extra_first_wait(path)
    seen = Evidence(
        restarts=passes,
        batches_per_pass=np.count_nonzero(loop.step_of_batch >= 0) / passes,
        workers=loop.workers,
        startup=np.nan_to_num(mean(loop.epochs["iter_time"])) + first_wait,
        shutdown=epochs.shutdown,
    )
    cost = seen.startup + (seen.shutdown or 0.0)
    # With workers, every wait is for the first batches of a pass.
    waiting = path.named(path.loading.wait_name)
    part = waiting if loop.workers else waiting.at_most(first_wait / epochs.steps)
    part |= path.of_epoch(cost - first_wait, STARTING_WORKERS, REST_OF_ITER, SHUTDOWN)
    if epochs.sampler:
        part |= path.named(epochs.sampler)
    saved = part.at_most(cost / epochs.steps)
    seen.share = ratio(saved.time, path.time)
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
    message = (
        f"{headline} Starting one{workers} takes {seconds(seen.startup)}{stopping}. Call iter() "
        "once before the loop, take batches with next(), and make a new one only when it runs "
        f"out: that would {gain(seen.share)}."
    )
    name = str(loop.loader)
    location = where_passes_begin(loop, [name])
    finding = Finding("loader_restarted", name, message, path.share(saved), location, vars(seen))
    return Explanation(finding, headline, part)


def where_passes_begin(loop: Loop, loaders: Collection[str]) -> str | None:
    """The user's line that most often made an iterator over these loaders."""
    epochs, begun = loop.recording.epochs, loop.events(NEW_PASS)
    theirs = epochs["loader"].isin(loaders) & (epochs["rank"] == loop.rank)
    last = np.searchsorted(begun["start"], epochs["start"][theirs].dropna(), side="right") - 1
    return commonest_location(begun.iloc[last[last >= 0]])


def _extra_first_wait(path: CriticalPath) -> float:
    """How much longer a pass's first batch is waited for than a kept iterator's would be."""
    loop = path.loop
    used, batches = loop.step_of_batch >= 0, loop.batches
    first, later = used & (batches["batch"] == 0), used & (batches["batch"] > 0)
    if loop.workers:  # they load while the loop computes
        restarting = total(loop.epochs["iter_time"]) + total(loop.epochs["shutdown_time"])
        in_each_step = restarting * path.epochs.share_in_steps / len(loop.steps)
        computing = loop.per_step(loop.own_work) - in_each_step
        anyway = max(median(batches["fetch_time"]) / loop.workers - computing, 0.0)
    else:
        anyway = known(mean(batches["wait_time"][later])) or mean(batches["fetch_time"][first])
    return float(np.fmax(mean(batches["wait_time"][first]) - anyway, 0.0))
