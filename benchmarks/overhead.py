"""What timepatch costs, beside its peers. Contenders take turns, so that noise hits them alike.

python benchmarks/overhead.py [call] [worker] [mlp] [resnet] [stopped] [memory] [tables] [accuracy]
"""

import contextlib
import functools
import gc
import multiprocessing
import os
import platform
import random
import statistics
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import codetiming
import torch
import viztracer
from lightning.pytorch.profilers import SimpleProfiler
from torch import nn
from torch.utils.data import DataLoader

import timepatch

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import resnet18


def take_turns(contenders, rounds):
    """Each contender's result in each round. They run in a new order each time."""
    results, order = {name: [] for name in contenders}, random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(contenders), len(contenders)):
            results[name].append(contenders[name]())
    return results


def ratio(results, name, base):
    """The median of the rounds' own ratios, and their quartiles."""
    ratios = [a / b for a, b in zip(results[name], results[base], strict=True)]
    low, middle, high = statistics.quantiles(ratios, n=4)
    return middle, f"{middle:.3f}x ({low:.3f} to {high:.3f})"


def added(results, base):
    pairs = {name: zip(times, results[base], strict=True) for name, times in results.items()}
    return {name: [a - b for a, b in pair] for name, pair in pairs.items() if name != base}


def show(label, measured, target=None):
    value, text = measured
    verdict = (
        ""
        if target is None
        else f"target <= {target:.3g}: {'met' if value <= target else 'MISSED'}"
    )
    print(f"  {label:<48}{text:<32}{verdict}", flush=True)


def microseconds(times):
    return (middle := statistics.median(times) * 1e6), f"{middle:.2f} us"


def check(recorder, rows):
    """A timer that recorded nothing would be very cheap."""
    if isinstance(recorder, timepatch.Recorder):
        assert len(recorder.to_dataframe()) >= rows


class Subject:
    def method(self, x):
        return x


class ByHand:
    times = []  # noqa: RUF012

    def method(self, x):
        start = time.perf_counter()
        try:
            return Subject.method(self, x)
        finally:
            self.times.append(time.perf_counter() - start)


class ByCodetiming:
    method = codetiming.Timer("method", logger=None)(Subject.method)


class ByLightning:
    profiler = SimpleProfiler()

    def method(self, x):
        with self.profiler.profile("method"):
            return x


class ByRecordFunction:
    def method(self, x):
        with torch.profiler.record_function("method"):
            return x


def per_call(subject, timer=contextlib.nullcontext, calls=20_000):
    with timer() as recorder:
        start = time.perf_counter()
        for _ in range(calls):
            subject.method(1)
        took = time.perf_counter() - start
    check(recorder, calls)
    return took / calls


@contextlib.contextmanager
def traced(tracer):
    tracer.start()
    yield
    tracer.stop()
    tracer.clear()


def call():
    """Added cost of one timed method call"""
    subject, tracer = Subject(), viztracer.VizTracer(verbose=0, register_global=False)
    contenders = {
        "untimed": lambda: per_call(subject),
        "by hand": lambda: per_call(ByHand()),
        "viztracer": lambda: per_call(subject, lambda: traced(tracer)),
        "codetiming": lambda: per_call(ByCodetiming()),
        "Lightning's SimpleProfiler": lambda: per_call(ByLightning()),
        "record_function": lambda: per_call(ByRecordFunction(), calls=2000),
        "class patch": lambda: per_call(
            subject, lambda: timepatch.time_method_class(Subject, "method")
        ),
        "instance patch": lambda: per_call(
            subject, lambda: timepatch.time_method(subject, "method")
        ),
    }
    costs = added(take_turns(contenders, 31), "untimed")
    for name, times in costs.items():
        show(name, microseconds(times))
    show("class patch / codetiming", ratio(costs, "class patch", "codetiming"), 0.75)
    show("instance patch / codetiming", ratio(costs, "instance patch", "codetiming"), 1)


class Samples(torch.utils.data.Dataset):
    def __init__(self, shared=None):
        self.shared = shared

    def __len__(self):
        return 64 * (200 if self.shared is None else 20)

    def __getitem__(self, index):
        if self.shared is not None:
            self.shared.append(1.0)
        return index


def stamp(samples):
    return time.perf_counter()


def per_sample(dataset, timer=contextlib.nullcontext):
    """By the worker's own clock, from its third batch to its last, with delivery in between."""
    with timer() as recorder:
        loader = DataLoader(dataset, 64, num_workers=1, collate_fn=stamp, prefetch_factor=256)
        iterator = iter(loader)
        time.sleep(0.3)  # the worker runs ahead alone, and not in step with this process
        stamps = list(iterator)[2:]
    check(recorder, len(dataset))
    return (stamps[-1] - stamps[0]) / (64 * (len(stamps) - 1))


