"""What each stream did, timed or not, and whether it worked or waited for the host."""

import sys
import threading
import time

import numpy as np
import pytest
import simulated_device
import torch
from planted import Numbers, rows, sgd
from simulated_device import HostTensor, Kernel, to_device
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import timepatch
from timepatch import profile
from timepatch._capture.device import timer
from timepatch._tables.device_stretches import lags

X = torch.ones(2, dtype=torch.float64)


def stretches(recorder):
    return recorder._recording().device_stretches


def here(offset=0):
    return f"{__file__}:{sys._getframe(1).f_lineno + offset}"


def test_the_simulated_queue_is_bounded_and_a_blocking_copy_drains_it(simulation):
    simulation.queue_depth, start = 4, time.perf_counter()
    simulation.queue(0.2, launches=8)
    assert time.perf_counter() - start >= 0.1
    to_device(torch.ones(1))
    assert time.perf_counter() - start >= 0.2


def test_untimed_work_lies_between_the_lines_round_it(simulation):
    model = Kernel(0.03)
    optimizer, loader = sgd(model), DataLoader(Numbers(4), 2)
    with profile(model, loader, optimizer) as recorder:
        for batch in loader:
            loss = model(to_device(batch)).sum()
            loss.backward()
            simulation.queue(0.4)
            optimizer.step()
            lines = here(-3), here(-1)
            loss.item()
    table = stretches(recorder)
    largest = table.nlargest(2, "busy_time")
    assert largest["stage"].isna().all()
    assert sorted(largest["step"]) == [0, 1]
    assert set(zip(largest["location"], largest["end_location"], strict=True)) == {lines}
    assert largest["busy_time"].between(0.25, 0.401).all()
    waits = table[table["stage"] == "sync"]
    assert waits["location"].tolist() == [here(-8)] * 2
    assert waits["blocks"].all()
    assert (waits["lag"] > 0.2).all()
    assert table["busy_time"].sum() <= simulation.work["sim:0"] + 0.1
    assert (table["busy_time"] + table["starved_time"] <= table["device_time"] + 1e-9).all()
    ends = (table["start"] + table["duration"]).to_numpy()
    assert table["start"].to_numpy()[1:] == pytest.approx(ends[:-1])
    assert "mark_labels" not in recorder.environment


def test_tiny_kernels_leave_the_device_starved(simulation):
    simulation.launch_cost = 0.002
    model = nn.Sequential(*(Kernel(2e-5, 2e-5, launches=2) for _ in range(5)))
    with profile(model) as recorder:
        for _ in range(5):
            model(X).sum().backward()
    table = stretches(recorder)
    assert table["device_time"].sum() > 0.2
    assert table["starved_time"].sum() > 0.7 * table["device_time"].sum()
    assert table["busy_time"].sum() < 0.3 * table["device_time"].sum()


@pytest.mark.parametrize("drift", [-5e-5, 5e-5])
def test_a_window_in_which_nothing_waits_has_the_devices_own_time(simulation, drift):
    simulation.drift = drift
    model = Kernel(0.2)
    with profile(model, skip=1, steps=2) as recorder:
        for _ in range(5):
            model(X)
    by_step = stretches(recorder).groupby("step")
    assert by_step["busy_time"].sum().to_dict() == pytest.approx({1: 0.2, 2: 0.2}, rel=0.01)
    assert by_step["end_lag"].last().diff().iloc[-1] == pytest.approx(0.2, abs=0.1)


@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_copy_inside_next_is_told_from_the_work_that_it_waits_for(simulation, non_blocking):
    class Placing(DataLoader):
        def __iter__(self):
            for batch in super().__iter__():
                yield batch.as_subclass(HostTensor).to(torch.float64, non_blocking=non_blocking)

    model, loader = Kernel(0.3), Placing(Numbers(4), 2)
    with profile(model, loader) as recorder:
        for batch in loader:
            model(batch)
    copy = stretches(recorder).query("stage == 'to_device'").iloc[-1]
    assert copy["blocks"] != non_blocking
    assert copy["location"] == here(-8)
    assert copy["lag"] > 0.15 > copy["device_time"]
    assert (copy["duration"] > 0.15) != non_blocking


def test_each_device_has_its_own_stretches_and_its_share_of_backward(simulation):
    first, second = Kernel(0.1, 0.2), Kernel(0.1, 0.3)
    with profile({"first": first, "second": second}) as recorder:
        second(first(X).to(torch.complex128)).abs().sum().backward()
    busy = stretches(recorder).query("stage == 'backward'").groupby("device", observed=True)
    assert busy["busy_time"].sum().to_dict() == pytest.approx({"sim:0": 0.2, "sim:1": 0.3}, abs=0.1)


def test_a_read_inside_a_model_cuts_its_stretch(simulation):
    class Reads(Kernel):
        def forward(self, x):
            return super().forward(x) * x.sum().item()

    model = nn.Sequential(Kernel(), Reads())
    with profile(model) as recorder:
        model(X)
    names = stretches(recorder)["name"].dropna().tolist()
    assert names == ["Sequential", "Tensor.item", "Sequential"]


def test_they_are_saved_and_loaded(simulation, tmp_path):
    model = Kernel(0.01)
    with profile(model) as recorder:
        model(X).sum().item()
    loaded = timepatch.load(recorder.save(tmp_path / "run.parquet"))
    assert len(stretches(loaded)) == 4
    assert stretches(loaded).equals(stretches(recorder))


