"""The user's own lines: what each is charged with, and that following them changes nothing."""

import gc
import queue
import signal
import sys
import threading
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import planted
import pytest
import torch
from planted import UNFORKED
from scripts import run_script
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import timepatch
from timepatch._analysis.lines import line_times
from timepatch._analysis.loops import find_loops
from timepatch._capture.lines.catalog import Catalog
from timepatch._capture.lines.hot_loops import hot_loop
from timepatch._recording.marks import MARK

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="lines need Python 3.11")
uses_settrace = pytest.mark.skipif(sys.version_info >= (3, 12), reason="only 3.11 uses settrace")

LIBRARY = """
def work(seconds):
    CLOCK._slept += round(seconds * 1e9)

class Operand:
    def __matmul__(self, seconds):
        work(seconds)

def fit(steps, *callbacks):
    for step in range(steps):
        work(0.004)
        for callback in callbacks:
            callback(step)

def decorated(function):
    return lambda *args: function(*args)
"""


@pytest.fixture(autouse=True)
def nothing_is_left_tracing():
    before = sys.gettrace(), sys.getprofile()
    yield
    assert (sys.gettrace(), sys.getprofile()) == before
    if hasattr(sys, "monitoring"):
        assert "timepatch" not in map(sys.monitoring.get_tool, range(6))


@pytest.fixture
def lib(fake):
    """An installed library that spends time on the injected clock."""
    module = types.ModuleType("slowlib")
    module.CLOCK = fake
    exec(compile(LIBRARY, "/venv/site-packages/slowlib.py", "exec"), vars(module))
    return module


def line(recorder, text):
    table = recorder.lines()
    found = table[table["code"].astype(str).str.contains(text, regex=False)]
    assert len(found), (text, table["code"].tolist())
    return found.loc[found["per_step"].idxmax()]


def near(seconds):
    return pytest.approx(seconds, rel=0.02, abs=1e-5)


def test_each_line_gets_its_own_time_and_library(lib):
    def helper():
        lib.work(0.003)

    operand = lib.Operand()
    with timepatch.profile() as recorder:
        for _ in range(20):
            lib.work(0.05)
            operand @ 0.001
            helper()
            timepatch.step()
    assert line(recorder, "lib.work(0.05)")["per_step"] == near(0.05)
    assert line(recorder, "operand @")["per_step"] == near(0.001)
    assert line(recorder, "helper()")["per_step"] == near(0)
    inner = line(recorder, "lib.work(0.003)")
    assert (inner["per_step"], inner["library"]) == (near(0.003), "slowlib")
    assert (inner["file"], inner["line"]) == (__file__, helper.__code__.co_firstlineno + 1)
    assert inner["function"].endswith("helper")
    assert recorder.lines()["inside"].isna().all()


def test_a_line_that_runs_once_in_500_steps_is_found_behind_a_decorator(lib):
    @lib.decorated
    def evaluate():
        lib.work(2.0)

    with timepatch.profile() as recorder:
        for step in range(500):
            lib.work(0.001)
            if step == 333:
                evaluate()
            timepatch.step()
    assert line(recorder, "lib.work(2.0)")["per_step"] == near(2.0 / 500)
    (loop,) = find_loops(recorder._recording())
    times = {cost.code: each for cost, each in line_times(loop, inclusive=True).items()}
    assert times["evaluate()"][333] == near(2.0)
    assert times["evaluate()"].sum() == near(2.0)


