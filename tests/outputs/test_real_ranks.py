"""Real DistributedDataParallel over gloo on the loopback interface, with rank 1's reads slowed."""

import re
import sys
from pathlib import Path

import pytest
import torch
from commands import FORKING_TORCHRUN, TIMEPATCH, preloaded, write

import timepatch

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not torch.distributed.is_gloo_available(), reason="needs gloo"
)

TRAINING = """
import gc, hashlib, os, pathlib, sys, time
gc.disable()  # collections would take a quarter of a new interpreter's imports
import torch
import torch.distributed as dist

class Shards(torch.utils.data.Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, index):
        time.sleep(0.01 if dist.get_rank() == 1 else 0)
        return torch.randn(8, generator=torch.Generator().manual_seed(index))

def train():
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1))
    model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    sampler = torch.utils.data.DistributedSampler(Shards())
    gradients = hashlib.sha256()
    for x in torch.utils.data.DataLoader(Shards(), 3, sampler=sampler):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        for parameter in model.parameters():
            gradients.update(parameter.grad.numpy().tobytes())
        optimizer.step()
    return gradients.hexdigest()

def leave(gradients):
    collectives = dist.group.WORLD._get_sequence_number_for_group()
    pathlib.Path(f"{sys.argv[1]}-{dist.get_rank()}.txt").write_text(f"{gradients} {collectives}")
    dist.barrier()
    dist.destroy_process_group()
"""
SLOW_READ = "time.sleep(0.01 if dist.get_rank() == 1 else 0)"
UNEDITED = """
dist.init_process_group("gloo")
leave(train())
"""
FORKING_UNTIMED = """
def main(rank):
    store = pathlib.Path("untimed-store").absolute().as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    leave(train())

torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""
FORKING_WITH_PROFILE = """
def main(rank):
    import timepatch

    store = pathlib.Path("store").absolute().as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    with timepatch.profile() as run:
        gradients = train()
    leave(gradients)
    run.save("inside.parquet")

torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""


def launch(folder, *command):
    (folder / "tmp").mkdir(exist_ok=True)
    done = preloaded(folder, *command, GLOO_SOCKET_IFNAME="lo", TMPDIR=str(folder / "tmp"))
    assert done.returncode == 0, done.stderr
    assert "TimepatchWarning" not in done.stderr
    return done


def assert_both_ranks_are_timed(run):
    assert run.steps().groupby("rank").size().to_dict() == {0: 16, 1: 16}
    calls = run.to_dataframe()
    reads = calls[(calls["name"] == "Shards.__getitem__") & (calls["rank"] == 1)]
    assert reads["duration"].min() >= 0.01
    assert (run.steps()["communication"] > 0).all()
    exchanges = run._recording().exchanges
    first, second = (exchanges["number"][exchanges["rank"] == rank].tolist() for rank in (0, 1))
    assert first == second
    assert len(first) >= 1


def test_ranks_are_timed_unchanged_and_reported_together(tmp_path):
    write(tmp_path / "train.py", TRAINING, UNEDITED)
    write(tmp_path / "profiled.py", TRAINING, FORKING_WITH_PROFILE)
    write(tmp_path / "forking.py", TRAINING, FORKING_UNTIMED)
    launch(tmp_path, sys.executable, "forking.py", "untimed")
    timing = (Path(timepatch.__file__).with_name("__main__.py"), "run", "-o", "run-{rank}.parquet")
    timed = launch(tmp_path, *FORKING_TORCHRUN, *timing, "train.py", "timed")
    launch(tmp_path, sys.executable, "profiled.py", "inside")

    outcomes = [path.read_text() for path in tmp_path.glob("*.txt")]
    assert len(outcomes) == 6
    assert len(set(outcomes)) == 1, "gradients and the number of collectives must not change"
    assert int(outcomes[0].split()[1]) >= 16

    assert "missing" in str(timepatch.load(tmp_path / "run-0.parquet").report())
    assert re.findall(r"^ +rank (\d) (?:\(slowest\))? +\d", timed.stdout, re.MULTILINE) == [
        "0",
        "1",
    ]
    assert "missing" not in timed.stdout
    assert not [*tmp_path.glob("tmp/timepatch*")]
    assert_both_ranks_are_timed(timepatch.load(tmp_path / "run-{rank}.parquet"))
    assert_both_ranks_are_timed(timepatch.load(*tmp_path.glob("inside*.parquet")))
    merged = preloaded(tmp_path, *TIMEPATCH, "report", "run-0.parquet", "run-1.parquet")
    assert "rank 1" in merged.stdout.lower()
    assert "missing" not in merged.stdout
