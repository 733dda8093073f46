"""The search, on made-up jobs whose true step times are known, with a clock of their own."""

import math
import random
import re
from dataclasses import replace

import made_up
import pytest

from timepatch import Timings
from timepatch._tune import changes, offers
from timepatch._tune.changes import Autocast, Compile, OptimizerKernel, Threads, Workers
from timepatch._tune.data_check.readings import Batch, Epoch, LoaderOutput
from timepatch._tune.facts import Facts, LoaderInfo
from timepatch._tune.plan import Fingerprint, Measurement, cut_short_after
from timepatch._tune.search import Search

FUSED, BFLOAT16, PERSISTENT = OptimizerKernel("fused"), Autocast("cpu"), changes.PersistentWorkers()


class MadeUpJob:
    """A loop of `compute` seconds, scaled by `factors`, fed by workers that need no core."""

    restarts, is_isolated = False, True

    def __init__(self, factors=None, *, load=0.0, workers=0, noise=0.02, seed=0, **facts):
        self.factors, self.load, self.workers, self.noise = factors or {}, load, workers, noise
        possible = frozenset({"fused", "foreach", "channels_last", "autocast", "compile"})
        loader = LoaderInfo(("data", 1000), workers, batches=1000)
        usual = {"cores": 4, "threads": 4, "models": ("net",), "optimizer": "torch.optim.AdamW"}
        self.facts = Facts(**{"loader": loader, "possible": possible, **usual, **facts})
        self.now, self.chance, self.plans = 0.0, random.Random(seed), []
        self.compute, self.compiling = 0.02, 5.0

    def times(self, config):
        workers = next((one.count for one in config if isinstance(one, Workers)), self.workers)
        compute = self.compute * math.prod(self.factors.get(one, 1.0) for one in config)
        return (max(compute, self.load / workers) if workers else compute + self.load), compute

    def fingerprint(self, config):
        exact = [len([one for one in config if one.computes])]
        return Fingerprint(batches=[1, 2], exact=exact, losses=[1.0], gradients=[1.0])

    def survey(self, plan):
        return self.run(plan), None

    def reading(self, config):
        return LoaderOutput([Epoch([Batch(0, 0, 0, frozenset())])] * 2)

    def run(self, plan):
        if plan.reading:
            self.now += min(sum(plan.reading.seconds), plan.limit)
            return Measurement(reading=self.reading(plan.changes))
        self.plans.append(plan)
        step, compute = self.times(plan.changes)
        once = self.compiling if Compile() in plan.changes else 0.0
        if once:
            self.compiling = 0.01
        cost = once + 3 * step + max(plan.window, 3 * step)
        self.now += min(cost, plan.limit)
        if cost > plan.limit:
            return Measurement(failure=cut_short_after(plan))
        return Measurement(
            step * self.chance.lognormvariate(0, self.noise),
            waiting=1 - compute / step,
            warm_up=once,
            fingerprint=self.fingerprint(plan.changes),
            facts=self.facts,
        )

    def tuned(self, seconds=60, allow="rounding"):
        return Search(self, seconds, allow, clock=lambda: self.now).run()


def chosen(trials):
    return set(trials.to_dataframe().query("chosen")["change"])


def row(trials, change):
    return trials.to_dataframe().set_index("change").loc[str(change)]


def test_it_keeps_what_helps_and_nothing_else():
    trials = MadeUpJob({FUSED: 0.5, changes.ChannelsLast(): 1.3}, load=0.035).tuned()
    assert chosen(trials) == {"num_workers=4", "fused=True"}
    assert trials.speedup == pytest.approx(5.5, rel=0.05)
    assert row(trials, FUSED)["low"] < 55 / 45 < row(trials, FUSED)["high"]
    assert "    DataLoader(..., num_workers=4)" in str(trials)
    assert "    torch.optim.AdamW(..., fused=True)" in str(trials)
    columns = ["change", "step_time", "speedup", "low", "high", "results", "chosen", "note"]
    assert list(trials.to_dataframe()) == columns


