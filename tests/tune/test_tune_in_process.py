"""Real trials in this process: what they restore, and what they say of the results."""

import copy
import functools
import gc
import itertools
import os
import random
import signal
import textwrap
import threading

import numpy as np
import planted
import pytest
import threadpoolctl
import torch
from benches import bench_for, tried
from torch import nn
from torch.utils.data import DataLoader, Dataset

import timepatch
from timepatch._tune import changes, in_process, internals, offers, search, trials
from timepatch._tune.bench import UNSEEN_LOOP
from timepatch._tune.changes import OptimizerKernel, Workers
from timepatch._tune.facts import Facts, LoaderInfo
from timepatch._tune.pace import Pace
from timepatch._tune.plan import UNCHANGED, Plan

FUSED = OptimizerKernel("fused")


class Images(Dataset):
    def __init__(self, sleep=0.0, augment=False):
        self.images, self.sleep, self.augment = torch.randn(96, 3, 8, 8), sleep, augment

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        planted.spend(self.sleep)
        return self.images[index] + (torch.randn(1) if self.augment else 0), index % 4


def convnet(*middle):
    first = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()
    return nn.Sequential(*first, *middle, nn.Flatten(), nn.Linear(144, 4))


def trained_once(model):
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(2, 3, 8, 8)).sum().backward()
    optimizer.step()
    return {"loss_fn": nn.CrossEntropyLoss(), "optimizer": optimizer}


@pytest.fixture
def everything():
    """A thread that an earlier test has left may end at any moment, so it does not count."""
    return functools.partial(state_of, earlier_threads=set(threading.enumerate()))


def own_threads():
    """torch closes a stopped loader's queues without waiting for their threads to end."""
    return {one for one in threading.enumerate() if one.name != "QueueFeederThread"}


def state_of(model, loader, optimizer, earlier_threads):
    tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
    tensors += [value for state in optimizer.state.values() for value in state.values()]
    return {
        "tensors": [(t.data_ptr(), t.stride(), t.dtype, t.tolist()) for t in tensors],
        "groups": [{**group, "params": None} for group in optimizer.param_groups],
        "attributes": [[*vars(one)] for one in (model, optimizer)],
        "loader": dict(vars(loader)),
        "random": [torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]],
        "threads": (torch.get_num_threads(), own_threads() - earlier_threads),
        "gc": (gc.get_threshold(), gc.get_freeze_count() > 10_000, gc.collect),
        "switches": (torch.is_anomaly_enabled(), torch.is_autocast_enabled("cpu")),
        "patched": (DataLoader.__iter__, nn.Module.__call__, torch.autograd.backward),
        "ctrl-c": signal.getsignal(signal.SIGINT),
    }


def test_every_change_is_judged_and_taken_back(everything):
    gc.unfreeze()  # the suite freezes its heap, and a trial leaves such a heap alone
    model, loader = convnet(), DataLoader(Images(), 4, shuffle=True)
    parts = trained_once(model)
    of_workers = changes.Prefetch(4), changes.WorkerThreads()
    quiet = changes.NoCollect(), changes.QuietCollector(), changes.AnomalyOff()
    with torch.autograd.set_detect_anomaly(True):
        before = everything(model, loader, parts["optimizer"])
        with bench_for(model, loader, **parts) as bench:
            assert bench.facts.models == ("model",)
            assert tried(bench, *quiet) == ("identical", "")
            assert tried(bench, Workers(2), *of_workers) == ("identical", "")
            persistent = tried(bench, Workers(1), changes.PersistentWorkers())
            assert persistent == (None, f"held back: {UNSEEN_LOOP}")
            assert (
                tried(bench, FUSED, changes.ChannelsLast(), changes.Threads(2)).level == "rounding"
            )
            assert tried(bench, changes.Autocast("cpu")).level == "precision"
            seen = bench.first[frozenset([changes.Autocast("cpu")])].fingerprint
            assert seen.gradients != bench.first[UNCHANGED].fingerprint.gradients
        assert everything(model, loader, parts["optimizer"]) == before


