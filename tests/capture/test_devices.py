"""Work on an accelerator is charged to the layer that queued it. Simulated, but for `cuda`."""

import collections
import gc
import sys
import threading
import weakref

import pytest
import simulated_device
import torch
from planted import Numbers, counts, rows, sgd
from simulated_device import Kernel, to_device
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from timepatch import Recorder, TimepatchWarning, profile, time_batch
from timepatch._capture.device import timer as device
from timepatch._capture.device.clocks import CudaClock
from timepatch._capture.memory.gauges import DeviceGauge
from timepatch._profile import profile_targets

X = torch.ones(2, dtype=torch.float64)


def device_times(recorder, stage):
    table = rows(recorder, stage=stage)
    return table.groupby("name", observed=True)["device_time"].mean().dropna().to_dict()


def about(seconds):
    return pytest.approx(seconds, abs=1e-3)


def train(model, steps=8, after_step=lambda loss: loss.item()):
    optimizer = sgd(model)
    for batch in DataLoader(Numbers(2 * steps), 2):
        loss = model(to_device(batch)).sum()
        loss.backward()
        optimizer.step()
        after_step(loss)


def two_layers():
    return nn.Sequential(Kernel(0.03, 0.015), Kernel(0.002, 0.045))


def test_kernels_are_charged_to_their_layer_and_the_wait_to_sync(fake, simulation):
    with profile() as recorder:
        train(two_layers())
    assert simulation.forced_waits == 0
    assert device_times(recorder, "forward") == about(
        {"Sequential": 0.032, "Sequential.0": 0.03, "Sequential.1": 0.002}
    )
    backward = device_times(recorder, "backward")
    assert [backward["Sequential.0"], backward["Sequential.1"]] == about([0.015, 0.045])
    assert backward["torch.autograd.backward"] == about(0.06)
    assert counts(recorder, stage="sync") == {"Tensor.item": 8}
    assert counts(recorder, stage="to_device") == {"Tensor.to": 8}
    assert set(rows(recorder).query("stage in ('forward', 'optimizer')")["device"]) == {"sim:0"}
    assert recorder.report().to_dict()["device"]["busy"] == about(0.092)
    assert recorder.summary()["device_per_batch"].max() == about(0.06)


def test_time_batch_gives_each_layers_kernel_time(fake, simulation):
    model = two_layers()
    timings = time_batch(model, [X] * 12, step_fn=lambda x: model(x).sum().backward())
    assert timings.layers()["forward"].tolist() == about([0.032, 0.03, 0.002])


def test_a_stall_on_the_host_is_no_time_on_the_device(fake, simulation):
    class Stalls(Kernel):
        def forward(self, x):
            fake.sleep(0.2)
            return super().forward(x)

    with profile() as recorder:
        train(nn.Sequential(Kernel(0.01), Stalls(0.002)))
    assert device_times(recorder, "forward")["Sequential.1"] == about(0.002)
    report = recorder.report().to_dict()
    assert report["verdict"].startswith("Limited by the host")
    assert report["findings"][0]["name"] == "Sequential.1"


@pytest.mark.skipif(sys.version_info < (3, 11), reason="lines need Python 3.11")
def test_another_librarys_periodic_work_is_blamed_on_its_line(fake, simulation):
    steps = iter(range(1, 100))

    def now_and_then(loss):
        if next(steps) % 10 == 0:
            simulation.queue(0.9, name="gesvd")

    with profile() as recorder:
        train(two_layers(), 61, now_and_then)
    finding = recorder.report().findings[0]
    assert finding.code == "periodic_stall"
    assert "queued by test_devices.py" in finding.message
    assert "simulation.queue(0.9" in finding.message


def test_without_kernel_records_outermost_calls_are_timed_by_events(fake, simulation):
    simulation.profiler.has_kernels = False
    with profile() as recorder:
        train(two_layers())
    assert simulation.forced_waits == 0
    assert device_times(recorder, "forward") == about({"Sequential": 0.032})
    report = recorder.report().to_dict()
    assert report["verdict"].startswith("Limited by the device")
    assert report["device"] == {}
    assert any("No kernels were recorded" in note for note in report["notes"])


@pytest.mark.parametrize("has_kernels", [False, True])
def test_nothing_is_recorded_on_the_device_between_windows(
    fake, simulation, every_fifth, has_kernels
):
    simulation.profiler.has_kernels, events = has_kernels, []
    with profile_targets((), budget=0.01) as recorder:
        train(two_layers(), 21, lambda loss: events.append((loss.item(), simulation.events)[1]))
    detailed = recorder.steps()["detailed"].tolist()
    added = [after - before for before, after in zip([0, *events], events, strict=False)]
    assert {count for count, is_on in zip(added, detailed, strict=True) if not is_on} == {0}
    assert recorder.what_if(scale={"backward": 0.0}).step_time == about(0.032)


