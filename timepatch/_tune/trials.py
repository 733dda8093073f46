"""What `tune` hands back."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from timepatch._analysis import units
from timepatch._analysis.caveats import busy_share
from timepatch._analysis.loops import find_loops
from timepatch._faults import contained
from timepatch._timings import Timings
from timepatch._tune.bench import UNSEEN_LOOP, Bench, described
from timepatch._tune.changes import Change, PastedLine, PersistentWorkers, in_order
from timepatch._tune.data_check.check import copying
from timepatch._tune.facts import Facts
from timepatch._tune.plan import UNCHANGED, Config
from timepatch._tune.results import Results
from timepatch._tune.samples import Samples, Speedup

if TYPE_CHECKING:
    import pandas as pd

_WIDTH = 100
_ONE_OFF = 1.0  # seconds; a shorter cost at the start is not worth a mention
_NOISY = 1.3  # the top of an interval over its bottom
_HURRIED = 1.3  # what a search needs, over what it was given
_HELPS = 1.1  # a speed-up that is worth pointing out, though it may not be chosen
_SURELY_HELPS = 1.02  # so is one whose interval begins here
_RAN_OUT = "The search ran out of time"
_CONDITION = (
    "Only if your loop changes nothing that the workers read (the dataset, as its set_epoch does, "
    "a transform or a global) and sets no seed between epochs"
)


class TriedChange(NamedTuple):
    """One change that was tried."""

    change: str
    step_time: float = math.nan
    speedup: float = math.nan
    low: float = math.nan
    high: float = math.nan
    results: str | None = None
    chosen: bool = False
    note: str = ""


class Trials:
    """The changes that `tune` tried. Printing it gives the lines to paste.

    `speedup` is of the chosen changes together, measured again; it is 1 if none was chosen.
    `baseline` is a recording of the unchanged job, or None if there was no time to make one.
    """

    def __init__(
        self, rows: list[TriedChange], speedup: float, baseline: Timings | None, conclusion: str
    ) -> None:
        self._rows, self._conclusion = rows, conclusion
        self.speedup, self.baseline = speedup, baseline

    def to_dataframe(self) -> pd.DataFrame:
        """A row per change tried, in the order they were tried."""
        import pandas as pd

        numbers = dict.fromkeys(("step_time", "speedup", "low", "high"), float)
        return pd.DataFrame(self._rows, columns=TriedChange._fields).astype(
            {**numbers, "chosen": bool}
        )

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, [_table(self._rows), self._conclusion]))


def summarise(
    bench: Bench,
    baseline: Timings | None,
    *,
    allow: str,
    last: Samples,
    claim: Speedup | None,
    holds: bool,
    conditional: Speedup | None,
    untried: list[Change],
    remarks: list[str],
    interrupted: bool,
) -> Trials:
    """`claim` is from the `last` runs, and `holds` says whether it is beyond noise.

    `conditional` is the claim for the bench's set of that name, if that is worth handing over.
    """
    tried = dict.fromkeys(change for config in bench.first for change in in_order(config))
    chosen = bench.best if holds else UNCHANGED
    rows = [_row(bench, change, chosen) for change in tried]
    parts = ["Stopped by Ctrl-C."] if interrupted else []
    held = _held_back(bench, rows, tried, explained=UNSEEN_LOOP if conditional else None)
    late = [one for config in bench.unfinished for one in config if not _was_timed(bench, one)]
    ran_out = bool(untried or late or _unchecked(bench, rows, tried)) and not interrupted
    if holds and claim is not None:
        parts.append(f"{_claimed(bench, chosen, claim, last)} Paste:")
    elif claim is not None:
        opening = "Nothing is chosen" if held or conditional else "Nothing helped beyond noise"
        parts.append(
            f"{_RAN_OUT if ran_out else opening}: {described(bench.best)} looked faster, but gave "
            f"{_range(claim)} when measured again."
        )
        if claim.high / claim.low > _NOISY:
            parts.append("The times varied a lot: try a quieter machine, or more seconds.")
    elif bench.best and bench.best not in bench.failures:
        opening = "Nothing is chosen" if interrupted else _RAN_OUT
        parts.append(f"{opening}: {described(bench.best)} looked best, but was not")
        parts.append("confirmed." if interrupted else "confirmed. Allow more seconds.")
    elif rows:
        usual = units.seconds(bench.samples.step_time(UNCHANGED))
        no_help = f"Nothing helped{' so far' * interrupted}"
        opening = "Nothing is chosen" if held or conditional else no_help
        parts.append(f"{_RAN_OUT if ran_out else opening}: a step takes {usual}.")
    elif not interrupted:
        has_run = UNCHANGED in bench.first and not untried
        parts.append("There was nothing to try." if has_run else f"{_RAN_OUT}: no trial fitted.")
    remarks = [*held, *_not_allowed(rows, allow), *remarks, *_if_busy(baseline, bench.facts)]
    for what, left in (
        ("Not tried", untried),
        ("Cut short", late),
        ("Faster, but not shown to give the same samples", _unchecked(bench, rows, tried)),
    ):
        if left:
            remarks.append(f"{what}, for lack of time: {', '.join(map(str, left))}.")
    if bench.needs() > _HURRIED * bench.seconds and not interrupted:
        remarks.append(f"A full search of this job needs about {bench.needs():,.0f} seconds.")
    paragraphs = [_wrapped(" ".join(parts)), _to_paste(chosen, bench.facts)]
    if conditional:
        offer = (
            f"With persistent workers it is {_claimed(bench, bench.conditional, conditional, last)}"
            f" That is not chosen, since {UNSEEN_LOOP}. {_CONDITION}, paste this"
            f"{' instead' if chosen else ''}:"
        )
        paragraphs += [_wrapped(offer), _to_paste(bench.conditional, bench.facts)]
    conclusion = "\n\n".join(filter(None, [*paragraphs, "\n".join(map(_wrapped, remarks))]))
    return Trials(rows, claim.value if holds and claim else 1.0, baseline, conclusion)


def _claimed(bench: Bench, config: Config, claim: Speedup, last: Samples) -> str:
    before, results = last.step_time(UNCHANGED), bench.results(config)
    gain = (
        f"{units.times(claim.value)} faster ({_range(claim)}) when measured again: "
        f"{units.seconds(before)} a step became {units.seconds(before / claim.value)}. "
        f"Results: {results.level}{f' ({results.note})' if results.note else ''}."
    )
    return " ".join([gain, *(f"It {cost}." for cost in _one_off(bench, config, UNCHANGED))])


def _without(bench: Bench, config: Config, change: Change) -> Config:
    return config - {change} if bench.samples.rounds(config - {change}) else UNCHANGED


def _shown_by(bench: Bench, change: Change) -> Config:
    """Its trial alone; or, if it had none, the least company that it was tried in."""

    def company(config: Config) -> tuple[bool, int, int]:
        is_unchecked = change == PersistentWorkers() and not bench.is_data_checked(config)
        return is_unchecked, len(config - _without(bench, config, change)), len(config)

    return min((config for config in bench.first if change in config), key=company)


def _was_timed(bench: Bench, change: Change) -> bool:
    return any(change in config and config not in bench.failures for config in bench.first)


def _helpful_workers(
    rows: list[TriedChange], tried: Iterable[Change]
) -> list[tuple[TriedChange, Change]]:
    """The changes to the workers that gained something and were not chosen, the best first."""
    pairs = zip(rows, tried, strict=True)
    helps = [(row, one) for row, one in pairs if row.speedup > _HELPS or row.low > _SURELY_HELPS]
    helps.sort(key=lambda pair: -pair[0].speedup)
    return [(row, one) for row, one in helps if copying([one]) and not row.chosen]


def _held_back(
    bench: Bench, rows: list[TriedChange], tried: Iterable[Change], explained: str | None
) -> list[str]:
    """A sentence for the best change of each slot that would help, but for its samples."""
    said: dict[str, str] = {}
    for row, change in _helpful_workers(rows, tried):
        if (objection := bench.objection(_shown_by(bench, change))) and objection != explained:
            text = f"{change} gave {units.times(row.speedup)}, but is held back: {objection}."
            said.setdefault(change.slot, text)
    return list(said.values())


def _unchecked(bench: Bench, rows: list[TriedChange], tried: Iterable[Change]) -> list[Change]:
    """Those that might have been chosen, had there been time to compare their samples."""
    helpful = [] if bench.best else [change for _, change in _helpful_workers(rows, tried)]
    return [one for one in helpful if not bench.is_data_checked(_shown_by(bench, one))]


def _row(bench: Bench, change: Change, chosen: Config) -> TriedChange:
    samples = bench.samples
    config = _shown_by(bench, change)
    rest, notes = _without(bench, config, change), []
    if others := config - {change}:
        notes.append(f"{'on top of' if rest else 'together with'} {described(others)}")
    if config in bench.failures:
        notes.insert(0, bench.failures[config])
        return TriedChange(str(change), chosen=change in chosen, note="; ".join(notes))
    gain, results = samples.speedup(config, rest), bench.shown_results(config, rest)
    if change in chosen and config != chosen and (besides := _without(bench, chosen, change)):
        notes.append(f"adds {units.times(samples.speedup(chosen, besides).value)}")
        notes[-1] += " to the others"
    notes += [*_one_off(bench, config, rest), results.note]
    step_time, note = samples.step_time(config), "; ".join(filter(None, notes))
    return TriedChange(str(change), step_time, *gain[:3], results.level, change in chosen, note)


def _one_off(bench: Bench, config: Config, rest: Config) -> list[str]:
    """What the changes cost once, and when that is paid back."""
    cost = 0.0
    for change in config - rest:
        if change.warms_up_slowly:  # its first trial is the one that paid
            cost += next(found.warm_up for one, found in bench.first.items() if change in one)
    if cost < _ONE_OFF:
        return []
    saved = bench.samples.step_time(rest) * (1 - 1 / bench.samples.speedup(config, rest).value)
    when = f"paid back at step {math.ceil(cost / saved):,}" if saved > 0 else "never paid back"
    return [f"costs {units.seconds(cost)} at the start, {when}"]


def _not_allowed(rows: list[TriedChange], allow: str) -> list[str]:
    return [
        f"{row.change} gave {units.times(row.speedup)}, and can be chosen if {row.results!r} is "
        "allowed."
        for row in rows
        if row.low > _HELPS and row.results and not Results(row.results).is_within(allow)
    ]


def _if_busy(baseline: Timings | None, facts: Facts) -> list[str]:
    """Queueing that the job's own threads and workers can't explain is other programs' doing."""
    wanted = facts.threads + (facts.loader.workers if facts.loader else 0)
    with contained("read the recording"):
        loops = find_loops(baseline._recording()) if baseline and wanted <= facts.cores else []
        if loops and (queued := busy_share(loops[0])):
            return [
                f"The unchanged job queued for a core {units.percent(queued)} of the time. If "
                "other programs kept the machine busy, tune again without them."
            ]
    return []


