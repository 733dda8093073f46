"""Where some steps spent more time than others: in which call, and at which line."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from timepatch._analysis.generation import rows_trained_on
from timepatch._analysis.lines import LineCost, line_times
from timepatch._analysis.loops import UNTIMED, Loop
from timepatch._analysis.path import CriticalPath, Part
from timepatch._analysis.rules.rule import Role
from timepatch._analysis.thresholds import MOSTLY
from timepatch._analysis.wording import in_words
from timepatch._recording.events import STALL
from timepatch._recording.stages import STAGES
from timepatch._tables.arrays import NONE, Flags, Floats, inherited, mean, ratio, sums, total

NEARLY_ALL = 0.9  # of the extra time
_HARDLY_RUNS = 0.1  # a line that usually takes under this share runs only for the slow steps


@dataclass(frozen=True)
class Excess:
    """The place in which the slow steps took longest beyond the usual ones."""

    name: str
    share: float  # of the extra time
    stage: str | None = None  # if nearly all of this place's is in one
    is_spread: bool = False  # over the calls inside it, none of which has most of it
    is_loading: bool = False  # of batches that the usual steps need too
    location: str | None = None

    @property
    def in_words(self) -> str:
        """Such as "in Net.head". The report quotes the line after the sentence."""
        if self.location and self.name == UNTIMED:
            return "in your own code"
        place = f"in {in_words(self.name)}{' and the calls inside it' if self.is_spread else ''}"
        return place if self.share >= MOSTLY else f"in several places, the largest part {place}"

    @property
    def role(self) -> Role:
        """A pattern in loading leaves room for the advice on samples and workers."""
        return Role.CONDITION if self.is_loading else Role.CAUSE

    def part(self, path: CriticalPath, seconds: float) -> Part:
        """So much of each step, in the narrowest place where the tree has that time.

        A stall that shows in a wait for the device is spread over the work that was waited for.
        """
        places = [path.named(self.name)]
        if self.is_loading:
            places = [path.fetching, *places, path.named(path.loading.wait_name)]
        enough = (place for place in places if place.time >= MOSTLY * seconds)
        return next(enough, path.step).at_most(seconds)


def find_excess(loop: Loop, slow: Flags, usual: Flags, *, with_waits: bool = True) -> Excess:
    return _Contrast(loop, slow, usual, with_waits).excess()


class _Contrast:
    """Two sets of a loop's steps. Times are how much more a slow one takes than a usual one."""

    def __init__(self, loop: Loop, slow: Flags, usual: Flags, with_waits: bool) -> None:
        self._loop, self._slow, self._usual = loop, slow, usual
        calls, of_usual = loop.calls, loop.weights(usual)
        self._of_calls = loop.self_time * (loop.weights(slow) - of_usual)
        self._among = calls.in_loop if with_waits else calls.in_loop & ~calls.in_stage("wait")
        rhythm = rows_trained_on(loop)
        if not (of_usual * rhythm).any():  # then it is what sets these steps apart
            self._among = self._among & ~calls.with_children(rhythm)
        self._whole = total(self._of_calls[self._among]) + self._extra(loop.untimed)
        self._left_out = max(total(self._of_calls[calls.in_loop & ~self._among]), 0.0)
        waits, loader = calls.in_stage("wait"), calls.table.codes("loader")
        self._loading = calls.with_children(waits & np.isin(loader, loader[waits & (of_usual > 0)]))

    def excess(self) -> Excess:
        found = self._in_loop()
        if found.stage == "wait" and self._loop.workers:
            found = self._in_workers(found)
        location = self._event_at_fault()
        if location is None and (line := self._line_at_fault(found)):
            location = line.location
        return replace(found, location=location)

    def _extra(self, of_steps: Floats) -> float:
        return mean(of_steps[self._slow]) - mean(of_steps[self._usual])

    def _in_loop(self) -> Excess:
        """The name with most of the extra time itself, or else the outermost call with most."""
        calls, among = self._loop.calls, self._among
        untimed = {UNTIMED: self._extra(self._loop.untimed)}
        by_name = calls.by_name(self._of_calls, among) | untimed
        if max(by_name.values()) < MOSTLY * self._whole:
            roots = np.where(calls.parent == NONE, np.arange(len(calls)), NONE)
            root = inherited(roots, calls.parent, NONE)
            by_name = calls.by_name(sums(root[among], self._of_calls[among], len(calls)), among)
            by_name |= untimed
        name = max(by_name, key=by_name.__getitem__)
        share, there = min(ratio(by_name[name], self._whole), 1.0), among & calls.named(name)
        if name == UNTIMED:
            return Excess(name, share)
        is_spread = total(self._of_calls[there]) < MOSTLY * by_name[name]
        there = calls.with_children(there) if is_spread else there
        is_loading = total(self._of_calls[there & self._loading]) >= MOSTLY * by_name[name]
        return Excess(name, share, self._stage(there), is_spread, is_loading)

    def _in_workers(self, wait: Excess) -> Excess:
        """As in the tree, a wait for batches that are not finished goes to the workers' calls."""
        loop, calls = self._loop, self._loop.calls
        unfinished = self._extra(loop.of_batches(loop.waits.starved + loop.waits.blocked))
        fetching = self._extra(loop.of_batches(loop.batches["fetch_time"]))
        grown = calls.by_name(self._of_calls, loop.loading_calls)
        name, time = next(iter(grown.items()), ("", 0.0))
        waited = wait.share * self._whole
        if not (unfinished >= MOSTLY * waited and time >= MOSTLY * max(fetching, waited)):
            return wait
        stage = self._stage(calls.named(name) & loop.loading_calls)
        return Excess(name, wait.share * time / max(fetching, time), stage, is_loading=True)

    def _stage(self, there: Flags) -> str | None:
        by_stage = sums(self._loop.calls.stage[there], self._of_calls[there], len(STAGES))
        is_one = by_stage.max() >= NEARLY_ALL * by_stage.sum() > 0
        return STAGES[int(by_stage.argmax())] if is_one else None

    def _event_at_fault(self) -> str | None:
        """The line of a checkpoint, a collection or a compilation with most of the extra time."""
        loop, events = self._loop, self._loop.recording.events
        events = events[(events["rank"] == loop.rank) & events["worker"].isna()]
        events = events[events["kind"] != STALL]  # those only look on, and overlap the others

        def per_step(steps: Flags) -> pd.Series[Any]:
            inside = events[events["step"].isin(loop.steps.codes("step")[steps])]
            return inside.groupby("location", observed=True)["duration"].sum() / int(steps.sum())

        extra = per_step(self._slow).sub(per_step(self._usual), fill_value=0.0)
        return str(extra.idxmax()) if len(extra) and extra.max() >= MOSTLY * self._whole else None

    def _line_at_fault(self, found: Excess) -> LineCost | None:
        """The line that spent the time itself, or else one that called what did."""
        loop, usual = self._loop, self._usual
        if own := self._grown(line_times(loop)):
            return max(own, key=own.__getitem__)
        inside = line_times(loop, found.name)
        within = self._grown(inside)
        if found.is_loading:
            # Loading is followed in only a few calls, and the others are divided alike. So only a
            # line that was minor has been seen to grow. The line that takes the batch is no cause.
            half = MOSTLY * sum(mean(times[usual]) for times in inside.values())
            minor = (line for line in within if mean(inside[line][usual]) <= half)
            return max(minor, key=within.__getitem__, default=None)

        startup, step = loop.of_batches(loop.waits.startup), mean(loop.durations[usual])
        callers = {
            line: _without_startup(times, startup)
            for line, times in line_times(loop, inclusive=True).items()
        }
        if len(callers) == 1:  # as with `trainer.fit()`, which calls everything and so is no clue
            callers = {}
        around = {line: mean(callers[line][self._slow]) for line in self._grown(callers)}
        scheduled = [
            line
            for line in around
            if mean(callers[line][usual]) < _HARDLY_RUNS * min(around[line], step)
        ]
        if scheduled:  # the outermost is the one that decides when
            return max(scheduled, key=around.__getitem__)
        if within:
            return max(within, key=within.__getitem__)
        return min(around, key=around.__getitem__, default=None)

    def _grown(self, lines: dict[LineCost, Floats]) -> dict[LineCost, float]:
        """Those with most of the extra time. A line's time also holds the calls left out here."""
        extra = {line: self._extra(times) for line, times in lines.items()}
        least = MOSTLY * self._whole + self._left_out
        return {line: time for line, time in extra.items() if time >= least}


def _without_startup(times: Floats, startup: Floats) -> Floats:
    """Steps leave out the workers' start-up, so any line that may have waited for it must too."""
    return np.where(times >= NEARLY_ALL * startup, np.maximum(times - startup, 0.0), times)
