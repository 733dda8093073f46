"""Files of earlier and later releases open. Files that no run could have made are refused."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import made_up
import numpy as np
import pandas as pd
import pytest

import timepatch
from timepatch import Timings
from timepatch._storage import layout, parquet
from timepatch._tables.loop_thread import loop_threads
from timepatch._tables.schema import CALLS, PUBLIC_CALLS, SECONDS, STEPS, TABLES, conform

VERSION_1 = Path(__file__).parents[1] / "outputs" / "version1.parquet"


@pytest.fixture
def recording():
    return made_up.job(workers=2, steps=6)


@pytest.fixture
def reopened(tmp_path):
    return lambda recording: timepatch.load(Timings(recording).save(tmp_path / "run.parquet"))


def test_what_an_older_file_lacks_is_not_measured():
    old = timepatch.load(VERSION_1)._recording()
    for column in (old.calls["overhead"], old.batches["overhead"], old.steps["detailed"]):
        assert len(column) > 0
        assert column.isna().all()
    wait = old.calls[old.calls["stage"] == "wait"].iloc[0]
    assert loop_threads(old) == {0: (wait["pid"], wait["thread"])}


def test_tables_columns_and_stages_of_a_later_release_do_no_harm(recording, tmp_path, monkeypatch):
    later = replace(
        recording,
        calls=recording.calls.assign(
            stage=recording.calls["stage"].cat.rename_categories({"optimizer": "update"}), heat=1.0
        ),
        steps=recording.steps.assign(update=recording.steps["optimizer"], optimizer=np.nan),
    )
    vars(later)["omens"] = pd.DataFrame({"time": [1.0]})
    tables = {**TABLES, "steps": {**STEPS, "update": SECONDS}, "omens": {"time": SECONDS}}
    monkeypatch.setattr(parquet, "TABLES", tables)
    monkeypatch.setattr(parquet, "PUBLIC_CALLS", {**PUBLIC_CALLS, "heat": SECONDS})
    run = timepatch.load(Timings(later).save(tmp_path / "run.parquet"))
    assert run.steps()["call"].tolist() == recording.steps["optimizer"].tolist()
    assert (run.to_dataframe()["stage"] == "call").sum() == 6
    assert run.report().bottleneck is not None


@pytest.mark.parametrize("steps", [{"start": None}, {"step": SECONDS}, {"overhead": "Int64"}])
def test_a_lost_or_retyped_column_is_damage(recording, reopened, monkeypatch, steps):
    columns = {name: dtype for name, dtype in (STEPS | steps).items() if dtype}
    monkeypatch.setattr(parquet, "TABLES", {**TABLES, "steps": columns})
    with pytest.raises(ValueError, match=f"column '{next(iter(steps))}' is missing or has another"):
        reopened(recording)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"world_size": 10**12}, "world_size"),
        ({"world_size": "8"}, "world_size"),
        ({"world_size": None}, "world_size"),
        ({"rank": -1}, "rank"),
        ({"rank": 3}, "rank"),
        ({"ranks": {"x": {"rank": 0, "world_size": 1}}}, "ranks"),
        ({"ranks": {"0": {"rank": 0, "world_size": 10**12}}}, "world_size"),
        ({"ranks": [0]}, "ranks"),
        ({"cores": {"usable": float("nan")}}, "usable"),
        ({"overhead": float("inf")}, "overhead"),
        ({"loaders": {"DataLoader": {"num_workers": 10**9}}}, "num_workers"),
        ({"loaders": {"DataLoader": 3}}, "loaders"),
        ({"not_measured": ["x"]}, "not_measured"),
        ({"memory_limit": {"host": "all"}}, "host"),
        ({"memory_held": {"cpu": {"parameters": -1}}}, "memory_held"),
        ({"padding": {"train": {"Net": {"tokens": 0}}}}, "padding"),
    ],
    ids=str,
)
def test_an_absurd_environment_is_refused(recording, tmp_path, change, named):
    changed = replace(recording, environment=recording.environment | change)
    path = Timings(changed).save(tmp_path / "run-{rank}.parquet")
    with pytest.raises(ValueError, match=f"is damaged: .*{named}"):
        timepatch.load(path)


@pytest.mark.parametrize(
    ("table", "column", "value", "named"),
    [
        ("calls", "duration", np.inf, "duration is inf"),
        ("calls", "self_time", -1.0, "self_time is -1"),
        ("calls", "start", 1e300, "start is 1e"),
        ("calls", "start", np.nan, "no start"),
        ("calls", "id", 0, "same id"),
        ("calls", "id", 10**15, "id is 1e"),
        ("calls", "worker", 10**9, "worker is 1e"),
        ("steps", "duration", -np.inf, "duration is -inf"),
        ("steps", "step", 0, "same number"),
        ("steps", "step", -4, "step is -4"),
        ("batches", "batch", 2**62, "batch is 4"),
        ("epochs", "workers", 10**9, "workers is 1e"),
    ],
)
def test_an_absurd_value_is_refused(recording, reopened, table, column, value, named):
    changed = getattr(recording, table).copy()
    changed.loc[changed.index[-1], column] = value
    with pytest.raises(ValueError, match=f"is damaged: .*{named}"):
        reopened(replace(recording, **{table: changed}))


def test_a_parent_may_come_later_but_not_in_a_circle(reopened):
    lone = made_up.lone_calls([0.1] * 4)

    def with_parents(*parents):
        return replace(lone, calls=conform(lone.calls.assign(id=range(4), parent=parents), CALLS))

    assert len(reopened(with_parents(1, 2, 3, None)).to_dataframe()) == 4
    for parents in ((0, None, None, None), (None, 3, 1, 2)):
        with pytest.raises(ValueError, match="inside itself"):
            reopened(with_parents(*parents))


def repeated(rows, **columns):
    alike = {"name": "f", "stage": "call", "duration": 1.0, "self_time": 1.0, "rank": 0}
    return conform(pd.DataFrame({**alike, **columns}, index=range(rows)), CALLS)


def test_the_most_regular_run_there_could_be_still_opens(reopened):
    count = 2 * layout.SMALL_ROWS
    calls = repeated(count, id=np.arange(count), start=np.arange(count))
    assert len(reopened(replace(made_up.empty(), calls=calls)).to_dataframe()) == count


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space that holds")
def test_many_rows_in_a_tiny_file_get_one_line_within_1_gb(tmp_path):
    calls = repeated(layout.SMALL_ROWS, id=0, start=0.0)
    path = Timings(replace(made_up.empty(), calls=lambda: iter([calls] * 3))).save(tmp_path / "run")
    command = ["sh", "-c", 'ulimit -v 1048576; exec "$@"', "sh", sys.executable, "-m", "timepatch"]
    few_threads = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # each reserves address space
    done = subprocess.run([*command, "report", path], capture_output=True, env=few_threads)
    (line,) = done.stderr.splitlines()
    assert done.returncode != 0
    assert b"packs 300,000 calls into" in line
