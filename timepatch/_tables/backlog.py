"""Build an endless run's tables a part at a time, from the backlog of its latest raw rows.

The backlog is built as if it were a whole run. Its settled steps are then *sealed*: they leave as a
part, and their blocks are forgotten, but for a few steps from which the next build finds its place.
So each build has rows that were sealed before, rows to seal now, and a tail that may yet change.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from timepatch._recording import feed
from timepatch._recording.feed import Description, Update, lasting
from timepatch._recording.journal import joined_by_sender
from timepatch._recording.rows import Block, Event, Fetch, Note, Snapshot
from timepatch._recording.stages import COMPUTE_STAGES
from timepatch._tables.arrays import NONE, Flags, Table, pick
from timepatch._tables.build import build
from timepatch._tables.packing import as_integers
from timepatch._tables.schema import Recording

Tables = dict[str, pd.DataFrame]

_BY_STEP = (
    *("steps", "calls", "batches", "events", "lines"),
    *("operator_calls", "kernels", "exchanges"),
)
_PART_BYTES = 1 << 21  # of raw rows and notes; building takes about ten times as much for a moment
_MOST_BYTES = 4 * _PART_BYTES  # past this, calls are sealed though their step has not ended
_SETTLING = 1.0  # seconds in which a step's rows may still come, as from workers
_OVERLAP = 3  # steps; the first in a backlog is incomplete, and so may be the second
_EXACT = 5e-9  # seconds; instants that differ by less are the same, but for rounding
# The attributes of a backlog that JSON can hold as they are.
_PLAIN_STATE = (
    *("_size", "_size_when_sealed", "sealed_steps", "_sealed_ids"),
    *("_sealed_until", "_whole_from", "_next_batch", "_computed_on"),
)


class Built(NamedTuple):
    """What a backlog gives. Steps and calls are numbered as in the whole run."""

    sealed: Tables | None
    tail: Tables
    environment: dict[str, Any]


class _KeptBlock(Block):
    """Every build reads its notes, and decoding them is the writer's largest cost."""

    @functools.cached_property
    def _decoded(self) -> list[Note]:
        return super().noted()

    def noted(self) -> list[Note]:
        return self._decoded


