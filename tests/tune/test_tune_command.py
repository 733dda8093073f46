"""`timepatch tune` on real scripts, in real processes."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from patience import nothing_is_cut_short  # noqa: F401

from timepatch._cli import main
from timepatch._cli.tune.job import script_job
from timepatch._tune.bench import Bench
from timepatch._tune.changes import Autocast, ChannelsLast, OptimizerKernel, Unset, Workers
from timepatch._tune.plan import UNCHANGED, CannotTune, Plan

JOBS = Path(__file__).parents[2] / "benchmarks" / "jobs"
SCRIPT = """
import atexit, os, subprocess, sys, tempfile, time
os.environ["OMP_NUM_THREADS"] = "1"
import torch
from torch.utils.data import DataLoader

import importlib.util
assert importlib.util.find_spec("wave") and "wave" not in sys.modules
os.environ["COSTLY"] = "1"
sleeper = [sys.executable, "-c", "import time; time.sleep(999)"]
helper = subprocess.Popen(sleeper, start_new_session=True)
with open("runs", "a") as runs:
    print(os.getpid(), helper.pid, torch.get_num_threads(), tempfile.mkdtemp(), file=runs)
atexit.register(lambda: open("model.pt", "w"))
net = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 1), torch.nn.Conv2d(2, 2, 2))
optimizer = torch.optim.Adam(net.parameters())
try:
    for x in DataLoader(torch.randn(int(sys.argv[1]), 1, 3, 3), shuffle=True):
        with open("status.txt", "w") as status:
            status.write("training")
        optimizer.zero_grad()
        net(x).square().mean().backward()
        optimizer.step()
        time.sleep(999 if optimizer.param_groups[0]["foreach"] else 0.002)
    SAVE
finally:
    open("model.pt", "w")
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT.replace("SAVE", "torch.save(net, 'model.pt')"))
    (tmp_path / "model.pt").write_text("trained for a week")
    yield tmp_path
    assert (tmp_path / "model.pt").read_text() == "trained for a week"


def runs(folder):
    lines = (folder / "runs").read_text().splitlines() if (folder / "runs").exists() else []
    return [line.split() for line in lines]


def still_running(folder):
    pids = [int(pid) for run in runs(folder) for pid in run[:2]]
    alive = [process for process in psutil.process_iter(["status"]) if process.pid in pids]
    return [process for process in alive if process.info["status"] != psutil.STATUS_ZOMBIE]


def surveyed(job):
    bench = Bench(job, 1, lambda text: None, lambda: 0.0)
    bench.seconds = 400  # with the windows of a short search
    _, recording = bench.survey()
    for _ in range(2):
        bench.measure(UNCHANGED, UNCHANGED)
    return bench, recording


def results_of(bench, *made):
    assert bench.measure(frozenset(made), UNCHANGED), bench.failures
    return bench.results(frozenset(made))


def test_each_run_is_fresh_and_ends_before_saving_and_leaves_nothing(folder):
    with script_job(["train.py", "500"], is_module=False) as job:
        bench, recording = surveyed(job)
        assert (bench.facts.models, bench.facts.loader.batches) == (("net",), 500)
        assert recording.steps()["optimizer"].count() >= 3
        assert results_of(bench, Workers(1), Unset("COSTLY")) == ("identical", "")
        assert results_of(bench, OptimizerKernel("fused"), ChannelsLast()).is_within("rounding")
        assert all(Path(run[3]).exists() is False for run in runs(folder))
        hangs = Plan(frozenset([OptimizerKernel("foreach")]), 0.1, 2.0, bench.facts)
        assert job.run(hangs).failure == "cut short after 2.0 s"
        (folder / "best").mkdir()
        # A script of few steps is stopped as it saves, in whichever way.
        for save in (
            "torch.save(net, 'model.pt')",
            "open('model.pt', 'wb')",
            "open('out.json', 'w')",
            "os.remove('model.pt')",
            "os.rename('model.pt', 'last.pt')",
            "os.replace(tempfile.mkstemp(dir='.')[1], 'model.pt')",
            "import shutil; shutil.rmtree('best')",
            "os.makedirs('out/checkpoint-5'); open('out/checkpoint-5/config.json', 'w')",
        ):
            (folder / "train.py").write_text(
                SCRIPT.replace("SAVE", save).replace("sys.argv[1]", "5")
            )
            found = job.run(Plan(UNCHANGED, 0.1, 100, bench.facts))
            assert (found.steps, found.met_the_end) == (5, True)
        assert not (folder / "out.json").exists()
        assert (folder / "best").exists()
        assert not (folder / "out").exists()
        (folder / "train.py").write_text(
            SCRIPT.replace("time.sleep(999 if", "os.remove('model.pt') or (0 if")
        )
        assert job.run(Plan(UNCHANGED, 0.1, 100, bench.facts)).failure == (
            "it ended after 1 step, which is too few; it was stopped at changing 'model.pt'"
        )
        assert job._can_fork == (sys.platform == "linux")
    assert len({run[0] for run in runs(folder)}) == len(runs(folder)) >= 5
    assert {run[2] for run in runs(folder)} == {"1"}  # set before torch was imported
    assert not still_running(folder)