def test_timed_calls_are_left_out_of_lines_and_have_lines_of_their_own(lib):
    class Slow(nn.Module):
        def forward(self, x):
            lib.work(0.02)
            return x

    class Samples(Dataset):
        def __len__(self):
            return 30 * 64

        def __getitem__(self, index):
            lib.work(0.0001)
            lib.work(0.00002)
            return index

    def collate(samples):
        lib.work(0.005)
        return torch.ones(1)

    model = nn.Sequential(Slow())
    with timepatch.profile() as recorder:
        for batch in DataLoader(Samples(), 64, collate_fn=collate):
            (model(batch), lib.work(0.002))
            with timepatch.span("logging"):
                lib.work(0.007)
    expected = {
        "lib.work(0.02)": ("Sequential.0", 0.02),
        "lib.work(0.0001)": ("Samples.__getitem__", 64 * 0.0001),
        "lib.work(0.00002)": ("Samples.__getitem__", 64 * 0.00002),
        "lib.work(0.005)": ("collate", 0.005),
        "lib.work(0.007)": ("logging", 0.007),
    }
    for text, (inside, seconds) in expected.items():
        assert line(recorder, text)["inside"].endswith(inside)
        assert line(recorder, text)["per_step"] == near(seconds)
    assert line(recorder, "(model(batch)")["per_step"] == near(0.002)


def test_lines_beneath_a_framework_are_found(lib):
    def callback(step):
        lib.work(0.01)

    with timepatch.profile() as recorder:
        lib.fit(40, callback, lambda step: timepatch.step())
    assert line(recorder, "lib.work(0.01)")["per_step"] == pytest.approx(0.01, rel=0.05)
    assert line(recorder, "lib.fit(")["per_step"] == pytest.approx(0.004, rel=0.1)


def test_a_hot_loop_is_charged_as_a_whole_and_takes_little_room(lib):
    with timepatch.profile(operators=False) as recorder:
        for _ in range(20):
            for _ in range(3000):
                lib.work(1e-6)
            lib.work(0.03)
            timepatch.step()
    assert line(recorder, "lib.work(1e-6)")["per_step"] == pytest.approx(0.003, rel=0.1)
    assert line(recorder, "lib.work(0.03)")["per_step"] == pytest.approx(0.03, rel=0.05)
    assert sum(len(block.notes) for block in recorder._session.snapshot().blocks) < 20 * 20_000


@pytest.mark.parametrize("seconds", [0.002, 0.0002], ids=["followed", "too dense to follow"])
def test_a_line_among_thousands_in_a_step_has_all_its_time(lib, seconds):
    simulator = {"lib": lib}
    source = "def advance(seconds):\n    lib.work(seconds)\n" + "    seconds += 0\n" * 150
    exec(compile(source, "/project/simulator.py", "exec"), simulator)
    with timepatch.profile() as recorder:
        for _ in range(5):
            for _ in range(128):
                simulator["advance"](seconds)
            lib.work(0.03)
            timepatch.step()
    slow = recorder.lines().query("function == 'advance' and line == 2")
    assert slow["per_step"].sum() == pytest.approx(128 * seconds, rel=0.05)
    assert line(recorder, "lib.work(0.03)")["per_step"] == pytest.approx(0.03, rel=0.05)


def test_each_timed_call_is_put_down_to_the_line_that_made_it(lib):
    class Slow(nn.Module):
        def forward(self, seconds):
            lib.work(seconds)

    model = Slow()
    with timepatch.profile(model) as recorder:
        for _ in range(10):
            for _ in range(3):
                model(0.01)
            model(0.002)
            timepatch.step()
    rows = recorder._recording().lines.dropna(subset="called")
    times = rows.groupby(["code", "called"], observed=True)["called_time"].median().to_dict()
    assert times == {("model(0.01)", "Slow"): near(0.03), ("model(0.002)", "Slow"): near(0.002)}


