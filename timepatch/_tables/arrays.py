"""The array helpers that building tables and analysing them share.

What is missing is NaN in an array of floats, and NONE in an array of integers, such as positions or
codes. Every helper here leaves out, or passes on, what is missing.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, overload

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Narrow = NDArray[np.signedinteger[Any]]  # positions or codes, in fewer bits to save memory
Flags = NDArray[np.bool_]
Numbers = Floats | Integers
Columns = dict[str, Integers]
NONE = -1
FOREVER = int(np.iinfo(np.int64).max)  # later than any moment

# A table of positions may have this many entries for each key that is stored or looked up.
_DENSE = 8


class Table:
    """A table as NumPy columns of floats, which are cheap to slice many times over.

    Text is its category's code. A column is made on first use, and kept only by the table that was
    asked for it, so the columns and rows that nobody reads take no memory.
    """

    def __init__(
        self, read: Callable[[str], Floats], labels: Callable[[str], list[str]], size: int
    ) -> None:
        self._read, self._labels, self._size = read, labels, size
        self._columns: dict[str, Floats] = {}

    @classmethod
    def of(cls, frame: pd.DataFrame) -> Table:
        return cls(
            lambda name: as_floats(frame[name]),
            lambda name: frame[name].cat.categories.tolist(),
            len(frame),
        )

    @classmethod
    def from_columns(cls, columns: Mapping[str, Floats], labels: Mapping[str, list[str]]) -> Table:
        return cls(columns.__getitem__, labels.__getitem__, len(next(iter(columns.values()))))

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, name: str) -> Floats:
        self._columns[name] = self._without_keeping(name)
        return self._columns[name]

    def codes(self, name: str) -> Integers:
        """The column as integers."""
        return np.fmax(self._without_keeping(name), NONE).astype(np.int64)

    def labels(self, name: str) -> list[str]:
        """What the codes of a text column stand for."""
        return self._labels(name)

    def text(self, name: str, row: int) -> str | None:
        """One value of a text column."""
        code = self[name][row]
        return None if np.isnan(code) else self.labels(name)[int(code)]

    def is_among(self, name: str, *texts: str | None) -> Flags:
        """Which rows have one of these in a text column. A missing value matches nothing."""
        chosen = np.zeros(len(self), dtype=bool)
        for code, label in enumerate(self.labels(name)):
            if label in texts:
                chosen |= self[name] == code
        return chosen

    def of_rank(self, rank: int) -> Table:
        return self.take(self.in_rank(rank))

    def in_rank(self, rank: int) -> Flags:
        """Which rows are this rank's. A row without a rank is rank 0's."""
        chosen: Flags = np.fmax(self["rank"], 0) == rank
        return chosen

    def take(self, rows: Integers | Flags) -> Table:
        chosen = np.flatnonzero(rows) if rows.dtype == bool else rows
        if len(chosen) == len(self) and (np.diff(chosen) == 1).all():
            return self
        return Table(lambda name: self._without_keeping(name)[chosen], self._labels, len(chosen))

    def replace(self, **columns: Floats) -> Table:
        """The same table with these columns in place of its own."""
        table = Table(self._without_keeping, self._labels, len(self))
        table._columns = columns
        return table

    def _without_keeping(self, name: str) -> Floats:
        return self._columns[name] if name in self._columns else self._read(name)


def as_floats(column: pd.Series[Any]) -> Floats:
    """Text is its category's code."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes = column.cat.codes.to_numpy()
        return np.where(codes < 0, np.nan, codes.astype(np.float64))
    return column.to_numpy(dtype=np.float64, na_value=np.nan)


def positions(keys: Numbers, wanted: Numbers) -> Integers:
    """Where each wanted whole number first stands among the keys, or NONE."""
    if not len(keys):
        return np.full(len(wanted), NONE)
    least, most = keys.min(), keys.max()
    if float(most) - float(least) < _DENSE * (len(keys) + len(wanted)):
        # Keys that lie close together index a table, which is many times faster than a search.
        places = np.full(int(most - least) + 1, NONE)
        places[(keys[::-1] - least).astype(np.int64)] = np.arange(len(keys))[::-1]
        inside = (wanted >= least) & (wanted <= most)
        offsets = (np.where(inside, wanted, least) - least).astype(np.int64)
        return np.where(inside, places[offsets], NONE)
    order = np.argsort(keys, kind="stable")
    found = order[np.searchsorted(keys[order], wanted).clip(max=len(keys) - 1)]
    return np.where(keys[found] == wanted, found, NONE)


