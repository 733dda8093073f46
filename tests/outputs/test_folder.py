"""Reading a monitored run's folder: of other releases and machines, damaged, or very long."""

import json
import os
import shutil
import sys
import threading
import time
from pathlib import Path

import made_up
import pytest
from commands import finished

import timepatch
from timepatch._storage import folder, thinning
from timepatch._storage.folder_reader import read_run, read_steps
from timepatch._storage.folder_writer import FolderWriter
from timepatch._storage.parts import as_part

# A real run of two ranks, killed after 40 steps, but for its machine and date. Never make it anew.
KEPT = Path(__file__).with_name("folder1")


@pytest.fixture
def runs(tmp_path):
    return shutil.copytree(KEPT, tmp_path / "runs")


def words(path):
    return " ".join(str(timepatch.load(path).report()).split())


def change(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def parts_of(directory, index="index.json"):
    return [
        directory / part["name"] for part in json.loads((directory / index).read_text())["parts"]
    ]


def test_a_folder_of_format_1_opens_whole():
    run = timepatch.load(KEPT)
    assert run.steps().groupby("rank").size().to_dict() == {0: 40, 1: 40}
    assert run.steps()[["duration", "wait", "memory"]].notna().all(axis=None)
    assert run.batches()["consumed"].sum() == 80
    assert set(run.layers()["name"]) == {"Sequential", "Sequential.0", "Sequential.1"}
    assert run.report().bottleneck == "Numbers.__getitem__"
    assert words(KEPT).startswith("The run ended abruptly after step 39")


@pytest.mark.parametrize("name", ["running", "finished", "abrupt"])
def test_a_file_of_the_users_does_not_pass_for_a_state(runs, name):
    (runs / name).touch()
    assert words(runs) == words(KEPT)


def test_compare_takes_folders():
    run = timepatch.load(KEPT)
    assert str(timepatch.compare(KEPT, str(KEPT))) == str(timepatch.compare(run, run))


def test_the_commands_take_a_folder_and_need_no_torch(tmp_path):
    script = (
        "import sys; sys.modules['torch'] = None; from timepatch._cli import main; "
        f"sys.exit(main(['report', {str(KEPT)!r}]) or main(['compare', *[{str(KEPT)!r}] * 2]))"
    )
    done = finished(tmp_path, sys.executable, "-c", script)
    assert done.returncode == 0, done.stderr
    assert "ended abruptly" in done.stdout


@pytest.mark.parametrize(
    ("age", "beats", "state"),
    [
        (5, False, "running"),
        (3600, True, "running"),  # its clock is behind ours
        (-3600, True, "running"),
        (3600, False, "abrupt"),
        (-3600, False, "abrupt"),
    ],
)
def test_another_machines_run_is_judged_by_its_beat(runs, monkeypatch, age, beats, state):
    monkeypatch.setattr(folder, "_LISTENING", 100 if beats else 0.2)
    shutil.rmtree(runs / "process-0002")
    change(runs / "process-0001" / "process.json", **folder.process_identity())  # means nothing
    marker = (runs / "process-0001" / "abrupt").rename(runs / "process-0001" / "running")
    over = threading.Event()

    def beat():
        os.utime(marker, (0, time.time() - age))

    def keep_beating():
        while beats and not over.wait(0.05):
            beat()

    beat()
    thread = threading.Thread(target=keep_beating)
    thread.start()
    try:
        assert folder.latest_run(runs)[0].state == state
    finally:
        over.set()
        thread.join()


@pytest.mark.parametrize(
    "changes", [{"rank": 0}, {"job": "another"}, {"restart": "1"}, {"started": 2e9 * 2}]
)
def test_a_process_of_another_launch_is_no_rank_of_this_run(runs, changes):
    change(runs / "process-0001" / "process.json", rank=0)
    change(runs / "process-0002" / "process.json", rank=1)
    assert [len(run) for run in folder.runs(runs)] == [2]
    change(runs / "process-0002" / "process.json", **changes)
    assert [len(run) for run in folder.runs(runs)] == [1, 1]


@pytest.mark.parametrize("cut", [0, 0.5, None])
@pytest.mark.parametrize("which", ["index", "tail"])
def test_a_half_written_file_costs_only_the_last_write(runs, which, cut):
    directory = runs / "process-0001"
    path = directory / "index.json" if which == "index" else parts_of(directory)[-1]
    path.unlink() if cut is None else os.truncate(path, int(cut * path.stat().st_size))
    (directory / ".timepatch-0123.tmp").write_bytes(b"PK")
    older = json.loads((directory / "index-older.json").read_text())["steps"]
    assert len(timepatch.load(runs).steps()) == 40 + older > 40


def test_damage_that_loses_steps_is_told(runs):
    for part in (runs / "process-0001").glob("part-*"):
        part.write_bytes(part.read_bytes().replace(b"PAR1", b"PAR2"))
    assert len(timepatch.load(runs).steps()) == 40
    assert "Left out as damaged: 1 file" in words(runs)


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("process.json", {"format": 2}, "newer format"),
        ("process.json", {"rank": "0"}, "damaged"),
        ("index.json", {"parts": [{"name": "../x.zip", "steps": 1}]}, "no part"),
        ("index.json", {"parts": [{"name": "part-1.zip", "steps": 10**12}]}, "too large"),
        ("index.json", {"environment": {"monitor": {"memory": "much"}}}, "damaged"),
        ("index.json", {"environment": []}, "damaged"),
        ("index.json", {"recorded": 3}, "damaged"),
    ],
)
def test_a_bad_folder_is_refused_in_one_line(runs, file, changes, cause):
    change(runs / "process-0002" / file, **changes)
    with pytest.raises(ValueError, match=f"process-0002.*{cause}"):
        timepatch.load(runs)