def test_a_line_that_made_many_calls_is_no_part_of_a_later_hot_loop(lib):
    def callback(step):
        pass

    with timepatch.profile() as recorder:
        for _ in range(20):
            for is_last in (False, True):
                for _ in range(3000):
                    lib.work(1e-6)
                lib.work(0.03)
                if not is_last:
                    callback(0), callback(1), callback(2), callback(3), callback(4)
            timepatch.step()
    assert line(recorder, "lib.work(1e-6)")["per_step"] == pytest.approx(0.006, rel=0.1)
    assert line(recorder, "lib.work(0.03)")["per_step"] == pytest.approx(0.06, rel=0.05)


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([1, 2] * 5 + [3] + [4, 5] * 20, (4, 5)),
        ([4, 5] * 5 + [1, 2] * 20, (1, 2)),
        ([1, 2, 3, 2, 3, 4] * 8, (1, 4)),
        ([1, 2] * 30 + [3], None),
    ],
    ids=["after another", "before another", "nested", "just over"],
)
def test_a_hot_loop_is_only_the_loop_that_is_still_running(runs, expected):
    lines = {number: types.SimpleNamespace(number=number) for number in runs}
    marks = [MARK.pack(time, time, 0, number, 0, 0) for time, number in enumerate(runs)]
    loop = hot_loop(types.SimpleNamespace(lines=lines), b"".join(marks))
    assert (loop and (loop.first, loop.last)) == expected


