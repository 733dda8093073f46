"""Every kind of method can be timed, behaves as before meanwhile, and is put back exactly."""

import asyncio
import builtins
import contextlib
import copy
import dataclasses
import functools
import gc
import inspect
import math
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Iterable
from unittest import mock

import cloudpickle
import numpy as np
import planted
import pytest
import wrapt
from planted import counts, exactly, rows

from timepatch import (
    Recorder,
    profile,
    time_method,
    time_method_class,
    untime_method,
    untime_method_class,
)


def double(x, *, factor=2):
    """Twice as much."""
    return factor * x


class Base:
    def inherited(self):
        return "base"


class Thing(Base):
    def __init__(self):
        self.function = double

    def method(self, x: int = 1, *, y=2) -> int:
        """Adds."""
        return x + y

    @staticmethod
    def static(x):
        return x

    @classmethod
    def make(cls):
        return cls

    @property
    def size(self):
        return self.__dict__.get("_size", 3)

    @size.setter
    def size(self, value):
        self._size = value

    @functools.cached_property
    def cached(self):
        return 4

    partial = functools.partialmethod(method, 5)

    def __getitem__(self, index):
        return index

    def __call__(self, x):
        return x

    def __iter__(self):
        return iter([1])


class Slotted:
    __slots__ = ("function",)

    def __init__(self):
        self.function = double

    def method(self):
        return 1


@dataclasses.dataclass(frozen=True)
class Frozen:
    function: object = double

    def method(self):
        return 1


@dataclasses.dataclass
class Unhashable:
    def method(self):
        return 1


class Bag(list):
    pass


CASES = {
    "method": (Thing, "method", lambda o: o.method(2, y=3)),
    "inherited": (Thing, "inherited", lambda o: o.inherited()),
    "static": (Thing, "static", lambda o: o.static(2)),
    "class": (Thing, "make", lambda o: o.make()),
    "property": (Thing, "size", lambda o: o.size),
    "cached": (Thing, "cached", lambda o: (o.cached, vars(o).pop("cached"))),
    "partial": (Thing, "partial", lambda o: o.partial()),
    "attribute": (Thing, "function", lambda o: o.function(2)),
    "getitem": (Thing, "__getitem__", lambda o: o[2]),
    "call": (Thing, "__call__", lambda o: o(2)),
    "iter": (Thing, "__iter__", list),
    "slots": (Slotted, "method", lambda o: o.method()),
    "slot attribute": (Slotted, "function", lambda o: o.function(2)),
    "frozen": (Frozen, "method", lambda o: o.method()),
    "frozen attribute": (Frozen, "function", lambda o: o.function(2)),
    "unhashable": (Unhashable, "method", lambda o: o.method()),
    "from a built-in base": (Bag, "count", lambda o: o.count(1)),
}
each_case = pytest.mark.parametrize(("cls", "name", "use"), CASES.values(), ids=CASES)


def entries(target):
    owners = [target, *type(target).__mro__]
    return [{k: id(v) for k, v in getattr(o, "__dict__", {}).items()} for o in owners]


@each_case
def test_only_the_timed_instance_records_and_all_is_restored(cls, name, use):
    target, other = cls(), cls()
    expected, before = use(target), entries(target)
    recorder = time_method(target, name)
    assert [use(target), use(other), use(target)] == [expected] * 3
    assert entries(target)[0] == before[0]
    assert len(getattr(target, f"time_of_{name}")) == 2
    assert not hasattr(other, f"time_of_{name}")
    assert untime_method(target, name) is recorder
    use(target)
    assert counts(recorder) == {f"{cls.__name__}.{name}": 2}
    assert entries(target) == before
    assert not hasattr(target, f"time_of_{name}")


@each_case
def test_a_class_patch_records_every_instance(cls, name, use):
    target = cls()
    expected, before = use(target), entries(target)
    recorder = time_method_class(target, name)
    assert [use(target), use(cls())] == [expected] * 2
    assert len(getattr(cls, f"time_of_{name}")) == 2
    untime_method_class(cls, name)
    assert counts(recorder) == {f"{cls.__name__}.{name}": 2}
    assert entries(target) == before


def one_of_each():
    return [(cls(), name, use) for cls, name, use in CASES.values()]


