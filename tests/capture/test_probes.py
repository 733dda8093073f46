"""The probe interface, and promises that hold for all probes together."""

import functools
import gc
import multiprocessing
import pickle
import reprlib
import sys

import pytest
import torch
from planted import UNFORKED, Blur, Net, Numbers, counts, exactly, rows, sgd, train
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

import timepatch
from timepatch import Recorder, TimepatchWarning, _recorder, profile, time_method
from timepatch._capture import torch_internals
from timepatch._capture.gradients.probe import Gradients
from timepatch._capture.model.ownership import Ownership
from timepatch._capture.probe import Probe
from timepatch._patching import patches


class Reprs(Probe):
    in_workers = True

    def start(self):
        self.steps, self.was_forked, self.has_stopped = 0, False, False
        self.time_calls(reprlib, "repr", "reprlib.repr", "call")

    def after_fork(self):
        self.was_forked = True

    def each_step(self):
        self.steps += 1

    def stop(self):
        self.has_stopped = True

    def describe(self, environment):
        environment["steps_seen"] = getattr(self, "steps", None)


class MainOnly(Reprs):
    in_workers = False


class Described(Numbers):
    def __getitem__(self, index):
        reprlib.repr(index)
        return super().__getitem__(index)


def listed(monkeypatch, probe):
    monkeypatch.setattr(_recorder, "PROBES", (*_recorder.PROBES, probe))


@pytest.mark.parametrize("method", ["fork", UNFORKED])
def test_a_listed_probe_runs_here_and_in_workers(monkeypatch, method):
    listed(monkeypatch, Reprs)
    context = multiprocessing.get_context(method)
    with profile() as recorder:
        train(Net(), DataLoader(Described(8), 2, num_workers=1, multiprocessing_context=context))
    assert len(rows(recorder, name="reprlib.repr", consumed=True, worker=0)) == 8
    assert recorder.environment["steps_seen"] == 5  # the last request finds the loader empty
    assert recorder._session.probe(Reprs).has_stopped


def test_a_probe_of_the_main_process_leaves_workers_alone(monkeypatch):
    listed(monkeypatch, MainOnly)
    with profile() as recorder:
        train(Net(), DataLoader(Described(8), 2, num_workers=1))
        reprlib.repr(1)
    assert rows(recorder, name="reprlib.repr")["worker"].isna().tolist() == [True]


def test_time_method_starts_none_of_profiles_probes(monkeypatch):
    listed(monkeypatch, Reprs)
    with time_method(blur := Blur(), "__call__") as recorder:
        reprlib.repr(blur(1))
    assert counts(recorder) == {"Blur.__call__": 1}


def test_a_probe_that_fails_at_each_step_does_not_stop_training(monkeypatch):
    listed(monkeypatch, Reprs)
    monkeypatch.setattr(Reprs, "each_step", lambda self: 1 / 0)
    with pytest.warns(TimepatchWarning, match="ZeroDivisionError"), profile() as recorder:
        train(Net(), DataLoader(Numbers(8), 2))
    assert len(recorder.steps()) == 4


def test_a_probe_that_fails_to_start_costs_only_its_own_rows(monkeypatch):
    listed(monkeypatch, Reprs)
    start = Reprs.start
    monkeypatch.setattr(Reprs, "start", lambda self: (start(self), 1 / 0))
    with pytest.warns(TimepatchWarning, match="start measuring Reprs"), profile() as recorder:
        train(Net(), DataLoader(Described(8), 2))
    assert len(recorder.steps()) == 4
    assert "reprlib.repr" not in counts(recorder)


def test_past_max_events_everything_is_unpatched():
    model = Net()
    with pytest.warns(TimepatchWarning, match="max_events"):
        recorder = profile(recorder=Recorder(max_events=50))
        train(model, DataLoader(Numbers(40), 2), sgd(model))
    assert not patches._laid
    assert recorder.environment["truncated"]