def test_the_device_is_waited_for_only_when_results_are_read(fake, simulation):
    model = Kernel(1.0)
    with profile(model) as recorder:
        model(X)
    assert simulation.forced_waits == 0
    assert rows(recorder)["device_time"].tolist() == [about(1.0)]


def test_each_model_is_timed_on_its_own_device_and_stream(fake, simulation):
    first, second = Kernel(0.2), Kernel(0.4)
    with profile({"first": first, "second": second}) as recorder:
        with simulation.on_stream(1):
            first(X)
        second(X.to(torch.complex128))
    table = rows(recorder, stage="forward")
    assert table["device"].tolist() == ["sim:0", "sim:1"]
    assert table["device_time"].tolist() == about([0.2, 0.4])


def test_events_are_read_and_reused_in_a_run_without_steps(fake, simulation, monkeypatch):
    monkeypatch.setattr(device.EventClock, "_made", [])
    with Recorder() as recorder:
        for _ in range(1000):
            with recorder.span("work"):
                simulation.queue(0.0)
    assert len(device.EventClock._made) < 600
    assert rows(recorder)["device_time"].notna().all()


@pytest.mark.parametrize("reason", ["not started", "capturing", "switched off"])
def test_no_event_is_recorded_where_none_may_be(simulation, reason):
    simulation.started, simulation.capturing = reason != "not started", reason == "capturing"
    model = Kernel(0.01)
    with profile(model, recorder=Recorder(device_time=reason != "switched off")) as recorder:
        model(X).sum().backward()
        assert ("item" in vars(torch.Tensor)) == simulation.started
    assert simulation.events == 0
    assert rows(recorder)["device_time"].isna().all()


def test_no_kernel_is_recorded_with_device_time_off(fake, simulation):
    with profile(recorder=Recorder(device_time=False)) as recorder:
        train(two_layers())
    assert rows(recorder)["device_time"].isna().all()
    assert "No device time was measured" in str(recorder.report())


@pytest.mark.parametrize("has_loader", [False, True])
def test_an_optimizer_that_steps_inside_backward_lies_under_the_pass(fake, simulation, has_loader):
    model = nn.Sequential(Kernel(), Kernel())
    for weight in model.parameters():
        optimizer = torch.optim.SGD([weight], lr=0.0)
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


@pytest.mark.parametrize("way", ["plain", "kept graph", "checkpoint", "reentrant checkpoint"])
def test_backward_goes_to_its_layer_and_changes_no_gradient(fake, simulation, way):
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
        for _ in range(6):
            model(X).sum().backward(retain_graph=way == "kept graph")
    assert [weight.grad.item() for weight in model.parameters()] == [12, 12]
    backward = device_times(recorder, "backward")
    assert [backward["Net.first"], backward["Net.second"]] == about([0.2, 0.0])
    assert set(rows(recorder)["thread"]) == {threading.get_ident()}


def test_a_device_that_starts_later_is_picked_up(simulation):
    simulation.started = False
    model = Kernel()
    with profile() as recorder:
        simulation.started = True
        model(X).sum().item()
        simulation.synchronize()
    assert counts(recorder, stage="sync") == {"Tensor.item": 1, "Simulation.synchronize": 1}


def test_calls_that_wait_are_timed_only_for_tensors_on_the_device(simulation):
    originals = torch.Tensor.to, torch.Tensor.item
    with profile(Kernel()) as recorder:
        assert (torch.Tensor.to, torch.Tensor.item) == originals
        for value in (torch.ones(()), X[0]):
            assert [value.item(), float(value), int(value), bool(value)] == [1] * 4
            value.cpu(), value.tolist(), value.to("cpu"), value.to(value.dtype)
    names = ["item", "__float__", "__int__", "__bool__", "cpu", "tolist", "to"]
    assert counts(recorder) == {f"Tensor.{name}": 1 for name in names}


def test_reading_a_tensor_on_the_host_goes_through_no_wrapper(simulation):
    on_host = torch.ones(())
    plain = type(on_host.item)
    with profile(Kernel()):
        assert (type(on_host.item), type(on_host.tolist)) == (plain, plain)
        assert type(X[0].item) is not plain


