"""Memory measured on real jobs: steps, lines, workers, the accelerator, and running out."""

import itertools
import mmap
import sys
import time
import weakref
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import timepatch
from timepatch._capture import torch_internals
from timepatch._capture.memory import gauges, holders, workers
from timepatch._capture.memory.broadcasts import find_broadcast
from timepatch._capture.memory.holders import Holders
from timepatch._capture.memory.process import ProcessMemory
from timepatch._capture.memory.variables import variables_of

MB = 1_000_000
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="counts on Linux's page faults")
with_lines = pytest.mark.skipif(sys.version_info < (3, 11), reason="lines need Python 3.11")


def steps_of(count, model=None):
    model = model or nn.Linear(4, 1)
    for step, x in enumerate(DataLoader(torch.randn(count, 4))):
        model(x).sum().backward()
        yield step


def filled(size):
    """Fresh pages, whatever has been freed in the heap."""
    pages = np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8)
    return pages.fill(1) or pages


def linger(recorder):
    """Long enough for the line to be polled, and if it is, until the poll has seen this level."""
    meter = recorder._session.probe(ProcessMemory).meter
    time.sleep(0.005)
    while meter._poll is not None and meter._poll.peak < meter.host.resident() - MB:
        time.sleep(0.001)


# As a library's function it has no lines, at which the caller's poll would end.
linger.__code__ = linger.__code__.replace(co_filename="/venv/site-packages/lingering.py")


def memory_findings(recorder):
    return {one.code: one for one in recorder.report().findings if "memory" in one.code}


def rise_at(recorder, text):
    lines = recorder.lines()
    return lines["memory"][lines["code"].str.contains(text, regex=False)].max()


