"""Find who holds the memory: weigh every variable now and then, and see which have gained.

Where the variables of the running functions don't explain a steady growth, those of all the user's
modules are weighed too, and every library's collections that have got longer.
"""

from __future__ import annotations

import collections
import linecache
import re
import sys
import time
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from timepatch._capture.memory.variables import (
    Variable,
    named,
    namespace_of,
    reachable,
    users_file_of,
)
from timepatch._capture.memory.weighing import (
    COLLECTIONS,
    LruCache,
    Scale,
    Weight,
    latest,
    length,
)
from timepatch._capture.torch_internals import plain_tensors
from timepatch._patching.lookup import is_a
from timepatch._recording import clock

_DEPTH = 4  # as in `trainer.task.metrics.history`
_EXPLAINS, _WORTH_NOTING = 0.5, 0.05  # of the growth
# A running sum of losses gains a node or more in each step. A graph that only varies gains none.
_LEAST_NODES_A_STEP = 0.5
_STEADY = 3  # a leak's pace stays within this factor, while a settling allocator slows down more
_WIDE_SPACING = 1000  # times the cost of the last such search
_MOST_NOTED = 3  # in one search
_GROWING_TYPES = {
    id(kind)
    for kind in (*COLLECTIONS, LruCache, collections.OrderedDict, collections.defaultdict)
    if kind is not tuple
}

_Key = tuple[str, str]  # the function in which a name is written, and that name
_Modules = dict[str, ModuleType]


class _Size(NamedTuple):
    """A variable, when it was last looked at."""

    step: int
    items: int | None
    weight: Weight | None


class _Gain(NamedTuple):
    """What a variable has gained in each step."""

    key: _Key
    variable: Variable
    weight: Weight
    items: float
    is_graph: bool

    @property
    def keeps_views(self) -> bool:
        return self.weight.unseen >= _EXPLAINS * self.weight.bytes > 0

    @property
    def graphs(self) -> bool:
        return self.weight.nodes >= _LEAST_NODES_A_STEP


class Holders:
    """Remembers only names and sizes between one search and the next."""

    def __init__(self) -> None:
        self._sizes: dict[_Key, _Size] = {}
        self._noted: set[_Key] = set()
        self._last: tuple[int, int, int] | None = None  # that search's step, in_use and free
        self._unexplained = 0.0  # bytes a step, at the last search
        self._wide_searches = self._wide_search_due = 0
        self.awaits_second_search = False  # the libraries' collections have only just been counted

    def search(
        self, frames: list[FrameType], step: int, in_use: int, free: int = 0
    ) -> list[tuple[str | None, dict[str, Any]]]:
        """What has grown since the last search, or has stopped: its line and its facts.

        `free` is the part of `in_use` that lies in holes of the heap, which nobody holds.
        """
        last_step, was_in_use, was_free = self._last or (step, in_use, free)
        self._last, steps = (step, in_use, free), max(step - last_step, 1)
        growth, in_holes = max(in_use - was_in_use, 0) / steps, max(free - was_free, 0) / steps
        variables = _distinct(_of_frames(frames, _DEPTH, into_layers=True))
        with plain_tensors():
            scale = Scale(one.value for one in variables.values())
            gains = self._gains(variables, scale, step)
            held = sum(max(one.weight.bytes, 0) for one in gains)
            is_explained = held + in_holes >= _EXPLAINS * growth
            before, self._unexplained = self._unexplained, 0.0 if is_explained else growth
            is_awaited, self.awaits_second_search = self.awaits_second_search, False
            if is_awaited or 0 < before / _STEADY <= self._unexplained <= before * _STEADY:
                gains += self._search_widely(variables, scale, step)
        gains.sort(key=lambda one: -one.weight.bytes)
        large = [one for one in gains if one.weight.bytes > _WORTH_NOTING * growth][:_MOST_NOTED]
        rest = gains[len(large) :]
        graphs = [one for one in rest if one.graphs and one.key not in self._noted][:1]
        # A graph that is too long to follow to its end only seems to have stopped.
        stopped = [one for one in rest if one.key in self._noted and not one.is_graph]
        self._noted |= {one.key for one in large + graphs}
        self._noted -= {one.key for one in stopped}
        return [(_guilty_line(one, frames), _facts(one)) for one in large + graphs + stopped]

    def _search_widely(self, running: dict[_Key, Variable], scale: Scale, step: int) -> list[_Gain]:
        """It takes a tenth of a second or more, so after the first two it is rare."""
        if self._wide_searches >= 2 and clock.now() < self._wide_search_due:
            return []
        since, known = time.thread_time_ns(), {id(one.value) for one in running.values()}
        (users, libraries), gains = _modules(), []
        for found in (_of_users(users), self._of_libraries(libraries, step)):
            variables = _distinct(found, known)
            known |= {id(one.value) for one in variables.values()}
            scale.renew_effort()  # or a large program would leave none for the libraries
            gains += self._gains(variables, scale, step)
        self._wide_searches += 1
        self.awaits_second_search = self._wide_searches == 1
        self._wide_search_due = clock.now() + _WIDE_SPACING * (time.thread_time_ns() - since)
        return gains

    def _gains(self, variables: dict[_Key, Variable], scale: Scale, step: int) -> list[_Gain]:
        gains = []
        for key, variable in variables.items():
            try:
                items, weight = length(variable.value), scale.weigh(variable.value)
            except RuntimeError:  # another thread is changing it
                continue
            old, self._sizes[key] = self._sizes.get(key), _Size(step, items, weight)
            if old is not None and step > old.step:
                gained, steps = Weight(), step - old.step
                gained.add(weight, 1 / steps)
                if old.weight is not None:
                    gained.add(old.weight, -1 / steps)
                else:  # only counted then, so its items are taken to be alike
                    gained.add(weight, -(old.items or 0) / (items or 1) / steps)
                more = max((items or 0) - (old.items or 0), 0) / steps
                gains.append(_Gain(key, variable, gained, more, weight.nodes > 0))
        return gains

    def _of_libraries(self, modules: _Modules, step: int) -> Iterator[tuple[_Key, Variable]]:
        for name, module in modules.items():
            for variable in _collections_of(name, module):
                key, items = ("", variable.name), length(variable.value) or 0
                old = self._sizes.setdefault(key, _Size(step, items, None))
                if items > (old.items or 0) or key in self._noted:
                    yield key, variable


