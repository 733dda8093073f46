"""Keep columns in as few bytes as their values need."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from timepatch._tables.arrays import Integers

MISSING = int(np.iinfo(np.int64).min)
_LONGEST_EXACT = 2**53 / 1e9  # seconds; beyond this a float no longer holds every nanosecond


class Packed:
    """Whole numbers, kept as their distance from the least. A constant column takes no room."""

    __slots__ = ("_codes", "_has_missing", "_zero")

    def __init__(self, values: NDArray[Any]) -> None:
        values = values.astype(np.int64, copy=False)
        is_known = values != MISSING
        self._has_missing = not is_known.all()
        least, most = 1, 0
        if is_known.any():
            most = int(values.max())
            least = int(values.min(where=is_known, initial=most))
        self._zero = least - self._has_missing  # where some are missing, code 0 stands for them
        largest = max(most - self._zero, 0)
        self._codes: NDArray[Any]
        if largest == 0:
            self._codes = np.broadcast_to(np.uint8(0), len(values))
        elif largest < 2**32:
            self._codes = np.zeros(len(values), np.min_scalar_type(largest))
            np.subtract(values, self._zero, out=self._codes, where=is_known, casting="unsafe")
        else:
            self._codes, self._zero, self._has_missing = values.copy(), 0, False

    def __len__(self) -> int:
        return len(self._codes)

    def __getitem__(self, rows: slice | Integers) -> Integers:
        codes = self._codes[rows]
        values: Integers = codes.astype(np.int64) + self._zero
        if self._has_missing:
            values[codes == 0] = MISSING
        return values


class PackedTable:
    """A table with the schema's types, which gives back exactly what it was given."""

    def __init__(self, table: pd.DataFrame) -> None:
        self._columns = {name: _packed(table[name]) for name in table.columns}

    def unpacked(self) -> pd.DataFrame:
        return pd.DataFrame({name: unpack() for name, unpack in self._columns.items()}, copy=False)


def as_integers(values: Integers, missing: int = MISSING) -> Any:
    return pd.arrays.IntegerArray(values, values == missing)


def as_flags(values: Integers, missing: int = MISSING) -> Any:
    return pd.arrays.BooleanArray(values == 1, values == missing)


def as_seconds(nanoseconds: Integers, missing: int = MISSING) -> Any:
    return np.where(nanoseconds == missing, np.nan, nanoseconds / 1e9)


def _packed(column: pd.Series[Any]) -> Callable[[], Any]:
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        codes = Packed(column.cat.codes.to_numpy())
        return lambda: pd.Categorical.from_codes(codes[:], dtype=dtype, validate=False)
    if dtype.kind != "f":
        numbers = Packed(column.astype("Int64").to_numpy(np.int64, na_value=MISSING))
        return lambda: as_flags(numbers[:]) if dtype.kind == "b" else as_integers(numbers[:])
    seconds = column.to_numpy()
    fits = np.abs(seconds) < _LONGEST_EXACT
    whole = np.where(fits, np.rint(np.where(fits, seconds, 0) * 1e9).astype(np.int64), MISSING)
    if not np.array_equal(as_seconds(whole), seconds, equal_nan=True):
        return seconds.copy().copy
    nanoseconds = Packed(whole)
    return lambda: as_seconds(nanoseconds[:])
