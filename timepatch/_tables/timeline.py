"""Divide a run into steps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from timepatch._recording import clock
from timepatch._recording.events import ACTED
from timepatch._recording.rows import Request, Snapshot, StepRule
from timepatch._recording.steps import Step, StepCutter, StepNote, choose_rule
from timepatch._tables.arrays import FOREVER, NONE, Columns, Integers, groups, pick
from timepatch._tables.intervals import containing
from timepatch._tables.loop_thread import choose_loop_thread
from timepatch._tables.notes import cpu_columns, integers
from timepatch._tables.packing import MISSING
from timepatch._tables.run import Run
from timepatch._tables.schema import CPU_COLUMNS


class Timeline:
    """Every step, and which of them are `recorded`: those between `opens` and `closes`."""

    def __init__(self, run: Run) -> None:
        self._run, snapshot, main = run, run.snapshot, run.main
        computes = main.computes()
        times, threads = main.calls.self_time[computes], main.calls.thread[computes]
        computing = Counter({one: int(times[at].sum()) for one, at in groups(threads).items()})
        if snapshot.computed_on is not None:
            computing[snapshot.computed_on] += 1

        is_use = np.append(run.pass_counts, False)[main.request_pass] & (
            main.requests["is_use"] == 1
        )
        in_loop = np.isin(main.requests["thread"], list(computing)) | (not computing)
        # A background thread's requests are consumed, in a step that can't be known.
        self.used_in_background = np.flatnonzero(is_use & ~in_loop)
        steps = self._cut(np.flatnonzero(is_use & in_loop), np.sort(main.calls.start[computes]))
        self.steps, self.uses = _step_columns(steps), _use_columns(steps)

        threads = self.steps["thread"]
        asking = {thread: len(at) for thread, at in groups(threads[threads != MISSING]).items()}
        self.loop_thread = choose_loop_thread(computing, asking, None)
        self.starts, self.ends = self.steps["start"], self.steps["end"].copy()
        self._trim_abandoned()
        self._begin_with_acting()

        count = len(self.starts)
        last = count if snapshot.steps is None else snapshot.skip + snapshot.steps
        self.recorded = range(snapshot.skip, min(last, count))
        self.opens = (
            0 if not snapshot.skip else self.starts[snapshot.skip] if self.recorded else FOREVER
        )
        is_full = snapshot.steps is not None and len(self.recorded) == snapshot.steps
        self.closes = self.ends[last - 1] if is_full else FOREVER
        self._earlier_starts = np.append(-FOREVER, self.starts)
        self._later_ends = np.append(self.ends, FOREVER)

    def step_of(self, start: Integers, duration: Integers) -> Integers:
        """The step that holds the middle of each call, unless the call holds another whole step."""
        step = containing(self.starts, self.ends, start + duration // 2)
        if not len(self.starts):
            return step
        holds_another = start <= self._earlier_starts[step]
        holds_another |= self._later_ends[step + 1] <= start + duration
        step[holds_another] = NONE
        return step

    def _cut(self, asked: Integers, begun: Integers) -> list[Step]:
        """`asked` are the loop's requests, and `begun` the starts of the calls that compute."""
        run, snapshot = self._run, self._run.snapshot
        requests, notes = run.main.requests, run.main.notes
        # The probes count their own calls; a method timed with `stage="forward"` is added here.
        order = np.argsort(requests["start"], kind="stable")
        computed = requests["computed"].copy()
        computed[order] += np.cumsum(
            np.diff(np.searchsorted(begun, requests["start"][order]), prepend=0) > 0
        )
        counted = set(run.pass_keys[run.pass_counts].tolist())
        ends = [end for end in notes.pass_ends if end.pass_key in counted]
        seen = {beat.rule for beat in notes.beats}
        # Only of a watched loader was it noted whether its batches were trained on.
        only_evaluate = StepRule.LOADER not in seen and any(
            one.infers for one in notes.mode_changes
        )
        only_evaluate &= set(run.pass_loaders[run.main.request_pass[asked]]) <= snapshot.watched
        if (requests["task"][asked] != MISSING).any():
            seen.add(StepRule.LOADER)
        rule, first = choose_rule(seen, loaders_only_evaluate=only_evaluate), snapshot.start
        computed_before = snapshot.computed_on is not None
        if rule is StepRule.OPTIMIZER and len(begun) and not computed_before:
            first = int(begun[0])  # not the idle time since `profile()`
        cutter = StepCutter(rule, first, shares=computed_before or bool(len(begun)))
        uses = [_as_use(notes.requests[at], at, computed.item(at)) for at in asked.tolist()]
        return _cut_steps(cutter, [*uses, *ends, *notes.beats, *notes.evaluations], snapshot)

    def _trim_abandoned(self) -> None:
        """Persistent workers hide a `break`, so such a step ends with its last timed call."""
        steps = np.flatnonzero(self.steps["abandoned_at"] != MISSING)
        if len(steps):
            segments = self._run.main.segments
            ends = np.sort(segments.end[segments.thread == self.loop_thread])
            last = pick(ends, np.searchsorted(ends, self.ends[steps], side="right") - 1)
            self.ends[steps] = np.maximum(self.steps["abandoned_at"][steps], last)

    def _begin_with_acting(self) -> None:
        """A rollout between two passes over a loader begins the step that first learns from it."""
        for event in self._run.main.notes.events:
            step = int(np.searchsorted(self.ends, event.start))
            if event.kind == ACTED and step < len(self.starts) and event.end <= self.starts[step]:
                self.starts[step] = event.start
                for name in CPU_COLUMNS:  # they were read later
                    self.steps[name][step] = MISSING


def _as_use(request: Request, position: int, computed: int) -> Request:
    """In place of its task, a request that got a batch carries its own position."""
    task = None if request.task is None else position
    return Request(
        request.pass_key, task, request.start, request.end, request.thread, computed, request.usage
    )


def _cut_steps(cutter: StepCutter, notes: list[StepNote], snapshot: Snapshot) -> list[Step]:
    for note in sorted(notes, key=attrgetter("start")):
        if note.start <= snapshot.end:
            cutter.feed(note)
    if snapshot.step_end is not None:  # a step that began after that is left out
        if cutter.current is not None and cutter.current.start < snapshot.step_end:
            cutter.stop(snapshot.step_end, None)
    elif not snapshot.environment["truncated"]:  # else the last step is only partly known
        cutter.stop(snapshot.end, snapshot.end_usage)
    return cutter.finished


def _step_columns(steps: Sequence[Step]) -> Columns:
    return {
        "start": integers([step.start for step in steps]),
        "end": integers([step.end for step in steps]),
        "thread": integers([step.thread for step in steps]),
        "first_request": integers([s.requests[0].task if s.requests else NONE for s in steps]),
        # When its last batch came, if all that is known of its end is that it was before `end`.
        "abandoned_at": integers([s.requests[-1].end if s.abandoned else None for s in steps]),
        **cpu_columns([_spent(step) for step in steps]),
    }


def _use_columns(steps: Sequence[Step]) -> Columns:
    """A row for each request that a step used."""
    return {
        "step": np.repeat(np.arange(len(steps)), integers([len(step.requests) for step in steps])),
        "request": integers([request.task for step in steps for request in step.requests]),
    }


def _spent(step: Step) -> clock.Usage | None:
    if step.usage is None or step.end_usage is None:
        return None
    spent = clock.spent(step.usage, step.end_usage)
    return spent if spent[0] >= 0 else None  # the two readings came from different threads
