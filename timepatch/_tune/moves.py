"""Where the search could go from its best configuration, by what the runs so far have shown."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from timepatch._tune.bench import UNSEEN_LOOP, Bench
from timepatch._tune.changes import (
    PRECISION,
    Change,
    Compile,
    PersistentWorkers,
    Threads,
    Workers,
    WorkerThreads,
)
from timepatch._tune.offers import WORTH_A_TRIAL
from timepatch._tune.plan import UNCHANGED, Config
from timepatch._tune.results import Results

SLIGHT = 0.05  # of a step
_HARMFUL = 0.8  # a change of the computing that is this slow alone is not tried in company
_NO_SLOWER = 0.9  # a speed-up, allowing for the noise of one run
_LESS = 0.4  # what is left of a promise after each setback, or each step away from the evidence

_Move = tuple[float, list[Change]]  # a promise, and what is added for it


class Moves:
    """Iterating gives the configurations next to the best, each after its promise."""

    def __init__(self, bench: Bench, allow: str) -> None:
        self._bench, self._allow = bench, allow
        self.offers: dict[Change, float] = {}
        self.setbacks = Counter[Change]()  # how often each has not helped

    def __iter__(self) -> Iterator[tuple[float, Config]]:
        best = self._bench.best
        promises = {change: self._promise(change) for change in self.offers}
        hopes = {one: promise for one, promise in promises.items() if promise >= WORTH_A_TRIAL}
        singles = [(promise, [change]) for change, promise in hopes.items()]
        # Gains that are each too small to tell may add up.
        everything = [one for one in sorted(hopes, key=hopes.__getitem__) if self._may_add_up(one)]
        for promise, added in (*singles, *self._pairs(hopes), (WORTH_A_TRIAL, everything)):
            config = self.with_changes(best, *added)
            if config != best and config not in self._bench.failures:
                setbacks = sum(self.setbacks[one] for one in added) / len(added)
                yield promise * _LESS**setbacks, config

    def _pairs(self, hopes: dict[Change, float]) -> Iterator[_Move]:
        """Changes that may only pay together."""
        bench = self._bench
        # Workers can lose to the loop's threads, or to their own.
        partners = [one for one in self.offers if self.may_help(one) and self._suits_workers(one)]
        for change, promise in hopes.items():
            if isinstance(change, Workers) and change.count:
                yield from ((promise * _LESS**3, [change, partner]) for partner in partners)
        for config, found in bench.first.items():
            added = config - bench.best
            if not added or config in bench.failures or not all(map(self.may_help, added)):
                continue
            if len(added) == 1 and found.starting > SLIGHT and PersistentWorkers() in partners:
                yield found.starting, [*added, PersistentWorkers()]
            # Where the loader and the loop are equally slow, a faster loop only waits longer.
            longer = found.waiting - bench.first[bench.best].waiting
            if config > bench.best and longer > SLIGHT and any(one.computes for one in added):
                yield from ((longer, [*added, one]) for one in self.other_workers(config, 1)[:1])

    def _may_add_up(self, change: Change) -> bool:
        """Fewer bits are worth having only for a gain of their own."""
        if isinstance(change, Threads) or change.at_best == PRECISION:
            return False
        bench, alone = self._bench, frozenset([change])
        return not bench.samples.rounds(alone) or bench.gain(alone) >= 1

    def _suits_workers(self, change: Change) -> bool:
        frees_cores = isinstance(change, Threads) and change.count < self._bench.facts.threads
        return frees_cores or isinstance(change, (PersistentWorkers, WorkerThreads))

    def _promise(self, change: Change) -> float:
        """Of adding it to the best configuration, whose own waits are known by now."""
        bench, promise = self._bench, self.offers[change]
        now, unchanged = bench.first[bench.best], bench.first[UNCHANGED]
        starved, alone = now.waiting - now.starting, frozenset([change])
        if not self.may_help(change) or change in bench.best:
            return 0.0
        if isinstance(change, Workers):
            more, fewer = self.other_workers(bench.best, 1), self.other_workers(bench.best, -1)
            if change in more[:2]:
                return starved * _LESS ** more.index(change)
            if change in fewer[:1] or not change.count:
                # If the job does as well with fewer, its waits are for moving batches or for cores.
                is_no_slower = bench.samples.rounds(alone) and bench.gain(alone) > _NO_SLOWER
                return max(now.waiting if is_no_slower else now.starting * _LESS, WORTH_A_TRIAL)
            return 0.0
        if change.needs_workers:
            return now.starting if change == PersistentWorkers() else starved * _LESS**3
        if bench.samples.rounds(alone):
            promise = max(promise, 1 - 1 / bench.gain(alone))
        # What acts on the loop matters more once the loop waits less.
        return promise * max((1 - now.waiting) / max(1 - unchanged.waiting, WORTH_A_TRIAL), 1.0)

    def may_help(self, change: Change) -> bool:
        """Compiling has a stage of its own, and so has what only the user can vouch for."""
        bench, alone = self._bench, frozenset([change])
        if change == Compile() or alone in bench.failures or bench.objection(alone) == UNSEEN_LOOP:
            return False
        if alone not in bench.first:
            return Results(change.at_best).is_within(self._allow)
        is_harmless = (
            change.of_loader or bench.gain(alone) > _HARMFUL or self._suits_workers(change)
        )
        return is_harmless and bench.may_choose(alone, self._allow)

    def left_out(self) -> list[Change]:
        """The changes that still have promise and have not been tried."""
        bench = self._bench
        tried = {change for config in bench.first for change in config}

        def promise(change: Change) -> float:
            if self.with_changes(bench.best, change) == bench.best:
                return 0.0
            return self._promise(change) if self.may_help(change) else self.offers[change]

        return [one for one in self.offers if one not in tried and promise(one) > WORTH_A_TRIAL]

    def workers(self, config: Config) -> int:
        loader = self._bench.facts.loader
        counts = (change.count for change in config if isinstance(change, Workers))
        return next(counts, loader.workers if loader else 0)

    def other_workers(self, config: Config, side: int) -> list[Workers]:
        """The counts above its own, or with -1 those below; the nearest first."""
        own, counts = self.workers(config), [o for o in self.offers if isinstance(o, Workers)]
        beyond = [one for one in counts if side * (one.count - own) > 0]
        return sorted(beyond, key=lambda one: side * one.count)

    def with_changes(self, config: Config, *added: Change) -> Config:
        """Each replaces its alternatives, and what needs workers goes if they do."""
        config = frozenset({change.slot: change for change in (*config, *added)}.values())
        has_workers = self.workers(config) > 0
        return frozenset(change for change in config if has_workers or not change.needs_workers)