@pytest.mark.parametrize("duplicate", ["pickle", "copy", "deepcopy"])
def test_copies_hold_nothing_of_ours_and_record_nothing(duplicate):
    twins = []
    with Recorder() as recorder:
        for target, name, use in one_of_each():
            expected = use(target)
            time_method(target, name, recorder=recorder)
            data = pickle.dumps(target)
            assert b"timepatch" not in data, name
            twin = pickle.loads(data) if duplicate == "pickle" else getattr(copy, duplicate)(target)
            assert use(twin) == expected, name
            twins.append(twin)
            untime_method(target, name)
    assert counts(recorder) == {}
    assert all(getattr(twin, "function", double) is double for twin in twins)


@pytest.mark.parametrize("first_to_stop", [0, 1])
def test_two_recorders_stop_in_any_order(first_to_stop):
    cases, recorders = one_of_each(), [Recorder(), Recorder()]
    before = [entries(target) for target, _, _ in cases]
    for recorder in recorders:
        for label, (target, name, _) in zip(CASES, cases, strict=True):
            time_method(target, name, recorder=recorder, label=label)
    first, second = recorders[first_to_stop], recorders[1 - first_to_stop]
    with second:
        with first:
            for target, _, use in cases:
                use(target)
        for target, _, use in cases:
            use(target)
        assert len(cases[0][0].time_of_method) == 2
    assert (counts(first), counts(second)) == (dict.fromkeys(CASES, 1), dict.fromkeys(CASES, 2))
    assert [entries(target) for target, _, _ in cases] == before


def test_a_timed_method_keeps_its_kind_and_description():
    def facts():
        return (
            inspect.signature(Thing().method),
            inspect.getfullargspec(Thing.method),
            inspect.getsource(Thing.method),
            (Thing.method.__doc__, Thing.method.__qualname__, Thing.method.__defaults__),
            inspect.ismethod(Thing().method),
            inspect.ismethod(Thing.make),
            inspect.signature(Thing.static),
            [(a.name, a.kind) for a in inspect.classify_class_attrs(Thing) if a.name in names],
        )

    names = ("method", "static", "make", "size")
    before = facts()
    with Recorder() as recorder:
        for name in names:
            time_method_class(Thing, name, recorder=recorder)
        assert facts() == before
        assert pickle.loads(pickle.dumps(Thing.static))(1) == 1
        assert pickle.loads(pickle.dumps(Thing().method))() == 3


def test_a_timed_property_and_attribute_can_be_set_and_deleted():
    thing = Thing()
    with time_method(thing, "size") as recorder:
        time_method(thing, "function", recorder=recorder)
        thing.size, thing.function = 7, abs
        assert (thing.size, thing.function(-1)) == (7, 1)
        thing.function = thing.function
        assert vars(thing)["function"] is abs
        del thing.function
        assert not hasattr(thing, "function")
    assert counts(recorder) == {"Thing.size": 1, "Thing.function": 1}


def test_method_resolution_is_unchanged_in_a_diamond():
    class Left(Base):
        pass

    class Right(Base):
        def inherited(self):
            return "right"

    class Counting(list):
        def count(self, value):
            return -1

    with time_method_class(Left, "inherited") as recorder:
        time_method_class(Bag, "count", recorder=recorder)
        assert type("Both", (Left, Right), {})().inherited() == "right"
        assert type("Both", (Bag, Counting), {})().count(1) == -1
        Base().inherited()
        Left().inherited()
    assert counts(recorder)["Left.inherited"] == 1


def test_a_base_class_and_its_subclass_give_one_row_per_real_call():
    class Overriding(Base):
        def inherited(self):
            return super().inherited()

    with Recorder() as recorder:
        for cls in (Base, Thing, Overriding):
            time_method_class(cls, "inherited", recorder=recorder)
        for cls in (Base, Thing, Overriding):
            cls().inherited()
        assert len(Base.time_of_inherited) == 3
    assert counts(recorder) == {
        "Base.inherited": 2,
        "Thing.inherited": 1,
        "Overriding.inherited": 1,
    }


@pytest.mark.parametrize(
    ("module", "name", "argument"),
    [(sys.modules[__name__], "double", 2), (math, "sqrt", 4), (np.linalg, "det", np.eye(2))],
)
def test_functions_of_a_module(module, name, argument):
    original, before = getattr(module, name), dict(vars(module))
    recorder = time_method(module, name)
    assert getattr(module, name)(argument) == original(argument)
    assert len(getattr(module, f"time_of_{name}")) >= 1
    assert pickle.loads(pickle.dumps(getattr(module, name))) == original
    untime_method(module, name)
    assert set(counts(recorder)) == {f"{module.__name__}.{name}"}
    assert vars(module).keys() == before.keys()
    assert getattr(module, name) is original


