"""Why the loop waited for each batch."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from timepatch._analysis.arrays import Floats, Table, mean, median

# Workers drift apart by chance, so a batch blocks others only if it took this many medians.
_SLOW_BATCH = 1.5


@dataclass(frozen=True, eq=False)
class Waits:
    """Seconds for each batch. With workers, the first five add up to its wait."""

    startup: Floats  # what an epoch's first batch took beyond the usual wait
    starved: Floats  # the workers had nothing ready
    blocked: Floats  # a slow batch held up finished ones
    transfer: Floats  # it was finished, and on its way between the processes
    unknown: Floats  # its worker sent no timings
    held: Floats  # the part of `starved` in which a finished batch's worker was too busy to send it
    launch: Floats  # the part of `startup` before the worker began to load


def split_waits(batches: Table, workers: int) -> Waits:
    """`batches` are one loader's, in order of epoch and batch, unconsumed ones included."""
    if not workers:
        return Waits(*[np.zeros(len(batches))] * 7)
    wait = np.nan_to_num(batches["wait_time"])
    startup = _startup(batches, workers)
    asked = batches["wait_start"] + startup
    got = batches["wait_start"] + wait
    finished = batches["fetch_start"] + batches["fetch_time"]
    handed = np.clip(finished, asked, got)

    later_finished = np.append(np.fmin.accumulate(finished[::-1])[::-1], np.nan)[1:]
    usual = median(batches["fetch_time"])
    excess = np.where(batches["fetch_time"] > _SLOW_BATCH * usual, batches["fetch_time"] - usual, 0)
    blocked = np.nan_to_num(np.clip(handed - np.maximum(asked, later_finished), 0.0, excess))

    held = _held_up(batches, handed, got)
    return Waits(
        startup=startup,
        starved=np.nan_to_num(handed - asked) - blocked + held,
        blocked=blocked,
        transfer=np.nan_to_num(got - handed) - held,
        unknown=np.where(np.isnan(handed), wait - startup, 0.0),
        held=held,
        launch=np.nan_to_num(np.clip(batches["fetch_start"] - batches["wait_start"], 0, startup)),
    )


def usual_first_wait(waits: Floats, numbers: Floats, workers: int) -> float:
    """The wait for the first batch of a later round: workers that start together end together."""
    return float(np.nan_to_num(mean(waits[(numbers > 0) & (numbers % workers == 0)])))


def _startup(batches: Table, workers: int) -> Floats:
    wait, epoch = batches["wait_time"], batches.codes("epoch")
    waited = np.flatnonzero(~np.isnan(wait))
    waited = waited[np.lexsort((batches["wait_start"][waited], epoch[waited]))]
    _, firsts, counts = np.unique(epoch[waited], return_index=True, return_counts=True)
    # Out of order, any worker's first batch may open the epoch. Timing may also begin midway.
    began_at = np.minimum.reduceat(batches["batch"][waited], firsts) if len(firsts) else firsts
    arrival = np.arange(len(waited)) + np.repeat(began_at - firsts, counts)
    opening = waited[arrival == 0]
    startup = np.zeros(len(batches))
    usual = usual_first_wait(wait[waited], arrival.astype(np.float64), workers)
    startup[opening] = np.maximum(wait[opening] - usual, 0.0)
    return startup


def _held_up(batches: Table, handed: Floats, got: Floats) -> Floats:
    """A worker that computes its next batch holds the lock that sending this one needs."""
    order = np.lexsort((batches["fetch_start"], batches["worker"]))
    this, following = order[:-1], order[1:]
    began, took = batches["fetch_start"][following], batches["fetch_time"][following]
    overlap = np.minimum(got[this], began + took) - np.maximum(handed[this], began)
    computing = batches["cpu_time"][following] + np.nan_to_num(batches["runqueue_time"][following])
    share = (computing / np.maximum(took, 1e-9)).clip(0.0, 1.0)
    same_worker = batches["worker"][this] == batches["worker"][following]
    held = np.zeros(len(batches))
    held[this] = np.nan_to_num(overlap.clip(min=0.0) * share * same_worker)
    return held
