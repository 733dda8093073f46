"""Collections, compilations, checkpoints and switches, each in a real training loop."""

import _thread
import contextlib
import copy
import gc
import io
import json
import pickle
import time
import traceback
import tracemalloc
import warnings
import weakref

import planted
import pytest
import torch
from printed import in_full
from torch import nn
from torch.utils.data import DataLoader, Dataset

import timepatch
from timepatch._capture import torch_internals
from timepatch._capture.runtime import garbage
from timepatch._capture.runtime.compilations import plain_guard
from timepatch._faults import TimepatchWarning


def train(each_step=lambda step: None, *, data=None, model=None, call=None, steps=12, **loading):
    model = nn.Linear(4, 1) if model is None else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data = torch.ones(steps * 2, 4) if data is None else data
    epochs, settings = loading.pop("epochs", 1), loading.pop("settings", {})
    with timepatch.profile(**settings) as recorder:
        loader = DataLoader(data, 2, **loading)
        for _ in range(epochs):
            for step, x in enumerate(loader):
                (call(model, x, step) if call else model(x)).sum().backward()
                optimizer.step()
                each_step(step)
    return recorder


def findings(recorder):
    return {finding.code: finding for finding in recorder.report().findings}


def rows(recorder, stage):
    calls = recorder.to_dataframe()
    return calls[calls["stage"] == stage]


def line_of(function, offset=1):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


def events(recorder):
    return recorder._recording().events


class SlowGarbage:
    """A cycle that makes the collection which finds it take this long."""

    def __init__(self, seconds, sleep=time.sleep):
        self.cycle, self.seconds, self.sleep = self, seconds, sleep

    def __del__(self):
        self.sleep(self.seconds)


def provoke_collection(seconds, sleep=time.sleep):
    # From Python 3.12 a collection starts as a call returns, so calling a weak reference to see
    # whether the cycle is gone would hold it at just that moment.
    collected = []
    gc.disable()  # until one is overdue, so that it comes at once, and not on another thread
    weakref.finalize(SlowGarbage(seconds, sleep), collected.append, True)
    kept = [[] for _ in range(2 * gc.get_threshold()[0])]
    gc.enable()
    while not collected:
        kept.append([])


