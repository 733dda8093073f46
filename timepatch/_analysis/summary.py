"""Per-name statistics, and each name's cost per batch."""

from __future__ import annotations

import numpy as np
import pandas as pd

from timepatch._recording.stages import STAGES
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


def summarise(recording: Recording) -> pd.DataFrame:
    calls = recording.calls
    used = calls[[*KEYS[:2], *KEYS[3:], "duration", "self_time", "device_time"]].assign(
        in_worker=calls["worker"].notna(), in_step=calls["step"].notna()
    )
    unconsumed = ~calls["consumed"].fillna(True).astype(bool)
    if unconsumed.any():
        used = used[~unconsumed]
    if used.empty:
        return conform({}, SUMMARY)
    # Work between loops belongs to no batch, so it counts in `total` only.
    counted = used["in_step"] | used["loader"].notna()
    used = used.assign(
        per_batch=used["duration"].where(counted),
        self_per_batch=used["self_time"].where(counted),
        device_per_batch=used["device_time"].where(counted),
    )
    groups = used.groupby(KEYS, dropna=False, observed=True, sort=False)
    durations = groups["duration"]
    statistics = durations.agg(["size", "sum", "mean", "median", "max"])
    table = statistics.rename(columns={"size": "calls", "sum": "total"})
    table["p95"] = durations.quantile(0.95).to_numpy()
    shares = ["per_batch", "self_per_batch", "device_per_batch"]
    table = table.reset_index()
    table[shares] = groups[shares].sum(min_count=1).to_numpy() / _divisors(recording, table)
    order = table["stage"].astype(str).map(STAGES.index)
    table = table.assign(order=order).sort_values(["rank", "loader", "order"], kind="stable")
    return conform(table, SUMMARY)


def _divisors(recording: Recording, table: pd.DataFrame) -> np.ndarray:
    """For each row, its loader's consumed batches, or the steps that had no loader.

    Rows of workers count only the batches whose timings arrived.
    """
    batches, steps = recording.batches, recording.steps
    consumed = batches[batches["consumed"].fillna(False).astype(bool)]
    fetches = consumed.groupby(["rank", "loader"], observed=True)["fetch_time"]
    by_loader = {False: fetches.size().to_dict()}
    by_loader[True] = by_loader[False] | {key: n for key, n in fetches.count().items() if n}
    by_rank = steps[steps["loader"].isna()].groupby("rank").size().to_dict()
    counts = [
        by_rank.get(rank, np.nan)
        if pd.isna(loader)
        else by_loader[in_worker].get((rank, loader), np.nan)
        for rank, loader, in_worker in table[KEYS[:3]].itertuples(index=False)
    ]
    return np.array(counts, dtype=float)[:, None]