def test_a_lag_that_never_ends_is_not_taken_for_drift():
    """For an hour the device is 40 ms behind. Once a second, it is seen not to have caught up."""
    recorded = np.arange(3600) * 10**9
    reached = ((recorded + 40e6) * (1 + 5e-5)).astype(np.int64)
    found = lags(np.append(recorded, recorded + 39_000_000), np.tile(reached, 2))[:3600]
    assert found == pytest.approx(39e6, abs=1e5)


def events_of_a_step(simulation, model):
    """Of the last step, since the first few also measure each layer's memory, the long way."""
    with profile(model) as recorder:
        for _ in range(6):
            simulation.events = 0
            model(X).sum().backward()
        events = simulation.events
    forward = rows(recorder, stage="forward").drop_duplicates("name", keep="last")
    return events, forward.set_index("name")["device_time"]


def test_neighbouring_layers_share_their_marks(simulation, fake):
    events, times = events_of_a_step(simulation, nn.Sequential(*(Kernel() for _ in range(50))))
    assert 2 * 50 <= events <= 2 * 50 + 15
    assert times.notna().all()


def test_work_between_two_layers_goes_to_neither(simulation, fake):
    class Attends(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Kernel(), Kernel()

        def forward(self, x):
            return self.second(simulated_device._Queue.apply(self.first(x), 0.4, 0.0, 1))

    _, times = events_of_a_step(simulation, Attends())
    assert times["Attends"] >= 0.399
    assert times[["Attends.first", "Attends.second"]].max() < 0.2


def test_marks_are_read_while_the_device_works_and_not_while_it_waits(simulation):
    model = nn.Sequential(*(Kernel() for _ in range(40)))
    with profile(model):
        for _ in range(3):
            model(X).sum().item()
        assert simulation.events_read == 0
        simulation.queue(0.3)
        simulation.synchronize()
        assert simulation.events_read > 60


def test_our_own_cost_includes_the_drivers(simulation):
    simulation.event_cost = 0.001
    model = nn.Sequential(*(Kernel() for _ in range(10)))
    with profile(model) as recorder:
        model(X).sum().backward()
    assert recorder.environment["overhead"] >= (simulation.events - 2) * 0.001


@pytest.mark.parametrize("has_loader", [False, True])
def test_an_optimizer_that_steps_inside_backward_lies_under_the_pass(simulation, has_loader):
    class Slow(torch.optim.SGD):
        def step(self):
            time.sleep(0.02)

    model = nn.Sequential(Kernel(), Kernel())
    for weight in model.parameters():
        optimizer = Slow([weight], lr=0.0)
        weight.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step())
    batches = DataLoader(Numbers(6), 2) if has_loader else [X] * 3
    with profile() as recorder:
        for batch in batches:
            model(to_device(batch)).sum().backward()
    assert simulation.engine.thread not in (None, threading.get_ident())
    calls, steps = rows(recorder).set_index("id"), recorder._recording().steps
    updates = calls[calls["stage"] == "optimizer"]
    assert updates["step"].tolist() == [0, 0, 1, 1, 2, 2]
    assert set(calls.loc[updates["parent"], "stage"]) == {"backward"}
    assert set(steps["thread"]) == set(calls["thread"]) == {threading.get_ident()}
    assert (steps["optimizer"][:3] >= 0.04).all()
    assert (steps["backward"] + steps["optimizer"] <= steps["duration"])[:3].all()


def test_marks_are_read_inside_a_step_that_never_ends(simulation, monkeypatch):
    monkeypatch.setattr(timer, "_LONGEST_BACKLOG", 100)
    model = nn.Sequential(*[nn.Identity()] * 500)
    with profile(model) as recorder:
        model(X)
        assert simulation.events - simulation.events_read < 300
    assert rows(recorder)["device_time"].notna().all()


@pytest.mark.parametrize("way", ["plain", "kept graph", "checkpoint", "reentrant checkpoint"])
def test_backward_goes_to_its_layer_at_every_step_and_changes_no_gradient(simulation, way):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Kernel(0.0, 0.2), Kernel()

        def forward(self, x):
            if "checkpoint" not in way:
                return self.second(self.first(x))
            return checkpoint(self.second, self.first(x), use_reentrant=way != "checkpoint")

    model = Net()
    with profile(model) as recorder:
        for _ in range(4):  # the last ones follow a route
            model(X).sum().backward(retain_graph=way == "kept graph")
    assert [weight.grad.item() for weight in model.parameters()] == [8, 8]
    backward = rows(recorder, stage="backward").groupby("name", observed=True)["device_time"]
    assert backward.count()[["Net.first", "Net.second"]].tolist() == [4, 4]
    assert backward.min()["Net.first"] >= 0.199
    assert backward.median()["Net.second"] < 0.1
    assert set(rows(recorder)["thread"]) == {threading.get_ident()}


def test_a_monitored_run_forgets_old_marks_but_not_those_of_an_open_span(
    simulation, monkeypatch, tmp_path
):
    monkeypatch.setattr(timer, "_POSITIONS_KEPT", 8)
    monkeypatch.setattr(timer, "_LONGEST_UNREAD", 0)
    model = Kernel(0.005)
    with timepatch.monitor(tmp_path, model, budget=1) as recorder, timepatch.span("whole"):
        for _ in range(40):
            model(X)
            simulation.synchronize()
            recorder.step()
        [stream] = recorder._session.probe(timer.DeviceTimer)._streams.values()
    assert stream.latest > 120
    assert len(stream._positions) < 60
    assert (rows(recorder, name="Kernel")["device_time"] > 0.00499).sum() == 40
    assert rows(recorder, name="whole")["device_time"].item() >= 0.2