def test_a_function_keeps_its_identity_signature_and_closure():
    total = 0

    def add(a, /, b=1, *rest, c, d=4, **more):
        nonlocal total
        total += a + b + sum(rest) + c + d + sum(more.values())
        return total

    code, facts = add.__code__, (inspect.signature(add), inspect.getsource(add))
    with time_method(add, "__call__") as recorder:
        assert add(1, 2, 3, c=4, a=5) == total == 19
        assert (inspect.signature(add), inspect.getsource(add)) == facts
        assert b"timepatch" not in cloudpickle.dumps(add)
        with pytest.raises(TypeError, match=r"add\(\) missing 1 required keyword-only"):
            add(1)
    assert add.__code__ is code
    assert counts(recorder) == {"add": 1}


def test_a_class_pickled_by_value_holds_nothing_of_ours():
    class Local:
        def __init__(self):
            self.function = abs

        def method(self):
            return 1

    target = Local()
    with time_method(target, "method") as recorder:
        time_method(target, "function", recorder=recorder)
        assert b"timepatch" not in cloudpickle.dumps(target)
        target.method()
    assert counts(recorder) == {"Local.method": 1}


def test_an_attribute_of_a_plain_namespace():
    space = types.SimpleNamespace(function=double)
    with time_method(space, "function") as recorder:
        assert space.function(2) == 4
        assert b"timepatch" not in pickle.dumps(space)
    assert space.function is double
    assert len(rows(recorder)) == 1


def test_an_attribute_that_getattr_serves():
    class Forwarding:
        def __getattr__(self, name):
            return getattr(Thing(), name)

    target = Forwarding()
    with time_method(target, "method") as recorder:
        assert target.method() == Forwarding().method() == 3
    assert len(rows(recorder)) == 1


def test_another_librarys_wrapper_is_kept_and_ours_goes_quiet():
    original = vars(Thing)["method"]
    recorder = time_method_class(Thing, "method")
    ours = Thing.method
    with mock.patch.object(Thing, "method", lambda self: ours(self) + 100):
        untime_method_class(Thing, "method")
        assert Thing().method() == 103
    Thing().method()
    assert vars(Thing)["method"] is original
    assert counts(recorder) == {}


def test_we_step_out_from_under_a_wrapt_wrapper():
    original = vars(Thing)["method"]
    recorder = time_method_class(Thing, "method")
    theirs = wrapt.wrap_function_wrapper(Thing, "method", lambda f, _, a, k: f(*a, **k) + 100)
    recorder.stop()
    assert Thing().method() == 103
    wrapt.unwrap_object(Thing, "method", theirs)
    assert vars(Thing)["method"] is original


def test_references_kept_from_while_it_was_timed_record_nothing():
    thing = Thing()
    with Recorder() as recorder:
        for name in ("method", "function"):
            time_method(thing, name, recorder=recorder)
        method, function = thing.method, thing.function
        for name in ("method", "function"):
            untime_method(thing, name)
        assert (method(), function(1)) == (3, 2)
    assert counts(recorder) == {}


def test_a_timed_object_can_die_and_its_id_be_reused():
    thing = Thing()
    with time_method(thing, "method") as recorder:
        alive = weakref.ref(thing)
        del thing
        assert alive() is None
        for newcomer in [Thing() for _ in range(100)]:
            newcomer.method()
    assert counts(recorder) == {}


def test_running_the_same_line_again_changes_nothing():
    thing = Thing()
    recorder = time_method(thing, "method")
    assert time_method(thing, "method") is recorder
    thing.method()
    untime_method(thing, "method")
    assert len(rows(recorder)) == 1


def test_an_implicit_recorder_stops_with_its_last_method():
    thing = Thing()
    recorder = time_method(thing, "method")
    time_method(thing, "static", recorder=recorder)
    untime_method(thing, "method")
    thing.static(1)
    untime_method(thing, "static")
    assert counts(recorder) == {"Thing.static": 1}
    with pytest.raises(ValueError, match="has stopped"):
        time_method(thing, "method", recorder=recorder)


def test_untiming_undoes_the_newest():
    thing = Thing()
    older, newer = (time_method(thing, "method", label=label) for label in ("older", "newer"))
    assert untime_method(thing, "method") is newer
    assert untime_method(thing, "method") is older


