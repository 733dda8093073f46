"""Hand out a run's calls a bounded slice at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from timepatch._tables.arrays import Flags, Integers, as_floats, inherited, positions

# Enough that the fixed cost of a slice is small, and few enough to take some tens of megabytes.
SLICE_ROWS = 1 << 16

# Each time it is called, it gives all the calls in the table's order, in slices of bounded size.
CallSlices = Callable[[], Iterator[pd.DataFrame]]


def sliced(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    for first in range(0, len(table), SLICE_ROWS):
        yield table.iloc[first : first + SLICE_ROWS].reset_index(drop=True)


def stacked(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate column by column: `pd.concat` would expand unequal categories into strings."""
    tables = [table for table in tables if len(table)] or tables[:1]
    if len(tables) == 1:
        return tables[0]
    columns: dict[str, Any] = {}
    for name in tables[0].columns:
        pieces = [table[name] for table in tables]
        if isinstance(pieces[0].dtype, pd.CategoricalDtype):
            columns[name] = pd.api.types.union_categoricals(pieces, sort_categories=True)
        else:
            columns[name] = pd.concat(pieces, ignore_index=True)
    return pd.DataFrame(columns, copy=False)


def in_whole_steps(slices: Iterable[pd.DataFrame], steps: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Move the calls that belong with later ones into the next slice."""
    pending: pd.DataFrame | None = None
    for calls in slices:
        if calls.empty:
            continue
        if pending is not None and len(pending) + len(calls) > SLICE_ROWS:
            held = _unfinished(pending, calls, steps)
            if held.sum() > SLICE_ROWS:
                held[:] = False
            if not held.all():
                yield pending[~held].reset_index(drop=True)
                pending = pending[held]
        pending = calls if pending is None else stacked([pending, calls])
    if pending is not None:
        yield pending


def _unfinished(calls: pd.DataFrame, following: pd.DataFrame, steps: pd.DataFrame) -> Flags:
    """Which calls share a step, or else an outermost call, with what may follow them."""
    rank, now = (as_floats(following[name])[0] for name in ("rank", "start"))
    open_steps = (as_floats(steps["rank"]) == rank) & (
        as_floats(steps["start"]) + as_floats(steps["duration"]) >= now
    )
    step = as_floats(calls["step"])
    in_open_step = np.isin(step, as_floats(steps["step"])[open_steps])

    parent = positions(as_floats(calls["id"]), as_floats(calls["parent"]))
    root: Integers = inherited(np.where(parent < 0, np.arange(len(calls)), -1), parent, -1)
    is_running = as_floats(calls["start"]) + as_floats(calls["duration"]) >= now
    held: Flags = np.where(np.isnan(step), is_running[root], in_open_step)
    held &= as_floats(calls["rank"]) == rank
    return held
