"""A run that is written a part at a time, from a backlog on its rows, equals one built whole."""

import contextlib
import gc
import itertools
import math
import random
from types import SimpleNamespace
from unittest import mock

import jobs_in_parts
import pandas as pd
import pytest
import torch
from simulated_device import Kernel, to_device

import timepatch
from timepatch._capture.lines import settrace
from timepatch._capture.runtime import garbage
from timepatch._profile import profile_targets
from timepatch._recording import clock, rows
from timepatch._recording.feed import Description, Opening, Update, encoded
from timepatch._recording.loader_events import SENDING
from timepatch._storage import folder
from timepatch._storage.spool import SpoolWriter
from timepatch._tables import backlog
from timepatch._tables.build import build
from timepatch._writer.writer import Writer

COSTS = ((rows.CALL, rows.TimerCost(30, 70)), (rows.NODE, rows.TimerCost(50, 0)))


def no_loader_but_for_evaluation(pause):
    model = jobs_in_parts.Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    loader = torch.utils.data.DataLoader(jobs_in_parts.Samples(), 3)
    with timepatch.profile() as run:
        for _ in range(2):
            model.train()
            for _ in range(12):
                model(torch.ones(2)).sum().backward()
                pause(run)
                optimizer.step()
            model.eval()
            with torch.no_grad():
                for x in loader:
                    model(x)
                    pause(run)
    return run


def evaluation_while_batches_lie_ready(pause):
    model = jobs_in_parts.Net()
    training, validation = (
        torch.utils.data.DataLoader(jobs_in_parts.Samples(), 3, num_workers=1) for _ in range(2)
    )
    with timepatch.profile(operators=False) as run:
        for number, x in enumerate(training):
            model(x).sum().backward()
            pause(run)
            for y in validation if number % 5 == 3 else ():
                with torch.no_grad():
                    model(y)
                pause(run)
    return run


def batches_read_ahead_under_a_budget(pause):
    from accelerate import Accelerator

    model = jobs_in_parts.Net()
    with profile_targets((), budget=0.01, operators=False) as run:
        for x in Accelerator(cpu=True).prepare(
            torch.utils.data.DataLoader(jobs_in_parts.Samples())
        ):
            model(x).sum().backward()
            pause(run)
    return run


def collate_and_collect(samples):
    gc.collect(0)
    return torch.stack(samples)


def collections_in_batches_that_lie_ready(pause):
    model = jobs_in_parts.Net()
    loader = torch.utils.data.DataLoader(
        jobs_in_parts.Samples(), num_workers=1, prefetch_factor=8, collate_fn=collate_and_collect
    )
    with mock.patch.object(garbage, "NOTICEABLE", 0), timepatch.profile(operators=False) as run:
        for x in loader:
            model(x).sum().backward()
            pause(run)
    assert (run._recording().events["kind"] == "gc").sum() == len(loader)
    return run


class Killed(BaseException):
    pass


def written_and_whole(job, path, chance, writers_share=1):
    """The job's rows go to a spool in updates that were cut at arbitrary moments.

    The writer is killed after its share of them, which leaves the rest to the reader.
    """
    snapshots = []
    run = job(lambda run: chance() and snapshots.append(run._session.snapshot()))
    last = run._session.snapshot()
    blocks = [block._replace(costs=COSTS) for block in last.blocks]
    launch, updates, sent, read = folder.launch(0, 1, 0), [], 0, 0
    for snapshot in [*snapshots, last]:
        described = Description(snapshot.sites, snapshot.watched, snapshot.environment, launch)
        new, sent = blocks[sent : len(snapshot.blocks)], len(snapshot.blocks)
        times, read = snapshot.device_times[read:], len(snapshot.device_times)
        updates.append(Update(snapshot.end, new, times, 0, described))
    updates[-1] = updates[-1]._replace(is_last=True, end_usage=last.end_usage)
    directory = folder.claim(path, 1000, launch)
    spool = SpoolWriter(directory)
    records = [encoded(message) for message in (Opening(last.pid, last.start), *updates)]
    for_writer = int(writers_share * len(records))
    for record in records[:for_writer]:
        spool.append(record)
    program = SimpleNamespace(
        every=1000,
        keeps_all=False,
        is_over=False,
        memory=None,
        silence=0.0,
        wait=mock.Mock(side_effect=Killed),
    )
    with contextlib.suppress(Killed):
        Writer(directory, program, lambda _: None).run()
    for record in records[for_writer:]:
        spool.append(record)
    folder.mark_ended(directory, folder.FINISHED)
    return timepatch.load(path)._recording(), build(last._replace(blocks=blocks))


def in_order(table, columns):
    table = table.astype(dict.fromkeys(table.select_dtypes("category"), object))
    return table.sort_values(columns, kind="stable", ignore_index=True)