def test_names_labels_and_stages():
    things = [Thing() for _ in range(3)]
    with Recorder() as recorder:
        time_method(things[0], "method", recorder=recorder)
        time_method(things[1], "method", recorder=recorder)
        time_method(things[2], "method", recorder=recorder, label="mine", stage="transform")
        for thing in things:
            thing.method()
    assert rows(recorder)[["name", "stage"]].to_numpy().tolist() == [
        ["Thing.method", "call"],
        ["Thing.method#2", "call"],
        ["mine", "transform"],
    ]


class Worker:
    def outer(self, depth=0):
        planted.spend(1)
        if depth:
            self.outer(depth - 1)
        with contextlib.suppress(KeyError):
            self.fail()

    def fail(self):
        planted.spend(2)
        raise KeyError("planted")

    def leaf(self):
        planted.spend(4)

    def produce(self):
        planted.spend(1)
        received = yield "a"
        self.leaf()
        try:
            yield received
        except ValueError:
            yield "caught"
        planted.spend(8)
        return "done"

    async def fetch(self, gate):
        planted.spend(1)
        await gate.wait()
        self.leaf()
        return "fetched"

    async def stream(self):
        for item in range(2):
            await asyncio.sleep(0)
            planted.spend(1)
            yield item

    def run(self, main):
        return asyncio.run(main)

    @contextlib.contextmanager
    def managed(self):
        yield "inside"


@contextlib.contextmanager
def timing(*names):
    worker = Worker()
    with Recorder() as recorder:
        for name in names:
            time_method(worker, name, recorder=recorder, label=name)
        yield worker, recorder


def test_calls_nest_recurse_and_raise(fake):
    with timing("outer", "fail") as (worker, recorder):
        worker.outer(1)
    table = rows(recorder)
    assert table["name"].tolist() == ["outer", "outer", "fail", "fail"]
    assert table["parent"].fillna(-1).tolist() == [-1, 0, 1, 0]
    assert table["duration"].tolist() == exactly([6, 3, 2, 2])
    assert table["self_time"].tolist() == exactly([1, 1, 2, 2])
    assert table["error"].astype(object).fillna("").tolist() == ["", "", "KeyError", "KeyError"]


