"""Run the step rules over a run's notes, going on from where the last read stopped."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from timepatch._recording import clock
from timepatch._recording.rows import Beat, Evaluation, PassEnd, Request, StepRule
from timepatch._recording.steps import Step, StepCutter, StepNote
from timepatch._tables.arrays import NONE, Columns, Integers
from timepatch._tables.notes import concatenated, integers
from timepatch._tables.packing import MISSING
from timepatch._tables.schema import CPU_COLUMNS

_NOTES_AT_ONCE = 4096  # how many are Python objects at one time
_REQUEST, _PASS_END, _BEAT, _EVALUATION = range(4)
_KINDS = 4


@dataclass(frozen=True)
class StepNotes:
    """The notes that bear on steps. `asked` and `ended` choose among the requests and pass ends."""

    requests: Columns
    asked: Integers
    computed: Integers  # for each request, a count that grows whenever anything is computed
    pass_ends: Sequence[PassEnd]
    ended: Integers
    beats: Columns
    evaluations: Sequence[Evaluation]

    def in_order(self, until: int) -> Integers:
        """A number for each note, which is the same in every read."""
        beats = np.arange(len(self.beats["start"]))
        chosen = {_REQUEST: self.asked, _PASS_END: self.ended, _BEAT: beats}
        chosen[_EVALUATION] = np.arange(len(self.evaluations))
        numbers = np.concatenate([at * _KINDS + kind for kind, at in chosen.items()])
        ends = integers([self.pass_ends[at].start for at in self.ended])
        starts = np.concatenate([self.requests["start"][self.asked], ends, self.beats["start"]])
        starts = np.append(starts, integers([each.start for each in self.evaluations]))
        order = np.argsort(starts, kind="stable")
        ordered: Integers = numbers[order[starts[order] <= until]]
        return ordered

    def counts(self, numbers: Integers) -> Integers:
        counts: Integers = self.computed[numbers[numbers % _KINDS == _REQUEST] // _KINDS]
        return counts

    def objects(self, numbers: Integers) -> Iterator[StepNote]:
        """In place of its task, a request that got a batch carries its own position."""
        at, kinds = np.divmod(numbers, _KINDS)
        asked = at[kinds == _REQUEST]
        names = ("pass_key", "task", "start", "end", "thread")
        requests = zip(_rows(self.requests, asked, names), self.counts(numbers), strict=True)
        beats = _rows(self.beats, at[kinds == _BEAT], ("rule", "start", "thread"))
        for position, kind in zip(at.tolist(), kinds.tolist(), strict=True):
            if kind == _REQUEST:
                ((key, task, start, end, thread), usage), computed = next(requests)
                own = None if task == MISSING else position
                yield Request(key, own, start, end, thread, computed, usage)
            elif kind == _BEAT:
                (rule, start, thread), usage = next(beats)
                yield Beat(StepRule(rule), start, thread, usage)
            elif kind == _EVALUATION:
                yield self.evaluations[position]
            else:
                yield self.pass_ends[position]


class StepLog:
    """The steps so far. It starts again if the rule changes, or a note turns up out of order."""

    _fed: int  # how many notes the cutter has had
    _digest: int  # of those notes, to tell that they still come first
    _steps: Columns
    _uses: Columns

    def __init__(self) -> None:
        self._restart(StepRule.MODEL, 0, False)

    def cut(
        self,
        notes: StepNotes,
        rules: tuple[StepRule, int, bool],
        end: tuple[int, clock.Usage | None],
        *,
        ends_step: bool,
        step_end: int | None = None,
    ) -> tuple[Columns, Columns]:
        """A row for each step, and one for each request that a step used.

        `rules` holds the arguments of `StepCutter`. With `step_end`, the step under way ends then,
        or is left out if it began later.
        """
        numbers = notes.in_order(end[0])
        if rules != self._rules or _digest(notes, numbers[: self._fed]) != self._digest:
            self._restart(*rules)
        steps, uses = [self._steps], [self._uses]
        count = len(self._steps["start"])

        def drain(cutter: StepCutter) -> None:
            nonlocal count
            steps.append(_step_columns(cutter.finished))
            uses.append(_use_columns(cutter.finished, count))
            count += len(cutter.finished)
            cutter.finished = []

        for first in range(self._fed, len(numbers), _NOTES_AT_ONCE):
            for note in notes.objects(numbers[first : first + _NOTES_AT_ONCE]):
                self._cutter.feed(note)
            drain(self._cutter)
        self._fed, self._digest = len(numbers), _digest(notes, numbers)
        finished, used = count, sum(len(chunk["step"]) for chunk in uses)
        if step_end is not None:
            current, end = self._cutter.current, (step_end, None)
            ends_step = current is not None and current.start < step_end
        if ends_step:
            stopped = copy.deepcopy(self._cutter)  # the real one goes on at the next read
            stopped.stop(*end)
            drain(stopped)
        all_steps, all_uses = concatenated(steps), concatenated(uses)
        self._steps = {name: column[:finished] for name, column in all_steps.items()}
        self._uses = {name: column[:used] for name, column in all_uses.items()}
        return all_steps, all_uses

    def _restart(self, rule: StepRule, first_start: int, shares: bool) -> None:
        self._rules = rule, first_start, shares
        self._cutter = StepCutter(rule, first_start, shares=shares)
        self._fed, self._digest = 0, 0
        self._steps, self._uses = _step_columns([]), _use_columns([], 0)


def _digest(notes: StepNotes, numbers: Integers) -> int:
    return hash((numbers.tobytes(), notes.counts(numbers).tobytes()))


def _rows(
    columns: Columns, at: Integers, names: Sequence[str]
) -> Iterator[tuple[list[int], clock.Usage | None]]:
    for *values, own, process, queued in zip(
        *(columns[name][at].tolist() for name in (*names, *CPU_COLUMNS)), strict=True
    ):
        usage = own, process, None if queued == MISSING else queued
        yield values, None if own == MISSING else usage


def _step_columns(steps: Sequence[Step]) -> Columns:
    spent = [_spent(step) or (None,) * 3 for step in steps]
    return {
        "start": integers([step.start for step in steps]),
        "end": integers([step.end for step in steps]),
        "thread": integers([step.thread for step in steps]),
        "first_request": integers([s.requests[0].task if s.requests else NONE for s in steps]),
        # When its last batch came, if all that is known of its end is that it was before `end`.
        "abandoned_at": integers([s.requests[-1].end if s.abandoned else None for s in steps]),
        **{name: integers([each[at] for each in spent]) for at, name in enumerate(CPU_COLUMNS)},
    }


def _use_columns(steps: Sequence[Step], first_number: int) -> Columns:
    counts = integers([len(step.requests) for step in steps])
    return {
        "step": np.repeat(np.arange(len(steps)) + first_number, counts),
        "request": integers([request.task for step in steps for request in step.requests]),
    }


def _spent(step: Step) -> clock.Usage | None:
    if step.usage is None or step.end_usage is None:
        return None
    spent = clock.spent(step.usage, step.end_usage)
    return spent if spent[0] >= 0 else None  # the two readings came from different threads