class Sleepy(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        time.sleep(0.02)
        return index


class SleepyStream(IterableDataset):
    def __iter__(self):
        for index in range(12):
            time.sleep(0.02)
            yield index


@pytest.mark.parametrize(("dataset", "method"), [(Sleepy(), UNFORKED), (SleepyStream(), "fork")])
def test_lines_in_workers(dataset, method):
    loader = DataLoader(dataset, 2, num_workers=1, multiprocessing_context=method)
    with timepatch.profile(loader) as recorder:
        for _ in loader:
            pass
    found = line(recorder, "time.sleep")
    assert (found["in_worker"], found["library"]) == (True, "time.sleep")
    assert found["inside"].startswith(type(dataset).__name__)
    assert found["per_step"] > 0.025  # more than one sample's
    assert not line(recorder, "for _ in loader")["in_worker"]


class ThreadedStream(IterableDataset):
    def __init__(self):
        self.source = planted.Stream(12, cost=0.02)

    def __iter__(self):
        items = iter(self.source)
        with ThreadPoolExecutor(1) as pool:
            while (item := pool.submit(next, items, None).result()) is not None:
                yield item


def test_lines_in_a_thread_of_a_workers_stream(fake_with_workers):
    loader = DataLoader(dataset := ThreadedStream(), 2, num_workers=1)
    with timepatch.profile(loader, dataset.source) as recorder:
        list(loader)
    assert line(recorder, "spend(self.cost)")["per_step"] == near(0.04)


def train(steps=4):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        model(torch.randn(2, 4)).sum().backward()
        optimizer.step()
    return model[0].weight


def test_results_are_identical_and_lines_are_saved_only_if_wanted(tmp_path):
    with timepatch.profile() as recorder:
        assert torch.equal(train(), plain := train())
    with timepatch.profile(lines=False) as without:
        assert torch.equal(train(), plain)
    loaded = timepatch.load(recorder.save(tmp_path / "with.parquet"))
    assert loaded.lines().equals(recorder.lines())
    assert line(loaded, "backward()")["per_step"] > 0
    assert timepatch.load(without.save(tmp_path / "without.parquet"))._recording().lines.empty
    assert list(without.lines()) == list(recorder.lines())
    with pytest.raises(TypeError, match="lines must be True or False"):
        timepatch.profile(lines="no")


def test_a_functions_locals_die_when_it_returns():
    def make():
        local = torch.ones(1)
        return weakref.ref(local)

    gc.disable()
    try:
        with timepatch.profile():
            for _ in range(3):
                timepatch.step()
                assert make()() is None
    finally:
        gc.enable()


def test_compiled_code_compiles_once_with_a_span_inside():
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    def compiled(x):
        with timepatch.span("inner"):
            return x.sin() + 1

    with timepatch.profile() as recorder:
        for _ in range(5):
            compiled(torch.ones(2))
            timepatch.step()
    compiled(torch.ones(2))
    assert len(graphs) == 1
    assert len(recorder.steps()) == 5


@uses_settrace
@pytest.mark.parametrize("arrives", [0, 10])
def test_another_tracer_is_left_alone(lib, arrives):
    seen = []

    def debugger(frame, event, arg):
        seen.append(frame.f_code.co_name)

    try:
        sys.settrace(None if arrives else debugger)
        with timepatch.profile(operators=False) as recorder:
            for step in range(20):
                if step == arrives:
                    sys.settrace(debugger)
                lib.work(0.01)
                timepatch.step()
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(None)
    assert seen.count("work") == 20 - arrives
    assert "debugger" in recorder.environment["not_measured"]["lines"]
    if arrives:
        assert line(recorder, "lib.work(0.01)")["per_step"] == pytest.approx(0.01, rel=0.1)


def test_tracing_ends_when_stopped_from_another_thread_or_at_max_events():
    recorder = timepatch.profile()
    train()
    stopper = threading.Thread(target=recorder.stop)
    stopper.start()
    stopper.join()
    assert (sys.gettrace(), sys._getframe().f_trace) == (None, None)
    with (
        pytest.warns(timepatch.TimepatchWarning, match="max_events"),
        timepatch.profile(recorder=timepatch.Recorder(max_events=100)),
    ):
        train(40)
        assert (sys.gettrace(), sys._getframe().f_trace) == (None, None)


def test_a_fault_of_ours_is_a_warning(monkeypatch):
    expected = train()
    with (
        pytest.warns(timepatch.TimepatchWarning, match="could not time lines"),
        timepatch.profile() as recorder,
    ):
        monkeypatch.setattr(Catalog, "line", None)
        assert torch.equal(train(), expected)
    assert len(recorder.steps()) == 4


def test_spans_and_steps_reach_every_running_recorder(lib):
    with timepatch.span("nobody"):
        timepatch.step()
    with timepatch.Recorder() as first, timepatch.Recorder() as second:
        for _ in range(3):
            with timepatch.span("block"):
                lib.work(0.01)
            timepatch.step()
    for recorder in (first, second):
        assert recorder.to_dataframe()["name"].tolist() == ["block"] * 3
        assert recorder.steps()["call"].tolist() == [near(0.01)] * 3
        assert recorder.lines().empty
    with pytest.raises(TypeError, match="non-empty string"):
        timepatch.span("")


def test_an_except_block_keeps_its_own_time(lib):
    with timepatch.profile() as recorder:
        for _ in range(20):
            try:
                queue.Queue().get_nowait()
            except queue.Empty:
                lib.work(0.007)
            timepatch.step()
    assert line(recorder, "lib.work(0.007)")["per_step"] == pytest.approx(0.007, rel=0.1)


def test_a_stall_that_recurs_after_an_inner_loop_is_found(lib):
    with timepatch.profile() as recorder:
        for step in range(200):
            total = 0
            for number in range(600):
                total += number
            lib.work(0.002)
            if step % 25 == 24:
                lib.work(0.1)
            timepatch.step()
    assert line(recorder, "lib.work(0.1)")["per_step"] > 0.003
    assert recorder.lines().query("code.str.contains('number')")["per_step"].sum() < 1e-4


def test_a_function_that_a_comprehension_keeps_calling_is_soon_left_alone(fake):
    def double(number):
        traced.append(sys.gettrace() is not None or sys._getframe().f_trace is not None)

    with timepatch.profile(operators=False):
        for _ in range(3):
            traced = []
            [double(number) for number in range(2000)]
            timepatch.step()
    assert sum(traced) < 300


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
@pytest.mark.parametrize("when", [2, 3], ids=["traced", "timed"])
def test_ctrl_c_between_two_lines_skips_no_exit(tmp_path, when):
    source = f"""
        import signal, threading, timepatch, torch
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        lock, large = threading.Lock(), torch.ones(1500, 1500)
        try:
            with timepatch.profile():
                for step in range(1000):
                    timepatch.step()
                    signal.setitimer(signal.ITIMER_REAL, 0.005 * (step == {when}))
                    with lock:
                        product = large @ large
        except KeyboardInterrupt:
            print(lock.locked())
        """
    assert run_script(tmp_path, source) == "False\n"
