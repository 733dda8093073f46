"""Slow loading comes with its reason, and with a remedy that fits it."""

from dataclasses import replace

import made_up
import pytest
from made_up import MS, READ, job

from timepatch import Timings
from timepatch._recording.loader_events import LINE_RUN

US = 1e-6
SAMPLE = 2**20 / 4  # bytes, in a made-up batch


def findings(recording):
    return {one.code: one for one in Timings(recording).report().findings}


def stream(delivering, read=45 * MS, **settings):
    """So many workers do the work, of the four that the loader has."""
    settings = {"iterable": True, "num_workers": 4, "batches_per_epoch": None} | settings
    recording = job(workers=delivering, steps=48, read=read, settings=settings)
    return replace(recording, epochs=recording.epochs.assign(workers=4))


@pytest.mark.parametrize("settings", [{}, {"shards": 1}])
def test_workers_that_deliver_nothing_are_the_cause_and_more_of_them_gain_nothing(settings):
    recording = stream(1, **settings)
    found = findings(recording)
    assert list(found) == ["idle_workers"]
    assert found["idle_workers"].evidence["idle_workers"] == 3
    resharded = Timings(stream(4)).report().to_dict()["totals"]["step_time"]
    before = Timings(recording).report().to_dict()["totals"]["step_time"]
    assert found["idle_workers"].saving == pytest.approx(1 - resharded / before, abs=0.05)
    for workers in (1, 8):
        assert Timings(recording).what_if(num_workers=workers).speedup == pytest.approx(1)
    assert "only 1 worker busy" in str(Timings(recording).what_if(num_workers=8))


def test_idle_workers_that_nobody_waits_for_are_only_a_remark():
    *_, last = findings(stream(2, read=MS)).values()
    assert (last.code, last.saving) == ("idle_workers", None)


def test_workers_that_all_deliver_or_whose_timings_were_lost_are_not_idle():
    even = stream(4)
    lost = even.batches.assign(worker=even.batches["worker"].mask(even.batches["worker"] == 3))
    for recording in (even, replace(even, batches=lost)):
        assert "idle_workers" not in findings(recording)


def test_one_large_shard_leaves_the_others_idle_for_most_of_an_epoch():
    recording = stream(1)
    worker = recording.batches["worker"].copy()
    worker[:4] = range(4)
    found = findings(replace(recording, batches=recording.batches.assign(worker=worker)))
    assert "worker 0 delivers 94% of the batches" in found["idle_workers"].message


def test_with_a_worker_for_each_shard_the_remedy_is_more_shards():
    recording = job(workers=2, steps=48, read=45 * MS, settings={"iterable": True, "shards": 2})
    found = findings(recording)["loader_starved"]
    assert (found.evidence["best_workers"], found.action) == (2, None)
    assert found.evidence["saving_if_resharded"] > 0.5
    assert Timings(recording).what_if(num_workers=6).speedup == pytest.approx(1)


def rows(row_bytes=2**20 / 512, **settings):
    usual = {"steps": 8, "batch_size": 512, "read": 40 * US, "transforms": {}, "on_core": 1.0}
    in_memory = {"in_memory": {"Table.x": row_bytes}}
    return findings(job(**usual | settings, settings=in_memory))


def test_rows_of_a_tensor_in_memory_are_to_be_taken_at_once():
    found = rows()
    assert (next(iter(found)), found["row_by_row"].evidence["rows"]) == ("row_by_row", 512)
    assert "loader_starved" not in found


@pytest.mark.parametrize(
    "settings",
    [{"row_bytes": 8}, {"read": MS}, {"transforms": {"Flip": 9 * US}}, {"read": US}],
    ids=["only labels", "more than indexing", "transformed", "no matter"],
)
def test_other_datasets_with_a_tensor_are_not_row_by_row(settings):
    assert "row_by_row" not in rows(**settings)


def slow_line(facts, workers=2, **line):
    """A job whose cores are full, so that more workers are no remedy."""
    recording = job(workers=workers, read=50 * MS, on_core=1, environment={"cores": {"usable": 2}})
    line |= {"self_time": 190 * MS, "inside": READ, "in_worker": True, "line": 7}
    run = {"kind": LINE_RUN, "step": 3, "duration": 47 * MS, "location": "/home/me/train.py:7"}
    usual = {"cpu_time": 46 * MS, "runqueue_time": 0, "read": 300, "from_storage": 0}
    runs = [run | {"detail": usual | {"sample": n % 3, "result": n} | facts(n)} for n in range(6)]
    return findings(made_up.with_events(made_up.with_lines(recording, line), *runs))


@pytest.mark.parametrize(
    ("facts", "evidence", "words"),
    [
        (lambda n: {"result": 5}, {"same_result": "always"}, "Run it once"),
        (lambda n: {"result": n % 3}, {"same_result": "for a sample"}, "for each sample once"),
        (lambda n: {"result": 5 if n else None}, {"same_result": None}, "That line computes. "),
        (lambda n: {"read": 40 * SAMPLE}, {"read_per_byte": 40}, "Read only what a sample needs"),
        (lambda n: {"read": SAMPLE}, {"read_per_byte": 1}, "halving its cost"),
        (lambda n: {"cpu_time": 0, "from_storage": SAMPLE}, {}, "waits for storage"),
        (lambda n: {"cpu_time": 0}, {"line_cpu_share": 0}, "waits off the CPU"),
        (lambda n: {"cpu_time": 7 * MS, "runqueue_time": 40 * MS}, {}, "That line computes"),
    ],
)
def test_a_slow_line_gets_the_remedy_that_its_runs_show(facts, evidence, words):
    found = slow_line(facts)["loader_starved"]
    assert {key: found.evidence[key] for key in evidence} == evidence
    assert words in found.message


def test_rows_of_a_data_frame_are_to_be_taken_from_arrays_unless_the_line_reads_a_file():
    indexing, reading = (
        slow_line(lambda n, read=read: {"read": read}, library="pandas")["loader_starved"].message
        for read in (0, 2 * SAMPLE)
    )
    assert ("to_numpy()" in indexing, "to_numpy()" in reading) == (True, False)


def test_ordinary_loading_that_nothing_would_help_is_no_finding():
    def codes(samples, loading):
        one_core = {"on_core": 1.0, "environment": {"cores": {"usable": 1}}, "transforms": {}}
        return findings(job(steps=8, batch_size=samples, read=loading / samples, **one_core))

    assert "loader_starved" not in codes(256, 10 * MS)
    assert "loader_starved" in codes(256, 24 * MS)
    assert "loader_starved" in codes(4, 10 * MS)
