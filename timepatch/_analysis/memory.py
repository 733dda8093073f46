"""The peak of a rank's memory, on the host and on its accelerator, and what it is made of."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from timepatch._tables.arrays import Floats, Table
from timepatch._tables.schema import Recording

PARTS = ("parameters", "gradients", "optimizer_state", "activations")
# For each place, the columns of the steps: what is in use as one ends, and its peak.
COLUMNS = {"host": ("memory", "peak_memory"), "device": ("device_memory", "device_peak_memory")}


@dataclass(frozen=True)
class MemoryUse:
    """Bytes in one place. None is what was not measured."""

    peak: int
    limit: int | None
    parts: dict[str, int]  # those of PARTS that were measured, each at its own largest
    largest_worker: int | None  # one worker's private memory, which is not part of the peak

    @property
    def rest(self) -> int | None:
        """None also where the parts exceed the peak: gradients grow as activations are freed."""
        left = self.peak - sum(self.parts.values())
        return left if self.parts and left >= 0 else None


def memory_use(recording: Recording, rank: int) -> dict[str, MemoryUse]:
    """By place, for those that were measured."""
    tables = map(Table.of, (recording.steps, recording.batches))
    steps, batches = (table.of_rank(rank) for table in tables)
    environment = recording.environment_of(rank)
    found = {}
    for place, columns in COLUMNS.items():
        if (peak := _largest(*(steps[column] for column in columns))) is not None:
            workers = _largest(batches["worker_memory"]) if place == "host" else None
            limit = memory_limit(recording, rank, place)
            found[place] = MemoryUse(peak, limit, _parts(environment, place), workers)
    return found


def memory_limit(recording: Recording, rank: int, place: str) -> int | None:
    limit: int | None = (recording.environment_of(rank).get("memory_limit") or {}).get(place)
    return limit


def _largest(*columns: Floats) -> int | None:
    return max((int(np.nanmax(one)) for one in columns if not np.isnan(one).all()), default=None)


def _parts(environment: dict[str, Any], place: str) -> dict[str, int]:
    """Nothing for a model on several accelerators, whose peak is not that of any one."""
    held = environment.get("memory_held") or {}
    here = [held[name] for name in held if name != "meta" and (name == "cpu") == (place == "host")]
    return {part: here[0][part] for part in PARTS if part in here[0]} if len(here) == 1 else {}