def worker():
    """Added cost of one timed call in a worker, delivery included, batches of 64"""
    with multiprocessing.Manager() as manager:
        plain, appending = Samples(), Samples(manager.list())
        contenders = {
            "untimed": lambda: per_sample(plain),
            "manager.list().append": lambda: per_sample(appending),
            "timepatch": lambda: per_sample(
                plain, lambda: timepatch.time_method(plain, "__getitem__")
            ),
        }
        costs = added(take_turns(contenders, 21), "untimed")
    for name, times in costs.items():
        show(name, microseconds(times))
    show("timepatch / append", ratio(costs, "timepatch", "manager.list().append"), 1 / 15)


def toy_job():
    """60 layers: 30 of Linear(64, 64), each with its ReLU, on batches of 32."""
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(30) for layer in (nn.Linear(64, 64), nn.ReLU())))
    optimizer, loss_fn = torch.optim.SGD(model.parameters(), lr=1e-3), nn.MSELoss()
    x, y = torch.randn(32, 64), torch.randn(32, 64)

    def per_step(timer=contextlib.nullcontext, steps=30):
        with timer() as recorder:
            for number in range(steps + 2):
                if number == 2:
                    start = time.perf_counter()
                optimizer.zero_grad()
                loss_fn(model(x), y).backward()
                optimizer.step()
            took = time.perf_counter() - start
        check(recorder, 6 * steps)
        return took / steps

    return per_step, (model, optimizer, loss_fn)


def mlp():
    """Training step of a 60-layer toy MLP, every layer timed forward and backward"""
    per_step, targets = toy_job()
    contenders = {
        "untimed": per_step,
        "timepatch": lambda: per_step(lambda: timepatch.profile(*targets)),
        "timepatch at depth=0": lambda: per_step(lambda: timepatch.profile(*targets, depth=0)),
        "torch.profiler": lambda: per_step(torch.profiler.profile, steps=10),
    }
    results = take_turns(contenders, 61)
    show("untimed", microseconds(results["untimed"]))
    show("torch.profiler / untimed", ratio(results, "torch.profiler", "untimed"))
    show("timepatch / untimed", ratio(results, "timepatch", "untimed"), 1.35)
    show("at depth=0 / untimed", ratio(results, "timepatch at depth=0", "untimed"), 1.1)


def resnet():
    """Training step of ResNet-18 on JPEGs with 2 workers, everything timed"""
    with tempfile.TemporaryDirectory() as folder:
        resnet18.write_images(Path(folder), 16 * 12)
        job = model, loader, optimizer, loss_fn = resnet18.make_job(folder)

        def per_step(timer=contextlib.nullcontext):
            with timer() as recorder:
                stamps = []
                for images, labels in loader:
                    optimizer.zero_grad()
                    loss_fn(model(images), labels).backward()
                    optimizer.step()
                    stamps.append(time.perf_counter())
            check(recorder, len(stamps) * (120 + 16 * 5))
            return (stamps[-1] - stamps[1]) / (len(stamps) - 2)

        timed = lambda: per_step(lambda: timepatch.profile(*job))  # noqa: E731
        results = take_turns({"untimed": per_step, "timepatch": timed, "again": per_step}, 21)
    show("untimed", microseconds(results["untimed"]))
    show("untimed again / untimed (the noise)", ratio(results, "again", "untimed"))
    show("timepatch / untimed", ratio(results, "timepatch", "untimed"), 1.02)


