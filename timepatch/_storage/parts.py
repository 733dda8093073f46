"""A part of a monitored run: the tables of some consecutive steps, as a zip of Parquet files."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from timepatch._storage import layout
from timepatch._storage.atomic import replacing
from timepatch._storage.reader import check_table
from timepatch._tables.arrays import Flags, Floats
from timepatch._tables.schema import CALLS, TABLES, TEXT

# By name. A table with no rows is left out, and so is a column with nothing in it.
Part = dict[str, pa.Table]
SCHEMAS: dict[str, Mapping[str, str]] = {"calls": CALLS, **TABLES}
_PART_NAME = re.compile(r"part-[0-9]+\.zip")
_BACKLOG = "backlog"  # in the tail of a run that goes on, beside the tables


def as_part(tables: Mapping[str, pd.DataFrame]) -> Part:
    return {name: _as_arrow(table, SCHEMAS[name]) for name, table in tables.items() if len(table)}


def _as_arrow(table: pd.DataFrame, schema: Mapping[str, str]) -> pa.Table:
    columns = {name: pa.array(table[name].array, from_pandas=True) for name in schema}
    return pa.table(
        {
            name: column.cast(layout.ARROW_TYPES[schema[name]])
            for name, column in columns.items()
            if column.null_count < len(column)
        }
    )


def concatenated(tables: Sequence[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="default")


def joined(parts: Sequence[Part]) -> Part:
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: concatenated([part[name] for part in parts if name in part]) for name in names}


def first_step(part: Part) -> int | None:
    return int(numbers(part["steps"], "step")[0]) if len(part.get("steps", ())) else None


def row_count(part: Part) -> int:
    return sum(map(len, part.values()))


def numbers(table: pa.Table, name: str) -> Floats:
    """A column as floats, with NaN for what is missing."""
    if name not in table.column_names:
        return np.full(len(table), np.nan)
    column: Floats = table[name].cast(pa.float64(), safe=False).to_numpy()
    return column


def is_among(table: pa.Table, name: str, texts: Collection[str]) -> Flags:
    """Which rows have one of these in a column of text."""
    found = [np.zeros(0, bool)]
    for chunk in table[name].chunks if name in table.column_names else ():
        wanted = np.array([*(text in texts for text in chunk.dictionary.to_pylist()), False])
        found.append(wanted[chunk.indices.fill_null(-1).to_numpy()])
    return np.concatenate(found) if len(found) > 1 else np.zeros(len(table), bool)


def with_column(table: pa.Table, name: str, values: Any, dtype: str) -> pa.Table:
    """NaN among the values becomes missing."""
    column = pa.array(values, from_pandas=True).cast(layout.ARROW_TYPES[dtype])
    rest = table.drop_columns([name]) if name in table.column_names else table
    return rest.append_column(name, column)


def write_part(path: Path, part: Part, backlog: bytes | None = None) -> None:
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        if backlog is not None:
            archive.writestr(_BACKLOG, backlog)
        for name, table in part.items():
            encodings = {column: _encoding(table[column]) for column in table.column_names}
            texts = [column for column in table.column_names if SCHEMAS[name][column] == TEXT]
            content = pa.BufferOutputStream()
            pq.write_table(
                table,
                content,
                compression="zstd",
                use_dictionary=texts,
                column_encoding={column: how for column, how in encodings.items() if how},
                write_statistics=False,
            )
            archive.writestr(f"{name}.parquet", content.getvalue().to_pybytes())


def _encoding(column: pa.ChunkedArray) -> str | None:
    if column.type == pa.int64():
        return "DELTA_BINARY_PACKED"
    # pyarrow 16 can't read this encoding where values are missing.
    return "BYTE_STREAM_SPLIT" if column.type == pa.float64() and not column.null_count else None


def part_path(directory: Path, entry: Mapping[str, Any]) -> Path:
    """Of one entry of an index's `parts`."""
    if not _PART_NAME.fullmatch(entry["name"]):
        raise layout.Refused("is damaged: its index names a file that is no part")
    return directory / str(entry["name"])


def read_part(path: Path, wanted: Mapping[str, Collection[str]] = SCHEMAS) -> Part:
    """These columns of these tables."""
    part = {}
    for filename, content in _members(path, {f"{name}.parquet" for name in wanted}):
        name, file = filename.removesuffix(".parquet"), pq.ParquetFile(pa.BufferReader(content))
        check_table(file, name, SCHEMAS[name], len(content), required=())
        columns = [one for one in wanted[name] if one in file.schema_arrow.names]
        part[name] = file.read(columns, use_threads=False)
        part[name].validate(full=True)
    return part


def read_backlog(path: Path) -> bytes:
    return dict(_members(path, {_BACKLOG}))[_BACKLOG]


def _members(path: Path, wanted: Collection[str]) -> Iterator[tuple[str, bytes]]:
    """The zip file's checksums cover every byte of them."""
    if path.stat().st_size > layout.MAX_BYTES or not path.is_file():
        raise layout.Refused("is too large, or no regular file")
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                if member.filename in wanted and member.compress_type == zipfile.ZIP_STORED:
                    yield member.filename, archive.read(member)
    except (zipfile.BadZipFile, EOFError, RuntimeError) as error:
        raise layout.Refused(f"is damaged ({error})") from None
