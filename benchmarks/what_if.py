"""Check what_if() against real reruns.

    python benchmarks/what_if.py [JOB ...]

Each job is recorded at 0, 1, 2, 4 and 8 workers. Each recording predicts the other four counts, and
two of them also predict a removed transform and a layer twice as fast. The truth is two separate
runs without timepatch, on the benchmark's own clock.
"""

import argparse
import itertools
import os
import platform
import statistics
import tempfile
import time
import warnings
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import torch
import torchvision
from PIL import Image
from rich import box
from rich.console import Console
from rich.table import Table
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import timepatch

WORKERS = (0, 1, 2, 4, 8)
SCALED_AT = (0, 2)
LEAD_IN, STEPS = 16, 48  # whole rounds at every worker count
QUIET, ATTEMPTS = 0.1, 3  # the cores that other programs may use during a run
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


def foreign_cpu():
    """CPU seconds so far of everything but this process and its finished children."""
    system, own = psutil.cpu_times(), os.times()
    return sum(system) - system.idle - getattr(system, "iowait", 0.0) - sum(own[:4])


def undisturbed(run, *job):
    """The result of the first attempt that other programs left alone, or else of the quietest."""
    attempts = []
    while len(attempts) < ATTEMPTS and all(load > QUIET for load, _ in attempts):
        parts = prepare(*job)
        began, foreign = time.perf_counter(), foreign_cpu()
        result = run(*parts)
        attempts.append(((foreign_cpu() - foreign) / (time.perf_counter() - began), result))
    load, result = min(attempts, key=lambda attempt: attempt[0])
    if load > QUIET:
        print(f"disturbed: other programs used {load:.2f} cores", flush=True)
    return result


def untimed(*parts):
    ends = train(*parts, LEAD_IN + STEPS)
    return (ends[-1] - ends[LEAD_IN - 1]) / STEPS


def recorded(*parts):
    with timepatch.profile(*parts) as recorder:
        train(*parts, STEPS)
    return recorder


def really(*job):
    """The mean step time of two real runs, and how far apart they were."""
    first, second = (undisturbed(untimed, *job) for _ in range(2))
    return (first + second) / 2, abs(second / first - 1)


@dataclass(frozen=True)
class Case:
    job: str
    question: str
    predicted: timepatch.Prediction
    real: float
    noise: float  # how far two real runs of the same thing were apart

    @property
    def error(self):
        return self.predicted.step_time / self.real - 1


def cases(job, folder):
    build, transform, layer = JOBS[job]
    recordings, truth = {}, {}
    for workers in WORKERS:
        recordings[workers] = undisturbed(recorded, build, Variant(), workers, folder)
        truth[workers] = really(build, Variant(), workers, folder)
    for before, after in itertools.permutations(WORKERS, 2):
        predicted = recordings[before].what_if(num_workers=after)
        yield Case(job, f"{before} to {after} workers", predicted, *truth[after])
    scales = {f"no {transform}": (Variant(without_transform=True), {transform: 0})}
    if layer:
        scales["layer twice as fast"] = (Variant(half_layer=True), {layer: 0.5})
    for workers, (words, (variant, scale)) in itertools.product(SCALED_AT, scales.items()):
        real = really(build, variant, workers, folder)
        predicted = recordings[workers].what_if(scale=scale)
        yield Case(job, f"{words}, {workers} workers", predicted, *real)


def summarise(name, found):
    worst = max(found, key=lambda case: abs(case.error))
    covered = sum(case.predicted.low <= case.real <= case.predicted.high for case in found)
    return (
        name,
        str(len(found)),
        f"{statistics.median(abs(case.error) for case in found):.1%}",
        f"{worst.error:+.0%}",
        worst.question if name == worst.job else f"{worst.job}, {worst.question}",
        f"{covered / len(found):.0%}",
        f"{statistics.median(case.noise for case in found):.1%}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}; default all")
    parser.add_argument("--verbose", action="store_true", help="print every prediction")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"no such job: {', '.join(unknown)}")
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    headings = ("job", "cases", "median error", "worst", "worst case", "in range", "rerun noise")
    table, everything = Table(*headings, box=box.MARKDOWN), []
    with tempfile.TemporaryDirectory() as folder:
        write_photos(folder)
        for job in options.jobs or JOBS:
            found = list(cases(job, folder))
            for case in found if options.verbose else ():
                real = f"real {case.real * 1e3:.1f} ms, error {case.error:+.1%}"
                print(f"{job}, {case.question}: {real}. {case.predicted}", flush=True)
            table.add_row(*summarise(job, found))
            everything += found
    table.add_row(*summarise("all", everything))
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, torch {torch.__version__}")
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
