"""How a module's calls are recorded, and which of them a thread is inside of."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from typing import NamedTuple

from timepatch._capture.model.ownership import NO_OWNER, Ownership


class Layer(NamedTuple):
    """How a module's calls are recorded."""

    site: int
    stage: str
    whole: bool = False  # compiled or scripted: what runs inside it says nothing true


IGNORED = Layer(-1, "")
NOT_ROUTINE = object()  # in place of its result, for a call that the ledger leaves to the probes


class CallState:
    """What one thread is inside of."""

    __slots__ = (
        "flags",
        "muted",
        "numbering",
        "owner",
        "simple",
        "skipping",
        "stage",
        "tape",
        "thread",
        "word",
    )

    def __init__(self, ownership: Ownership) -> None:
        self.thread = get_ident()
        self.tape = ownership.new_tape()
        self.numbering: Callable[[], int] = int  # always 0, until backward is timed
        self.owner = NO_OWNER  # of the autograd nodes that are being made
        self.stage = ""  # of the innermost timed module; empty outside any
        self.word = 0  # its device, as the journal numbers it
        self.flags = 0  # the bits that the rows of its layers have in common
        self.simple = False  # whether its layers can take the short path
        self.muted = False  # inside a compiled module
        self.skipping = False  # inside an outermost call between windows
