"""What `monitor` costs at its default budget, and how close its shares come to a full recording's.

python benchmarks/monitor.py [--runs N] [PART ...]

A machine's speed drifts by more than monitoring costs. So an untimed and a monitored job run at the
same time, each with its threads and workers on one core, and swap cores often. That needs Linux.
The cost of the first steps, which are all detailed and some traced, is given apart.
"""

import collections
import contextlib
import copy
import functools
import itertools
import multiprocessing
import os
import tempfile
import time

import psutil
import torch
from overhead import Samples, toy_job
from runs import main, show
from torch import nn
from torch.utils.data import DataLoader

import timepatch
from timepatch._analysis.diagnosis import diagnose

SECONDS, TURN = 15.0, 0.1  # for which steps are counted, and between swaps of the cores
FIRST_STEPS = 40


def steps_over(loader, model):
    """A function that takes one step, on the next batch."""
    batches = iter(loader)
    return lambda: model(next(batches)[:, None].float()).sum().backward()


def run_for(step, seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        step()


@contextlib.contextmanager
def monitored(targets):
    with tempfile.TemporaryDirectory() as folder:
        with timepatch.monitor(folder, *targets) as recorder:
            assert recorder.environment  # which waits until the writer has started
            yield recorder
        recorder.steps()  # it keeps what it has read once the folder is gone


def contender(make_step, targets, names, counts, pipe):
    """Counts its steps until it is told to stop. It is monitored if it is given `names`."""
    with monitored(targets) if names else contextlib.nullcontext() as recorder:
        step, start = make_step(), time.perf_counter()
        for _ in range(FIRST_STEPS):
            step()
        pipe.send((time.perf_counter() - start, recorder and writer_of(recorder)))
        while not counts[1]:
            step()
            counts[0] += 1
    # Timing nothing would be very cheap.
    assert not names or names <= set(recorder.summary()["name"])


def writer_of(recorder):
    directory = str(recorder._feeder.directory)
    everyone = psutil.process_iter(["cmdline"])
    return next(one.pid for one in everyone if directory in (one.info["cmdline"] or ()))


def threads_of(pid):
    processes = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return [thread.id for process in processes for thread in process.threads()]


def pin(threads, core):
    for thread in threads:
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread, {core})


def cost_of(label, make_step, targets, names, most):
    """Runs the job twice at once, untimed and monitored, on two cores that they keep swapping."""
    fork, cores = multiprocessing.get_context("fork"), sorted(os.sched_getaffinity(0))[:2]
    make_step()()  # whatever torch imports on first use
    counts, pipes = [fork.RawArray("q", 2) for _ in cores], [fork.Pipe() for _ in cores]
    jobs = [
        fork.Process(target=contender, args=(make_step, targets, wanted, count, pipe[1]))
        for wanted, count, pipe in zip((None, names), counts, pipes, strict=True)
    ]
    # The monitored job starts first, so that the other does not slow its first steps.
    jobs[1].start()
    first_steps, writer = pipes[1][0].recv()
    jobs[0].start()
    first_steps -= pipes[0][0].recv()[0]
    if writer:
        pin(threads_of(writer), cores[0])  # where it hinders both alike
        writers_start = sum(psutil.Process(writer).cpu_times()[:2])
    threads, before = [threads_of(job.pid) for job in jobs], [count[0] for count in counts]
    for turn in range(2 * round(SECONDS / TURN / 2)):
        pin(threads[0], cores[turn % 2])
        pin(threads[1], cores[1 - turn % 2])
        time.sleep(TURN)
    untimed, timed = (count[0] - first for count, first in zip(counts, before, strict=True))
    show(f"{label}: untimed", (SECONDS / untimed * 1e6, " us"))
    show(f"{label}: step / untimed", (untimed / timed, "x"), most)
    if writer:
        spent = sum(psutil.Process(writer).cpu_times()[:2]) - writers_start
        show(f"{label}: writer", (100 * spent / SECONDS, "% of a core"))
        show(f"{label}: added to first steps", (first_steps, " s"))
    for job, count in zip(jobs, counts, strict=True):
        count[1] = True
        job.join()
        assert job.exitcode == 0


def toy_step(model, optimizer, loss_fn):
    x, y = torch.randn(32, 64), torch.randn(32, 64)

    def step():
        optimizer.zero_grad()
        loss_fn(model(x), y).backward()
        optimizer.step()

    return step


def loading_steps(model, loader, *, is_remade=False):
    """`is_remade` makes a new model and optimizer at each step, as meta-learning does."""
    batches, loss_fn = iter(loader), nn.MSELoss()
    kept = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step():
        x = next(batches)
        learner = copy.deepcopy(model) if is_remade else model
        optimizer = torch.optim.SGD(learner.parameters(), lr=1e-3) if is_remade else kept
        optimizer.zero_grad()
        loss_fn(learner(x), x).backward()
        optimizer.step()

    return step


def cost():
    """A monitored step against an untimed one"""
    model, layers = toy_job()[1][0], {f"Sequential.{number}" for number in range(60)}
    loader = DataLoader(torch.randn(64).expand(10**9, 64), 32)
    toy = functools.partial(loading_steps, model, loader)
    cost_of("both untimed (the noise)", toy, (), None, None)
    cost_of("toy MLP", toy, (), layers, 1.02)
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))
    remade = functools.partial(
        loading_steps, model, DataLoader(torch.randn(2).expand(10**9, 2)), is_remade=True
    )
    cost_of("a new model at each step", remade, (), {"Sequential.0"}, 1.05)
    for label, workers in (("cheap samples", 0), ("the same in a worker", 1)):
        model = nn.Linear(1, 1)
        loader = DataLoader(Samples(length=2000 * 10**6), 2000, num_workers=workers)
        job = functools.partial(steps_over, loader, model), (model, loader)
        cost_of(label, *job, {"Samples.__getitem__"}, None if workers else 1.02)


def sort(values):
    return values.sort().values


def scale(values):
    return values * 2


class Transformed(Samples):
    def __init__(self):
        super().__init__(length=10**9)
        self.values, self.transforms = torch.rand(400), [sort, scale]

    def __getitem__(self, index):
        values = self.values.clone()
        for transform in self.transforms:
            values = transform(values)
        return values[0]


def shares_in(recorder):
    """Of a step, for each layer and transform, as the report has them."""
    (breakdown,) = diagnose(recorder._recording()).breakdowns
    found, nodes = collections.Counter(), list(breakdown.main)
    for node in nodes:
        nodes += node.children
        if node.stage in ("forward", "backward", "dataset", "transform", "collate"):
            own = node.time - sum(child.time for child in node.children if child.stage)
            found[node.name] += own / breakdown.step_time
    return found


def shares():
    """The largest difference from a full recording, in a layer's or a transform's share"""
    widths = (1, 512, 512, 64, 256, 1)
    layers = (
        layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.GELU())
    )
    model, loader, toy = nn.Sequential(*layers), DataLoader(Transformed(), 32), toy_job()[1]
    for label, make_step, targets in (
        ("toy MLP", lambda: toy_step(*toy), toy),
        ("unlike layers and transforms", lambda: steps_over(loader, model), (model, loader)),
    ):
        # Following lines at every step would add to the shares of calls that have them.
        with timepatch.profile(*targets, lines=False) as whole:
            run_for(make_step(), 1)
        with monitored(targets) as partial:
            run_for(make_step(), 3)
        expected, found = shares_in(whole), shares_in(partial)
        worst = max(abs(found[name] - share) for name, share in expected.items())
        show(label, (100 * worst, " points"), 2)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main([cost, shares])
