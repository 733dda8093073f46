"""Time each backward pass, and share it out among the layers that made its nodes.

Hooks go on autograd nodes just before the pass. On one device the engine runs nodes newest first,
so a layer's consecutive nodes need one hook before them and one after. Where that order is not
certain, every node gets its own pair. Hooks hold no node and no tensor.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
from torch.compiler import is_compiling

from timepatch._faults import warn
from timepatch._probes import private
from timepatch._probes.device import DeviceTimer
from timepatch._probes.layers import Layers
from timepatch._probes.ownership import NO_OWNER, WORD_BITS, nodes_of
from timepatch._probes.session import Session
from timepatch._recording import clock
from timepatch._recording.rows import BACKWARD, DEVICE_SHIFT, NODE, SITE_MASK, Site, pack

_WORD_MASK = (1 << WORD_BITS) - 1


class Backward:
    def __init__(self, session: Session, layers: Layers, device: DeviceTimer) -> None:
        self.session, self.layers, self.device = session, layers, device
        self._passes = itertools.count()
        self._outer_pass = 0
        self._sites: dict[bool, int] = {}
        self._graphs_of_graphs = False

    def engage(self) -> None:
        session = self.session
        if not session.first_time(self) or private.need("backward passes") is None:
            return
        session.intercept(torch.autograd, "_engine_run_backward", self._run)
        numbering = private.need("backward time per layer")
        if numbering is not None:
            self.layers.next_node_number = numbering.next_node_number
            session.on_undo((self, "layers"), self._stop_following_layers)
        for accumulates, name in ((True, "backward"), (False, "grad")):
            self._sites[accumulates] = session.sites.add(Site(f"torch.autograd.{name}", "backward"))

    def _stop_following_layers(self) -> None:
        self.layers.next_node_number = None

    def _run(self, original: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        session, journal = self.session, self.session.journal
        if is_compiling() or self.layers.thread.running.muted or journal.closed_at is not None:
            return original(outputs, *args, **kwargs)
        nested = private.in_backward()  # as re-entrant checkpointing does: part of the outer pass
        if not nested:
            session.computed += 1
            self._outer_pass = next(self._passes) & SITE_MASK
        hooks = _Hooks(self, self._outer_pass)
        try:
            self._attach(hooks, outputs, args, kwargs, nested=nested)
            if nested:
                return original(outputs, *args, **kwargs)
            device, on_device = self.device.locate(outputs)
            head = self._sites[bool(kwargs.get("accumulate_grad", True))] | BACKWARD
            head |= journal.word(device or "") << DEVICE_SHIFT
            event = self.device.begin(device) if device and on_device else None
            start = clock.now()
            try:
                return original(outputs, *args, **kwargs)
            except BaseException as error:
                head |= journal.failure(error)
                raise
            finally:
                journal.write(head, start, clock.now(), hooks.pass_key)
                if device and event is not None:
                    self.device.end(device, event, start)
        finally:
            hooks.detach()

    def _attach(self, hooks: _Hooks, outputs: Any, args: Any, kwargs: Any, *, nested: bool) -> None:
        layers = self.layers
        if layers.next_node_number is None:
            return
        try:
            _, hooks.graph_is_kept, hooks.creates_graph, *inputs = args
            self._graphs_of_graphs |= hooks.creates_graph
            tape = layers.thread.running.tape if nested else layers.ownership.main_tape
            edges = [output.node for output in outputs if not isinstance(output, torch.Tensor)]
            owned = layers.ownership.in_running_order([*nodes_of(outputs), *edges], tape)
            partial = bool(inputs[0] if inputs else kwargs.get("inputs"))
            devices = {owner & _WORD_MASK for _, owner in owned if owner != NO_OWNER}
            in_doubt = self._graphs_of_graphs or layers.ownership.has_labels or len(devices) > 1
            hooks.attach(owned, each_node=partial or in_doubt)
        except Exception as error:
            self._stop_following_layers()
            warn(f"could not follow layers into backward ({error!r}); it is timed as a whole")


class _Hooks:
    """The hooks of one backward pass."""

    def __init__(self, probe: Backward, pass_key: int) -> None:
        self.probe, self.pass_key = probe, pass_key
        self.journal = probe.session.journal
        self.active = True
        self.graph_is_kept = self.creates_graph = False
        self._handles: list[Any] = []

    def attach(self, owned: list[tuple[Any, int]], *, each_node: bool) -> None:
        careful = self.creates_graph or self.probe.device.clock.in_use()
        kind, handles = _CarefulStretch if careful else _Stretch, self._handles
        stretch, current = None, NO_OWNER
        previous: Any = None
        for node, owner in [*owned, (None, NO_OWNER)]:
            if owner != current or each_node:
                if stretch is not None:
                    handles.append(previous.register_hook(stretch.end))
                stretch, current = None if owner == NO_OWNER else kind(self, owner), owner
                if stretch is not None:
                    handles.append(node.register_prehook(stretch.begin))  # type: ignore[union-attr]
            previous = node

    def detach(self) -> None:
        self.active = False
        if self.graph_is_kept:  # otherwise the hooks go with the graph
            for handle in self._handles:
                handle.remove()
        self._handles.clear()


class _Stretch:
    """Consecutive nodes of one layer call."""

    __slots__ = ("hooks", "owner", "start")

    def __init__(self, hooks: _Hooks, owner: int) -> None:
        self.hooks, self.owner, self.start = hooks, owner, 0

    def begin(self, gradients: Any) -> None:
        self.start = clock.now()

    def end(self, produced: Any, received: Any) -> None:
        end, hooks = clock.now(), self.hooks
        if self.start and hooks.active:
            head = hooks.pass_key | NODE | (self.owner & _WORD_MASK) << DEVICE_SHIFT
            hooks.journal.rows.extend(
                pack(head, self.start, end, self.owner >> WORD_BITS, get_ident())
            )


class _CarefulStretch(_Stretch):
    """Also reads the device's clock, and claims the nodes that a double backward makes."""

    __slots__ = ("device", "event", "first_node", "thread")

    def begin(self, gradients: Any) -> None:
        probe = self.hooks.probe
        if not self.hooks.active:
            return
        self.thread, self.event, self.first_node = get_ident(), None, None
        if self.hooks.creates_graph and probe.layers.next_node_number is not None:
            self.first_node = probe.layers.next_node_number()
            probe.layers.thread.running.tape.log(self.first_node, self.owner)
        # Taken here, where the engine has switched to the stream that the forward pass used.
        self.device, on_device = probe.device.locate(gradients)
        if self.device and on_device:
            self.event = probe.device.begin(self.device)
        self.start = clock.now()

    def end(self, produced: Any, received: Any) -> None:
        if not self.start or not self.hooks.active or self.thread != get_ident():
            return
        super().end(produced, received)
        probe = self.hooks.probe
        if self.device and self.event is not None:
            probe.device.end(self.device, self.event, self.start)
        if self.first_node is not None and probe.layers.next_node_number is not None:
            running, number = probe.layers.thread.running, probe.layers.next_node_number()
            running.tape.log(number, running.owner)
            made = range(self.first_node, number)
            probe.layers.ownership.label(running.tape, made, received, produced)