class Backlog:
    """The raw rows of one process and its workers that are not sealed yet."""

    def __init__(self, pid: int, start: int, may_send_more: Callable[[int], bool]) -> None:
        self._pid, self._start, self._may_send_more = pid, start, may_send_more
        self._blocks: list[tuple[float, Block]] = []  # each with the time by which it had ended
        self._device_times = bytearray()
        self._description: Description | None = None
        self._size = self._size_when_sealed = 0
        self._gone: set[tuple[int, int]] = set()  # processes that were dead at the last sealing
        # What the next build must know of the sealed rows.
        self.sealed_steps = self._sealed_ids = 0
        self._sealed_until = self._whole_from = -np.inf
        self._sealed_keys: dict[str, Any] = {}
        self._ids: dict[complex, int] = {}  # by key, of the tail's calls and their parents
        self._next_batch: dict[str, tuple[int, int]] = {}  # by loader: its epoch and number
        self._called: set[str] = set()
        self._computed_on: int | None = None

    def saved(self) -> bytes:
        """All that `resumed` needs to carry on in another process."""
        keys = {name: keys.astype(complex).tobytes() for name, keys in self._sealed_keys.items()}
        state = {
            "origin": (self._pid, self._start),
            "plain": [getattr(self, name) for name in _PLAIN_STATE],
            "blocks": self._blocks,
            "device_times": bytes(self._device_times),
            "description": self._description,
            "sealed_keys": keys,
            "ids": [(key.real, key.imag, number) for key, number in self._ids.items()],
            "called": self._called,
        }
        return feed.encoded(state)

    @classmethod
    def resumed(cls, saved: bytes, may_send_more: Callable[[int], bool]) -> Backlog:
        state = feed.decoded(saved)
        pid, start = state["origin"]
        backlog = cls(pid, start, may_send_more)
        vars(backlog).update(zip(_PLAIN_STATE, state["plain"], strict=True))
        backlog._blocks = [(time, _KeptBlock(*feed.block_from(b))) for time, b in state["blocks"]]
        backlog._device_times = bytearray(state["device_times"])
        backlog._description = feed.description_from(state["description"])
        for name, keys in state["sealed_keys"].items():
            backlog._sealed_keys[name] = np.frombuffer(keys, complex)
        backlog._ids = {complex(real, imag): number for real, imag, number in state["ids"]}
        backlog._called = set(state["called"])
        return backlog

    @property
    def age(self) -> float:
        """The seconds from the run's start to its latest update."""
        return self._seconds(self._latest.time)

    @property
    def is_full(self) -> bool:
        return self._size > self._size_when_sealed + _PART_BYTES

    def add(self, update: Update) -> None:
        self._latest, self._description = update, update.description or self._description
        blocks = joined_by_sender(update.blocks)
        self._blocks += [(self._seconds(update.time), _KeptBlock(*block)) for block in blocks]
        self._device_times += update.device_times
        self._size += sum(map(_size_of, blocks)) + len(update.device_times)

    def skip(self, time: int, steps: int) -> None:
        """What happened until then, by when there were so many steps, will never arrive."""
        self._sealed_until = self._whole_from = self._seconds(time)
        self.sealed_steps = max(self.sealed_steps, steps)

    def discard(self) -> None:
        """Give up all that is not sealed."""
        self._forget(np.inf, set())
        self.skip(self._latest.time, self._latest.steps + 1)

    def build(self, *, seal_all: bool = False) -> Built:
        """Seals a part if the backlog is full. `seal_all` leaves nothing that has ended."""
        snapshot = self._snapshot()
        recording = build(snapshot)
        tables = {name: getattr(recording, name) for name in _BY_STEP}
        steps, keys = Table.of(recording.steps), {n: _keys(n, t) for n, t in tables.items()}
        first = int(np.searchsorted(steps["start"], self._sealed_until - _EXACT))
        tables["calls"] = self._with_lasting_ids(tables["calls"], keys["calls"][0])
        is_new = {name: self._is_new(name, tables[name], keys[name], first) for name in tables}
        new = self._renumbered({n: _only(t, is_new[n]) for n, t in tables.items()}, first)
        environment = self._environment(recording, new["calls"])
        whole = {"epochs": recording.epochs, "layers": recording.layers}

        now, ends = self._seconds(snapshot.end), (steps["start"] + steps["duration"])[first:]
        count = int(np.searchsorted(ends[:-1], now - _SETTLING))
        seal_all |= self.is_full and not count and self._size > _MOST_BYTES
        if not (seal_all or (self.is_full and count)):
            self._size_when_sealed += _PART_BYTES * self.is_full // 4  # try again a little later
            return Built(None, new | whole, environment)
        count = len(ends) if seal_all else count
        until = now if seal_all else ends[count - 1]
        self.sealed_steps += count
        goes = {name: self._is_settled(name, t, until, recording) for name, t in new.items()}
        goes["events"] &= ~_awaits_a_step(new["events"], new["batches"][~goes["batches"]])
        sealed = {name: _only(table, goes[name]) for name, table in new.items()}
        tail = {name: _only(table, ~goes[name]) for name, table in new.items()}

        for name, stays in is_new.items():
            stays[np.flatnonzero(stays)[goes[name]]] = False
            self._sealed_keys[name] = keys[name][:, ~stays].ravel()
        self._sealed_until = ends[count - 1] if count else self._sealed_until
        self._sealed_ids += len(tables["calls"])
        ids = tables["calls"]["id"]
        is_linked = is_new["calls"] | ids.isin(tail["calls"]["parent"].dropna()).to_numpy(bool)
        self._ids = dict(zip(keys["calls"][0][is_linked].tolist(), ids[is_linked], strict=True))
        self._remember(sealed)
        overlap = max(first + count - _OVERLAP, 0)
        in_workers = tail["events"].dropna(subset="worker")
        awaited = {*tail["batches"]["fetch_start"].dropna(), *in_workers["start"]}
        self._forget(np.inf if seal_all else steps["start"][overlap], awaited)
        return Built(sealed | {"epochs": recording.epochs}, tail | whole, environment)

    def _seconds(self, time: int) -> float:
        return (time - self._start) / 1e9

    def _snapshot(self) -> Snapshot:
        latest, description = self._latest, self._description
        assert description is not None
        return Snapshot(
            pid=self._pid,
            start=self._start,
            end=latest.time,
            end_usage=latest.end_usage,
            blocks=[block for _, block in self._blocks],
            device_times=bytes(self._device_times),
            sites=description.sites,
            watched=description.watched,
            limit=1 << 62,
            skip=0,
            steps=None,
            environment={"truncated": False} | description.environment,
            step_end=None if latest.is_last else latest.step_end,
            computed_on=self._computed_on,
        )

    def _with_lasting_ids(self, calls: pd.DataFrame, keys: Any) -> pd.DataFrame:
        """A call and its parent may go into different parts, as when a batch is read ahead."""
        ids = np.arange(len(calls)) + self._sealed_ids
        known = self._ids.copy()  # each is given once, though two calls may have one key
        for row in np.flatnonzero(np.isin(keys, list(known))):
            ids[row] = known.pop(keys[row], ids[row])
        parents = pick(ids, Table.of(calls).codes("parent"))
        return calls.assign(id=as_integers(ids), parent=as_integers(parents, NONE))

    def _is_new(self, name: str, table: pd.DataFrame, keys: Any, first_step: int) -> Flags:
        rows = Table.of(table)
        is_new: Flags = rows["step"] >= first_step
        is_new |= np.isnan(rows["step"])
        if name == "events":  # a long one is noted at its end, when its step may be sealed
            is_new |= rows["start"] + rows["duration"] > self._sealed_until
        # An event may have been sealed before word came of the fetch that gives it a step.
        unsure = np.flatnonzero(np.isnan(rows["step"]) | (name == "events"))
        is_new[unsure] &= ~np.isin(keys[:, unsure], self._sealed_keys.get(name, ())).any(axis=0)
        if name == "calls":  # at the backlog's start, a call may look different for lack of rows
            is_loose = np.isnan(rows["step"]) & np.isnan(rows["consumed"])
            is_early = rows["start"] + rows["duration"] <= self._whole_from
            is_new &= ~(is_loose & is_early & (rows["pid"] == self._pid))
        for loader, (epoch, following) in self._next_batch.items() if name == "batches" else ():
            # An idle worker may tell of a batch long after it was used and sealed.
            is_late = _in_pass(table, loader, epoch) & (rows["batch"] < following)
            is_new &= ~(is_late & (rows["consumed"] == 0) & (not self._is_stream(loader)))
        return is_new

    def _is_stream(self, loader: str) -> bool:
        assert self._description is not None
        return bool(self._description.environment["loaders"].get(loader, {}).get("iterable"))

    def _renumbered(self, new: Tables, first_step: int) -> Tables:
        shift = self.sealed_steps - first_step
        new = {n: t.assign(step=t["step"] + shift) if len(t) else t for n, t in new.items()}
        calls = new["calls"]
        # What ran inside a long call, such as a span round an epoch, has partly been forgotten.
        is_long = calls["step"].isna() & calls["consumed"].isna() & (calls["pid"] == self._pid)
        is_long &= calls["start"] < self._whole_from
        new["calls"] = calls.assign(
            self_time=calls["self_time"].mask(is_long),
            overhead=calls["overhead"].mask(is_long),
        )
        # A stream's batches are numbered by counting them, which began again with the backlog.
        for loader, (epoch, following) in self._next_batch.items():
            numbers = new["batches"]["batch"][_in_pass(new["batches"], loader, epoch)].dropna()
            if len(numbers) and self._is_stream(loader):
                for name in ("batches", "calls"):
                    missed = _in_pass(new[name], loader, epoch) * (following - numbers.min())
                    new[name] = new[name].assign(batch=new[name]["batch"] + missed)
        return new

    def _is_settled(self, name: str, table: pd.DataFrame, until: float, whole: Recording) -> Flags:
        rows = Table.of(table)
        if name == "lines":
            return rows["step"] < self.sealed_steps
        if name == "batches":
            ends = np.fmax(*(rows[f"{it}_start"] + rows[f"{it}_time"] for it in ("fetch", "wait")))
        else:
            ends = rows["start"] + rows["duration"]
        has_ended = ends <= until
        if "consumed" in table:  # a batch that is not used yet may be, unless its pass is over
            latest = whole.epochs.sort_values("epoch").drop_duplicates("loader", keep="last")
            is_open = ~latest["exhausted"].fillna(False) & latest["shutdown_start"].isna()
            for loader, epoch in latest.loc[is_open, ["loader", "epoch"]].to_numpy():
                has_ended &= ~(_in_pass(table, loader, epoch) & (rows["consumed"] == 0))
        return np.where(np.isnan(rows["step"]), has_ended, rows["step"] < self.sealed_steps)

    def _remember(self, sealed: Tables) -> None:
        batches, calls = sealed["batches"].dropna(subset="batch"), sealed["calls"]
        last = batches.sort_values(["epoch", "batch"]).drop_duplicates("loader", keep="last")
        for loader, epoch, batch in last[["loader", "epoch", "batch"]].to_numpy():
            self._next_batch[loader] = epoch, batch + 1
        threads = sealed["steps"]["thread"].dropna()
        if len(threads) and calls["stage"].isin(COMPUTE_STAGES).any():
            self._computed_on = int(threads.iloc[-1])

    def _environment(self, recording: Recording, calls: pd.DataFrame) -> dict[str, Any]:
        """A model's layers may all be missing from one backlog, if no step in it is detailed."""
        self._called.update(calls["name"][calls["stage"] == "forward"].unique())
        seen = {f"{name.partition('.')[0]}.*" for name in self._called if "." in name}
        assert self._description is not None
        seen -= self._description.environment["not_measured"].keys()
        reasons = recording.environment["not_measured"].items()
        return recording.environment | {"not_measured": {n: r for n, r in reasons if n not in seen}}

    def _forget(self, before: float, awaited: set[float]) -> None:
        """A block that had ended by then stays only for a fetch or event of `awaited` start."""

        earliest = min(awaited, default=np.inf)

        def stays(entry: tuple[float, Block]) -> bool:
            time, block = entry
            if time >= before:
                return True
            if time < earliest:
                return False
            starts = (note.start for note in block.noted() if isinstance(note, Fetch | Event))
            return any(self._seconds(start) in awaited for start in starts)

        senders: dict[tuple[int, int], list[tuple[float, Block]]] = {}
        for entry in self._blocks:
            senders.setdefault(entry[1].sender, []).append(entry)
        self._blocks, gone = [], set()
        for sender, entries in senders.items():
            kept: list[tuple[float, Block]] = []
            for is_needed, run in itertools.groupby(entries, stays):
                some = list(run)
                kept += some if is_needed else [(-np.inf, lasting([block for _, block in some]))]
            is_spent = sender[0] != self._pid and len(kept) == 1 and kept[0][0] == -np.inf
            if is_spent and not self._may_send_more(sender[0]):
                gone.add(sender)
                if sender in self._gone:  # only now, since its last block may have been on its way
                    continue
            self._blocks += kept
        self._gone = gone
        self._whole_from = min(before, self._seconds(self._latest.time))
        records = np.frombuffer(bytes(self._device_times), np.int64).reshape(-1, 3)
        records = records[(records[:, 0] - self._start) / 1e9 >= before]
        self._device_times = bytearray(records.tobytes())
        self._size = sum(_size_of(block) for _, block in self._blocks) + len(self._device_times)
        self._size_when_sealed = self._size


