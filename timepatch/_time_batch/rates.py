"""Add to a dry run what tells whether its speed is normal: FLOPs, and this machine's own rate."""

from __future__ import annotations

import copy
import dataclasses
import json
import traceback
from collections import UserDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from timepatch._capture.model.layers import Layers
from timepatch._capture.session import Session
from timepatch._capture.tensors import tensors_in
from timepatch._capture.torch_internals import plain_tensors
from timepatch._capture.user_code import is_users_file
from timepatch._faults import contained
from timepatch._recording.events import FLOP_COUNT
from timepatch._time_batch import matrix_product

if TYPE_CHECKING:
    from timepatch._tables.schema import Recording
    from timepatch._time_batch.flops import Counts


class Example:
    """The batch on which FLOPs are counted: the last of the warm-up, whose times are left out."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._counts: Counts | None = None
        self._failure: str | None = None
        self._counted_shapes: list[object] | None = None
        self._shapes: list[object] = []  # of each timed batch
        self._first_timed: Any = None
        self._layers: dict[int, tuple[Any, str]] = {}  # by id, each with its name

    def warm_up(self, step: Callable[[Any], object], batch: Any) -> None:
        """Take this step under the counter, or without it if it can't run so."""
        from timepatch._time_batch.flops import count_flops

        try:
            self._counted_shapes = _shapes_of(batch)
            self._counts = count_flops(lambda: step(_own_containers(batch)), self._name_of)
            return
        except Exception as error:
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            if is_users_file(frame.f_code.co_filename):  # their own, which may not come again
                raise
            self._failure = type(error).__name__
        step(batch)

    def before_timed_step(self, batch: Any) -> None:
        with contained("keep a batch for counting FLOPs"):
            if not self._shapes:
                self._first_timed = _own_containers(batch)
            self._shapes.append(_shapes_of(batch))

    def note_layers(self) -> None:
        """While the recorder runs, which forgets them when it stops."""
        for module, _ in self._session.probe(Layers).known.items():
            self._name_of(module)

    def count_again_if_unlike(self, step: Callable[[Any], object]) -> None:
        """A rate needs a count of a batch that was timed. Without one, this takes another step."""
        from timepatch._time_batch.flops import count_flops

        if self._failure is None and self._shapes and self._counted_shapes not in self._shapes:
            try:
                self._counts = count_flops(lambda: step(self._first_timed), self._name_of)
                self._counted_shapes = _shapes_of(self._first_timed)
            except Exception as error:
                self._failure = type(error).__name__

    def with_flops(self, recording: Recording) -> Recording:
        """Where the step could not run under the counter, a note says why."""
        if self._counts is not None:
            with contained("add the FLOPs"):
                return self._counted(recording, self._counts)
        elif self._failure is not None:
            why = f"the step in which they were counted raised {self._failure}"
            missing = {**recording.environment.get("not_measured", {}), "FLOPs": why}
            environment = {**recording.environment, "not_measured": missing}
            return _replaced(recording, environment=environment)
        return recording

    def _name_of(self, module: Any) -> str | None:
        layer = self._session.probe(Layers).known.get(module)
        if layer is not None and layer.stage == "forward":
            self._layers[id(module)] = module, self._session.sites.all[layer.site].name
        return self._layers.get(id(module), (None, None))[1]

    def _counted(self, recording: Recording, counts: Counts) -> Recording:
        import pandas as pd

        from timepatch._tables import schema

        if not counts.kinds and not counts.unknown:
            return recording
        # Where batches differ in size, the count holds only for the steps whose batch was alike.
        steps = zip(recording.steps["step"].tolist(), self._shapes, strict=False)
        facts: dict[str, Any] = {
            "steps": [number for number, shapes in steps if shapes == self._counted_shapes],
            "backward": counts.backward,
            "unknown": counts.unknown,
        }
        for (device, dtype, is_convolution), _ in counts.kinds.most_common(1):
            best = matrix_product.measure(device, dtype, as_convolution=is_convolution)
            facts |= {"matrix_product": best.rate, "precision": best.precision}
            threads = torch.get_num_threads() if device.type == "cpu" else None
            facts |= {"device": str(device), "threads": threads}

        known = {name: n for name, n in counts.forward.items() if n and name not in counts.unknown}
        flops = [known.get(name) for name in recording.layers["name"]]
        event = {"rank": recording.environment["rank"], "kind": FLOP_COUNT, "duration": 0.0}
        event |= {"start": recording.steps["start"].max(), "detail": json.dumps(facts)}
        events = pd.DataFrame([*recording.events.to_dict("records"), event])
        return _replaced(
            recording,
            layers=recording.layers.assign(flops=pd.array(flops, "Int64")),
            events=schema.conform(events, schema.EVENTS),
        )


def _shapes_of(batch: Any) -> list[object]:
    with plain_tensors():
        return [one.is_nested or one.shape for one in tensors_in(batch)]


def _replaced(recording: Recording, **parts: Any) -> Recording:
    return dataclasses.replace(recording, calls=recording.call_slices, **parts)


def _own_containers(batch: Any) -> Any:
    """The same tensors, since a step may take things out of its batch, as by `pop("labels")`."""
    if type(batch) in (list, tuple):
        return type(batch)(map(_own_containers, batch))
    return copy.copy(batch) if isinstance(batch, (dict, UserDict)) else batch
