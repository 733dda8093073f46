"""Read a monitored run from its folder, also while it is being written."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa

from timepatch._recording.stages import STAGES
from timepatch._storage import thinning
from timepatch._storage.folder import INDEX, OLDER_INDEX, Rank, read_json
from timepatch._storage.heartbeat import read_heartbeat
from timepatch._storage.layout import MAX_ROWS, Refused
from timepatch._storage.parts import (
    SCHEMAS,
    Part,
    concatenated,
    is_among,
    numbers,
    part_path,
    read_part,
    with_column,
)
from timepatch._storage.paths import shown
from timepatch._storage.plausible import check_rows, checked_ranks
from timepatch._storage.preallocated import PreallocatedTable
from timepatch._storage.reader import as_frame, checked_calls, named_errors
from timepatch._storage.replay import replayed
from timepatch._tables.arrays import NONE, Table, positions
from timepatch._tables.labels import with_labels
from timepatch._tables.merge import merge
from timepatch._tables.schema import INTEGER, MODES, STEPS, TABLES, Recording, conform
from timepatch._tables.slices import SLICE_ROWS

Result = TypeVar("Result")
Index = Mapping[str, Any]
Reader = Callable[[Mapping[str, Any]], Part]  # of one entry of the index's `parts`

_DAMAGE = (OSError, ValueError, KeyError, TypeError, Refused, pa.ArrowException)
_MOST_TRIES = 10  # at reading a directory that changes meanwhile


def read_run(
    ranks: Sequence[Rank], last_steps: int | None = None, other_runs: Sequence[str] = ()
) -> Recording:
    """With `last_steps`, only the newest parts are read: enough of them to hold so many."""
    each = [(shown(rank.directory), _read_rank(rank, last_steps, other_runs)) for rank in ranks]
    return each[0][1] if len(each) == 1 else merge(each)


def read_steps(rank: Rank, columns: Collection[str], since: int, *, replays: bool = True) -> Table:
    """These columns of the steps from this one on. No other table is read.

    Without `replays` it is far quicker, and lacks the few steps that only the spool has.
    """

    def steps(index: Index, read: Reader, damaged: list[str]) -> Table:
        tables = [part["steps"] for part in map(read, _parts_since(index, since)) if part]
        table = concatenated(tables) if tables else pa.table({})
        found = {name: numbers(table, name) for name in columns if name != "mode"}
        found["mode"] = is_among(table, "mode", MODES[1:]).astype(np.float64)
        return Table.from_columns(found, {"mode": list(MODES)}).take(found["step"] >= since)

    return _consistently(rank, {"steps": columns}, steps, replays=replays)


def written_environment(rank: Rank) -> dict[str, Any]:
    with named_errors(rank.directory):
        environment = _environment(rank, _indexes(rank)[0])
        checked_ranks(environment)
    return environment


def _parts_since(index: Index, step: int) -> list[Mapping[str, Any]]:
    return [p for p in index["parts"] if p["steps"] and p["first_step"] + p["steps"] > step]


def _read_rank(rank: Rank, last_steps: int | None, other_runs: Sequence[str]) -> Recording:
    def recording(index: Index, read: Reader, damaged: list[str]) -> Recording:
        parts = index["parts"]
        shares = thinning.shares_for(dict(index["recorded"]), keeps_all=rank.keeps_all)
        if last_steps is not None:
            later = np.cumsum([part["steps"] for part in reversed(parts)])
            parts, shares = parts[-1 - int((later < last_steps).sum()) :], thinning.Shares()
        steps = PreallocatedTable(STEPS, _step_count(parts))
        pieces: dict[str, list[pa.Table]] = {}
        for entry in parts:
            part = thinning.thinned(
                read(entry), shares, index["steps"] - thinning.CONSECUTIVE_STEPS
            )
            if "steps" in part:
                steps.add(part.pop("steps"))
            for name, table in part.items():
                pieces.setdefault(name, []).append(table)
        pa.default_memory_pool().release_unused()
        steps.zero_missing(STAGES)  # a part lacks the stages that ran in none of its own steps
        missing = index["steps"] - steps.filled - rank.identity.get("skipped", 0)
        environment = _environment(rank, index)
        environment["monitor"] |= {
            "damaged": damaged,
            "missing_steps": 0 if last_steps else max(missing, 0),
            "stepless_share": shares.stepless,
            "other_runs": list(other_runs),
        }
        return _checked(environment, steps.table(rank=rank.rank), pieces)

    return _consistently(rank, SCHEMAS, recording)


def _environment(rank: Rank, index: Index) -> dict[str, Any]:
    environment = index["environment"] | {"rank": rank.rank, "world_size": rank.world_size}
    facts = environment.get("monitor", {}) | {"state": rank.state, "steps": index["steps"]}
    if (beat := read_heartbeat(rank.directory)) and beat.stall:
        facts["stall"] = beat.stall
    labelled: dict[str, Any] = with_labels(environment | {"monitor": facts})
    return labelled


def _consistently(
    rank: Rank,
    wanted: Mapping[str, Collection[str]],
    use: Callable[[Index, Reader, list[str]], Result],
    *,
    replays: bool = True,
) -> Result:
    """Call `use` with an index, a way to read its parts, and a list of those that were damaged.

    The index takes in what is still in the spool. A file that the writer removes meanwhile
    makes it start again. A damaged tail is made up for by the index before, where that is whole.
    """

    def attempt(index: Index) -> tuple[Result, list[str]]:
        damaged: list[str] = []
        index, in_memory = replayed(rank, index, damaged) if replays else (index, {})

        def read(entry: Mapping[str, Any]) -> Part:
            if entry["name"] in in_memory:
                return {n: t for n, t in in_memory[entry["name"]].items() if n in wanted}
            path = part_path(rank.directory, entry)
            try:
                return read_part(path, wanted)
            except PermissionError:
                raise
            except _DAMAGE:
                damaged.append(entry["name"])
                return {}

        return use(index, read, damaged), damaged

    with named_errors(rank.directory):
        indexes = _indexes(rank)
        for _ in range(_MOST_TRIES):
            result, damaged = attempt(indexes[0])
            is_sound = indexes[0]["parts"] and not damaged
            if is_sound or indexes[0] == (indexes := _indexes(rank))[0]:
                break
        if damaged and len(indexes) > 1:
            older, damaged_there = attempt(indexes[1])
            return result if damaged_there else older
        return result


def _indexes(rank: Rank) -> list[Index]:
    """The newest first. Before the first write there is one that is empty."""
    found: list[Index] = []
    damage = None
    for name in (INDEX, OLDER_INDEX, INDEX):  # a write may move one from the first to the second
        try:
            if (index := read_json(rank.directory / name)) not in found:
                found.append(index)
        except FileNotFoundError:
            continue
        except ValueError as error:
            damage = error
    if damage is not None and not found:
        raise damage
    environment: dict[str, Any] = {"loaders": {}, "not_measured": {}, "truncated": False}
    empty = {"environment": environment, "steps": 0, "recorded": {}, "parts": [], "spool": (0, 0)}
    return found or [empty]


def _step_count(parts: Sequence[Mapping[str, Any]]) -> int:
    count = int(sum(part["steps"] for part in parts))
    if not 0 <= count <= MAX_ROWS:
        raise Refused(f"is too large: {count:,} steps, and the limit is {MAX_ROWS:,}")
    return count


def _in_order(pieces: list[pa.Table]) -> Iterator[pa.Table]:
    """The parts' calls as slices in order of start, with ids that count from 0."""
    if not pieces:
        return
    calls = concatenated(pieces)
    order = np.lexsort((numbers(calls, "id"), numbers(calls, "start")))
    parent = positions(numbers(calls, "id")[order], numbers(calls, "parent")[order])
    for first in range(0, len(order), SLICE_ROWS):
        rows = np.arange(first, min(first + SLICE_ROWS, len(order)))
        some = with_column(calls.take(order[rows]), "id", rows, INTEGER)
        parents = np.where(parent[rows] == NONE, np.nan, parent[rows])
        yield with_column(some, "parent", parents, INTEGER)


