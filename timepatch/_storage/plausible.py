"""Refuse values that no real run has, and that would mislead, stall or crash the analysis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from timepatch._recording.stages import STAGES
from timepatch._storage.layout import MAX_ROWS, Refused
from timepatch._tables.arrays import NONE, Integers, pick, positions
from timepatch._tables.schema import MAX_WORKERS, SECONDS

MAX_RANKS = 1_000_000  # several times the largest jobs that anyone runs
MAX_SECONDS = 10 * 365 * 86_400
MAX_COUNT = 2**53  # the analysis holds whole numbers in floats, which are exact up to here
_ROUNDING = 1e-6  # how far below zero a difference of two times may come out


class _Number(NamedTuple):
    """The range that a value must lie in."""

    least: float
    most: float
    whole: bool = True


# In these shapes, `str` as a key stands for any name. Other keys may be absent or null.
_COUNT, _WORKERS = _Number(0, MAX_COUNT), _Number(0, MAX_WORKERS)
_CORES = _Number(1e-3, 1_000_000, whole=False)
_MEAN_COUNT = _Number(1, MAX_COUNT, whole=False)
_ENVIRONMENT: dict[Any, Any] = {
    "rank": _Number(0, MAX_RANKS - 1),
    "world_size": _Number(0, MAX_RANKS),
    "machine": str,
    "versions": {},
    "cores": {"usable": _CORES},
    "threads": {"torch": _COUNT, "pools": {}, "variables": {}},
    "devices": {},
    "overhead": _Number(0, MAX_SECONDS, whole=False),
    "not_measured": {str: str},
    "variable_names": {str: str},
    "memory_limit": {"host": _COUNT, "host_source": str, "device": _COUNT},
    "memory_held": {str: {str: _COUNT}},
    "ended_by": dict.fromkeys(("name", "location"), str),
    "read_ahead": {str: _COUNT},
    "budget": dict.fromkeys(("share", "ledger"), _Number(0, MAX_COUNT, whole=False)),
    "padding": {str: {str: {str: _MEAN_COUNT}}},
    "generation": {
        str: {
            "location": str,
            "is_trained_on": _Number(0, 1),
            "totals": {str: _Number(0, MAX_COUNT, whole=False)},
        }
    },
    "unused_graphs": {"location": str},
    "matrix_product": {
        "rate": _Number(1, 1e30, whole=False),
        **dict.fromkeys(("device", "precision"), str),
        "threads": _COUNT,
    },
    "wasted_gradients": {
        str: {
            **dict.fromkeys(("reason", "model", "forward", "backward"), str),
            "parts": {str: _COUNT},
            "layers": {str: _Number(0, 1, whole=False)},
        }
    },
    "monitor": {
        **dict.fromkeys(("state", "whereabouts"), str),
        **dict.fromkeys(("memory", "steps", "missing_steps"), _COUNT),
        **dict.fromkeys(("seconds", "silence"), _Number(0, MAX_SECONDS, whole=False)),
        "stall": {
            **dict.fromkeys(("host", "location", "code", "doing", "inside", "sample"), str),
            "quiet": _Number(0, MAX_SECONDS, whole=False),
            "collectives": {str: _COUNT},
        },
        "stepless_share": _Number(0, 1, whole=False),
        **dict.fromkeys(("damaged", "other_runs"), list),
    },
    "loaders": {
        str: {
            "num_workers": _WORKERS,
            "prefetch_factor": _COUNT,
            "batch_size": _COUNT,
            "batches_per_epoch": _Number(0, 2**64),  # an endless dataset may claim any length
            "shards": _COUNT,
            "in_memory": {str: _COUNT},
            "hazards": {str: str},
        }
    },
}

_LENGTHS = ("duration", "self_time", "fetch_time", "wait_time", "iter_time", "shutdown_time")
_RANGES: dict[str, _Number] = {
    **dict.fromkeys(
        (*_LENGTHS, *STAGES, "overhead", "total_time"), _Number(-_ROUNDING, MAX_SECONDS)
    ),
    **dict.fromkeys(("step", "epoch", "batch", "samples", "tensors", "bytes", "line"), _COUNT),
    # Ids have gaps where a dry run dropped calls, and between the ranks of a merged run.
    **dict.fromkeys(("id", "parent"), _Number(0, 2 * MAX_ROWS)),
    "worker": _Number(0, 1_000_000),  # every short-lived process of a pool gets a number
    "workers": _WORKERS,
}
_NEVER_MISSING = {
    "calls": ("id", "rank", "name", "stage", "start", "duration"),
    "steps": ("rank", "step", "start", "duration"),
    "batches": ("rank",),
    "epochs": ("rank",),
    "lines": ("rank", "step", "file", "line"),
    "exchanges": ("rank", "step", "name", "group", "start", "duration"),
}


def checked_ranks(environment: Any) -> list[int]:
    """Check the environment, and return the ranks that the file says it holds."""
    _check_shape(environment, {"ranks": {str: {}}}, "environment")
    ranks = environment.get("ranks", {str(environment.get("rank")): environment})
    for own in (environment, *(ranks or {}).values()):
        _check_shape(own, _ENVIRONMENT, "environment")
        if own.get("rank") is None or own.get("world_size") is None:
            raise Refused("is damaged: its environment has no rank or no world_size")
    if not ranks or any(name != str(own["rank"]) for name, own in ranks.items()):
        raise Refused("is damaged: its environment does not list its ranks by number")
    return [own["rank"] for own in ranks.values()]


def _check_shape(value: Any, shape: Any, name: str) -> None:
    if isinstance(shape, _Number):
        kinds = (int,) if shape.whole else (int, float)
        fits = type(value) in kinds and shape.least <= value <= shape.most
    else:
        fits = isinstance(value, shape if shape in (str, list) else dict)
    if not fits:
        raise Refused(f"is damaged: its {name} is {value!a:.40}, which no real run has")
    for key, inner in shape.items() if isinstance(shape, dict) else ():
        if key is str:
            for each in value.values():
                _check_shape(each, inner, f"entry in {name}")
        elif value.get(key) is not None:
            _check_shape(value[key], inner, key)


def check_rows(
    table: pd.DataFrame, name: str, columns: Mapping[str, str], ranks: Sequence[int]
) -> None:
    if not len(table):
        return
    for column in _NEVER_MISSING.get(name, ()):
        if table[column].isna().any():
            raise Refused(f"is damaged: some of its {name} have no {column}")
    for column, dtype in columns.items():
        usual = _Number(-MAX_SECONDS, MAX_SECONDS) if dtype == SECONDS else None
        allowed = _RANGES.get(column, usual)
        if allowed is None:
            continue
        values = table[column].to_numpy(np.float64, na_value=np.nan)
        wrong = values[(values < allowed.least) | (values > allowed.most)]
        if len(wrong):
            raise Refused(
                f"is damaged: among its {name}, {column} is {wrong[0]:g}, which no real run has"
            )
    if not table["rank"].isin(ranks).all():
        raise Refused(f"is damaged: some of its {name} are of a rank that its environment lacks")
    if name == "steps" and not _rises(table["step"]) and table.duplicated(["rank", "step"]).any():
        raise Refused("is damaged: two of its steps have the same number")


def _rises(column: pd.Series[Any]) -> bool:
    """Far quicker to tell than whether any value comes twice."""
    return bool((np.diff(column.to_numpy(np.int64)) > 0).all())


def check_ancestry(ids: Integers, parents: Integers) -> None:
    if not pd.Index(ids).is_unique:
        raise Refused("is damaged: two of its calls have the same id")
    if (parents < ids).all():  # as in most runs; a circle needs a parent that comes later
        return
    above = positions(ids, parents)
    for _ in range(len(above).bit_length()):  # each round doubles the distance climbed
        above = pick(above, above)
    if (above != NONE).any():
        raise Refused("is damaged: one of its calls is inside itself")