# With a share under 1, the writer and the reader each build some of the parts.
@pytest.mark.parametrize(
    ("job", "writers_share"),
    [
        (batches_read_ahead_under_a_budget, 0.6),
        (jobs_in_parts.persistent_workers, 1),
        (jobs_in_parts.a_stream_in_a_worker, 0.6),
        (no_loader_but_for_evaluation, 0.6),
        (evaluation_while_batches_lie_ready, 0.6),
        (collections_in_batches_that_lie_ready, 1),
    ],
)
def test_a_run_written_in_parts_equals_one_build(job, writers_share, tmp_path, monkeypatch):
    monkeypatch.setattr(backlog, "_PART_BYTES", 1)
    monkeypatch.setattr(backlog, "_SETTLING", 0)
    # Real time chooses the deep steps, and a part that has none would have no lines to estimate.
    monkeypatch.setattr(settrace, "_DEEP_SHARE", math.inf)
    seals, forget = [], backlog.Backlog._forget
    monkeypatch.setattr(backlog.Backlog, "_forget", lambda *args: seals.append(forget(*args)))
    chance = random.Random(1)
    written, whole = written_and_whole(job, tmp_path, lambda: chance.random() < 0.13, writers_share)
    assert len(seals) >= 2

    for name, order in (
        ("steps", ["step"]),
        ("batches", ["loader", "epoch", "batch"]),
        ("epochs", ["start"]),
        ("events", ["start"]),
        ("layers", ["name"]),
    ):
        one, other = (in_order(getattr(each, name), order) for each in (written, whole))
        for table in (one, other) if name == "steps" else ():  # a span is seen once it has ended
            table["other"] += table.pop("call").fillna(0)
        for column in ("worker_memory", "worker_allocated") if name == "batches" else ():
            other[column] = other[column].mask(one[column].isna())  # one reading may be let go
        if name == "events":  # a worker tells of sending with its next batch, which may be late
            is_late = (other["kind"] == SENDING) & ~other["start"].isin(one["start"])
            other = other[~is_late].reset_index(drop=True)
        pd.testing.assert_frame_equal(one, other, obj=name)

    def calls(recording):
        table = recording.calls
        is_span = table["name"].isin(["all", "epoch"])
        parents = table["name"].astype(object).mask(is_span).reindex(table["parent"].fillna(-1))
        table = table.assign(parent=parents.to_numpy()).drop(columns="id")
        table.loc[is_span, ["self_time", "overhead"]] = 0
        return in_order(table, ["start", "duration"])

    pd.testing.assert_frame_equal(calls(written), calls(whole))
    for key in (["step"], ["file", "line", "code"]):  # estimates depend on the steps around
        one, other = (in_order(each.lines[key].drop_duplicates(), key) for each in (written, whole))
        pd.testing.assert_frame_equal(one, other)
    assert written.environment.pop("monitor")["state"] == "finished"
    assert written.environment == whole.environment


def test_an_event_that_spans_sealed_steps_is_kept_once(tmp_path, monkeypatch):
    monkeypatch.setattr(backlog, "_PART_BYTES", 1)
    monkeypatch.setattr(backlog, "_SETTLING", 0)

    def job(pause):
        with timepatch.Recorder() as run:
            for _ in range(3):
                start = clock.now()
                for _ in range(3):
                    run.step()
                    pause(run)
                run._session.journal.note(rows.Event("gil_wait", start, clock.now(), None, "{}"))
            run.step()
        return run

    written, whole = written_and_whole(job, tmp_path, lambda: True)
    assert len(whole.events) == 3
    assert written.events["start"].tolist() == whole.events["start"].tolist()


def test_a_devices_times_are_kept_across_parts(fake, simulation, tmp_path, monkeypatch):
    monkeypatch.setattr(backlog, "_PART_BYTES", 1)
    monkeypatch.setattr(backlog, "_SETTLING", 0)

    def job(pause):
        model = Kernel(0.002)
        with timepatch.profile(model) as run:
            for x in torch.utils.data.DataLoader(torch.ones(20, 2)):
                model(to_device(x)).sum().backward()
                pause(run)
        return run

    turns = itertools.cycle([False] * 5 + [True])
    written, whole = written_and_whole(job, tmp_path, lambda: next(turns), writers_share=0.8)
    assert len(list(tmp_path.glob("*/part-*"))) > 1
    assert written.calls["device_time"].count() >= 4
    assert written.calls["device_time"].equals(whole.calls["device_time"])
    assert written.kernels[["step", "start"]].equals(whole.kernels[["step", "start"]])


@pytest.mark.parametrize("writers_share", [1, 0.6])
def test_calls_outside_steps_are_sealed_too_each_once(writers_share, tmp_path, monkeypatch):
    monkeypatch.setattr(backlog, "_PART_BYTES", 2000)
    monkeypatch.setattr(backlog, "_MOST_BYTES", 2000)

    def job(pause):
        with timepatch.Recorder() as run:
            for _ in range(6):
                for _ in range(100):
                    with run.span("outer"), run.span("inner"):
                        pass
                pause(run)
        return run

    written, whole = written_and_whole(job, tmp_path, lambda: True, writers_share)
    pd.testing.assert_frame_equal(written.calls, whole.calls)
    assert len(list(tmp_path.glob("*/part-*"))) > 2