def _checked(
    environment: dict[str, Any], steps: pd.DataFrame, pieces: dict[str, list[pa.Table]]
) -> Recording:
    """Rows that were written before the process knew its rank are given it here."""
    ranks = checked_ranks(environment)

    def typed(table: pa.Table, name: str) -> pd.DataFrame:
        return conform(as_frame(table).assign(rank=ranks[0]), SCHEMAS[name])

    in_order = _in_order(pieces.pop("calls", []))
    calls, _ = checked_calls((typed(some, "calls") for some in in_order), ranks)
    tables = {
        name: typed(concatenated(pieces.pop(name)), name) for name in TABLES if name in pieces
    }
    for name in tables.keys() & {"epochs", "events", "device_stretches"}:
        tables[name] = tables[name].sort_values("start", kind="stable", na_position="first")
    if "epochs" in tables:  # a pass is in each part that it ran in, and the last knows its end
        tables["epochs"] = tables["epochs"].drop_duplicates(["loader", "epoch"], keep="last")
    pa.default_memory_pool().release_unused()
    for name, table in {"steps": steps, **tables}.items():
        check_rows(table, name, TABLES[name], ranks)
    return Recording(
        environment=environment,
        calls=calls,
        steps=steps,
        **{name: table.reset_index(drop=True) for name, table in tables.items()},
    )