@pytest.mark.parametrize("seed", range(5))
def test_changes_that_only_pay_together_are_found(seed):
    trials = MadeUpJob({FUSED: 0.5}, load=0.02, workers=1, seed=seed).tuned()
    assert "fused=True" in chosen(trials)
    assert trials.speedup == pytest.approx(2, rel=0.07)
    assert row(trials, FUSED)["speedup"] == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("noise", [0.02, 0.1, 0.3])
def test_noise_is_hardly_ever_recommended(noise):
    found = [MadeUpJob(noise=noise, seed=seed).tuned() for seed in range(40)]
    assert sum(trials.speedup != 1 for trials in found) <= 1
    assert sum("Nothing helped" in str(trials) for trials in found) >= 39


def test_fewer_bits_that_gain_nothing_are_not_taken_along_with_small_gains():
    slight = {FUSED: 0.97, changes.ChannelsLast(): 0.97}
    job = MadeUpJob(slight, noise=0.005)
    job.tuned(allow="precision")
    together = [plan.changes for plan in job.plans if plan.changes >= set(slight)]
    assert together
    assert BFLOAT16 not in together[0]


def test_workers_that_change_the_batches_are_not_cut_short_for_lacking_another_fix():
    class Augmenting(MadeUpJob):
        def fingerprint(self, config):
            has_workers = any(isinstance(one, Workers) and one.count for one in config)
            return replace(super().fingerprint(config), batches=[1, 2 + has_workers])

    job = Augmenting({FUSED: 0.02}, load=0.004)
    assert "fused=True" in chosen(job.tuned())
    of_loader = [plan for plan in job.plans if plan.changes and FUSED not in plan.changes]
    controls = [plan for plan in of_loader if all(one.of_loader for one in plan.changes)]
    assert len(controls) > 1
    assert min(plan.usual_step for plan in controls) > job.compute / 2


class SharingAFile(MadeUpJob):
    def reading(self, config):
        return replace(super().reading(config), shares_a_file=bool(config))


def test_workers_that_damage_the_data_are_held_back_with_their_gain_and_the_repair():
    trials = SharingAFile(load=0.06).tuned()
    workers = row(trials, Workers(4))
    assert (chosen(trials), workers.isna()["results"]) == (set(), True)
    assert workers["speedup"] == pytest.approx(4, rel=0.1)
    assert "open the file in each worker" in workers["note"]
    assert "Nothing helped" not in str(trials)
    assert "but is held back: the workers share" in str(trials)
    assert chosen(SharingAFile({FUSED: 0.2}, load=0.02).tuned()) == {"fused=True"}


@pytest.mark.parametrize("seconds", [0.5, 1, 1.5, 2, 3, 5, 8])
def test_no_lack_of_time_lets_unchecked_workers_be_chosen(seconds):
    trials = SharingAFile(load=0.02).tuned(seconds)
    assert "num_workers" not in str(chosen(trials))
    assert "Nothing helped" not in str(trials)


class ShortEpochs(MadeUpJob):
    """Starting a worker for each epoch adds 4 ms to a step. The loop over epochs is not seen."""

    is_isolated = False

    def starting(self, config):
        workers = next((one.count for one in config if isinstance(one, Workers)), self.workers)
        return 0.0 if PERSISTENT in config else 0.004 * workers

    def times(self, config):
        step, compute = super().times(config)
        return step + self.starting(config), compute

    def run(self, plan):
        starting = self.starting(plan.changes) / self.times(plan.changes)[0]
        return replace(super().run(plan), starting=starting)


def on_condition(trials):
    """The claim, and the lines."""
    offer = r"With persistent workers it is ([\d.]+)x.*Only if your loop.*?:\n\n(.*?)(\n\n|$)"
    found = re.search(offer.replace(" ", r"\s"), str(trials), re.DOTALL)
    return found and (float(found[1]), found[2])


