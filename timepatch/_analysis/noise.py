"""How far a mean over steps can be trusted."""

from __future__ import annotations

import numpy as np

from timepatch._tables.arrays import Floats, Integers

# Neighbouring steps are alike, so the spread is taken between a few long runs of them.
_BLOCKS = 8
_FEWEST_BLOCKS = 3  # the spread of two says almost nothing
# A change is real beyond this many standard errors: many rows are compared, and errors are rough.
_ERRORS = 4
_ERROR_OF_MEDIAN = 0.93  # times the range between the quartiles, over the root of their number


def blocks(steps: int, workers: int = 0) -> Integers:
    """A block number for each step. Workers deliver in rounds, which no block may cut."""
    size = max(workers, 1) if steps >= _FEWEST_BLOCKS * workers else 1
    rounds = max(steps // size, 1)
    round_of_step: Integers = (np.arange(steps) // size).clip(max=rounds - 1)
    return round_of_step * min(rounds, _BLOCKS) // rounds


def standard_error(block_means: Floats) -> Floats:
    """Along the last axis. With too few blocks it can't be told, and is NaN."""
    number = block_means.shape[-1]
    if number < _FEWEST_BLOCKS:
        return np.full(block_means.shape[:-1], np.nan)
    return np.asarray(block_means.std(axis=-1, ddof=1) / np.sqrt(number))


def error_of_mean(values: Floats, workers: int = 0) -> float:
    block = blocks(len(values), workers)
    return float(standard_error(np.bincount(block, values) / np.bincount(block)))


def error_of_median(values: Floats) -> float:
    low, high = np.quantile(values, [0.25, 0.75])
    return float(_ERROR_OF_MEDIAN * (high - low) / np.sqrt(len(values)))


def beyond_noise(change: float, error_before: float, error_after: float) -> bool:
    return bool(abs(change) > _ERRORS * np.hypot(error_before, error_after))
