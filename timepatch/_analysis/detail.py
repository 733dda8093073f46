"""Estimate what ran in the steps that were not timed in detail, from the steps that were.

Such a step has gaps: an outer call with nothing timed inside it, a fetch with no samples, or all
of the step but its wait. The length of each gap is known. It is divided in the proportions of the
same call where that was timed in detail and took about as long. So a stall is never spread over
ordinary steps, and it does not matter that slow steps are more often detailed. Once steps have
turned slower, they hold something new, so those before and after do not stand for each other.
"""

from __future__ import annotations

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from timepatch._analysis.calls import Calls
from timepatch._analysis.condense import step_rows
from timepatch._analysis.thresholds import NO_TIME
from timepatch._recording.stages import LAYER_STAGES, LOADING, RARE_STAGES
from timepatch._tables.arrays import (
    NONE,
    Flags,
    Floats,
    Integers,
    Table,
    inherited,
    numbered,
    pick,
    sums,
)
from timepatch._tables.schema import Recording

Scalar = TypeVar("Scalar", bound=np.generic)

# Lengths are sorted into classes this many times apart, and count as alike within one.
_ALIKE = 1.2
# A gap this many times longer than anything like it holds something that was never seen in detail.
# Only the usual length is then divided, and the rest is left unexplained.
_UNLIKE = 2.0
# Class numbers set aside for each kind. They are so many that a nearest class is never another's.
_CLASSES = 1024


def recorded_in_detail(recording: Recording, steps: Table) -> Flags:
    """Which of these steps the recorder timed in detail, whatever the analysis has kept of them."""
    recorded = Table.of(recording.steps)
    if not (recorded["detailed"] == 0).any():
        return np.ones(len(steps), dtype=bool)
    flags: Flags = recorded["detailed"][step_rows(recorded, steps["rank"], steps["step"])] != 0
    return flags


class Estimate:
    """Fills each of the `gaps` with a multiple of the `examples` that are of its kind and length.

    Every array has a value for each row. An example is an outer call, and `whole` gives its row for
    itself and for the calls inside it. A gap is an outer call with nothing recorded inside it.
    """

    def __init__(
        self,
        whole: Integers,
        kind: Integers,
        length: Floats,
        examples: Flags,
        gaps: Flags,
        after_rise: Flags,
    ) -> None:
        length = sums(whole, length, len(whole))
        seen = np.flatnonzero(examples & (length > 0))
        on_both_sides = np.intersect1d(kind[seen][after_rise[seen]], kind[seen][~after_rise[seen]])
        kind = 2 * kind + (after_rise & np.isin(kind, on_both_sides))
        self._gaps = gap = np.flatnonzero(gaps & (length > 0) & np.isin(kind, kind[seen]))
        classes, class_of_seen = np.unique(_classes(kind[seen], length[seen]), return_inverse=True)
        wanted, self._count = _classes(kind[gap], length[gap]), len(classes)
        above = np.minimum(np.searchsorted(classes, wanted), len(classes) - 1)
        below = np.maximum(above - 1, 0)
        is_below = np.abs(classes[below] - wanted) <= np.abs(classes[above] - wanted)
        self._like = like = np.where(is_below, below, above)

        of_class = sums(class_of_seen, length[seen], len(classes))[like]
        usual = of_class / np.bincount(class_of_seen, minlength=len(classes))[like]
        filled = np.where(length[gap] > _UNLIKE * usual, usual, length[gap])
        self._multiple, self._left = filled / of_class, 1 - filled / length[gap]
        class_of_whole = np.full(len(whole), NONE)
        class_of_whole[seen] = class_of_seen
        self._class = pick(class_of_whole, whole)

    def weights(self, weights: Floats) -> Floats:
        """The same weights, with those of the gaps passed on to their examples."""
        passed = sums(self._like, self._multiple * weights[self._gaps], self._count)
        result: Floats = weights + np.append(passed, 0.0)[self._class]
        result[self._gaps] *= self._left
        return result

    def values(self, values: Floats) -> Floats:
        """The same values, with an estimate for each gap."""
        result, of_class = values.copy(), sums(self._class, values, self._count)
        result[self._gaps] = values[self._gaps] * self._left + self._multiple * of_class[self._like]
        return result


def steps_estimate(lengths: Floats, detailed: Flags, steady: Flags, after_rise: Flags) -> Estimate:
    """For a value that only detailed steps have, and that is a part of these lengths."""
    rows, one_kind = np.arange(len(lengths)), np.zeros(len(lengths), np.int64)
    return Estimate(
        rows, one_kind, lengths, _best(detailed, steady, one_kind), ~detailed, after_rise
    )


