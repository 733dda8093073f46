"""What a loader's events say: the costs of moving its batches, and of beginning its epochs."""

from __future__ import annotations

import numpy as np
import pandas as pd

from timepatch._analysis.calls import Calls, with_inner
from timepatch._analysis.events import events_of
from timepatch._recording.loader_events import RECEIVING, SENDING, THREADED_STAGE
from timepatch._tables.arrays import NONE, Flags, total
from timepatch._tables.schema import Recording


def loader_events(recording: Recording, rank: int, loader: str | None, kind: str) -> pd.DataFrame:
    events = events_of(recording, rank, kind)
    return events[events["detail"] == loader]


def moving_time(recording: Recording, rank: int, loader: str | None) -> float | None:
    """The mean time to send and receive one batch. None if the recording does not have it."""
    sent, received = (
        loader_events(recording, rank, loader, kind)["duration"] for kind in (SENDING, RECEIVING)
    )
    return float(received.mean() + np.nan_to_num(sent.mean())) if len(received) else None


def in_stream_threads(calls: Calls) -> Flags:
    """The stages of a stream that ran in threads, while a later stage waited for them."""
    waiting = calls.named(THREADED_STAGE)
    if not waiting.any():
        return waiting
    roots = (calls.parent == NONE) & calls.in_stage("dataset", "transform")
    above = with_inner(waiting.astype(np.float64), calls.parent) > 0
    # A dataset's last call, which finds the stream at its end, may not reach that stage.
    is_consumer = np.isin(calls.name, calls.name[above])
    return calls.with_children(roots & ~is_consumer)


def without_waits_for_threads(calls: Calls) -> Calls:
    """In a worker, count the work of a stream's threads once, and not again as a wait for them."""
    waiting, own = calls.named(THREADED_STAGE) & calls.in_worker, calls.table["self_time"]
    if not total(own[waiting]):
        return calls
    left = max(1 - total(own[in_stream_threads(calls) & calls.in_worker]) / total(own[waiting]), 0)
    return Calls(calls.table.replace(self_time=np.where(waiting, own * left, own)))
