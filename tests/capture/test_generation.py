"""Generating and acting are phases of a job. All times are on the injected clock."""

import contextlib
import inspect
import itertools

import planted
import pytest
import torch
from planted import Numbers, sgd
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import timepatch
from timepatch._profile import profile_targets

PAD = 0


def about(value):
    return pytest.approx(value, rel=0.02)


class Writer(nn.Module):
    """A call takes 0.1 s, and 0.01 s more for each position."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.ones(2))

    def forward(self, ids, cache=None, source=None):
        planted.spend(0.1 + 0.01 * ids.shape[1])
        return self.table * 2


def prompts(rows=4, length=8):
    return torch.randint(1, 1000, (rows, length))


def generate(model, ids, tokens=10, *, cache=False, window=1000, ends=(), **more):
    """`ends` has, for some rows, how many tokens they get before padding."""
    for made in range(tokens):
        given = ids[:, -1:] if cache and made else ids[:, -window:]
        model(given, **({"cache": [made]} if cache and made else {}), **more)
        new = ids[:, -1:] + 1
        for row, end in enumerate(ends):
            new[row] *= made < end
        ids = torch.cat([ids, new], 1)
    return ids


def record(job, *args, budget=None, lines=False, **settings):
    if budget is None:
        recorder = timepatch.profile(operators=False, lines=lines, **settings)
    else:
        recorder = profile_targets((), operators=False, budget=budget)
    with recorder:
        job(*args)
    return recorder


def findings(recorder):
    return {one.code: one for one in recorder.report().findings}


def generated(recorder):
    return planted.rows(recorder, stage="generate")


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(at for at, line in enumerate(lines) if text in line)}"


def serve(times=5, rows=4, length=8, **settings):
    model = Writer().eval()
    with torch.no_grad():
        for _ in range(times):
            generate(model, prompts(rows, length), **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"cache": True},
        {"length": 1},
        {"length": 1, "cache": True},
        {"window": 12},
        {"window": 8},
        {"source": torch.ones(4, 30, dtype=torch.long)},
    ],
    ids=str,
)
def test_each_generation_is_one_step_that_holds_its_calls(fake, settings):
    recorder = record(lambda: serve(**settings))
    rows, calls = generated(recorder), planted.rows(recorder, name="Writer")
    assert rows["step"].tolist() == recorder.steps()["step"].tolist() == [0, 1, 2, 3, 4]
    assert calls["parent"].tolist() == [row for row in rows["id"] for _ in range(10)]


def test_a_range_of_steps_counts_generations(fake):
    assert generated(record(serve, skip=1, steps=2))["step"].tolist() == [1, 2]


@pytest.mark.parametrize("lengths", [[8] * 8, range(8, 16), [1] * 8], ids=str)
def test_classifying_batches_of_tokens_is_no_generation(fake, lengths):
    model = Writer().eval()
    recorder = record(torch.no_grad()(lambda: [model(prompts(4, length)) for length in lengths]))
    assert generated(recorder).empty
    assert len(recorder.steps()) == 8


def test_sorted_batches_whose_ids_cannot_be_read_are_no_generation(fake, monkeypatch):
    monkeypatch.setattr("timepatch._capture.generation.decoding.host_view", lambda tensor: None)
    model, lengths = Writer().eval(), [8, 9, 9, 9, 10, 10, 11, 11]
    assert generated(record(torch.no_grad()(lambda: [model(prompts(4, n)) for n in lengths]))).empty
    assert len(generated(record(lambda: serve(window=12)))) == 5


@pytest.mark.parametrize("is_recurrent", [True, False])
@pytest.mark.parametrize("wrap", [lambda one: one, lambda one: {"x": one}], ids=["bare", "dict"])
def test_single_ids_are_generated_only_with_a_state_that_the_model_returned(
    fake, is_recurrent, wrap
):
    class Model(Writer):
        def forward(self, ids, more):
            return super().forward(ids), torch.ones(1, 4, 2) if is_recurrent else None

    model = Model().eval()
    job = torch.no_grad()(
        lambda: [model(prompts(4, 1), wrap(torch.ones(1, 4, 2))) for _ in range(8)]
    )
    assert len(generated(record(job))) == is_recurrent


def test_a_beam_search_without_a_cache_is_one_generation(fake):
    @torch.no_grad()
    def job(model):
        for _ in range(3):
            beams = prompts()
            for _ in range(8):
                model(beams)
                beams = torch.cat([beams[[1, 0, 0, 2]], prompts(4, 1)], 1)

    assert generated(record(job, Writer()))["step"].tolist() == [0, 1, 2]


def test_a_decoder_that_is_trained_a_token_at_a_time_generates_nothing(fake):
    def job(model):
        optimizer = sgd(model)
        for _ in range(4):
            sum(model(prompts(4, 1), cache=[at]).sum() for at in range(6)).backward()
            optimizer.step()

    assert generated(record(job, Writer())).empty


def test_a_recomputed_prefix_is_found_with_what_a_cache_could_save(fake):
    slow, quick = (record(lambda c=cache: serve(tokens=30, cache=c)) for cache in (False, True))
    found, whole = slow.report().findings[0], 30 * 0.1 + 0.01 * sum(range(8, 38))
    assert (found.code, found.evidence["reason"]) == ("slow_generation", "no_cache")
    assert found.location == line_of(generate, "model(given")
    assert found.evidence["tokens_per_second"] == about(4 * 30 / whole)
    assert slow.report().to_dict()["totals"]["tokens_per_second"] == about(4 * 30 / whole)
    assert found.evidence["first_token_time"] == about(0.18)
    assert found.evidence["later_token_time"] == about((whole - 0.18) / 29)
    assert found.saving == about(1 - quick.steps()["duration"].median() / whole)
    cached = findings(quick)["slow_generation"]
    assert (cached.evidence["reason"], cached.evidence["recomputes_prefix"]) == (
        "one_at_a_time",
        False,
    )
    assert "use_cache" not in cached.message


def test_no_cache_is_advised_where_a_prefix_costs_little(fake):
    evidence = findings(record(lambda: serve(length=1, tokens=4)))["slow_generation"].evidence
    assert evidence["recomputes_prefix"]
    assert evidence["reason"] != "no_cache"


def test_tokens_after_a_sequences_end_are_counted(fake):
    found = findings(record(lambda: serve(tokens=21, cache=True, ends=(2, 4, 10))))
    evidence = found["slow_generation"].evidence
    assert evidence["reason"] == "ended_sequences"
    assert evidence["ended_share"] == about((18 + 16 + 10) / 84)


def test_a_model_that_repeats_itself_has_not_ended(fake):
    @torch.no_grad()
    def job(model):
        for _ in range(4):
            model(prompts(3))
            for made in range(12):
                model(torch.tensor([[5], [6], [made]]), cache=[made])

    assert findings(record(job, Writer()))["slow_generation"].evidence["ended_share"] == 0


@pytest.mark.parametrize("has_gradients", [True, False])
@pytest.mark.parametrize("tokens", [1, 10])
def test_inference_mode_is_advised_only_where_graphs_are_made(fake, has_gradients, tokens):
    def job(model):
        with torch.set_grad_enabled(has_gradients):
            for _ in range(6):
                generate(model, prompts(), tokens)

    message = record(job, Writer().eval()).report().findings[0].message
    assert ("inference_mode" in message) is has_gradients
    assert "update" not in message


def test_training_is_not_advised_to_infer(fake):
    model = planted.Net(first=(1, 2))
    report = record(planted.train, model, DataLoader(Numbers(), 2), sgd(model)).report()
    assert "inference_mode" not in report.findings[0].message


def learn_from_answers(updates, *, cache=True, has_loader=False):
    model = Writer()
    optimizer = sgd(model)
    for _ in DataLoader(range(8)) if has_loader else range(8):
        with torch.no_grad():
            answers = generate(model.eval(), prompts(length=40), 30, cache=cache)
        planted.spend(0.5)
        for _ in range(updates):
            model.train()(answers).sum().backward()
            optimizer.step()


def test_a_cycle_is_divided_into_generating_rewards_and_the_update(fake):
    recorder = record(learn_from_answers, 2)
    found, generating, updating = findings(recorder), 0.5 + 29 * 0.11, 2 * 0.8
    assert set(recorder.steps()["mode"]) == {"train"}
    assert "periodic_stall" not in found
    evidence = next(iter(found.values())).evidence
    shares = [evidence[name] for name in ("share", "scoring_share", "update_share")]
    assert evidence["cycle_steps"] == 2
    assert shares == about(
        [time / (generating + 0.5 + updating) for time in (generating, 0.5, 1.6)]
    )


@pytest.mark.parametrize("has_loader", [True, False])
def test_the_finding_goes_once_rollouts_have_a_cache(fake, has_loader):
    slow, quick = (
        findings(record(lambda c=cache: learn_from_answers(1, cache=c, has_loader=has_loader)))
        for cache in (False, True)
    )
    assert list(slow) == ["slow_generation"]
    assert list(quick) == ["compute_bound"]
    assert "tokens/s" in quick["compute_bound"].message


@pytest.mark.parametrize("first", [0, 5])
def test_samples_to_look_at_are_still_a_periodic_stall(fake, first):
    def job(model):
        optimizer = sgd(model)
        for step in range(30):
            if step % 6 == first:
                with torch.no_grad():
                    generate(model, prompts(1, 1), 40)
            model(prompts()).sum().backward()
            optimizer.step()

    found = findings(record(job, Writer()))
    assert found["periodic_stall"].evidence["period"] == 6
    assert "slow_generation" not in found


class Agent:
    """A call of its model takes 0.01 s, and a backward pass 0.1 s."""

    def __init__(self, simulator=0.1, around=lambda name: contextlib.nullcontext()):
        self.actor = planted.Slow(0.01, 0.1)
        self.optimizer, self.simulator, self.around = sgd(self.actor), simulator, around
        self.observations = (torch.full((1, 2), float(count)) for count in itertools.count())

    def act(self, turns):
        for observation in itertools.islice(self.observations, turns):
            with torch.no_grad(), self.around("choosing"):
                self.actor(observation)
            planted.spend(self.simulator)

    def update(self):
        self.actor(torch.ones(8, 2)).sum().backward()
        self.optimizer.step()

    def train(self, cycles=8, after=lambda cycle: None, batches=lambda: range(4)):
        for cycle in range(cycles):
            self.act(20)
            after(cycle)
            for _ in batches():
                self.update()


@pytest.mark.parametrize(
    ("budget", "batches"),
    [(None, lambda: range(4)), (0.01, lambda: DataLoader(TensorDataset(torch.rand(4))))],
    ids=["in detail", "a new loader each time, in windows"],
)
def test_an_agents_rhythm_is_no_stall_and_its_simulator_is_named(fake, budget, batches):
    recorder = record(lambda: Agent().train(batches=batches), budget=budget, lines=True)
    found = findings(recorder)
    assert generated(recorder)["step"].tolist() == list(range(0, 32, 4))
    assert "periodic_stall" not in found
    if recorder.lines().empty:
        pytest.skip("this Python has no lines")
    evidence = found["slow_generation"].evidence
    assert (evidence["reason"], evidence["cycle_steps"], evidence["calls"]) == ("simulator", 4, 20)
    assert evidence["model_time"] == about(0.01)
    assert evidence["share"] == pytest.approx(2.1 / 2.64, abs=0.03)


def test_an_agent_with_a_quick_simulator_is_not_told_of_it(fake):
    found = findings(record(Agent(simulator=0.005).train, lines=True))
    assert found.keys().isdisjoint({"periodic_stall", "slow_generation"})


@pytest.mark.parametrize("hang", [0, 60])
def test_a_few_long_rollouts_are_no_long_stall_unless_one_hangs(fake, hang):
    def after(cycle):
        planted.spend(hang * (cycle == 2))

    found = findings(record(Agent(simulator=0.5).train, 4, after, lambda: range(10)))
    assert ("long_stall" in found) is bool(hang)


def test_spans_inside_a_rollout_stay_inside_its_row(fake):
    recorder = record(Agent(around=timepatch.span).train)
    assert set(planted.rows(recorder, name="choosing")["parent"]) == set(generated(recorder)["id"])
    assert recorder.steps()["other"].min() >= 0


@pytest.mark.parametrize("every", [1, 3])
def test_an_agents_checkpoint_is_still_a_periodic_stall(fake, tmp_path, every):
    class Large:
        def __reduce__(self):
            planted.spend(5)
            return int, ()

    def save(cycle):
        if cycle % every == 0:
            torch.save(Large(), tmp_path / "agent.pt")

    found = findings(record(Agent().train, 13, save))["periodic_stall"]
    assert (found.name, found.evidence["period"]) == ("torch.save", 4 * every)
    assert found.evidence["extra_time"] == about(5)


@pytest.mark.parametrize("turns", [1, 16])
def test_evaluating_an_agent_is_still_a_periodic_stall(fake, turns):
    def job(agent):
        for step in range(36):
            agent.act(turns)
            if step % 6 == 0:
                agent.act(40)
            agent.update()

    found = findings(record(job, Agent()))["periodic_stall"]
    assert found.evidence["period"] == 6


def test_evaluating_the_same_samples_one_by_one_is_no_acting(fake):
    def job(agent):
        for step in range(30):
            if step % 6 == 0:
                agent.observations = iter(torch.arange(60.0).view(30, 1, 2))
                agent.act(30)
            agent.update()

    assert findings(record(job, Agent()))["periodic_stall"].evidence["period"] == 6


@pytest.mark.parametrize("pause", [0, 8])
def test_a_gans_rhythm_is_no_stall_and_hides_none(fake, pause):
    def job(critic, generator):
        for step in range(60):
            critic.update()
            if step % 3 == 2:
                generator.update()
            planted.spend(pause * (step % 14 == 13))

    generator = Agent()
    generator.actor.costs = 2, 2
    found = findings(record(job, Agent(), generator)).get("periodic_stall")
    assert (found and found.evidence["period"]) == (14 if pause else None)


def test_transformers_generate_the_same_in_one_step_a_call():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=64, n_embd=8, n_layer=1, n_head=1)
    config.bos_token_id = config.eos_token_id = None
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(1, 64, (2, 5))

    def job():
        settings = {"max_new_tokens": 6, "pad_token_id": PAD}
        return [model.generate(ids, use_cache=cache, **settings) for cache in (True, False, True)]

    with timepatch.profile(operators=False) as recorder:
        answers = job()
    assert all(map(torch.equal, answers, job()))
    assert generated(recorder)["step"].tolist() == [0, 1, 2]
    (facts,) = recorder.environment["generation"].values()
    assert (facts["totals"]["tokens"], facts["totals"]["recomputing_calls"]) == (24, 5)
