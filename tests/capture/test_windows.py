"""Under a budget, windows of steps are timed in detail, and the others are nearly left alone."""

import copy
import gc
import itertools
import random
import sys

import numpy as np
import planted
import pytest
import torch
from planted import UNFORKED
from printed import in_full
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import timepatch
from timepatch._analysis.loops import find_loops
from timepatch._capture.memory.gauges import HostGauge
from timepatch._capture.window_schedule import FIRST_STEPS, WINDOW_STEPS, Schedule
from timepatch._profile import profile_targets

MS = 1_000_000
STEPS = 60


def double(x):
    return x * 2


class Samples(Dataset):
    def __init__(self, length=2 * STEPS):
        self.length, self.transform = length, double

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.transform(torch.full((4,), float(index % 5)))


class Stream(IterableDataset):
    def __iter__(self):
        yield from (torch.ones(4) for _ in range(2 * STEPS))


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 1))


def train(model, batches, epochs=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    for _ in range(epochs):
        for x in batches:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), x[:, :1]).backward()
            optimizer.step()


def budgeted(*targets, **options):
    return profile_targets(targets, **{"budget": 0.01} | options)


def steps_with(recorder, name):
    calls = recorder.to_dataframe()
    return set(calls["step"][calls["name"] == name].dropna())


def assert_detailed_alike(recorder, *inner, steps=STEPS, outer="Sequential"):
    """The steps that say they are detailed are just those that have these calls."""
    table = recorder._recording().steps
    assert len(table) == steps
    assert table["detailed"].notna().all()
    detailed = set(table["step"][table["detailed"]])
    assert steps / 10 < len(detailed) < steps / 2
    assert steps_with(recorder, outer) == set(table["step"])
    for name in inner:
        assert steps_with(recorder, name) == detailed, name
    return table


def chosen_by(schedule, lengths, cost, ledger=0):
    chosen, detailed = [], True
    for length in lengths:
        spent = cost if detailed else ledger
        detailed = schedule.next_step(length + spent, spent, was_detailed=detailed)
        chosen.append(detailed)
    return np.array([True, *chosen[:-1]])


@pytest.mark.parametrize("budget", [0.002, 0.01, 0.1])
def test_the_schedule_spends_much_of_its_budget_and_no_more(budget):
    chosen = chosen_by(Schedule(budget), [2 * MS] * 150_000, cost=MS)
    assert 0.4 * budget < chosen.mean() / 2 < budget
    opens, closes = (np.flatnonzero(np.diff(np.r_[0, chosen, 0]) == way) for way in (1, -1))
    assert (closes - opens)[:-1].min() == WINDOW_STEPS
    assert np.diff(opens).std() > np.diff(opens).mean() / 2  # they keep no beat


@pytest.mark.parametrize(("ledger", "least", "most"), [(0.006, 0.001, 0.004), (0.02, 0, 0.0002)])
def test_windows_get_only_what_the_ledger_leaves_of_the_budget(ledger, least, most):
    chosen = chosen_by(Schedule(0.01), [2 * MS] * 100_000, cost=MS, ledger=ledger * 2 * MS)
    assert least < chosen.mean() / 2 < most


def test_where_steps_are_long_every_one_is_detailed():
    noise = random.Random(0)
    lengths = [round(noise.uniform(450, 550) * MS) for _ in range(300)]
    assert chosen_by(Schedule(0.01), lengths, cost=3 * MS).all()


def test_more_steps_are_detailed_when_they_turn_slow():
    chosen = chosen_by(Schedule(0.01), [2 * MS] * 5000 + [3 * MS] * 5000, cost=MS)
    assert chosen[5000:5050].sum() >= 10
    assert chosen.sum() * MS < 0.01 * 25_000 * MS


def test_a_stall_with_a_steady_beat_comes_to_be_detailed():
    lengths = [50 * MS if step % 97 == 0 else 2 * MS for step in range(1000)]
    for step in random.Random(0).sample(range(1000), 100):  # a busy machine's
        lengths[step] += 10 * MS
    assert chosen_by(Schedule(0.01), lengths, cost=MS)[3 * 97 :: 97].mean() > 0.7