class Detail:
    """Adds up values of calls as if every step had been timed in detail.

    `durations` and `fetching` are the time of each step, and of loading its batches in workers.
    What of those lies in no call is given a row of its own, after the rows of the calls.
    """

    def __init__(
        self,
        calls: Calls,
        step_of_call: Integers,
        detailed: Flags,
        steady: Flags,
        after_rise: Flags,
        durations: Floats,
        fetching: Floats,
    ) -> None:
        self._calls, self._steps, self._step = calls, len(detailed), step_of_call
        self._estimates: list[Estimate] = []
        self._on_host = self._estimates
        if detailed.all():
            return
        size, steps = len(calls), np.arange(len(detailed))
        own = np.nan_to_num(calls.table["self_time"])
        rests = [durations - sums(step_of_call, own * calls.in_loop, len(steps))]
        if fetching.any():
            rests.append(fetching - sums(step_of_call, own * calls.in_worker, len(steps)))
        self._step = np.concatenate([step_of_call, *[steps] * len(rests)])
        self._length = np.maximum(np.concatenate([own, *rests]), 0.0)
        kind = numbered(calls.name, calls.stage, calls.in_worker) + len(rests)
        self._kind = np.concatenate([kind, np.repeat(np.arange(len(rests)), len(steps))])
        rest = size + step_of_call + len(steps) * (calls.in_worker & (len(rests) > 1))
        self._parent = self._padded(np.where(calls.parent == NONE, rest, calls.parent), NONE)
        self._is_rest = np.arange(len(self._step)) >= size
        self._is_wait = self._padded(calls.in_stage("wait") & ~calls.in_worker, False)
        self._is_beside = self._padded(~calls.in_loop & ~calls.in_worker, False)
        self._is_steady, self._after_rise = steady[self._step], after_rise[self._step]

        others = ~self._is_wait[:size]
        is_bare = ~detailed & (np.bincount(step_of_call[others], minlength=len(steps)) == 0)
        flags = detailed[self._step], is_bare[self._step]
        bare = self._bare_steps(flags[1])
        self._estimates = self._on_host = [bare, self._outer_calls(self._length, *flags)]
        if not np.isnan(calls.device_self).all():  # the time to queue work says little of that work
            on_device = self._padded(calls.device_self, np.nan)
            length = np.where(np.isnan(on_device), self._length, on_device)
            self._estimates = [bare, self._outer_calls(length, *flags)]

    def weights(self, of_steps: Floats, *, on_host: bool = False) -> Floats:
        """A weight for each call, under which a sum over calls is that weighted sum over steps."""
        weights = of_steps[self._step]
        for estimate in self._on_host if on_host else self._estimates:
            weights = estimate.weights(weights)
        return weights[: len(self._calls)]

    def by_step(self, values: Floats, among: Flags, *, on_host: bool = False) -> Floats:
        """The total of these calls' values in each step. `on_host` keeps the host's times exact."""
        values = self._padded(np.where(among, np.nan_to_num(values), 0.0), 0.0)
        for estimate in reversed(self._on_host if on_host else self._estimates):
            values = estimate.values(values)
        return sums(self._step, values, self._steps)

    def _bare_steps(self, is_bare: Flags) -> Estimate:
        """Steps that have only their waits, as in a long run, are filled from all the others."""
        is_whole = self._is_wait | self._is_rest
        whole, has_parts = self._wholes(is_whole)
        examples = _best(is_whole & ~is_bare, self._is_steady, self._kind)
        length = self._length * ~self._is_beside
        gaps = is_whole & is_bare & ~has_parts
        return Estimate(whole, self._kind, length, examples, gaps, self._after_rise)

    def _outer_calls(self, length: Floats, is_detailed: Flags, is_bare: Flags) -> Estimate:
        """The self time of an outer call between windows holds that of its layers or samples."""
        calls = self._calls
        is_whole = ~self._padded(_only_in_detail(calls, ~is_detailed[: len(calls)]), False)
        whole, has_parts = self._wholes(is_whole)
        # A batch may be loaded during an earlier step, so here only its own rows can tell.
        is_loading = self._is_wait | (np.arange(len(whole)) >= len(calls) + self._steps)
        is_seen = has_parts | (is_detailed & ~is_loading)
        is_whole &= np.isin(self._kind, self._kind[has_parts])
        examples = _best(is_whole & is_seen, self._is_steady, self._kind)
        length = length * ~(self._is_beside & self._is_rest[whole])
        gaps = is_whole & ~is_seen & ~is_bare
        return Estimate(whole, self._kind, length, examples, gaps, self._after_rise)

    def _wholes(self, is_whole: Flags) -> tuple[Integers, Flags]:
        """For each row, itself or the nearest of these around it; and whether it has parts."""
        whole = inherited(np.where(is_whole, np.arange(len(is_whole)), NONE), self._parent, NONE)
        return whole, np.bincount(whole, minlength=len(whole)) > 1

    def _padded(self, values: NDArray[Scalar], filler: float) -> NDArray[Scalar]:
        padding = np.full(len(self._step) - len(values), filler, values.dtype)
        return np.concatenate([values, padding])


def _only_in_detail(calls: Calls, between_windows: Flags) -> Flags:
    """Samples, layers inside another, and whatever else inside those only windows have."""

    def inside(chosen: Flags) -> Flags:
        found: Flags = np.append(calls.with_children(chosen), False)[calls.parent]
        return found

    is_layer, is_backward = calls.in_stage(*LAYER_STAGES), calls.in_stage("backward")
    found = calls.in_stage(*LOADING) | (is_layer & inside(is_layer | is_backward))
    found |= is_backward & inside(is_backward)
    kind = numbered(calls.name, calls.stage, calls.in_worker)
    is_inner = inside(found | is_layer | is_backward | calls.in_stage("wait")) | calls.in_worker
    return found | (
        is_inner & ~np.isin(kind, kind[between_windows]) & ~calls.in_stage(*RARE_STAGES)
    )


def _best(examples: Flags, is_steady: Flags, kind: Integers) -> Flags:
    """Warm-up stands for later steps only where nothing else of its kind was seen."""
    return examples & (is_steady | ~np.isin(kind, kind[examples & is_steady]))


def _classes(kind: Integers, length: Floats) -> Integers:
    by_length = np.log(np.maximum(length, NO_TIME) / NO_TIME) / np.log(_ALIKE)
    classes: Integers = kind * _CLASSES + by_length.astype(np.int64)
    return classes
