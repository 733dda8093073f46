import contextlib
import csv
import json
import os
import subprocess

import made_up
import pandas as pd
import pytest
from commands import TIMEPATCH, finished

import timepatch
from timepatch import Timings
from timepatch._cli import main


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(capfd):
    def call(*arguments):
        try:
            status = main(arguments)
        except SystemExit as stop:
            status = stop.code
        return status, *capfd.readouterr()

    return call


def save(name, **settings):
    run = Timings(made_up.job(**settings))
    run.save(name)
    return run


def model(scale):
    return {"Net": 0.1 * scale}


def test_report_prints_the_report_and_writes_every_output(command, tmp_path):
    run = save("mon été.parquet", workers=2, length=30)
    outputs = ["--html", "a page.html", "--trace", "trace.json", "--csv", "calls.csv"]
    status, out, err = command("report", "mon été.parquet", *outputs)
    assert (status, out) == (0, f"{run.report()}\n")
    assert err.count("wrote") == 3
    assert command("report", "--all", "mon été.parquet")[1] == f"{run.report()._in_full()}\n"
    assert 'id="verdict"' in (tmp_path / "a page.html").read_text(encoding="utf-8")
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    calls = run.to_dataframe()
    read = pd.read_csv("calls.csv", dtype=calls.dtypes.to_dict())
    pd.testing.assert_frame_equal(read, calls, rtol=1e-9, atol=1e-15)


def test_report_writes_itself_as_json(command, tmp_path):
    run = save("run.parquet", read=0.05, transforms={'a "quoted" é': 0.1})
    assert command("report", "run.parquet", "--json", "report.json")[0] == 0
    assert json.loads((tmp_path / "report.json").read_text()) == run.report().to_dict()
    status, _, err = command("report", "run.parquet", "--json", "run.parquet")
    assert (status, "named twice" in err) == (2, True)


def test_csv_labels_never_become_formulas(command):
    risky = ["=1+1", "+SUM(A1)", "-2", "@cmd", " =1"]
    harmless = ['a,"b";=1', "é[red]", "a=b"]
    save("run.parquet", transforms=dict.fromkeys(risky + harmless, 0.001), loader="=train", steps=1)
    assert command("report", "run.parquet", "--csv", "calls.csv")[0] == 0
    with open("calls.csv", newline="", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["stage"] == "transform"]
    assert {row["name"] for row in rows} == {*(f"'{name}" for name in risky), *harmless}
    assert {(row["loader"], row["device_time"]) for row in rows} == {("'=train", "")}


def test_control_characters_reach_a_csv_only_as_escapes(command):
    names = ["\t=1", "\r=1", "a\nb", "\x1b[2J", "a\x00\x7f\x9b\u2028"]
    save("run.parquet", transforms=dict.fromkeys(names, 0.001), steps=1)
    assert command("report", "run.parquet", "--csv", "calls.csv")[0] == 0
    written = set(pd.read_csv("calls.csv").query("stage == 'transform'")["name"])
    assert written == {r"'\t=1", r"'\r=1", r"a\nb", r"\x1b[2J", r"a\x00\x7f\x9b\u2028"}


