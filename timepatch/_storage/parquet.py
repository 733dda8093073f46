"""Save a run as one Parquet file, and load such files."""

from __future__ import annotations

import functools
import json
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from timepatch._faults import warn
from timepatch._storage import layout
from timepatch._storage.folder import is_monitored
from timepatch._storage.many_ranks import read_folder
from timepatch._storage.outputs import RECORDING, write_output
from timepatch._storage.paths import GivenPath, read_from, shown, sources
from timepatch._storage.reader import read_file
from timepatch._storage.traces.files import is_trace, open_trace, open_traces
from timepatch._tables.excerpt import whole
from timepatch._tables.merge import merge
from timepatch._tables.schema import PUBLIC_CALLS, TABLES, Recording, conform
from timepatch._tables.slices import sliced

_OPTIONS = {"compression": "zstd", "write_page_checksum": True}


def save(recording: Recording, path: GivenPath) -> Path:
    rows = 0

    def write(file: BinaryIO) -> None:
        nonlocal rows
        rows = _write_recording(whole(recording), file)

    target = write_output(recording, path, RECORDING, write)
    if rows > layout.MAX_ROWS or target.stat().st_size > layout.MAX_BYTES:
        warn(f"{shown(target)} is past the size limit of load(); pandas.read_parquet can read it")
    return target


def _write_recording(recording: Recording, file: BinaryIO) -> int:
    """Returns the number of calls."""
    embedded = {
        name: _serialised(sliced(getattr(recording, name)), columns)
        for name, columns in TABLES.items()
    }
    embedded[layout.CALL_DETAILS] = _serialised(recording.call_slices(), layout.DETAIL_COLUMNS)
    places, offset = {}, len(layout.MAGIC)
    for name, content in embedded.items():
        places[name] = {"offset": offset, "length": content.size, "crc32": zlib.crc32(content)}
        offset += content.size
    header = {
        "format": layout.FORMAT_VERSION,
        "environment": recording.environment,
        "environment_crc32": layout.checksum(recording.environment),
        "tables": places,
    }
    fields = _fields(*PUBLIC_CALLS.items())
    fields = fields.with_metadata({**fields.metadata, layout.KEY: json.dumps(header)})
    sink = pa.PythonFile(file, mode="w")
    with pq.ParquetWriter(sink, fields, **_OPTIONS) as writer:
        for content in embedded.values():
            sink.write(content)
        return _write(writer, recording.call_slices(), PUBLIC_CALLS)


def _serialised(slices: Iterable[pd.DataFrame], columns: Mapping[str, str]) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, _fields(*columns.items()), **_OPTIONS) as writer:
        _write(writer, slices, columns)
    return sink.getvalue()


def _write(
    writer: pq.ParquetWriter, slices: Iterable[pd.DataFrame], columns: Mapping[str, str]
) -> int:
    """Write a row group for each slice, and return the number of rows."""
    rows = 0
    for table in slices:
        writer.write_table(_to_arrow(table, columns))
        rows += len(table)
    return rows


@functools.cache
def _fields(*columns: tuple[str, str]) -> pa.Schema:
    """With the note that tells pandas which types to read them as."""
    return _to_arrow(pd.DataFrame(), dict(columns)).schema


def _to_arrow(table: pd.DataFrame, columns: Mapping[str, str]) -> pa.Table:
    fields = pa.schema([(name, layout.ARROW_TYPES[dtype]) for name, dtype in columns.items()])
    # No thread pool: saving may happen while the interpreter shuts down.
    return pa.Table.from_pandas(conform(table, columns), fields, preserve_index=False, nthreads=1)


def load_recording(*paths: GivenPath) -> Recording:
    if not paths:
        raise TypeError("load() needs the path of at least one saved run")
    if any(isinstance(path, list | tuple) for path in paths):
        raise TypeError("load() takes paths one by one; unpack a list with load(*paths)")
    opened = [one for path in paths for source in sources(path) for one in _open(source).items()]
    parts = [(shown(file), recording) for file, recording in opened]
    recording = (
        parts[0][1] if len(parts) == 1 else merge([(name, whole(one)) for name, one in parts])
    )
    read_from[recording] = [file.resolve() for file, _ in opened]
    return recording


def _open(path: Path) -> dict[Path, Recording]:
    if is_monitored(path):
        return {path: read_folder(path)}
    if path.is_dir() and (traces := open_traces(path)):
        return traces
    return {path: open_trace(path) if is_trace(path) else read_file(path)}