def test_compiled_code_traces_through_the_tensor_patches(simulation):
    convert = torch.compile(
        lambda x: x.to(torch.float64).cpu() * 2, backend="eager", fullgraph=True
    )
    with profile(Kernel()):
        assert convert(torch.ones(1)).tolist() == [2]


def test_a_span_has_device_time(fake, simulation):
    with Recorder() as recorder, recorder.span("other library"):
        simulation.queue(0.2)
    assert rows(recorder)["device_time"].tolist() == [about(0.2)]


def test_a_failing_device_clock_costs_one_warning(simulation, monkeypatch):
    monkeypatch.setattr(simulated_device.Event, "record", lambda *_: 1 / 0)
    model = Kernel()
    with pytest.warns(TimepatchWarning, match="clock failed") as caught, profile(model) as recorder:
        model(X), model(X)
    assert len(caught) == 1
    assert counts(recorder) == {"Kernel": 2}


def test_no_event_is_made_after_the_event_limit(simulation):
    model = Kernel()
    with pytest.warns(TimepatchWarning), profile(model, recorder=Recorder(max_events=10)):
        for _ in range(100):
            model(X).sum().to(torch.complex128)
    assert simulation.events < 30


def test_cuda_events_are_reused_and_never_freed(monkeypatch):
    """The real clock, with torch's events replaced: a forked worker that frees one aborts."""

    class Event:
        def __init__(self, enable_timing):
            made.append(weakref.ref(self))

        def record(self, stream):
            pass

        def synchronize(self):
            pass

        def elapsed_time(self, other):
            return 1.0

    made = []
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: None)
    monkeypatch.setattr(device, "make_clock", CudaClock)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(CudaClock, "_made", [])
    monkeypatch.setattr(CudaClock, "_spare", collections.defaultdict(list))
    for _ in range(3):
        recorder = Recorder()
        timer = recorder._session.probe(device.DeviceTimer)
        timer.end("cuda:0", timer.begin("cuda:0"), 0)
        timer.collect()
        del timer, recorder
        gc.collect()
    assert [event() is not None for event in made] == [True, True]


class Spin(nn.Module):
    def forward(self, x):
        with torch.cuda.device(x.device):
            torch.cuda._sleep(200_000_000)
        return x * 2


def test_an_allocator_without_statistics_leaves_device_memory_missing(simulation):
    def refuse(index):
        raise RuntimeError("this allocator keeps no statistics")

    gauge, simulation.memory_stats_as_nested_dict = DeviceGauge(), refuse
    gauge.backend = simulation
    assert gauge.level() is None


@pytest.mark.cuda
@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("side_stream", [False, True])
def test_cuda_work_is_charged_to_the_layer_that_queued_it(index, side_stream):
    if index >= torch.cuda.device_count():
        pytest.skip("needs a second GPU")
    where = f"cuda:{index}"
    model = nn.Sequential(nn.Linear(2, 2), Spin(), nn.Linear(2, 2)).to(where)
    with torch.cuda.stream(torch.cuda.Stream(where) if side_stream else None):
        model(torch.ones(2).to(where)).sum().backward()
        torch.cuda.synchronize(where)
        with profile(model) as recorder:
            for _ in range(6):
                loss = model(torch.ones(2).to(where)).sum()
                loss.backward()
                loss.item()
    forward = device_times(recorder, "forward")
    assert forward["Sequential.1"] > 5 * max(forward["Sequential.0"], forward["Sequential.2"])
    assert forward["Sequential.1"] > 5 * rows(recorder, name="Sequential.1")["duration"].min()
    assert device_times(recorder, "backward")["Sequential.2"] > 0
    assert set(rows(recorder, stage="forward")["device"]) == {where}
    assert counts(recorder, stage="to_device") == {"Tensor.to": 6}
    assert counts(recorder, stage="sync") == {"Tensor.item": 6}


@pytest.mark.cuda
def test_a_cuda_graph_can_be_captured_while_timed():
    model, x = nn.ReLU(), torch.ones(2, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with profile(model) as recorder:
        model(x)
        with torch.cuda.graph(graph):
            output = model(x)
        graph.replay()
    assert output.tolist() == [1, 1]
    assert rows(recorder, name="ReLU")["device_time"].notna().tolist() == [True, False]


@pytest.mark.cuda
def test_time_batch_on_cuda_restores_its_generator():
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout()).cuda()
    state, batch = torch.cuda.get_rng_state(), (torch.ones(4, 2), torch.ones(4, 2))
    timings = time_batch(model, [batch], loss_fn=nn.MSELoss(), optimizer=sgd(model))
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert rows(timings, stage="optimizer")["device_time"].notna().any()
