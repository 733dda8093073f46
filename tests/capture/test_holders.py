"""Who holds the memory. Growth is given, and not read from the process, so all of this is exact."""

import functools
import gc
import logging
import queue
import sys
import weakref
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from timepatch._capture.memory.holders import Holders, _modules

MB = 1_000_000


@pytest.fixture(autouse=True)
def few_modules(monkeypatch):
    """Other tests import thousands, and searching them all takes a second."""

    def chosen(modules):
        wanted = ("program", "logging", "matplotlib._")
        return {name: module for name, module in modules.items() if name.startswith(wanted)}

    monkeypatch.setattr(f"{Holders.__module__}._modules", lambda: tuple(map(chosen, _modules())))


def block():
    return torch.empty(250, 1000)  # a megabyte that is never touched


def search(keep, frame, growth=MB, searches=2):
    """The line and the facts of each variable that is noted, once `keep(step)` has run a while."""
    holders, found = Holders(), []
    for step in range(4 * searches):
        keep(step)
        if step % 4 == 3:
            found = holders.search([frame], step, step * growth)
    lines = Path(__file__).read_text().splitlines()
    return [(at and lines[int(at.rpartition(":")[2]) - 1].strip(), facts) for at, facts in found]


def assert_holds(facts, name, size=MB):
    assert (facts["name"], facts["bytes_per_step"]) == (name, pytest.approx(size, rel=0.05))


@pytest.mark.parametrize("whole", [block, lambda: block().numpy(), lambda: np.empty((250, 500))])
def test_views_count_at_the_size_of_what_they_keep(whole):
    firsts = []

    def keep(step):
        first = whole()[0]
        firsts.append(first)

    ((line, facts),) = search(keep, sys._getframe())
    assert_holds(facts, "firsts")
    assert facts["views_per_step"] == pytest.approx(4000, rel=0.1)
    assert line == "first = whole()[0]"


def test_views_that_cover_their_tensor_are_no_waste():
    rows = []
    ((_, facts),) = search(lambda _: rows.extend(block().chunk(2)), sys._getframe())
    assert_holds(facts, "rows")
    assert facts["views_per_step"] is None


@pytest.mark.parametrize("earlier", [0, 1000])
def test_views_of_one_dataset_hold_nothing_new(earlier):
    views = [*torch.empty(earlier + 1, 25_000)]
    assert not search(lambda _: views.append(views[0][:]), sys._getframe())


def test_a_long_list_is_judged_by_its_latest_items():
    outputs = [{"logits": torch.empty(25_000)} for _ in range(500)]
    found = search(
        lambda _: outputs.extend({"logits": torch.empty(25_000)} for _ in range(10)),
        sys._getframe(),
    )
    assert_holds(found[0][1], "outputs")
    assert (found[0][1]["items_per_step"], found[0][1]["item_type"]) == (10, "dict")


@pytest.mark.parametrize("maxsize", [None, 1000])
def test_a_cache_is_named_at_its_decorator(maxsize):
    @functools.lru_cache(maxsize)
    def load(index):
        return block()

    ((line, facts),) = search(load, sys._getframe())
    assert_holds(facts, "load")
    assert (facts["type"], line) == ("lru_cache", "@functools.lru_cache(maxsize)")


def test_an_attribute_of_a_layer_and_a_queue_are_named():
    task = SimpleNamespace(model=nn.Sequential(nn.Sequential(nn.ReLU())), log=queue.Queue())
    task.model[0][0]._inputs = {}

    def keep(step):
        task.model[0][0]._inputs[f"step {step}"] = block(), block()
        task.log.put(bytes(MB))

    (line, of_layer), (_, of_queue) = search(keep, sys._getframe(), growth=3 * MB)
    assert_holds(of_layer, "task.model.0.0._inputs", 2 * MB)
    assert_holds(of_queue, "task.log.queue")
    assert line.startswith("task.model[0][0]._inputs[f")


def test_a_librarys_registry_is_found_where_no_variable_explains_the_growth(monkeypatch):
    """Even in a program whose own modules hold more objects than a search looks at."""
    monkeypatch.setitem(sys.modules, "program", ModuleType("program"))
    vars(sys.modules["program"]).update(
        {f"table{n}": [[[] for _ in range(40)] for _ in range(100)] for n in range(10)},
        __file__=__file__,
    )
    monkeypatch.setattr(logging.Handler, "registry", [], raising=False)
    found = search(lambda _: logging.Handler.registry.append(block()), sys._getframe(), searches=4)
    assert_holds(found[0][1], "logging.Handler.registry")


def test_open_figures_are_found():
    plt = pytest.importorskip("matplotlib.pyplot")
    try:
        found = search(lambda _: plt.figure().canvas.draw(), sys._getframe(), searches=4)
    finally:
        plt.close("all")
    assert found[0][1]["name"].endswith("Gcf.figs")
    assert found[0][1]["bytes_per_step"] >= 640 * 480 * 4


def test_graphs_are_followed_to_what_they_saved():
    weight, losses = torch.ones(1, requires_grad=True), []
    ((_, facts),) = search(lambda _: losses.append((block() * weight).sum()), sys._getframe())
    assert facts["graphs"]
    if hasattr(torch._C._autograd.SavedTensor, "data"):
        assert_holds(facts, "losses")


def test_a_cache_that_has_filled_is_taken_back():
    cache = {}
    found = search(lambda step: cache.setdefault(step % 8, block()), sys._getframe(), searches=3)
    assert [(facts["name"], facts["bytes_per_step"]) for _, facts in found] == [("cache", 0)]


def test_a_search_runs_none_of_the_programs_code_and_keeps_nothing_alive():
    ran = []

    def spy(*args, **kwargs):
        ran.append(args)
        raise AssertionError

    names = ("getattr", "len", "iter", "reversed", "getitem", "sizeof", "buffer", "bool", "repr")
    spies = {f"__{name}__": spy for name in names} | {"items": spy, "base": property(spy)}
    kinds = [type("Spy", (base,), spies) for base in (object, list, dict, set, tuple)]
    odd = type("Odd", (torch.Tensor,), {"__torch_function__": classmethod(spy)})
    array = type("Array", (np.ndarray,), spies)
    kept, alone = [], kinds[0]()

    def keep(step):
        kept.append([block().as_subclass(odd), np.ones(2).view(array), *(kind() for kind in kinds)])

    assert_holds(search(keep, sys._getframe())[0][1], "kept")
    gone = weakref.ref(kept[-1][0]), weakref.ref(alone)
    gc.disable()
    try:
        del kept[:], alone
        assert [one() is None for one in gone] == [True, True]
    finally:
        gc.enable()
    assert not ran


@pytest.mark.parametrize(("in_holes", "is_wide"), [(0, True), (MB, False)])
def test_holes_in_the_heap_are_not_looked_for_in_every_module(in_holes, is_wide):
    holders = Holders()
    for step in (4, 8, 12):
        holders.search([], step, step * MB, free=step * in_holes)
    assert holders.awaits_second_search == is_wide
