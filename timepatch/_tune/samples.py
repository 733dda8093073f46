"""Step times in the order they were measured, and what they say about a speed-up."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

from timepatch._tune.plan import Config

# Student's t for a 95% interval, by degrees of freedom from 1 on. The last serves for any more.
_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)
# Of one ratio's logarithm. A few rounds that agree better than the first do so by chance.
_LEAST_SPREAD, _UNKNOWN_SPREAD = 0.01, 0.1
_OWN_SPREAD_FROM = 3  # rounds; with fewer, the spread of all the runs stands in
_TRIM_FROM = 5  # rounds; then the best and the worst are set aside, as a hiccup makes one


class Speedup(NamedTuple):
    """A ratio of step times, with its 95% interval."""

    value: float
    low: float
    high: float
    rounds: int


class Samples:
    """Machines drift, so each time is compared with the other side's that is nearest to it."""

    def __init__(self, earlier: Samples | None = None) -> None:
        self._earlier = earlier  # they tell of the noise, and never of a speed-up
        self._logs: dict[Config, list[tuple[int, float]]] = {}
        self._count = 0

    def add(self, config: Config, step_time: float) -> None:
        self._logs.setdefault(config, []).append((self._count, math.log(step_time)))
        self._count += 1

    def rounds(self, config: Config) -> int:
        return len(self._logs.get(config, ()))

    def age(self, config: Config) -> float:
        """How many runs were measured since its last."""
        return self._count - 1 - self._logs[config][-1][0] if config in self._logs else math.inf

    def step_time(self, config: Config) -> float:
        return math.exp(statistics.median(log for _, log in self._logs[config]))

    def speedup(self, new: Config, old: Config) -> Speedup:
        # The side with fewer runs picks its partners, so that hardly any run counts twice.
        few, many = sorted((new, old), key=self.rounds)
        unused, ratios = list(self._logs[many]), []
        for at, log in self._logs[few]:
            partner = min(unused, key=lambda other: abs(other[0] - at))
            unused.remove(partner)
            ratios.append(partner[1] - log if few == new else log - partner[1])
        centre, margin = self._interval(sorted(ratios))
        value, low, high = (math.exp(centre + side * margin) for side in (0, -1, 1))
        return Speedup(value, low, high, len(ratios))

    def _interval(self, ratios: list[float]) -> tuple[float, float]:
        count = len(ratios)
        if count >= _TRIM_FROM:  # the trimmed mean, with Tukey and McLaughlin's error
            kept = ratios[1:-1]
            spread = statistics.stdev([kept[0], *kept, kept[-1]]) * count / len(kept)
            ratios, freedom = kept, len(kept) - 1
        elif count >= _OWN_SPREAD_FROM:
            spread, freedom = statistics.stdev(ratios), count - 1
            if self._earlier is not None:
                known = self._earlier._changes(self._logs)
                squares = freedom * spread**2 + sum(change**2 for change in known)
                freedom += len(known)
                spread = math.sqrt(squares / freedom)
        else:
            spread, freedom = self._usual_spread()
            spread = max(spread, statistics.stdev(ratios) if count > 1 else 0.0)
        t = _T[min(freedom, len(_T)) - 1]
        return statistics.fmean(ratios), t * max(spread, _LEAST_SPREAD) / math.sqrt(count)

    def _usual_spread(self) -> tuple[float, int]:
        """Of a ratio of two runs, with its degrees of freedom."""
        changes = self._changes(self._logs)
        if self._earlier is not None:
            changes += self._earlier._changes(self._logs)
        if len(changes) < _OWN_SPREAD_FROM:
            return max([_UNKNOWN_SPREAD, *map(abs, changes)]), len(_T)
        return math.sqrt(statistics.fmean(change**2 for change in changes)), len(changes)

    def _changes(self, configs: Iterable[Config]) -> list[float]:
        """How each run of these differs from its last."""
        runs = [self._logs.get(config, []) for config in configs]
        return [now[1] - last[1] for one in runs for last, now in itertools.pairwise(one)]
