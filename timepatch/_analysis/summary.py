"""Per-name statistics, and each name's cost per batch."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from timepatch._analysis.calls import place_of, with_inner
from timepatch._analysis.loops import find_loops
from timepatch._recording.stages import STAGES
from timepatch._tables.arrays import Floats, Table, groups, numbered, total
from timepatch._tables.schema import INTEGER, SECONDS, TEXT, Recording, conform

KEYS = ["rank", "loader", "in_worker", "stage", "name"]
SUMMARY = {
    "rank": INTEGER,
    "loader": TEXT,
    "in_worker": "bool",
    "stage": TEXT,
    "name": TEXT,
    "calls": INTEGER,
    **dict.fromkeys(("total", "mean", "median", "p95", "max"), SECONDS),
    **dict.fromkeys(("per_batch", "self_per_batch", "device_per_batch"), SECONDS),
}
_PER_BATCH = {
    "per_batch": "duration",
    "self_per_batch": "self_time",
    "device_per_batch": "device_time",
}

_Key = tuple[Any, ...]  # a value for each of KEYS


@dataclass
class _Tally:
    """One name's durations, and its totals for the `_PER_BATCH` columns."""

    durations: list[Floats] = field(default_factory=list)
    in_batches: Floats = field(default_factory=lambda: np.full(len(_PER_BATCH), np.nan))
    first: float = np.inf  # the id of the first
    estimates: dict[str, float] = field(default_factory=dict)  # in place of what was seen

    def add(self, calls: Table) -> None:
        self.durations.append(calls["duration"])
        self.first = min(self.first, calls["id"][0])
        # Work between loops belongs to no batch, so it counts in `total` only.
        counted = calls.take(~np.isnan(calls["step"]) | ~np.isnan(calls["loader"]))
        for place, column in enumerate(_PER_BATCH.values()):
            if not np.isnan(counted[column]).all():
                before = np.nan_to_num(self.in_batches[place])
                self.in_batches[place] = before + total(counted[column])

    def row(self) -> dict[str, float]:
        durations = pd.Series(np.concatenate(self.durations))
        return {
            "first": self.first,
            "calls": len(durations),
            "total": durations.sum(),
            "mean": durations.mean(),
            "median": durations.median(),
            "p95": durations.quantile(0.95),
            "max": durations.max(),
            **dict(zip(_PER_BATCH, self.in_batches, strict=True)),
            **self.estimates,
        }


def summarise(recording: Recording) -> pd.DataFrame:
    """The calls as they were measured, with our own cost in them, as in `to_dataframe`.

    Where only some steps were detailed, counts and totals are estimates for all of them instead.
    """
    tallies: dict[_Key, _Tally] = defaultdict(_Tally)
    for table in recording.whole_step_slices():
        used = table[table["consumed"].fillna(True).astype(bool)]
        used = used.assign(in_worker=used["worker"].notna())
        calls = Table.of(used)
        for rows in groups(numbered(*(calls[key] for key in KEYS))).values():
            key = (used[column].iat[rows[0]] for column in KEYS)
            tally = tallies[tuple(None if pd.isna(part) else part for part in key)]
            tally.add(calls.take(rows))
    if not tallies:
        return conform({}, SUMMARY)
    if not recording.steps["detailed"].all() or len(recording.kernels):
        _estimate(recording, tallies)
    table = pd.DataFrame(
        [dict(zip(KEYS, key, strict=True)) | tally.row() for key, tally in tallies.items()]
    )
    table[list(_PER_BATCH)] /= _divisors(recording, table)
    table["order"] = table["stage"].astype(str).map(place_of)
    return conform(table.sort_values(["rank", "loader", "order", "first"]), SUMMARY)


def _estimate(recording: Recording, tallies: Mapping[_Key, _Tally]) -> None:
    """Scale what was timed in some steps to all of them, as the report does."""
    found: dict[_Key, Floats] = defaultdict(lambda: np.zeros(1 + len(_PER_BATCH)))
    for loop in find_loops(recording):
        calls, weights = loop.calls, loop.stands_for
        own = calls.table["self_time"] * weights
        whole = with_inner(own, calls.ran_in)
        on_device = with_inner(np.nan_to_num(calls.device_self) * weights, calls.ran_in)
        columns = np.column_stack([calls.count * weights, whole, own, on_device])
        loader, loaders = calls.table.codes("loader"), [*calls.table.labels("loader"), None]
        for rows in groups(numbered(loader, calls.in_worker, calls.stage, calls.name)).values():
            at = rows[0]
            where = loop.rank, loaders[loader[at]], bool(calls.in_worker[at])
            found[(*where, STAGES[calls.stage[at]], calls.names[calls.name[at]])] += np.nansum(
                columns[rows], axis=0
            )
    is_all_detailed = recording.steps["detailed"].all()
    for key in found.keys() & tallies.keys():
        tally, (count, *totals) = tallies[key], found[key]
        totals = np.where(np.isnan(tally.in_batches), np.nan, totals).tolist()
        if is_all_detailed:  # only the time on the device is known from just a few steps
            tally.in_batches[-1] = totals[-1]
        else:
            tally.in_batches = np.array(totals)
            tally.estimates = {"calls": round(count), "total": found[key][1]}


def _divisors(recording: Recording, table: pd.DataFrame) -> Floats:
    """For each row, its loader's consumed batches, or the steps that had no loader.

    Rows of workers count only the batches whose timings arrived.
    """
    steps, batches = recording.steps, recording.batches
    batches = batches[batches["consumed"].fillna(False).astype(bool)]
    loaderless = steps[steps["loader"].isna() & ~steps["thinned"].fillna(False).astype(bool)]

    @functools.cache
    def divisor(rank: int, loader: str | None, in_worker: bool) -> float:
        units = loaderless if loader is None else batches[batches["loader"] == loader]
        units = units[units["rank"] == rank]
        heard = units["fetch_time"].count() if in_worker and loader is not None else 0
        return heard or len(units) or np.nan

    rows = table[KEYS[:3]].itertuples(index=False)
    counts = [divisor(rank, None if pd.isna(name) else name, *rest) for rank, name, *rest in rows]
    return np.array(counts, dtype=float)[:, None]
