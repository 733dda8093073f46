"""Choose what to try next, and decide what to keep.

Each promising change is first tried alone. From the best, the search climbs by one change at a
time, or by several that may only pay together. What was chosen for looking fastest looks faster
than it is, so nothing is claimed but from a last measurement that chose nothing.
"""

from __future__ import annotations

import contextlib
import math
import numbers
import time
from collections import Counter
from collections.abc import Callable, Iterator

from timepatch._timings import Timings
from timepatch._tune import changes
from timepatch._tune.bench import Bench, OutOfTime
from timepatch._tune.changes import LEVELS, Change, Compile, Threads, Workers
from timepatch._tune.offers import WORTH_A_TRIAL, offers
from timepatch._tune.plan import UNCHANGED, Config, Job
from timepatch._tune.results import Results
from timepatch._tune.samples import Samples, Speedup
from timepatch._tune.trials import Trials, summarise

_WORTH_A_LINE = 1.04  # a smaller speed-up is not worth changing the code for
_SURELY_FASTER = 1.01  # where the last measurement's interval must begin
_CLEAR_AT_ONCE = 1.25  # a speed-up whose interval begins here needs no second round
_HARMFUL = 0.8  # a change of the computing that is this slow alone is not tried in company
_STALE = 2  # runs since the other side of a comparison was measured
_MOST_ROUNDS = 4
_LAST_ROUNDS, _ENOUGH_ROUNDS, _NARROW = 12, 6, 1.08  # it stops early once high / low is under this
_LEAST_LAST_ROUNDS = 3.5  # three, and some time to spare
_SHARE_FOR_SINGLES = 0.5  # of the time to search in
_TO_COMPILE = 12.0  # seconds; with less there is no hope
_SHARE_TO_COMPILE = 0.75  # of the time to climb in, which slight promises may not use
_SLIGHT = 0.05  # of a step
_LESS_EACH_TIME = 0.4  # a change's promise, after it has not helped


def check(seconds: object, allow: object) -> None:
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"seconds must be a number, not {seconds!r}")
    if not 0 < float(seconds) < math.inf:
        raise ValueError(f"seconds must be above 0 and finite, not {seconds}")
    if allow not in LEVELS:
        raise ValueError(f"allow must be one of {', '.join(map(repr, LEVELS))}, not {allow!r}")


