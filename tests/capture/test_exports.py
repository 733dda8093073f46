"""Pickling by value and TorchScript get the originals, while other threads go on being timed."""

import functools
import math
import pickle
import threading

import cloudpickle
import pytest
import torch
from planted import Numbers, counts, unmeasured
from torch import nn

from timepatch import Recorder, profile, time_method, time_method_class
from timepatch._patching import patches
from timepatch._patching.imports import ImportWatcher

OFFSET = 3


def dill_dumps(value):
    return pytest.importorskip("dill").dumps(value)


def dill_dumps_with_globals(value):
    return pytest.importorskip("dill").dumps(value, recurse=True)


def fingerprint(value):
    return pytest.importorskip("datasets.fingerprint").Hasher.hash(value).encode()


every_pickler = pytest.mark.parametrize(
    "dumps", [cloudpickle.dumps, dill_dumps, dill_dumps_with_globals, fingerprint]
)


def local_things():
    def shift(n, *, by=1):
        """With a default and a global."""
        return n - by + OFFSET

    class Base:
        def inherited(self):
            return 0

    class Local(Base):
        def __init__(self):
            self.function, self.root = shift, math.sqrt

        def __getstate__(self):
            return {"function": self.function, "root": self.root}

        def method(self):
            return super().inherited() + shift(2)

        @staticmethod
        def static():
            return 2

        @property
        def size(self):
            return 4

    return shift, Local()


@every_pickler
def test_the_bytes_are_those_of_an_untimed_program(dumps):
    function, target = local_things()
    dataset, early = Numbers(), (Numbers.__getitem__, target.method)

    def pickles():
        values = [function, target, type(target), target.method, dataset, dataset.__getitem__]
        return [dumps(value) for value in [*values, *early, Numbers.__getitem__]]

    pickles()  # the first pickle of a class leaves `__slotnames__` on it
    expected = pickles()
    with profile() as first, Recorder() as second:
        for recorder in (first, second):
            time_method(function, "__call__", recorder=recorder)
            time_method(math, "sqrt", recorder=recorder)
            time_method(dataset, "__getitem__", recorder=recorder)
            time_method_class(type(target), "static", recorder=recorder)
            for name in ("method", "inherited", "function", "size"):
                time_method(target, name, recorder=recorder)
        assert pickles() == expected
        target.method()
    assert counts(second)["Local.method"] == 1


def in_another_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


@every_pickler
def test_calls_made_while_their_class_is_pickled_are_timed(dumps):
    function, target = local_things()
    model = nn.Linear(2, 2)
    type(target).interruption = Interruption()
    Interruption.work = lambda: (target.method(), model(torch.ones(2)))
    with profile(model) as recorder:
        time_method(target, "method", recorder=recorder)
        time_method(function, "__call__", recorder=recorder)
        assert b"timepatch" not in dumps(type(target))
    assert counts(recorder) == {"Local.method": 1, "shift": 1, "Linear": 1}
    assert not unmeasured(recorder)


class Interruption:
    def __reduce__(self):
        in_another_thread(Interruption.work)
        return int, ()


@pytest.mark.parametrize("dumps", [cloudpickle.dumps, dill_dumps])
def test_a_method_that_another_library_has_wrapped_holds_nothing_of_ours(dumps, monkeypatch):
    _, target = local_things()
    with time_method(target, "inherited"), monkeypatch.context() as other:
        (base,) = type(target).__bases__
        ours = base.inherited
        other.setattr(base, "inherited", functools.wraps(ours)(lambda self: ours(self) + 1))
        pickled = dumps(target)
    assert b"timepatch" not in pickled
    assert pickle.loads(pickled).inherited() == 1


def double(x):
    return x * 2


class Scripted(nn.Module):
    def forward(self, x):
        return double(x).abs() + math.sqrt(4.0)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_calls_made_while_a_model_is_scripted_are_timed():
    class Interrupting(Scripted):
        def named_parameters(self, *args, **kwargs):
            if scripting:
                scripting.clear()
                in_another_thread(lambda: (model(torch.ones(2)), dataset[0]))
            return super().named_parameters(*args, **kwargs)

        @property
        def _parameters(self):
            self.named_parameters()
            return {}

        @_parameters.setter
        def _parameters(self, value):
            pass

        __jit_unused_properties__ = ("_parameters",)

    scripting = []
    model, dataset = nn.Linear(2, 2), Numbers()
    with profile(model) as recorder:
        time_method(dataset, "__getitem__", recorder=recorder)
        source = Interrupting()
        scripting.append(True)
        torch.jit.script(source)
    assert counts(recorder) == {"Linear": 1, "Numbers.__getitem__": 1}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_calls_made_while_a_model_is_traced_are_timed_but_not_the_tracers():
    class Interrupting(nn.Module):
        def forward(self, x):
            in_another_thread(lambda: model(torch.ones(2)))
            return x + 1

    model, traced = nn.Linear(2, 2), Interrupting()
    with profile(model, traced) as recorder:
        torch.jit.trace(traced, torch.ones(2), check_trace=False)
    assert counts(recorder) == {"Linear": 1}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_timed_methods_and_functions_can_be_scripted():
    model = Scripted()
    with time_method_class(Scripted, "forward") as recorder:
        time_method(double, "__call__", recorder=recorder)
        time_method(math, "sqrt", recorder=recorder)
        assert torch.jit.script(model)(torch.ones(1)).item() == 4
    assert not recorder.environment["not_measured"]


def test_a_shielded_import_lifts_only_the_stand_ins_in_its_own_package(tmp_path, monkeypatch):
    package = tmp_path / "shielded_package"
    package.mkdir()
    (package / "__init__.py").write_text("class Own:\n    static = staticmethod(abs)\n")
    (package / "keeper.py").write_text(
        "import planted, shielded_package\n"
        "kept = vars(shielded_package.Own)['static']\n"
        "planted.Numbers()[0]\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    own, watcher = __import__("shielded_package").Own, ImportWatcher()
    original = vars(own)["static"]
    with time_method_class(own, "static") as recorder:
        time_method_class(Numbers, "__getitem__", recorder=recorder)
        watcher.shield("shielded_package.keeper")
        try:
            assert __import__("shielded_package.keeper").keeper.kept is original
        finally:
            watcher.close()
        assert patches.unpatched(own, "static") is original is not vars(own)["static"]
    assert counts(recorder) == {"Numbers.__getitem__": 1}