def test_a_program_that_keeps_bringing_new_things_cannot_spend_without_end():
    schedule, chosen, detailed = Schedule(0.01), 0, True
    for _ in range(5000):
        schedule.insist(schedule.step + 1)
        detailed = schedule.next_step(2 * MS + MS * detailed, MS * detailed, was_detailed=detailed)
        chosen += detailed
    assert chosen < 200


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "in_order": False},
        {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": UNFORKED},
    ],
    ids=["inline", "forked", "unordered", "spawned"],
)
def test_a_batch_is_detailed_just_when_its_step_is(every_fifth, settings):
    loader = DataLoader(Samples(STEPS), 2, **settings)
    with budgeted() as recorder:
        train(net(), loader, epochs=2)
    inner = ("Samples.__getitem__", "double", "default_collate", "Sequential.2")
    table = assert_detailed_alike(recorder, *inner)
    assert table[["wait", "forward", "backward", "optimizer"]].gt(0).all(axis=None)
    assert (table["mode"] == "train").all()
    assert table["memory"][table["detailed"]].notna().all()
    assert recorder.batches()["samples"].dropna().eq(2).all()
    assert recorder.environment["not_measured"].keys() <= {"lines"}


def test_a_loop_with_no_loader_has_memory_and_lines_in_its_windows(every_fifth):
    with budgeted() as recorder:
        train(net(), [torch.ones(2, 4)] * STEPS)
    table = assert_detailed_alike(recorder, "Sequential.0")
    read = table.dropna(subset="memory")
    assert {*read["step"]} >= {*table["step"][table["detailed"]]}
    assert (read["peak_memory"] >= read["memory"]).all()
    assert read["memory"].gt(0).all()
    assert recorder._session.steps.done == STEPS
    if "lines" not in recorder.environment["not_measured"]:
        detailed = table["step"][table["detailed"]]
        # Tracing ends just after its step does.
        assert {*detailed} <= {*recorder._recording().lines["step"]} <= {*detailed, *detailed + 1}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_began_in_a_step_between_windows_is_still_timed(every_fifth, workers):
    with budgeted() as recorder:
        train(net(), DataLoader(Stream(), 4, num_workers=workers), epochs=2)
    assert_detailed_alike(recorder, "Stream.__iter__", "Sequential.0")


def test_zipped_loaders_and_two_batches_a_step_keep_in_step(every_fifth):
    first, second = (DataLoader(Samples(4 * STEPS), 2, num_workers=w) for w in (1, 0))
    with budgeted() as recorder:
        batches = iter(first)
        pairs = (a + next(batches) + next(batches) for _, a in zip(range(STEPS), second))  # noqa: B905
        train(net(), pairs)
    calls, steps = recorder.to_dataframe(), recorder._recording().steps
    in_worker = calls[calls["worker"].notna() & (calls["stage"] == "collate")]
    detailed = set(steps["step"][steps["detailed"] & (steps["step"] > 5)])
    counts = in_worker[in_worker["step"] > 5]["step"].value_counts()
    assert counts.to_dict() == dict.fromkeys(detailed, 2)


def test_steps_ended_by_hand_are_chosen_too(every_fifth):
    model = net()
    with budgeted(model) as recorder:
        for x in DataLoader(Samples(), 2):
            model(x).sum().backward()
            timepatch.step()
    table = recorder._recording().steps
    detailed = set(table["step"][table["detailed"]])
    assert 10 < len(detailed) < 20
    assert steps_with(recorder, "Sequential.0") == detailed


