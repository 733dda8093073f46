"""A short run's step time against a long run's, for a modelled loader on a made-up clock."""

import itertools

import pytest

from timepatch._tune.facts import Facts
from timepatch._tune.pace import Feed, Pace
from timepatch._tune.plan import UNCHANGED, Plan


class Pipeline:
    """Workers take batches in turn, and each has two to do, as torch's have."""

    def __init__(self, workers, fetch, batches, launch, persistent):
        self.feed = Feed(workers, 2 * workers, batches, persistent)
        self.fetch, self.launch, self.now, self.passes = fetch, launch, 0.0, 0

    def begin(self):
        cost = 0.0 if self.passes and self.feed.is_persistent else self.launch
        self.now, self.passes = self.now + cost, self.passes + 1
        self.free, self.ready, self.taken = [self.now] * self.feed.workers, [], 0
        for _ in range(self.feed.ahead):
            self.hand_out()
        return cost

    def hand_out(self):
        worker = len(self.ready) % self.feed.workers
        self.free[worker] = max(self.free[worker], self.now) + self.fetch
        self.ready.append(self.free[worker])

    def take(self):
        waited = max(self.ready[self.taken] - self.now, 0.0)
        self.now, self.taken = self.now + waited, self.taken + 1
        self.hand_out()
        return waited

    def compute(self, seconds):
        self.now += seconds


class CrowdedPipeline(Pipeline):
    """The workers compute on two cores. The loop goes first, and some workers get ahead."""

    TICK = 0.0001

    def begin(self):
        self.passes, self.taken = self.passes + 1, 0
        self.left = [self.fetch] * self.feed.batches  # of each batch's computing
        return 0.0

    def tick(self, *, loop_runs):
        given = range(self.taken, min(self.taken + self.feed.ahead, self.feed.batches))
        busy = {task % self.feed.workers: task for task in given[::-1] if self.left[task] > 0}
        for worker in sorted(busy)[: 2 - loop_runs]:
            self.left[busy[worker]] -= self.TICK
        self.now += self.TICK

    def take(self):
        began = self.now
        while self.left[self.taken] > 0:
            self.tick(loop_runs=False)
        self.taken += 1
        return self.now - began

    def compute(self, seconds):
        while seconds > 0:
            self.tick(loop_runs=True)
            seconds -= self.TICK


def short_run(loader, compute, warm_up=2.0, window=0.1, usual=None, **plan):
    plan = Plan(UNCHANGED, window, 60, Facts(), usual_step=usual or compute, **plan)
    pace = Pace(plan, lambda: None, lambda: loader.now)
    while True:
        pace.pass_began(loader.feed, loader.begin())
        while loader.taken < loader.feed.batches:
            while pace.to_discard:
                loader.take()
                pace.discarded()
            pace.batch_arrived(loader.take())
            loader.compute(compute + warm_up * (pace.steps == 1))
            if pace.step_ended():
                return pace.measurement()
        loader.now += 5.0  # evaluation


def long_run(loader, compute, epochs=50):
    for _ in range(epochs):
        loader.begin()
        for _ in range(loader.feed.batches):
            loader.take()
            loader.compute(compute)
    return loader.now / epochs / loader.feed.batches


@pytest.mark.parametrize(
    ("batches", "persistent"), [(1000, False), (60, False), (60, True), (8, False), (8, True)]
)
def test_neither_a_full_queue_nor_a_single_start_flatters_it(batches, persistent):
    for workers, fetch in itertools.product((1, 2, 4), (0.001, 0.012, 0.05, 0.2)):
        settings = workers, fetch, batches, 0.1, persistent
        truth = long_run(Pipeline(*settings), 0.01)
        found = short_run(Pipeline(*settings), 0.01)
        assert found.step_time == pytest.approx(truth, rel=0.05), settings
        assert found.warm_up == pytest.approx(2.0)


@pytest.mark.parametrize("batches", [24, 32, 48])
@pytest.mark.parametrize("workers", [2, 4])
def test_the_end_of_an_epoch_does_not_flatter_workers_that_share_cores(workers, batches):
    settings = workers, 0.02, batches, 0.0, True
    truth = long_run(CrowdedPipeline(*settings), 0.004, epochs=1)
    found = short_run(CrowdedPipeline(*settings), 0.004, warm_up=0.1, window=0.2, usual=0.024)
    assert found.step_time == pytest.approx(truth, rel=0.1)


def test_where_the_queue_cannot_be_emptied_the_workers_pace_still_counts():
    found = short_run(Pipeline(4, 0.2, 12, 0.0, False), 0.01, most_steps=10)
    assert found.steps == 10
    assert found.step_time >= 0.2 / 4


@pytest.mark.parametrize(
    ("usual", "works", "waits", "failure"),
    [
        (0.1, [2.0, 2.0, 2.0], 0.0, "cut short: about 20x slower"),
        (0.1, [0.1, 2.0, 0.1], 0.0, None),
        (0.1, [0.1, 0.1, 2.0], 0.0, None),
        (0.001, [0.1, 0.1, 0.1], 0.0, None),
        (0.1, [0.1, 0.1, 0.1], 2.0, None),
    ],
    ids=["far slower", "pays once", "one pause", "brief hiccups", "workers start"],
)
def test_only_a_far_slower_change_is_cut_short_in_warm_up(usual, works, waits, failure):
    loader = Pipeline(1, 0.0, 100, 0.0, False)
    plan = Plan(UNCHANGED, 0.1, 60, Facts(), usual_step=usual)
    pace = Pace(plan, lambda: None, lambda: loader.now)
    for work in works:
        loader.now += waits + work
        pace.batch_arrived(waits)
        is_over = pace.step_ended()
    assert is_over == bool(failure)
    assert not is_over or pace.measurement().failure == failure
