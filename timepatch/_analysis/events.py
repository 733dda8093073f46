"""Read a recording's events. `_recording/events.py` and its neighbours say what each kind holds."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

import pandas as pd

from timepatch._tables.schema import Recording


class Noted(NamedTuple):
    """An event whose detail is JSON."""

    location: str | None
    start: float
    duration: float
    in_worker: bool
    facts: dict[str, Any]


def events_of(recording: Recording, rank: int, kind: str) -> pd.DataFrame:
    events = recording.events
    return events[(events["rank"] == rank) & (events["kind"] == kind)]


def noted(events: pd.DataFrame) -> list[Noted]:
    rows = events.dropna(subset="detail")
    names = ("location", "start", "duration", "worker", "detail")
    return [
        Noted(None if pd.isna(at) else at, start, duration, not pd.isna(worker), json.loads(text))
        for at, start, duration, worker, text in zip(
            *(rows[n].tolist() for n in names), strict=True
        )
    ]


def commonest_location(events: pd.DataFrame) -> str | None:
    locations = events["location"].dropna().astype(str)
    return str(locations.value_counts().idxmax()) if len(locations) else None
