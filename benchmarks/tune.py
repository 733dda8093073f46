"""Does `tune` find the best fix, and is its claim true?

Each job is searched exhaustively over a grid of settings, and then tuned. The grid and the rerun
share no code with `tune`: they build the job from the settings, as pasting its lines would, and
time whole epochs. Neither has compiling, for time, or fewer bits, which may not be chosen.

`tune()` hands persistent workers over only on a condition, which these jobs meet. So each has two
sets of figures: for a user who pastes only what is chosen, and for one who takes that offer too.
"""

import itertools
import os
import re
import time
import warnings
from dataclasses import dataclass

import runs
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import timepatch

SECONDS = 45  # for each search
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
_BATCH, _FEATURES = 8, 256
_USUAL = {"num_workers": 0, "persistent_workers": False, "optimizer": None, "threads": 1}
_FINALISTS, _RERUNS = 2, 9
_NOISE = 0.97  # a rerun below this is a slowdown


class Samples(Dataset):
    """Each batch's first sample waits, as for a disk, and computes, as to decode."""

    def __init__(self, batches, wait=0.0, work=0):
        self.inputs, self.wait, self.work = torch.randn(batches * _BATCH, _FEATURES), wait, work

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        if index % _BATCH == 0:
            time.sleep(self.wait)
            sum(number * number for number in range(self.work))
        return self.inputs[index], index % 10


@dataclass
class Job:
    data: Samples
    width: int
    start: dict  # the settings that its author chose, where they are not the usual ones
    grid: dict

    def whole(self, changed):
        return _USUAL | self.start | changed

    def build(self, changed):
        settings = self.whole(changed)
        torch.set_num_threads(settings.pop("threads"))
        torch.manual_seed(0)
        hidden = nn.Linear(self.width, self.width), nn.ReLU()
        model = nn.Sequential(nn.Linear(_FEATURES, self.width), *hidden, nn.Linear(self.width, 10))
        kernel = settings.pop("optimizer")
        optimizer = torch.optim.AdamW(model.parameters(), **({kernel: True} if kernel else {}))
        if not settings["num_workers"]:
            settings = {}
        return model, DataLoader(self.data, _BATCH, **settings), optimizer

    def step_time(self, changed, least):
        """Over whole epochs, of at least so many seconds."""
        model, loader, optimizer = self.build(changed)

        def train(batches):
            for inputs, labels in batches:
                model.zero_grad()
                nn.functional.cross_entropy(model(inputs), labels).backward()
                optimizer.step()

        train([(self.data.inputs[:_BATCH], torch.zeros(_BATCH, dtype=torch.long))] * 2)
        if loader.persistent_workers:  # they start once in a long run
            train(loader)
        began, epochs = time.perf_counter(), 0
        while not epochs or time.perf_counter() - began < least:
            train(loader)
            epochs += 1
        return (time.perf_counter() - began) / epochs / len(loader)

    def every_setting(self):
        for values in itertools.product(*self.grid.values()):
            changed = dict(zip(self.grid, values, strict=True))
            if changed.get("num_workers", 1) or not changed.get("persistent_workers"):
                yield changed


def _grid(workers, kernels=(None, "fused"), threads=(1, CORES)):
    options = {"num_workers": workers, "persistent_workers": (False, True), "optimizer": kernels}
    return options | {"threads": sorted(set(threads))}


