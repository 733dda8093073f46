"""While no step comes, the heartbeat says where the loop and its workers are."""

import ctypes
import faulthandler
import gc
import json
import os
import signal
import socket
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from planted import UNFORKED
from torch.utils.data import DataLoader, Subset

import timepatch
from timepatch._analysis.sightings import sightings
from timepatch._capture.stalls import watch
from timepatch._cli.watch import status
from timepatch._monitor import pulse
from timepatch._profile import profile_targets
from timepatch._storage.heartbeat import (
    IDLE,
    Heartbeat,
    Whereabouts,
    read_heartbeat,
    write_heartbeat,
)

pytestmark = pytest.mark.skipif(os.name != "posix", reason="forks, and calls the C library")


class Hanging(torch.utils.data.Dataset):
    """Sample 13 takes until someone opens a pipe, or its other end."""

    def __init__(self, pipe, holds_gil=False):
        self.pipe, self.holds_gil = os.fsencode(pipe), holds_gil

    def __len__(self):
        return 24

    def __getitem__(self, index):
        if index == 13:
            library = ctypes.PyDLL(None) if self.holds_gil else ctypes.CDLL(None)
            assert library.open(self.pipe, os.O_RDONLY) >= 0  # stuck here, and not interrupted
        return torch.zeros(4)


@pytest.fixture
def stall(tmp_path, monkeypatch):
    """Trains until a heartbeat meets the condition, lets sample 13 go, and gives that heartbeat."""
    os.mkfifo(pipe := tmp_path / "pipe")
    monkeypatch.setattr(pulse, "_LOOK_EVERY", 0.05)
    monkeypatch.setattr(pulse, "_SHORTEST_STALL", 0.2)
    monkeypatch.setattr(watch, "_USUAL_STEPS", 0)  # or a worker's slow start would be waited thrice

    def run(condition, holds_gil=False, indices=None, **loading):
        beats, deadline = [], time.monotonic() + 300

        def write(directory, beat):
            write_heartbeat(directory, beat)
            if not beats and ((beat.loop and condition(beat)) or time.monotonic() > deadline):
                beats.append(read_heartbeat(directory))
                os.close(os.open(pipe, os.O_WRONLY))

        monkeypatch.setattr(pulse, "write_heartbeat", write)
        dataset, model = Hanging(pipe, holds_gil), torch.nn.Linear(4, 1)
        with timepatch.monitor(tmp_path / "run", every=0.5):
            for batch in DataLoader(Subset(dataset, indices) if indices else dataset, 2, **loading):
                model(batch).sum().backward()
        return beats[0]

    return run


def is_at_pipe(place):
    return "library.open(" in str(place.code)


def said(beat, age=0.0):
    return " ".join(status.about_stalls({0: (beat, age)}, has_ranks=False))


@pytest.mark.parametrize("start", ["fork", UNFORKED])
def test_a_stuck_worker_is_found_at_its_line_and_sample(stall, start):
    def has_settled(beat):
        doing = [(one.sample, one.doing) for one in beat.workers]
        is_waiting = beat.steps >= 5 and beat.loop.doing == "waiting for its workers"
        is_loading = doing == [("13", "loading a batch"), (None, IDLE)]
        return is_waiting and is_loading and is_at_pipe(beat.workers[0])

    beat = stall(has_settled, num_workers=2, multiprocessing_context=start)
    assert beat.loop.code.startswith("for batch in DataLoader")
    assert "The loop is waiting for its workers, at test_stalls.py:" in said(beat)
    assert "Worker 0 is reading sample 13, at test_stalls.py:" in said(beat)
    assert "`assert library.open(" in said(beat)


def test_with_no_workers_the_loop_has_the_index_in_the_loaders_dataset(stall):
    def own_state():
        handlers = [signal.getsignal(number) for number in range(1, signal.SIGCHLD)]
        return handlers, faulthandler.is_enabled(), gc.isenabled(), sys.getprofile()

    def is_stuck(beat):  # and not paused on the way there
        return beat.loop.unmoved > 0.3 and is_at_pipe(beat.loop)

    before = own_state()
    beat = stall(is_stuck, indices=range(10, 20))
    assert (beat.loop.sample, beat.workers) == ("3", ())
    assert is_stuck(beat)
    assert own_state() == before


def test_a_worker_that_holds_the_gil_is_said_to_give_no_answer(stall, monkeypatch):
    def is_silent(beat):
        return beat.steps >= 5 and beat.workers[0].silent and beat.workers[0].unmoved >= 0.3

    monkeypatch.setattr(status, "_UNMOVED", 0.3)
    beat = stall(is_silent, holds_gil=True, num_workers=1)
    assert beat.workers[0].location is None
    assert "Worker 0 gives no answer" in said(beat)