def test_wrappers_are_lifted_between_windows_and_all_is_restored(every_fifth):
    original, code, seen = vars(Samples)["__getitem__"], double.__code__, []

    def look(batches):
        for x in batches:
            state = vars(Samples)["__getitem__"] is original, double.__code__ is code
            seen.append((recorder._session.steps.detailed, *state))
            yield x

    for stop_at in (9, 10):  # between windows, and in one
        with budgeted() as recorder:
            train(net(), (x for _, x in zip(range(stop_at), look(DataLoader(Samples(), 2)))))  # noqa: B905
        assert vars(Samples)["__getitem__"] is original
        assert (double.__code__, vars(double), sys.gettrace()) == (code, {}, None)
    assert set(seen) == {(True, False, False), (False, True, True)}


def test_another_recorder_misses_nothing_beside_a_budget(every_fifth):
    dataset = Samples()
    loader, model = DataLoader(dataset, 2), net()
    with budgeted(model, loader):
        train(model, (x for _, x in zip(range(8), loader)))  # noqa: B905
        with timepatch.profile(loader, model) as other:
            train(model, loader)
    assert (other.to_dataframe()["name"] == "double").sum() == len(dataset)
    assert len(steps_with(other, "Sequential.0")) == STEPS


def test_results_and_random_streams_are_as_without():
    def run():
        random.seed(0)
        np.random.seed(0)
        model = net()
        train(model, DataLoader(Samples(400), 2, shuffle=True))
        drawn = random.random(), np.random.random(), torch.rand(1).item()
        return [one.tolist() for one in model.parameters()], drawn

    with budgeted(budget=0.05) as recorder:
        timed = run()
    assert timed == run()
    assert FIRST_STEPS <= recorder._recording().steps["detailed"].sum() < 200


def test_switching_detail_compiles_nothing_again(every_fifth):
    class Scale(nn.Module):  # a transform of this kind has its wrapper on `nn.Module` itself
        def forward(self, x):
            return x / 2

    graphs, dataset = [], Samples()
    dataset.transform = scale = Scale()
    model = nn.Sequential(copy.copy(scale), net())

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    loader = DataLoader(dataset, 2)
    with budgeted(loader, model) as recorder:
        train(model, (x for _, x in zip(range(7), loader)))  # noqa: B905
        train(torch.compile(model, backend=backend, fullgraph=True), loader)
    torch.compiler.reset()
    assert len(graphs) == 1
    assert 10 < len(steps_with(recorder, "Scale")) < 30


def test_what_first_runs_in_a_step_between_windows_is_seen_in_detail(fake):
    class Critic(nn.Sequential):
        pass

    model, critic = net(), Critic(nn.Linear(4, 1))
    with budgeted(budget=1e-9) as recorder:
        train(model, DataLoader(Samples(), 2))
        assert not recorder._session.steps.detailed
        with torch.no_grad():
            for x in DataLoader(Stream(), 4):
                critic.eval()(x)
    assert len(steps_with(recorder, "Critic.0")) >= FIRST_STEPS
    assert len(steps_with(recorder, "Stream.__iter__")) >= FIRST_STEPS
    assert recorder.steps()["mode"].value_counts().to_dict() == {"train": STEPS, "eval": STEPS / 2}
    assert recorder.environment["not_measured"].keys() <= {"lines"}


def test_evaluation_with_no_loader_is_a_step_that_says_whether_it_is_detailed(every_fifth):
    model, x = net(), torch.ones(8, 4)
    with budgeted() as recorder:
        for _ in range(4):
            train(model.train(), DataLoader(Samples(14), 2))
            with torch.no_grad():
                for _ in range(4):
                    model.eval()(x)
    steps = recorder._recording().steps
    assert (steps["mode"] == "eval").sum() == 4
    assert steps["detailed"].notna().all()


def test_an_error_in_a_step_between_windows_is_noted_and_passed_on(every_fifth):
    class Failing(Samples):
        def __getitem__(self, index):
            return torch.ones(4) / (1 / (index - 44))

    model = net()
    with budgeted() as recorder:
        with pytest.raises(ZeroDivisionError):
            train(model, DataLoader(Failing(), 2))
        with pytest.raises(RuntimeError):
            model(torch.ones(3))
        train(model, DataLoader(Samples(), 2))
    assert set(recorder.to_dataframe()["error"].dropna()) == {"ZeroDivisionError", "RuntimeError"}
    assert max(steps_with(recorder, "Sequential.0")) > STEPS