class Littering(Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        if index % 12 == 7:
            provoke_collection(0.4, planted.spend)
        return torch.ones(4)


class TestGarbageCollection:
    @pytest.fixture(autouse=True)
    def small_heap(self, no_chance_collections, monkeypatch):
        monkeypatch.setattr(garbage, "NOTICEABLE", 1_000_000)
        gc.collect()
        gc.freeze()
        gc.collect()  # the collector now counts the heap as empty, and soon looks at all of it

    def test_an_explicit_collection_is_blamed_at_its_line(self, fake):
        def collect(step):
            SlowGarbage(0.05, fake.sleep)
            gc.collect()

        recorder = train(collect)
        assert rows(recorder, "gc")["duration"].tolist() == pytest.approx([0.05] * 12, rel=1e-3)
        found = findings(recorder)["gc_pause"]
        assert (found.name, found.location) == ("gc.collect", line_of(collect, 2))
        assert (found.evidence["collections"], found.action) == (10, {"gc.collect": False})

    def test_automatic_collections_replace_the_stall_that_they_cause(self, fake):
        def work(step):
            fake.sleep(0.01)
            if step % 4 == 3:
                provoke_collection(0.1, fake.sleep)

        found = findings(train(work, steps=24))
        assert "periodic_stall" not in found
        assert found["gc_pause"].evidence["explicit"] is False
        assert found["gc_pause"].action["gc.freeze"] is True
        assert found["gc_pause"].evidence["time"] == pytest.approx(0.5 / 22, rel=1e-3)  # untraced

    @pytest.mark.parametrize(("seconds", "reported"), [(0.2, False), (2.0, True)])
    def test_one_ordinary_pause_is_no_finding(self, fake, seconds, reported):
        def work(step):
            fake.sleep(0.01)
            if step == 8:
                provoke_collection(seconds, fake.sleep)

        recorder = train(work)
        assert len(rows(recorder, "gc")) == 1
        assert ("gc_pause" in findings(recorder)) == reported

    @pytest.mark.parametrize("workers", [0, 1])
    def test_a_collection_inside_a_sample_is_not_a_slow_sample(self, fake_with_workers, workers):
        found = findings(train(data=Littering(), num_workers=workers))
        assert found["gc_pause"].evidence["in_worker"] == bool(workers)
        assert "slow_sample" not in found

    def test_quick_collections_get_no_rows(self, fake):
        assert rows(train(lambda step: gc.collect()), "gc").empty

    def test_everything_is_put_back(self):
        before = gc.callbacks.copy(), gc.collect
        train()
        assert (gc.callbacks, gc.collect) == before

    def test_ctrl_c_during_a_collection_is_not_lost(self):
        class Interrupting:
            __del__ = staticmethod(_thread.interrupt_main)  # no Python code sees it at once

        def collect():
            cycle = Interrupting()
            cycle.itself = cycle
            del cycle
            gc.collect()
            time.sleep(0)

        others = gc.callbacks.copy()  # Hypothesis leaves one in Python, which would swallow it
        gc.callbacks.clear()
        try:
            with timepatch.profile(), pytest.raises(KeyboardInterrupt):
                collect()
        finally:
            gc.callbacks[:] = others


class Scaled(nn.Linear):
    def forward(self, x, scale=1):
        return super().forward(x) * scale


def compiled(backend="eager"):
    return torch.compile(Scaled(4, 1), backend=backend, dynamic=False)


def with_changing_number(model, x, step):
    return model(x, step + 2)


class TestCompilations:
    @pytest.fixture(autouse=True)
    def fresh_compiler(self):
        torch.compiler.reset()
        yield
        torch.compiler.reset()

    def test_names_the_number_that_changes(self, fake):
        model = compiled(backend=lambda graph, _: fake.sleep(1) or graph)
        recorder = train(model=model, call=with_changing_number, steps=6)
        assert rows(recorder, "compile")["step"].tolist() == list(range(6))
        found = findings(recorder)
        evidence = found["recompiles"].evidence
        assert (evidence["recompiles"], evidence["function"]) == (5, "forward")
        assert evidence["guard"].startswith("scale == ")
        assert found["recompiles"].location == line_of(with_changing_number)
        assert "scale changes: make it a tensor" in in_full(recorder)
        assert not {"warm_up", "compute_bound"} & set(found)

    def test_following_that_advice_leaves_one_compilation_each_way(self):
        recorder = train(
            model=compiled("aot_eager"), call=lambda model, x, step: model(x, torch.tensor(step))
        )
        names = rows(recorder, "compile")["name"].tolist()
        assert names == ["torch.compile", "torch.compile (backward)"]
        assert "recompiles" not in findings(recorder)

    def test_changing_shapes_reach_the_limit(self, fake):
        def call(model, x, step):
            return model(x.repeat(step + 1, 1))

        with torch._dynamo.config.patch(cache_size_limit=3):
            found = findings(train(model=compiled(), call=call, steps=30))["recompiles"]
        assert (found.evidence["hit_limit"], found.evidence["recompiles"]) == (True, 2)
        assert found.action == {"dynamic": True}

    def test_a_last_smaller_batch_gets_no_advice(self, fake):
        model = compiled(lambda graph, _: fake.sleep(1) or graph)
        found = findings(train(model=model, data=torch.ones(25, 4)))["recompiles"]
        assert (found.evidence["recompiles"], found.saving, found.action) == (1, None, None)

    def test_the_same_graphs_are_compiled(self, monkeypatch):
        monkeypatch.setattr(garbage, "NOTICEABLE", 0)

        def graphs(timing):
            torch.compiler.reset()
            seen = []

            @torch.compile(backend=lambda graph, _: seen.append(graph.code) or graph, dynamic=False)
            def step(x, scale):
                x = x * scale
                torch.save(x, io.BytesIO())
                x = x.sin()
                gc.collect(0)
                return x.cos()

            with timing, warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)
                for scale in (2, 3):
                    step(torch.ones(2), scale)
            return seen

        assert graphs(timepatch.profile()) == graphs(contextlib.nullcontext())

    def test_a_missing_name_loses_only_the_reason(self, monkeypatch):
        needs = {"failed": "_dynamo.guards.renamed"}
        monkeypatch.setitem(torch_internals.NEEDS, "the reasons for recompiling", needs)
        with pytest.warns(TimepatchWarning, match="not measuring the reasons"):
            recorder = train(model=compiled(), call=with_changing_number, steps=2)
        assert len(rows(recorder, "compile")) == 2

    @pytest.mark.parametrize(
        "reason", ["0/1: L['n'] == 3      # x * n  # a.py:3", "0/1: n == 3\nUser stack trace:"]
    )
    def test_a_guard_is_stored_without_source_text(self, reason):
        assert plain_guard(reason) == "n == 3"


