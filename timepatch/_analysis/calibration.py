"""Under a budget, learn what a detailed step really cost from the coarse steps around it.

The recorder's own figure leaves out that the code of a lone detailed step runs cold. Since those
steps are chosen at random, whatever they take beyond their neighbours is our cost.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from timepatch._analysis.calls import Calls
from timepatch._analysis.detail import recorded_in_detail
from timepatch._analysis.recorded import RecordedLoop
from timepatch._tables.arrays import Flags, Floats, median, sums

_NEIGHBOURS = np.array([-4, -3, -2, 2, 3, 4])  # not the very next, which pay for switching
_LEAST_PAIRS = 5
_LEAST, _MOST = 0.5, 3.0  # times our own figure; a step that took more was slow for another reason
_ERROR_OF_MEDIAN = 1.86  # times the median deviation, over the root of their number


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
    near = np.clip(chosen[:, None] + _NEIGHBOURS, 0, len(times) - 1)
    has_neighbours = (~detailed[near]).any(axis=1)
    chosen, near = chosen[has_neighbours], near[has_neighbours]
    if len(chosen) < _LEAST_PAIRS:
        return factors
    usual = np.nanmedian(np.where(detailed[near], np.nan, (times - claimed)[near]), axis=1)
    seen = (times[chosen] - usual) / claimed[chosen]
    seen = seen[abs(seen - 1) < 2 * _MOST]
    if len(seen) >= _LEAST_PAIRS:
        middle = median(seen)
        error = _ERROR_OF_MEDIAN * median(abs(seen - middle)) / np.sqrt(len(seen))
        if abs(middle - 1) > 2 * error:
            factors[detailed] = np.clip(middle, _LEAST, _MOST)
    return factors
