"""Follow the gradients of some backward passes, and count those that nothing used."""

from __future__ import annotations

import weakref
from bisect import bisect_right
from collections import Counter
from typing import Any, NamedTuple

import torch

from timepatch._capture.gradients.graph import GraphOutline
from timepatch._capture.gradients.parts import WastedPart, wasted_parts
from timepatch._capture.gradients.reads import Fates, watching_patch
from timepatch._capture.model.backward import Backward
from timepatch._capture.model.call_state import IGNORED
from timepatch._capture.model.layers import Layers
from timepatch._capture.model.optimizers import Optimizers
from timepatch._capture.model.ownership import NO_OWNER, WORD_BITS, Graph
from timepatch._capture.probe import Observer
from timepatch._capture.session import Session
from timepatch._capture.torch_internals import plain_tensors
from timepatch._capture.user_code import users_frames, users_location
from timepatch._faults import contained
from timepatch._patching.identity import IdentityMap
from timepatch._patching.interrupts import uninterrupted
from timepatch._patching.patches import Patch
from timepatch._recording.gradients import NO_OPTIMIZER, NOT_DETACHED, PASSED_THROUGH

# Backward passes of one window: so many are watched, out of every so many.
_WATCHED, _ROUND = 24, 1024
_MOST_CALLS = 5_000  # of models, in one watch
_MOST_KINDS = 64  # of waste; a job that keeps making new models has no end of them
_MOST_REMEMBERED = 100_000  # parameters

_Stack = tuple[str, ...]  # the user's lines that led to a backward pass, innermost first


class _ModelCall(NamedTuple):
    """An outermost call of a model, with gradients on."""

    site: int
    model: weakref.ref[Any]
    location: str | None


class _Pass(NamedTuple):
    """A backward pass whose gradients are being followed."""

    place: _Stack
    outline: GraphOutline
    fates: Fates
    updates: int  # before it


class _Kind(NamedTuple):
    """What some passes from one place did with these parameters' gradients."""

    place: _Stack
    cleared: frozenset[int]
    unread: frozenset[int]  # after an update, when the watch ended


class _Waste(NamedTuple):
    """A part whose gradients some passes wasted."""

    part: WastedPart
    call: _ModelCall


