"""An output replaces only an earlier output of its own kind, and never an input."""

import json
import os
import shutil
from pathlib import Path

import made_up
import pandas as pd
import pytest

import timepatch
from timepatch._cli import main
from timepatch._cli.results import Output, save, set_aside
from timepatch._storage import outputs

HERE = Path(__file__).parent
OPTIONS = ["--html", "--json", "--trace", "--csv"]
TRACE = {"displayTimeUnit": "ms", "traceEvents": [{"ph": "X", "name": "a", "tid": 7, "ts": 0}]}
THE_USERS = {
    "train.py": "print('ran')",
    "page.html": '<!DOCTYPE html>\n<html lang="en">\n<head>\n<title>On timepatch</title>',
    "review.json": json.dumps({"verdict": "good", "notes": []}, indent=2),
    "profiler.json": json.dumps({"schemaVersion": 1, **TRACE}, indent=2),
    "viewer.json": json.dumps(TRACE, separators=(",", ":")),
    "people.csv": '"id","parent","name"\n1,0,"a"\n',
}


@pytest.fixture(scope="module")
def every_file(tmp_path_factory):
    """Each kind of ours, named for its option, and files of the user's that look like them."""
    folder = tmp_path_factory.mktemp("files")
    run = timepatch.Timings(made_up.job(steps=3)).save(folder / "run.parquet")
    assert main(["report", str(run), *(f"{one}={folder / one[2:]}" for one in OPTIONS)]) == 0
    for name, text in THE_USERS.items():
        (folder / name).write_text(text)
    pd.read_parquet(run).to_parquet(folder / "data.parquet")
    shutil.copy(HERE / "version1.parquet", folder / "old.parquet")
    return folder


@pytest.fixture(autouse=True)
def _among_those_files(every_file, tmp_path, monkeypatch):
    shutil.copytree(every_file, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def refused(capfd):
    def check(name, *arguments):
        before = contents()
        assert main(arguments) == 2
        out, err = capfd.readouterr()
        assert (out, err.count("\n"), contents()) == ("", 1, before)
        assert f"{name}'" in err

    return check


@pytest.mark.parametrize("option", OPTIONS)
def test_report_replaces_its_own_kind_and_nothing_else(option, refused, tmp_path_factory):
    own = Path(option[2:])
    quick_to_read = timepatch.Timings(made_up.empty()).save(tmp_path_factory.mktemp("in") / "run")
    for name in set(os.listdir()) - {own.name}:
        refused(name, "report", str(quick_to_read), option, name)
    before = own.read_bytes()
    Path("empty").touch()
    for name in (own.name, "empty"):
        assert main(["report", str(quick_to_read), option, name]) == 0
        assert Path(name).read_bytes() not in (before, b"")


def test_the_outputs_of_an_empty_run_are_ours_too():
    timepatch.Timings(made_up.empty()).save("run.parquet")
    for _ in range(2):
        assert main(["report", "run.parquet", *(f"{one}={one[2:]}" for one in OPTIONS)]) == 0


def test_one_refusal_stops_every_output(refused):
    refused("train.py", "report", "run.parquet", "--html", "new.html", "--csv", "train.py")
    os.symlink("new", "link")
    refused("link", "report", "run.parquet", "--json", "new", "--csv", "link")


@pytest.mark.parametrize(
    ("method", "own"),
    [("save", {"run.parquet", "old.parquet"}), ("to_html", {"html"}), ("to_trace", {"trace"})],
)
def test_a_method_replaces_its_own_kind_and_nothing_else(method, own):
    write, before = getattr(timepatch.Timings(made_up.empty()), method), contents()
    for name in set(os.listdir()) - own:
        with pytest.raises(FileExistsError, match=f"'{name}'.*choose another path"):
            write(name)
    for name in own:
        write(name)
    assert {path.name for path, held in contents().items() if held != before[path]} == own


def test_a_loaded_run_is_not_saved_over_where_it_came_from(tmp_path, monkeypatch):
    os.rename("run.parquet", "run-0.parquet")
    os.symlink("run-0.parquet", "soft")
    os.link("run-0.parquet", "hard")
    run = timepatch.load("run-{rank}.parquet")
    monkeypatch.chdir(tmp_path.parent)
    for name in ("run-0.parquet", "run-{rank}.parquet", "soft", "hard"):
        with pytest.raises(FileExistsError, match="named twice"):
            run.save(tmp_path / name)


def test_a_monitored_folder_takes_outputs_only_beside_its_processes(refused):
    shutil.copytree(HERE / "folder1", "runs")
    for name in ("abrupt", "index.json", "finished"):  # an empty file, a full one, a new one
        refused(name, "report", "runs", "--json", f"runs/process-0001/{name}")
    assert main(["report", "runs", "--json", "runs/report.json"]) == 0


def test_a_file_that_appears_while_we_write_survives():
    def write(file):
        Path("new").write_text("theirs")

    with pytest.raises(FileExistsError, match=r"^will not write 'new'"):
        outputs.write_output(made_up.empty(), "new", outputs.CSV, write)
    assert Path("new").read_text() == "theirs"


def test_run_starts_nothing_if_its_output_would_destroy_a_file(refused, monkeypatch):
    for name in set(os.listdir()) - {"run.parquet", "old.parquet"}:
        refused(name, "run", "-o", name, "train.py")
    for given in ("old.parquet", "--baseline=old.parquet"):
        refused("old.parquet", "run", "-o", "old.parquet", "train.py", given)
    os.rename("data.parquet", "data-1.parquet")
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    refused("data-1.parquet", "run", "-o", "data-{rank}.parquet", "train.py")


def test_run_neither_overwrites_nor_deletes_a_file_that_is_named_earlier():
    run, theirs = timepatch.Timings(made_up.job(steps=2)), Path("run.parquet.earlier")
    theirs.write_text("theirs")
    output = set_aside(Path("run.parquet"), inputs=[])
    output.kept_as.write_text("the script's")
    assert save(run, output)
    assert (theirs.read_text(), output.kept_as.read_text()) == ("theirs", "the script's")


def test_run_fills_an_empty_file_in_place():
    (path := Path("empty")).touch()
    assert set_aside(path, inputs=[]) == Output(path, path)


@pytest.mark.skipif(os.name != "posix", reason="needs /dev/stdout")
def test_standard_output_is_added_to_even_if_it_is_a_file(capfd):
    assert main(["report", "run.parquet", "--csv", "/dev/stdout"]) == 0
    report = timepatch.load("run.parquet").report()
    assert capfd.readouterr().out == f"{report}\n{Path('csv').read_text()}"