def _jobs():
    persistent = {"persistent_workers": True}
    wide_step = Job(Samples(8), 1024, {}, {}).step_time({}, 0.5)  # for a loader just as slow
    return {
        "I/O-bound": Job(Samples(24, wait=0.025), 64, {}, _grid((0, 2, 4, 8), threads=[1])),
        "CPU-bound loading": Job(Samples(24, work=200_000), 64, {}, _grid((0, 1, 2, 4), [None])),
        "optimizer-bound": Job(Samples(24), 1024, {}, _grid((0, 1), (None, "foreach", "fused"))),
        "oversubscribed": Job(
            Samples(24, work=60_000),
            256,
            {"threads": 4 * CORES, "num_workers": 2, **persistent},
            _grid((0, 1, 2), threads=(1, CORES)),
        ),
        "two fixes together": Job(
            Samples(24, wait=wide_step),
            1024,
            {"num_workers": 1, **persistent},
            _grid((1, 2, 4), threads=(1, CORES)) | {"persistent_workers": [True]},
        ),
        "already well tuned": Job(
            Samples(60), 128, {"optimizer": "fused"}, _grid((0, 1), ["fused"])
        ),
    }


def pasted(lines):
    """The settings that these printed lines spell.

    The rerun goes without any other line, and so shows if the claim rested on it.
    """
    of_loader = re.findall(r"(num_workers|prefetch_factor|persistent_workers)=(\w+)", lines)
    settings = {name: value == "True" or int(value) for name, value in of_loader}
    if threads := re.search(r"torch.set_num_threads\((\d+)\)", lines):
        settings["threads"] = int(threads[1])
    if kernel := re.search(r"\(\.\.\., (fused|foreach)=True", lines):
        settings["optimizer"] = kernel[1]
    return settings


def advice(trials):
    """The claim and settings of what is chosen, and then those of the best that is offered."""
    chosen = offered = trials.speedup, {}
    paragraphs = [" ".join(one.split()) for one in str(trials).split("\n\n")]
    for text, lines in itertools.pairwise(paragraphs):
        if text.endswith("Paste:"):
            chosen = offered = trials.speedup, pasted(lines)
        elif text.startswith("With persistent workers"):
            offered = float(re.search(r"([\d.]+)x faster", text)[1]), pasted(lines)
    return {"chosen": chosen, "on condition": offered}


def judge(name, job):
    # The grid comes first, so that the machine has little time to drift between claim and rerun.
    ranked = sorted(job.every_setting(), key=lambda changed: job.step_time(changed, 0.15))
    model, loader, optimizer = job.build({})
    loss_fn = nn.CrossEntropyLoss()
    began = time.monotonic()
    trials = timepatch.tune(model, loader, loss_fn=loss_fn, optimizer=optimizer, seconds=SECONDS)
    took = time.monotonic() - began
    print(trials)
    del model, loader, optimizer
    # The grid's fastest were also its luckiest, so they are timed again beside the others.
    unchanged, advised = job.whole({}), advice(trials)
    tuned = [job.whole(changed) for _, changed in advised.values()]
    # Settings that are the same are timed once, or noise would pass for a difference.
    settings = {str(one): one for one in (unchanged, *tuned, *map(job.whole, ranked[:_FINALISTS]))}
    contenders = {key: lambda one=one: job.step_time(one, 0.5) for key, one in settings.items()}
    times = runs.take_turns(contenders, _RERUNS)
    gains = {key: runs.ratio(times, str(unchanged), key)[0] for key in times}
    print(gains)
    reruns, best = [gains[str(one)] for one in tuned], max(gains.values())
    for (how, (claim, _)), rerun in zip(advised.items(), reruns, strict=True):
        runs.show(f"{name}, {how}: claimed", (claim, "x"))
        runs.show(f"{name}, {how}: over rerun", (claim / rerun, "x"), most=1.1, least=0.9)
        runs.show(f"{name}, {how}: of the best", (rerun / best, "x"), most=1, least=0.9)
    return min(reruns), took


def fixes():
    """What tune claims, against a rerun of its lines and against an exhaustive search."""
    warnings.filterwarnings("ignore", "This DataLoader will create")
    reruns, times = zip(*itertools.starmap(judge, _jobs().items()), strict=True)
    runs.show("slowdowns recommended", (sum(gain < _NOISE for gain in reruns), ""), most=0)
    runs.show("longest search, over its seconds", (max(times) / SECONDS, "x"), most=1.05)


if __name__ == "__main__":
    runs.main([fixes])
