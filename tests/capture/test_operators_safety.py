"""Recording operators gives way to other profilers, and never leaves torch's own running."""

import json
import os
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from printed import in_full
from scripts import run_script
from test_operators import needs_lines, only, traced, train
from torch import nn
from torch.autograd import _profiler_enabled
from torch.utils.data import DataLoader

import timepatch
from timepatch._capture.operators import follower, profiler_internals
from timepatch._recording.operators import DeviceEvent, HostEvent


def notes(recorder):
    return " ".join(recorder.environment["not_measured"].values())


def products_in(profiler):
    return sum(event.name == "aten::addmm" for event in profiler.function_events)


@pytest.mark.parametrize("first_step", [1, 2, 3])
def test_a_profiler_that_the_program_starts_gets_all_its_events(first_step):
    theirs = torch.autograd.profiler.profile()
    with timepatch.profile() as recorder:
        train(nn.Linear(8, 2), each=lambda step: step == first_step and theirs.__enter__())
        theirs.__exit__(None, None, None)
    assert products_in(theirs) == 7 - first_step
    assert "a profiler of its own" in notes(recorder)


def test_a_profiler_that_was_warming_up_before_timing_began_wins():
    schedule = torch.profiler.schedule(wait=0, warmup=5, active=2, repeat=1)
    with torch.profiler.profile(schedule=schedule) as theirs, timepatch.profile() as recorder:
        train(nn.Linear(8, 2), each=lambda step: theirs.step())
    assert (products_in(theirs.profiler), traced(recorder)) == (2, [])
    assert "a profiler of its own" in notes(recorder)


def test_nothing_is_printed_where_the_program_has_used_the_profiler_before(capfd):
    with torch.autograd.profiler.profile(use_kineto=True):
        pass
    capfd.readouterr()
    with timepatch.profile() as recorder:
        train(nn.Linear(8, 2))
    assert traced(recorder)
    assert "switches" not in recorder.environment
    assert sys.platform != "linux" or capfd.readouterr() == ("", "")


def test_a_thread_that_may_end_in_a_traced_step_is_not_traced():
    with timepatch.profile() as recorder:
        thread = threading.Thread(target=train, args=(nn.Linear(8, 2), 3, False))
        thread.start()
        thread.join()
    assert "did not start the recorder" in notes(recorder)


def test_nsight_wins(monkeypatch):
    monkeypatch.setenv("NSYS_PROFILING_SESSION_ID", "1")
    with timepatch.profile() as recorder:
        train(nn.Linear(8, 2))
    assert traced(recorder) == []
    assert "Nsight is profiling" in in_full(recorder)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_in_a_traced_step_leaves_no_profiler_running(error):
    def fail(step):
        if step == 3:
            assert _profiler_enabled()
            raise error

    with pytest.raises(error), timepatch.profile() as recorder:
        train(nn.Linear(8, 2), each=fail)
    assert not _profiler_enabled()
    assert set(recorder._recording().operator_calls["step"]) == {2}


@needs_lines
@pytest.mark.parametrize("lines", [True, False])
@pytest.mark.parametrize("where", ["another thread", "backward"])
def test_stopping_from_where_the_profiler_cannot_be_stopped_still_ends_it(where, lines):
    model, running = nn.Linear(8, 2), []

    def stop(step):
        running.append(_profiler_enabled())
        if step == 2 and where == "backward":
            model.bias.register_hook(lambda _: recorder.stop())
        elif step == 2:
            thread = threading.Thread(target=recorder.stop)
            thread.start()
            thread.join()

    recorder = timepatch.profile(lines=lines)
    train(model, steps=5, each=stop)
    assert running == [False, False, True, False, False]


