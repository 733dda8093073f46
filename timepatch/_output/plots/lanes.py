"""Choose what the timeline shows: some steps, and a lane for each process in them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from timepatch._tables.loop_thread import loop_threads
from timepatch._tables.schema import Recording

LOADING, UNUSED, START_STOP = "loading a batch", "batch never used", "start-up, shutdown"

_WHOLE_RUN_STEPS = 40
_LAST_STEPS = 24
_MOST_OTHER_LANES = 8


@dataclass(frozen=True)
class Lane:
    """`bars` has `start`, `end`, `kind` and `batch`; a later bar is painted over an earlier one.

    A worker's bars also have `taken`, the moment when the loop received that batch.
    """

    name: str
    bars: pd.DataFrame


@dataclass(frozen=True)
class TimelineView:
    """A period of one rank's run. The first lane is the main process."""

    rank: int
    start: float
    end: float
    steps: pd.DataFrame
    steps_in_run: int
    lanes: list[Lane]


def view_of(recording: Recording, rank: int) -> TimelineView | None:
    """The whole of a short run. Of a long one, the end, where the unused batches are."""
    calls, batches, all_steps, epochs = (
        table[table["rank"] == rank]
        for table in (recording.calls, recording.batches, recording.steps, recording.epochs)
    )
    steps = _steps_to_show(all_steps)
    if len(steps) < len(all_steps):  # a script may have made a new loader for every epoch
        fed = batches.loc[batches["step"].isin(steps["step"]), "loader"]
        batches = batches[batches["loader"].isin(fed.unique())]
    loop_at = loop_threads(recording).get(rank, (-1, -1))
    lanes = list(_lanes(calls, batches, steps, epochs, loop_at))
    everything = pd.concat([lane.bars[["start", "end"]] for lane in lanes])
    if everything.empty:
        return None
    start, end = everything["start"].min(), everything["end"].max()
    if len(steps) < len(all_steps):
        start, end = steps["start"].min(), (steps["start"] + steps["duration"]).max()
        last = batches[batches["step"] == steps["step"].iloc[-1]]
        same_pass = batches.merge(last[["loader", "epoch"]].drop_duplicates())
        left_over = same_pass[same_pass["step"].isna()]
        end = max([end, *(left_over["fetch_start"] + left_over["fetch_time"]).dropna()])
    elif not steps.empty:  # a call long before or after the loop would squeeze it out of sight
        loop = [_bars(steps, "start", "duration", ""), *_start_and_stop(epochs)]
        loop.append(_bars(batches, "fetch_start", "fetch_time", ""))
        start, end = pd.concat(loop)["start"].min(), pd.concat(loop)["end"].max()
    main, *others = (
        Lane(lane.name, lane.bars[(lane.bars["end"] > start) & (lane.bars["start"] < end)])
        for lane in lanes
    )
    visible = [main, *(lane for lane in others if not lane.bars.empty)]
    return TimelineView(rank, float(start), float(end), steps, len(all_steps), visible)


def _steps_to_show(steps: pd.DataFrame) -> pd.DataFrame:
    if len(steps) <= _WHOLE_RUN_STEPS:
        return steps
    totals = steps.groupby("loader", observed=True, dropna=False)["duration"].transform("sum")
    last = int(np.flatnonzero(totals == totals.max())[-1])
    return steps.iloc[max(last + 1 - _LAST_STEPS, 0) : last + 1]


def _lanes(
    calls: pd.DataFrame,
    batches: pd.DataFrame,
    steps: pd.DataFrame,
    epochs: pd.DataFrame,
    loop_at: tuple[int, int],
) -> Iterator[Lane]:
    loop_pid, loop_thread = loop_at
    batches = batches[batches["worker"].notna()]
    if not batches.empty:  # their lanes show whole batches
        calls = calls[calls["worker"].isna()]
    calls = _where_the_stage_changes(calls)
    in_loop = ((calls["pid"] == loop_pid) & (calls["thread"] == loop_thread)).fillna(False)
    pieces = [_bars(steps, "start", "duration", "other"), *_start_and_stop(epochs)]
    yield Lane("main process", pd.concat([*pieces, _call_bars(calls[in_loop])], ignore_index=True))

    several = batches["loader"].nunique() > 1
    for (loader, worker), own in batches.groupby(["loader", "worker"], observed=True):
        bars = _bars(own, "fetch_start", "fetch_time", LOADING)
        bars["batch"] = own["batch"].astype("float64")
        bars["taken"] = own["wait_start"] + own["wait_time"]
        bars["kind"] = bars["kind"].where(own["consumed"].fillna(True).astype(bool), UNUSED)
        yield Lane(f"{loader} worker {worker}" if several else f"worker {worker}", bars)

    elsewhere = calls[~in_loop].groupby(["pid", "thread"])
    busiest = elsewhere["duration"].sum().nlargest(_MOST_OTHER_LANES).sort_index()
    for pid, thread in busiest.index:
        own = elsewhere.get_group((pid, thread))
        worker = own["worker"].iloc[0]
        name = f"thread {thread}" if pid == loop_pid else f"process {pid}"
        yield Lane(name if pd.isna(worker) else f"worker {worker}", _call_bars(own))


def _where_the_stage_changes(calls: pd.DataFrame) -> pd.DataFrame:
    """A call inside another of its own stage would only repaint it in the same colour."""
    stages = calls["stage"].cat.codes.to_numpy()
    parents = pd.Index(calls["id"].to_numpy("int64")).get_indexer(
        pd.Index(calls["parent"].to_numpy("int64", na_value=-1))
    )
    changes: np.ndarray = (parents < 0) | (stages != stages[parents])
    return calls[changes]


def _call_bars(calls: pd.DataFrame) -> pd.DataFrame:
    bars = _bars(calls, "start", "duration", "")
    bars["kind"] = calls["stage"].astype(object)
    bars["batch"] = calls["batch"].astype("float64").where(calls["stage"] == "wait")
    return bars.dropna(subset=["start", "end"])


def _start_and_stop(epochs: pd.DataFrame) -> list[pd.DataFrame]:
    with_workers = epochs[epochs["workers"].fillna(0) > 0]
    return [
        _bars(with_workers, "start", "iter_time", START_STOP),
        _bars(with_workers, "shutdown_start", "shutdown_time", START_STOP),
    ]


def _bars(table: pd.DataFrame, start: str, duration: str, kind: str) -> pd.DataFrame:
    """Rows that were not measured get missing ends, which no view contains."""
    ends = {"start": table[start], "end": table[start] + table[duration]}
    return pd.DataFrame(ends).assign(kind=pd.Series(kind, table.index, object), batch=np.nan)


def coarsened(bars: pd.DataFrame, start: float, end: float, cells: int) -> pd.DataFrame:
    """At most `cells` bars: each cell of the view takes the kind that covers its middle."""
    if len(bars) <= cells:
        return bars
    edges = np.linspace(start, end, cells + 1)
    middles = (edges[:-1] + edges[1:]) / 2
    firsts, lasts = (np.searchsorted(middles, bars[column]) for column in ("start", "end"))
    codes, kinds = pd.factorize(bars["kind"])
    painted = np.full(cells, -1)
    for bar in np.flatnonzero(lasts > firsts):
        painted[firsts[bar] : lasts[bar]] = codes[bar]
    changes = np.flatnonzero(np.diff(painted, prepend=-2))
    runs = pd.DataFrame({"start": edges[changes], "end": edges[np.append(changes[1:], cells)]})
    filled = painted[changes] >= 0
    return runs[filled].assign(kind=kinds[painted[changes][filled]], batch=np.nan)
