"""The finding that one step, or a few, took a large part of the run."""

from __future__ import annotations

import numpy as np

from timepatch._analysis.findings import Finding
from timepatch._analysis.generation import rows_trained_on
from timepatch._analysis.loops import Loop
from timepatch._analysis.rules.excess import Excess, find_excess
from timepatch._analysis.rules.rule import Context, Evidence, Explanation, Role
from timepatch._analysis.sightings import Sighting, mostly_at, sightings
from timepatch._analysis.thresholds import MOSTLY
from timepatch._analysis.units import listed, percent, seconds
from timepatch._analysis.wording import file_name, quoted_code
from timepatch._tables.arrays import Flags, Floats, median, positions, total

# A stall passes all three of these.
_SHORTEST = 1.0  # seconds; a busy machine causes shorter pauses
_TIMES_THE_USUAL = 10
_EACH_OF_THE_RUN = 0.02
_MOST_STALLS, _OF_THE_RUN = 5, 0.1  # of all together
_SHOWN_LIVE = 5.0  # seconds; `watch` has told of such a stall, so a smaller share will do
_STEPS_FOR_EACH = 8  # with fewer, long steps are not rare


def long_stall(context: Context) -> Explanation | None:
    path, loop = context.path, context.loop
    numbers, extras, usual = _find_stalls(loop)
    if not len(numbers):
        return None
    stalled = np.isin(loop.steps["step"], numbers)
    place = mostly_at(sightings(loop.recording, loop.rank, numbers[:1]), extras[0])
    excess = None  # unless the stalls are among the steps that a long run has kept
    if stalled.any():
        excess = find_excess(loop, stalled, loop.steady & ~stalled)
    if place is None and excess and excess.is_loading and loop.detailed[stalled].all():
        return None  # its samples were timed, so the rules on loading know more

    seen = Evidence(
        stalls=len(numbers),
        slowest_step=int(numbers[0]),
        longest_time=extras[0] + usual,
        median_time=usual,
        share=total(extras) / total(loop.all_steps["duration"]),
        worker=place and place.worker,
        sample=place and place.sample,
        inside=place and place.inside,
    )
    took = f"Step {seen.slowest_step:,} stalled for {seconds(extras[0])}"
    if seen.stalls > 1:
        steps = listed([f"{number:,.0f}" for number in np.sort(numbers)])
        took = f"Steps {steps} stalled for {seconds(total(extras))} in all"
    took += f", {percent(seen.share)} of the run, where a step usually takes {seconds(usual)}."
    when = f"In step {seen.slowest_step:,}" if seen.stalls > 1 else "Meanwhile"
    where = f"{when} {_in_words(place)}." if place else _from_timings(excess)
    fix = _remedy(loop, stalled, place, excess)

    name = excess.name if excess else path.loading.wait_name
    location = place.location if place else excess.location if excess else None
    saving = total(extras) / total(loop.durations[loop.steady]) if stalled.any() else None
    finding = Finding("long_stall", name, f"{took} {where} {fix}", saving, location, vars(seen))
    if excess is None:
        return Explanation(finding, f"{took} {where}", role=Role.LEADS)
    part = excess.part(path, loop.per_step((loop.durations - usual) * stalled))
    return Explanation(finding, f"{took} {where}", part)


def _find_stalls(loop: Loop) -> tuple[Floats, Floats, float]:
    """The numbers of the stalled steps and their extra time, longest first, and the usual step."""
    every, usual = loop.all_steps, median(loop.durations[loop.steady])
    row = positions(loop.steps["step"], every["step"])
    # Of a step that a long run has thinned, only the time as measured is known.
    took = np.where(row < 0, every["duration"], (loop.durations * loop.steady)[row])
    extra, whole = took - usual, total(every["duration"])
    generates = (every["generate"] > 0) & (took > 0) & rows_trained_on(loop).any()
    if generates.any():  # a step that begins a cycle is long by design
        extra = np.where(generates, took - median(took[generates]), extra)
    least = max(_SHORTEST, _TIMES_THE_USUAL * usual, _EACH_OF_THE_RUN * whole)
    rows = np.flatnonzero(extra >= least)
    is_rare = len(rows) <= min(_MOST_STALLS, len(every) / _STEPS_FOR_EACH)
    is_large = total(extra[rows]) >= _OF_THE_RUN * whole or np.any(extra[rows] >= _SHOWN_LIVE)
    if not (is_rare and is_large):
        rows = rows[:0]
    rows = rows[np.argsort(-extra[rows])]
    return every["step"][rows], extra[rows], usual


def _in_words(place: Sighting) -> str:
    who = "the loop" if place.worker is None else f"worker {place.worker}"
    if place.silent:
        return f"{who} gave no answer, as when it is suspended or a call into C holds the GIL"
    parts = [f"reading sample {place.sample}" if place.sample else place.doing]
    if place.location:
        parts += [f"at {file_name(place.location)}", place.code and quoted_code(place.code)]
    parts.append(place.inside and f"inside {place.inside}")
    return f"{who} was {', '.join(filter(None, parts)) or 'in no Python code'}"


def _from_timings(excess: Excess | None) -> str:
    if excess is None:
        return "Where that time went was not measured."
    return f"That time went by {excess.in_words}."


def _remedy(loop: Loop, stalled: Flags, place: Sighting | None, excess: Excess | None) -> str:
    if place and place.sample:
        return (
            "Load that sample alone, and mend or skip it, or give the read a timeout and a retry."
        )
    in_exchange = excess and excess.stage in ("backward", "communication")
    if (loop.environment.get("world_size") or 1) > 1 and in_exchange:
        return "Ranks wait for each other there: look for one that stalled or failed then."
    if place and place.location:
        # `loop.steps` would have an estimate where the CPU time was not read.
        read = loop.all_steps.take(np.isin(loop.all_steps["step"], loop.steps["step"][stalled]))
        if total(read["cpu_time"]) > MOSTLY * total(read["duration"]):
            return "That call computes: do its work before the loop or beside it."
        return "Give that call a timeout, or do its work before the loop or beside it."
    return "Look at what happened then, in the job or on its machine."
