import json
from collections import Counter, defaultdict
from dataclasses import replace

import made_up
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from timepatch import Timings


def trace_of(recording, folder):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    text = Timings(recording).to_trace(folder / "trace.json").read_text()
    return json.loads(text, parse_constant=refuse)["traceEvents"]


def of_phase(events, phase):
    return [event for event in events if event["ph"] == phase]


def names(events, kind):
    key = "pid" if kind == "process_name" else "tid"
    return {event[key]: event["args"]["name"] for event in events if event["name"] == kind}


def interval(event):
    start = round(event["ts"] * 1000)
    return start, start + round(event["dur"] * 1000)


def assert_slices_nest(events):
    threads = defaultdict(list)
    for event in of_phase(events, "X"):
        threads[event["tid"]].append(interval(event))
    for slices in threads.values():
        slices.sort(key=lambda ends: (ends[0], -ends[1]))
        for index, (_, end) in enumerate(slices):
            for later_start, later_end in slices[index + 1 :]:
                assert later_start >= end or later_end <= end


def slices_under(events, point):
    return [
        event
        for event in of_phase(events, "X")
        if event["tid"] == point["tid"] and event["ts"] < point["ts"] < event["ts"] + event["dur"]
    ]


def test_every_call_is_a_slice_in_microseconds(tmp_path):
    recording = made_up.job(workers=2, steps=5, length=12, noise=0.2)
    events = trace_of(recording, tmp_path)
    calls = [event for event in of_phase(events, "X") if "self_time" in event["args"]]
    assert Counter(event["name"] for event in calls) == Counter(recording.calls["name"])
    for field, column in (("ts", "start"), ("dur", "duration")):
        expected = sorted(recording.calls[column] * 1e6)
        assert sorted(event[field] for event in calls) == pytest.approx(expected, abs=0.002)
    assert_slices_nest(events)


def test_processes_and_threads_are_named(tmp_path):
    events = trace_of(made_up.job(workers=2, steps=4), tmp_path)
    processes = names(events, "process_name")
    assert processes == {100: "main process", 101: "train worker 0", 102: "train worker 1"}
    threads = names(events, "thread_name")
    assert {event["tid"] for event in of_phase(events, "X")} == set(threads)
    assert not any("overlapping" in name for name in threads.values())


@pytest.mark.parametrize("read", [0.0001, 0.05], ids=["prefetched", "starved"])
def test_an_arrow_joins_each_used_batch_to_its_step(tmp_path, read):
    events = trace_of(made_up.job(workers=2, steps=5, length=12, epochs=2, read=read), tmp_path)
    heads = {event["id"]: event for event in of_phase(events, "f")}
    processes, joined = names(events, "process_name"), []
    for tail in of_phase(events, "s"):
        head = heads.pop(tail["id"])
        assert tail["ts"] <= head["ts"]
        (batch,), (step, use) = slices_under(events, tail), slices_under(events, head)
        assert use["ts"] > batch["ts"], "Perfetto would turn the arrow round"
        assert use["name"] == f"{step['name']} uses {batch['name']}"
        joined.append((processes[batch["pid"]], batch["name"], step["name"]))
    assert not heads
    assert sorted(joined) == sorted(
        (f"train worker {step % 5 % 2}", f"batch {step % 5}", f"step {step}") for step in range(10)
    )
    assert sum(event["name"].endswith("(unused)") for event in events) == 8


def test_ranks_with_the_same_pid_stay_apart(tmp_path):
    ranks = [made_up.job(rank=rank, world_size=2, steps=3) for rank in (0, 1)]
    for one in ranks:
        one.calls.loc[:, ["pid", "thread"]] = 7
    events = trace_of(made_up.merged(*ranks), tmp_path)
    assert sorted(names(events, "process_name").values()) == [
        "rank 0 main process",
        "rank 1 main process",
    ]
    assert_slices_nest(events)


@settings(deadline=None, max_examples=25, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 10)), min_size=1, max_size=15))
def test_calls_that_cross_spill_into_further_rows(tmp_path_factory, spans):
    recording = made_up.lone_calls([duration / 7 for _, duration in spans])
    calls = recording.calls.assign(start=[start / 7 for start, _ in spans])
    events = trace_of(replace(recording, calls=calls), tmp_path_factory.mktemp("trace"))
    assert len(of_phase(events, "X")) == len(spans)
    assert_slices_nest(events)


def test_labels_survive_and_unmeasured_values_are_left_out(tmp_path):
    label = '</script>"\\\n画'
    (call,) = of_phase(trace_of(made_up.lone_calls([0.5], name=label), tmp_path), "X")
    assert (call["name"], call["args"]) == (label, {"self_time": 0.5})


def test_an_empty_recording_is_an_empty_trace(tmp_path):
    assert trace_of(made_up.empty(), tmp_path) == []


def test_a_long_trace_is_whole(tmp_path):
    recording = made_up.repeated(made_up.job(steps=100), 10)
    assert len(recording.calls) > 20_000
    slices = of_phase(trace_of(recording, tmp_path), "X")
    assert sum("self_time" in event["args"] for event in slices) == len(recording.calls)