def compact(column: NDArray[Any]) -> NDArray[Any]:
    """A column whose values are all alike takes no room, but can no longer be changed."""
    is_constant = len(column) and (column == column[0]).all()
    return np.broadcast_to(column[0], len(column)) if is_constant else column


def numbered(*columns: Numbers | Flags) -> Integers:
    """A number from 0 for each distinct row of these columns. Missing values are alike."""
    numbers = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        codes, values = pd.factorize(column, use_na_sentinel=False)
        if len(values) > 1:
            numbers = pd.factorize(numbers * len(values) + codes)[0].astype(np.int64, copy=False)
    return numbers


def groups(keys: NDArray[np.integer[Any]]) -> dict[int, Integers]:
    """The rows of each distinct key, in their order."""
    order = np.argsort(keys, kind="stable")
    cuts = np.flatnonzero(np.diff(keys[order])) + 1
    return {int(keys[rows[0]]): rows for rows in np.split(order, cuts) if len(rows)}


@overload
def sums(keys: Integers, values: Floats, size: int) -> Floats: ...
@overload
def sums(keys: Integers, values: Integers | Flags, size: int) -> Integers: ...
def sums(keys: Integers, values: Numbers | Flags, size: int) -> Numbers:
    """The total of the known values for each key below `size`. The key NONE is left out."""
    if values.dtype.kind != "f":
        exact = np.zeros(size + 1, np.int64)
        np.add.at(exact, keys + 1, values.astype(np.int64, copy=False))
        return exact[1:]
    totals = np.bincount(keys + 1, values, size + 1)[1:].astype(np.float64)
    if np.isnan(totals).any():
        totals = np.bincount(keys + 1, np.nan_to_num(values), size + 1)[1:].astype(np.float64)
    return totals


def total(values: Floats) -> float:
    """The sum of what is known."""
    return float(np.nansum(values))


def mean(values: Floats) -> float:
    """The mean of what is known, or NaN."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else np.nan


def median(values: Floats) -> float:
    known = values[~np.isnan(values)]
    return float(np.median(known)) if len(known) else np.nan


def weighted_median(values: Floats, weights: Floats) -> float:
    """The median, if each known value were there as often as its weight says."""
    order = np.argsort(values, kind="stable")[: np.count_nonzero(~np.isnan(values))]
    if not len(order):
        return np.nan
    reached = np.cumsum(weights[order])
    middle = (
        np.searchsorted(reached, reached[-1] / 2),
        np.searchsorted(reached, reached[-1] / 2, "right"),
    )
    return float(values[order[np.minimum(middle, len(order) - 1)]].mean())


def ratio(part: float, whole: float) -> float:
    """NaN where the whole is nothing, so that no threshold is passed by accident."""
    return part / whole if whole > 0 else np.nan


def known(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def inherited(values: Integers, parent: Integers, missing: int) -> Integers:
    """Fill each missing value from the nearest ancestor that has one."""
    values, source = values.copy(), parent.copy()
    empty = np.flatnonzero((values == missing) & (source != NONE))
    while len(empty):
        above = source[empty]
        values[empty], source[empty] = values[above], source[above]
        empty = empty[(values[empty] == missing) & (source[empty] != NONE)]
    return values


def pick(values: Integers, position: Integers, missing: int = NONE) -> Integers:
    """`values[position]`, with `missing` where the position is NONE."""
    picked: Integers = np.append(values, np.int64(missing))[position]
    return picked


def pick_position(values: Integers, position: Integers) -> Narrow:
    """As `pick`, in half the room, for values that are positions themselves."""
    picked: Narrow = np.concatenate([values, [NONE]], dtype=np.int32)[position]
    return picked


def drained(chunks: list[Columns]) -> Columns:
    """The chunks joined. Each column is taken out of them, so that none is held twice."""
    return {name: np.concatenate([each.pop(name) for each in chunks]) for name in list(chunks[0])}


def fitting(time: float, room: float) -> float:
    """The factor, at most 1, by which a time fits into this room."""
    return max(room, 0.0) / time if time > max(room, 0.0) else 1.0
