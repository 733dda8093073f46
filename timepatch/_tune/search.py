"""Choose what to try next, and decide what to keep.

Each promising change is first tried alone. From the best, the search climbs by one change at a
time, or by several that may only pay together. What was chosen for looking fastest looks faster
than it is, so nothing is claimed but from a last measurement that chose nothing.

Persistent workers are never chosen where the job's loop over epochs can't be followed. A second
climb finds the best set with them, which the user is given together with its condition.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable

from timepatch._arguments import real_number
from timepatch._timings import Timings
from timepatch._tune import changes
from timepatch._tune.bench import Bench, OutOfTime
from timepatch._tune.changes import LEVELS, Compile, PersistentWorkers, Workers
from timepatch._tune.moves import SLIGHT, Moves
from timepatch._tune.offers import WORTH_A_TRIAL, offers
from timepatch._tune.plan import UNCHANGED, Config, RepeatableJob
from timepatch._tune.results import Results
from timepatch._tune.samples import Samples, Speedup
from timepatch._tune.trials import Trials, summarise

_WORTH_A_LINE = 1.04  # a smaller speed-up is not worth changing the code for
_SURELY_FASTER = 1.02  # where the last measurement's interval must begin
_CLEAR_AT_ONCE = 1.25  # a speed-up whose interval begins here needs no second round
_STALE = 2  # runs since the other side of a comparison was measured
_MOST_ROUNDS = 4
_LAST_ROUNDS, _ENOUGH_ROUNDS, _NARROW = 24, 6, 1.08  # it stops early once high / low is under this
_LEAST_LAST_ROUNDS = 3.5  # three, and some time to spare
_SHARE_FOR_SINGLES = 0.5  # of the time to search in
_FAINT = 0.01  # a smaller promise waits until all else has been tried
_TO_ANALYSE = 2.0  # seconds that must be left, since reading the recording can't be cut short
_TO_COMPILE = 12.0  # seconds; with less there is no hope
_SHARE_TO_COMPILE = 0.75  # of the time to climb in, which slight promises may not use


def check(seconds: object, allow: object) -> None:
    if not 0 < real_number("seconds", seconds) < math.inf:
        raise ValueError(f"seconds must be above 0 and finite, not {seconds}")
    if allow not in LEVELS:
        raise ValueError(f"allow must be one of {', '.join(map(repr, LEVELS))}, not {allow!r}")


class Search:
    """One search of one job. `run` gives what it has on Ctrl-C."""

    def __init__(
        self,
        job: RepeatableJob,
        seconds: float,
        allow: str,
        show: Callable[[str], None] = lambda text: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._job, self._allow = job, allow
        self._bench = Bench(job, seconds, show, clock)
        self._baseline: Timings | None = None
        self._moves = Moves(self._bench, allow)
        self._remarks: list[str] = []
        self._compared: set[tuple[Config, Config]] = set()
        self._last = Samples(earlier=self._bench.samples)

    def run(self) -> Trials:
        bench, interrupted = self._bench, False
        try:
            for stage in (
                self._survey,
                self._singles,
                self._climb,
                self._prune,
                self._climb_on_condition,
                self._beyond_what_is_allowed,
                self._compile,
                self._look_again,
                self._measure_again,
                self._check_the_rest,
            ):
                with contextlib.suppress(OutOfTime):
                    stage()
        except KeyboardInterrupt:
            interrupted = True
        claim = self._claim(bench.best)
        holds = claim is not None and _holds(claim)
        return summarise(
            bench,
            self._baseline,
            allow=self._allow,
            last=self._last,
            claim=claim,
            holds=holds,
            conditional=self._conditional_claim(chosen=bench.best if holds else UNCHANGED),
            untried=self._moves.left_out(),
            remarks=self._remarks,
            interrupted=interrupted,
        )

    def _survey(self) -> None:
        bench = self._bench
        _, self._baseline = bench.survey()
        bench.measure(UNCHANGED, UNCHANGED)
        recording = self._baseline if bench.left() > _TO_ANALYSE else None
        for change, promise in offers(bench.first[UNCHANGED], bench.facts, recording).items():
            if change.needs_restart and not self._job.restarts:
                self._remarks.append(f"Only `timepatch tune` can try this: {change}.")
            else:
                self._moves.offers[change] = promise

    def _singles(self) -> None:
        bench = self._bench
        until = (1 - _SHARE_FOR_SINGLES) * bench.spare()
        hopefuls: list[Config] = []

        def gain(config: Config) -> float:
            return bench.gain(config) if config and not bench.objection(config) else 1.0

        for change, promise in self._moves.offers.items():
            alone = self._moves.with_changes(UNCHANGED, change)
            if alone and promise >= WORTH_A_TRIAL and self._moves.may_help(change):
                if hopefuls and bench.spare() < until:
                    break
                # The samples of a smaller gain are compared only once it has held up.
                if self._is_usable(alone, UNCHANGED) and (
                    bench.gain(alone) < _CLEAR_AT_ONCE or bench.keeps_the_data(alone)
                ):
                    hopefuls.append(alone)
                    # So that enough time is kept back, and Ctrl-C has something to show.
                    bench.best = max(
                        filter(bench.is_data_checked, [UNCHANGED, *hopefuls]), key=gain
                    )
                    if gain(bench.best) < _WORTH_A_LINE:
                        bench.best = UNCHANGED
        for alone in sorted(hopefuls, key=bench.gain, reverse=True):
            if self._beats(alone, UNCHANGED):
                bench.best = alone
                return
        bench.best = UNCHANGED

    def _climb(self, *, is_last: bool = False) -> None:
        bench = self._bench
        to_compile = _SHARE_TO_COMPILE * bench.spare() * (Compile() in self._moves.offers)
        kept = to_compile if to_compile >= _TO_COMPILE else 0.0
        while moves := [one for one in self._moves if (one[1], bench.best) not in self._compared]:
            promise, config = max(moves, key=lambda move: move[0])
            has_better_to_do = bench.spare() < kept or self._worth_persisting()
            if not is_last and promise < (SLIGHT if has_better_to_do else _FAINT):
                return
            self._compared.add((config, bench.best))
            if self._beats(config, bench.best, is_patient=is_last):
                is_several, bench.best = len(config - bench.best) > 1, config
                if is_several:
                    self._prune()
            else:
                self._moves.setbacks.update(config - bench.best)

    def _climb_on_condition(self) -> None:
        """Workers that start only once cost less, so it may pay to have more of them."""
        bench, safe = self._bench, self._bench.best
        if not (starting := self._worth_persisting()):
            return
        likeliest = max(starting, key=lambda one: bench.gain(one) / (1 - starting[one]))
        start = self._on_top_of_the_best(likeliest | {PersistentWorkers()})
        self._moves.offers[PersistentWorkers()] = starting[likeliest]
        for change in self._moves.offers:
            if change.of_loader:  # it may have lost by the cost of starting
                del self._moves.setbacks[change]
        try:
            bench.trusts_the_loop = True
            if self._beats(start, safe, is_patient=True):
                bench.best = bench.conditional = start  # so that time is kept back for two sets
                self._climb()
                self._prune()
        finally:
            bench.trusts_the_loop = False
            if bench.rests_on_the_loop(bench.best):
                bench.best, bench.conditional = safe, bench.best
            else:
                bench.conditional = UNCHANGED

    def _worth_persisting(self) -> dict[Config, float]:
        """Sets whose workers could persist only on condition, with the share of their starts."""
        bench, persist = self._bench, PersistentWorkers()
        if persist not in self._moves.offers or not Results(persist.at_best).is_within(self._allow):
            return {}
        return {
            config: found.starting
            for config, found in bench.first.items()
            if found.starting > SLIGHT and self._moves.workers(config)
            if config not in bench.failures and bench.may_choose(config, self._allow)
            if bench.rests_on_the_loop(config | {persist})
        }

    def _on_top_of_the_best(self, config: Config) -> Config:
        """It keeps its own settings of the loader."""
        others = frozenset(change for change in self._bench.best if not change.of_loader)
        return self._moves.with_changes(others, *config)

    def _look_again(self) -> None:
        """With time to spare, one unlucky run should not have ruled a change out."""
        self._compared.clear()
        self._climb(is_last=True)
        self._prune()

    def _prune(self) -> None:
        """Drop each change, and each worker, that the rest is as fast without."""
        bench = self._bench
        for change in changes.in_order(bench.best)[::-1]:
            if change in bench.best and not self._is_as_fast(
                self._moves.with_changes(bench.best - {change})
            ):
                fewer = (
                    self._moves.other_workers(bench.best, -1) if isinstance(change, Workers) else []
                )
                for simpler in fewer:
                    if simpler.count < self._moves.workers(UNCHANGED):
                        break
                    if not self._is_as_fast(self._moves.with_changes(bench.best, simpler)):
                        break

    def _is_as_fast(self, simpler: Config) -> bool:
        """If so, it becomes the best."""
        bench = self._bench
        if not simpler or not self._is_usable(simpler, bench.best):
            return False
        self._compared |= {(bench.best, simpler), (simpler, bench.best)}
        if self._is_faster(bench.best, simpler, is_patient=True) or not bench.keeps_the_data(
            simpler
        ):
            return False
        bench.best = simpler
        return True

    def _beyond_what_is_allowed(self) -> None:
        """These can't be chosen, but what they would give is worth knowing."""
        for change in self._moves.left_out():
            if not Results(change.at_best).is_within(self._allow) and not change.needs_workers:
                self._is_usable(frozenset([change]), UNCHANGED)

    def _compile(self) -> None:
        """Last, and on top of the rest, since it may use up all the time."""
        bench = self._bench
        if Compile() in self._moves.offers and bench.spare() >= _TO_COMPILE:
            config = self._moves.with_changes(bench.best, Compile())
            if not self._beats(config, bench.best, is_patient=True):
                return
            if not _holds(bench.samples.speedup(config, bench.best)):  # too costly to take on luck
                return
            if bench.left() > _LEAST_LAST_ROUNDS * bench.round_cost(config):
                bench.best = config
            else:  # or the others' gain would go unclaimed too
                self._remarks.append(
                    f"{Compile()} looked faster, but needs more seconds to confirm."
                )

    def _measure_again(self) -> None:
        bench = self._bench
        if bench.conditional:  # the best may have gained more changes since
            bench.conditional = self._on_top_of_the_best(bench.conditional)
        finalists = [config for config in (bench.best, bench.conditional) if config]
        turns = [UNCHANGED, *finalists]
        for done in range(_LAST_ROUNDS if finalists else 0):
            claims = map(self._claim, finalists)
            is_clear = all(one is not None and one.high / one.low < _NARROW for one in claims)
            if (is_clear and done >= _ENOUGH_ROUNDS) or bench.left() < bench.round_cost(bench.best):
                return
            for config in turns:
                bench.measure(config, UNCHANGED if config else finalists[0], last=self._last)
            if all(config in bench.failures for config in finalists):
                return
            turns.reverse()

    def _check_the_rest(self) -> None:
        """With time to spare, rows that were not chosen get their results too."""
        bench = self._bench
        ran = [config for config in bench.first if config not in bench.failures]
        for config in sorted(ran, key=self._moves.workers, reverse=True):  # the most cover fewer
            bench.keeps_the_data(config)

    def _claim(self, config: Config) -> Speedup | None:
        if not config or min(self._last.rounds(config), self._last.rounds(UNCHANGED)) < 2:
            return None
        return None if config in self._bench.failures else self._last.speedup(config, UNCHANGED)

    def _conditional_claim(self, chosen: Config) -> Speedup | None:
        """None unless it beats what is chosen, with results that are allowed."""
        bench = self._bench
        claim = self._claim(bench.conditional)
        if claim is None or not bench.results(bench.conditional).is_within(self._allow):
            return None
        is_better = _holds(claim) and _holds(self._last.speedup(bench.conditional, chosen))
        return claim if is_better else None

    def _beats(self, new: Config, old: Config, *, is_patient: bool = False) -> bool:
        return self._is_faster(new, old, is_patient=is_patient) and self._bench.keeps_the_data(new)

    def _is_faster(self, new: Config, old: Config, *, is_patient: bool) -> bool:
        """Measure both in turn. Unless it `is_patient`, a close call is left for later."""
        bench = self._bench
        if not self._is_usable(new, old):
            return False
        while True:
            gain = bench.samples.speedup(new, old)
            # Among many small gains, one will look real by chance after two rounds.
            enough = _MOST_ROUNDS if is_patient and gain.low < _WORTH_A_LINE**2 else 2
            if gain.low > _CLEAR_AT_ONCE or (gain.rounds >= enough and _holds(gain)):
                return True
            if is_patient:
                is_small = gain.value < math.sqrt(_WORTH_A_LINE) and gain.rounds > 1
            else:
                is_small = gain.value < _WORTH_A_LINE**2
            if is_small or gain.high < _WORTH_A_LINE:
                return False
            with contextlib.suppress(OutOfTime):
                if gain.rounds < (_MOST_ROUNDS if is_patient else 2):
                    if bench.measure(old, new) and bench.measure(new, old):
                        continue
                    return old in bench.failures
            # The last measurement shows if a whole set was luck, but not if one of its parts was.
            replaces_a_choice = old == bench.best and not old <= new and gain.rounds < 2
            return gain.value >= (_CLEAR_AT_ONCE if replaces_a_choice else _WORTH_A_LINE)

    def _is_usable(self, config: Config, like: Config) -> bool:
        """Whether it runs, with results that are allowed. It is measured if it is new."""
        bench = self._bench
        if config not in bench.first:
            if bench.samples.age(like) >= _STALE:
                bench.measure(like, like)
            bench.measure(config, like)
            if bench.samples.rounds(UNCHANGED) < 2:  # which shows whether the job repeats itself
                bench.measure(UNCHANGED, UNCHANGED)
        control = None if config in bench.failures else bench.control_for(config)
        if control is not None and control not in bench.first:
            bench.measure(control, UNCHANGED)
        return config not in bench.failures and bench.may_choose(config, self._allow)


def _holds(gain: Speedup) -> bool:
    return gain.value >= _WORTH_A_LINE and gain.low >= _SURELY_FASTER
