"""Read one saved run, or say in one line why not."""

from __future__ import annotations

import contextlib
import json
import os
import stat
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from timepatch._blanking import blank_guard, blank_keys, blank_line, blank_lines
from timepatch._recording.events import RECOMPILE, RECOMPILE_LIMIT
from timepatch._recording.memory import KEPT
from timepatch._recording.stages import STAGES
from timepatch._storage import layout
from timepatch._storage.layout import CALL_DETAILS, DETAIL_COLUMNS, KEY, MAGIC, Refused
from timepatch._storage.paths import shown
from timepatch._storage.plausible import check_ancestry, check_rows, checked_ranks
from timepatch._tables import slices
from timepatch._tables.arrays import NONE
from timepatch._tables.labels import with_labels
from timepatch._tables.packing import PackedTable
from timepatch._tables.schema import CALLS, PUBLIC_CALLS, SECONDS, TABLES, Recording, conform

_TRUNCATED = "is truncated: its end is missing, as after an interrupted copy"
_DETAILS_WITH_SOURCE = {RECOMPILE: blank_guard, RECOMPILE_LIMIT: blank_guard, KEPT: blank_keys}


def read_file(path: Path) -> Recording:
    with named_errors(path):
        check_file(path.stat())
        with path.open("rb") as file:
            return _recording_in(file)


def _recording_in(file: BinaryIO) -> Recording:
    own = _open(file)
    header = _header(own)
    ranks = checked_ranks(header["environment"])
    check_table(own, "calls", PUBLIC_CALLS, file.seek(0, os.SEEK_END))
    embedded = {
        name: _open_embedded(file, header["tables"][name], name, columns)
        for name, columns in {**TABLES, CALL_DETAILS: DETAIL_COLUMNS}.items()
        if name in header["tables"] or name in layout.REQUIRED
    }
    calls, later_stages = checked_calls(_call_slices(own, embedded.pop(CALL_DETAILS, None)), ranks)
    tables = {name: _whole(table, TABLES[name]) for name, table in embedded.items()}
    if later_stages:
        times = _whole(embedded["steps"], dict.fromkeys(["call", *later_stages], SECONDS))
        tables["steps"]["call"] = times.sum(axis=1, min_count=1)
    for name, table in tables.items():
        check_rows(table, name, TABLES[name], ranks)
    return Recording(calls=calls, environment=with_labels(header["environment"]), **tables)


def checked_calls(
    read: Iterable[pd.DataFrame], ranks: Sequence[int]
) -> tuple[slices.CallSlices, set[str]]:
    """The calls, kept packed, and the stages that a later release added: here they are `call`."""
    packed, links, later_stages = [], [np.empty((2, 0), np.int32)], set[str]()
    for calls in read:
        check_rows(calls, "calls", CALLS, ranks)
        ids = [calls[name].to_numpy(np.int32, na_value=NONE) for name in ("id", "parent")]
        links.append(np.stack(ids))
        if later := set(calls["stage"].cat.categories).difference(STAGES):
            stages = calls["stage"].astype(object).mask(calls["stage"].isin(later), "call")
            calls, later_stages = conform(calls.assign(stage=stages), CALLS), later_stages | later
        packed.append(PackedTable(calls))
    check_ancestry(*np.concatenate(links, axis=1))
    return lambda: (each.unpacked() for each in packed), later_stages


def _call_slices(own: pq.ParquetFile, details: pq.ParquetFile | None) -> Iterator[pd.DataFrame]:
    if details is None:
        yield from (conform(calls, CALLS) for calls in _slices(own, PUBLIC_CALLS))
        return
    if details.metadata.num_rows != own.metadata.num_rows:
        raise Refused("is damaged: its calls and their details differ in number")
    for halves in zip(_slices(own, PUBLIC_CALLS), _slices(details, DETAIL_COLUMNS), strict=True):
        yield pd.concat(halves, axis=1)


@contextlib.contextmanager
def named_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        raise ValueError(f"{shown(path)} {refusal}") from None
    except FileNotFoundError:
        raise FileNotFoundError(f"{shown(path)} does not exist") from None
    except MemoryError:
        raise MemoryError(f"{shown(path)} does not fit in memory") from None
    except (
        OSError,
        pa.ArrowException,
        ValueError,
        TypeError,
        KeyError,
        RecursionError,
        OverflowError,
    ) as error:
        if isinstance(error, OSError) and error.errno:  # Arrow's parsing errors have no number
            raise type(error)(f"cannot read {shown(path)}: {error.strerror}") from None
        detail = "".join(filter(str.isprintable, " ".join(str(error).split())))[:200]
        raise ValueError(f"{shown(path)} is damaged ({type(error).__name__}: {detail})") from None


def check_file(status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise Refused("is a folder with no monitored run and no trace; give the saved runs in it")
    if not stat.S_ISREG(status.st_mode):
        raise Refused("is not a regular file")
    if status.st_size == 0:
        raise Refused("is empty")
    if status.st_size > layout.MAX_BYTES:
        raise Refused(
            f"is too large: {status.st_size:,} bytes, and the limit is {layout.MAX_BYTES:,}"
        )


def _open(file: BinaryIO) -> pq.ParquetFile:
    """Read the footer only."""
    if not MAGIC.startswith(file.read(len(MAGIC))):
        raise Refused("is not a timepatch recording or a trace: it is not a Parquet file, nor JSON")
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - 8, 0))
    ending = file.read()
    footer_bytes = int.from_bytes(ending[:4], "little")
    if size < 12 or ending[4:] != MAGIC or footer_bytes > size:
        raise Refused(_TRUNCATED)
    if footer_bytes > layout.MAX_FOOTER_BYTES:
        raise Refused(
            f"is too large: {footer_bytes:,} bytes of metadata, and the limit is "
            f"{layout.MAX_FOOTER_BYTES:,}"
        )
    file.seek(len(MAGIC))
    embeds = file.read(len(MAGIC)) == MAGIC
    calls = pq.ParquetFile(file, page_checksum_verification=True)
    if embeds and KEY not in (calls.metadata.metadata or {}):  # cut where an embedded table ends
        raise Refused(_TRUNCATED)
    return calls


