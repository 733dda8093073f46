"""A long run's calls are read a slice at a time, and its lines are worked out a span at a time."""

import jobs_in_parts
import numpy as np
import pandas as pd
import pytest

import timepatch
from timepatch._tables import lines_table, slices
from timepatch._tables.build import build


@pytest.fixture(scope="module")
def run():
    return jobs_in_parts.persistent_workers(lambda run: None)


@pytest.mark.parametrize("saved", [False, True])
def test_a_slice_holds_whole_steps_with_their_workers_calls(run, saved, monkeypatch, tmp_path):
    whole = run._recording().calls
    monkeypatch.setattr(slices, "SLICE_ROWS", 200)
    recording = (timepatch.load(run.save(tmp_path / "run")) if saved else run)._recording()
    pd.testing.assert_frame_equal(recording.calls, whole, check_exact=True)
    found = list(recording.whole_step_slices())
    assert len(found) > 2
    assert max(map(len, found)) <= 3 * slices.SLICE_ROWS
    assert sorted(np.concatenate([each["id"] for each in found])) == list(whole["id"])
    steps = [step for each in found for step in each["step"].dropna().unique()]
    assert sorted(steps) == list(recording.steps["step"])


def test_lines_in_short_spans_add_up_as_in_one(run, monkeypatch):
    """Our cost in a line that spans a cut is divided by length, so it may fall a little apart."""
    whole = run._recording()
    monkeypatch.setattr(lines_table, "_CALLS_AT_ONCE", 25)
    in_spans, key = build(run._session.snapshot()), ["in_worker", "file", "line"]
    one, other = (r.lines.groupby(key, observed=True)["self_time"].sum() for r in (in_spans, whole))
    assert list(one.index) == list(other.index)
    our_cost = whole.steps["overhead"].sum() + whole.batches["overhead"].sum()
    assert (one - other).abs().sum() <= our_cost + 0.05 * other.sum()


def test_the_environment_builds_no_table(monkeypatch):
    run = jobs_in_parts.spans_round_epochs(lambda run: None)
    monkeypatch.delattr(pd.DataFrame, "__init__")
    assert list(run.environment["loaders"]) == ["DataLoader"]
