"""What a monitored program and the process that writes its folder say to each other."""

from __future__ import annotations

import pickle
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

from timepatch._recording.clock import Usage
from timepatch._recording.marks import Marks
from timepatch._recording.rows import (
    Beat,
    Block,
    ModeChange,
    Note,
    Pass,
    PassEnd,
    Request,
    Shutdown,
    Site,
)

_LENGTH_BYTES = 8
_PASSES_KEPT = 8  # of each loader; several may be read side by side


class Opening(NamedTuple):
    """The program's first message."""

    directory: str
    every: float
    tick: float  # seconds between updates
    pid: int
    start: int


class Description(NamedTuple):
    """What rows refer to. It seldom changes, so most updates leave it out."""

    sites: list[Site]
    watched: frozenset[int]
    environment: dict[str, Any]
    launch: dict[str, Any]  # as `_storage/folder.py` defines it


class Update(NamedTuple):
    """All that was recorded since the last update."""

    time: int
    blocks: list[Block]
    device_times: bytes
    step_end: int  # when a step was last seen to end
    description: Description | None = None
    steps: int = 0  # about how many have ended
    whereabouts: str | None = None
    # Where updates had to be dropped before this one: when the last was, and the steps by then.
    gap: tuple[int, int] | None = None
    request: int = 0  # if not 0, write now, and reply with this number
    is_last: bool = False
    end_usage: Usage | None = None


class Reply(NamedTuple):
    """The writer has tried to write, or has got a part further."""

    request: int
    figures: dict[str, float] | None  # of the steps since the last reply
    failure: str | None


def send(pipe: IO[bytes], message: bytes) -> None:
    """`pipe` is unbuffered, since a buffer's lock may be held when the program forks."""
    left = memoryview(len(message).to_bytes(_LENGTH_BYTES, "little") + message)
    while left:
        left = left[pipe.write(left) :]


def receive(pipe: IO[bytes]) -> bytes:
    """Raises EOFError once the other side has gone."""
    return _read(pipe, int.from_bytes(_read(pipe, _LENGTH_BYTES), "little"))


def _read(pipe: IO[bytes], size: int) -> bytes:
    pieces = []
    while size:
        if not (piece := pipe.read(size)):
            raise EOFError
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)


def lasting(blocks: Sequence[Block]) -> Block:
    """One process's blocks, without their rows, and with only the notes that later ones need."""
    passes: dict[int, deque[Pass]] = defaultdict(lambda: deque(maxlen=_PASSES_KEPT))
    endings: list[PassEnd | Shutdown] = []
    catalog: list[Note] = []
    latest: dict[object, Beat | ModeChange | Request] = {}
    for block in blocks:
        for note in block.noted():
            if isinstance(note, Request):
                if note.task is not None and note.is_use:
                    latest[Request] = note
            elif isinstance(note, Marks):
                if note.lines or note.libraries:
                    catalog.append(note._replace(marks=b"", rises=b""))
            elif isinstance(note, Pass):
                passes[note.loader].append(note)
            elif isinstance(note, PassEnd | Shutdown):
                endings.append(note)
            elif isinstance(note, Beat):
                latest[Beat, note.rule] = note
            elif isinstance(note, ModeChange):
                latest[ModeChange, note.infers] = note
    kept = {one.key: one for each in passes.values() for one in each}
    notes = [
        *catalog,
        *kept.values(),
        *(note for note in endings if note.pass_key in kept),
        *sorted(latest.values(), key=lambda note: note.start),
    ]
    worker = next((block.worker for block in blocks if block.worker is not None), None)
    return blocks[-1]._replace(worker=worker, rows=b"", notes=pickle.dumps(notes))
