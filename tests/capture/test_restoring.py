"""`time_batch` restores all that a step reaches, names what it can't, and leaves the rest alone."""

import argparse
import array
import collections
import dataclasses
import functools
import importlib
import itertools
import logging
import random
import sys
import threading
import types
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, Dataset, IterableDataset

import timepatch
from timepatch import TimepatchWarning, time_batch
from timepatch._time_batch import state
from timepatch._time_batch.walk import ObjectWalk
from timepatch._tune.changes import OptimizerKernel

BATCHES = [torch.ones(3, 2), torch.full((3, 2), 2.0)]
STEPS = 0


def said_by(step, model=None, loader=BATCHES):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TimepatchWarning)
        time_batch(model or nn.Identity(), loader, step_fn=step, num_batch=5, warmup=0)
    return [str(one.message) for one in caught if one.category is TimepatchWarning]


def assert_trains_alike(build, dry_run=said_by):
    """`build(model, optimizer)` gives a function that changes some state and returns a number."""

    def train(with_dry_run):
        torch.manual_seed(0)
        model = nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        extra = build(model, optimizer)

        def update(batch):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            return float(extra() or 0)

        update(BATCHES[0])
        if with_dry_run:
            assert not dry_run(lambda batch: update(batch), model)
        return [update(batch) for batch in BATCHES * 3], model.weight.tolist()

    assert train(with_dry_run=True) == train(with_dry_run=False)


def torchs_scheduler(model, optimizer):
    return ExponentialLR(optimizer, 0.9).step


def transformers_scheduler(model, optimizer):
    schedules = pytest.importorskip("transformers.optimization")
    return schedules.get_linear_schedule_with_warmup(optimizer, 4, 20).step


def own_scheduler(model, optimizer):
    class Decay:
        __slots__ = ("steps",)

        def step(self):
            self.steps = getattr(self, "steps", 0) + 1
            optimizer.param_groups[0]["lr"] = 0.01 / self.steps

    return Decay().step