def written_in_parts(recording, path, size):
    directory = folder.claim(path, 30, folder.launch(0, 1, 0))
    writer, count = FolderWriter(directory), len(recording.steps)
    tables = {name: getattr(recording, name) for name in ("steps", "calls", "batches")}
    for first in range(0, count, size):
        some = {n: t[t["step"].between(first, first + size - 1)] for n, t in tables.items()}
        writer.add(as_part(some))
        writer.tidy()
    environment = recording.environment | {"monitor": {"is_complete": True}}
    writer.publish(
        as_part({"epochs": recording.epochs}), {"steps": count, "environment": environment}
    )
    folder.mark_ended(directory, folder.FINISHED)
    return directory


def test_a_long_run_keeps_every_step_and_an_even_share_of_the_rest(tmp_path, monkeypatch):
    for name, value in {"MOST_STEPS": 400, "MOST_CALLS": 2000, "CONSECUTIVE_STEPS": 20}.items():
        monkeypatch.setattr(thinning, name, value)
    job = made_up.job(steps=2000, batch_size=1, loss=lambda step: 0.1 * (step % 50 == 7) + 1e-4)
    whole = timepatch.Timings(job)
    directory = written_in_parts(job, tmp_path, 100)
    run = timepatch.load(tmp_path)

    columns = ["step", "duration", "wait", "forward"]
    assert run.steps()[columns].equals(whole.steps()[columns])
    assert len(list(directory.glob("part-*"))) < 10
    assert len(run.batches()) == pytest.approx(400, rel=0.15)
    assert run.batches()["step"].mean() == pytest.approx(1000, rel=0.1)
    assert (run.to_dataframe()["stage"] != "wait").sum() == pytest.approx(2000, rel=0.4)
    for column in ("forward", "backward"):
        assert run.layers()[column].tolist() == pytest.approx(
            whole.layers()[column].tolist(), rel=0.02
        )
    (stall,) = (one for one in run.report().findings if one.code == "periodic_stall")
    assert stall.evidence["period"] == 50
    assert "Of the run's 2,000 steps" in words(tmp_path)
    assert words(run.save(tmp_path / "run.parquet")) == words(tmp_path)

    (rank,) = folder.latest_run(tmp_path)
    assert read_steps(rank, ["step"], since=1234)["step"].tolist() == list(range(1234, 2000))
    latest = read_run([rank], last_steps=50)
    assert latest.batches["step"].tolist() == list(range(1900, 2000))