@pytest.mark.parametrize("seed", range(3))
def test_persistent_workers_are_handed_over_with_their_condition_and_never_chosen(seed):
    trials = ShortEpochs({FUSED: 0.5}, load=0.075, seed=seed).tuned()
    assert chosen(trials) == {"num_workers=4"}
    assert trials.speedup == pytest.approx(95 / 36, rel=0.05)
    assert "persistent_workers" not in str(trials).partition("Paste:")[2].split("\n\n")[1]
    assert "could not be followed" in row(trials, PERSISTENT)["note"]
    claim, lines = on_condition(trials)
    assert claim == pytest.approx(95 / 10, rel=0.05)
    assert "num_workers=8, persistent_workers=True" in lines
    assert "fused=True" in lines


@pytest.mark.parametrize(("workers", "load"), [(0, 0.003), (1, 0.015)])
def test_workers_that_pay_only_if_they_persist_are_found(workers, load):
    trials = ShortEpochs(load=load, workers=workers, noise=0.005).tuned()
    assert (chosen(trials), trials.speedup) == (set(), 1)
    assert "Nothing helped" not in str(trials)
    assert on_condition(trials)[0] == pytest.approx(1.2, abs=0.1)


def test_persistent_workers_are_chosen_where_the_loop_is_followed():
    job = ShortEpochs(load=0.075)
    job.is_isolated = True
    trials = job.tuned()
    assert (chosen(trials), on_condition(trials)) == ({"num_workers=4", str(PERSISTENT)}, None)


def test_a_script_of_one_epoch_gets_the_condition_too():
    class OneEpoch(ShortEpochs):
        is_isolated = True

        def run(self, plan):
            ends_early = plan.reading and plan.reading.ends_passes
            return Measurement() if ends_early else super().run(plan)

    trials = OneEpoch(load=0.075).tuned()
    assert chosen(trials) == {"num_workers=4"}
    assert str(PERSISTENT) in on_condition(trials)[1]


def test_persistent_workers_are_not_handed_over_where_more_than_the_loop_is_in_the_way():
    class Damaged(ShortEpochs):
        def reading(self, config):
            return replace(super().reading(config), shares_a_file=PERSISTENT in config)

    trials = Damaged(load=0.075).tuned()
    assert (chosen(trials), on_condition(trials)) == ({"num_workers=4"}, None)
    assert "open the file in each worker" in row(trials, PERSISTENT)["note"]
    assert on_condition(ShortEpochs(load=0.075).tuned(allow="identical")) is None


@pytest.mark.parametrize("seconds", [2, 5, 8, 12, 20])
def test_no_lack_of_time_lets_persistent_workers_be_chosen_unconditionally(seconds):
    job = ShortEpochs(load=0.075)
    assert str(PERSISTENT) not in chosen(job.tuned(seconds))
    assert job.now <= seconds


def test_a_search_that_ran_out_of_time_says_so_and_lists_the_rest():
    text = " ".join(str(MadeUpJob().tuned(2)).split())
    assert "The search ran out of time" in text
    assert "Nothing helped" not in text
    assert "model.compile()" in text.partition("Not tried, for lack of time:")[2]


def test_the_claim_is_not_inflated_by_having_been_chosen():
    claims = [MadeUpJob({FUSED: 0.7}, noise=0.08, seed=seed).tuned().speedup for seed in range(30)]
    assert sum(claims) / len(claims) == pytest.approx(1 / 0.7, rel=0.03)


def test_fewer_bits_are_tried_but_chosen_only_if_allowed():
    trials = MadeUpJob({BFLOAT16: 0.5}).tuned()
    assert not chosen(trials)
    assert row(trials, BFLOAT16)["results"] == "precision"
    assert "can be chosen if 'precision' is" in str(trials)
    assert chosen(MadeUpJob({BFLOAT16: 0.5}).tuned(allow="precision")) == {str(BFLOAT16)}
    job = MadeUpJob({FUSED: 0.5}, load=0.02)
    assert {change[:11] for change in chosen(job.tuned(allow="identical"))} == {"num_workers"}


