"""Everything that a report says, before any of it is drawn."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from timepatch._analysis import caveats
from timepatch._analysis.blame import made_specific
from timepatch._analysis.breakdown import Breakdown, break_down
from timepatch._analysis.calls import Calls
from timepatch._analysis.condense import condense
from timepatch._analysis.ending import abrupt_end
from timepatch._analysis.findings import Finding
from timepatch._analysis.loops import Loop, find_loops
from timepatch._analysis.memory import MemoryUse, memory_use
from timepatch._analysis.phases import Phases, run_phases
from timepatch._analysis.ranks import RankSummary, find_straggler, side_by_side
from timepatch._analysis.rates import Rates
from timepatch._analysis.rules import apply_rules
from timepatch._analysis.rules.lines import MUCH_OF_A_STEP
from timepatch._analysis.rules.memory_facts import death
from timepatch._analysis.rules.memory_spike import fatal_spike
from timepatch._analysis.rules.rule import Context, RuleResult
from timepatch._analysis.tree import Node, grow
from timepatch._analysis.units import count, percent, seconds
from timepatch._analysis.verdict import bottleneck, verdict
from timepatch._analysis.wording import in_loop
from timepatch._tables.arrays import ratio, total
from timepatch._tables.schema import Recording

_MOST_LOOPS = 4  # that are broken down; more would not fit a screen
_WORTH_EXAMINING = 0.1  # of all step time; a shorter loop's findings would only distract
_MOST_OF_THE_TIME = 0.5  # of all step time; such a loop's cause may open the verdict
# Where loading is the bottleneck, this many of its calls keep their rows, from this share of it.
_MOST_PARTS, _PART_OF_LOADING = 5, 0.05
_AROUND_THE_LOOP = 0.1  # a call with more than this share of its time inside steps encloses them


@dataclass(frozen=True)
class Diagnosis:
    """The conclusions about one recording, from which every form of the report is drawn."""

    verdict: str
    bottleneck: str | None
    breakdowns: tuple[Breakdown, ...]  # of one rank; the one that the verdict is about is first
    other_loops: int  # too many and too short to be broken down
    outside: tuple[Node, ...]  # that rank's calls in no step, in total seconds
    ranks: tuple[RankSummary, ...]  # of the first loop; empty with one rank
    findings: tuple[Finding, ...]  # by predicted saving
    caveats: tuple[str, ...]
    focus: tuple[str, ...] = ()  # the names and locations whose rows must not be folded away
    phases: Phases = field(default_factory=Phases)  # of that rank's whole run
    memory: dict[str, MemoryUse] = field(default_factory=dict)  # likewise, by place
    rates: Rates | None = None  # of the first loop, where FLOPs were counted


def diagnose(recording: Recording) -> Diagnosis:
    found, ending = _diagnose(recording), abrupt_end(recording)
    return replace(found, verdict=f"{ending} {found.verdict}") if ending else found


def _diagnose(recording: Recording) -> Diagnosis:
    every_loop = find_loops(recording)
    if not every_loop:
        return _without_steps(recording)
    first = every_loop[0]
    ranks = [loop for loop in every_loop if (loop.leader, loop.mode) == (first.leader, first.mode)]
    straggler = find_straggler(ranks)
    main = straggler.loop if straggler else min(ranks, key=lambda loop: loop.rank)
    loops = [main, *(loop for loop in every_loop if loop.rank == main.rank and loop is not main)]
    times = [total(loop.steps["duration"]) for loop in loops]
    shares = [ratio(time, sum(times)) for time in times]

    context = Context(main, straggler)
    results = _examine(context, is_main_loop=True)
    findings = [_for_whole_run(result, main, shares[0]) for result in results]
    opening = verdict(main, shares[0], results)
    elsewhere = list(_of_other_loops(loops[1:_MOST_LOOPS], shares[1:_MOST_LOOPS]))
    findings += [finding for finding, _ in elsewhere]
    findings.sort(key=_importance, reverse=True)
    for finding, headline in elsewhere:
        if finding is findings[0] and headline:
            opening = f"{headline} {opening}"
    doubts = [
        *caveats.about_loop(main, [result.finding.code for result in results]),
        *caveats.about_recording(recording, main.rank),
    ]
    slowest = bottleneck(context.predictor)
    return Diagnosis(
        verdict=opening,
        bottleneck=slowest,
        breakdowns=tuple(map(break_down, loops[:_MOST_LOOPS])),
        other_loops=len(loops[_MOST_LOOPS:]),
        outside=_outside(recording, main.rank),
        ranks=side_by_side(ranks, straggler) if len(ranks) > 1 else (),
        findings=tuple(findings),
        caveats=tuple(doubts),
        focus=_focus(main, slowest, [result.finding for result in results]),
        phases=run_phases(recording, main.rank),
        memory=memory_use(recording, main.rank),
        rates=context.rates,
    )


def _focus(loop: Loop, slowest: str | None, findings: Sequence[Finding]) -> tuple[str, ...]:
    steady = [finding for finding in findings if finding.code != "warm_up"]
    keys = [slowest, *(key for one in steady for key in (one.name, one.location))]
    loading = loop.costs(loop.loading & ~loop.calls.in_stage("wait"))
    if slowest in loading:
        least = _PART_OF_LOADING * sum(loading.values())
        keys += [name for name, cost in loading.items() if cost >= least][:_MOST_PARTS]
    return tuple(dict.fromkeys(filter(None, keys)))


def _examine(context: Context, *, is_main_loop: bool) -> list[RuleResult]:
    found = apply_rules(context, is_main_loop=is_main_loop)
    results = [made_specific(result, context.loop) for result in found]
    # Another finding about the same line says why it is slow, which is more to go on.
    explained = {one.finding.location for one in results if one.finding.code != "slow_line"}
    return [
        one
        for one in results
        if one.finding.code != "slow_line" or one.finding.location not in explained
    ]


def _of_other_loops(
    loops: Sequence[Loop], shares: Sequence[float]
) -> Iterator[tuple[Finding, str | None]]:
    """Each finding, with a headline if its loop takes most of the time."""
    for loop, share in zip(loops, shares, strict=True):
        if share >= _WORTH_EXAMINING:
            for result in _examine(Context(loop), is_main_loop=False):
                finding = _for_whole_run(result, loop, share)
                if finding.code == "slow_line" and result.share_explained * share < MUCH_OF_A_STEP:
                    continue  # a short loop's bookkeeping is a large share of little
                where, headline = in_loop(loop.loader, loop.mode), None
                if result.headline and share > _MOST_OF_THE_TIME:
                    headline = f"{where} ({percent(share)} of all step time): {result.headline}"
                yield replace(finding, message=f"{where}: {finding.message}"), headline


def _for_whole_run(result: RuleResult, loop: Loop, share_of_run: float) -> Finding:
    """Say which loop it is about, and give its saving as a share of all the loops' time."""
    finding = result.finding
    return replace(
        finding,
        saving=None if finding.saving is None else max(finding.saving, 0.0) * share_of_run,
        evidence={"rank": loop.rank, "loader": loop.loader, **finding.evidence},
    )


