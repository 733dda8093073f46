"""When calls can't be seen for a while the recording says so, and otherwise it does not."""

import functools
import gc
import importlib
import sys
from unittest import mock

import pytest
import torch
import wrapt
from planted import Net, Numbers, Pairs, counts, sgd, train, unmeasured
from torch.utils.data import DataLoader

from timepatch import profile, time_method, time_method_class, untime_method
from timepatch._capture.runtime import replaced_timers
from timepatch._patching import patches


class Task:
    def work(self):
        return "real"


REAL = Task.work
saved = None


@pytest.fixture(autouse=True)
def real_method():
    yield
    Task.work = REAL


def test_a_mock_from_before_timing_puts_the_original_back_over_ours():
    task = Task()
    with mock.patch.object(Task, "work", autospec=True):
        recorder = time_method(task, "work")
        task.work()
        (patch,) = [patch for patch in patches.laid() if patch.name == "work"]
    with recorder:
        assert task.work() == "real"
    assert not patch.active
    assert counts(recorder) == {"Task.work": 1}
    assert "put in its place" in unmeasured(recorder)["Task.work"]
    assert vars(Task)["work"] is REAL
    assert not patches.laid()


def test_a_wrapper_that_was_overwritten_and_collected_is_reported():
    with time_method(task := Task(), "work") as recorder:
        Task.work = REAL
        gc.collect()
        assert task.work() == "real"
        assert list(unmeasured(recorder)) == ["Task.work"]


def test_a_gap_that_closes_again_is_reported(monkeypatch):
    monkeypatch.setattr(replaced_timers, "_CHECK_EVERY", 0)
    monkeypatch.setattr(replaced_timers, "_SHARE_OF_TIME", float("inf"))
    with time_method(task := Task(), "work") as recorder:
        for step in range(12):
            with mock.patch.object(Task, "work") if step == 7 else mock.MagicMock():
                task.work()
                recorder.step()
    assert counts(recorder) == {"Task.work": 11}
    assert list(unmeasured(recorder)) == ["Task.work"]
    assert "Not measured: Task.work" in str(recorder.report())


@pytest.mark.parametrize("on_class", [True, False])
def test_a_new_method_is_reported_and_kept(on_class):
    task = Task()
    with time_method(task, "work") as recorder:
        assert not unmeasured(recorder)
        (Task if on_class else task).work = lambda *_: REAL(task) + "!"
        assert list(unmeasured(recorder)) == ["Task.work"]
    assert task.work() == "real!"


def test_a_replacement_is_noted_when_the_method_is_untimed():
    time_method(task := Task(), "work")
    task.work = lambda: REAL(task)
    assert list(unmeasured(untime_method(task, "work"))) == ["Task.work"]


def with_a_closure(task):
    ours = Task.work
    Task.work = lambda self: ours(self)


def with_a_global(task):
    global saved
    saved = Task.work
    Task.work = lambda self: saved(self)


def with_an_attribute(task):
    task._old_work = task.work
    task.work = functools.partial(lambda self: self._old_work(), task)


def with_the_class(task):
    task.work = lambda: type(task).work(task)


def with_wrapt(task):
    wrapt.wrap_function_wrapper(Task, "work", lambda wrapped, _, args, kwargs: wrapped())


def with_a_spy(task):
    task.work = mock.Mock(wraps=task.work)


@pytest.mark.parametrize(
    "wrap",
    [with_a_closure, with_a_global, with_an_attribute, with_the_class, with_wrapt, with_a_spy],
)
def test_a_wrapper_that_still_calls_ours_is_no_gap(wrap):
    with time_method(task := Task(), "work") as recorder:
        ours = Task.work
        wrap(task)
        assert task.work() == "real"
        assert not unmeasured(recorder)
        Task.work = ours
    assert counts(recorder) == {"Task.work": 1}


def test_a_reloaded_module_is_reported(tmp_path, monkeypatch):
    (tmp_path / "reloaded.py").write_text("def f(): pass\nclass C:\n    def g(self): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("reloaded")
    old = module.f, module.C
    with time_method(module, "f") as recorder:
        time_method_class(old[1], "g", recorder=recorder)
        importlib.reload(module)
        assert set(unmeasured(recorder)) == {"reloaded.f", "C.g"}
    del sys.modules["reloaded"]
    assert "defined again" in unmeasured(recorder)["C.g"]


def test_a_mock_that_is_left_after_stop_brings_back_nothing_that_works():
    recorder = time_method(task := Task(), "work")
    with mock.patch.object(Task, "work"):
        recorder.stop()
    assert task.work() == "real"
    assert vars(Task)["work"] is REAL
    assert counts(recorder) == {}


def test_an_ordinary_run_has_no_gap():
    model = Net()
    with profile() as recorder:
        train(model, DataLoader(Pairs(4), 2), sgd(model))
    assert not unmeasured(recorder)


def test_a_brief_mock_is_noted_in_a_program_with_no_steps():
    dataset, original = Numbers(4), Numbers.__getitem__
    with time_method(dataset, "__getitem__") as recorder:
        with mock.patch.object(Numbers, "__getitem__", autospec=True, side_effect=original):
            dataset[0]
        dataset[1]
    assert list(recorder.environment["not_measured"]) == ["Numbers.__getitem__"]


def test_a_mock_that_still_calls_our_timer_is_no_gap():
    dataset = Numbers(4)
    with time_method(dataset, "__getitem__") as recorder:
        timed = Numbers.__getitem__
        with mock.patch.object(Numbers, "__getitem__", autospec=True, side_effect=timed):
            dataset[0]
            assert not recorder.environment["not_measured"]
    assert len(recorder.to_dataframe()) == 1


@pytest.mark.parametrize("goes_round", [False, True])
def test_a_call_that_goes_round_torchs_own_is_noted(goes_round):
    class Direct(torch.nn.Linear):
        def __call__(self, x):
            return self.forward(x)

    class Polite(torch.nn.Linear):
        def __call__(self, x):
            return super().__call__(x)

    model = torch.nn.Sequential((Direct if goes_round else Polite)(2, 2))
    with profile(model) as recorder:
        model(torch.ones(2))
    assert ("Direct.__call__" in recorder.environment["not_measured"]) == goes_round
    assert "Polite.__call__" not in recorder.environment["not_measured"]


def test_holders_of_parameters_are_no_gap():
    model = torch.nn.Linear(2, 2)
    model.adapters, model.extras = torch.nn.ParameterDict(), torch.nn.ParameterList()
    with profile(model) as recorder:
        model(torch.ones(2))
    assert not [name for name in recorder.environment["not_measured"] if "Parameter" in name]