def test_a_change_that_breaks_the_gradients_is_never_chosen():
    class Wrong(MadeUpJob):
        def fingerprint(self, config):
            found = super().fingerprint(config)
            found.gradients = [3.0 if FUSED in config else 1.0]
            return found

    trials = Wrong({FUSED: 0.2}).tuned(allow="precision")
    assert not chosen(trials)
    assert "gradients differ by 200%" in row(trials, FUSED)["note"]


@pytest.mark.parametrize("seconds", [1, 5, 30])
def test_it_keeps_to_the_time_though_a_trial_hangs(seconds):
    job = MadeUpJob({FUSED: 1e6, Threads(1): 0.5})
    job.compiling = 1000
    trials = job.tuned(seconds)
    assert job.now <= seconds
    if seconds == 30:
        assert chosen(trials) == {"torch.set_num_threads(1)"}
        assert row(trials, FUSED)["note"].startswith("cut short")
        assert row(trials, Compile())["note"].startswith("cut short")


def test_a_one_off_cost_comes_with_the_step_that_pays_it_back():
    trials = MadeUpJob({Compile(): 0.5}, noise=0).tuned()
    assert "costs 5.00 s at the start, paid back at step 50" in row(trials, Compile())["note"]
    assert "    net.compile()" in str(trials)


def test_ctrl_c_gives_the_rows_so_far_and_claims_nothing():
    class Interrupted(MadeUpJob):
        def run(self, plan):
            if len(self.plans) == 10:
                raise KeyboardInterrupt
            return super().run(plan)

    trials = Interrupted({FUSED: 0.5}).tuned()
    assert row(trials, FUSED)["speedup"] > 1.8
    assert (trials.speedup, chosen(trials)) == (1, set())
    assert "Stopped by Ctrl-C. Nothing is chosen: fused=True looked best" in str(trials)


def test_transformers_gets_its_own_arguments():
    trials = MadeUpJob({FUSED: 0.5}, load=0.018, framework="transformers").tuned()
    assert 'TrainingArguments(..., dataloader_num_workers=2, optim="adamw_torch_fused")' in str(
        trials
    )


def test_a_trainers_lines_are_what_was_tried():
    facts = Facts(framework="transformers", models=("model",))
    assert [line.code for line in Compile().lines(facts)] == ["model.compile()"]
    assert BFLOAT16.lines(facts)[0].code == "bf16=True, use_cpu=True"
    assert Autocast("cuda").lines(facts)[0].code == "bf16=True"


@pytest.mark.parametrize(
    ("queued", "threads", "is_said"), [(0.5, 4, True), (0, 4, False), (0.5, 8, False)]
)
def test_it_says_when_the_machine_was_busy(queued, threads, is_said):
    recording, job = made_up.job(), MadeUpJob(threads=threads)
    steps = recording.steps.assign(runqueue_time=queued * recording.steps["duration"])
    job.survey = lambda plan: (job.run(plan), Timings(replace(recording, steps=steps)))
    assert ("queued for a core 50%" in str(job.tuned())) == is_said


def test_with_no_time_for_a_second_round_a_choice_stands_unless_another_is_clearly_better():
    foreach = OptimizerKernel("foreach")

    def beats(new, old, best):
        job = MadeUpJob({FUSED: 0.45, foreach: 0.5}, noise=0.0)
        search = Search(job, 60, "rounding", clock=lambda: job.now)
        bench = search._bench
        bench.survey()
        for config in ([], [], [FUSED], [foreach]):
            bench.measure(frozenset(config), frozenset())
        bench.best, job.now = frozenset([best]), 60.0
        return search._beats(frozenset([new]), frozenset([old]), is_patient=True)

    assert not beats(FUSED, foreach, best=foreach)
    assert beats(FUSED, foreach, best=FUSED)


def test_loading_in_the_loop_does_not_hide_the_optimizers_share_of_the_computing():
    inline, beside = (Timings(made_up.job(workers=n, read=0.05)) for n in (0, 2))
    assert offers._optimizer_share(inline) == pytest.approx(offers._optimizer_share(beside))
