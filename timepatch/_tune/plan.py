"""What passes between the search and a run of the job. All of it can be pickled."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from timepatch._tune.changes import Change
from timepatch._tune.facts import Facts

if TYPE_CHECKING:
    from timepatch._timings import Timings
    from timepatch._tune.data_check.readings import LoaderOutput, ReadingPlan

_LONGEST_REASON = 160  # characters

Config = frozenset[Change]  # changes that are made together
UNCHANGED: Config = frozenset()


@dataclass(frozen=True)
class Plan:
    """One run of the job: a few steps to warm up, and then a window that is timed."""

    changes: Config
    window: float  # seconds
    limit: float  # seconds for the whole run, after which it is cut short
    facts: Facts | None = None  # None in the first run, which finds them out
    usual_step: float | None = None  # of what this run will be compared with
    is_new: bool = True  # whether these changes have yet to run together
    takes_fingerprint: bool = False
    shuffle_seed: int | None = None  # for other batches than earlier runs read
    most_steps: int | None = None  # where a script would end, or save something
    reading: ReadingPlan | None = None  # then it times nothing, and reads the loader's data

    @property
    def is_first(self) -> bool:
        return self.facts is None


@dataclass
class Fingerprint:
    """Enough of what the first steps computed to compare two runs.

    Changes to the computing are made after the first step, so the second starts from the same
    weights in every run.
    """

    batches: list[int] = field(default_factory=list)  # a checksum of each
    generators: list[int] = field(default_factory=list)  # likewise, of their state at each step
    exact: list[int] = field(default_factory=list)  # likewise, of losses, gradients and weights
    # Of the second step. Large tensors are sampled.
    losses: list[float] = field(default_factory=list)
    gradients: list[float] = field(default_factory=list)
    update: list[float] = field(default_factory=list)
    draws_random: bool = False  # as dropout does


@dataclass
class Measurement:
    """What one run gave: a step time, or else a failure."""

    step_time: float | None = None  # with its share of what starting an epoch costs
    failure: str | None = None
    waiting: float = 0.0  # the share of a step spent waiting for batches
    starting: float = 0.0  # likewise, on starting epochs
    warm_up: float = 0.0  # seconds by which the first changed steps were longer than later ones
    steps: int = 0
    met_the_end: bool = False  # of a script, or the place where it saves
    fingerprint: Fingerprint | None = None
    facts: Facts | None = None
    reading: LoaderOutput | None = None


def cut_short_after(plan: Plan) -> str:
    is_slow = any(change.warms_up_slowly for change in plan.changes)
    return f"cut short after {plan.limit:.1f} s" + (": it needs more seconds" if is_slow else "")


def reason(error: BaseException) -> str:
    """Why a run failed, in a line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    if type(error).__name__.endswith("MemoryError") or "can't allocate" in lines[0]:
        return "ran out of memory"
    # An error in a worker comes with that worker's traceback.
    text = lines[-1] if lines[0].startswith("Caught ") else f"{type(error).__name__}: {lines[0]}"
    return f"failed: {textwrap.shorten(text, _LONGEST_REASON, placeholder='...')}"


class CannotTune(ValueError):
    """The unchanged job can't be measured."""


class RepeatableJob(Protocol):
    """Training that can be run again and again from the same start."""

    restarts: bool  # whether each run has a new process
    is_isolated: bool  # whether a run can harm no file, however far it goes

    def survey(self, plan: Plan) -> tuple[Measurement, Timings | None]:
        """The first run, with its facts, and a recording if there was time for one."""

    def run(self, plan: Plan) -> Measurement: ...
