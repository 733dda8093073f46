"""`version1.parquet` is a real run of 12 steps with two workers. Never regenerate it."""

from pathlib import Path

import pytest

import timepatch

FIXTURE = Path(__file__).with_name("version1.parquet")


def test_a_version_1_file_still_gives_its_tables():
    run = timepatch.load(FIXTURE)
    calls = run.to_dataframe()
    assert len(calls) == 198
    assert calls["duration"].sum() == pytest.approx(0.871543438, abs=1e-9)
    assert run.steps()["duration"].sum() == pytest.approx(0.28308723, abs=1e-9)
    assert run.batches()["consumed"].value_counts().to_dict() == {True: 12, False: 2}
    assert run.environment["versions"]["timepatch"] == "0.1.0"
    assert run.environment["loaders"]["DataLoader"]["num_workers"] == 2


def test_a_version_1_file_still_gives_every_output(tmp_path):
    run = timepatch.load(FIXTURE)
    assert run.report().bottleneck == "Squares.__getitem__"
    assert run.what_if(num_workers=4).speedup > 1.5
    for path in (run.to_html(tmp_path / "page.html"), run.to_trace(tmp_path / "trace.json")):
        assert "Squares.__getitem__" in path.read_text(encoding="utf-8")
    assert timepatch.load(run.save(tmp_path / "again.parquet")).summary().equals(run.summary())