class Spy(torch.utils.data.Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return torch.full((8,), float(_profiler_enabled()))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_no_forked_process_inherits_the_profiler():
    def fork(step):
        if step == 2:
            if not (child := os.fork()):
                os._exit(_profiler_enabled())
            assert os.waitpid(child, 0)[1] == 0

    with timepatch.profile() as recorder:
        train(nn.Linear(8, 2), each=fork)
    assert set(recorder._recording().operator_calls["step"]) == {3, 4}

    model, loader = (
        nn.Linear(8, 2),
        DataLoader(Spy(), num_workers=1, multiprocessing_context="fork"),
    )
    with timepatch.profile() as recorder:
        for batch in (batch for _ in range(2) for batch in loader):
            assert not batch.any()
            model(batch).sum().backward()
    assert only(recorder.operators(), operator="aten::addmm")["calls"].sum() == 1


@needs_lines
@pytest.mark.parametrize("lines", [True, False])
def test_a_step_with_too_many_operators_is_recorded_only_in_part(monkeypatch, lines):
    def many(step):
        for _ in range(5000):
            torch.empty(1)

    monkeypatch.setattr(follower, "MOST_EVENTS", 400)
    with timepatch.profile(lines=lines) as recorder:
        train(nn.Linear(8, 2), steps=5, each=many)
    assert traced(recorder) == [2]
    assert 0 < len(recorder._recording().operator_calls) < 2000
    assert "too many" in notes(recorder)


def test_a_slow_start_of_the_profiler_is_our_own_cost(fake, monkeypatch):
    start = profiler_internals.start
    monkeypatch.setattr(profiler_internals, "start", lambda on: (start(on), fake.sleep(5)))
    for loader in (True, False):
        with timepatch.profile() as recorder:
            train(nn.Linear(8, 2), loader=loader, each=lambda step: fake.sleep(0.1))
        overhead = recorder._recording().steps["overhead"].fillna(0)
        assert overhead.round(2).tolist() == [0, 5, 0, 0, 0, 0, 0, 0]


def test_memory_that_the_profiler_takes_as_it_stops_is_not_the_jobs(monkeypatch):
    stop, size = profiler_internals.stop, 200 << 20
    monkeypatch.setattr(profiler_internals, "stop", lambda on: (b"1" * size, stop(on))[1])
    with timepatch.profile() as recorder:
        train(nn.Linear(8, 2))
    steps = recorder.steps()[1:]
    assert (steps["peak_memory"] - steps["memory"]).max() < size / 2


@pytest.mark.parametrize(("later", "detachments"), [(0.1, 0), (0.12, 1)])
def test_a_job_that_stays_slower_after_its_kernels_were_recorded_is_left_alone(
    fake, monkeypatch, later, detachments
):
    detached, kernel = [], DeviceEvent("gemm", "cuda:0", 7, 0, 1, 1)
    monkeypatch.setattr("timepatch._capture.operators.trace.time_ns", fake)
    monkeypatch.setattr(profiler_internals, "profiler_events", lambda result: ([], [kernel]))
    monkeypatch.setattr("timepatch._capture.operators.probe.has_compiled", lambda: False)
    monkeypatch.setattr(profiler_internals, "detach_from_driver", detached.append)
    with timepatch.profile() as recorder:
        train(nn.Linear(8, 2), 14, each=lambda step: fake.sleep(0.1 if step < 2 else later))
    assert len(detached) == detachments
    assert ("ran slower" in notes(recorder)) == bool(detachments)


@needs_lines
def test_a_kernel_of_another_library_is_charged_to_the_line_that_launched_it(monkeypatch, tmp_path):
    launches, kernels, read = [], [], profiler_internals.profiler_events

    def decompose(step):
        number, now, thread = len(kernels) + 1, time.time_ns, threading.get_native_id()
        _, start, _ = time.sleep(0.002), now(), time.sleep(0.002)
        launches.append(HostEvent("cuLaunchKernel", "runtime", thread, start, 1000, -1, number))
        kernels.append(DeviceEvent("svd", "cuda:0", 7, start + 2000, 5000, number))

    monkeypatch.setattr(
        profiler_internals, "profiler_events", lambda result: (read(result)[0] + launches, kernels)
    )
    with timepatch.profile() as recorder:
        train(nn.Linear(8, 2), steps=5, each=decompose)
    row = recorder.operators().iloc[0]
    assert (row["kernel"], row["line"]) == ("svd", decompose.__code__.co_firstlineno + 2)
    assert (row["calls"], row["device_time"]) == pytest.approx((1, 5e-6))
    assert row.isna()["operator"]
    events = json.loads(recorder.to_trace(tmp_path / "trace.json").read_text())["traceEvents"]
    assert [one["args"]["line"] for one in events if one["name"] == "svd"] == [row["line"]] * 2


def test_the_profilers_notes_on_itself_are_no_operators_in_a_release_that_gives_no_types():
    def event(name, thread):
        facts = {"name": name, "device_resource_id": thread, "is_user_annotation": False}
        facts |= {"device_type": torch.autograd.DeviceType.CPU, "sequence_nr": -1}
        facts |= dict.fromkeys(("start_ns", "duration_ns"), 1000)
        facts |= dict.fromkeys(("correlation_id", "linked_correlation_id"), 1)
        facts |= dict.fromkeys(("dtypes", "concrete_inputs", "shapes"), ())
        return SimpleNamespace(**{key: lambda value=value: value for key, value in facts.items()})

    events = [event("aten::mm", 77), event("Activity Buffer Request", 0), event("cudaFree", 77)]
    host, _ = profiler_internals.profiler_events(SimpleNamespace(events=lambda: events))
    assert {one.name: one.kind for one in host} == {"aten::mm": "operator", "cudaFree": "runtime"}


def test_nothing_recompiles_and_the_compiler_is_not_traced():
    graphs = []
    model = torch.compile(nn.Linear(8, 2), backend=lambda graph, _: graphs.append(graph) or graph)
    with timepatch.profile() as recorder:
        for size in (4, 4, 6, 4, 4, 4, 4):  # the second size is compiled too
            model(torch.ones(size, 8)).sum().backward()
            recorder.step()
    calls = recorder._recording().operator_calls
    assert len(graphs) == 2
    assert only(calls, name="aten::addmm")["step"].tolist() == [3, 4]


QUIET = """
import os, sys, torch, timepatch
os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
model, variables = torch.nn.Linear(8, 2), dict(os.environ)
with timepatch.profile() as recorder:
    for _ in range(5):
        model(torch.ones(8))
print(recorder.operators().empty, dict(os.environ) == variables)
"""


def test_the_first_start_of_the_profiler_prints_nothing(tmp_path):
    assert run_script(tmp_path, QUIET).split() == ["False", "True"]


def test_a_later_profiler_is_as_quiet_as_the_user_asked(tmp_path):
    asking = "import os; os.environ['KINETO_LOG_LEVEL'] = '6'"
    later = "with torch.profiler.profile(): model(torch.ones(8))"
    assert run_script(tmp_path, asking + QUIET + later).split() == ["False", "True"]
