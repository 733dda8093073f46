"""`timepatch tune` on real scripts, in real processes."""

import importlib
import sys
from pathlib import Path

import pytest
from benches import surveyed
from forked_script import ForkedScript
from isolated import NO_NAMESPACES, runs_of

from timepatch._cli import main
from timepatch._cli.tune.job import script_job
from timepatch._cli.tune.messages import Script
from timepatch._tune.changes import Autocast, ChannelsLast, OptimizerKernel, Unset, Workers
from timepatch._tune.plan import UNCHANGED, CannotTune, Plan

JOBS = Path(__file__).parents[2] / "benchmarks" / "jobs"
SCRIPT = """
import atexit, os, sys, time
os.environ["OMP_NUM_THREADS"] = "1"
import torch
from torch.utils.data import DataLoader

import importlib.util
assert importlib.util.find_spec("wave") and "wave" not in sys.modules
os.environ["COSTLY"] = "1"
print("threads", torch.get_num_threads(), "with", open("model.pt").read())
atexit.register(lambda: open("model.pt", "w"))
net = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 1), torch.nn.Conv2d(2, 2, 2))
optimizer = torch.optim.Adam(net.parameters())
try:
    for x in DataLoader(torch.randn(int(sys.argv[1]), 1, 3, 3), shuffle=True):
        optimizer.zero_grad()
        net(x).square().mean().backward()
        optimizer.step()
        time.sleep(999 if optimizer.param_groups[0]["foreach"] else 0.002)
    torch.save(net, "model.pt")
finally:
    open("model.pt", "w")
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "model.pt").write_text("trained for a week")
    yield tmp_path
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.pt", "train.py"]
    assert (tmp_path / "model.pt").read_text() == "trained for a week"


def results_of(bench, *made):
    assert bench.measure(frozenset(made), UNCHANGED), bench.failures
    return bench.results(frozenset(made))


def test_each_run_is_fresh_and_leaves_nothing(folder):
    with script_job(Script(["train.py", "500"])) as job:
        survey = job.survey

        def survey_slowly(plan):
            found, job._first_run = survey(plan), 30  # a fork that takes twice this is given up
            return found

        job.survey = survey_slowly
        bench, recording = surveyed(job)
        assert (bench.facts.models, bench.facts.loader.batches) == (("net",), 500)
        assert recording.steps()["optimizer"].count() >= 3
        assert results_of(bench, Workers(1), Unset("COSTLY")) == ("identical", "")
        assert results_of(bench, OptimizerKernel("fused"), ChannelsLast()).is_within("rounding")
        # The variable was set before torch was imported, though that was done once for all runs.
        assert "threads 1 with trained for a week" in job.output
        hangs = Plan(frozenset([OptimizerKernel("foreach")]), 0.1, 1.0, bench.facts)
        assert job.run(hangs).failure == "cut short after 1.0 s"
        (folder / "train.py").write_text(SCRIPT.replace("0.002", "0.2"))
        slower = Plan(UNCHANGED, 0.1, 400, bench.facts, usual_step=0.002)
        assert job.run(slower).failure.startswith("cut short: about")
        (folder / "train.py").write_text(SCRIPT.replace("sys.argv[1]", "5"))
        for _ in range(2):  # it gets as far as saving
            found = job.run(Plan(UNCHANGED, 100, 400, bench.facts))
            assert (found.steps, found.met_the_end) == (5, True)
            assert "trained for a week" in job.output
        assert job._can_fork == (sys.platform == "linux")


def test_workers_run_in_a_container_that_forbids_namespaces(folder):
    script = SCRIPT.replace("shuffle=True", "num_workers=2")
    (folder / "train.py").write_text(script)
    outputs, failure = runs_of(NO_NAMESPACES, 1, "train.py", 500)
    assert failure is None, outputs


@pytest.mark.parametrize(
    ("source", "said"),
    [("print('a clue'); 1 / 0", "ZeroDivisionError.*a clue"), ("", "no training step was seen")],
)
def test_a_script_that_does_not_train(folder, source, said):
    (folder / "train.py").write_text(source)
    with (
        script_job(Script(["train.py"])) as job,
        pytest.raises(CannotTune, match=f"(?s){said}"),
    ):
        surveyed(job)


def test_bad_arguments(folder, capfd):
    assert main(["tune", "missing.py"]) == 2
    for arguments in (["--seconds", "0", "train.py"], ["--allow", "all", "train.py"], []):
        with pytest.raises(SystemExit):
            main(["tune", *arguments])
    assert "there is no script" in capfd.readouterr().err


@pytest.mark.fresh_process
def test_trainers(folder):
    """In one test, since importing them takes most of its time."""
    for name in ("lightning", "transformers.trainer", "transformers.models.bert.modeling_bert"):
        importlib.import_module(name)
    for script, framework, model in (
        ("lightning_classifier.py", "lightning", "self.net"),
        ("transformers_fine_tune.py", "transformers", "model"),
    ):
        bench, _ = surveyed(ForkedScript(JOBS / script))
        assert (bench.facts.framework, bench.facts.models) == (framework, (model,))
        assert results_of(bench, Workers(1)).level == "identical"
        assert results_of(bench, Autocast("cpu")).level == "precision"
        assert bench.first[frozenset([Workers(1)])].fingerprint.batches