def test_workers_that_change_the_augmentation_are_not_called_identical():
    model = convnet()
    with bench_for(model, DataLoader(Images(augment=True), 4), **trained_once(model)) as bench:
        assert tried(bench, Workers(1)) == ("rounding", "other batches, from another random stream")
        assert tried(bench, Workers(1), FUSED).level == "rounding"


class Fussy(nn.Module):
    """Does `what` once the layout is not the usual one."""

    def __init__(self, what):
        super().__init__()
        self.what = what

    def forward(self, x):
        return x if x.is_contiguous() else self.what(x)


def out_of_memory(x):
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(
    ("what", "said"),
    [
        (lambda x: x.view(len(x), -1), "failed: RuntimeError: view size is not compatible"),
        (out_of_memory, "ran out of memory"),
        (lambda x: x * 50, "None"),
        (lambda x: x * float("nan"), "no longer finite"),
    ],
)
def test_a_trial_that_goes_wrong_gives_its_reason(what, said):
    model = convnet(Fussy(what))
    with bench_for(model, DataLoader(Images(), 4), **trained_once(model)) as bench:
        assert said in str(tried(bench, changes.ChannelsLast()))


def test_it_finds_workers_for_a_slow_loader_and_training_goes_on_as_if_it_had_not_run(
    fake_with_workers, monkeypatch, everything
):
    def only_workers(promises):
        return {Workers(2): promises[Workers(2)]}

    monkeypatch.setattr(Pace.__init__, "__defaults__", (lambda: fake_with_workers() / 1e9,))
    monkeypatch.setattr("timepatch._tune.bench._SLACK", 100)  # which is in real seconds
    few = torch.utils.data.Subset(Images(sleep=0.1), range(60))
    model, loader = convnet(), DataLoader(few, 2, shuffle=True)
    # The search ends when it has tried the one change, and not when a busy machine's time is up.
    monkeypatch.setattr(offers, "_USUAL_WORKERS", (0, 2))
    monkeypatch.setattr(search, "offers", lambda *known: only_workers(offers.offers(*known)))
    monkeypatch.setattr(search, "_LAST_ROUNDS", 2)
    monkeypatch.setattr("timepatch._tune.bench._WINDOWS", (0.1, 0.1))
    parts = trained_once(model)
    before = everything(model, loader, parts["optimizer"])
    found = timepatch.tune(model, loader, **parts, seconds=500)
    assert everything(model, loader, parts["optimizer"]) == before
    rows = found.to_dataframe()
    assert rows[rows["change"].str.startswith("num_workers")]["speedup"].max() == pytest.approx(
        2, 0.1
    )
    assert "Sequential.0" in set(found.baseline.layers()["name"])


@pytest.mark.filterwarnings("ignore:.*not restored. calls")
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_ctrl_c_or_an_error_in_the_job_restores_everything(error, everything):
    model, loader = convnet(), DataLoader(Images(), 4, num_workers=1, persistent_workers=True)
    optimizer = trained_once(model)["optimizer"]
    users_pass, calls = iter(loader), itertools.count()

    def step(batch):
        model(batch[0]).sum().backward()
        optimizer.step()
        if error is ZeroDivisionError:
            raise error
        if next(calls) == 3:
            os.kill(os.getpid(), signal.SIGINT)

    before = everything(model, loader, optimizer)
    if error is KeyboardInterrupt:
        assert "Stopped by Ctrl-C" in str(timepatch.tune(model, loader, step_fn=step, seconds=60))
    else:
        with pytest.raises(error):
            timepatch.tune(model, loader, step_fn=step)
    assert everything(model, loader, optimizer) == before
    assert len(next(users_pass)[0]) == 4
    users_pass._shutdown_workers()


def test_a_trial_reseeds_no_device(monkeypatch):
    seeds = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    with in_process.job_for(convnet(), DataLoader(Images(), 2), nn.CrossEntropyLoss()) as job:
        assert job.run(Plan(UNCHANGED, 0.01, 100, shuffle_seed=1)).failure is None
    assert not seeds


def test_a_run_on_another_device_than_the_first_is_not_measured():
    with (
        in_process.job_for(convnet(), DataLoader(Images(), 2)) as job,
        pytest.raises(RuntimeError, match="at first on cuda"),
    ):
        job.run(Plan(UNCHANGED, 0.01, 100, Facts(device="cuda")))