class Slow(nn.Module):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def forward(self, x):
        planted.spend(self.seconds)
        return x + 1


class Planted(Dataset):
    """Reading turns slow at a sample."""

    def __init__(self, length, slow_from):
        self.length, self.slow_from = length, slow_from

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        planted.spend(0.001)
        if index >= self.slow_from:
            planted.spend(0.006)
        return torch.ones(4)


def planted_job(recorder, *, slow_from=10**9, stall_every=10**9, first_stall=7, steps=400):
    model = nn.Sequential(nn.Linear(4, 1), Slow(0.001), Slow(0.003))
    with recorder:
        for step, x in enumerate(DataLoader(Planted(steps, slow_from))):
            model(x).sum().backward()
            planted.spend(0.002)
            if step % stall_every == first_stall:
                planted.spend(0.2)
    return recorder


def cheap_budget():
    return budgeted(budget=1e-6)  # on the injected clock, timing costs a few hundred nanoseconds


def test_tables_are_scaled_rightly_though_slow_steps_are_detailed_more(fake):
    whole = planted_job(timepatch.profile(), slow_from=300)
    partial = planted_job(cheap_budget(), slow_from=300)
    detailed = partial._recording().steps["detailed"]
    assert 1.5 * detailed[FIRST_STEPS:300].mean() < detailed[300:].mean() < 0.6

    def alike(table, keys, *columns):
        found, expected = (table(one).set_index(keys)[list(columns)] for one in (partial, whole))
        large = expected[expected[columns[0]] > 1e-4].astype(float)
        assert len(large) >= 2
        np.testing.assert_allclose(found.loc[large.index].astype(float), large, rtol=0.05)

    alike(timepatch.Timings.summary, ["stage", "name"], "per_batch", "total", "calls")
    alike(timepatch.Timings.layers, ["name"], "forward", "calls")
    if "lines" not in whole.environment["not_measured"]:
        alike(
            lambda one: (
                one.lines()
                .astype({"inside": str})
                .groupby("inside", as_index=False)["per_step"]
                .sum()
            ),
            ["inside"],
            "per_step",
        )
    scale = {"Planted.__getitem__": 0.5}
    expected = whole.what_if(scale=scale).speedup
    assert partial.what_if(scale=scale).speedup == pytest.approx(expected, rel=0.02)
    assert not timepatch.compare(whole, partial).to_dataframe()["significant"].any()
    assert f"{detailed.sum() - 2} of 398 steps" in in_full(partial)


def test_a_rare_stall_is_traced_to_its_line(fake):
    recorder = planted_job(cheap_budget(), stall_every=53)
    stall = next(one for one in recorder.report().findings if one.code == "periodic_stall")
    assert stall.evidence["period"] == 53
    if "lines" not in recorder.environment["not_measured"]:
        assert "planted.spend(0.2)" in stall.message


def test_a_stall_that_no_detailed_step_had_is_blamed_on_no_line(fake):
    recorder = planted_job(budgeted(budget=1e-12), stall_every=10**9, first_stall=200)
    in_loop = recorder.lines().query("inside.isna()")
    assert in_loop["per_step"].sum() < 0.0021
    assert recorder.steps()["other"][200] == pytest.approx(0.202, rel=0.01)


def test_a_switch_that_is_on_in_a_few_steps_between_windows_is_counted_so(every_fifth, fake):
    model = net()
    with budgeted(model) as recorder:
        for step in range(100):
            with torch.autograd.set_detect_anomaly(step % 10 == 2):
                model(torch.ones(4)).sum().backward()
    share = recorder.environment["switches"]["detect_anomaly"]["share_of_steps"]
    assert share < 0.25


