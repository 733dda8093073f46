"""Say what changes did to the results, from the fingerprints of two runs."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from timepatch._analysis import units
from timepatch._tune.changes import IDENTICAL, LEVELS, PRECISION, ROUNDING, Change
from timepatch._tune.data_check.check import copying
from timepatch._tune.facts import Facts
from timepatch._tune.plan import Fingerprint


class _Tolerance(NamedTuple):
    """Relative differences. A gradient's is larger, since rounding can flip a ReLU or a maximum."""

    loss: float
    gradients: float


_FLOAT32 = _Tolerance(loss=1e-4, gradients=0.02)
_FEWER_BITS = _Tolerance(loss=0.05, gradients=0.7)
_OTHER_DROPOUT = 0.5  # of the loss: other random numbers move it less than this
_UPDATE = 0.05  # of the change in the weights, which float32 holds only roughly


class Results(NamedTuple):
    """One of `LEVELS`, or None if the change is worse than those or could not be judged."""

    level: str | None
    note: str = ""

    def is_within(self, allow: str) -> bool:
        return self.level is not None and LEVELS.index(self.level) <= LEVELS.index(allow)


def worst(*all_results: Results) -> Results:
    return max(all_results, key=lambda one: (*LEVELS, None).index(one.level))


def same_batches(before: Fingerprint, after: Fingerprint) -> bool:
    return all(a == b for a, b in zip(before.batches, after.batches, strict=False))


def judge(
    changes: Collection[Change],
    before: Fingerprint,
    after: Fingerprint,
    facts: Facts,
    *,
    repeats: bool = True,
) -> Results:
    """`repeats` is whether two runs of the unchanged job agree, to rounding."""
    known = [Results(change.at_best, change.caution) for change in changes]
    seen = _seen(changes, before, after, facts, repeats)
    return worst(seen, *known) if seen.level != IDENTICAL else worst(*known, seen)


def _seen(
    changes: Collection[Change],
    before: Fingerprint,
    after: Fingerprint,
    facts: Facts,
    repeats: bool,
) -> Results:
    if _is_finite(before) and not _is_finite(after):
        return Results(None, "the loss or a gradient is no longer finite")
    if not repeats:
        return Results(ROUNDING, "losses not compared, since the job's own runs differ")
    if not same_batches(before, after):
        # Changes to the workers have had their samples compared. The loader's others draw nothing.
        if all(change.of_loader for change in changes) and changes and not copying(changes):
            return Results(None, "it gives other batches")
        return Results(ROUNDING, "other batches, from another random stream")
    computes = any(change.computes for change in changes)
    if computes and not (before.losses and after.losses):
        return Results(None, "there was no loss to compare")
    draws_alike = all(a == b for a, b in zip(before.generators, after.generators, strict=False))
    if all(a == b for a, b in zip(before.exact, after.exact, strict=False)):
        return Results(IDENTICAL) if draws_alike else Results(ROUNDING, "another random stream")

    loss = _difference(before.losses, after.losses)
    gradients = _difference(before.gradients, after.gradients)
    if before.gradients == after.gradients:
        update = _difference(before.update, after.update)
        if update > _UPDATE:
            return Results(None, f"the update differs by {units.percent(update)}")
    rounding = _FEWER_BITS if facts.is_coarse else _FLOAT32
    if loss <= rounding.loss and gradients <= rounding.gradients:
        return Results(ROUNDING)
    redraws = before.draws_random and any(change.redraws for change in changes)
    if (redraws or not (draws_alike or computes)) and loss <= _OTHER_DROPOUT:
        return Results(ROUNDING, "another random stream")
    what, by = ("gradients differ", gradients) if gradients > loss else ("the loss differs", loss)
    is_close = loss <= _FEWER_BITS.loss and gradients <= _FEWER_BITS.gradients
    return Results(PRECISION if is_close else None, f"{what} by {units.percent(by)}")


def _is_finite(run: Fingerprint) -> bool:
    return all(map(math.isfinite, (*run.losses, *run.gradients)))


def _difference(before: Sequence[float], after: Sequence[float]) -> float:
    """The length of the difference, as a share of the length of `before`."""
    if len(before) != len(after):
        return math.inf
    # A gradient scaler's first steps overflow, in both runs.
    pairs = [(a, b) for a, b in zip(before, after, strict=True) if math.isfinite(a + b)]
    distance, length = math.hypot(*(a - b for a, b in pairs)), math.hypot(*(a for a, _ in pairs))
    return distance / length if length else (math.inf if distance else 0.0)
