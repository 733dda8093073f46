"""Check what_if() against real reruns.

    python benchmarks/what_if.py [--runs N]

Each job is recorded at 0, 1, 2, 4 and 8 workers. Each recording predicts the other four counts, and
two of them also predict a removed transform and a layer twice as fast. The truth is a separate
run without timepatch, on the benchmark's own clock.

Two controls are kept out of those figures. Predicting no change shows what recording itself gets
wrong, and one plain run set against another shows how closely anything could predict here.
"""

import itertools
import statistics
import sys
import tempfile
import time
import warnings
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image
from runs import main, show
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import timepatch

WORKERS = (0, 1, 2, 4, 8)
SCALED_AT = (0, 2)
LEAD_IN, STEPS = 8, 32  # whole rounds at every worker count
REPEATED_AT = 2
NO_CHANGE = "no change"
BLOB = np.random.default_rng(0).integers(0, 16, 40_000, dtype=np.uint8).tobytes()


class Compress:
    """Computing in C, outside the interpreter's lock."""

    def __init__(self, rounds):
        self.rounds = rounds

    def __call__(self, sample):
        for _ in range(self.rounds):
            zlib.compress(BLOB)
        return sample


class Count:
    """Computing in Python."""

    def __call__(self, sample):
        sum(n * n for n in range(120_000))
        return sample


class Download:
    def __call__(self, sample):
        time.sleep(0.004)
        return sample


class Planted(Dataset):
    def __init__(self, latency, transform):
        self.latency, self.transform = latency, transform

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        if self.latency:
            time.sleep(self.latency * np.random.default_rng(index).uniform(0.5, 1.5))
        return self.transform(torch.ones(256)), index % 10


class Repeat(nn.Module):
    def __init__(self, times):
        super().__init__()
        self.times, self.weight = times, nn.Parameter(torch.eye(512))

    def forward(self, x):
        x = x.repeat(8, 1)
        for _ in range(self.times):
            x = x @ self.weight
        return x[: len(x) // 8]


@dataclass(frozen=True)
class Variant:
    """The change that is predicted, and then really made."""

    without_transform: bool = False
    half_layer: bool = False


def planted(latency, transform):
    def build(variant, _):
        kept = [] if variant.without_transform else [transform]
        body = Repeat(4 if variant.half_layer else 8)
        model = nn.Sequential(nn.Linear(256, 512), body, nn.Linear(512, 10))
        return Planted(latency, transforms.Compose(kept)), model

    return build, type(transform).__name__, "Sequential.1"


def photos(variant, folder):
    jitter = [] if variant.without_transform else [transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)]
    steps = [transforms.RandomResizedCrop(64), *jitter, transforms.ToTensor()]
    images = torchvision.datasets.ImageFolder(folder, transforms.Compose(steps))
    images.samples *= 100
    convolutions = [nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)]
    return images, nn.Sequential(*convolutions, *head)


JOBS = {
    "io": planted(0.004, Download()),
    "cpu": planted(0.0, Compress(4)),
    "python": planted(0.0, Count()),
    "mixed": planted(0.004, Compress(2)),
    "jpeg": (photos, "ColorJitter", None),
}


def write_photos(folder):
    random = np.random.default_rng(0)
    for number in range(64):
        path = Path(folder, str(number % 4), f"{number}.jpg")
        path.parent.mkdir(exist_ok=True)
        coarse = Image.fromarray(random.integers(0, 256, (96, 128, 3), dtype=np.uint8))
        coarse.resize((640, 480), Image.Resampling.BICUBIC).save(path, quality=90)


def prepare(build, variant, workers, folder):
    dataset, model = build(variant, folder)
    loader = DataLoader(dataset, batch_size=8, shuffle=True, num_workers=workers)
    return model, loader, torch.optim.SGD(model.parameters(), lr=1e-6)


def train(model, loader, optimizer, steps):
    ends = []
    for inputs, targets in itertools.islice(loader, steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        ends.append(time.perf_counter())
    return ends


def untimed(model, loader, optimizer):
    """Below two workers a step takes about twice as long, so half as many fill the same time."""
    lead_in, steps = (LEAD_IN, STEPS) if loader.num_workers > 1 else (LEAD_IN // 2, STEPS // 2)
    ends = train(model, loader, optimizer, lead_in + steps)
    return (ends[-1] - ends[lead_in - 1]) / steps


def recorded(*parts):
    with timepatch.profile(*parts) as recorder:
        train(*parts, STEPS)
    return recorder


@dataclass(frozen=True)
class Case:
    job: str
    question: str
    predicted: timepatch.Prediction
    real: float

    @property
    def error(self):
        return self.predicted.step_time / self.real - 1


def cases(job, folder):
    """The job's cases, and by what share one plain run differed from an earlier one."""
    build, transform, layer = JOBS[job]
    scales = {f"no {transform}": (Variant(without_transform=True), {transform: 0})}
    if layer:
        scales["layer twice as fast"] = (Variant(half_layer=True), {layer: 0.5})
    found, recordings, truth = [], {}, {}
    for workers in WORKERS:
        recordings[workers] = recorded(*prepare(build, Variant(), workers, folder))
        truth[workers] = untimed(*prepare(build, Variant(), workers, folder))
        for words, (variant, scale) in scales.items() if workers in SCALED_AT else ():
            real = untimed(*prepare(build, variant, workers, folder))
            predicted = recordings[workers].what_if(scale=scale)
            found.append(Case(job, f"{words}, {workers} workers", predicted, real))
    again = untimed(*prepare(build, Variant(), REPEATED_AT, folder))
    for before, after in itertools.product(WORKERS, WORKERS):
        question = NO_CHANGE if before == after else f"{before} to {after} workers"
        predicted = recordings[before].what_if(num_workers=after)
        found.append(Case(job, question, predicted, truth[after]))
    return found, truth[REPEATED_AT] / again - 1


def summarise(name, found, target=None, least_covered=None):
    worst = max(found, key=lambda case: abs(case.error))
    covered = sum(case.predicted.low <= case.real <= case.predicted.high for case in found)
    errors = [100 * case.error for case in found]
    widths = [100 * (case.predicted.high - case.predicted.low) / case.real for case in found]
    show(
        f"{name}: median error of {len(found)}", (statistics.median(map(abs, errors)), "%"), target
    )
    show(f"{name}: median error with its sign", (statistics.median(errors), "%"))
    show(f"{name}: worst error", (100 * abs(worst.error), "%"))
    within = (100 * covered / len(found), "%")
    show(f"{name}: truth within low to high", within, least_covered and 100, least_covered)
    show(f"{name}: median width of low to high", (statistics.median(widths), "%"))
    print(f"{name}: worst is {worst.job}, {worst.question}: {worst.error:+.0%}", file=sys.stderr)


def accuracy():
    """The error of each prediction of the step time, against a real run"""
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    changes, controls, differences = [], [], []
    with tempfile.TemporaryDirectory() as folder:
        write_photos(folder)
        for job in JOBS:
            found, difference = cases(job, folder)
            changed = [case for case in found if case.question != NO_CHANGE]
            summarise(job, changed, 5 if job == "io" else None)
            changes += changed
            controls += [case for case in found if case.question == NO_CHANGE]
            differences.append(100 * abs(difference))
    summarise("all", changes, target=6, least_covered=90)
    summarise(NO_CHANGE, controls)
    show("two plain runs: median difference", (statistics.median(differences), "%"))


if __name__ == "__main__":
    main([accuracy])
