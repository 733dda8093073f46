"""Real work is really cut short. `test_tune_search.py` shows that the limits fit in `seconds`."""

import concurrent.futures
import contextlib
import os
import signal
import sys
import time

import psutil
import pytest
import torch
from benches import bench_for, tried, unrecorded_job
from test_tune_in_process import Fussy, Images, convnet, trained_once
from torch.utils.data import DataLoader

import timepatch
from timepatch._cli import main
from timepatch._tune.changes import ChannelsLast, Workers
from timepatch._tune.plan import UNCHANGED, Plan
from timepatch._tune.time_limit import CutShort, time_limit

HANG, SOON = 500, 60  # seconds


@contextlib.contextmanager
def ending_soon():
    began = time.monotonic()
    yield
    assert time.monotonic() - began < SOON


def test_tune_returns_though_the_first_step_hangs():
    model = torch.nn.Linear(1, 1)
    before = model.weight.item()

    def step(batch):
        model.weight.data += 1
        time.sleep(HANG)

    with ending_soon():
        trials = timepatch.tune(model, [torch.ones(1)], step_fn=step, seconds=1)
    assert "The search ran out of time: no trial fitted" in str(trials)
    assert model.weight.item() == before


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can isolate a script")
def test_the_command_returns_though_the_script_hangs(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(f"import time; time.sleep({HANG})")
    with ending_soon():
        assert main(["tune", "--seconds", "0.6", "train.py"]) == 2
    assert "s; allow more --seconds" in capfd.readouterr().err


def test_a_block_that_catches_everything_is_cut_short_again():
    def stubborn():
        with contextlib.suppress(BaseException):
            time.sleep(HANG)
        time.sleep(HANG)

    with ending_soon(), pytest.raises(CutShort), time_limit(0.01):
        stubborn()


def test_in_another_thread_a_run_is_cut_short_between_steps():
    with (
        unrecorded_job(torch.nn.Linear(1, 1), [torch.ones(1)]) as job,
        concurrent.futures.ThreadPoolExecutor() as threads,
        ending_soon(),
    ):
        found = threads.submit(job.run, Plan(UNCHANGED, window=2 * SOON, limit=0.1)).result()
    assert found.failure == "cut short after 0.1 s"


@contextlib.contextmanager
def hurried_bench(model, data):
    with bench_for(model, DataLoader(data, 4), **trained_once(model)) as bench:
        bench._job = bench._job.job
        yield bench


def test_a_far_slower_change_is_cut_short_after_its_warm_up(monkeypatch):
    monkeypatch.setattr("timepatch._tune.bench._SLACK", 100)
    delays = []
    with hurried_bench(convnet(Fussy(lambda x: time.sleep(delays[0]) or x)), Images()) as bench:
        delays.append(5 * bench.samples.step_time(UNCHANGED) + 0.2)
        assert tried(bench, ChannelsLast()).startswith("cut short: about")


def test_a_change_that_hangs_is_cut_short_long_before_the_search_ends(monkeypatch):
    monkeypatch.setattr("timepatch._tune.bench._SLACK", 0.5)
    with hurried_bench(convnet(Fussy(lambda x: time.sleep(HANG))), Images()) as bench:
        with ending_soon():
            assert tried(bench, ChannelsLast()) == "cut short after 0.5 s"
        assert not bench.unfinished


class HangsInWorkers(Images):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def __getitem__(self, index):
        if worker := torch.utils.data.get_worker_info():
            (self.folder / str(worker.id)).touch()
            time.sleep(HANG)
        return super().__getitem__(index)


def test_a_hang_is_cut_short_and_leaves_no_worker(tmp_path, monkeypatch):
    def ring_once_both_hang(*arguments):
        """However long they take to start. The limit rings until it is heard."""
        if len(os.listdir(tmp_path)) == 2:
            ring(*arguments)

    before = set(psutil.Process().children())
    with hurried_bench(convnet(), HangsInWorkers(tmp_path)) as bench:
        if ring := getattr(signal, "pthread_kill", None):
            monkeypatch.setattr(signal, "pthread_kill", ring_once_both_hang)
        found = bench._job.run(Plan(frozenset([Workers(2)]), 0.1, 0.5, bench.facts))
        assert found.failure == "cut short after 0.5 s"
        assert set(psutil.Process().children()) <= before
