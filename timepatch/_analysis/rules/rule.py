"""What a rule is given, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace

from timepatch._analysis import units
from timepatch._analysis.findings import Finding
from timepatch._analysis.loops import Loop
from timepatch._analysis.predict.predictor import Predictor
from timepatch._analysis.ranks import Straggler
from timepatch._analysis.rates import Rates, find_rates
from timepatch._analysis.wording import in_words as in_words

WORTH_TRYING = 0.05  # the least saving that is offered as a fix; predictions are no finer
_NO_GAIN = 0.005  # rounds to 0%
_HARDLY_ANY_GAIN = 0.02  # a user's own stopwatch would not show it
_ALL_OF_A_STEP = 0.999  # beyond this, a speed-up is a meaninglessly large number


@dataclass(frozen=True, eq=False)
class Context:
    """The loop that a rule examines, and what else it may consult."""

    loop: Loop
    straggler: Straggler | None = None  # if this loop's rank holds up the others

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.loop)

    @cached_property
    def rates(self) -> Rates | None:
        return find_rates(self.loop)


class Evidence(SimpleNamespace):
    """The figures that a rule measured, by name. None or NaN is what it could not measure.

    A rule writes its message from these alone and stores `vars()` of them in its finding, so the
    two cannot disagree. Each is a number, a flag or a text.
    """


@dataclass(frozen=True)
class RuleResult:
    """A finding, and the sentences that it offers the report's verdict."""

    finding: Finding
    fix: str | None = None  # used if this finding saves the most
    headline: str | None = None  # used if this finding explains the most
    share_explained: float = 0.0  # of a step
    replaces: tuple[str, ...] = ()  # the codes of vaguer findings about the same time
    can_be_tuned: bool = False  # whether `tune` tries something that bears on it


# A rule looks for one cause of slowness, and returns None where it does not find it.
FindingRule = Callable[[Context], RuleResult | None]


def gain(saving: float) -> str:
    """The end of a sentence such as "Fixing this would ..."."""
    if saving < _HARDLY_ANY_GAIN:
        return "gain nothing" if saving <= _NO_GAIN else "gain almost nothing"
    if saving > _ALL_OF_A_STEP:
        return "leave almost nothing of a step"
    return f"make steps {units.times(1 / (1 - saving))} faster"
