"""Steps that turn slower from one step on."""

from dataclasses import replace

import made_up
import numpy as np
import pandas as pd
import pytest
from made_up import MS, READ, job

from timepatch import Timings


def found(recording):
    return {finding.code: finding for finding in Timings(recording).report().findings}


def turning(before, after, at):
    return lambda number: after if number >= at else before


def test_it_says_since_when_by_how_much_and_where():
    recording = job(steps=120, noise=0.05, read=turning(0.25 * MS, 2.8 * MS, 4 * 70))
    finding = found(recording)["sudden_slowdown"]
    assert (finding.name, finding.evidence["since_step"]) == (READ, 70)
    assert finding.evidence["late_step"] / finding.evidence["early_step"] == pytest.approx(
        1.3, abs=0.03
    )
    assert finding.message.startswith("Since step 70 steps are 3")
    assert "all of it in reading samples" in finding.message


@pytest.mark.parametrize(
    ("slow", "name"),
    [
        ({"workers": 4, "read": turning(MS, 60 * MS, 4 * 60)}, READ),
        ({"workers": 2, "transforms": {"Blur": turning(MS, 40 * MS, 4 * 60)}}, "Blur"),
        ({"workers": 2, "transfer": turning(MS, 30 * MS, 60)}, made_up.WAIT),
        ({"layers": {"Net": MS, "Net.a": 8 * MS, "Net.b": turning(MS, 9 * MS, 60)}}, "Net.b"),
        ({"calls": {"log": turning(0, 20 * MS, 60)}}, "log"),
        ({"other": turning(MS, 20 * MS, 60)}, "(not timed)"),
    ],
)
@pytest.mark.parametrize("detailed", [None, range(0, 120, 7)])
def test_the_cause_is_named_also_from_few_detailed_steps(slow, name, detailed):
    recording = job(steps=120, noise=0.05, **slow)
    finding = found(made_up.thinned(recording, detailed) if detailed else recording)
    assert finding["sudden_slowdown"].name == name
    assert finding["sudden_slowdown"].evidence["since_step"] == pytest.approx(60, abs=4)


def test_a_hang_among_the_slow_steps_does_not_take_the_blame():
    calls = {"log": turning(0, 20 * MS, 60), "save": lambda step: 60.0 * (step == 100)}
    assert found(job(steps=120, calls=calls))["sudden_slowdown"].name == "log"


def whole_machine(speed, step=30 * MS, steps=120):
    def cost(share):
        return lambda number: share * step * speed(number)

    parts = {name: cost(0.1) for name in ("loss", "optimizer", "other", "engine")}
    return job(loader=None, steps=steps, layers={"Net": cost(0.2)}, noise=0.05, **parts)


def wandering(seed):
    speeds = np.exp(np.cumsum(np.random.default_rng(seed).normal(0, 0.04, 120)))
    return whole_machine(speeds.__getitem__)


SILENT = {
    **{f"noise {n}": lambda n=n: job(loader=None, steps=60, noise=0.6, seed=n) for n in range(4)},
    **{f"wandering {n}": lambda n=n: wandering(n) for n in range(4)},
    "a busy moment": lambda: whole_machine(turning(1, 1.6, 60)),
    "a steady climb": lambda: job(steps=60, other=lambda step: step * MS),
    "a short, steep climb": lambda: job(steps=25, other=lambda step: step * 10 * MS),
    "over again": lambda: job(steps=120, other=lambda step: 0.05 * (40 < step < 100)),
    "faster": lambda: job(steps=120, other=turning(0.05, 0, 60)),
    "one stall": lambda: job(steps=120, other=lambda step: 30.0 * (step == 110)),
    "a beat": lambda: job(steps=120, other=lambda step: 0.5 * (step % 10 == 9)),
}


@pytest.mark.parametrize("case", SILENT)
def test_it_is_silent_on_what_is_no_lasting_jump(case):
    assert "sudden_slowdown" not in found(SILENT[case]())