@on_linux
@pytest.mark.fresh_process
@with_lines
def test_memory_that_is_freed_within_its_line_is_seen_once_below_an_earlier_peak():
    filled(250 * MB)
    with timepatch.profile() as recorder:
        for step in steps_of(6):
            (torch.ones(100 * MB // 4), linger(recorder))
            (np.ones(60 * MB // 8), linger(recorder))  # huge pages, where there are any
            [(torch.ones(50 * MB // 4), linger(recorder))[1] for _ in range(3)]
            if step == 4:
                (torch.ones(80 * MB // 4), linger(recorder))
    for size in (100, 60, 50, 80):
        assert rise_at(recorder, f"{size} * MB") == pytest.approx(size * MB, rel=0.1)
    steps = recorder.steps()
    assert (steps["peak_memory"] - steps["memory"]).median() == pytest.approx(100 * MB, rel=0.1)


@on_linux
@pytest.mark.fresh_process
def test_a_step_has_its_peak_without_lines():
    with timepatch.profile(lines=False, operators=False) as recorder:
        for step in steps_of(6):
            if step == 3:
                filled(70 * MB)
    steps = recorder.steps()
    above = (steps["peak_memory"] - steps["memory"]).tolist()
    assert above == pytest.approx([0, 0, 0, 70 * MB, 0, 0], abs=7 * MB)
    assert steps["device_memory"].isna().all()


@on_linux
@pytest.mark.fresh_process
@with_lines
def test_a_broadcast_is_given_with_its_shapes():
    with timepatch.profile() as recorder:
        for _ in steps_of(4):
            predicted, labels = torch.zeros(4000), torch.zeros(4000, 1)
            (predicted - labels).max()
    found = memory_findings(recorder)["memory_spike"]
    assert found.evidence["size"] == pytest.approx(64 * MB, rel=0.1)
    assert "(4000,) and (4000, 1) into (4000, 4000)" in found.message
    assert "(predicted - labels)" in found.message
    assert str(recorder.report()).startswith("Memory rises by")


@on_linux
@pytest.mark.fresh_process
@with_lines
def test_a_broadcast_in_a_loss_is_named_though_its_backward_needs_more():
    def squared_error(predicted, target):
        return ((predicted - target) ** 2).mean()

    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with timepatch.profile(model, optimizer, operators=False) as recorder:
        for _ in range(4):
            loss = squared_error(model(torch.ones(3600, 4)), torch.ones(3600))
            loss.backward()
            optimizer.step()
    found = memory_findings(recorder)["memory_spike"]
    assert "(3600, 1) and (3600,) into (3600, 3600)" in found.message
    assert "(predicted - target)" in found.message
    assert found.evidence["next_largest"] > found.evidence["size"]


@on_linux
@pytest.mark.fresh_process
@with_lines
def test_a_spike_inside_a_model_names_its_layer():
    class Scratch(nn.Module):
        def forward(self, x):
            (torch.ones(120 * MB // 4), linger(recorder))
            return x

    with timepatch.profile(operators=False) as recorder:
        list(steps_of(4, nn.Sequential(nn.Linear(4, 4), Scratch())))
    found = memory_findings(recorder)["memory_spike"]
    assert found.name == "Sequential.1"
    assert "120 * MB" in found.message


@on_linux
@pytest.mark.fresh_process
@with_lines
def test_a_spike_in_torchs_own_layers_names_the_one_that_ran_at_its_peak():
    size = psutil.Process().memory_info().rss // 12  # elements, for a third of the process
    wide = nn.Unflatten(1, (1, 4)), nn.Upsample(size), nn.AdaptiveAvgPool1d(4)
    with timepatch.profile(operators=False) as recorder:
        list(steps_of(3, nn.Sequential(*wide, nn.Linear(4, 1))))
    found = memory_findings(recorder)["memory_spike"]
    assert found.evidence["layer"] in ("Sequential.1", "Sequential.2")


def test_broadcasts_are_worked_out_from_views_and_attributes():
    a, b, batch = torch.zeros(100, 3), np.zeros((200, 3)), {"y": torch.zeros(100)}
    held, frame = SimpleNamespace(y=torch.zeros(100, 1)), sys._getframe()
    criterion = nn.L1Loss()
    task = nn.ModuleDict({"mse": nn.MSELoss(), "entropy": nn.CrossEntropyLoss()})

    def result(case):
        found = find_broadcast(frame, case.__code__.co_firstlineno, 0)
        return found and found["result"]

    assert result(lambda: (a[:, None, :] - b[None]) ** 2) == [100, 200, 3]
    assert result(lambda: torch.eq(a.unsqueeze(1).float(), a.view(1, -1, 3))) == [100, 100, 3]
    assert result(lambda: held.y == batch["y"]) == [100, 100]
    assert result(lambda: held.y.squeeze() == batch["y"]) is None
    assert result(lambda: held.y.argmax(1) == batch["y"]) is None
    assert result(lambda: a @ a.T + held.y) is None
    assert result(lambda: criterion(held.y, batch["y"])) == [100, 100]
    assert result(lambda: task.mse(held.y, batch["y"])) == [100, 100]
    assert result(lambda: task.entropy(held.y, batch["y"])) is None


def test_looking_at_variables_neither_keeps_nor_changes_them():
    tensor, other = torch.zeros(1), 5
    alive = weakref.ref(tensor)
    assert variables_of(sys._getframe())["other"] == 5
    del tensor
    assert alive() is None
    assert other == 5


class Keep(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.kept = filled(3 * MB)
        return x.sum()


@on_linux
@pytest.mark.fresh_process
def test_graphs_that_outlive_their_step_are_traced_to_their_variable():
    weight, total = torch.ones(1, requires_grad=True), 0
    with timepatch.profile(operators=False) as recorder:
        for _ in steps_of(40):
            score = Keep.apply(weight)
            total += score
    found = memory_findings(recorder)["memory_growth"]
    assert found.evidence["growth_per_step"] == pytest.approx(3 * MB, rel=0.1)
    assert (found.evidence["keeps_graphs"], found.evidence["kept_in"]) == (True, "total")
    with open(__file__) as file:
        assert file.readlines()[int(found.location.rpartition(":")[2]) - 1].split() == [
            "total",
            "+=",
            "score",
        ]


@on_linux
@pytest.mark.fresh_process
def test_a_list_that_grows_is_named_and_a_cache_that_fills_is_no_finding():
    def findings(until):
        state = SimpleNamespace(outputs=[])
        with timepatch.profile(operators=False) as recorder:
            for step in steps_of(40):
                if step < until:
                    state.outputs.append(filled(3 * MB))
        return memory_findings(recorder)

    evidence = findings(until=40)["memory_growth"].evidence
    assert (evidence["keeps_graphs"], evidence["kept_in"]) == (False, "state.outputs")
    assert not findings(until=28)


class Texts(Dataset):
    def __init__(self, kind):
        self.kind, self.kept = kind, []
        self.pages = filled(90 * MB) if kind == "copy_on_read" else None

    def __len__(self):
        return 30

    def __getitem__(self, index):
        time.sleep(0.02)
        if self.kind == "copy_on_read":  # as a reference count in each page would
            self.pages[index * 3 * MB : (index + 1) * 3 * MB : 4096] = 2
        elif self.kind == "leak":
            self.kept.append(filled(3 * MB))
        return torch.zeros(4)


@on_linux
@pytest.mark.fresh_process
def test_a_worker_that_copies_pages_is_told_from_one_that_leaks(monkeypatch):
    for name in ("_FIRST_SPACING", "_SPACING"):  # a slow kernel would leave too few readings
        monkeypatch.setattr(workers, name, 0)
    monkeypatch.setattr(workers, "_SOONEST", 30_000_000)

    def cause(kind):
        model = nn.Linear(4, 1)
        with timepatch.profile(operators=False) as recorder:
            for x in DataLoader(Texts(kind), num_workers=1, multiprocessing_context="fork"):
                model(x).sum().backward()
        assert recorder.batches()["worker_memory"].count() >= 4
        found = memory_findings(recorder).get("worker_memory")
        return found and found.evidence["cause"]

    kinds = [None, "leak", "copy_on_read"]
    assert list(map(cause, kinds)) == kinds


@pytest.mark.parametrize(("cost", "readings"), [(0.001, 11), (0.05, 3), (1, 1)])
def test_workers_are_read_less_often_the_more_a_reading_costs(cost, readings, fake, monkeypatch):
    cpu_time = itertools.count(0, round(cost * 1e9))
    monkeypatch.setattr(workers, "time", SimpleNamespace(thread_time_ns=cpu_time.__next__))
    monkeypatch.setattr(workers, "start_side_thread", lambda work: work())
    read = []
    monkeypatch.setattr(workers, "memory_of", lambda pid: read.append(pid) or (MB, MB))
    with timepatch.profile():
        for _ in DataLoader(range(10), num_workers=1):
            fake.sleep(0.14)
    assert len(read) == readings


@pytest.mark.parametrize(("steps", "zeros"), [(0, torch.zeros), (3, torch.zeros), (3, np.zeros)])
def test_running_out_names_the_line_the_request_and_the_holders(steps, zeros):
    def train():
        table = torch.empty(400 * MB)  # never touched, so it costs nothing
        for step in steps_of(4) if steps else [0]:
            if step == steps:
                zeros((2**25, 2**25))
        return table

    with pytest.raises((RuntimeError, MemoryError)), timepatch.profile() as recorder:
        train()
    found = memory_findings(recorder)["memory_spike"]
    assert found.evidence["asked"] == (2**52 if zeros is torch.zeros else 2**53)
    assert found.location == f"{__file__}:{train.__code__.co_firstlineno + 4}"
    assert "`table` (1.60 GB)" in found.message
    assert str(recorder.report()).startswith("The program ran out of memory")


def test_a_slow_search_for_what_keeps_memory_is_our_own_cost_in_its_own_step(fake, monkeypatch):
    monkeypatch.setattr(Holders, "search", lambda *_: fake.sleep(5) or [])
    with timepatch.profile() as recorder:
        kept = [(filled(20 * MB), fake.sleep(0.1)) for _ in steps_of(12)]
    steps = recorder._recording().steps
    assert steps["duration"].max() > 5
    own = steps["duration"] - steps["overhead"].fillna(0)
    assert own.round(2).tolist() == [0.1] * len(kept)


def test_another_error_is_not_taken_for_running_out():
    with pytest.raises(RuntimeError), timepatch.profile() as recorder:
        [torch.ones(2) + torch.ones(3 + step) for step in steps_of(2)]
    assert not memory_findings(recorder)


class Card:
    """The counters of a caching allocator, with no way to reset them."""

    def __init__(self, keeps_a_total):
        self.stats = {"current": 0, "peak": 0, "allocated": 0}
        self.keeps_a_total = keeps_a_total

    def take(self, size, *, keep=True):
        stats = self.stats
        stats["peak"] = max(stats["peak"], stats["current"] + size)
        stats["current"] += size * keep
        stats["allocated"] += size * self.keeps_a_total

    def is_initialized(self):
        return True

    def current_device(self):
        return 0

    def memory_stats_as_nested_dict(self, index):
        return {"allocated_bytes": {"all": self.stats}}

    def get_device_properties(self, index):
        return SimpleNamespace(total_memory=8000 * MB)


@pytest.fixture(params=["native", "cudaMallocAsync"])
def card(monkeypatch, request):
    card = Card(keeps_a_total=request.param == "native")
    monkeypatch.setattr(gauges, "device_backend", lambda: card)
    monkeypatch.setattr(holders, "_modules", lambda: ({}, {}))  # none holds this made-up memory
    card.take(1000 * MB)
    return card


@with_lines
def test_a_passing_peak_on_the_accelerator_is_found(card):
    with timepatch.profile() as recorder:
        for _ in steps_of(3):
            card.take(3000 * MB, keep=False)
    steps = recorder.steps()
    assert steps["device_memory"].tolist() == [1000 * MB] * 3
    assert steps["device_peak_memory"].tolist() == [4000 * MB] * 3
    assert recorder.environment["memory_limit"]["device"] == 8000 * MB
    evidence = memory_findings(recorder)["memory_spike"].evidence
    assert (evidence["size"], evidence["on_device"]) == (3000 * MB, True)


def test_growth_on_the_accelerator_says_when_the_card_is_full(card, fake):
    with timepatch.profile() as recorder:
        for _ in steps_of(20):
            card.take(30 * MB)
            fake.sleep(0.1)
    evidence = memory_findings(recorder)["memory_growth"].evidence
    assert (evidence["growth_per_step"], evidence["on_device"]) == (30 * MB, True)
    assert evidence["runs_out_at_step"] == 7000 // 30


@with_lines
def test_no_line_is_charged_with_the_search_for_a_holder(card, fake, monkeypatch):
    searches = []

    def search(*_):
        searches.append(fake.sleep(5.0))
        return []

    monkeypatch.setattr(Holders, "search", search)
    with timepatch.profile() as recorder:
        for _ in steps_of(20):
            card.take(30 * MB)
            fake.sleep(0.1)
    lines = recorder._recording().lines
    assert searches
    assert lines["self_time"].sum() == pytest.approx(20 * 0.1, rel=0.1)


def test_running_out_on_the_accelerator_after_growth_is_one_finding(card, fake):
    def train():
        for _ in steps_of(20):
            card.take(300 * MB)
            fake.sleep(0.1)
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has")

    with pytest.raises(torch.OutOfMemoryError), timepatch.profile() as recorder:
        train()
    (found,) = memory_findings(recorder).values()
    assert found.code == recorder.report().findings[0].code == "memory_growth"
    assert (found.evidence["asked"], found.evidence["in_use"]) == (2**31, 7000 * MB)


def test_a_card_without_a_context_is_not_asked(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", pytest.fail)
    monkeypatch.setattr(torch_internals, "has_cuda_context", lambda index: False)
    assert gauges.DeviceGauge().level() is None


@pytest.mark.cuda
@with_lines
def test_a_real_card_gives_its_memory_and_keeps_its_peak():
    a, b = torch.zeros(16_000, device="cuda"), torch.zeros(16_000, 1, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    with timepatch.profile() as recorder:
        for _ in steps_of(4):
            (a - b).max()
    assert recorder.steps()["device_peak_memory"].max() == torch.cuda.max_memory_allocated()
    evidence = memory_findings(recorder)["memory_spike"].evidence
    assert evidence["size"] == pytest.approx(1024 * MB, rel=0.1)
    assert (evidence["on_device"], evidence["result_shape"]) == (True, "(16000, 16000)")


@pytest.mark.cuda
def test_a_real_card_that_runs_out_is_reported():
    with pytest.raises(torch.OutOfMemoryError), timepatch.profile() as recorder:
        [torch.empty(2**40, dtype=torch.uint8, device="cuda") for _ in steps_of(2)]
    evidence = memory_findings(recorder)["memory_spike"].evidence
    assert (evidence["on_device"], evidence["asked"]) == (True, 2**40)
