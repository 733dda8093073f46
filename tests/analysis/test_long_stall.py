"""One step, or a few, that take a large part of the run."""

from dataclasses import replace

import made_up
import pytest
from made_up import MS, job

from timepatch import Timings
from timepatch._recording.events import COMPILING, RECOMPILE, STALL, WAITS_FOR_WORKERS
from timepatch._tables.schema import STEPS, conform

STUCK = {"worker": 1, "doing": "loading a batch", "sample": "165", "code": "data = fetch(url)"}


def findings(recording):
    return Timings(recording).report().findings


def hanging():
    recording = job(steps=80, workers=2, read=lambda index: 8.0 if index == 165 else MS)
    return made_up.thinned(recording, range(10))


def looked_at(recording, *workers):
    """One look for each of these places of a worker, while the loop waited for it."""
    waiting = {"location": "/a/train.py:30", "detail": {"doing": WAITS_FOR_WORKERS}}
    look = {"kind": STALL, "step": 41, "duration": 7.0 / len(workers)}
    rows = [
        look | {"start": float(number)} | place
        for number, worker in enumerate(workers)
        for place in (waiting, {"location": "/a/data.py:7", "detail": worker})
    ]
    return made_up.with_events(recording, *rows)


def test_the_sample_and_the_line_are_the_workers_and_the_loader_is_not_blamed():
    first, *others = findings(looked_at(hanging(), STUCK, STUCK))
    assert (first.code, first.location) == ("long_stall", "/a/data.py:7")
    assert (first.evidence["worker"], first.evidence["sample"]) == (1, "165")
    assert "sample 165, at data.py:7, `data = fetch(url)`" in first.message
    assert first.saving == pytest.approx(0.75, abs=0.02)
    assert not {"loader_starved", "both_bound"} & {one.code for one in others}


def test_a_batch_of_many_slow_samples_gives_the_line_but_no_sample():
    first = findings(looked_at(hanging(), *(STUCK | {"sample": str(n)} for n in range(4))))[0]
    assert (first.location, first.evidence["sample"]) == ("/a/data.py:7", None)


def test_a_place_that_had_little_of_the_stall_is_not_named():
    first = findings(looked_at(hanging(), *(STUCK | {"worker": n} for n in range(3))))[0]
    assert (first.code, first.location, first.evidence["worker"]) == ("long_stall", None, None)


def test_a_stall_among_the_steps_that_a_long_run_has_thinned_is_found():
    recording = looked_at(hanging(), STUCK)
    steps, calls, batches = recording.steps, recording.calls, recording.batches
    recording = replace(
        recording,
        steps=conform(steps.assign(thinned=steps["step"].between(30, 59)), STEPS),
        calls=calls[~calls["step"].between(30, 59)].reset_index(drop=True),
        batches=batches[~batches["step"].between(30, 59)].reset_index(drop=True),
    )
    first = findings(recording)[0]
    assert (first.code, first.evidence["sample"]) == ("long_stall", "165")


def test_a_stall_that_watch_has_shown_is_kept_though_the_run_is_long():
    recording = job(steps=200, other=lambda step: 0.5 + 6.0 * (step == 150))
    assert "long_stall" in [one.code for one in findings(recording)]


@pytest.mark.parametrize(
    "settings",
    [
        {"other": lambda step: 0.6 * (step == 15)},
        {"other": lambda step: 9.0 * (step == 0)},
        {"other": lambda step: 3.0 * (step % 20 == 19), "steps": 70},
        {"other": lambda step: 0.1 + 1.5 * (step == 15), "steps": 200},
        {"workers": 2, "startup": 9.0},
    ],
    ids=["short", "warm-up", "periodic", "a small part", "start-up"],
)
def test_other_slow_steps_are_no_long_stall(settings):
    assert "long_stall" not in [one.code for one in findings(job(**settings))]


def stalled_in(name, stage):
    recording = job(steps=80, calls={name: lambda step: 8.0 * (step == 41)})
    stages = recording.calls["stage"].cat.rename_categories({"call": stage})
    return replace(recording, calls=recording.calls.assign(stage=stages))


def test_a_stall_that_compiled_again_is_left_to_the_finding_on_that():
    compiled = {"kind": RECOMPILE, "step": 41, "duration": 7.5, "detail": "step: lr == 0.1"}
    found = findings(made_up.with_events(stalled_in(COMPILING, "compile"), compiled))
    assert found[0].code == "recompiles"
    assert "long_stall" not in {one.code for one in found}


@pytest.mark.parametrize("on_core", [0.0, 1.0, float("nan")])
def test_a_timeout_is_advised_unless_the_stall_was_seen_to_compute(on_core):
    look = {"kind": STALL, "step": 41, "duration": 7.0, "location": "/a/train.py:9", "detail": {}}
    recording = made_up.with_events(stalled_in("upload", "call"), look)
    steps = recording.steps.assign(cpu_time=recording.steps["duration"])
    steps.loc[steps["step"] == 41, "cpu_time"] *= on_core
    assert ("timeout" in findings(replace(recording, steps=steps))[0].message) == (on_core != 1)
