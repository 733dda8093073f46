"""Decide which runs must read the data for a configuration, and remember what they showed."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from timepatch._tune.changes import Change, PersistentWorkers, Workers
from timepatch._tune.data_check import verdicts
from timepatch._tune.data_check.readings import COMPARED_EPOCHS, LoaderOutput, ReadingPlan
from timepatch._tune.data_check.verdicts import Objection, not_shown
from timepatch._tune.facts import LoaderInfo
from timepatch._tune.plan import UNCHANGED, Config, Measurement

# Shares of the search's time: to read the start of an epoch, and a whole epoch of a stream.
_FOR_A_START, _FOR_A_STREAM = 0.006, 0.1
_ALONE = 2  # times the latter for the unchanged job, which is read once, with fewer workers
_LONGEST_START = 3.0  # seconds


class _Unread(Exception):
    """A run gave no reading, for this reason."""


def copying(config: Iterable[Change]) -> Config:
    """Its changes to which copy of the dataset loads a sample."""
    return frozenset(one for one in config if isinstance(one, (Workers, PersistentWorkers)))


class DataCheck:
    """`objections` has an entry for each set of changes that was checked: None if it is safe."""

    def __init__(
        self,
        run: Callable[[Config, ReadingPlan], Measurement],
        loader: LoaderInfo,
        seconds: float,
        *,
        is_isolated: bool,
    ) -> None:
        self._run, self._loader, self._seconds = run, loader, seconds
        self._ends_passes = is_isolated  # and so follows the job's own loop over epochs
        self._followed: set[Config] = set()  # what was checked before that had to be given up
        self._unchanged: dict[bool, LoaderOutput] = {}  # by whether it is of a whole stream
        self.objections: dict[Config, Objection | None] = {UNCHANGED: None}

    def rests_on_the_loop(self, config: Config) -> bool:
        """Whether it could miss what a loop over epochs does, and no check can show that."""
        changes = copying(config)
        is_followed = self._ends_passes or changes in self._followed
        return PersistentWorkers() in changes and not is_followed

    def is_settled(self, config: Config) -> bool:
        """Whether it was checked, or follows from a check of another number of workers."""
        changes = copying(config)
        workers, persists = self._workers(changes), PersistentWorkers() in changes
        for other, objection in list(self.objections.items()):
            others = self._workers(other)
            if objection is None:
                follows = bool(other) and 0 < workers <= others and not self._loader.is_stream
            else:
                follows = min(workers, others) > 1 and objection.is_for_any_count
            if follows and persists == (PersistentWorkers() in other):
                self.objections.setdefault(changes, objection)
        return changes in self.objections

    def settle(self, config: Config) -> None:
        changes = copying(config)
        while not self.is_settled(changes):
            try:
                self.objections[changes] = self._compare(changes)
            except _Unread as error:
                if self._ends_passes:  # the script has one epoch, or does not bear a short one
                    self._ends_passes, self._followed = False, set(self.objections)
                else:
                    self.objections[changes] = not_shown(str(error))
                self._unchanged.clear()

    def _workers(self, changes: Config) -> int:
        return next((c.count for c in changes if isinstance(c, Workers)), self._loader.workers)

    def _compare(self, changes: Config) -> Objection | None:
        loader = self._loader
        persists = PersistentWorkers() in changes or loader.is_persistent
        is_divided_alike = max(self._workers(changes), 1) == max(loader.workers, 1)
        for is_whole in (False, True) if loader.is_stream else (False,):
            if loader.is_stream and not (is_whole or is_divided_alike):
                continue
            plan = self._plan(is_whole=is_whole)
            after = self._read(changes, plan if persists else replace(plan, later_seconds=0.0))
            if objection := verdicts.of_the_workers(after):
                return objection
            before = self._read_unchanged(plan, after)
            compare = verdicts.of_streams if is_whole else verdicts.of_batches
            objection = compare(before, after, is_persistent=persists)
            if objection is None and PersistentWorkers() in changes:
                compared = COMPARED_EPOCHS if is_whole else len(before.epochs)
                return verdicts.of_later_epochs(after, compared)
            # A stream that shuffles in a way that can't be seeded may still agree as a whole.
            if objection is None or objection.is_for_any_count:
                break
        return objection

    def _plan(self, *, is_whole: bool) -> ReadingPlan:
        start = min(_FOR_A_START * self._seconds, _LONGEST_START)
        each = _FOR_A_STREAM * self._seconds if is_whole else start
        return ReadingPlan((each, each), is_whole, self._ends_passes, start * self._ends_passes)

    def _read_unchanged(self, plan: ReadingPlan, after: LoaderOutput) -> LoaderOutput:
        if plan.is_whole:
            first, start = after.epochs[0], self._plan(is_whole=False).seconds[0]
            if first.is_whole and len(first.samples) == after.length:  # so no count is needed
                known = self._unchanged.get(True)
                return known or self._read(UNCHANGED, replace(plan, seconds=(start, start)))
            longest = plan.seconds[0] * (_ALONE if first.is_whole else 1)
            plan = replace(plan, seconds=(longest, start), later_seconds=0.0)
        if plan.is_whole not in self._unchanged:
            self._unchanged[plan.is_whole] = self._read(UNCHANGED, plan)
        return self._unchanged[plan.is_whole]

    def _read(self, changes: Config, plan: ReadingPlan) -> LoaderOutput:
        found = self._run(changes, plan)
        if found.reading is None or len(found.reading.epochs) < COMPARED_EPOCHS:
            raise _Unread(f"reading them {found.failure or 'ended too soon'}")
        return found.reading