SHORT_LOOP = """
import torch

def fit(save):
    net = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(net.parameters())
    for step, x in enumerate(torch.utils.data.DataLoader(torch.randn(5, 2))):
        net(x).sum().backward()
        optimizer.step()
        if step == 3:
            import logging
            logging.FileHandler("late.log", "w")
    save(net, "model.pt")
"""
SAVER = "import torch\ndef save(net, path):\n    torch.save(net, path)"


@pytest.mark.parametrize(
    "files",
    [
        pytest.param(
            {
                "train.py": "import loop, wandb_tools as w; loop.fit(w.save)",
                "wandb_tools.py": SAVER,
            },
            id="named like a logger",
        ),
        pytest.param(
            {"train.py": "import job", "job.py": "import loop, torch; loop.fit(torch.save)"},
            id="trains as it is imported",
        ),
        pytest.param(
            {
                "train.py": "import mlflow, torch; mlflow.autologged(torch.save)",
                "site-packages/mlflow.py": "import loop\ndef autologged(save): loop.fit(save)",
            },
            id="a logger wraps a trainer",
        ),
    ],
)
def test_a_checkpoint_is_not_taken_for_a_log(folder, monkeypatch, files):
    (folder / "site-packages").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(folder / "site-packages"), prepend=os.pathsep)
    for name, source in {"site-packages/loop.py": SHORT_LOOP, **files}.items():
        (folder / name).write_text(source)
    with script_job(["train.py"], is_module=False) as job:
        found = job.run(Plan(UNCHANGED, 100, 400))
    assert (found.steps, found.met_the_end) == (5, True)
    assert (folder / "late.log").exists()
    assert (folder / "model.pt").read_bytes() == b"trained for a week"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_stopping_the_command_stops_the_script(folder, monkeypatch, number):
    monkeypatch.setenv("TMPDIR", str(folder))
    (folder / "train.py").write_text(
        "import os, time\nprint(os.getpid(), os.getpid(), file=open('runs', 'a'), flush=True)\n"
        "time.sleep(999)"
    )
    command = [sys.executable, "-m", "timepatch", "tune", "--seconds", "500", "train.py"]
    started = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    while not runs(folder):
        time.sleep(0.05)
    family = psutil.Process(started.pid).children(recursive=True)
    started.send_signal(number)
    output, remarks = started.communicate()
    assert "will be run many times in the next 500 s, side effects and all" in remarks
    assert ("Stopped by Ctrl-C" in output) == (number == signal.SIGINT)
    _, alive = psutil.wait_procs(family, timeout=5)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
    assert not list(folder.glob("timepatch-*"))


@pytest.mark.parametrize(
    ("source", "said"),
    [("print('a clue'); 1 / 0", "ZeroDivisionError.*a clue"), ("", "no training step was seen")],
)
def test_a_script_that_does_not_train(folder, source, said):
    (folder / "train.py").write_text(source)
    with (
        script_job(["train.py"], is_module=False) as job,
        pytest.raises(CannotTune, match=f"(?s){said}"),
    ):
        surveyed(job)


def test_bad_arguments(folder, capfd):
    assert main(["tune", "missing.py"]) == 2
    for arguments in (["--seconds", "0", "train.py"], ["--allow", "all", "train.py"], []):
        with pytest.raises(SystemExit):
            main(["tune", *arguments])
    assert "there is no script" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("script", "framework", "model"),
    [
        ("lightning_classifier.py", "lightning", "self.net"),
        ("transformers_fine_tune.py", "transformers", "model"),
    ],
)
def test_trainers(folder, monkeypatch, script, framework, model):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with script_job([str(JOBS / script)], is_module=False) as job:
        bench, _ = surveyed(job)
        assert (bench.facts.framework, bench.facts.models) == (framework, (model,))
        assert results_of(bench, Workers(1)).level == "identical"
        assert results_of(bench, Autocast("cpu")).level == "precision"
    assert bench.first[frozenset([Workers(1)])].fingerprint.batches
