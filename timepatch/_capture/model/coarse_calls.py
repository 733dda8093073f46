"""Time an outermost call in a coarse step: one row, and nothing inside it. This is a hot path."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from timepatch._capture.torch_internals import graph_task, is_compiling
from timepatch._recording import clock
from timepatch._recording.rows import NO_KEY, StepRule, pack

if TYPE_CHECKING:
    from timepatch._capture.model.layers import Layer, Layers, Running

Function = Callable[..., Any]


def call_coarsely(
    layers: Layers,
    inside: Running,
    layer: Layer,
    module: Any,
    args: Any,
    kwargs: Any,
    slow: Function,
) -> Any:
    """What `Layers.run` does in a coarse step, spelt out for a model in training and its loss."""
    session, (site, stage, _) = layers.session, layer
    steps, head = session.steps, layers.heads.get((site, True))
    modes, is_model = steps.modes, stage == "forward"
    if head is None or modes is None or modes.inference or inside.stage:
        return slow(module, *args, **kwargs)
    if not (torch.is_grad_enabled() and module.training) or graph_task() != -1:
        return slow(module, *args, **kwargs)
    if is_compiling() or steps.window or (is_model and (kwargs or session.thread.loading)):
        return slow(module, *args, **kwargs)
    if is_model:
        if steps.rule is StepRule.MODEL and not steps.loader_trains:  # it may end a step
            return slow(module, *args, **kwargs)
        steps.computed += 1
        modes.forward(site, module, args)
    start = clock.now()
    try:
        inside.skipping = True
        return module._call_impl(*args, **kwargs)
    except BaseException as error:
        head |= layers.failure(error)
        raise
    finally:
        inside.skipping = False
        session.journal.rows.extend(pack(head, start, clock.now(), NO_KEY, inside.thread))


def run_coarsely(
    layers: Layers, inside: Running, layer: Layer, head: int | None, call: Function, *inputs: Any
) -> Any:
    """An outermost call with nothing timed inside it. With no `head`, it gets no row."""
    journal, start = layers.session.journal, clock.now()
    try:
        inside.skipping = True
        result = call(*inputs[0], **inputs[1])
    except BaseException as error:
        head = None if head is None else head | layers.failure(error)
        raise
    finally:
        inside.skipping = False
        if head is not None:
            journal.write(head, start, clock.now())
    if (modes := layers.session.steps.modes) and modes.inference:
        modes.returned(layer.site, layer.stage)
    return result