def test_our_cost_in_lone_detailed_steps_is_read_from_their_neighbours(fake, every_fifth):
    model = nn.Sequential(nn.Linear(4, 1), Slow(0.01))
    with budgeted(lines=False) as recorder:
        session = recorder._session
        for x in DataLoader(Samples(100)):
            model(x).sum().backward()
            if session.steps.detailed:  # we clock a third of what we cost
                session.overhead += MS
                planted.spend(0.003)
    (loop,) = find_loops(recorder._recording())
    assert loop.step_time == pytest.approx(0.01, rel=0.005)
    assert loop.overhead == pytest.approx(0.003 * 22 / 100, rel=0.1)


def test_loading_that_was_not_timed_is_missing_and_not_zero(every_fifth):
    with budgeted() as recorder:
        train(net(), DataLoader(Samples(), 2))
    steps = recorder.steps()
    assert steps["dataset"].notna().tolist() == steps["detailed"].tolist()
    stages = steps.loc[:, "sampler":"other"].sum(axis=1)
    assert stages.tolist() == pytest.approx(steps["duration"].tolist())


@pytest.mark.parametrize("turns_at", [30, 60, 90])
def test_an_early_slowdown_is_seen_in_detail_though_the_savings_are_spent(turns_at):
    schedule, is_detailed, seen = Schedule(0.01), True, []
    while schedule.step < turns_at + 100:
        if schedule.step == 1:
            schedule.insist(FIRST_STEPS)
        if is_detailed and schedule.step >= turns_at:
            seen.append(schedule.step - turns_at)
        took = (150 if schedule.step >= turns_at else 40) * MS + 30 * MS * is_detailed
        is_detailed = schedule.next_step(took, 30 * MS * is_detailed, was_detailed=is_detailed)
    assert seen[2] < 20
    assert len(seen) < 10


@pytest.fixture
def with_ledger(fake, monkeypatch):
    """After the first window, the ledger has all but every fourth step, whatever the machine."""
    monkeypatch.setattr(Schedule, "is_chosen", lambda _, step: step <= 2)
    monkeypatch.setattr(Schedule, "last_before_window", lambda self, within: self.step + 3)


def test_the_ledger_writes_the_rows_that_the_probes_would(with_ledger):
    class Net(nn.Sequential):
        def forward(self, x):
            if recorder._session.steps.ledger is not None:
                codes.append(nn.Module.__call__.__code__)
            return super().forward(x)

    codes, own = [], nn.Module.__call__.__code__
    with budgeted(budget=1e-6) as recorder:
        train(Net(*net()), DataLoader(Samples(), 2))
    assert len(codes) > STEPS / 2
    assert set(codes) == {own} == {nn.Module.__call__.__code__}  # so its layers cost nothing
    calls = recorder.to_dataframe().query("step > 3 and stage != 'gc'")
    outer = ["DataLoader.__next__", "Net", "mse_loss", "torch.autograd.backward", "SGD.step"]
    assert calls["name"].tolist() == outer * (STEPS - 4)
    assert recorder.batches()["step"].tolist() == list(range(STEPS))
    assert recorder.environment["not_measured"].keys() <= {"lines"}


def test_the_ledgers_rows_nest_with_those_of_spans(with_ledger):
    model = net()
    with budgeted(budget=1e-6) as recorder:
        for x in DataLoader(Samples(), 2):
            with recorder.span("outer"):
                y = model(x)
                loss = nn.functional.mse_loss(y, y.detach())
            loss.backward()
    calls = recorder.to_dataframe().set_index("id")
    inner = calls[calls["name"].isin(["Sequential", "mse_loss"]) & (calls["stage"] != "backward")]
    assert inner["step"].tolist() == sorted([*range(STEPS)] * 2)
    assert set(calls.loc[inner["parent"], "name"]) == {"outer"}


def test_memory_is_read_ever_more_rarely_and_is_missing_in_between(with_ledger, monkeypatch):
    readings = itertools.count(1)
    monkeypatch.setattr(HostGauge, "resident", lambda _: next(readings))
    with budgeted(budget=1e-6) as recorder:
        train(nn.Sequential(net(), Slow(0.02)), DataLoader(Samples(4000), 2))
    memory = recorder.steps()["memory"].dropna()
    assert memory.is_unique
    apart = 0.02 * np.diff(memory.index)  # seconds
    assert np.median(apart[:20]) == pytest.approx(0.2, abs=0.03)
    assert 0.8 < apart.max() < 1.03  # so that they cost next to nothing
    assert len(memory) < 150