def test_past_max_events_a_method_can_still_be_read_and_untimed():
    blur = Blur()
    with time_method(blur, "__call__", recorder=Recorder(max_events=5)) as recorder:
        with pytest.warns(TimepatchWarning, match="max_events"):
            list(map(blur, range(9)))
        assert not hasattr(Blur.__call__, "__wrapped__")
        assert len(blur.time_of___call__) == 5
        assert timepatch.untime_method(blur, "__call__") is recorder


class Tree(nn.Module):
    def forward(self, x, depth):
        return self(x, depth - 1) if depth else x

    def descend(self, depth):
        return self.descend(depth - 1) if depth else 0

    @staticmethod
    def fall(depth):
        return Tree.fall(depth - 1) if depth else 0

    def walk(self, depth):
        yield from self.walk(depth - 1) if depth else [0]


def descend(depth):
    return descend(depth - 1) if depth else 0


RECURSIONS = {
    "layer": (lambda tree: profile(), lambda tree, depth: tree(torch.ones(1), depth)),
    "untimed layer": (lambda tree: profile(Net()), lambda tree, depth: tree(torch.ones(1), depth)),
    "method": (lambda tree: time_method(tree, "descend"), lambda tree, depth: tree.descend(depth)),
    "static method": (lambda tree: time_method(Tree, "fall"), lambda tree, depth: Tree.fall(depth)),
    "generator": (lambda tree: time_method(tree, "walk"), lambda tree, depth: [*tree.walk(depth)]),
    "function": (
        lambda tree: time_method(sys.modules[__name__], "descend"),
        lambda tree, depth: descend(depth),
    ),
}


@pytest.fixture
def set_gc_threshold():
    before = gc.get_threshold()
    yield gc.set_threshold
    gc.set_threshold(*before)


@pytest.mark.parametrize("kind", RECURSIONS)
def test_recursion_goes_as_deep_as_untimed(kind, set_gc_threshold):
    set_gc_threshold(0)  # a chance collection at the limit has no room for its callbacks
    tree, (timer, recurse), limit = Tree(), RECURSIONS[kind], sys.getrecursionlimit()

    def reaches(depth):
        try:
            recurse(tree, depth)
        except RecursionError:
            return False
        return True

    deepest = next(depth for depth in range(limit, 0, -10) if reaches(depth))
    with timer(tree):
        assert reaches(deepest - 10)
        assert not reaches(100 * limit)
        assert sys.getrecursionlimit() == limit


def test_collections_at_the_recursion_limit_do_not_end_it_sooner(set_gc_threshold, monkeypatch):
    ignored = []
    monkeypatch.setattr(sys, "unraisablehook", ignored.append)

    def deepest(kept):
        try:
            return deepest([kept, [[]]]) + 1
        except RecursionError:
            return 0

    set_gc_threshold(1, 10**6)
    untimed = deepest(None)
    with profile(lines=False):
        assert deepest(None) == untimed
    with profile():  # while lines are followed, the line that handles the error needs room too
        assert untimed - 10 <= deepest(None) <= untimed
    assert {each.exc_type for each in ignored} <= {RecursionError}


def calls_seen_by(mode, method):
    seen = []

    def log(self, function, types, args=(), kwargs=None):
        seen.append(function)
        return function(*args, **(kwargs or {}))

    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    optimizer, loader = sgd(model), DataLoader(Numbers(12), 2)
    with type("Log", (mode,), {method: log})():
        train(model, loader, optimizer)
    return seen


@pytest.mark.parametrize(
    "mode", [(TorchDispatchMode, "__torch_dispatch__"), (TorchFunctionMode, "__torch_function__")]
)
def test_a_mode_sees_no_call_of_ours(mode):
    calls_seen_by(*mode)  # torch imports its compiler when an optimizer first steps
    untimed = calls_seen_by(*mode)
    with profile():
        assert calls_seen_by(*mode) == untimed


