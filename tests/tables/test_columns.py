"""Readings, our own cost, the loop's thread and labels, from raw rows to tables."""

import json
import os
import threading

import numpy as np
import pytest
import torch

import timepatch
from timepatch._output.csv import write_csv
from timepatch._recording import rows
from timepatch._recording.rows import Beat, Block, Fetch, Pass, Site, StepRule, TimerCost
from timepatch._tables import schema
from timepatch._tables.build import build
from timepatch._tables.loop_thread import loop_threads

LOOP, SIDE = 1, 2
OUTER, INNER, OVERHEAD, PROBE, WAIT, BACKWARD = range(6)
SITES = [
    *(Site(name, "forward") for name in ("outer", "inner", "overhead", "probe")),
    Site("wait", "wait", "loader"),
    Site("backward", "backward"),
]
COSTS = ((rows.CALL, TimerCost(1, 10)), (rows.NODE, TimerCost(3, 0)))


def row(head, start, end, key=rows.NO_KEY, thread=LOOP):
    return rows.pack(head, start, end, key, thread)


def reading(site, time, value, thread=LOOP):
    return row(site | rows.READING, time, time, value, thread)


def block(*written, notes=(), costs=COSTS):
    return Block(7, 0, None, b"".join(written), rows.pack_notes(notes), ("",), costs=costs)


def built(*blocks):
    """Steps end at 1000, 2000 and 3000."""
    beats = block(notes=[Beat(StepRule.BY_HAND, t, LOOP, None) for t in (1000, 2000, 3000)])
    environment = {"rank": 0, "loaders": {}, "truncated": False, "not_measured": {}}
    blocks = [*blocks, beats._replace(costs=())]
    return build(
        rows.Snapshot(7, 0, 4000, None, blocks, b"", SITES, frozenset(), 99, 0, None, environment)
    )


def nanoseconds(column):
    return [None if np.isnan(value) else round(value * 1e9) for value in column]


def test_overhead_is_a_calls_own_and_its_childrens_within_its_self_time():
    recording = built(
        block(
            *(row(INNER, 110, 120), row(INNER, 130, 140), row(OUTER, 100, 200)),
            *(row(INNER, 1101, 1104), row(OUTER, 1100, 1105)),
            row(INNER, 1200, 1210, thread=SIDE),
            *(reading(OVERHEAD, 1000, 500), reading(OVERHEAD, 1500, 400, thread=SIDE)),
        )
    )
    assert nanoseconds(recording.calls["overhead"]) == [21, 1, 1, 2, 1, 1]
    assert nanoseconds(recording.steps["overhead"])[:2] == [23 + 10 + 500, 3 + 10]


def test_a_span_round_the_steps_takes_no_cost_from_them():
    recording = built(block(row(INNER, 100, 200), row(INNER, 1100, 1200), row(OUTER, 0, 3500)))
    assert nanoseconds(recording.steps["overhead"]) == [11, 11, 0]


def test_the_cost_of_nodes_goes_to_the_layers_backward_row():
    nodes = [row(5 | rows.NODE, start, start + 50, key=9) for start in (310, 360)]
    layer, whole = row(OUTER | rows.LAYER, 100, 200, 9), row(BACKWARD | rows.BACKWARD, 300, 500, 5)
    assert nanoseconds(built(block(layer, *nodes, whole)).calls["overhead"]) == [1, 1, 6]


def test_a_batch_has_the_cost_inside_its_fetch():
    source = Pass(7 << 32, WAIT, 0, 0, 1, 0, False, False)
    fetch = Fetch(source.key, 0, 90, 300, LOOP, True, 1, None, None, None)
    inside = row(INNER, 110, 120), row(OUTER, 100, 200), reading(OVERHEAD, 250, 40)
    recording = built(block(*inside, row(INNER, 400, 500), notes=[source, fetch]))
    assert nanoseconds(recording.batches["overhead"]) == [1 + 11 + 10 + 40]


def test_a_block_without_costs_takes_its_neighbours_or_else_has_none():
    bare = block(row(INNER, 100, 200), costs=())
    assert nanoseconds(built(bare, block()).calls["overhead"]) == [1]
    assert nanoseconds(built(bare).calls["overhead"]) == [None]
    assert nanoseconds(built(bare).steps["overhead"]) == [None] * 3


@pytest.mark.parametrize(("combine", "first"), [("sum", 27), ("max", 9), ("last", 4)])
def test_one_line_of_the_schema_makes_a_column_of_readings(combine, first, monkeypatch):
    monkeypatch.setitem(schema.READINGS, "probe", schema.Reading(schema.INTEGER, combine))
    monkeypatch.setitem(schema.STEPS, "probe", schema.INTEGER)
    values = {10: 5, 20: 9, 30: 8, 40: 1, 1000: 4, 2001: 0, 3500: 99}
    recording = built(block(*(reading(PROBE, time, value) for time, value in values.items())))
    assert recording.steps["probe"].fillna(-1).tolist() == [first, -1, 0]
    assert recording.calls.empty


def test_the_loop_is_the_thread_that_computes_whatever_another_times(fake):
    model = torch.nn.Linear(1, 1)

    def aside():
        with run.span("aside"):
            fake.sleep(100)

    with timepatch.profile(model) as run:
        thread = threading.Thread(target=aside)
        thread.start(), thread.join()
        model(torch.ones(1)), model(torch.ones(1))
    recording = run._recording()
    stepless = schema.Recording(calls=recording.call_slices, environment=recording.environment)
    here = {0: (os.getpid(), threading.get_ident())}
    assert loop_threads(recording) == loop_threads(stepless) == here


def test_any_text_is_a_label_in_every_output(tmp_path):
    odd, shown = "caf\udce9.jpg", r"caf\udce9.jpg"
    with timepatch.Recorder() as run:
        run._session.not_measured[odd] = odd
        with run.span(odd):
            pass
    loaded = timepatch.load(run.save(tmp_path / "run.parquet"))
    assert shown in set(loaded.to_dataframe()["name"])
    assert loaded.environment == run.environment
    assert loaded.environment["not_measured"][shown] == shown
    assert shown in write_csv(run._recording(), tmp_path / "run.csv").read_text()
    events = json.loads(run.to_trace(tmp_path / "trace.json").read_text())["traceEvents"]
    assert shown in {event["name"] for event in events}
    assert shown in run.to_html(tmp_path / "page.html").read_text(encoding="utf-8")