def test_an_empty_run_gives_every_output(command):
    Timings(made_up.empty()).save("run.parquet")
    assert command("report", "run.parquet", "--csv", "c", "--html", "h", "--trace", "t")[0] == 0
    assert list(pd.read_csv("c")) == list(timepatch.load("run.parquet").to_dataframe())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["report", "absent.parquet"], "does not exist"),
        (["report", "line\nbreak"], "does not exist"),
        (["report", "notes.txt"], "not a timepatch recording"),
        (["report", "run.parquet", "run.parquet"], "both hold rank 0"),
        (["report", "run.parquet", "--html", "absent/page.html"], "no folder"),
        (["report", "run.parquet", "--csv", "./run.parquet"], "would be overwritten"),
        (["report", "run.parquet", "--csv", "out", "--html", "out"], "would be overwritten"),
        (["report", "run.parquet", "--csv", ""], "empty"),
        (["compare", "run.parquet", "notes.txt"], "not a timepatch recording"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(command, tmp_path, arguments, cause):
    save("run.parquet", steps=2)
    (tmp_path / "notes.txt").write_text("notes")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, out, err = command(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("after", "limit", "status", "reason"),
    [
        ({"layers": model(1.3)}, "10", 1, "failed"),
        ({"layers": model(1.03)}, "2%", 1, "failed"),
        ({"layers": model(1.3)}, "40", 0, "passed"),
        ({"layers": model(0.5)}, "0", 0, "passed"),
        ({"layers": model(1), "read": 0.01}, "5", 0, "passed"),  # hidden behind the model
        ({"layers": model(1), "other": lambda step: 2.0 * (step == 12)}, "5", 0, "within noise"),
        ({"layers": model(9), "steps": 2}, "10", 2, "too few steps"),
    ],
)
def test_the_gate_fails_only_for_steps_that_are_surely_slower(
    command, after, limit, status, reason
):
    common = {"workers": 2, "noise": 0.005}
    old, new = save("old", layers=model(1), **common), save("new", seed=1, **common, **after)
    text = f"{timepatch.compare(old, new)}\n"
    gated, out, err = command("compare", "old", "new", "--fail-over", limit)
    assert (gated, out) == (status, text)
    assert reason in err


def test_without_a_gate_a_slower_run_is_no_failure(command):
    old, new = save("old", layers=model(1)), save("new", layers=model(2))
    assert command("compare", "old", "new") == (0, f"{timepatch.compare(old, new)}\n", "")


def test_the_gate_does_not_pass_a_run_that_recorded_nothing(command):
    save("old")
    Timings(made_up.empty()).save("new")
    assert command("compare", "old", "new", "--fail-over", "10")[0] == 2


@pytest.mark.parametrize("limit", ["nan", "inf", "-1", "1,5", "ten"])
def test_a_limit_that_is_no_percentage_is_refused(command, limit):
    status, _, err = command("compare", "old", "new", f"--fail-over={limit}")
    assert status == 2
    assert "is not a percentage" in err


def test_compare_takes_every_rank_of_a_job(command):
    for rank in (0, 1):
        save("old-{rank}", rank=rank, world_size=2, layers=model(1))
        save("new-{rank}", rank=rank, world_size=2, layers=model(1 + rank))
    assert command("compare", "old-0", "new-0", "--fail-over", "10")[0] == 0
    assert command("compare", "old-{rank}", "new-{rank}", "--fail-over", "10")[0] == 1


def test_a_label_that_the_output_cannot_encode_costs_no_report(tmp_path):
    save("run.parquet", transforms={"画[red]": 0.05})
    done = finished(tmp_path, *TIMEPATCH, "report", "run.parquet", PYTHONIOENCODING="ascii")
    assert done.returncode == 0
    assert "?[red]" in done.stdout


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_terminal_gets_colour_and_labels_stay_text():
    import pty

    save("run.parquet", transforms={"[red]x\x1b[2J": 0.05})
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [*TIMEPATCH, "report", "run.parquet"], stdout=theirs, env={**os.environ, "TERM": "xterm"}
    ) as process:
        os.close(theirs)
        output = b""
        with contextlib.suppress(OSError):  # how Linux says that the other end has closed
            while chunk := os.read(ours, 4096):
                output += chunk
    os.close(ours)
    assert process.returncode == 0
    assert b"\x1b[1m" in output
    assert b"[red]x" in output
    assert b"\x1b[2J" not in output


def test_a_reader_that_stops_early_costs_no_output_file(tmp_path):
    save("run.parquet")
    reading, writing = os.pipe()
    os.close(reading)
    command = [*TIMEPATCH, "report", "run.parquet", "--csv", "calls.csv"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert (done.returncode, done.stderr.strip()) == (0, "timepatch: wrote 'calls.csv'")
