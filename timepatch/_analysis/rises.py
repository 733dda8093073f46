"""Find a sudden and lasting rise in a series of step times."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from timepatch._analysis.noise import beyond_noise, error_of_median
from timepatch._tables.arrays import Floats

# Steps are averaged in blocks, since starved workers make one long step and several short ones.
_MOST_BLOCKS, _LEAST_BLOCK = 400, 2
_BLOCKS_EACH_SIDE = 6
# Noise just beside a rise can hide it, so it is sought again in longer blocks, if enough are left.
_LONGER, _FEWEST_LONGER = 4, 48
_LEAST_RISE = 0.2  # of a step; a processor's own speed wanders by less
_AT_ONCE = 0.6  # of the rise must come at the jump, and still be there at the end
_STEEPER = 4  # times the rise over the next few blocks


class Rise(NamedTuple):
    """Where a series rises, and between which levels."""

    first: int  # the position of the first slow step
    early: float
    late: float
    block: int  # how many steps were averaged to find it


def find_rise(durations: Floats, workers: int) -> Rise | None:
    size = -(-max(len(durations) // _MOST_BLOCKS, _LEAST_BLOCK) // workers) * workers
    found = _rise_in_blocks(durations, size)
    if found is None and len(durations) >= _FEWEST_LONGER * _LONGER * size:
        return _rise_in_blocks(durations, _LONGER * size)
    return found


def _rise_in_blocks(durations: Floats, size: int) -> Rise | None:
    count = len(durations) // size
    blocks = durations[: count * size].reshape(count, size).mean(axis=1)
    if (cut := jump_among(blocks)) is None:
        return None
    early, late = float(np.median(blocks[:cut])), float(np.median(blocks[cut:]))
    near = (cut - 2) * size
    first = near + first_slow(durations[near : near + 4 * size], (early + late) / 2)
    return Rise(first, early, late, size)


def first_slow(durations: Floats, halfway: float) -> int:
    """The time lost so far, against a pace between the two, is least just before the jump."""
    return int(np.argmin(np.append(0.0, np.cumsum(durations - halfway))))


def jump_among(blocks: Floats) -> int | None:
    """The first slow one among the mean step times of successive blocks, if they jump."""
    if len(blocks) < 2 * _BLOCKS_EACH_SIDE:
        return None
    logs = np.log(np.maximum(blocks, np.finfo(float).tiny))
    logs = np.minimum(logs, np.sort(logs)[-_BLOCKS_EACH_SIDE])  # a few stalls count as slow blocks
    cut = _best_cut(logs)
    return cut if _jumps(blocks[:cut], blocks[cut:]) and not _is_gradual(logs, cut) else None


def _best_cut(logs: Floats) -> int:
    """Where the later blocks stand out most."""
    cuts = np.arange(_BLOCKS_EACH_SIDE, len(logs) - _BLOCKS_EACH_SIDE + 1)
    shortfall = -np.cumsum(logs - logs.mean())[cuts - 1]
    return int(cuts[np.argmax(shortfall / np.sqrt(cuts * (len(logs) - cuts)))])


def _is_gradual(logs: Floats, cut: int) -> bool:
    """Whether a smooth climb fits better than two levels. Noise on one can look like a jump."""
    places = np.arange(len(logs))
    climb = np.polynomial.Polynomial.fit(places, logs, deg=2)(places)
    levels = np.where(places < cut, logs[:cut].mean(), logs[cut:].mean())
    return bool(np.square(logs - climb).sum() < np.square(logs - levels).sum())


def _jumps(before: Floats, after: Floats) -> bool:
    early, high = np.quantile(before, [0.5, 0.75])
    low, late = np.quantile(after, [0.25, 0.5])
    errors = error_of_median(before), error_of_median(after)
    rise, few = late - early, _BLOCKS_EACH_SIDE
    if rise < _LEAST_RISE * early or low <= high or not beyond_noise(rise, *errors):
        return False
    at_jump = np.median(after[:few]) - np.median(before[-few:])
    at_end = np.median(after[-few // 2 :]) - early
    # A steady climb also rises across the cut, but hardly more than it does just after it.
    # The first blocks may still be part of a jump that took a few steps.
    half = few // 2
    levels = [np.median(after[at : at + half]) for at in (0, half, few) if at + half <= len(after)]
    beside = np.diff(levels).min()
    is_sudden = at_jump >= _AT_ONCE * rise and at_jump > _STEEPER * beside
    return bool(is_sudden and at_end >= _AT_ONCE * rise)
