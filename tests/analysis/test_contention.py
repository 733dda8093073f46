"""Findings about the job's own threads and children, and about memory that nothing holds."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from made_up import MS, job, with_lines

from timepatch import Timings
from timepatch._recording.events import CORE_USE, GIL_WAIT
from timepatch._recording.memory import KEPT
from timepatch._tables.schema import EVENTS, conform

LINE = "/home/me/log.py:7"
HOLDER = {"thread": "logger", "share_of_thread": 1.0, "code": "total += byte", "inside": None}


def with_event(recording, kind, facts, duration=1e6):
    row = {"rank": 0, "kind": kind, "start": 0.0, "duration": duration, "location": LINE}
    events = pd.DataFrame([row | {"detail": json.dumps(facts)}])
    return replace(recording, events=conform(events, EVENTS))


def with_steps(recording, **columns):
    return replace(recording, steps=recording.steps.assign(**columns))


def findings(recording):
    return {one.code: one for one in Timings(recording).report().findings}


def waiting_for_gil(share, running=0.05, queued=0.0, **settings):
    recording = job(**settings)
    times = recording.steps["duration"]
    recording = with_steps(recording, cpu_time=times * running, runqueue_time=times * queued)
    return with_event(recording, GIL_WAIT, HOLDER | {"share": share, "rest": 0.0})


@pytest.mark.parametrize(
    ("read", "otherwise"), [(MS / 4, "compute_bound"), (9 * MS, "loader_starved")]
)
def test_a_wait_for_the_gil_is_blamed_on_its_thread_and_on_nothing_else(read, otherwise):
    assert otherwise in findings(job(read=read))
    report = Timings(waiting_for_gil(0.8, read=read)).report()
    (found,) = report.findings
    assert (found.code, found.name, found.location) == ("busy_thread", "logger", LINE)
    assert (found.saving, report.bottleneck) == (pytest.approx(0.8), "logger")
    assert "log.py:7, `total += byte`" in found.message


def test_the_wait_has_a_row_and_the_step_keeps_its_length():
    def steps(recording):
        (loop,) = (
            node
            for node in Timings(recording).report().to_dict()["tree"]["children"]
            if node["name"] == "train"
        )
        return next(node for node in loop["children"] if node["name"] == "steps")

    waiting, whole = steps(waiting_for_gil(0.8)), steps(job())["time"]
    rows = {node["name"]: node["time"] for node in waiting["children"]}
    assert waiting["time"] == pytest.approx(whole)
    assert rows["(waiting for the GIL)"] == pytest.approx(0.8 * whole)


def test_a_line_is_promised_no_gain_from_its_share_of_the_wait():
    recording = waiting_for_gil(0.4, other=400 * MS)
    found = findings(with_lines(recording, {"self_time": 390 * MS, "line": 9}))["slow_line"]
    assert found.saving == pytest.approx(found.evidence["share"] / 2)


def test_slow_workers_still_come_first_beside_a_small_wait():
    first, *_ = findings(waiting_for_gil(0.16, workers=1, read=30 * MS))
    assert first == "loader_starved"


def test_steps_that_ran_throughout_or_were_not_measured_have_lost_nothing():
    assert "busy_thread" not in findings(waiting_for_gil(0.8, running=0.95))
    brief = with_event(waiting_for_gil(0.8), GIL_WAIT, HOLDER | {"share": 0.8, "rest": 0.0}, 0.1)
    assert "busy_thread" not in findings(brief)


def test_no_gain_is_promised_on_a_busy_machine():
    assert findings(waiting_for_gil(0.8, queued=0.6))["busy_thread"].saving is None


def beside_child(threads, child_wants=1.0, gets=None):
    """On two cores, of which each thread gets an equal share, or else this much."""
    gets = gets or min(2 / (threads + child_wants), 1.0)
    facts = {"child": "simulate", "count": 1}
    for owner, wanted in (("main", threads), ("children", child_wants)):
        facts |= {f"{owner}_wanted": wanted, f"{owner}_used": wanted * gets}
    environment = {"cores": {"usable": 2}, "threads": {"torch": threads}}
    return findings(with_event(job(environment=environment), CORE_USE, facts))


def test_a_child_that_competes_with_torchs_threads_is_named_in_place_of_the_model():
    (found,) = beside_child(threads=2).values()
    assert (found.code, found.name, found.location) == ("oversubscribed", "simulate", LINE)
    assert (found.action, found.evidence["share_of_others"]) == ({"num_threads": 1}, 0)


def test_idle_workers_take_no_thread_from_the_advice_on_a_child():
    wanted = {"main_wanted": 8, "children_wanted": 3, "workers_wanted": 0.2}
    used = {"main_used": 5.6, "children_used": 2.1, "workers_used": 0.2}
    recording = job(workers=8, environment={"cores": {"usable": 8}, "threads": {"torch": 8}})
    found = findings(with_event(recording, CORE_USE, {"child": "sim", "count": 3} | wanted | used))
    assert found["oversubscribed"].action == {"num_threads": 5}


def test_the_jobs_own_contention_is_told_from_other_programs():
    assert "oversubscribed" not in beside_child(threads=1)
    assert "oversubscribed" not in beside_child(threads=1, gets=0.2)
    assert "oversubscribed" not in beside_child(threads=2, child_wants=0.1, gets=0.2)
    assert "oversubscribed" not in beside_child(threads=1, child_wants=1.8, gets=0.2)
    assert beside_child(threads=1, child_wants=3)["oversubscribed"].name == "simulate"
    both = beside_child(threads=2, gets=0.2)["oversubscribed"]
    assert both.evidence["share_of_others"] == pytest.approx(0.7)


def test_a_thread_beside_a_loop_that_other_programs_crowd_out_is_no_crowd():
    recording = job(environment={"cores": {"usable": 2}, "threads": {"torch": 1}})
    shares = {"cpu_time": 0.05, "runqueue_time": 0.35, "process_cpu_time": 0.4}
    times = {name: share * recording.steps["duration"] for name, share in shares.items()}
    assert "oversubscribed" not in findings(with_steps(recording, **times))


def with_pool(threads, at_once=2.3):
    recording = job(environment={"cores": {"usable": 2}, "threads": {"torch": threads}})
    shares = {"cpu_time": 0.55, "runqueue_time": 0.3, "process_cpu_time": 0.55 * at_once}
    times = {name: share * recording.steps["duration"] for name, share in shares.items()}
    return findings(with_steps(recording, **times))


def test_more_threads_of_torch_than_cores_are_named_in_place_of_the_model():
    (found,) = with_pool(16).values()
    assert (found.code, found.action) == ("oversubscribed", {"num_threads": 2})
    assert "oversubscribed" not in with_pool(2)
    assert "oversubscribed" not in with_pool(16, at_once=1)


def growing(per_step=2e6, objects=0):
    step = np.arange(100)
    recording = job(steps=100, environment={"memory_limit": {"host": 8 * 10**9}})
    return with_steps(recording, memory=7e8 + per_step * step, python_objects=objects * step)


def test_objects_that_await_collection_are_no_leak_until_they_double_the_process():
    assert "memory_growth" in findings(growing())
    assert "memory_growth" not in findings(growing(objects=4000))
    doubled = findings(growing(per_step=2e7, objects=4000))["memory_growth"]
    assert (doubled.evidence["garbage"], doubled.evidence["runs_out_at_step"]) == (True, None)


@pytest.mark.parametrize(
    ("facts", "said"),
    [
        ({"views_per_step": 4000}, "views of 4.00 kB, which keep whole tensors of 2.00 MB"),
        ({"name": "matplotlib._pylab_helpers.Gcf.figs"}, "plt.close(fig)"),
        ({"type": "lru_cache"}, "`maxsize`"),
        ({"bytes_per_step": 4e5}, "the list `kept` holds at least 400 kB"),
    ],
)
def test_objects_that_a_variable_holds_are_a_leak_with_its_own_remedy(facts, said):
    usual = {"name": "kept", "type": "list", "graphs": False, "bytes_per_step": 2e6}
    recording = with_event(growing(objects=4000), KEPT, usual | {"items_per_step": 1} | facts)
    assert said in findings(recording)["memory_growth"].message


@pytest.mark.parametrize(
    ("gain", "items", "holder"), [(3e6, 1, "kept"), (9e6, 0, "kept"), (3e6, 0, "logits")]
)
def test_a_variable_that_only_met_a_larger_batch_is_not_the_holder(gain, items, holder):
    kept = {"name": "kept", "graphs": False, "bytes_per_step": 2e6, "items_per_step": items}
    logits = kept | {"name": "logits", "bytes_per_step": gain, "items_per_step": 0}
    events = pd.concat([with_event(growing(), KEPT, facts).events for facts in (kept, logits)])
    found = findings(replace(growing(), events=events.reset_index(drop=True)))["memory_growth"]
    assert found.name == holder