class Gradients(Observer):
    """Gives the environment its `wasted_gradients`. It does nothing between windows."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._layers, self._backward = session.probe(Layers), session.probe(Backward)
        self._untimed_optimizers: IdentityMap[bool] = IdentityMap()
        self._untimed_updates = self._passes_in_window = 0
        # Of the watch that is under way.
        self._patch: Patch | None = None
        self._keys: list[int] = []
        self._calls: list[_ModelCall] = []
        self._open: list[_Pass] = []
        # Of all watches.
        self._reached: Counter[int] = Counter()  # passes, by a model's site
        self._models_at: dict[_Stack, set[int]] = {}  # that the latest graph from there reached
        self._wasteful: set[_Stack] = set()
        self._begun, self._settled = Counter[_Stack](), Counter[_Stack]()
        self._times: Counter[_Kind] = Counter()
        self._wastes: dict[tuple[_Stack, frozenset[int]], list[_Waste]] = {}
        self._trained: set[int] = set()  # parameters that were seen in use

    def start(self) -> None:
        self.set_detail(True)  # a recording begins with a window

    def set_detail(self, detailed: bool) -> None:
        self._end_watch()
        self._passes_in_window = 0
        self._backward.on_pass = self._before_pass if detailed else None
        self._layers.on_model = self._note_call if detailed else None

    def before_stop(self) -> None:
        self._end_watch()

    def stop(self) -> None:
        self.set_detail(False)

    def new_optimizer(self, optimizer: Any) -> None:
        self._untimed_optimizers[optimizer] = True
        self._untimed_updates += 1

    def describe(self, environment: dict[str, Any]) -> None:
        found: dict[str, dict[str, Any]] = {}
        for kind, times in self._times.copy().items():
            # A pass whose gradients were followed to their end stands for others from its line.
            passes = times * self._begun[kind.place] / self._settled[kind.place]
            used_later = kind.unread & self._trained
            wastes = self._wastes[kind.place, kind.cleared | kind.unread]
            for waste in (one for one in wastes if not one.part.parameters & used_later):
                self._add(found, waste, kind.place, passes / self._reached[waste.call.site])
        if found:
            environment["wasted_gradients"] = found

    def _add(self, found: dict[str, Any], waste: _Waste, place: _Stack, of_passes: float) -> None:
        part, sites = waste.part, self.session.sites.all
        if not part.parameters & self._trained:
            reason = key = NO_OPTIMIZER
        else:
            reason = PASSED_THROUGH if part.is_passed_through else NOT_DETACHED
            key = " ".join([reason, *place])
        lines = {"forward": waste.call.location, "backward": place[0] if place else None}
        about = {"reason": reason, "model": sites[waste.call.site].name, **lines}
        entry = found.setdefault(key, {**about, "parts": {}, "layers": {}})
        entry["parts"][part.code] = part.size
        for site, share in part.shares.items():
            so_far = entry["layers"].get(sites[site].name, 0.0)
            entry["layers"][sites[site].name] = min(so_far + share * of_passes, 1.0)

    def _note_call(self, site: int, key: int, model: Any) -> None:
        if torch.is_grad_enabled() and len(self._keys) < _MOST_CALLS:
            self._calls.append(_ModelCall(site, weakref.ref(model), users_location()))
            self._keys.append(key)

    def _before_pass(self, roots: list[Any], *, computes_all: bool) -> None:
        number, step_range = self._passes_in_window % _ROUND, self.session.steps.range
        if step_range is not None and step_range.skipping:
            self._keys, self._calls = [], []
            return
        self._passes_in_window += 1
        if number < _WATCHED:
            with contained("follow gradients"), plain_tensors():
                self._review_open_passes()
                self._watch(roots, computes_all=computes_all)
        elif number == _WATCHED:
            self._end_watch()
            self._layers.on_model = None
        elif number == _ROUND - 1:
            self._layers.on_model = self._note_call

    def _review_open_passes(self) -> None:
        for one in self._open.copy():
            if not one.fates.unread:
                self._open.remove(one)
                self._settle(one)
            elif one is self._open[0] and self._may_be_abandoned(one):
                self._find_parts(one)  # now, while the user's variables can be seen
        if not self._open:
            self._lift_patch()

    def _watch(self, roots: list[Any], *, computes_all: bool) -> None:
        place = tuple(f"{one.f_code.co_filename}:{one.f_lineno}" for one in users_frames())
        self._begun[place] += 1
        # Where no gradient has been wasted, only the 2nd, 4th, 8th pass and so on are followed.
        is_healthy = self._settled[place] and place not in self._wasteful
        if not is_healthy or self._begun[place].bit_count() == 1:
            graph = self._layers.ownership.walk(roots, self._layers.ownership.main_tape)
            calls = filter(None, map(self._call_of, set(graph.owners)))
            self._models_at[place] = {call.site for call in calls}
            if computes_all and self._models_at[place]:
                self._follow(graph, place)
        self._reached.update(self._models_at[place])

    def _follow(self, graph: Graph, place: _Stack) -> None:
        if self._patch is None:
            with uninterrupted():
                self._patch = self.session.undo.keep(watching_patch().apply())
        if not (outline := GraphOutline(graph)).is_opaque:
            self._open.append(_Pass(place, outline, Fates(set(outline.parameters)), self._updates))

    def _lift_patch(self) -> None:
        if self._patch is not None:
            with uninterrupted():
                self.session.undo.run(self._patch)
                self._patch = None

    def _end_watch(self) -> None:
        passes, self._open = self._open, []
        self._lift_patch()
        for one in passes:
            one.fates.stop_waiting()
        with contained("follow gradients"), plain_tensors():
            if passes or self._wastes:
                self._note_optimizers()
            for one in passes:
                self._settle(one)
        self._keys, self._calls = [], []

    def _settle(self, one: _Pass) -> None:
        fates = one.fates
        if len(self._trained) < _MOST_REMEMBERED:
            self._trained |= one.outline.parameters - fates.cleared - fates.unread
        if fates.unread and not self._may_be_abandoned(one):
            return
        self._settled[one.place] += 1
        kind = _Kind(one.place, frozenset(fates.cleared), frozenset(fates.unread))
        wasted = kind.cleared | kind.unread
        # A pass of which nothing is used was skipped, or is a benchmark. An input's gradient may be
        # used unseen, as for an adversarial example.
        is_for_inputs = self._updates > 0 and one.outline.has_other_leaves
        if not wasted or (wasted == one.outline.parameters and not is_for_inputs):
            return
        if self._find_parts(one):
            self._times[kind] += 1
            self._wasteful.add(one.place)

    def _may_be_abandoned(self, one: _Pass) -> bool:
        """Otherwise its unread gradients are accumulating, for an update that is still to come."""
        return self._updates > one.updates and not one.fates.unread & self._trained

    def _find_parts(self, one: _Pass) -> list[_Waste]:
        """Those whose gradients have not been used. It searches once for all passes like this."""
        outline, wasted = one.outline, frozenset(one.fates.cleared | one.fates.unread)
        if (one.place, wasted) in self._wastes or len(self._wastes) >= _MOST_KINDS:
            return self._wastes.get((one.place, wasted), [])
        owners = sorted({owner for each in wasted for owner in outline.users_of(each)})
        calls: dict[int, _ModelCall] = {}  # each model's first
        for call in filter(None, map(self._call_of, owners)):
            calls.setdefault(call.site, call)
        passed_through, found = outline.in_needed_calls(wasted), []
        for call in calls.values():
            if (model := call.model()) is not None:
                name = self.session.sites.all[call.site].name
                parts = wasted_parts(model, name, wasted, passed_through, self._site_of)
                found += [_Waste(part, call) for part in parts]
        self._wastes[one.place, wasted] = found
        return found

    def _note_optimizers(self) -> None:
        timed = self.session.probe(Optimizers).known
        for optimizer, _ in (*timed.items(), *self._untimed_optimizers.items()):
            groups = getattr(optimizer, "__dict__", {}).get("param_groups", ())
            if len(self._trained) < _MOST_REMEMBERED:
                self._trained.update(id(one) for group in groups for one in group["params"])

    @property
    def _updates(self) -> int:
        return self.session.steps.updates + self._untimed_updates

    def _call_of(self, owner: int) -> _ModelCall | None:
        """The layers of a model's call have the keys that follow its own."""
        at = bisect_right(self._keys, owner >> WORD_BITS) if owner != NO_OWNER else 0
        return self._calls[at - 1] if at else None

    def _site_of(self, module: Any) -> int | None:
        layer = self._layers.known.get(module)
        return None if layer is None or layer is IGNORED else layer.site
