"""The tables of a recording: their columns, types and meaning.

Times are seconds since the rank's recorder started. What was not measured is missing, never 0.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from timepatch._recording.stages import STAGES

TEXT, INTEGER, SECONDS, FLAG = "category", "Int64", "float64", "boolean"

# A row per call, in order of start. A parent comes before its children.
CALLS = {
    "id": INTEGER,
    "parent": INTEGER,
    "name": TEXT,
    "stage": TEXT,
    "start": SECONDS,
    "duration": SECONDS,
    "self_time": SECONDS,
    "device": TEXT,
    "device_time": SECONDS,  # like duration, it includes the children's
    "step": INTEGER,
    "loader": TEXT,
    "epoch": INTEGER,
    "batch": INTEGER,
    "sample_index": INTEGER,
    "consumed": FLAG,
    "worker": INTEGER,
    "pid": INTEGER,
    "thread": INTEGER,
    "rank": INTEGER,
    "error": TEXT,
}

# What the thread that did some work spent on a core, and waiting for one.
_CPU = {
    "cpu_time": SECONDS,
    "process_cpu_time": SECONDS,  # every thread of that process, thread pools included
    "runqueue_time": SECONDS,  # Linux only
}

PUBLIC_BATCHES = {
    "rank": INTEGER,
    "loader": TEXT,
    "epoch": INTEGER,
    "batch": INTEGER,
    "worker": INTEGER,
    "samples": INTEGER,
    "fetch_time": SECONDS,  # with no workers, this lies inside wait_time
    "wait_time": SECONDS,
    "consumed": FLAG,
    "step": INTEGER,
}
BATCHES = {
    **PUBLIC_BATCHES,
    "fetch_start": SECONDS,
    "wait_start": SECONDS,
    "tensors": INTEGER,  # how many a worker had to hand over, and their size
    "bytes": INTEGER,
    **_CPU,
}

# A stage's column is the self time of the loop's thread during the step.
PUBLIC_STEPS = {
    "rank": INTEGER,
    "step": INTEGER,
    "loader": TEXT,
    "duration": SECONDS,
    **dict.fromkeys(STAGES, SECONDS),
    "other": SECONDS,
}
STEPS = {**PUBLIC_STEPS, "start": SECONDS, **_CPU}

# A row per pass over a loader. Neither iter_time nor shutdown_time is part of a batch's wait.
EPOCHS = {
    "rank": INTEGER,
    "loader": TEXT,
    "epoch": INTEGER,
    "start": SECONDS,  # when iter() was called; missing if that was before timing began
    "iter_time": SECONDS,
    "workers": INTEGER,
    "fresh_workers": FLAG,  # False where persistent workers were already running
    "exhausted": FLAG,
    "shutdown_start": SECONDS,
    "shutdown_time": SECONDS,
}


@dataclass(frozen=True, eq=False)
class Recording:
    """Everything that analysis and output may read. `environment` holds only JSON types."""

    calls: pd.DataFrame
    batches: pd.DataFrame
    steps: pd.DataFrame
    epochs: pd.DataFrame
    environment: dict[str, Any]


def conform(columns: Mapping[str, Any] | pd.DataFrame, schema: Mapping[str, str]) -> pd.DataFrame:
    """Give a table exactly the schema's columns and types. Absent columns become missing."""
    given = pd.DataFrame(columns, copy=False).reset_index(drop=True)
    return pd.DataFrame(
        {
            name: _typed(given[name] if name in given else _missing(given.index, dtype), dtype)
            for name, dtype in schema.items()
        },
        copy=False,
    )


def _missing(index: pd.Index[Any], dtype: str) -> pd.Series[Any]:
    return pd.Series(index=index, dtype=dtype)


def _typed(column: pd.Series[Any], dtype: str) -> pd.Series[Any]:
    column = column.astype(pd.api.types.pandas_dtype(dtype))
    if dtype != TEXT:
        return column
    # Sorted string categories, all in use: equal content then always has an equal type.
    codes = column.cat.codes.to_numpy()
    used = column.cat.categories[pd.unique(codes[codes >= 0])]
    return column.cat.set_categories(pd.Index(sorted(used), dtype=str))
