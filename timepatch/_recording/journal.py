"""Where one process keeps its rows."""

from __future__ import annotations

import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from timepatch._patching.interrupts import uninterrupted
from timepatch._recording import clock
from timepatch._recording.marks import Marks
from timepatch._recording.rows import (
    ERROR_SHIFT,
    KIND_MASK,
    KIND_SHIFT,
    NO_KEY,
    ROW,
    Block,
    Note,
    TimerCost,
    pack,
    pack_notes,
)

_BLOCK_ROWS = 1 << 15
_MOST_WORDS = 1 << 14
_BYTES_A_NOTE, _BYTES_A_FIELD = 300, 24


class Journal:
    """Hot paths extend `rows`, which is atomic, and call `spill` once it outgrows `room`."""

    def __init__(self, limit: int, after_spill: Callable[[], None] = lambda: None) -> None:
        self.limit = limit
        self.rows = bytearray()
        # The fields of further rows, one after another, for the ledger. With cold caches, packing
        # a row takes several times as long as this, so they are packed together when sealed.
        self.unpacked: list[int] = []
        self._notes: list[Note] = []
        self.note: Callable[[Note], None] = self._notes.append  # with no Python frame to pay for
        self.closed_at: int | None = None
        self.truncated = False
        self.device_times = bytearray()
        self.costs: dict[int, TimerCost] = {}
        # If set, it is given each function that makes an iterator's next item, to call it.
        self.around_item: Callable[..., Any] | None = None
        self.times_samples = True  # False while a budget leaves samples and transforms untimed
        self._after_spill = after_spill
        self._words: dict[str, int] = {"": 0}
        self.start_afresh()

    def start_afresh(self) -> None:
        """Also for a forked child, which has its parent's rows and maybe a held lock."""
        self._lock = threading.RLock()
        self.rows.clear()
        self.unpacked.clear()
        self._notes.clear()
        self._blocks: list[Block] = []
        self._kinds, self._blocks_counted = Counter[int](), 0
        self._counts_kinds = False
        self._kept, self._born = 0, time.perf_counter_ns()
        self._sealed = 0  # bytes of rows
        self._make_room()

    def write(self, head: int, start: int, end: int, key: int = NO_KEY) -> None:
        self.rows.extend(pack(head, start, end, key, threading.get_ident()))
        if len(self.rows) > self.room:
            self.spill()

    @property
    def written(self) -> int:
        """How many rows this process has written, wherever they are by now."""
        return (self._sealed + len(self.rows)) // ROW.size

    def spill_if_due(self) -> None:
        if len(self.rows) + len(self.unpacked) * _BYTES_A_FIELD > self.room:
            self.spill()

    def word(self, text: str) -> int:
        if text not in self._words:
            with self._lock:
                if len(self._words) >= _MOST_WORDS:
                    return 0
                self._words.setdefault(text, len(self._words))
        return self._words[text]

    def failure(self, error: BaseException) -> int:
        """The bits that mark a row as having raised."""
        return self.word(type(error).__name__) << ERROR_SHIFT

    def spill(self) -> None:
        with uninterrupted():
            self._seal()
        self._after_spill()

    def add(self, block: Block) -> None:
        """Keep a block, or as much of it as the limit allows."""
        with self._lock:
            if self.truncated:
                return
            free = (self.limit - self._kept) * ROW.size
            if len(block.rows) > free:
                self.truncated, self.closed_at = True, clock.now()
                if block.pid != os.getpid():  # part of a worker's batch would look too quick
                    return
                self.closed_at = ROW.unpack_from(block.rows, max(free - ROW.size, 0))[2]
                block = block._replace(rows=block.rows[:free])
            self._blocks.append(block)
            self._kept += len(block.rows) // ROW.size
            self._make_room()

    def add_all(self, blocks: list[Block]) -> None:
        """Workers send a block for each batch. Joined up, they take far less room."""
        fits = sum(len(block.rows) for block in blocks) <= (self.limit - self._kept) * ROW.size
        for block in joined_by_sender(blocks) if fits else blocks:
            self.add(block)
        self._after_spill()

    def blocks(self) -> list[Block]:
        self._seal()
        return self._blocks.copy()

    def size(self) -> int:
        """The bytes that all this takes, with a guess for the notes that are not yet packed."""
        sealed = sum(len(block.rows) + len(block.notes) for block in self._blocks)
        marks = sum(len(note.marks) for note in self._notes if type(note) is Marks)
        unsealed = len(self.rows) + marks + len(self._notes) * _BYTES_A_NOTE
        return sealed + unsealed + len(self.unpacked) * _BYTES_A_FIELD + len(self.device_times)

    def kinds(self) -> Counter[int]:
        """How many rows of each kind this process has written and sealed."""
        import numpy as np

        with self._lock:
            for block in self._blocks[self._blocks_counted :]:
                if block.pid == os.getpid():
                    heads = np.frombuffer(block.rows, np.int64)[:: ROW.size // 8]
                    counts = np.bincount((heads & KIND_MASK) >> KIND_SHIFT).tolist()
                    self._kinds.update(
                        {kind << KIND_SHIFT: n for kind, n in enumerate(counts) if n}
                    )
            self._blocks_counted, self._counts_kinds = len(self._blocks), True
            return self._kinds.copy()

    def take(self) -> list[Block]:
        """Hand over everything so far. It still counts toward the limit."""
        with self._lock:
            self._seal()
            if self._counts_kinds:  # which a worker never does
                self.kinds()
            taken, self._blocks, self._blocks_counted = self._blocks, [], 0
        return taken

    def shed(self, keep: int) -> None:
        """Forget the oldest rows, down to about `keep`. Notes stay."""
        with self._lock:
            if self._kept + len(self.rows) // ROW.size <= keep:
                return
            self._seal()
            for position, block in enumerate(self._blocks):
                if self._kept <= keep:
                    break
                self._kept -= len(block.rows) // ROW.size
                self._blocks[position] = block._replace(rows=b"")
            self._make_room()

    def close(self) -> None:
        with self._lock:
            self._seal()
            if self.closed_at is None:
                self.closed_at = clock.now()
            self.room, self.note = 0, lambda _: None

    def _seal(self) -> None:
        with self._lock:
            # Other threads go on appending, so cut by length instead of swapping buffers.
            rows, fields, notes = bytes(self.rows), self.unpacked.copy(), self._notes.copy()
            del self.rows[: len(rows)], self.unpacked[: len(fields)], self._notes[: len(notes)]
            self._sealed += len(rows)
            rows = _merged(rows, fields) if fields else rows
            if self.closed_at is None and (rows or notes):
                packed, words = pack_notes(notes), tuple(self._words)
                costs = tuple(self.costs.items())
                self.add(Block(os.getpid(), self._born, None, rows, packed, words, costs=costs))

    def _make_room(self) -> None:
        self.room = min(_BLOCK_ROWS, self.limit - self._kept) * ROW.size


def _merged(rows: bytes, fields: list[int]) -> bytes:
    """Each unpacked row goes where it would have been written, after those that ended by then."""
    import numpy as np

    packed = np.frombuffer(rows, np.int64).reshape(-1, 5)
    others = np.array(fields, np.int64).reshape(-1, 5)
    places = np.searchsorted(np.maximum.accumulate(packed[:, 2]), others[:, 2], side="right")
    return np.insert(packed, np.maximum.accumulate(places), others, axis=0).tobytes()


def joined_by_sender(blocks: list[Block]) -> list[Block]:
    """One block for each process."""
    senders: dict[tuple[int, int], list[Block]] = {}
    for block in blocks:
        senders.setdefault(block.sender, []).append(block)
    return [_joined(own) if len(own) > 1 else own[0] for own in senders.values()]


def _joined(blocks: list[Block]) -> Block:
    """A process's words and sites only grow, so one of its blocks has them all."""
    return max(reversed(blocks), key=lambda block: len(block.words) + len(block.sites))._replace(
        worker=next((block.worker for block in blocks if block.worker is not None), None),
        rows=b"".join(block.rows for block in blocks),
        notes=b"".join(block.notes for block in blocks),
    )
