"""The user's own lines, and layers' types, in every form of the report."""

import json
from dataclasses import replace

import made_up
import pytest
from made_up import MS, READ, job, with_lines, with_types
from printed import in_full

import timepatch
from timepatch import Timings

SLEEP = {"line": 9, "function": "get_batch", "code": "time.sleep(0.06)", "self_time": 60 * MS}
LOOKUP = {"line": 19, "function": "__getitem__", "code": "row = frame.iloc[index]"}
LOOKUP |= {"inside": READ, "in_worker": True, "library": "pandas", "self_time": 180 * MS}


def words(page):
    return " ".join(str(page).split())


def report_of(recording):
    return Timings(recording).report()


def codes(report):
    return {finding.code: finding for finding in report.findings}


def test_untimed_code_opens_into_lines_and_the_rest_is_unexplained():
    page = words(report_of(with_lines(job(other=70 * MS), SLEEP)))
    assert "(not timed) 70.0 ms 67% train.py:9 time.sleep(0.06) 60.0 ms 58%" in page
    assert "(unexplained) 10.0 ms 10%" in page
    assert "span" not in page


def test_a_slow_line_is_the_finding_the_verdict_and_the_bottleneck():
    report = report_of(with_lines(job(other=70 * MS), SLEEP))
    found = codes(report)["slow_line"]
    assert (found.name, found.location) == ("get_batch", "/home/me/train.py:9")
    assert found.saving == pytest.approx(30 / 103.7, rel=0.02)
    assert report.bottleneck == "get_batch"
    assert "train.py:9, `time.sleep(0.06)`" in report.to_dict()["verdict"]


@pytest.mark.parametrize(
    ("code", "shown"), [("wait()  # why", "`wait()`."), ("wait('a #b')", "`wait('a #b')`.")]
)
def test_a_line_is_quoted_without_its_comment(code, shown):
    report = report_of(with_lines(job(other=70 * MS), SLEEP | {"code": code}))
    assert shown in codes(report)["slow_line"].message


def test_a_quick_line_is_no_finding():
    recording = with_lines(job(other=3 * MS), SLEEP | {"self_time": 3 * MS})
    assert "slow_line" not in codes(report_of(recording))


@pytest.mark.parametrize("lost_its_core", [False, True])
def test_a_rare_line_is_slow_unless_the_loop_only_lost_its_core_there(lost_its_core):
    def pause(step):
        return 0.9 * (step == 11)

    recording = with_lines(job(other=pause), SLEEP | {"self_time": pause})
    queued = [pause(step) * lost_its_core for step in range(24)]
    recording = replace(recording, steps=recording.steps.assign(runqueue_time=queued))
    assert ("slow_line" in codes(report_of(recording))) != lost_its_core


def test_a_line_is_no_finding_where_the_workers_set_the_pace():
    recording = with_lines(job(workers=1, read=50 * MS, other=60 * MS), SLEEP)
    assert "slow_line" not in codes(report_of(recording))
    assert report_of(recording).bottleneck == READ


def test_a_line_in_a_worker_is_named_with_its_library():
    report = report_of(with_lines(job(workers=1, read=50 * MS), LOOKUP))
    found = codes(report)["loader_starved"]
    assert found.location == "/home/me/train.py:19"
    for text in (found.message, report.to_dict()["verdict"]):
        assert "train.py:19, `row = frame.iloc[index]`, in pandas" in text
    assert "train.py:19 row = frame.iloc[index] in pandas 151 ms 180 ms" in words(report)


def test_no_line_is_blamed_for_time_that_it_mostly_does_not_explain():
    recording = with_lines(job(workers=1, read=50 * MS), LOOKUP | {"self_time": 60 * MS})
    assert codes(report_of(recording))["loader_starved"].location is None


def test_a_layer_opens_into_its_line():
    line = SLEEP | {"inside": "Net.slow", "function": "forward"}
    recording = with_lines(job(layers={"Net": MS, "Net.slow": 60 * MS}, backward=None), line)
    report = report_of(with_types(recording, {"Net": "Net", "Net.slow": "Slow"}))
    assert "Net.slow (Slow) 60.0 ms - 95% train.py:9 time.sleep(0.06) 60.0 ms" in words(report)
    assert list(codes(report)) == ["compute_bound"]
    assert report.findings[0].location == "/home/me/train.py:9"
    assert "Net.slow (Slow) costs the most" in report.findings[0].message


def test_many_small_lines_are_not_called_untimed():
    lines = [SLEEP | {"line": n, "self_time": 5 * MS} for n in range(1, 13)]
    verdict = report_of(with_lines(job(other=60 * MS), *lines)).to_dict()["verdict"]
    assert "spread over many lines" in verdict


