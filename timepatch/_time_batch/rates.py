"""Add to a dry run what tells whether its speed is normal: FLOPs, and this machine's own rate."""

from __future__ import annotations

import copy
import dataclasses
import json
from collections import UserDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from timepatch._capture.model.layers import Layers
from timepatch._capture.session import Session
from timepatch._capture.tensors import tensors_in
from timepatch._capture.torch_internals import plain_tensors
from timepatch._faults import contained
from timepatch._recording.events import FLOP_COUNT
from timepatch._time_batch import matrix_product
from timepatch._time_batch.state import preserved

if TYPE_CHECKING:
    from timepatch._tables.schema import Recording


class Example:
    """The first timed batch, kept for one more step in which FLOPs are counted."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._batch: Any = None
        self._shapes: list[object] = []  # of each timed batch
        self._names: dict[int, str] = {}  # of the layers, by id
        self._layers: list[Any] = []  # which keeps those ids theirs

    def before_step(self, batch: Any) -> None:
        with contained("keep a batch for counting FLOPs"), plain_tensors():
            if not self._shapes:
                self._batch = _own_containers(batch)
            self._shapes.append([one.is_nested or one.shape for one in tensors_in(batch)])

    def note_layers(self) -> None:
        """While the recorder runs, which forgets them when it stops."""
        sites = self._session.sites.all
        for module, layer in self._session.probe(Layers).known.items():
            if layer.stage == "forward":
                self._layers.append(module)
                self._names[id(module)] = sites[layer.site].name

    def with_flops(self, recording: Recording, step: Callable[[Any], object]) -> Recording:
        """Where the step can't be run again under the counter, a note says why."""
        try:
            return self._counted(recording, step)
        except Exception as error:
            why = f"counting them in one more step raised {type(error).__name__}"
            missing = {**recording.environment.get("not_measured", {}), "FLOPs": why}
            environment = {**recording.environment, "not_measured": missing}
            return _replaced(recording, environment=environment)

    def _counted(self, recording: Recording, step: Callable[[Any], object]) -> Recording:
        import pandas as pd

        from timepatch._tables import schema
        from timepatch._time_batch.flops import count_flops

        with preserved() as state:  # of a model that no timed step used
            counts = count_flops(lambda: step(self._batch), self._names, state.remember)
        if not counts.kinds and not counts.unknown:
            return recording
        # Where batches differ in size, the count holds only for the steps whose batch was alike.
        steps = zip(recording.steps["step"].tolist(), self._shapes, strict=False)
        facts: dict[str, Any] = {
            "steps": [number for number, shapes in steps if shapes == self._shapes[0]],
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


def _replaced(recording: Recording, **parts: Any) -> Recording:
    return dataclasses.replace(recording, calls=recording.call_slices, **parts)


def _own_containers(batch: Any) -> Any:
    """The same tensors, since a step may take things out of its batch, as by `pop("labels")`."""
    if type(batch) in (list, tuple):
        return type(batch)(map(_own_containers, batch))
    return copy.copy(batch) if isinstance(batch, (dict, UserDict)) else batch
