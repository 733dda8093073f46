import io
from dataclasses import replace

import made_up
import numpy as np
import pytest

from timepatch import Timings
from timepatch._output.plots import figures
from timepatch._output.plots.lanes import UNUSED, coarsened, view_of

matplotlib = pytest.importorskip("matplotlib")
matplotlib.use("agg")
pyplot = pytest.importorskip("matplotlib.pyplot")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def drawn(recording, kind):
    axes = Timings(recording).plot(kind)
    axes.figure.savefig(io.BytesIO(), format="png", dpi=30)
    return axes


def rows(axes):
    return [text.get_text() for text in axes.get_yticklabels()]


def legend(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def bar_lengths(axes):
    names, lengths = rows(axes), {}
    for bar in axes.patches:
        name = names[round(bar.get_center()[1])]
        lengths[name] = lengths.get(name, 0) + bar.get_width()
    return lengths


def spans(axes, lane, hatched=False):
    """The ends of a timeline lane's bars."""
    row = rows(axes).index(lane)
    return [
        (path.vertices[0, 0], path.vertices[1, 0])
        for shapes in axes.collections
        if type(shapes).__name__ == "PolyCollection" and bool(shapes.get_hatch()) == hatched
        for path in shapes.get_paths()
        if round(path.vertices[0, 1]) == row
    ]


def test_the_breakdown_shows_planted_costs_and_adds_up():
    axes = Timings(made_up.job(workers=2)).plot()
    lengths, names = bar_lengths(axes), rows(axes)
    assert axes.get_xlabel() == "ms per step"
    assert lengths["Net.body"] == pytest.approx(8 + 16)
    assert lengths["Resize"] == pytest.approx(4 * 0.2)
    main = names[2 : names.index("In the workers")]
    assert sum(lengths[name] for name in main) == pytest.approx(lengths["whole step"])


def test_the_breakdown_folds_small_names_without_losing_their_time():
    layers = {"Net": 0.001, **{f"Net.{n}": 0.001 * (n + 1) for n in range(40)}}
    lengths = bar_lengths(drawn(made_up.job(layers=layers, steps=4), "breakdown"))
    whole = lengths.pop("whole step")
    assert len(lengths) == 12
    assert sum(lengths.values()) == pytest.approx(whole)


def test_the_breakdown_uses_the_devices_clock():
    axes = drawn(made_up.job(device="cuda:0", sync=0.0001), "breakdown")
    assert bar_lengths(axes)["Net.body"] == pytest.approx(8 + 16)
    assert "device's clock" in axes.get_xlabel()


def test_the_step_plot_has_each_steps_time():
    recording = made_up.job(noise=0.2)
    axes = drawn(recording, "steps")
    expected = recording.steps["duration"].to_numpy() * 1000
    assert axes.lines[0].get_ydata() == pytest.approx(expected)
    assert axes.patches[-1].get_data().values == pytest.approx(expected)
    assert "sync" not in legend(axes)


def test_a_single_stall_stays_visible_in_a_long_run():
    recording = made_up.job(steps=2001, loader=None, other=lambda step: 1.0 * (step == 1234))
    (line,) = drawn(recording, "steps").lines
    assert len(line.get_xdata()) <= 400
    assert line.get_ydata().max() == pytest.approx(recording.steps["duration"].max() * 1000)
    assert line.get_xdata()[line.get_ydata().argmax()] == pytest.approx(1234, abs=3)


def test_the_timeline_shows_fetches_waits_prefetch_and_unused_batches():
    recording = made_up.job(workers=2, steps=6, length=20, read=0.01, noise=0.1)
    axes, batches = drawn(recording, "timeline"), recording.batches
    assert rows(axes) == ["main process", "worker 0", "worker 1"]

    def intervals(table, start, duration):
        return 1000 * np.column_stack([table[start], table[start] + table[duration]])

    for (worker, consumed), own in batches.groupby(["worker", "consumed"]):
        bars = spans(axes, f"worker {worker}", hatched=not consumed)
        np.testing.assert_allclose(bars, intervals(own, "fetch_start", "fetch_time"))
    used = batches[batches["consumed"]]
    for wait in intervals(used, "wait_start", "wait_time"):
        assert np.isclose(spans(axes, "main process"), wait).all(axis=1).any()
    joins = (lines for lines in axes.collections if lines.get_label() == "ready, until taken")
    ready_and_taken = sorted(tuple(line[:, 0]) for lines in joins for line in lines.get_segments())
    ends = (used["fetch_start"] + used["fetch_time"], used["wait_start"] + used["wait_time"])
    np.testing.assert_allclose(ready_and_taken, 1000 * np.array(sorted(zip(*ends, strict=True))))
    assert {"wait", UNUSED} <= set(legend(axes))


def test_a_long_timeline_shows_the_end_of_the_main_loop_and_says_so():
    training = made_up.job(workers=2, steps=100, length=200, read=0.02)
    validation = made_up.job(loader="valid", steps=30, backward=None)
    axes = drawn(made_up.in_turn(training, validation), "timeline")
    assert "steps 76 to 99 (130 in all)" in axes.get_title("left")
    assert len(spans(axes, "worker 0", hatched=True) + spans(axes, "worker 1", hatched=True)) == 4


def test_other_threads_and_processes_get_lanes_of_their_own():
    recording = made_up.lone_calls([0.1, 0.2, 0.3])
    calls = recording.calls.assign(pid=[1, 1, 2], thread=[1, 5, 2])
    axes = drawn(replace(recording, calls=calls), "timeline")
    assert rows(axes) == ["main process", "thread 5", "process 2"]
    np.testing.assert_allclose(spans(axes, "process 2"), [(300, 600)])


def test_a_crowded_lane_keeps_each_stages_share():
    recording = made_up.job(steps=2, batch_size=997, read=0.003, transforms={"Flip": 0.001})
    view = view_of(recording, 0)
    bars = coarsened(view.lanes[0].bars, view.start, view.end, cells=1500)
    shares = (bars["end"] - bars["start"]).groupby(bars["kind"]).sum() / view.end
    assert len(bars) <= 1500 < len(view.lanes[0].bars)
    assert shares[["dataset", "transform"]].tolist() == pytest.approx([0.75, 0.25], abs=0.03)


def test_of_many_ranks_the_slow_one_is_drawn():
    ranks = [
        made_up.job(
            rank=rank,
            world_size=20,
            steps=8,
            **({"read": 0.01} if rank == 18 else {"engine": 0.04}),
        )
        for rank in range(20)
    ]
    recording = made_up.merged(*ranks)
    assert "rank 18 (slowest)" in rows(drawn(recording, "breakdown"))
    assert rows(drawn(recording, "timeline")) == [f"rank {n} main process" for n in (0, 1, 2, 18)]
    assert len(drawn(recording, "steps").lines) == 20


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", figures.KINDS)
@pytest.mark.parametrize(
    "recording",
    [
        made_up.empty,
        lambda: made_up.lone_calls([0.0]),
        lambda: made_up.job(steps=1, workers=1),
        lambda: made_up.job(loader=None, layers={}),
        lambda: made_up.without(made_up.job(workers=2, steps=3), "fetch_start", "wait_start"),
    ],
    ids=["empty", "instant", "one step", "no calls", "unmeasured"],
)
def test_a_sparse_recording_draws_something_or_says_why_not(recording, kind):
    axes = drawn(recording(), kind)
    assert axes.has_data() or "recorded" in axes.texts[0].get_text()


def test_labels_are_never_read_as_mathtext():
    label = r"$\broken{$"
    recording = made_up.in_turn(
        made_up.job(workers=1, steps=9, loader=label, transforms={label: 0.01}),
        made_up.job(workers=1, steps=3, loader="valid"),
    )
    assert label in rows(drawn(recording, "breakdown"))
    assert f"{label} worker 0" in rows(drawn(recording, "timeline"))


def test_an_unknown_kind_lists_the_kinds_and_opens_no_figure():
    with pytest.raises(ValueError, match="'breakdown', 'steps', 'timeline'"):
        Timings(made_up.empty()).plot("pie")
    assert pyplot.get_fignums() == []
