"""What the user's own source lines cost in a step."""

from __future__ import annotations

import weakref
from dataclasses import asdict, dataclass, replace

import numpy as np
import pandas as pd

from timepatch._analysis.detail import Estimate, recorded_in_detail, steps_estimate
from timepatch._analysis.loops import UNTIMED, Loop, find_loops
from timepatch._analysis.thresholds import MOSTLY
from timepatch._tables.arrays import (
    NONE,
    Floats,
    Integers,
    Table,
    fitting,
    groups,
    known,
    mean,
    numbered,
    positions,
    sums,
    total,
)
from timepatch._tables.schema import LINES, PUBLIC_LINES, Recording, conform

_IDENTITY = ("file", "line", "function", "inside", "in_worker")
# Of a line's time, when our cost is taken out of it: that cost is known only to about this much.
_LEAST_LEFT = 0.2
_MOSTLY_CALLS = 1.5  # a line with this many times its own time in all is mainly there for its calls


@dataclass(frozen=True)
class LineCost:
    """One source line, as it ran in the loop or in one timed call."""

    file: str
    line: int
    function: str
    code: str | None
    inside: str | None  # the name of the timed call; None in the loop
    in_worker: bool
    library: str | None  # where most of its time goes
    per_step: float  # without timed calls, other lines and our own cost
    memory: int | None = None  # its largest rise
    memory_kept: float | None = None  # the mean of what was left of a rise when the line ended
    memory_on_device: bool = False  # whether those two are the accelerator's

    @property
    def location(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Spike:
    """A line's largest rise of memory that was measured, on the host or on the accelerator."""

    line: LineCost
    on_device: bool
    rise: int
    is_kept: bool  # whether most of it was still there when the line ended
    in_calls: bool  # whether most of the line's time went on timed calls or other lines
    only_at_first: bool  # whether the line ran on without it


def line_spikes(loop: Loop) -> list[Spike]:
    """Of the main process's lines."""
    lines, spikes = _lines_of(loop), []
    table = lines.rows
    for cost, own in zip(lines.costs, lines.rows_of, strict=True):
        is_measured = (table["memory_estimated"][own] == 0) & (not cost.in_worker)
        for on_device in (False, True):
            rows = own[is_measured & (table["memory_on_device"][own] == on_device)]
            if not len(rows):
                continue
            row = rows[np.argmax(table["memory"][rows])]
            half = table["memory"][row] / 2
            last_step = lines.step[own[table["memory"][own] >= half]].max()
            spike = Spike(
                cost,
                on_device,
                rise=int(table["memory"][row]),
                is_kept=bool(table["memory_kept"][row] > half),
                in_calls=bool(table["self_time"][row] < table["total_time"][row] / 2),
                # The accelerator shows a passing peak only when it sets a record.
                only_at_first=bool(last_step == 0 and not on_device),
            )
            spikes.append(spike)
    return spikes


def line_costs(loop: Loop) -> list[LineCost]:
    """Every line that was timed in the loop's steps, largest first."""
    return sorted(_lines_of(loop).costs, key=lambda cost: -cost.per_step)


def line_at(loop: Loop, location: str) -> LineCost | None:
    return next((one for one in line_costs(loop) if one.location == location), None)


def slowest_line(loop: Loop, inside: str | None = None) -> LineCost | None:
    """Of the lines in the timed call of this name, or else of the loop's own."""
    return next((one for one in line_costs(loop) if one.inside == inside and one.per_step), None)


def guilty_line(loop: Loop, name: str) -> LineCost | None:
    """The line that takes most of this name's own time, if one does."""
    if name == UNTIMED:
        line, whole = slowest_line(loop), loop.per_step(loop.untimed)
    else:
        line, whole = slowest_line(loop, name), loop.mean_of(loop.cost, loop.calls.named(name))
    return line if line and line.per_step > MOSTLY * whole > 0 else None


def line_times(
    loop: Loop, inside: str | None = None, *, inclusive: bool = False
) -> dict[LineCost, Floats]:
    """The loop's own lines, or those of one of its timed calls: seconds in each step.

    `inclusive` counts all that a line called.
    """
    lines, lengths = _lines_of(loop), loop.untimed
    if inside is not None:
        lengths = loop.of_calls(loop.self_time, loop.calls.named(inside))
    times = lines.rows["total_time" if inclusive else "self_time"]
    estimate = lines.estimate(loop.durations if inclusive else lengths)
    return {
        cost: estimate.values(sums(lines.step[rows], times[rows], len(loop.steps)))
        for cost, rows in zip(lines.costs, lines.rows_of, strict=True)
        if cost.inside == inside and (inside or not cost.in_worker)
    }


def calling_lines(loop: Loop) -> dict[tuple[str | None, str], dict[LineCost, float]]:
    """The lines that made each call, with their shares of its time.

    The key is the name of the timed call that it ran inside, if any, and its own name.
    """
    table = Table.of(loop.recording.lines).of_rank(loop.rank)
    is_steady = np.isin(table["step"], loop.steps["step"][loop.steady])
    table = table.take(is_steady & (table["in_worker"] != 1) & (table["called_time"] > 0))
    table = table.replace(**{name: table[name] for name in LINES})  # read once, not once a call
    found = {}
    for calls in map(table.take, groups(numbered(table["inside"], table["called"])).values()):
        found[calls.text("inside", 0), str(calls.text("called", 0))] = {
            _line_at(calls, own[0]): total(calls["called_time"][own]) / total(calls["called_time"])
            for own in groups(numbered(calls["file"], calls["line"])).values()
        }
    return found


def summarise_lines(recording: Recording) -> pd.DataFrame:
    loops = find_loops(recording) if len(recording.lines) else []
    rows = [
        {"rank": loop.rank, "loader": loop.name, **asdict(cost)}
        for loop in loops
        for cost in line_costs(loop)
    ]
    return conform(pd.DataFrame(rows), PUBLIC_LINES)


class _Lines:
    """A loop's rows of the lines table, grouped by line."""

    def __init__(self, loop: Loop) -> None:
        table = Table.of(loop.recording.lines)
        step = positions(loop.steps["step"], table["step"])
        own = (step != NONE) & (table["rank"] == loop.rank) & np.isnan(table["called"])
        self.rows, self.step = table.take(own), step[own]
        self.rows_of = list(groups(numbered(*(self.rows[name] for name in _IDENTITY))).values())
        counted = loop.steady.copy()
        if len(followed := self.step[self.rows["in_worker"] != 1]):
            # Following may have ended early, as when a debugger came.
            counted[followed.max() + 1 :] &= not _was_cut_short(loop)
        self._detailed, self._steady = recorded_in_detail(loop.recording, loop.steps), loop.steady
        self._after_rise = loop.after_rise
        shares = np.zeros(len(self.rows))
        for rows in groups(numbered(self.rows["inside"], self.rows["in_worker"])).values():
            shares[rows] = self._per_step(loop, rows, counted / max(int(counted.sum()), 1))
        self.costs = [self._cost(rows, float(shares[rows].sum())) for rows in self.rows_of]

    def estimate(self, lengths: Floats) -> Estimate:
        """For the steps in which no line was timed. The lines are a part of these lengths."""
        return steps_estimate(lengths, self._detailed, self._steady, self._after_rise)

    def _per_step(self, loop: Loop, rows: Integers, of_steps: Floats) -> Floats:
        """For each of these rows, which are all the lines of one timed call, or of none."""
        lines = self.rows.take(rows)
        inside, in_worker = lines.text("inside", 0), bool(lines["in_worker"][0] == 1)
        lengths = _time_around_lines(loop, inside, in_worker)
        estimate = self.estimate(lengths)
        weights = (estimate.weights(of_steps) * self._detailed)[self.step[rows]]
        times: Floats = np.nan_to_num(lines["self_time"]) * weights
        times /= loop.reported if in_worker else 1.0
        if inside is None and not in_worker:
            # What they have beyond the untimed time is our cost round the calls that they make.
            seen = loop.per_step(estimate.values(lengths * self._detailed))
            calling = lines["total_time"] > _MOSTLY_CALLS * lines["self_time"]
            left = fitting(total(times[calling]), seen - total(times[~calling]))
            times[calling] *= max(left, _LEAST_LEFT)
        if not self._detailed.all():  # all steps measure the whole, and only a few its lines
            times *= fitting(total(times), total(lengths * of_steps))
        return times

    def _cost(self, rows: Integers, per_step: float) -> LineCost:
        row, read = rows[0], rows[~np.isnan(self.rows["memory"][rows])]
        largest = read[np.argmax(self.rows["memory"][read])] if len(read) else None
        on_device = largest is not None and bool(self.rows["memory_on_device"][largest] == 1)
        alike = read[self.rows["memory_on_device"][read] == on_device]

        return replace(
            _line_at(self.rows, row),
            per_step=per_step,
            memory=None if largest is None else int(self.rows["memory"][largest]),
            memory_kept=known(mean(self.rows["memory_kept"][alike])),
            memory_on_device=on_device,
        )


def _line_at(rows: Table, row: int) -> LineCost:
    return LineCost(
        file=rows.text("file", row) or "",
        line=int(np.nan_to_num(rows["line"][row])),
        function=rows.text("function", row) or "",
        code=rows.text("code", row),
        inside=rows.text("inside", row),
        in_worker=bool(rows["in_worker"][row] == 1),
        library=rows.text("library", row),
        per_step=0.0,
    )


def _time_around_lines(loop: Loop, inside: str | None, in_worker: bool) -> Floats:
    """For each step, the time that the lines divide: their call's own, or what no call has."""
    if inside is None:
        fetching = loop.of_batches(loop.batches["fetch_time"]) / loop.reported
        return fetching if in_worker else loop.untimed
    where = loop.calls.in_worker if in_worker else ~loop.calls.in_worker
    return loop.of_calls(loop.self_time, where & loop.calls.named(inside))


def _was_cut_short(loop: Loop) -> bool:
    return not {"lines", "later lines"}.isdisjoint(loop.environment.get("not_measured") or ())


_worked_out: weakref.WeakKeyDictionary[Loop, _Lines] = weakref.WeakKeyDictionary()


def _lines_of(loop: Loop) -> _Lines:
    if loop not in _worked_out:
        _worked_out[loop] = _Lines(loop)
    return _worked_out[loop]
