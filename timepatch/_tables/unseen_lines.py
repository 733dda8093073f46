"""Share out the time in which lines were not followed, as it fell where they were."""

from __future__ import annotations

import numpy as np
import pandas as pd

from timepatch._recording.marks import NO_LINE, PLAIN, UNSEEN
from timepatch._tables.arrays import NONE, Columns, Flags, Integers, drained, groups, numbered, sums
from timepatch._tables.line_times import keep_rows, rows_of

# Unseen time beyond this many times the usual is a stall, which may have been in any line.
_STALL = 4
# Past this many estimates, lines with a small share get none, and keep only what was measured.
_MOST_ESTIMATES, _SMALL_SHARE = 1_000_000, 0.05


def with_estimates(times: Columns) -> Columns:
    """First beneath each call into a library, and then inside each timed call as a whole.

    `times` is used up.
    """
    is_unseen = times["state"] == UNSEEN
    is_whole_call = is_unseen & (times["line"] == NO_LINE) & (times["site"] != NONE)
    whole_calls = rows_of(times, is_whole_call)
    keep_rows(times, ~is_whole_call)
    times = _shared_out(times, times["state"] == UNSEEN, numbered(times["site"], times["beneath"]))
    is_unseen = np.arange(len(times["step"]) + len(whole_calls["step"])) >= len(times["step"])
    times = drained([times, whole_calls])
    return _shared_out(times, is_unseen, numbered(times["site"]))


def _by_step(steps: Integers, time: Integers) -> tuple[Integers, int]:
    """For each row, the time of all the rows of its step; and that of the usual step."""
    step, _ = pd.factorize(steps)
    spent = sums(step, time, step.max() + 1)
    return spent[step], int(np.sort(spent)[(len(spent) - 1) // 2])


def _shared_out(times: Columns, is_unseen: Flags, kind: Integers) -> Columns:
    """Unseen time stays with the line that made the call, unless its kind has been seen."""
    left, totals, estimates = times["time"].copy(), times["total"].copy(), []
    is_crowded = np.count_nonzero(is_unseen) * len(np.unique(times["line"])) > _MOST_ESTIMATES
    for rows in groups(kind).values():
        seen, unseen = rows[~is_unseen[rows]], rows[is_unseen[rows]]
        whole = times["time"][seen].sum()
        if not len(unseen) or not whole or not times["beneath"][seen].any():
            continue
        which, lines = pd.factorize(times["line"][seen])
        spent, usual = _by_step(times["step"][rows], times["time"][rows])
        # A stall that was followed has been charged to its line, and says nothing of other steps.
        is_typical = spent[~is_unseen[rows]] <= _STALL * usual
        shares = sums(which, times["time"][seen] * is_typical, len(lines))
        shares = shares / max(shares.sum(), 1)
        listed = (lines != NO_LINE) & (shares > _SMALL_SHARE * is_crowded)
        amounts = np.minimum(left[unseen], _STALL * usual)
        left[unseen] = totals[unseen] = 0  # a stall may have been in any line, so it is unexplained
        estimate = rows_of(times, np.repeat(unseen, np.count_nonzero(listed)))
        estimate["line"] = np.tile(lines[listed], len(unseen))
        estimate["time"] = np.outer(amounts, shares[listed]).ravel().astype(np.int64)
        estimate["total"] = estimate["time"] * (estimate["line"] != estimate["beneath"])
        estimate["runs"], estimate["state"] = 0 * estimate["runs"], 0 * estimate["state"] + PLAIN
        estimates.append(estimate)
    times |= {"time": left, "total": totals}
    return drained([times, *estimates])