def serve_steps(requests, timed_before):
    """All such processes share a core, since a shared machine's cores differ in speed."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    per_step, _ = toy_job()
    per_step(timepatch.profile if timed_before else contextlib.nullcontext)
    while requests.recv():
        requests.send(per_step(steps=10))


def stopped():
    """The toy MLP after stop(), against a process in which nothing was ever timed"""
    context, lines = multiprocessing.get_context("spawn"), {}
    for name in ("never", "again", "stopped"):
        lines[name], theirs = context.Pipe()
        context.Process(target=serve_steps, args=(theirs, name == "stopped"), daemon=True).start()

    def ask(line):
        line.send(True)
        return line.recv()

    results = take_turns({name: functools.partial(ask, lines[name]) for name in lines}, 201)
    for line in lines.values():
        line.send(False)
    show("never again / never (the noise)", ratio(results, "again", "never"))
    show("after stop() / never", ratio(results, "stopped", "never"), 1.03)


def smallest_job(steps):
    """One Linear with a loader: ten calls a step, so what is kept for each step weighs most."""
    model, loss_fn = nn.Linear(2, 2), nn.MSELoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    loader = DataLoader(torch.utils.data.TensorDataset(torch.randn(steps, 2)))

    def train():
        start = time.perf_counter()
        for (x,) in loader:
            optimizer.zero_grad()
            loss_fn(model(x), x).backward()
            optimizer.step()
        return time.perf_counter() - start

    return train, (model, loader, optimizer, loss_fn)


def memory():
    """Memory held while recording"""
    per_step, targets = toy_job()
    train, small = smallest_job(30_000)
    jobs = {
        "one Linear with a loader": (train, lambda: timepatch.profile(*small)),
        "a method": (
            lambda: per_call(Subject(), calls=500_000),
            lambda: timepatch.time_method_class(Subject, "method"),
        ),
        "the toy MLP": (lambda: per_step(steps=4000), lambda: timepatch.profile(*targets)),
    }
    for name, (work, timer) in jobs.items():
        with timer() as recorder:
            tracemalloc.start()
            work()
            gc.collect()
            held = tracemalloc.get_traced_memory()[0]
            tracemalloc.stop()
        each = held / len(recorder.to_dataframe())
        show(name, (each, f"{each:.1f} bytes a call"), 64)


class Nesting:
    def method(self, x):
        for _ in range(3):
            self.inner(x)

    def inner(self, x):
        return x


def tables():
    """to_dataframe(), summary() and report() together, against the time that timing added"""
    for millions in (0.01, 1, 10):  # the first only imports what is needed
        outer_calls = int(millions * 250_000)
        bare = per_call(Nesting(), calls=outer_calls)
        with timepatch.time_method_class(Nesting, "method") as recorder:
            timepatch.time_method_class(Nesting, "inner", recorder=recorder)
            wrappers = (per_call(Nesting(), calls=outer_calls) - bare) * outer_calls
        reading = time_to_read(recorder, wrappers)
        if millions >= 1:
            show(f"two methods, {millions} million calls", reading, 3)
    train, targets = smallest_job(100_000)
    bare = train()
    with timepatch.profile(*targets) as recorder:
        wrappers = train() - bare
    reading = time_to_read(recorder, wrappers)
    show(f"one Linear with a loader, {len(recorder.to_dataframe()):,} calls", reading, 3)


def time_to_read(recorder, wrappers):
    start = time.perf_counter()
    recorder.to_dataframe(), recorder.summary(), str(recorder.report())
    took = time.perf_counter() - start
    return took / wrappers, f"{took / wrappers:.2f}x ({took:.2f} s)"


class Planted:
    """Spins for a while, and notes by its own clock how long that took."""

    def __init__(self, seconds):
        self.seconds, self.took = seconds, []

    def method(self, x=None):
        start = time.monotonic_ns()
        while time.monotonic_ns() - start < self.seconds * 1e9:
            pass
        self.took.append((time.monotonic_ns() - start) / 1e9)


class PlantedLayer(nn.Module):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, cost):
            ctx.cost = cost
            return x

        @staticmethod
        def backward(ctx, gradient):
            ctx.cost.method()
            return gradient, None

    def __init__(self, seconds):
        super().__init__()
        self.costs = {"forward": Planted(seconds), "backward": Planted(seconds)}

    def forward(self, x):
        start, cost = time.monotonic_ns(), self.costs["forward"]
        cost.method()
        output = self.Function.apply(x, self.costs["backward"])
        cost.took[-1] = (time.monotonic_ns() - start) / 1e9
        return output


class PlantedSamples(torch.utils.data.Dataset):
    def __init__(self, seconds):
        self.cost = Planted(seconds)

    def __len__(self):
        return 100

    def __getitem__(self, index):
        self.cost.method()
        return self.cost.took[-1]


def accuracy():
    """Median error on planted costs, against a clock inside the planted code"""
    for seconds in (1e-4, 1e-3, 1e-2):
        model = nn.Sequential(PlantedLayer(seconds))
        loader = DataLoader(PlantedSamples(seconds), None, num_workers=1)
        with timepatch.profile(model, loader) as recorder:
            truth = {"dataset": list(loader)}
            for _ in range(100):
                model(torch.ones(1, requires_grad=True)).backward()
        truth |= {stage: cost.took for stage, cost in model[0].costs.items()}
        calls = recorder.to_dataframe().query("name == 'Sequential.0' or stage == 'dataset'")
        for stage, took in truth.items():
            errors = (calls.loc[calls["stage"] == stage, "duration"] - took).abs()
            show(f"{stage}, {seconds * 1e3:g} ms", microseconds(errors), max(50, seconds * 2e4))


if __name__ == "__main__":
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or torch.profiler logs each start and stop
    benchmarks = [call, worker, mlp, resnet, stopped, memory, tables, accuracy]
    print(f"Python {platform.python_version()}, torch {torch.__version__}, {platform.machine()}")
    for benchmark in benchmarks:
        if benchmark.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            print(benchmark.__doc__)
            # Only ResNet-18 is large enough for a second thread to help.
            torch.set_num_threads(2 if benchmark is resnet else 1)
            benchmark()