def _to_paste(chosen: Config, facts: Facts) -> str:
    merged: dict[object, PastedLine] = {}
    for line in (line for change in in_order(chosen) for line in change.lines(facts)):
        if earlier := merged.get(line.call):
            line = PastedLine(
                f"{earlier.code}, {line.code}", line.call, earlier.where or line.where
            )
        merged[line.call or line.code] = line
    texts = []
    for line in sorted(merged.values(), key=lambda line: not line.code.startswith("def ")):
        first, *more = (f"{line.call}(..., {line.code})" if line.call else line.code).split("\n")
        texts += [f"{first}  # {line.where}" if line.where else first, *more]
    return textwrap.indent("\n".join(texts), "    ")


def _table(rows: list[TriedChange]) -> str:
    heading = "change (* chosen)" if any(row.chosen for row in rows) else "change"
    cells = [("", heading, "step", "speed-up", "results")]
    for row in rows:
        is_timed = not math.isnan(row.speedup)
        step = units.seconds(row.step_time) if is_timed else "-"
        gain = f"{row.speedup:.2f}x ({_range(row)})" if is_timed else "-"
        cells.append(("*" if row.chosen else " ", row.change, step, gain, row.results or "-"))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for line, note in zip(cells, ["", *(row.note for row in rows)], strict=True):
        lines.append("  ".join(map(str.ljust, line, widths)).rstrip())
        lines += textwrap.wrap(note, _WIDTH, initial_indent=" " * 7, subsequent_indent=" " * 7)
    return "\n".join(lines) if rows else ""


def _range(gain: Speedup | TriedChange) -> str:
    return f"{gain.low:.2f} to {gain.high:.2f}"


def _wrapped(text: str) -> str:
    return textwrap.fill(text, _WIDTH, break_on_hyphens=False)