@pytest.mark.parametrize(("workers", "monitored"), [(0, False), (1, False), (1, True)])
def test_a_stall_stays_in_the_recording(tmp_path, monkeypatch, workers, monitored):
    os.mkfifo(pipe := tmp_path / "pipe")
    places, note, stuck = watch.StallWatch.places, watch.StallWatch._note, []

    def looking(self):
        found = places(self)
        if self.session.steps.done >= 5:
            stuck.extend(one for one in found if is_at_pipe(one))
        return found

    def noting(self, start, end):
        note(self, start, end)
        if len(stuck) >= 2 and pipe.exists():  # a step may have been ending during the first look
            os.close(os.open(pipe, os.O_WRONLY))
            pipe.unlink()

    monkeypatch.setattr(watch, "_SHORTEST_STALL", 0.1)
    monkeypatch.setattr(watch.StallWatch, "places", looking)
    monkeypatch.setattr(watch.StallWatch, "_note", noting)
    model = torch.nn.Linear(4, 1)
    start = (lambda: timepatch.monitor(tmp_path / "run")) if monitored else under_run
    with start() as recorder:
        for batch in DataLoader(Hanging(pipe), 2, num_workers=workers):
            model(batch).sum().backward()
    # A pause on the way to the pipe, or from it, is rightly seen too.
    *_, seen = filter(is_at_pipe, sightings(recorder._recording(), 0, [6]))
    assert (seen.sample, seen.worker) == ("13", 0 if workers else None)
    assert seen.code.startswith("assert library.open(")
    assert seen.location.startswith(f"{__file__}:")


@pytest.mark.parametrize(
    ("elapsed", "cpu_time", "looks"),
    [(0.25, 0, 1), (6, 6, 1), (6, 0.1, 0)],
    ids=["asleep", "computing with the GIL", "suspended"],
)
def test_the_line_at_which_a_suspended_job_wakes_is_not_blamed(
    monkeypatch, elapsed, cpu_time, looks
):
    times, made = SimpleNamespace(now=0.0, cpu=0.0), []

    def wait(_):
        is_over, times.now, times.cpu = times.now > 0, elapsed, cpu_time
        return is_over

    clocks = SimpleNamespace(monotonic=lambda: times.now, process_time=lambda: times.cpu)
    monkeypatch.setattr(watch, "time", clocks)
    watcher = SimpleNamespace(_over=SimpleNamespace(wait=wait), _look=made.append)
    watch.StallWatch._watch_until_stopped(watcher)
    assert len(made) == looks


def test_looks_get_rarer_as_a_run_gets_longer():
    assert list(map(watch._time_between_looks, (0, 100, 10_000))) == [0.25, 0.5, 1.0]


def under_run():
    return profile_targets((), budget=0.05, operators=False)


def beat_of(**changes):
    usual = Heartbeat(time.time(), 1.0, socket.gethostname(), os.getpid(), 50, 0.01, 0.01)
    return replace(usual, **changes)


def test_silence_is_not_taken_for_more_than_it_shows():
    assert said(beat_of(), age=2.0) == ""
    assert "is there" in said(beat_of(), age=60.0)
    assert "may be dead" in said(beat_of(host="elsewhere"), age=60.0)


def test_a_pause_is_set_against_earlier_ones():
    place = Whereabouts(1, doing="in torch.save", location="/a/train.py:9")
    assert said(beat_of(quiet=8.0, longest_pause=20.0, loop=place)) == (
        "No step for 8.00 s (one usually takes 10.0 ms; an earlier pause lasted 20.0 s). "
        "The loop is in torch.save, at train.py:9."
    )


def test_the_rank_that_is_elsewhere_comes_first():
    waiting, saving = (Whereabouts(1, location=f"train.py:{line}") for line in (5, 9))
    beats = {n: (beat_of(quiet=9.0, loop=saving if n == 2 else waiting), 0.0) for n in range(4)}
    first, second = status.about_stalls(beats, has_ranks=True)
    assert first.startswith("Rank 2: ")
    assert second.startswith("Ranks 0, 1 and 3: ")


def test_a_long_step_is_no_stall_where_steps_are_long(tmp_path, monkeypatch):
    def is_paced(beat):
        return beat.usual_step and 0.05 < beat.quiet < 0.8

    beats = []
    monkeypatch.setattr(pulse, "write_heartbeat", lambda _, beat: beats.append(beat))
    monkeypatch.setattr(pulse, "_LOOK_EVERY", 0.02)
    monkeypatch.setattr(pulse, "_SHORTEST_STALL", 0.05)
    monkeypatch.setattr(watch, "_SHORTEST_STALL", 0.04)
    with timepatch.monitor(tmp_path, every=0.02):
        for _ in range(100):
            time.sleep(0.3)
            timepatch.step()
            if any(map(is_paced, beats)):
                break
    assert {beat.loop for beat in filter(is_paced, beats)} == {None}


@pytest.mark.parametrize(
    "damage", [{"quiet": "long"}, {"quiet": 1e999}, {"loop": 3}, {"pid": None}]
)
def test_a_damaged_heartbeat_is_none(tmp_path, damage):
    write_heartbeat(tmp_path, beat := beat_of())
    assert read_heartbeat(tmp_path) == beat
    file = tmp_path / "heartbeat.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | damage))
    assert read_heartbeat(tmp_path) is None