def largest_variables(frames: list[FrameType], on_device: bool, count: int) -> dict[str, int]:
    """Their bytes on the device, or on the host."""
    variables = _distinct(_of_frames(frames, depth=2, into_layers=False)).values()
    sizes = collections.Counter[str]()
    with plain_tensors():
        scale = Scale((one.value for one in variables), on_device)
        for name, value, _ in variables:
            sizes[name] = max(sizes[name], round(scale.weigh(value).bytes))
    return dict(sizes.most_common(count))


def _of_frames(
    frames: list[FrameType], depth: int, *, into_layers: bool
) -> Iterator[tuple[_Key, Variable]]:
    for frame in frames:
        for variable in reachable(frame, depth, into_layers=into_layers):
            yield (frame.f_code.co_name, variable.name), variable


def _modules() -> tuple[_Modules, _Modules]:
    """The user's, and the libraries'."""
    users: _Modules = {}
    libraries: _Modules = {}
    for name, module in sys.modules.copy().items():
        if is_a(module, ModuleType) and not str(name).startswith("timepatch"):
            (users if users_file_of(module) else libraries)[name] = module
    return users, libraries


def _of_users(modules: _Modules) -> Iterator[tuple[_Key, Variable]]:
    for variable in named(modules, _DEPTH, into_layers=True):
        yield ("", variable.name), variable


def _distinct(
    found: Iterable[tuple[_Key, Variable]], known: Iterable[int] = ()
) -> dict[_Key, Variable]:
    """Each object once, under its first name. Modules and classes hold only what has a name."""
    variables, seen = {}, set(known)
    for key, variable in found:
        if id(variable.value) not in seen and not is_a(variable.value, (type, ModuleType)):
            seen.add(id(variable.value))
            variables[key] = variable
    return variables


def _collections_of(name: str, module: ModuleType) -> Iterator[Variable]:
    """Among a library module's globals, and the attributes of the classes that it defines."""
    spaces = {name: dict(namespace_of(module))}
    classes = [item for item in spaces[name].items() if issubclass(type(item[1]), type)]
    for key, kind in classes:
        if (space := namespace_of(kind)).get("__module__") == name:
            spaces[f"{name}.{key}"] = dict(space)
    for prefix, space in spaces.items():
        for key in [key for key, value in space.items() if id(type(value)) in _GROWING_TYPES]:
            if not str(key).startswith("__") and length(space[key]):
                yield Variable(f"{prefix}.{key}", space[key])


def _facts(gain: _Gain) -> dict[str, Any]:
    name, value, _ = gain.variable
    items = latest(value, 1) if is_a(value, COLLECTIONS) else []
    items = [pair[1] for pair in items] if is_a(value, dict) else items
    return {
        "name": name,
        "type": "lru_cache" if type(value) is LruCache else type(value).__name__,
        "graphs": gain.graphs,
        "bytes_per_step": gain.weight.bytes,
        "views_per_step": gain.weight.bytes - gain.weight.unseen if gain.keeps_views else None,
        "items_per_step": gain.items,
        "item_type": type(items[0]).__name__ if items else None,
    }


def _guilty_line(gain: _Gain, frames: list[FrameType]) -> str | None:
    """A cache's decorator, the line that makes a view, or the one that adds to the variable."""
    name, value, owner = gain.variable
    if type(value) is LruCache and type(function := value.__wrapped__) is FunctionType:
        home = users_file_of(function)
        return home and f"{home}:{function.__code__.co_firstlineno}"
    word = rf"\b{re.escape(name.rpartition('.')[2])}\b"
    adding = r"\+=|\.(append|appendleft|extend|insert|add|put|setdefault|update)\("
    pattern = rf"^[^#]*{word}((\[.*\])?\s*({adding}|=[^=].*{word})|\[.*\]\s*=[^=])"
    files = [users_file_of(owner), *(f.f_code.co_filename for f in frames)]
    for file in filter(None, files):
        if line := _only_line(pattern, file, frames):
            added = re.search(r"[(=]\s*(\w+)\)?\s*(#.*)?$", linecache.getline(file, line))
            sliced = gain.keeps_views and added and _only_line(rf"^\s*{added[1]} *=", file, frames)
            return f"{file}:{sliced or line}"
    return None


def _only_line(pattern: str, file: str, frames: list[FrameType]) -> int | None:
    """The only one that matches in the file, or else in its running functions."""
    lines, search = enumerate(linecache.getlines(file), 1), re.compile(pattern).search
    found = {number for number, text in lines if search(text)}
    if len(found) > 1:
        running = (frame.f_code for frame in frames if frame.f_code.co_filename == file)
        found &= {line for code in running for _, _, line in code.co_lines()}
    return found.pop() if len(found) == 1 else None