class Search:
    """One search of one job. `run` gives what it has on Ctrl-C."""

    def __init__(
        self,
        job: Job,
        seconds: float,
        allow: str,
        show: Callable[[str], None] = lambda text: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._job, self._allow = job, allow
        self._bench = Bench(job, seconds, show, clock)
        self._baseline: Timings | None = None
        self._offers: dict[Change, float] = {}
        self._remarks: list[str] = []
        self._compared: set[tuple[Config, Config]] = set()
        self._setbacks = Counter[Change]()
        self._last = Samples()

    def run(self) -> Trials:
        bench, interrupted = self._bench, False
        try:
            for stage in (
                self._survey,
                self._singles,
                self._climb,
                self._prune,
                self._beyond_what_is_allowed,
                self._compile,
                self._look_again,
                self._measure_again,
            ):
                with contextlib.suppress(OutOfTime):
                    stage()
        except KeyboardInterrupt:
            interrupted = True
        claim = self._claim()
        return summarise(
            bench,
            self._baseline,
            allow=self._allow,
            last=self._last,
            claim=claim,
            holds=claim is not None and _holds(claim),
            untried=self._left_out(),
            remarks=self._remarks,
            interrupted=interrupted,
        )

    def _survey(self) -> None:
        bench = self._bench
        _, self._baseline = bench.survey()
        bench.measure(UNCHANGED, UNCHANGED)
        for change, promise in offers(bench.first[UNCHANGED], bench.facts, self._baseline).items():
            if change.needs_restart and not self._job.restarts:
                self._remarks.append(f"Only `timepatch tune` can try this: {change}.")
            else:
                self._offers[change] = promise

    def _singles(self) -> None:
        bench = self._bench
        until = (1 - _SHARE_FOR_SINGLES) * bench.spare()
        hopefuls: list[Config] = []
        for change, promise in self._offers.items():
            alone = self._with(UNCHANGED, change)
            if alone and promise >= WORTH_A_TRIAL and self._may_help(change):
                if hopefuls and bench.spare() < until:
                    break
                if self._is_usable(alone, UNCHANGED):
                    hopefuls.append(alone)
                    # So that enough time is kept back, and Ctrl-C has something to show.
                    bench.best = max(hopefuls, key=self._gain)
                    if self._gain(bench.best) < _WORTH_A_LINE:
                        bench.best = UNCHANGED
        for alone in sorted(hopefuls, key=self._gain, reverse=True):
            if self._beats(alone, UNCHANGED):
                bench.best = alone
                return
        bench.best = UNCHANGED

    def _climb(self, *, is_last: bool = False) -> None:
        bench = self._bench
        to_compile = _SHARE_TO_COMPILE * bench.spare() * (Compile() in self._offers)
        kept = to_compile if to_compile >= _TO_COMPILE and not is_last else 0.0
        while self._offers and (moves := [*self._moves()]):
            promise, config = max(moves, key=lambda move: move[0])
            if bench.spare() < kept and promise < _SLIGHT:
                return
            self._compared.add((config, bench.best))
            if self._beats(config, bench.best, least_rounds=2 if is_last else 1):
                is_several, bench.best = len(config - bench.best) > 1, config
                if is_several:
                    self._prune()
            else:
                self._setbacks.update(config - bench.best)

    def _look_again(self) -> None:
        """With time to spare, one unlucky run should not have ruled a change out."""
        self._compared.clear()
        self._climb(is_last=True)

    def _moves(self) -> Iterator[tuple[float, Config]]:
        """The configurations next to the best, each with its promise."""
        best = self._bench.best
        promises = {change: self._promise(change) for change in self._offers}
        hopes = {one: promise for one, promise in promises.items() if promise >= WORTH_A_TRIAL}
        moves = [(promise, [change]) for change, promise in hopes.items()]
        # Workers can lose to the loop's threads, to their own, or to being started every epoch.
        for change in [one for one in hopes if isinstance(one, Workers) and one.count]:
            for partner in self._offers:
                if self._may_help(partner) and (
                    partner.needs_workers or self._frees_cores(partner)
                ):
                    moves.append((hopes[change] * _LESS_EACH_TIME**2, [change, partner]))
        # Where the loader and the loop are equally slow, a faster loop only waits longer.
        for config, found in self._bench.first.items():
            longer = found.waiting - self._bench.first[best].waiting
            if config > best and longer > _SLIGHT and all(map(self._may_help, config - best)):
                moves += [(longer, [*config, more]) for more in self._other_workers(config, 1)[:1]]
        # Gains that are each too small to tell may add up.
        together = sorted(
            (one for one in hopes if not isinstance(one, Threads)), key=hopes.__getitem__
        )
        moves.append((WORTH_A_TRIAL, together))
        for promise, added in moves:
            config = self._with(best, *added)
            is_new = config != best and (config, best) not in self._compared
            if is_new and config not in self._bench.failures:
                yield promise * _LESS_EACH_TIME ** sum(self._setbacks[one] for one in added), config

    def _promise(self, change: Change) -> float:
        """Of adding it to the best configuration, whose own waits are known by now."""
        bench, promise = self._bench, self._offers[change]
        now, unchanged = bench.first[bench.best], bench.first[UNCHANGED]
        if not self._may_help(change) or change in bench.best:
            return 0.0
        if isinstance(change, Workers):
            more, fewer = self._other_workers(bench.best, 1), self._other_workers(bench.best, -1)
            if change in more[:2]:
                return (now.waiting - now.starting) * _LESS_EACH_TIME ** more.index(change)
            return max(now.starting, WORTH_A_TRIAL) if change in fewer[:1] else 0.0
        if change == changes.PersistentWorkers():
            return now.starting
        if change.needs_workers:
            return (now.waiting - now.starting) * _LESS_EACH_TIME**3
        alone = frozenset([change])
        if bench.samples.rounds(alone):
            promise = max(promise, 1 - 1 / self._gain(alone))
        # What acts on the loop matters more once the loop waits less.
        return promise * max((1 - now.waiting) / max(1 - unchanged.waiting, WORTH_A_TRIAL), 1.0)

    def _may_help(self, change: Change) -> bool:
        bench, alone = self._bench, frozenset([change])
        if change == Compile() or alone in bench.failures:
            return False
        if alone not in bench.first:
            return Results(change.at_best).is_within(self._allow)
        depends_on_others = change.of_loader or isinstance(change, Threads)
        is_allowed = bench.results(alone).is_within(self._allow)
        return is_allowed and (depends_on_others or self._gain(alone) > _HARMFUL)

    def _frees_cores(self, change: Change) -> bool:
        return isinstance(change, Threads) and change.count < self._bench.facts.threads

    def _prune(self) -> None:
        """Drop each change, and each worker, that the rest is as fast without."""
        bench = self._bench
        for change in changes.in_order(bench.best)[::-1]:
            if change in bench.best and not self._is_as_fast(self._with(bench.best - {change})):
                fewer = self._other_workers(bench.best, -1) if isinstance(change, Workers) else []
                for simpler in fewer:
                    if simpler.count < self._workers(UNCHANGED):
                        break
                    if not self._is_as_fast(self._with(bench.best, simpler)):
                        break

    def _is_as_fast(self, simpler: Config) -> bool:
        """If so, it becomes the best."""
        bench = self._bench
        if not simpler or not self._is_usable(simpler, bench.best):
            return False
        self._compared |= {(bench.best, simpler), (simpler, bench.best)}
        if self._beats(bench.best, simpler, least_rounds=2, in_doubt=True):
            return False
        bench.best = simpler
        return True

    def _beyond_what_is_allowed(self) -> None:
        """These can't be chosen, but what they would give is worth knowing."""
        for change in self._left_out():
            if not Results(change.at_best).is_within(self._allow) and not change.needs_workers:
                self._is_usable(frozenset([change]), UNCHANGED)

    def _left_out(self) -> list[Change]:
        """The changes that still have promise and have not been tried."""
        bench = self._bench
        tried = {change for config in bench.first for change in config}

        def promise(change: Change) -> float:
            if self._with(bench.best, change) == bench.best:
                return 0.0
            return self._promise(change) if self._may_help(change) else self._offers[change]

        return [one for one in self._offers if one not in tried and promise(one) >= WORTH_A_TRIAL]

    def _compile(self) -> None:
        """Last, and on top of the rest, since it may use up all the time."""
        bench = self._bench
        if Compile() in self._offers and bench.spare() >= _TO_COMPILE:
            config = self._with(bench.best, Compile())
            if not self._beats(config, bench.best):
                return
            if bench.left() > _LEAST_LAST_ROUNDS * bench.round_cost(config):
                bench.best = config
            else:  # or the others' gain would go unclaimed too
                self._remarks.append(
                    f"{Compile()} looked faster, but needs more seconds to confirm."
                )

    def _measure_again(self) -> None:
        bench = self._bench
        pair = [UNCHANGED, bench.best]
        for done in range(_LAST_ROUNDS if bench.best else 0):
            claim = self._claim()
            is_clear = claim is not None and claim.high / claim.low < _NARROW
            if (is_clear and done >= _ENOUGH_ROUNDS) or bench.left() < bench.round_cost(bench.best):
                return
            for config, other in (pair, pair[::-1]):
                if not bench.measure(config, other, last=self._last):
                    return
            pair.reverse()

    def _claim(self) -> Speedup | None:
        best = self._bench.best
        if not best or min(self._last.rounds(best), self._last.rounds(UNCHANGED)) < 2:
            return None
        return None if best in self._bench.failures else self._last.speedup(best, UNCHANGED)

    def _beats(
        self, new: Config, old: Config, least_rounds: int = 1, *, in_doubt: bool = False
    ) -> bool:
        """Measure both in turn until it is clear. `in_doubt` is for a gain that stays unclear."""
        bench = self._bench
        if not self._is_usable(new, old):
            return False
        while True:
            gain = bench.samples.speedup(new, old)
            if gain.low > _CLEAR_AT_ONCE or (gain.rounds > 1 and _holds(gain)):
                return True
            is_small = gain.value < math.sqrt(_WORTH_A_LINE) and gain.rounds >= least_rounds
            if is_small or gain.high < _WORTH_A_LINE:
                return False
            with contextlib.suppress(OutOfTime):
                if gain.rounds < _MOST_ROUNDS:
                    if bench.measure(old, new) and bench.measure(new, old):
                        continue
                    return old in bench.failures
            # The last measurement will show if it was luck.
            return gain.value >= (_WORTH_A_LINE if in_doubt else _WORTH_A_LINE**2)

    def _is_usable(self, config: Config, like: Config) -> bool:
        """Whether it runs, with results that are allowed. It is measured if it is new."""
        bench = self._bench
        if config not in bench.first:
            if bench.samples.age(like) >= _STALE:
                bench.measure(like, like)
            loader = frozenset(change for change in config if change.of_loader)
            if loader not in bench.first and loader != config:  # for the same batches
                bench.measure(loader, like)
            bench.measure(config, like)
            if bench.samples.rounds(UNCHANGED) < 2:  # which shows whether the job repeats itself
                bench.measure(UNCHANGED, UNCHANGED)
        return config not in bench.failures and bench.results(config).is_within(self._allow)

    def _gain(self, config: Config) -> float:
        return self._bench.samples.speedup(config, UNCHANGED).value

    def _workers(self, config: Config) -> int:
        loader = self._bench.facts.loader
        counts = (change.count for change in config if isinstance(change, Workers))
        return next(counts, loader.workers if loader else 0)

    def _other_workers(self, config: Config, side: int) -> list[Workers]:
        """The counts above its own, or with -1 those below; the nearest first."""
        own, counts = self._workers(config), [o for o in self._offers if isinstance(o, Workers)]
        beyond = [one for one in counts if side * (one.count - own) > 0]
        return sorted(beyond, key=lambda one: side * one.count)

    def _with(self, config: Config, *added: Change) -> Config:
        """Each replaces its alternatives, and what needs workers goes if they do."""
        config = frozenset({change.slot: change for change in (*config, *added)}.values())
        has_workers = self._workers(config) > 0
        return frozenset(change for change in config if has_workers or not change.needs_workers)


def _holds(gain: Speedup) -> bool:
    return gain.value >= _WORTH_A_LINE and gain.low >= _SURELY_FASTER