def _only(table: pd.DataFrame, chosen: Flags) -> pd.DataFrame:
    """Most tables are empty, and pandas takes milliseconds to select from one."""
    return table if chosen.all() else table[chosen]


def _size_of(block: Block) -> int:
    return len(block.rows) + len(block.notes)


def _in_pass(table: pd.DataFrame, loader: str, epoch: int) -> Flags:
    chosen = (table["loader"] == loader) & (table["epoch"] == epoch)
    return chosen.to_numpy(bool, na_value=False)


def _awaits_a_step(events: pd.DataFrame, unsealed_batches: pd.DataFrame) -> Flags:
    """A worker's event counts toward the step that gets its batch, which may not be used yet."""
    rows, batches = Table.of(events), Table.of(unsealed_batches)
    middles = rows["start"] + rows["duration"] / 2
    awaits = np.zeros(len(rows), bool)
    for row in np.flatnonzero(np.isnan(rows["step"]) & ~np.isnan(rows["worker"])):
        since = middles[row] - batches["fetch_start"]
        is_during = (since > -_EXACT) & (since < batches["fetch_time"] + _EXACT)
        awaits[row] = np.any(is_during & (batches["worker"] == rows["worker"][row]))
    return awaits


def _keys(name: str, table: pd.DataFrame) -> Any:
    """What each row is known by in a later build: a column of them, of which any one will do."""
    rows = Table.of(table)
    if name == "batches":
        return np.stack([rows["fetch_start"], rows["wait_start"]])
    if name == "lines":
        return np.zeros((0, len(rows)))
    return (rows["start"] + 1j * rows["duration"])[np.newaxis]