def test_a_graph_that_changes_is_not_mistaken_for_the_one_before(fake):
    """The steps make equally many nodes, but the loss reaches only one of two layers."""
    model = Net((0, 1), (0, 2))
    choices = [0] * 5 + [1] * 5 + [0, 1] * 3
    with profile({"first": model.first, "second": model.second}) as recorder:
        for choice in choices:
            x = torch.ones(2)
            (model.first(x), model.second(x))[choice].sum().backward()
    layers = rows(recorder, stage="backward").dropna(subset="parent")
    assert layers["name"].tolist() == [("first", "second")[choice] for choice in choices]
    assert layers["duration"].round(3).tolist() == [choice + 1 for choice in choices]


def test_a_graph_that_reaches_into_an_earlier_step_is_followed_there(fake):
    model = Net((0, 1), (0, 2))
    with profile({"first": model.first, "second": model.second}) as recorder:
        kept = model.first(torch.ones(2))
        for step in range(8):
            model.second(kept if step == 7 else kept.detach()).sum().backward()
    layers = rows(recorder, stage="backward").dropna(subset="parent")
    assert layers.groupby("name", observed=True)["duration"].sum().round(3).to_dict() == {
        "first": 1,
        "second": 16,
    }


def test_a_generator_that_is_updated_now_and_then_keeps_its_own_backward_time(fake):
    model = Net((0, 1), (0, 2))
    with profile({"generator": model.first, "critic": model.second}) as recorder:
        for step in range(1, 13):
            made = model.first(torch.ones(2))
            model.second(made.detach() if step % 6 else made).sum().backward()
    layers = rows(recorder, stage="backward").dropna(subset="parent")
    spent = layers.groupby("name", observed=True)["duration"].sum().round(3)
    assert spent.to_dict() == {"critic": 24, "generator": 2}


def test_a_graph_like_the_last_is_not_walked_again(fake, monkeypatch):
    walk, walks = Ownership.walk, []
    monkeypatch.setattr(Ownership, "walk", lambda *args: walks.append(1) or walk(*args))
    model = Net((0, 1), (0, 2))
    with profile(model) as recorder:
        recorder._session.probe(Gradients).switch_off()  # it walks the first graphs too
        train(model, [torch.ones(2)] * 20)
    assert len(walks) <= 3
    assert rows(recorder, stage="backward", name="Net.first")["duration"].tolist() == exactly(
        [1] * 20
    )


def test_our_own_cost_is_measured_for_each_step(fake):
    with profile() as recorder:
        train(Net(), DataLoader(Numbers(800, cost=1), 100))
    steps = recorder._recording().steps
    assert (steps["overhead"] > 0).all()
    assert (steps["duration"] - steps["overhead"]).tolist() == pytest.approx([100] * 8)
    assert recorder.environment["overhead"] == pytest.approx(steps["overhead"].sum(), rel=0.5)


def test_a_dataset_that_holds_a_partial_pickles_as_before():
    dataset = Numbers(4, transform=functools.partial(torch.mul, other=2))
    before = pickle.dumps(dataset)
    with profile():
        list(DataLoader(dataset, 2))
    assert pickle.dumps(dataset) == before


def test_hooks_do_not_pile_up_on_a_node_that_outlives_its_step(monkeypatch):
    hook_before, hooked = torch_internals.hook_before, []
    monkeypatch.setattr(
        torch_internals,
        "hook_before",
        lambda *args: hooked.append(hook_before(*args)) or hooked[-1],
    )
    model, flat = Net(), torch.ones(1, 2, requires_grad=True).view(2)
    with profile(model) as recorder:
        train(model, [flat] * 30)
    assert hooked == [{}, {}]  # from the first pass, and disarmed
    assert counts(recorder, stage="backward")["Net.first"] == 30


def test_max_events_holds_inside_one_long_forward():
    class Long(Net):
        def forward(self, x):
            for _ in range(3000):
                self.first(x)
            return len(patches._laid)

    model = Long()
    with pytest.warns(TimepatchWarning), profile(model, recorder=Recorder(max_events=100)):
        assert model(torch.ones(2)) == 0
