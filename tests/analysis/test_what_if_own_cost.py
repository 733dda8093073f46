"""Predictions leave out the ways in which recording slows a job, and allow for the doubt."""

from dataclasses import replace

import numpy as np
import pytest
from made_up import MS, job

from timepatch import Timings
from timepatch._analysis.loops import find_loops

BUSY = {"steps": 32, "read": 10 * MS, "transforms": {}, "on_core": 1.0}


def predicted(recording, **change):
    return Timings(recording).what_if(**change).step_time


def with_columns(recording, table, **columns):
    return replace(recording, **{table: getattr(recording, table).assign(**columns)})


def test_the_range_allows_that_timing_cost_twice_what_it_counted():
    free, costly = (Timings(job(overhead=ours)).what_if() for ours in (0.0, 0.5 * MS))
    assert costly.step_time == pytest.approx(free.step_time, rel=0.01)
    assert costly.low < 0.8 * free.low


@pytest.mark.parametrize("workers", [0, 2])
def test_first_batches_that_tracing_slowed_severalfold_are_left_out(workers):
    def read(index):  # two batches of four samples, for each of four workers
        return 80 * MS if index < 32 else 10 * MS

    traced = job(workers=4, **BUSY | {"read": read})
    counted = np.where(traced.batches["batch"] < 8, 200 * MS, 0.0)  # of a true 280
    traced = with_columns(traced, "batches", overhead=counted)
    expected = predicted(job(workers=4, **BUSY), num_workers=workers)
    assert predicted(traced, num_workers=workers) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("workers", [0, 2])
def test_time_that_our_code_queued_for_a_core_is_not_taken_from_the_models_cpu_time(workers):
    """A step computes for 10 ms, 2 of them ours, and queues four times as long as it computes."""
    crowded = job(
        workers=workers, layers={"Net": 40 * MS}, backward=0.0, other=10 * MS, optimizer=0.0
    )
    cpu = {"cpu_time": 10 * MS, "process_cpu_time": 10 * MS, "runqueue_time": 40 * MS}
    crowded = with_columns(crowded, "steps", overhead=10 * MS, **cpu)
    steps = find_loops(crowded)[0].steps
    assert steps["cpu_time"] == pytest.approx(8 * MS)
    assert steps["runqueue_time"] == pytest.approx(32 * MS)


def test_the_range_allows_that_a_model_which_stops_waiting_runs_faster():
    starved = Timings(job(workers=1, steps=48, read=50 * MS, transforms={}))
    found = starved.what_if(num_workers=16)
    assert found.low < 0.8 * found.step_time
    unchanged = starved.what_if()
    assert unchanged.low > 0.9 * unchanged.step_time