def test_source_text_stays_text_and_fits(tmp_path):
    code = "log('[red]<script>\x1b[2J')" + " + 1" * 100
    timings = Timings(with_lines(job(other=70 * MS), SLEEP | {"code": code}))
    printed = str(timings)
    assert "train.py:9 log('[red]<script>\\x1b[2J')" in printed
    assert max(map(len, printed.splitlines())) <= 80
    for page in (timings._repr_html_(), timings.to_html(tmp_path / "a.html").read_text()):
        assert "train.py:9 log(&#39;[red]&lt;script&gt;" in page
        assert "<script>" not in page


def test_the_dict_holds_lines_our_cost_and_the_phases():
    data = report_of(with_lines(job(other=70 * MS, overhead=0.1 * MS), SLEEP)).to_dict()
    assert json.loads(json.dumps(data, allow_nan=False)) == data
    (line,) = data["lines"]
    assert (line["line"], line["code"]) == (9, SLEEP["code"])
    assert line["per_step"] == pytest.approx(60 * MS)
    assert data["totals"]["overhead"] > MS
    assert data["totals"]["phases"]["training"] > 24 * data["totals"]["step_time"]


def test_compare_pairs_lines_by_their_text_and_names_the_one_that_changed():
    steady = {"line": 3, "code": "prepare()", "self_time": 20 * MS}
    moved = {"file": "/elsewhere/train.py", "line": 14}
    before = with_lines(job(other=30 * MS), steady, SLEEP | {"self_time": 10 * MS})
    after = with_lines(job(other=80 * MS), steady | {"line": 9}, SLEEP | moved)
    page = words(timepatch.compare(Timings(before), Timings(after)))
    assert "from 10.0 ms to 60.0 ms: train.py:14, `time.sleep(0.06)`" in page
    assert "prepare()" not in page


def test_compare_names_a_new_line_but_not_where_one_run_timed_none():
    after = Timings(with_lines(job(other=60 * MS), SLEEP))
    before = with_lines(job(), {"code": "pass", "self_time": 0.0})
    assert "only after, at 60.0 ms: train.py:9" in words(timepatch.compare(Timings(before), after))
    assert "train.py" not in words(timepatch.compare(Timings(job()), after))


def test_a_deep_model_has_totals_by_type():
    layers = {"Net": 0.0} | {f"Net.{n}": (3 if n % 2 else 1) * MS for n in range(20)}
    types = {f"Net.{n}": "Conv2d" if n % 2 else "ReLU" for n in range(20)}
    page = words(report_of(with_types(job(steps=6, layers=layers), types)))
    assert "Layers by type 10 Conv2d 30.0 ms 60.0 ms 73% 10 ReLU 10.0 ms 20.0 ms 24%" in page


def test_long_names_are_shortened_in_print_only():
    name = f"Net.{'encoder_' * 12}last"
    report = report_of(job(layers={"Net": 0.0, name: 9 * MS}))
    assert report.bottleneck == name
    assert name not in "".join(str(report).split())
    assert any("_last" in row and "9.00 ms" in row for row in str(report).splitlines())


def test_a_crowded_loader_bound_report_keeps_its_transforms():
    transforms = {"Crop": 12 * MS, "Jitter": 9 * MS, "Blur": 6 * MS, "Flip": 0.1 * MS}
    crowded = {"startup": 3.0, "steps": 8, "length": 12, "epochs": 2}
    crowded |= {"environment": {"devices": {"cuda:0": "Big GPU"}, "truncated": True}}
    page = str(report_of(job(workers=1, read=25 * MS, transforms=transforms, **crowded)))
    rows = [row.split()[:2] for row in page.splitlines()]
    assert all([name, "transform"] in rows for name in ("Crop", "Jitter", "Blur"))
    assert len(rows) <= 50


def test_the_bottleneck_is_no_layer_whose_removal_gains_nothing():
    transforms = {f"Augment{n}": (3 + (n == 2)) * MS for n in range(5)}
    recording = job(workers=1, transforms=transforms, layers={"Net": 12 * MS})
    assert report_of(recording).bottleneck == "Augment2"


def test_the_verdicts_fix_is_for_its_own_cause():
    verdict = report_of(job(read=4 * MS, layers={"Net": 20 * MS})).to_dict()["verdict"]
    assert verdict.startswith("Limited by the model")
    assert verdict.endswith("use timepatch.tune() or `timepatch tune`.")
    assert "twice as fast" not in verdict
    assert "num_workers" not in verdict


def test_batches_are_counted_where_samples_were_not():
    assert "29.6 batches/s" in words(report_of(made_up.without(job(), "samples")))


def test_lightnings_closure_stays_in_the_tables_only():
    timings = Timings(job(calls={"Closure.__call__": 50 * MS}))
    assert "Closure.__call__" in set(timings.summary()["name"])
    assert "Closure" not in str(timings)
    assert "(Lightning's own code) 50.0 ms" in words(timings)