@pytest.mark.parametrize("is_named", [False, True])
def test_what_we_have_looked_into_stays_as_quick_as_it_was(is_named):
    """Python 3.11 and 3.12 are slow to read from a dict that shares its names with others.

    A dict with names of any type, which shows them to the collector, is slow as a module's.
    """
    dataset, model = Samples(), net()
    loader = DataLoader(dataset, 2)
    with budgeted(*[model, loader] * is_named):
        train(model, loader)
    timepatch.time_batch(model, loader, step_fn=lambda x: model(torch.relu(x)).sum().backward())
    has_own_names = "length" in gc.get_referents(vars(dataset))
    assert has_own_names == (sys.version_info[:2] in {(3, 11), (3, 12)})
    for names in (vars(torch), globals()):
        assert not any(each is next(iter(names)) for each in gc.get_referents(names))
    assert [(type(name), name) for name in vars(dataset)] == [(str, "length"), (str, "transform")]
    assert vars(dataset) == vars(Samples())


def test_a_recorder_that_starts_or_stops_inside_a_model_of_the_ledgers(with_ledger):
    class Net(nn.Sequential):
        def forward(self, x):
            if recorder._session.steps.ledger is not None and actions:
                started.append(actions.pop()())
            return super().forward(x)

    own, started, actions = nn.Module.__call__.__code__, [], [timepatch.profile]
    with budgeted(budget=1e-6) as recorder:
        train(Net(*net()), DataLoader(Samples(), 2))
        started[0].stop()
    assert len(steps_with(recorder, "Net")) == STEPS
    with budgeted(budget=1e-6) as recorder:
        actions.append(recorder.stop)
        train(Net(*net()), DataLoader(Samples(), 2))
        assert not actions
        assert nn.Module.__call__.__code__ is own


def test_a_layer_that_is_first_compiled_between_windows_is_compiled_once(with_ledger):
    class Net(nn.Sequential):
        def forward(self, x):
            used.append(bool(used and used[-1]) or recorder._session.steps.ledger is not None)
            return compiled(x) if used[-1] else super().forward(x)

    graphs, used, inner = [], [], net()
    inner[0].register_forward_hook(lambda *_: None)
    compiled = torch.compile(inner, backend=lambda graph, _: graphs.append(graph) or graph)
    with budgeted(budget=1e-6) as recorder:
        train(Net(inner), DataLoader(Samples(), 2))
    torch.compiler.reset()
    assert sum(used) > STEPS / 2
    assert len(graphs) == 1


def test_models_and_optimizers_that_are_made_at_each_step_are_not_each_discovered(with_ledger):
    model = net()
    with budgeted(budget=1e-6) as recorder:
        for x in DataLoader(Samples(400), 2):
            train(copy.deepcopy(model), [x])
    calls = recorder.to_dataframe()
    for stage in ("forward", "optimizer"):
        outer = calls[(calls["stage"] == stage) & calls["parent"].isna()]
        assert outer["step"].tolist() == list(range(200))
        assert outer["name"].nunique() < 12


@pytest.mark.parametrize(("budget", "is_over"), [(0.01, True), (0.05, False)])
def test_the_report_says_when_the_ledger_alone_is_over_the_budget(with_ledger, budget, is_over):
    model = nn.Sequential(nn.Linear(4, 1), Slow(0.01))
    with budgeted(budget=budget, lines=False) as recorder:
        for x in DataLoader(Samples(100)):
            model(x).sum().backward()
            recorder._session.overhead += MS // 5
    assert recorder.environment["budget"]["ledger"] == pytest.approx(0.02, rel=0.1)
    assert ("over the budget of 1%" in " ".join(str(recorder.report()).split())) == is_over
