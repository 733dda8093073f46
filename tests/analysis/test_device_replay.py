"""Host and device are replayed between the points where the queue drains. All times are exact."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from made_up import MS, job

from timepatch import Timings
from timepatch._tables import schema

STEPS = 20


def gap(host, work=0.0):
    """Untimed code, which queues its work at its very end."""
    return None, host, work


def played(*parts, most_lag=np.inf):
    """Steps with no loader, made of (stage, host's seconds, device's seconds)."""
    stretches, calls, starts, now, free = [], [], [], 0.0, 0.0
    for step in range(STEPS):
        starts.append(now)
        for line, (stage, host, work) in enumerate(parts):
            start, reached = now, max(free, now)
            now = (reached if stage in ("sync", "to_device") else now) + host
            free = max(reached, start if stage else now) + work
            now = max(now, free - most_lag)  # a full queue holds the host back
            elapsed, end_lag = max(free, now) - reached, max(free - now, 0.0)
            row = {"rank": 0, "step": step, "stage": stage, "name": stage, "device": "sim:0"}
            row |= {"start": start, "duration": now - start, "device_time": elapsed}
            stretches.append(
                row
                | {"stream": 0, "blocks": stage == "sync", "location": f"train.py:{line}"}
                | {"lag": reached - start, "end_lag": end_lag, "busy_time": min(elapsed, end_lag)}
                | {"starved_time": 0.0 if end_lag else elapsed}
            )
            if stage:
                calls.append(row | {"id": len(calls), "self_time": now - start, "thread": 1})
    steps = {"rank": 0, "step": range(STEPS), "start": starts, "thread": 1, "detailed": True}
    steps["duration"] = np.diff([*starts, now])
    return replace(
        job(loader=None, steps=STEPS, device="sim:0"),
        steps=schema.conform(pd.DataFrame(steps), schema.STEPS),
        calls=schema.conform(pd.DataFrame(calls), schema.CALLS),
        device_stretches=schema.conform(pd.DataFrame(stretches), schema.DEVICE_STRETCHES),
    )


def step_time(recording, **scale):
    return Timings(recording).what_if(scale=scale).step_time


def totals(recording):
    return Timings(recording).report().to_dict()["totals"]


FORWARD, BACKWARD, READ = ("forward", MS, 15 * MS), ("backward", MS, 25 * MS), ("sync", 0.0, 0.0)


@pytest.mark.parametrize(
    ("parts", "scale", "expected"),
    [
        ([FORWARD, BACKWARD, READ, gap(30 * MS)], {}, 70),
        ([FORWARD, BACKWARD, READ, gap(30 * MS)], {"sync": 0}, 40),
        ([FORWARD, BACKWARD, READ, gap(30 * MS)], {"other": 0}, 40),
        ([FORWARD, BACKWARD, READ, gap(30 * MS)], {"backward": 0}, 45),
        ([FORWARD, BACKWARD, gap(30 * MS), READ], {"other": 0}, 40),
        ([FORWARD, BACKWARD, gap(30 * MS), READ], {"backward": 0}, 31),
        ([gap(30 * MS), FORWARD, BACKWARD, READ], {"other": 0.5}, 55),
        ([FORWARD, READ, gap(10 * MS), BACKWARD, READ, gap(20 * MS)], {}, 70),
        ([FORWARD, READ, gap(10 * MS), BACKWARD, READ, gap(20 * MS)], {"other": 0.5}, 55),
        ([FORWARD, READ, ("call", 10 * MS, 0.0), BACKWARD, READ, gap(20 * MS)], {"call": 0}, 60),
        ([FORWARD, gap(MS, 50 * MS), READ], {"other": 0, "sync": 0, "forward": 0}, 50),
        ([FORWARD, BACKWARD], {"other": 0}, 40),
    ],
)
def test_a_change_is_replayed_on_both_sides_of_each_wait(parts, scale, expected):
    assert step_time(played(*parts), **scale) == pytest.approx(expected * MS, rel=0.03)


def test_a_non_blocking_copy_that_the_driver_holds_up_is_a_wait():
    recording = played(gap(10 * MS), ("to_device", 0.0, 0.0), FORWARD, BACKWARD)
    assert step_time(recording, forward=0.5, backward=0.5) == pytest.approx(20 * MS, rel=0.05)


def test_a_wait_for_an_earlier_event_does_not_drain_the_queue():
    recording = played(FORWARD, BACKWARD, ("call", 0.1 * MS, 0.0), gap(30 * MS))
    stretches = recording.device_stretches
    stretches.loc[stretches["stage"] == "call", "blocks"] = True
    assert step_time(recording, other=0) == pytest.approx(40 * MS, rel=0.03)
    assert step_time(recording, backward=0) == pytest.approx(31 * MS, rel=0.05)


def test_a_host_that_a_full_queue_holds_back_speeds_up_with_the_device():
    timings = Timings(played(FORWARD, BACKWARD, gap(MS, 60 * MS), most_lag=150 * MS))
    (finding,) = timings.report().findings
    assert (finding.name, finding.saving) == ("(not timed)", pytest.approx(0.3, abs=0.02))
    assert timings.what_if(scale={"other": 0}).step_time == pytest.approx(100 * MS, rel=0.01)


def test_the_verdict_offers_to_read_less_often_where_that_gains_most():
    report = Timings(played(FORWARD, BACKWARD, READ, gap(28 * MS))).report()
    assert "less often would make steps 1.7x faster" in report.to_dict()["verdict"]


def test_work_that_nothing_waited_for_is_part_of_a_step():
    recording = played(FORWARD, BACKWARD)
    assert totals(recording)["step_time"] == pytest.approx(40 * MS)
    assert "(still queued on the device)" in str(Timings(recording).report())


def test_untimed_code_that_ends_with_the_device_was_waiting_for_it():
    recording = played(FORWARD, BACKWARD, gap(38.1 * MS))
    assert step_time(recording, backward=0) == pytest.approx(15 * MS, rel=0.03)


def test_the_host_is_not_said_to_launch_too_slowly_while_the_device_is_behind():
    def codes(work):
        report = Timings(played(("forward", 30 * MS, work), READ)).report()
        return [finding.code for finding in report.findings]

    assert codes(0.6 * MS) == ["launch_bound"]
    assert codes(32 * MS) == ["compute_bound"]


def test_the_device_also_waits_for_what_a_model_calls():
    recording = played(("forward", 30 * MS, 0.1 * MS), READ)
    calls = recording.calls
    logging = calls[calls["stage"] == "forward"].assign(stage="callback", name="log")
    logging = logging.assign(parent=logging["id"], id=logging["id"] + len(calls), depth=1)
    logging = logging.assign(duration=20 * MS, self_time=20 * MS, device_time=np.nan)
    calls.loc[calls["stage"] == "forward", "self_time"] = 10 * MS
    calls = schema.conform(pd.concat([calls, logging], ignore_index=True), schema.CALLS)
    finding = Timings(replace(recording, calls=calls)).report().findings[0]
    assert (finding.code, finding.evidence["costliest"]) == ("launch_bound", "log")


@pytest.mark.parametrize(("host_work", "is_found"), [(20 * MS, True), (0.0, False)])
def test_a_quick_copy_is_blamed_where_waiting_for_it_leaves_the_device_idle(host_work, is_found):
    report = Timings(played(("to_device", MS, 0.0), gap(host_work), FORWARD, BACKWARD)).report()
    found = [finding for finding in report.findings if finding.code == "slow_transfer"]
    assert [finding.saving for finding in found] == pytest.approx([21 / 61] * is_found, abs=0.03)
    assert ("non_blocking=True" in report.to_dict()["verdict"]) is is_found


def test_a_file_without_stretches_is_still_judged_by_its_calls():
    recording = played(FORWARD, BACKWARD, READ)
    old = replace(recording, device_stretches=recording.device_stretches[:0])
    assert totals(old)["step_time"] == pytest.approx(40 * MS)
    assert step_time(old, backward=0) == pytest.approx(15 * MS, rel=0.03)