def scaler(model, optimizer):
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)

    def step():
        scaler.scale(model(BATCHES[0]).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        return scaler.get_scale()

    return step


def averaged_model(model, optimizer):
    average = AveragedModel(model)
    return lambda: average.update_parameters(model) or average.module.weight.sum().item()


def averaged_tensors(copy):
    def build(model, optimizer):
        average = {name: copy(value) for name, value in model.named_parameters()}

        @torch.no_grad()
        def step():
            for name, value in model.named_parameters():
                average[name].lerp_(value, 0.1)
            return average["weight"].sum()

        return step

    return build


def second_optimizer(model, optimizer):
    temperature = torch.ones(1, requires_grad=True)
    second = torch.optim.Adam([temperature])
    return lambda: temperature.square().backward() or second.step() or temperature.item()


def generators(model, optimizer):
    ours, modern = torch.Generator().manual_seed(1), np.random.default_rng(1)
    legacy, draw = np.random.RandomState(1), random.Random(1).random
    sobol = torch.quasirandom.SobolEngine(1)
    return lambda: (
        torch.rand(1, generator=ours) + modern.random() + legacy.rand() + draw() + sobol.draw()
    )


def global_counter(model, optimizer):
    global STEPS
    STEPS = 0

    def step():
        global STEPS
        STEPS += 1
        return STEPS

    return step


def closure_counter(model, optimizer):
    steps = 0

    def step():
        nonlocal steps
        steps += 1
        return steps

    return step


def class_and_function_counters(model, optimizer):
    class Clock:
        ticks = 0

    def step():
        Clock.ticks += 1
        step.calls += 1
        return Clock.ticks + 100 * step.calls

    step.calls = 0
    return step


def running_values(model, optimizer):
    recent, counts, total = collections.deque(maxlen=9), np.zeros(2), torch.zeros(())

    def step():
        recent.append(model.weight.sum().item())
        counts[0] += 1
        total.add_(model.bias.sum())  # which gives it a graph
        return sum(recent) + counts.sum() + total.item()

    return step


def rare_branch(model, optimizer):
    scheduler, steps = ExponentialLR(optimizer, 0.5), closure_counter(model, optimizer)
    return lambda: scheduler.step() if steps() % 5 == 0 else None


@pytest.mark.parametrize(
    "build",
    [
        *(torchs_scheduler, transformers_scheduler, own_scheduler, scaler, second_optimizer),
        averaged_model,
        averaged_tensors(lambda value: value.detach().clone()),
        averaged_tensors(torch.clone),
        *(generators, global_counter, closure_counter, class_and_function_counters),
        *(running_values, rare_branch),
    ],
)
def test_each_kind_of_state_is_restored(build):
    assert_trains_alike(build)


@dataclasses.dataclass
class Parts:
    scheduler: object

    def __call__(self):
        self.advance()

    def advance(self):
        self.held.step()

    @property
    def held(self):
        return self.scheduler


def advance(scheduler):
    scheduler.step()


def through(hold, get):
    def route(scheduler, model):
        holder = hold(scheduler)
        return lambda: get(holder).step()

    return route


def hooked(register):
    def route(scheduler, model):
        register(model, lambda *_: scheduler.step())
        return lambda: None

    return route


ROUTES = {
    "partial": lambda scheduler, model: functools.partial(advance, scheduler),
    "keyword": lambda scheduler, model: functools.partial(advance, scheduler=scheduler),
    "method": lambda scheduler, model: Parts(scheduler).advance,
    "callable": lambda scheduler, model: Parts(scheduler),
    "default": lambda scheduler, model: lambda held=scheduler: held.step(),
    "decorated": lambda scheduler, model: torch.no_grad()(lambda: scheduler.step()),
    "cached": lambda scheduler, model: functools.lru_cache(0)(lambda: scheduler.step()),
    "dict": through(lambda one: {"all": [(one,)]}, lambda held: held["all"][0][0]),
    "namespace": through(lambda one: types.SimpleNamespace(one=one), lambda held: held.one),
    "arguments": through(lambda one: argparse.Namespace(one=one), lambda held: held.one),
    "module's hook": hooked(lambda model, hook: model.register_forward_hook(hook)),
    "tensor's hook": hooked(lambda model, hook: model.weight.register_hook(hook)),
}


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("route", ROUTES)
def test_each_way_to_reach_it_is_followed(route):
    assert_trains_alike(
        lambda model, optimizer: ROUTES[route](ExponentialLR(optimizer, 0.9), model)
    )


def test_no_search_for_state_is_made_inside_a_timed_step(monkeypatch):
    model, walks, follow = nn.Linear(2, 2), [], ObjectWalk.follow
    optimizer = torch.optim.SGD(model.parameters())
    monkeypatch.setattr(ObjectWalk, "follow", lambda *args: walks.append(1) or follow(*args))

    def walks_in(steps):
        walks.clear()
        time_batch(model, BATCHES, step_fn=lambda batch: optimizer.step(), num_batch=steps)
        return len(walks)

    assert walks_in(2) == walks_in(6)


def test_a_hook_for_every_optimizer_is_followed():
    from torch.optim.optimizer import register_optimizer_step_post_hook

    count = closure_counter(None, None)
    with register_optimizer_step_post_hook(lambda *_: count()):
        model = nn.Linear(2, 2)
        options = {"loss_fn": nn.MSELoss(), "optimizer": torch.optim.SGD(model.parameters())}
        time_batch(model, [BATCHES], **options)
    assert count() == 1


@pytest.mark.parametrize("imported_inside", [False, True])
def test_a_helper_in_another_module_is_followed(imported_inside, tmp_path, monkeypatch):
    source = "steps = epochs = 0\ndef tick():\n    global steps\n    steps += 1\n"
    (tmp_path / "own_helpers.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "own_helpers", raising=False)
    helpers = importlib.import_module("own_helpers")

    def by_attribute(batch):
        helpers.tick()
        helpers.epochs += 1

    def by_import(batch):
        from own_helpers import tick

        tick()

    assert not said_by(by_import if imported_inside else by_attribute)
    assert (helpers.steps, helpers.epochs) == (0, 0)


def test_a_helper_that_is_being_timed_is_followed():
    count = closure_counter(None, None)
    with timepatch.time_method(count, "__call__"):
        assert not said_by(lambda batch: count())
    assert count() == 1


def test_a_generator_that_a_dataset_finds_by_name_is_restored():
    noise = np.random.default_rng(0)

    class Noisy(Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return noise.random()

    assert not said_by(lambda batch: None, loader=DataLoader(Noisy()))
    assert noise.random() == np.random.default_rng(0).random()


def test_a_dataset_that_has_moved_on_is_named():
    class Shuffled(IterableDataset):
        def __init__(self):
            self.epoch, self.given, self.tickets = 0, 0, itertools.count()

        def __iter__(self):
            self.epoch += 1
            self.given = 0
            for number in random.Random(self.epoch).sample(range(9), 9):
                self.given += 1
                yield number, self.given, next(self.tickets)

    (said,) = said_by(lambda batch: None, loader=DataLoader(Shuffled()))
    assert "restored: Shuffled.epoch (int), Shuffled.tickets (count)." in said


def endless(source):
    while True:
        yield from source


@pytest.mark.parametrize(
    "make",
    [
        itertools.count,
        lambda: iter(range(99)),
        lambda: (2 * n for n in range(99)),
        lambda: zip(range(99), range(99), strict=True),
        lambda: itertools.cycle(range(99)),
        lambda: iter(DataLoader(range(99))),
        lambda: endless(DataLoader(range(99))),
    ],
)
def test_an_iterator_is_named_if_the_step_advanced_it(make):
    advanced, idle = make(), make()
    next(advanced), next(idle)
    (said,) = said_by(lambda batch: next(idle if batch is None else advanced))
    assert "advanced (" in said
    assert "idle" not in said


def test_all_that_was_not_restored_is_in_one_warning(tmp_path):
    (tmp_path / "rates").write_text("1\n" * 9)
    numbers, losses = array.array("i", [0]), []
    with open(tmp_path / "rates") as rates:

        def step(batch):
            numbers[0] += int(rates.readline())
            losses.append(1.0)

        (said,) = said_by(step)
    assert all(name in said for name in ("numbers (array)", "rates (", "losses (list)"))
    assert len(losses) == 5  # a log, which the user may well want to read


def test_a_data_frame_is_named_if_the_step_changed_it():
    samples = pd.DataFrame({"path": ["a", "b"], "weight": [1.0, None], "boxes": [[1], []]})
    samples["label"], samples["length"] = pd.array([1, None]), pd.Timedelta(1)
    losses = pd.Series(dtype=float)

    def step(batch):
        samples.loc[0, "weight"] += 1
        losses.loc[len(losses)] = 1.0

    assert not said_by(lambda batch: (samples.iloc[0].path, samples.weight.sum(), len(losses)))
    (said,) = said_by(step)
    assert "samples (DataFrame)" in said
    assert "losses (Series)" in said


def test_big_data_is_not_copied_and_is_named_if_it_changed(monkeypatch):
    monkeypatch.setattr(state, "_MOST_COPIED", 8)
    read, written, table = torch.zeros(9), torch.zeros(9), np.zeros(9)
    (said,) = said_by(lambda batch: written.add_(read + 1) is table.fill(1))
    assert "written (Tensor)" in said
    assert "table (ndarray)" in said
    assert "read" not in said
    assert_trains_alike(averaged_tensors(torch.clone))


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_data_that_is_mapped_from_a_read_only_file_is_not_written_to(tmp_path):
    np.save(tmp_path / "data.npy", np.full(9, np.nan))
    data = torch.from_numpy(np.load(tmp_path / "data.npy", mmap_mode="r"))
    assert not said_by(lambda batch: data.sum())


def test_loggers_files_and_progress_bars_are_left_alone(tmp_path, caplog):
    tqdm = pytest.importorskip("tqdm").tqdm

    class Log:
        file = None

        def write(self, text):
            self.file = self.file or open(tmp_path / "log", "w")  # noqa: SIM115
            self.file.write(text)

    log, logger, bar = Log(), logging.getLogger("training"), tqdm()
    assert not said_by(lambda batch: (log.write("x"), logger.error("y"), bar.update()))
    log.file.close()
    assert ((tmp_path / "log").read_text(), len(caplog.records), bar.n) == ("x" * 5, 5, 5)


def test_another_threads_work_is_not_undone():
    class Job:
        def __init__(self):
            self.steps = self.beats = 0
            self.buffer, self.status = [], {"step": 0, "polls": 0}
            self.asked, self.answered = threading.Semaphore(0), threading.Semaphore(0)

        def poll(self):
            for _ in range(5):
                self.asked.acquire()
                self.beat()
                self.answered.release()

        def beat(self):
            self.beats += 1
            self.status["polls"] += 1
            self.buffer.append(self.steps)

        def step(self, batch):
            self.steps += 1
            size = len(self.buffer)
            self.status["step"] = size
            self.asked.release()
            self.answered.acquire()

    job = Job()
    thread = threading.Thread(target=job.poll, daemon=True)
    thread.start()
    assert not said_by(job.step)
    thread.join()
    assert (job.steps, job.beats, job.buffer) == (0, 5, [1, 2, 3, 4, 5])
    assert job.status == {"step": 0, "polls": 5}


def test_a_compiled_step_is_followed_and_is_not_compiled_again():
    graphs, total = [], torch.zeros(())
    step = torch.compile(
        lambda batch: total.add_(batch.sum()), backend=lambda graph, _: graphs.append(1) or graph
    )
    step(BATCHES[0])
    assert not said_by(step)
    assert (total.item(), step(BATCHES[0]).item(), len(graphs)) == (6, 12, 1)
    torch.compiler.reset()


def test_tune_restores_every_kind_and_names_the_rest_once(monkeypatch):
    # The search ends when it has tried one change, and not when a busy machine's time is up.
    monkeypatch.setattr("timepatch._tune.search.offers", lambda *_: {OptimizerKernel("foreach"): 1})
    monkeypatch.setattr("timepatch._tune.search._LAST_ROUNDS", 2)
    monkeypatch.setattr("timepatch._tune.bench._WINDOWS", (0.02, 0.02))
    kinds = (torchs_scheduler, scaler, averaged_model, generators, closure_counter, running_values)

    def build(model, optimizer):
        extras = [kind(model, optimizer) for kind in kinds]
        return lambda: sum(float(extra() or 0) for extra in extras)

    def tuned(step, model):
        numbers = itertools.count()
        with pytest.warns(TimepatchWarning, match=r"numbers \(count\)\.") as caught:
            timepatch.tune(model, BATCHES, step_fn=lambda x: (next(numbers), step(x)), seconds=500)
        assert [one.category for one in caught].count(TimepatchWarning) == 1

    assert_trains_alike(build, tuned)
