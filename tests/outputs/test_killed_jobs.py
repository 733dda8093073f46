"""Unedited jobs that are monitored, turn slow halfway and are killed, are diagnosed rightly."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from commands import FORKING_TORCHRUN, TIMEPATCH, preloaded, write
from printed import in_full

import timepatch
from timepatch._storage.folder import runs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs gloo and signals")

MONITOR = ("monitor", "-o", "run", "--every", "2", "train.py")
TURNS_AT, KILLED_AFTER = 60, 90  # steps
DATA = f"""
import gc, multiprocessing, time
gc.disable()  # or collections would slow the imports, and pause some steps
import torch

# A worker that read ahead would be done with part of its slow batch before that step began.
at_the_turn = multiprocessing.Event()

class Shards(torch.utils.data.Dataset):
    def __init__(self, turns_slow):
        self.turns_slow = turns_slow

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        if self.turns_slow and index >= 2 * {TURNS_AT}:
            at_the_turn.wait()
            time.sleep(0.15)
        return torch.zeros(4), torch.zeros(1)
"""
LIGHTNING = f"""
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch, number):
            time.sleep(0.04)
            if number == {TURNS_AT - 1}:
                at_the_turn.set()
            return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    trainer.fit(Model(), torch.utils.data.DataLoader(Shards(True), 2, num_workers=1))
"""
DDP = """
    at_the_turn.set()
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in torch.utils.data.DataLoader(Shards(torch.distributed.get_rank() == 1), 2):
        time.sleep(0.04)
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
"""


def killed(folder, *command, ranks=1):
    """What `timepatch watch` then prints, and the run."""

    def kill_when_far_enough():
        while not has_ended.wait(0.2):
            found = runs(folder / "run") if (folder / "run").exists() else []
            latest = found[-1] if found else []
            if len(latest) == ranks and min(rank.steps for rank in latest) >= KILLED_AFTER:
                for number in (signal.SIGSTOP, signal.SIGKILL):  # or one would see another die
                    for rank in latest:
                        os.kill(rank.identity["pid"], number)
                return True
        return False

    has_ended = threading.Event()
    with ThreadPoolExecutor() as threads:
        killing = threads.submit(kill_when_far_enough)
        try:
            done = preloaded(folder, *command, GLOO_SOCKET_IFNAME="lo")
        finally:
            has_ended.set()
    assert killing.result(), done.stderr
    watched = preloaded(folder, *TIMEPATCH, "watch", "run")
    assert (watched.returncode, watched.stderr) == (0, "")
    return watched.stdout, timepatch.load(folder / "run")


def assert_begins_at_the_turn(evidence, durations):
    """Exactly there, unless a pause of the machine really made the steps just before it slow."""
    assert evidence["since_step"] <= TURNS_AT
    before_the_turn = durations.loc[evidence["since_step"] : TURNS_AT - 1]
    halfway = (evidence["early_step"] + evidence["late_step"]) / 2
    assert before_the_turn.empty or before_the_turn.mean() >= halfway


def slowdown_in(watched, run):
    (finding,) = (one for one in run.report().findings if one.code == "sudden_slowdown")
    assert (finding.name, finding.evidence["stage"]) == ("Shards.__getitem__", "dataset")
    assert_begins_at_the_turn(finding.evidence, run.steps().groupby("step")["duration"].max())
    for text in (watched, in_full(run)):
        assert "ended abruptly" in text
        assert "of memory in use" in text
        assert "of it in reading samples" in text
    return finding


def test_a_lightning_job(tmp_path):
    pytest.importorskip("lightning")
    write(tmp_path / "train.py", DATA, LIGHTNING)
    slowdown_in(*killed(tmp_path, *TIMEPATCH, *MONITOR))


def test_two_ranks_under_torchrun(tmp_path):
    write(tmp_path / "train.py", DATA, DDP)
    command = Path(timepatch.__file__).with_name("__main__.py")
    watched, run = killed(tmp_path, *FORKING_TORCHRUN, command, *MONITOR, ranks=2)
    assert slowdown_in(watched, run).evidence["rank"] == 1
    assert "on rank 1," in run.report().to_dict()["verdict"]
    assert "rank 1 (slowest)" in watched
