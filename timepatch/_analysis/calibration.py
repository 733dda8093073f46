"""Measure what timing cost in a window: its steps, less the undisturbed steps around them.

What the recorder clocks of its own work leaves out that it also slows the job's code, by pushing
that out of the processor's caches. Windows fall at random, so the difference shows all of it.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from timepatch._analysis.calls import Calls
from timepatch._analysis.detail import recorded_in_detail
from timepatch._analysis.noise import error_of_median
from timepatch._analysis.recorded import RecordedLoop
from timepatch._tables.arrays import Flags, Floats, median, sums

_NEIGHBOURS = np.arange(-3, 3)  # places among the undisturbed steps, from the next one
_LEAST_PAIRS = 5
_LEAST, _MOST = 0.5, 3.0  # times our own figure; a step that took more was slow for another reason


def calibrated(loop: RecordedLoop) -> RecordedLoop:
    """The same loop, with our cost in its detailed steps scaled to what they show."""
    steps, batches, calls = loop.steps, loop.batches, loop.calls
    detailed = recorded_in_detail(loop.recording, steps)
    if detailed.all():
        return loop

    def of_batches(column: str) -> Floats:
        return sums(loop.step_of_batch, np.nan_to_num(batches[column]), len(steps))

    work = steps["duration"] - (of_batches("wait_time") if loop.workers else 0.0)
    in_main = _factors(work, np.nan_to_num(steps["overhead"]), detailed)
    in_fetch = _factors(of_batches("fetch_time"), of_batches("overhead"), detailed)
    in_worker = ~np.isnan(calls["worker"])
    is_loading = in_worker | _in_waits(loop)
    factor = np.where(is_loading, in_fetch[loop.step_of_call], in_main[loop.step_of_call])
    more = np.minimum((factor - 1) * calls["overhead"], calls["self_time"])
    more_inside = np.minimum((factor - 1) * calls["overhead_inside"], calls["duration"])
    return replace(
        loop,
        steps=steps.replace(overhead=steps["overhead"] * in_main),
        batches=batches.replace(
            overhead=batches["overhead"] * np.append(in_fetch, 1.0)[loop.step_of_batch]
        ),
        calls=calls.replace(
            self_time=calls["self_time"] - more,
            overhead=calls["overhead"] + more,
            duration=calls["duration"] - more_inside,
            overhead_inside=calls["overhead_inside"] + more_inside,
        ),
    )


def _in_waits(loop: RecordedLoop) -> Flags:
    calls = Calls(loop.calls)
    return calls.with_children(calls.in_stage("wait")) & (not loop.workers)


def _factors(times: Floats, claimed: Floats, detailed: Flags) -> Floats:
    """For each step, how many times our claimed cost it had. It is 1 unless that is clear."""
    factors, chosen = np.ones(len(times)), np.flatnonzero(detailed & (claimed > 0))
    # A step beside a window pays for opening or closing it.
    undisturbed = np.flatnonzero(np.convolve(detailed, np.ones(3))[1:-1] == 0)
    following = np.searchsorted(undisturbed, chosen)
    chosen, following = chosen[following > 0], following[following > 0]  # not the warm-up
    if len(chosen) < _LEAST_PAIRS:
        return factors
    near = undisturbed[np.clip(following[:, None] + _NEIGHBOURS, 0, len(undisturbed) - 1)]
    usual = np.median((times - claimed)[near], axis=1)
    seen = (times[chosen] - usual) / claimed[chosen]
    seen = seen[abs(seen - 1) < 2 * _MOST]
    if len(seen) >= _LEAST_PAIRS and abs(median(seen) - 1) > 2 * error_of_median(seen):
        factors[detailed] = np.clip(median(seen), _LEAST, _MOST)
    return factors
