"""Make tables of a spool. The writer does so as the run goes, and a reader for what it has left."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from timepatch._recording.feed import SPOOL_FORMAT, Opening, Update, decoded, update_from
from timepatch._storage import spool, thinning
from timepatch._storage.folder import Rank
from timepatch._storage.parts import Part, as_part, first_step, part_path, read_backlog, read_part
from timepatch._tables.backlog import Backlog, Built, Tables


class SpoolReplay:
    """Starts at a spool's beginning, or from what another has `saved`. `keep` gets each part."""

    def __init__(
        self,
        saved: bytes | None,
        may_send_more: Callable[[int], bool],
        keep: Callable[[Tables], None],
    ) -> None:
        self._backlog = None if saved is None else Backlog.resumed(saved, may_send_more)
        self._may_send_more, self._keep = may_send_more, keep
        self._latest: Update | None = None
        self._built: Built | None = None  # since the latest update
        self.launch: dict[str, Any] = {}
        self.failure: str | None = None

    @property
    def has_begun(self) -> bool:
        return self._latest is not None

    @property
    def steps(self) -> int:
        return self._latest.steps if self._latest else 0

    @property
    def is_complete(self) -> bool:
        return self._latest is not None and self._latest.is_last

    def add(self, message: bytes) -> int:
        """Returns the number of the request for a write that is in it, or 0."""
        if self._backlog is None:
            self._backlog = Backlog(*Opening(*decoded(message)), self._may_send_more)
            return 0
        update = update_from(decoded(message))
        if update.gap is not None:
            if self.has_begun:
                self._build(seal_all=True)
            self._backlog.skip(*update.gap)
        self._backlog.add(update)
        self._latest, self._built = update, None
        self.launch = update.description.launch if update.description else self.launch
        if self._backlog.is_full:
            self._build()
        return update.request

    def tail(self) -> tuple[Tables, dict[str, Any]]:
        """The tables that follow the parts so far, and what an index says of the whole."""
        built, backlog, latest = self._built or self._build(), self._backlog, self._latest
        assert backlog is not None
        assert latest is not None
        facts = {
            "seconds": backlog.age,
            "whereabouts": latest.whereabouts,
            "is_complete": latest.is_last,
        }
        return built.tail, {
            "steps": backlog.sealed_steps + len(built.tail["steps"]),
            "environment": built.environment | {"monitor": facts},
        }

    def saved(self) -> bytes:
        assert self._backlog is not None
        return self._backlog.saved()

    def _build(self, *, seal_all: bool = False) -> Built:
        assert self._backlog is not None
        try:
            built = self._backlog.build(seal_all=seal_all)
        except Exception as error:  # a fault of ours must cost these rows, and not all later ones
            self.failure = f"its writer failed with {type(error).__name__}: {error}"
            self._backlog.discard()
            built = self._backlog.build()
        if built.sealed is not None:
            self._keep(built.sealed)
        self._built = built._replace(sealed=None)
        return built


def replayed(
    rank: Rank, index: Mapping[str, Any], damaged: list[str]
) -> tuple[Mapping[str, Any], dict[str, Part]]:
    """The index that the writer would write now, and by name its parts that are on no disk."""
    if index.get("spool") is None:
        return index, {}
    reader = spool.SpoolReader(rank.directory, spool.Position(*index["spool"]))
    if reader.has_more:
        try:
            if rank.identity.get("spool_format") != SPOOL_FORMAT:
                raise ValueError("the spool is of another release")
            return _carried_on(rank, index, reader, damaged)
        except (PermissionError, MemoryError):
            raise
        except Exception:  # raw rows are not checked beforehand, so they may fail in any way
            damaged.append(spool.file_name(reader.position.file))
    return index, {}


def _carried_on(
    rank: Rank, index: Mapping[str, Any], reader: spool.SpoolReader, damaged: list[str]
) -> tuple[Mapping[str, Any], dict[str, Part]]:
    entries, recorded, saved = list(index["parts"]), Counter(index["recorded"]), None
    if entries:  # the tail is built again, with what has followed
        path = part_path(rank.directory, entries.pop())
        saved = read_backlog(path)
        recorded -= thinning.counted(read_part(path))
    parts: list[Part] = []

    def keep(tables: Tables) -> None:
        if parts:  # as the writer would, or a long spool would take much memory
            shares = thinning.shares_for(recorded, keeps_all=rank.keeps_all)
            parts[-1] = thinning.thinned(parts[-1], shares)
        parts.append(as_part(tables))
        recorded.update(thinning.counted(parts[-1]))

    replay = SpoolReplay(saved, lambda pid: True, keep)
    end = reader.end_by_now()
    try:
        while reader.position < end and (message := reader.read()):
            replay.add(message)
    except (ValueError, TypeError, FileNotFoundError):
        damaged.append(spool.file_name(reader.position.file))
    if not replay.has_begun:
        return index, {}
    tail, facts = replay.tail()
    parts.append(as_part(tail))
    recorded.update(thinning.counted(parts[-1]))
    named = {f"replayed {number}": part for number, part in enumerate(parts)}
    entries += [
        {"name": name, "first_step": first_step(part), "steps": len(part.get("steps", ()))}
        for name, part in named.items()
    ]
    return {**facts, "recorded": recorded, "parts": entries}, named
