"""What the command and its own child processes tell each other, through a private folder."""

from __future__ import annotations

import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from timepatch._tune.plan import Measurement, Plan

# The files of one run's folder.
REQUEST, PID, REPLY, OUTPUT, RECORDING = "request", "pid", "reply", "output", "run.parquet"

# Modules in the order they were imported, each with the variables set since the one before.
Imports = list[tuple[str, dict[str, str]]]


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
    imports: Imports = field(default_factory=list)
    temporary_folders: list[str] = field(default_factory=list)  # that it had no chance to remove


def send(path: Path, message: object) -> None:
    partial = path.with_suffix(".partial")
    partial.write_bytes(pickle.dumps(message))
    partial.replace(path)


def receive(path: Path) -> Any:
    """None if it has not come yet."""
    return pickle.loads(path.read_bytes()) if path.exists() else None