@pytest.mark.parametrize("seed", range(6))
def test_a_steady_climb_with_slow_spells_is_not_also_sudden(seed):
    spells = np.random.default_rng(seed).choice([1, 1.3, 1.8], 40, p=[0.6, 0.25, 0.15])
    climb = job(loader=None, steps=600, other=lambda n: (30 + n / 5) * MS * spells[n // 15])
    codes = found(climb)
    assert "slowing_down" in codes
    assert "sudden_slowdown" not in codes


def test_queueing_for_a_core_is_the_machines_doing_unless_it_was_one_stall():
    recording = job(steps=120, other=turning(0, 0.02, 60))
    for queued, is_found in ((turning(0, 0.02, 60), False), (lambda n: 5.0 * (n == 60), True)):
        steps = recording.steps.assign(runqueue_time=[float(queued(n)) for n in range(120)])
        assert ("sudden_slowdown" in found(replace(recording, steps=steps))) == is_found


@pytest.mark.parametrize(
    ("queued", "is_found"),
    [(lambda step: 0.03, True), (turning(0, 0.02, 60), False)],
    ids=["busy all along", "busy since the jump"],
)
def test_queueing_is_judged_by_the_few_steps_in_which_it_was_read(queued, is_found):
    recording = job(steps=120, other=turning(0, 0.02, 60))
    read = [queued(step) if step % 10 == 5 else None for step in range(120)]
    steps = recording.steps.assign(runqueue_time=pd.Series(read, dtype=float))
    assert ("sudden_slowdown" in found(replace(recording, steps=steps))) == is_found


def test_the_start_up_of_workers_does_not_pass_for_a_part_that_kept_its_pace():
    costs = {name: turning(3 * MS, 5 * MS, 60) for name in ("loss", "optimizer", "other")}
    layers = {"Net": turning(3 * MS, 5 * MS, 60)}
    recording = job(steps=120, workers=1, startup=60.0, layers=layers, **costs)
    assert "sudden_slowdown" not in found(recording)


def test_a_slower_machine_is_reported_once_that_has_lasted():
    finding = found(whole_machine(turning(1, 1.6, 60), step=2.0))["sudden_slowdown"]
    assert finding.evidence["since_step"] == 60


@pytest.mark.parametrize("at", [50, 104])
@pytest.mark.parametrize("slow_rank", [0, 2])
def test_it_names_the_rank_that_slowed_and_not_those_that_wait(slow_rank, at):
    slow, waiting = {"read": turning(0, 6 * MS, 4 * at)}, {"engine": turning(0, 24 * MS, at)}
    ranks = [
        job(steps=120, rank=n, world_size=3, seed=n, noise=0.05, **(waiting, slow)[n == slow_rank])
        for n in range(3)
    ]
    report = Timings(made_up.merged(*ranks)).report()
    (finding,) = (one for one in report.findings if one.code == "sudden_slowdown")
    assert (finding.name, finding.evidence["rank"]) == (READ, slow_rank)
    verdict = report.to_dict()["verdict"]
    assert verdict.startswith(f"Since step {at} ")
    assert f"on rank {slow_rank}," in verdict


def test_no_rank_is_blamed_when_all_slow_alike():
    slow = {"steps": 120, "world_size": 2, "noise": 0.05, "read": turning(0, 6 * MS, 200)}
    findings = found(made_up.merged(*(job(rank=n, seed=n, **slow) for n in range(2))))
    assert not findings["sudden_slowdown"].evidence["only_this_rank"]
    assert "rank_straggler" not in findings


def test_noise_just_before_it_does_not_hide_it():
    def other(step):
        return 0.06 if step >= 300 else 0.03 * (step >= 280)

    report = Timings(job(steps=600, other=other)).report()
    (finding,) = [one for one in report.findings if one.code == "sudden_slowdown"]
    assert 280 <= finding.evidence["since_step"] <= 300
    assert not any("Too much noise" in note for note in report.to_dict()["notes"])


@pytest.mark.parametrize("is_followed", [True, False])
def test_it_names_the_line_that_grew_and_not_the_one_that_costs_most(is_followed):
    recording = job(steps=120, read=turning(5 * MS, 9 * MS, 4 * 60))
    if is_followed:
        costs = 19 * MS, turning(MS, 17 * MS, 60)
    else:
        costs = turning(19 * MS, 34.2 * MS, 60), turning(MS, 1.8 * MS, 60)
    lines = [{"line": 7 + n, "inside": READ, "self_time": cost} for n, cost in enumerate(costs)]
    finding = found(made_up.with_lines(recording, *lines))["sudden_slowdown"]
    assert finding.location == ("/home/me/train.py:8" if is_followed else None)
    assert ("train.py:8" in finding.message) == is_followed


def test_with_no_detail_since_it_the_loops_line_is_not_blamed_for_the_wait():
    whole = job(steps=120, workers=1, read=turning(MS, 30 * MS, 4 * 60))
    line = {"self_time": 0.05 * MS, "total_time": 30 * MS}
    lined = made_up.with_lines(made_up.thinned(whole, range(40)), line)
    lines = lined.lines.assign(total_time=whole.steps["duration"].to_numpy())
    finding = found(replace(lined, lines=lines))["sudden_slowdown"]
    assert (finding.evidence["stage"], finding.location) == ("wait", None)