class TestCheckpoints:
    def test_a_save_has_a_row_and_its_line_and_writes_the_same_bytes(self):
        state, plain, timed = {"weight": torch.ones(3)}, io.BytesIO(), io.BytesIO()
        torch.save(state, plain)

        def save(step):
            return step == 5 and torch.save(state, timed)

        recorder = train(save)
        assert timed.getvalue() == plain.getvalue()
        assert rows(recorder, "checkpoint")[["name", "step"]].values.tolist() == [["torch.save", 5]]
        saves = events(recorder).query("kind == 'checkpoint'")
        assert saves["location"].tolist() == [line_of(save)]

    def test_pickling_a_tensor_is_no_checkpoint(self):
        recorder = train(lambda step: (pickle.dumps(torch.ones(2)), copy.deepcopy(torch.ones(2))))
        assert rows(recorder, "checkpoint").empty

    @pytest.mark.filterwarnings("ignore:torch.distributed is")
    def test_other_savers_get_one_row_each(self, tmp_path):
        safetensors = pytest.importorskip("safetensors.torch")
        from torch.distributed.checkpoint import save

        state = {"a": torch.ones(2), "b": torch.ones(3)}
        with timepatch.profile() as recorder:
            safetensors.save_file(state, tmp_path / "model.safetensors")
            save(state, checkpoint_id=tmp_path / "sharded")
        names = rows(recorder, "checkpoint")["name"].tolist()
        assert names == ["safetensors.torch.save_file", "torch.distributed.checkpoint.save"]

    def test_a_failure_is_torchs_own(self, tmp_path):
        def failure():
            with pytest.raises(RuntimeError) as raised:
                torch.save({}, tmp_path / "missing" / "model.pt")
            frames = traceback.extract_tb(raised.tb)
            return str(raised.value), raised.value.__context__, frames[0], frames[-3:]

        plain, pickled = failure(), pickle.dumps(torch.save)
        with timepatch.profile() as recorder:
            assert (failure(), pickle.dumps(torch.save)) == (plain, pickled)
        assert rows(recorder, "checkpoint")["error"].tolist() == ["RuntimeError"]


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@pytest.mark.usefixtures("fake")
class TestSwitches:
    def test_anomaly_detection_from_before_timing_has_no_line(self):
        with torch.autograd.set_detect_anomaly(True):
            recorder = train()
        found = findings(recorder)
        assert found["debug_mode"].action == {"detect_anomaly": False}
        assert found["debug_mode"].saving is None
        assert recorder.environment["switches"]["detect_anomaly"]["location"] is None
        assert "compute_bound" not in found

    @pytest.mark.parametrize("switch", ["detect_anomaly", "set_detect_anomaly"])
    def test_a_block_inside_each_step_is_seen_at_its_line(self, switch):
        def call(model, x, step):
            with getattr(torch.autograd, switch)(True):
                return model(x)

        assert findings(train(call=call))["debug_mode"].location == line_of(call)

    def test_a_switch_for_one_step_or_set_to_off_is_not_reported(self):
        def call(model, x, step):
            with torch.autograd.set_detect_anomaly(step == 3):
                return model(x)

        assert "debug_mode" not in findings(train(call=call))

    def test_skipped_steps_do_not_count(self):
        def switch(step):
            torch.autograd.set_detect_anomaly(step < 20)

        assert "debug_mode" not in findings(train(switch, steps=30, settings={"skip": 24}))

    def test_the_profiler_and_tracemalloc(self):
        tracemalloc.start()
        try:
            with torch.autograd.profiler.profile():
                recorder = train(steps=4)
        finally:
            tracemalloc.stop()
        assert findings(recorder)["debug_mode"].evidence["switches"] == "profiler,tracemalloc"

    def test_launch_blocking_matters_only_once_cuda_is_in_use(self, monkeypatch):
        from timepatch._capture.runtime import switches

        monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
        monkeypatch.setenv("SOME_TOKEN", "not for the file")
        monkeypatch.setitem(switches._VARIABLES, "CUDA_LAUNCH_BLOCKING", ("1", lambda: False))
        assert "switches" not in train().environment
        monkeypatch.setitem(switches._VARIABLES, "CUDA_LAUNCH_BLOCKING", ("1", lambda: True))
        recorder = train()
        assert findings(recorder)["debug_mode"].name == "CUDA_LAUNCH_BLOCKING"
        assert "not for the file" not in json.dumps(recorder.environment)


class SlowOnce(Dataset):
    """Sample 9 is slow in the first epochs only."""

    def __init__(self, sleep, slow_epochs):
        self.sleep, self.slow_loads = sleep, slow_epochs

    def __len__(self):
        return 24

    def __getitem__(self, index):
        self.slow_loads -= index == 9
        self.sleep(0.5 if index == 9 and self.slow_loads >= 0 else 0.001)
        return torch.ones(4)


@pytest.mark.parametrize("most_rows", [40_000, 10])
@pytest.mark.parametrize(("slow_epochs", "is_slow"), [(2, False), (3, True)])
def test_a_sample_that_was_quick_in_another_epoch_is_not_slow(
    fake, monkeypatch, most_rows, slow_epochs, is_slow
):
    monkeypatch.setattr("timepatch._analysis.condense.MOST_ROWS", most_rows)
    settings = {"lines": False, "operators": False}
    recorder = train(data=SlowOnce(fake.sleep, slow_epochs), epochs=3, settings=settings)
    assert ("slow_sample" in findings(recorder)) == is_slow
