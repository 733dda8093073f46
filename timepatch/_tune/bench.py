"""Measure configurations of a job within a time limit, and remember all that they showed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from timepatch._timings import Timings
from timepatch._tune import results
from timepatch._tune.changes import ROUNDING, Compile, in_order
from timepatch._tune.data_check.check import DataCheck, copying
from timepatch._tune.data_check.readings import ReadingPlan
from timepatch._tune.facts import Facts
from timepatch._tune.plan import (
    UNCHANGED,
    CannotTune,
    Config,
    Measurement,
    Plan,
    RepeatableJob,
    cut_short_after,
)
from timepatch._tune.results import Results
from timepatch._tune.samples import Samples

_WINDOW_SHARE, _WINDOWS = 0.008, (0.1, 1.0)  # of the time limit, and at least and at most, seconds
_SURVEY_SHARE = 0.9  # of the time limit
# A run is cut short after this many times what a like one took, and so many seconds more.
_PATIENCE, _SLACK, _SLACK_TO_WARM_UP = 3, 3.0, 15.0
_RESERVED_ROUNDS, _MOST_RESERVED = 6, 0.45  # for the last measurement; of what the survey leaves
_LAST_WINDOW = 1.5  # times the others
_CACHED = 0.6  # the share of compiling that torch's cache on disk saves
_USUAL_RUNS = 40  # in a search
_MARGIN = 1.2  # times what a run took before, which must be left for it to begin

UNSEEN_LOOP = (
    "persistent workers keep their first copy of the dataset and their first seed, and the loop "
    "over epochs could not be followed"
)


class OutOfTime(Exception):
    """The run that was asked for would not fit."""


class Bench:
    """Runs the job. It keeps back enough time to measure `best` again at the end.

    `conditional` is faster still, but has persistent workers that only the user can vouch for.
    Such workers are objected to, except while the search `trusts_the_loop` to find it.
    """

    def __init__(
        self,
        job: RepeatableJob,
        seconds: float,
        show: Callable[[str], None],
        clock: Callable[[], float],
    ) -> None:
        self._job, self.seconds, self._show, self._clock = job, seconds, show, clock
        self._began = clock()
        self._window = min(max(_WINDOW_SHARE * seconds, _WINDOWS[0]), _WINDOWS[1])
        self._most_steps: int | None = None
        self._costs: dict[Config, float] = {}  # seconds that its last run took
        self._repeats: bool | None = None  # whether two runs of the unchanged job agree
        self._runs, self._after_survey = 0, seconds
        self._data: DataCheck | None = None
        self.facts = Facts()
        self.best = self.conditional = UNCHANGED
        self.trusts_the_loop = False
        self.samples = Samples()
        self.first: dict[Config, Measurement] = {}  # the first run of each, in order
        self.failures: dict[Config, str] = {}
        self.unfinished: list[Config] = []  # the failures that only ran out of the search's time

    def left(self) -> float:
        return self.seconds - (self._clock() - self._began)

    def spare(self) -> float:
        """What is left for searching."""
        if len(self.first) < 2:  # one trial's row is worth more than time for no claim
            return self.left()
        has_a_gain = self.best or self.conditional
        reserved = _RESERVED_ROUNDS * self.round_cost(self.best) / (1 if has_a_gain else 3)
        return self.left() - min(reserved, _MOST_RESERVED * self._after_survey)

    def round_cost(self, best: Config) -> float:
        """Of one round of the last measurement."""
        runs = [UNCHANGED, best, self.conditional] if self.conditional else [UNCHANGED, best]
        return sum(self._costs.get(one, 0.0) + (_LAST_WINDOW - 1) * self._window for one in runs)

    def needs(self) -> float:
        """Roughly the seconds of a search that is not hurried."""
        return self.seconds - self._after_survey + _USUAL_RUNS * self._costs.get(UNCHANGED, 0.0)

    def survey(self) -> tuple[Measurement, Timings | None]:
        self._say("recording the unchanged job")
        plan = Plan(UNCHANGED, self._window, _SURVEY_SHARE * self.left())
        found, recording = self._job.survey(plan)
        if found.failure == cut_short_after(plan):
            raise OutOfTime
        if found.failure or found.facts is None:
            raise CannotTune(found.failure)
        if found.facts.world_size > 1:
            raise CannotTune("it is distributed; tune it as one process")
        self.facts, self._after_survey = found.facts, self.left()
        self._most_steps = found.steps if found.met_the_end else None
        if loader := found.facts.loader:
            isolated = self._job.is_isolated
            self._data = DataCheck(self._read, loader, self.seconds, is_isolated=isolated)
        return found, recording

    def measure(self, config: Config, like: Config, *, last: Samples | None = None) -> bool:
        """Whether it ran. `like` is what it will be compared with.

        `last` takes the runs of the last measurement, which may use the time kept back.
        """
        if config in self.failures:
            return False
        is_new = config not in self.first
        available = self.left() if last is not None or not self.first else self.spare()
        cost = self._costs.get(config, self._costs.get(like, 0.0))
        if available <= _MARGIN * cost:
            raise OutOfTime
        limit = available if is_new and not config else _PATIENCE * cost + _SLACK
        if is_new and config:
            limit = self._first_limit(config - like, limit, available)
        checks_repeat = not config and self._repeats is None
        plan = Plan(
            config,
            self._window * (1 if last is None else _LAST_WINDOW),
            min(limit, available),
            self.facts,
            self.samples.step_time(like) if config and self.samples.rounds(like) else None,
            is_new=is_new,
            takes_fingerprint=is_new or checks_repeat,
            most_steps=self._most_steps,
        )
        if not plan.takes_fingerprint and any(change.of_loader for change in config ^ like):
            plan = replace(plan, shuffle_seed=self._runs)  # the last batches are cached by now
        self._say(("measuring again: " if last else "") + described(config))
        began, found = self._clock(), self._job.run(plan)
        self._runs += 1
        if found.met_the_end and found.step_time is not None:
            self._most_steps = max(self._most_steps or 0, found.steps)
        if found.step_time is None:
            return self._failed(config, found, ran_out=self._clock() - began >= available)
        # What was compiled is kept in this process. A new one reads it from the disk.
        once = is_new * max(found.warm_up, 0.0) * (_CACHED if self._job.restarts else 1.0)
        self._costs[config] = self._clock() - began - once
        (self.samples if last is None else last).add(config, found.step_time)
        if checks_repeat and not is_new:
            before, after = self.first[UNCHANGED].fingerprint, found.fingerprint
            self._repeats = True
            self._repeats = self._judge(UNCHANGED, found, UNCHANGED).is_within(ROUNDING)
            self._repeats &= not (before and after) or results.same_batches(before, after)
        self.first.setdefault(config, found)
        return True

    def _first_limit(self, added: Config, usual: float, available: float) -> float:
        if Compile() in added or self.facts.is_compiled:
            return available
        # On an accelerator each new kernel is loaded first; workers may have to import the script.
        is_slow = self.facts.device != "cpu" or any(change.of_loader for change in added)
        return max(usual, min(_SLACK_TO_WARM_UP, available / 3)) if is_slow else usual

    def _failed(self, config: Config, found: Measurement, *, ran_out: bool) -> bool:
        if (config in self.first and ran_out) or (not config and (ran_out or self.first)):
            raise OutOfTime
        if not config:
            raise CannotTune(found.failure)
        self.unfinished += [config] if ran_out else []
        self.failures[config] = str(found.failure)
        self.first.setdefault(config, found)
        return False

    def gain(self, config: Config) -> float:
        return self.samples.speedup(config, UNCHANGED).value

    def keeps_the_data(self, config: Config) -> bool:
        """Whether it gives the same samples. The job is run to find out, if that is not known."""
        if self._data:
            self._data.settle(config)
        return self.objection(config) is None

    def is_data_checked(self, config: Config) -> bool:
        return self._data is None or self._data.is_settled(config)

    def objection(self, config: Config) -> str | None:
        """What is known to be wrong with its samples, or why they could not be shown right."""
        data = self._data
        if data and data.is_settled(config) and (found := data.objections[copying(config)]):
            return found.note
        return UNSEEN_LOOP if self.rests_on_the_loop(config) and not self.trusts_the_loop else None

    def rests_on_the_loop(self, config: Config) -> bool:
        return self._data is not None and self._data.rests_on_the_loop(config)

    def _read(self, changes: Config, reading: ReadingPlan) -> Measurement:
        usual = self._costs.get(UNCHANGED, 0.0)
        if (available := self.left()) <= _MARGIN * usual:
            raise OutOfTime
        needed = sum(reading.seconds) + reading.later_seconds
        slack = _SLACK + min(_SLACK_TO_WARM_UP, available / 6)
        limit = min(needed + 2 * _PATIENCE * usual + slack, available)
        self._say(f"comparing the samples of {described(changes)}")
        plan = Plan(changes, self._window, limit, self.facts, reading=reading)
        found = self._job.run(plan)
        if found.failure == cut_short_after(plan) and limit == available:
            raise OutOfTime
        return found

    def shown_results(self, config: Config, against: Config = UNCHANGED) -> Results:
        """What it does to the results, its samples included."""
        if copying(config) != copying(against):
            if not self.is_data_checked(config):
                return Results(None, "there was no time to compare its samples")
            if objection := self.objection(config):
                return Results(None, f"held back: {objection}")
        return self.results(config, against)

    def may_choose(self, config: Config, allow: str) -> bool:
        """Unless its samples, which are compared last, turn out to differ."""
        return not self.objection(config) and self.results(config).is_within(allow)

    def results(self, config: Config, against: Config = UNCHANGED) -> Results:
        """By its first steps alone. Changes to the computing are judged on the same batches."""
        found = self.first[config]
        direct = self._judge(config ^ against, found, against)
        control = self.control_for(config, against)
        if control is None:
            return direct
        if control not in self.first:
            return Results(None, "there was no time to compare it on the same batches")
        if control in self.failures:
            return Results(None, "not compared on the same batches")
        return results.worst(direct, self._judge(config - control, found, control))

    def control_for(self, config: Config, against: Config = UNCHANGED) -> Config | None:
        """Its changes to the loader alone, if they gave it other batches than `against` had."""
        loader = frozenset(change for change in config if change.of_loader)
        before, after = self.first[against].fingerprint, self.first[config].fingerprint
        if loader in (config, against) or not before or not after:
            return None
        return None if results.same_batches(before, after) or not self._runs_agree() else loader

    def _runs_agree(self) -> bool:
        return self._repeats is not False

    def _judge(self, changes: Config, found: Measurement, against: Config) -> Results:
        before, after = self.first[against].fingerprint, found.fingerprint
        if before is None or after is None:
            return Results(None)
        ordered = in_order(changes)
        return results.judge(ordered, before, after, self.facts, repeats=self._runs_agree())

    def _say(self, text: str) -> None:
        self._show(f"{self._clock() - self._began:.0f} of {self.seconds:g} s, {text}")


def described(config: Config) -> str:
    return ", ".join(map(str, in_order(config))) or "the unchanged job"