def test_evaluation_is_shown_apart_from_training():
    recording = made_up.in_turn(job(), job(loader="valid", backward=None, steps=6))
    modes = ["train"] * 24 + ["eval"] * 6
    steps = recording.steps.assign(mode=modes).astype({"mode": "category"})
    page = in_full(Timings(replace(recording, steps=steps)))
    assert "valid (evaluation): 12.3 ms a step" in page
    assert "training 87%, evaluation 8%, unexplained 5%" in page


@pytest.mark.parametrize(("read", "explained"), [(0.01 * MS, False), (2 * MS, True)])
def test_loading_that_the_device_hides_is_explained_only_where_it_looks_long(read, explained):
    recording = job(device="sim:0", read=read, transforms={})
    message = report_of(recording).findings[0].message
    assert ("which hides that time" in message) == explained
    assert "not the limit" not in message


def test_the_verdict_points_to_tune_only_where_tune_has_something_to_try():
    def points(**settings):
        return "timepatch tune" in report_of(job(**settings)).to_dict()["verdict"]

    assert points(read=40 * MS)
    assert not points(other=0.5)


@pytest.mark.parametrize(("collecting", "has_own_row"), [(0.01 * MS, False), (20 * MS, True)])
def test_a_calls_lines_stand_beside_the_calls_inside_it(collecting, has_own_row):
    recording = job(workers=1, read=50 * MS, transforms={})
    read = recording.calls[(recording.calls["name"] == READ) & (recording.calls["step"] == 9)]
    outer = read.astype(object).where(read.notna(), None).to_dict("records")[0]
    inner = {"id": len(recording.calls), "parent": outer["id"], "stage": "gc", "name": "collection"}
    inner |= dict.fromkeys(("duration", "self_time"), 24 * collecting)
    page = words(report_of(with_lines(made_up.with_calls(recording, outer | inner), LOOKUP)))
    in_workers = page.partition("waiting for 1 worker")[2].partition(" Net ")[0]
    assert ("collection" in in_workers) == has_own_row
    assert "train.py:19 row = frame.iloc[index]" in in_workers


@pytest.mark.parametrize(("model_is_timed", "location"), [(True, "train.py:12"), (False, None)])
def test_warm_up_is_not_blamed_on_the_line_that_waited_for_workers_to_start(
    model_is_timed, location
):
    layers = {"Net": MS, "Net.0": lambda step: 10 * MS if step else 0.4}
    recording = job(workers=1, startup=1.5, layers=layers, backward=0.0)
    waits, forward = recording.steps["wait"], recording.steps["forward"]
    usual = {"file": "train.py", "self_time": 0.01 * MS}
    asking = usual | {"line": 10, "total_time": lambda step: waits[step]}
    calling = usual | {"line": 12, "total_time": lambda step: forward[step]}
    lines = [asking, calling] if model_is_timed else [asking]
    found = codes(report_of(with_lines(recording, *lines)))["warm_up"]
    assert (found.name, found.location) == ("Net.0", location)


def stall(step):
    return 2.0 * (step % 8 == 4)


def test_a_long_stall_is_not_blamed_on_the_line_that_runs_the_whole_loop():
    recording = job(steps=48, calls={"validate": stall})
    whole = {"line": 30, "total_time": lambda step: recording.steps["duration"][step]}
    scheduled = {"line": 12, "total_time": stall}
    lines = (line | {"file": "train.py", "self_time": 0.0} for line in (whole, scheduled))
    assert (
        codes(report_of(with_lines(recording, *lines)))["periodic_stall"].location == "train.py:12"
    )


def test_a_stall_is_not_blamed_on_a_trainers_line_that_was_followed_only_then():
    line = {"self_time": 0.0, "total_time": lambda step: MS + stall(step)}
    recording = with_lines(job(steps=48, calls={"validate": stall}), line)
    assert codes(report_of(recording))["periodic_stall"].location is None


def test_a_stall_in_the_workers_is_followed_to_their_call():
    recording = job(steps=48, workers=1, batch_size=1, transforms={"Fetch": stall})
    assert codes(report_of(recording))["periodic_stall"].name == "Fetch"


def test_a_stall_in_loading_is_not_blamed_on_the_line_that_asks_for_a_batch():
    recording = job(steps=48, batch_size=1, read=lambda index: MS + stall(index))
    asking = {"line": 10, "self_time": 0.0, "total_time": lambda step: MS + stall(step)}
    reading = {"line": 5, "inside": READ, "self_time": stall}
    lines = (line | {"file": "train.py"} for line in (asking, reading))
    assert (
        codes(report_of(with_lines(recording, *lines)))["periodic_stall"].location == "train.py:5"
    )
