"""What the command and its own child processes tell each other, through a private folder."""

from __future__ import annotations

import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from timepatch._storage.atomic import write_unsynced
from timepatch._tune.plan import Measurement, Plan

# The files of one run's folder.
REQUEST, PID, REPLY, OUTPUT, RECORDING = "request", "pid", "reply", "output", "run.parquet"
IMPORTS = "imports"  # of the first run, in the folder above


@dataclass(frozen=True)
class Request:
    """To run the script once."""

    program: list[str]
    is_module: bool
    plan: Plan
    command_pid: int


@dataclass
class Reply:
    """What that run gave."""

    measurement: Measurement
    temporary_folders: list[str] = field(default_factory=list)  # that it had no chance to remove


def send(path: Path, message: object) -> None:
    write_unsynced(path, pickle.dumps(message))


def receive(path: Path) -> Any:
    """None if it has not come yet."""
    return pickle.loads(path.read_bytes()) if path.exists() else None