def test_calls_in_different_threads_do_not_nest():
    together = threading.Barrier(4)

    class Meeting:
        def outer(self):
            together.wait()
            self.inner()

        def inner(self):
            together.wait()

    with time_method_class(Meeting, "outer") as recorder:
        time_method_class(Meeting, "inner", recorder=recorder)
        threads = [threading.Thread(target=Meeting().outer) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    table = rows(recorder).set_index("id")
    inner = table[table["name"] == "Meeting.inner"]
    assert table.loc[inner["parent"], "thread"].tolist() == inner["thread"].tolist()
    assert set(inner["thread"]) == {thread.ident for thread in threads}
    assert table.loc[table["name"] == "Meeting.outer", "parent"].isna().all()


def test_no_row_is_lost_when_threads_race_with_a_reader():
    thing = Thing()
    with time_method(thing, "method") as recorder:
        work = lambda: [thing.method() for _ in range(30_000)]  # noqa: E731
        threads = [threading.Thread(target=work) for _ in range(3)]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            recorder.to_dataframe()
    assert len(rows(recorder)) == 90_000


def test_a_generator_is_timed_while_it_runs(fake):
    with timing("produce", "leaf") as (worker, recorder):
        assert inspect.isgeneratorfunction(worker.produce)
        generator = worker.produce()
        planted.spend(100)
        assert next(generator) == "a"
        worker.leaf()
        assert generator.send("b") == "b"
        assert generator.throw(ValueError()) == "caught"
        with pytest.raises(StopIteration, match="done"):
            next(generator)
    items = rows(recorder, name="produce")
    assert items["duration"].tolist() == exactly([1, 4, 8])
    assert items["self_time"].tolist() == exactly([1, 0, 8])
    assert rows(recorder, name="leaf")["parent"].fillna(-1).tolist() == [-1, items["id"].iloc[1]]


def test_closing_a_timed_generator_runs_its_cleanup():
    class Holder:
        def items(self):
            try:
                yield 1
            finally:
                closed.append(True)

    closed = []
    with time_method_class(Holder, "items"):
        generator = Holder().items()
        next(generator)
        generator.close()
        assert closed == [True]


def test_an_object_that_is_its_own_iterator_stays_so(fake):
    class Countdown:
        left = 2

        def __iter__(self):
            return self

        def __next__(self):
            if not self.left:
                raise StopIteration
            self.left -= 1
            planted.spend(1)
            return self.left

    countdown = Countdown()
    with time_method(countdown, "__iter__") as recorder:
        assert iter(countdown) is countdown
        assert list(countdown) == [1, 0]
    assert rows(recorder)["duration"].tolist() == exactly([1, 1])


def test_interleaved_coroutines_keep_their_own_children(fake):
    async def main():
        gate = asyncio.Event()
        made = [worker.fetch(gate) for _ in range(2)]
        planted.spend(100)
        tasks = [asyncio.ensure_future(coroutine) for coroutine in made]
        await asyncio.sleep(0)
        gate.set()
        return await asyncio.gather(*tasks)

    with timing("fetch", "leaf", "run") as (worker, recorder):
        assert inspect.iscoroutinefunction(worker.fetch)
        assert worker.run(main()) == ["fetched"] * 2
    fetches = rows(recorder, name="fetch")
    assert fetches["duration"].tolist() == exactly([6, 9])
    assert fetches["self_time"].tolist() == exactly([2, 5])
    assert rows(recorder, name="leaf")["parent"].tolist() == fetches["id"].tolist()
    assert rows(recorder, name="run")["self_time"].tolist() == exactly([100])


def test_a_cancelled_coroutine_says_so():
    async def main():
        task = asyncio.ensure_future(worker.fetch(asyncio.Event()))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

    with mock.patch.object(planted, "spend"), timing("fetch") as (worker, recorder):
        asyncio.run(main())
    assert rows(recorder)["error"].tolist() == ["CancelledError"]


def test_an_async_generator_gives_a_row_per_item(fake):
    async def main():
        return [item async for item in worker.stream()]

    with timing("stream") as (worker, recorder):
        assert asyncio.run(main()) == [0, 1]
    assert rows(recorder)["duration"].tolist() == exactly([1, 1])


def test_a_context_manager_made_from_a_generator_still_works():
    with timing("managed") as (worker, recorder), worker.managed() as value:
        assert value == "inside"
    assert counts(recorder) == {"managed": 1}


@pytest.mark.parametrize(
    ("target", "name", "options", "error", "message"),
    [
        (Thing(), "metod", {}, AttributeError, "this Thing has no .*did you mean 'method'"),
        (math, "sqr", {}, AttributeError, "module math.*did you mean 'sqrt'"),
        ([], "append", {}, TypeError, "list is a built-in type"),
        (dict, "get", {}, TypeError, "dict is a built-in type"),
        (np.zeros(1), "sum", {}, TypeError, "ndarray is a built-in type"),
        (builtins, "len", {}, TypeError, "timing it would call it"),
        (math, "pi", {}, TypeError, "float, is not callable"),
        (planted, "Net", {}, TypeError, "it is a class"),
        (Thing(), Thing.method, {}, TypeError, "must be a string"),
        (Thing(), "method", {"stage": "fwd"}, ValueError, "no stage 'fwd'"),
        (Thing(), "method", {"label": 3}, TypeError, "label must be"),
        (Thing(), "method", {"recorder": []}, TypeError, "must be a timepatch.Recorder"),
    ],
)
def test_bad_input_says_why(target, name, options, error, message):
    with pytest.raises(error, match=message):
        time_method(target, name, **options)


def test_untiming_what_is_not_timed_says_what_to_do():
    thing = Thing()
    with pytest.raises(ValueError, match=r"'method' of this Thing is not timed; call time_method"):
        untime_method(thing, "method")
    with time_method_class(thing, "method"), pytest.raises(ValueError, match="untime_method_class"):
        untime_method(thing, "method")


def test_an_exception_passes_through_unchanged():
    raised = KeyboardInterrupt()

    def interrupt():
        raise raised

    with pytest.raises(KeyboardInterrupt) as caught, time_method(interrupt, "__call__") as recorder:
        interrupt()
    assert caught.value is raised
    assert caught.value.__context__ is None
    assert rows(recorder)["error"].tolist() == ["KeyboardInterrupt"]


def test_a_recorder_that_nobody_holds_stops():
    before = dict(vars(Thing))
    profile({"transform": Thing()})
    gc.collect()
    assert dict(vars(Thing)) == before


def test_a_timed_attribute_is_iterable_only_if_its_value_is():
    thing = Thing()
    with time_method(thing, "function"):
        assert not isinstance(thing.function, Iterable)
        thing.function = Thing()
        assert list(thing.function) == [1]
