"""Join the recordings of a job's ranks. Ranks share no clock, so times stay as they are."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from timepatch._tables.schema import BATCHES, CALLS, EPOCHS, STEPS, TEXT, Recording, conform


def merge(sources: Sequence[tuple[str, Recording]]) -> Recording:
    """Merge recordings, each given with the name that an error should call it by."""
    environments = _environments_of_one_job(sources)
    parts = sorted((part for _, part in sources), key=lambda part: part.environment["rank"])
    environment = {
        **environments[min(environments)],
        "ranks": {str(rank): environments[rank] for rank in sorted(environments)},
    }
    if any(own.get("truncated") for own in environments.values()):
        environment["truncated"] = True
    return Recording(
        calls=_stack(list(_with_unique_ids(parts)), CALLS),
        batches=_stack([part.batches for part in parts], BATCHES),
        steps=_stack([part.steps for part in parts], STEPS),
        epochs=_stack([part.epochs for part in parts], EPOCHS),
        environment=environment,
    )


def _environments_of_one_job(
    sources: Sequence[tuple[str, Recording]],
) -> dict[int, dict[str, Any]]:
    first_name, first = sources[0]
    world_size = first.environment["world_size"]
    holders: dict[int, str] = {}
    environments: dict[int, dict[str, Any]] = {}
    for name, recording in sources:
        environment = recording.environment
        if environment["world_size"] != world_size:
            raise ValueError(
                f"{first_name} and {name} are not ranks of one job: their world sizes are "
                f"{world_size} and {environment['world_size']}"
            )
        for own in environment["ranks"].values() if "ranks" in environment else [environment]:
            rank = own["rank"]
            if rank in holders:
                raise ValueError(
                    f"{holders[rank]} and {name} both hold rank {rank}; give each rank of a job "
                    "once, and use compare for two runs"
                )
            holders[rank], environments[rank] = name, own
    return environments


def _with_unique_ids(parts: Sequence[Recording]) -> Iterator[pd.DataFrame]:
    offset = 0
    for part in parts:
        calls = part.calls.copy(deep=False)
        if not calls.empty:
            calls["id"] = calls["id"] + offset
            calls["parent"] = calls["parent"] + offset
            offset = int(calls["id"].max()) + 1
        yield calls


def _stack(tables: Sequence[pd.DataFrame], schema: Mapping[str, str]) -> pd.DataFrame:
    """Concatenate column by column: `pd.concat` would expand unequal categories into strings."""
    columns: dict[str, Any] = {}
    for name, dtype in schema.items():
        pieces = [table[name] for table in tables]
        if dtype == TEXT:
            columns[name] = pd.api.types.union_categoricals(pieces)
        else:
            columns[name] = pd.concat(pieces, ignore_index=True)
    stacked = conform(columns, schema)
    if stacked["rank"].is_monotonic_increasing:
        return stacked
    return stacked.sort_values("rank", kind="stable", ignore_index=True)