def test_a_learner():
    from fastai.basics import DataLoaders, Learner

    loaders = DataLoaders.from_dsets(Images(), Images(), bs=4, num_workers=0)
    learn = Learner(loaders, convnet(), loss_func=nn.CrossEntropyLoss())
    weights, callbacks = copy.deepcopy(learn.model.state_dict()), list(learn.cbs)
    with bench_for(learn, None) as bench:
        assert (bench.facts.framework, bench.facts.models) == ("fastai", ("learn.model",))
        assert tried(bench, Workers(2)).is_within("rounding")
        assert tried(bench, changes.ChannelsLast()).is_within("rounding")
    torch.testing.assert_close(learn.model.state_dict(), weights, rtol=0, atol=0)
    assert (learn.opt, list(learn.cbs), loaders.train.fake_l.num_workers) == (None, callbacks, 0)


def test_what_was_compiled_in_a_trial_is_forgotten_and_the_users_own_is_kept():
    graphs = []

    def compiled(function):
        return torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)

    users, ours = compiled(lambda x: x + 1), compiled(lambda x: x * 2)
    users(torch.ones(1))
    with internals.compiler_restored():
        ours(torch.ones(1))
    users(torch.ones(1))
    assert len(graphs) == 2
    ours(torch.ones(1))
    assert len(graphs) == 3
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("arguments", "error", "said"),
    [
        ({"seconds": 0}, ValueError, "seconds must be above 0"),
        ({"seconds": "60"}, TypeError, "seconds must be a number"),
        ({"allow": "all"}, ValueError, "allow must be one of 'identical'"),
        ({"model": "net"}, TypeError, "For a Trainer, run `timepatch tune"),
        ({"loader": None}, TypeError, r"tune\(model, loader\) needs an iterable"),
        ({"loader": iter([])}, TypeError, "is used up"),
        ({"loader": []}, ValueError, "it ended after 0 steps"),
    ],
)
def test_bad_input(arguments, error, said):
    with pytest.raises(error, match=said):
        timepatch.tune(**{"model": convnet(), "loader": [torch.randn(2, 3, 8, 8)], **arguments})


def test_fused_takes_the_place_of_a_foreach_that_was_asked_for():
    model = convnet()
    parts = {"optimizer": torch.optim.AdamW(model.parameters(), foreach=True)}
    with bench_for(model, DataLoader(Images(), 4), nn.CrossEntropyLoss(), **parts) as bench:
        assert "in place of foreach=True" in trials._to_paste(frozenset([FUSED]), bench.facts)


def test_a_short_epoch_is_timed_whole_without_finishing_the_first():
    model, few = convnet(), torch.utils.data.Subset(Images(), range(48))
    with bench_for(model, DataLoader(few, 4), **trained_once(model)) as bench:
        found = bench._job.job.run(Plan(frozenset([Workers(2)]), 1e-6, 10_000, bench.facts))
    # Enough for a fingerprint, an epoch from its second step on, and the next one's first.
    assert found.steps == 4 + 12 + 1


def test_the_lines_work_when_pasted():
    made = {Workers(1), changes.Prefetch(4), changes.PersistentWorkers(), changes.WorkerThreads()}
    made |= {FUSED, changes.ChannelsLast(), changes.Threads(1), changes.AnomalyOff()}
    facts = Facts(loader=LoaderInfo((), 0), models=("net",), optimizer="torch.optim.AdamW")
    lines = textwrap.dedent(trials._to_paste(frozenset(made), facts))
    lines = lines.replace("DataLoader(...", "loader = DataLoader(data, 4")
    lines = lines.replace("torch.optim.AdamW(...", "optimizer = torch.optim.AdamW(net.parameters()")
    names = {"torch": torch, "DataLoader": DataLoader, "net": convnet(), "data": Images()}
    exec(lines, names)
    loader, net, optimizer = names["loader"], names["net"], names["optimizer"]
    assert (loader.num_workers, loader.prefetch_factor, loader.persistent_workers) == (1, 4, True)
    with threadpoolctl.threadpool_limits(None):  # which puts the pools back
        loader.worker_init_fn(0)
    assert optimizer.defaults["fused"]
    assert net[0].weight.is_contiguous(memory_format=torch.channels_last)