def _importance(finding: Finding) -> tuple[bool, bool, float]:
    """First what ended the run, or the straggler that the rest is about; then by saving."""
    leads = finding.code == "rank_straggler" or bool(finding.evidence.get("out_of_memory"))
    return leads, finding.saving is not None, finding.saving or 0.0


def _stepless(recording: Recording, rank: int) -> Calls:
    table = condense(recording).calls
    stepless = np.isnan(table["step"]) & (table["consumed"] != 0)
    return Calls(table.take(stepless & table.in_rank(rank)))


def _total_times(calls: Calls) -> tuple[Node, ...]:
    return grow(calls, calls.table["self_time"], np.ones(len(calls), dtype=bool))


def _outside(recording: Recording, rank: int) -> tuple[Node, ...]:
    calls = _stepless(recording, rank)
    around = calls.table["duration"] - calls.table["self_time"]
    around -= np.bincount(calls.parent + 1, calls.table["duration"], len(calls) + 1)[1:]
    # A call around the loop is no time outside it.
    return _total_times(
        Calls(calls.table.take(around <= _AROUND_THE_LOOP * calls.table["duration"]))
    )


def _without_steps(recording: Recording) -> Diagnosis:
    calls = Calls(condense(recording).calls)
    everything = np.ones(len(calls), dtype=bool)
    name, cost = next(iter(calls.by_name(calls.cost, everything).items()), (None, 0.0))
    if name is None:
        name = calls.names[calls.name[0]] if len(calls) else None
    if name is None:
        sentence = "Nothing was recorded: no timed call has finished."
    else:
        often = count(total(calls.count[calls.named(name)]), "call")
        most = " the most time," if not calls.named(name).all() else ""
        sentence = f"{name} took{most} {seconds(cost)} in {often}."
    rank = recording.environment.get("rank") or 0
    doubts = tuple(caveats.about_recording(recording, rank))
    findings: tuple[Finding, ...] = ()
    if died := death(recording, rank):
        sentence, findings = " ".join(died.sentences), (fatal_spike(died).finding,)
    return Diagnosis(sentence, name, (), 0, _total_times(calls), (), findings, doubts)