def _header(calls: pq.ParquetFile) -> dict[str, Any]:
    stored = (calls.metadata.metadata or {}).get(KEY)
    if stored is None:
        raise Refused("is not a timepatch recording: it is Parquet, with no timepatch metadata")
    header: dict[str, Any] = json.loads(stored)
    if header["format"] > layout.FORMAT_VERSION:
        raise Refused(
            f"has format version {header['format']}, which is newer than this timepatch reads "
            f"({layout.FORMAT_VERSION}); upgrade timepatch"
        )
    if layout.checksum(header["environment"]) != header["environment_crc32"]:
        raise Refused("is damaged: its environment does not match its checksum")
    return header


def check_table(
    table: pq.ParquetFile,
    name: str,
    columns: Mapping[str, str],
    size: int,
    required: Collection[str] | None = None,
) -> None:
    """Judge by the footer, since a small file can unpack into a huge table."""
    footer = table.metadata
    groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
    rows = max(footer.num_rows, sum(group.num_rows for group in groups))
    if rows > layout.MAX_ROWS:
        raise Refused(f"is too large: {rows:,} rows, and the limit is {layout.MAX_ROWS:,}")
    unpacked = sum(group.total_byte_size for group in groups)
    if unpacked > layout.MAX_BYTES:
        raise Refused(
            f"is too large: {unpacked:,} bytes unpacked, and the limit is {layout.MAX_BYTES:,}"
        )
    if rows > max(layout.SMALL_ROWS, layout.MAX_ROWS_PER_BYTE * size):
        raise Refused(f"is no real recording: it packs {rows:,} {name} into {size:,} bytes")
    if unpacked > max(layout.SMALL_BYTES, layout.MAX_UNPACKED_PER_BYTE * size):
        raise Refused(f"is no real recording: {size:,} bytes of {name} unpack to {unpacked:,}")
    types = {field.name: field.type for field in table.schema_arrow}
    required = layout.REQUIRED.get(name, "").split() if required is None else required
    for column, dtype in columns.items():
        is_expected = column in types or column in required
        if is_expected and types.get(column) != layout.ARROW_TYPES[dtype]:
            raise Refused(f"is damaged: its column {column!r} is missing or has another type")


def _open_embedded(
    file: BinaryIO, place: Mapping[str, int], name: str, columns: Mapping[str, str]
) -> pq.ParquetFile:
    offset, length = place["offset"], place["length"]
    content = b""
    if 0 < offset < offset + length <= file.seek(0, os.SEEK_END):
        file.seek(offset)
        content = file.read(length)
    if not (content.startswith(MAGIC) and content.endswith(MAGIC)):
        raise Refused(
            "is damaged: its steps and batches are gone, as when another program rewrites the file"
        )
    if "crc32" in place and zlib.crc32(content) != place["crc32"]:
        raise Refused(f"is damaged: its table {name!r} does not match its checksum")
    table = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)
    # The details may be all missing, and so take no room. They are as many as the calls.
    check_table(table, name, columns, layout.MAX_BYTES if name == CALL_DETAILS else length)
    return table


def _whole(table: pq.ParquetFile, columns: Mapping[str, str]) -> pd.DataFrame:
    return slices.stacked([*_slices(table, columns)] or [conform({}, columns)])


def as_frame(table: pa.Table | pa.RecordBatch) -> pd.DataFrame:
    """The types come from our schema, and not from what the file asks pandas to build."""
    nullable = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
    frame: pd.DataFrame = table.replace_schema_metadata().to_pandas(
        types_mapper=nullable.get, use_threads=False
    )
    return _blanked(frame)


def _blanked(frame: pd.DataFrame) -> pd.DataFrame:
    """Earlier releases stored source text as it was."""
    for name, blanking in (("code", blank_line), ("context", blank_lines)):
        if name in frame:
            frame[name] = frame[name].map(blanking, na_action="ignore").astype("category")
    if "kind" in frame and "detail" in frame:
        details = frame["detail"].astype(object)
        for kind, blank in _DETAILS_WITH_SOURCE.items():
            rows = (frame["kind"] == kind) & details.notna()
            details[rows] = details[rows].map(blank)
        frame["detail"] = details.astype("category")
    return frame


def _slices(table: pq.ParquetFile, columns: Mapping[str, str]) -> Iterator[pd.DataFrame]:
    """The columns that we know. Those that the file lacks are missing."""
    present = [name for name in columns if name in table.schema_arrow.names]
    rows = 0
    for group in range(table.num_row_groups):
        for batch in table.iter_batches(slices.SLICE_ROWS, [group], present, False):
            batch.validate(full=True)
            rows += batch.num_rows
            if rows > table.metadata.num_rows:
                break
            yield conform(as_frame(batch), columns)
    if rows != table.metadata.num_rows:
        raise Refused("is damaged: a table has other rows than its footer says")
