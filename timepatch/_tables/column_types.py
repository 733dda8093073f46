"""Convert a table's columns to given types. Every table passes through here, often many times."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

_dtype_named = functools.cache(pd.api.types.pandas_dtype)
_NAMES_DTYPE = pd.Index([], dtype=str).dtype  # which depends on the version of pandas


def with_types(given: pd.DataFrame, types: Mapping[str, str]) -> pd.DataFrame:
    typed = {name: _typed(given[name], dtype) for name, dtype in types.items() if name in given}
    return assembled(typed, types, len(given))


def assembled(typed: Mapping[str, Any], types: Mapping[str, str], size: int) -> pd.DataFrame:
    """From columns that have their types already. Absent ones become missing."""
    nowhere = np.full(size, -1, np.int8)
    columns = {
        name: typed[name] if name in typed else _no_values(dtype).take(nowhere, allow_fill=True)
        for name, dtype in types.items()
    }
    return pd.DataFrame(columns, copy=False)


@functools.cache
def no_rows(*types: tuple[str, str]) -> pd.DataFrame:
    """It is shared, so copy it."""
    return with_types(pd.DataFrame(), dict(types))


@functools.cache
def _no_values(dtype: str) -> Any:
    return pd.Series(_typed(pd.Series(dtype=dtype), dtype)).array


def _typed(column: pd.Series[Any], dtype: str) -> pd.Series[Any] | pd.Categorical:
    if dtype != "category":
        wanted = _dtype_named(dtype)
        return column if column.dtype == wanted else column.astype(wanted)
    # Sorted string categories, all in use: equal content then always has an equal type.
    if isinstance(values := column.array, pd.Categorical) and _is_tidy(values):
        return values.copy()
    codes, used = pd.factorize(column)
    names = np.asarray(used, object).tolist()
    order = sorted(range(len(names)), key=names.__getitem__)
    new_codes = np.append(np.argsort(order), -1)  # the code of a missing value stays -1
    categories = pd.Index([names[code] for code in order], dtype=str)
    return pd.Categorical.from_codes(new_codes[codes], categories)


def _is_tidy(values: pd.Categorical) -> bool:
    names = values.categories
    if values.ordered or names.dtype != _NAMES_DTYPE or not names.is_monotonic_increasing:
        return False
    is_used = np.zeros(len(names) + 1, bool)  # the last is for missing values
    is_used[values.codes] = True
    return bool(is_used[:-1].all())
