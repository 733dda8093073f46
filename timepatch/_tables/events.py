"""The tables of rare events, of exchanges between ranks, and of layers."""

from __future__ import annotations

import numpy as np
import pandas as pd

from timepatch._recording.exchanges import Exchange
from timepatch._tables import schema
from timepatch._tables.arrays import NONE, Integers, pick
from timepatch._tables.intervals import containing
from timepatch._tables.labels import as_label, with_labels
from timepatch._tables.loads import Loads
from timepatch._tables.notes import integers
from timepatch._tables.processes import Process
from timepatch._tables.run import Run
from timepatch._tables.timeline import Timeline


def steps_at(
    run: Run, timeline: Timeline, loads: Loads, process: Process, times: Integers
) -> Integers:
    """The recorded step that each moment counts toward: in a worker, the one that got its batch."""
    if process is run.main:
        step = containing(timeline.starts, timeline.ends, times)
        is_recorded = (step >= timeline.recorded.start) & (step < timeline.recorded.stop)
        return np.where(is_recorded, step, NONE)
    order = np.argsort(process.fetches["start"], kind="stable")
    fetch = containing(process.fetches["start"][order], process.fetches["end"][order], times)
    return pick(loads.step, pick(loads.of_fetch[process][order], fetch))


def events_table(run: Run, timeline: Timeline, loads: Loads) -> pd.DataFrame:
    rows = []
    for process in run.processes:
        events = process.notes.events
        middles = integers([(event.start + event.end) // 2 for event in events])
        steps = steps_at(run, timeline, loads, process, middles).tolist()
        rows += [
            {
                "rank": run.snapshot.environment["rank"],
                "kind": event.kind,
                "step": None if step == NONE else step,
                "worker": process.worker,
                "pid": run.pids[process],
                "start": (event.start - run.snapshot.start) / 1e9,
                "duration": (event.end - event.start) / 1e9,
                "location": event.location,
                "detail": event.detail,
            }
            for event, step, middle in zip(events, steps, middles.tolist(), strict=True)
            if step != NONE or timeline.opens <= middle <= timeline.closes
        ]
    rows.sort(key=lambda row: row["start"])
    return schema.conform(pd.DataFrame(with_labels(rows)) if rows else {}, schema.EVENTS)


def exchanges_table(run: Run, timeline: Timeline, loads: Loads) -> pd.DataFrame:
    notes = [one for one in run.main.notes.exchanges if one.thread in (None, timeline.loop_thread)]
    if not notes:
        return schema.conform({}, schema.EXCHANGES)
    noted = pd.DataFrame(notes, columns=Exchange._fields)
    step = steps_at(
        run, timeline, loads, run.main, ((noted["start"] + noted["end"]) // 2).to_numpy()
    )
    table = noted.assign(
        rank=run.snapshot.environment["rank"],
        step=step,
        start=(noted["start"] - run.snapshot.start) / 1e9,
        duration=(noted["end"] - noted["start"]) / 1e9,
        in_flight=noted["in_flight"].astype(float) / 1e9,
        bytes=noted["size"],
        **{n: noted[n].map(as_label, na_action="ignore") for n in ("group", "location")},
    )
    return schema.conform(table[step != NONE], schema.EXCHANGES)


def layers_table(run: Run) -> pd.DataFrame:
    rank = run.snapshot.environment["rank"]
    types = {site.name: site.type for site in run.sites if site.type is not None}
    facts = run.snapshot.environment.get("layers", {})
    rows = [
        {"rank": rank, "name": name, "type": kind, **facts.get(name, {})}
        for name, kind in types.items()
    ]
    return schema.conform(pd.DataFrame(with_labels(rows)), schema.LAYERS)
