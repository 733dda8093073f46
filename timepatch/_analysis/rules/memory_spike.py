"""The finding `memory_spike`: one line needs far more memory than any other, or than there was.

A line must raise memory by 45 MB or more, as measured and not estimated, and either by a broadcast
or by three times what any other line does, giving most of it back before it ends: a forward pass
that keeps its activations is no spike. The layer is named if the peak fell inside one.
"""

from __future__ import annotations

import numpy as np

from timepatch._analysis.events import noted
from timepatch._analysis.findings import Finding
from timepatch._analysis.lines import LineCost, Spike, line_spikes
from timepatch._analysis.loops import Loop
from timepatch._analysis.rules.memory_facts import (
    Death,
    broadcast_at,
    broadcast_in_words,
    death,
    limit_of,
    memory_name,
)
from timepatch._analysis.rules.memory_growth import memory_growth
from timepatch._analysis.rules.rule import Context, Evidence, Explanation, Role
from timepatch._analysis.units import percent, size
from timepatch._analysis.wording import file_name, line_name, quoted
from timepatch._recording.memory import LARGE, MEMORY_PEAK
from timepatch._tables.arrays import median

_FAR_MORE = 3  # times any other line's rise
_ALIKE = 0.7  # a line that calls the guilty one shows this much of its rise, or more
_BACKWARD_NEEDS = 5  # times a broadcast's own rise, at most, for its gradients
_OF_THE_PROCESS = 0.25  # what a rise inside timed calls must come to; they all need some room
_OF_THE_LIMIT = 0.25  # a spike of this share leads the verdict, as one that doubles memory does


def memory_spike(context: Context) -> Explanation | None:
    loop = context.loop
    if died := death(loop.recording, loop.rank):
        growth = memory_growth(context)
        is_explained = growth and growth.finding.evidence.get("out_of_memory")
        return None if is_explained else fatal_spike(died)
    spikes = line_spikes(loop)
    for on_device in (True, False):
        if result := _largest(loop, [one for one in spikes if one.on_device == on_device]):
            return result
    return None


def fatal_spike(died: Death) -> Explanation:
    headline = " ".join(died.sentences)
    name = file_name(died.location) if died.location else "memory"
    message = f"{headline} {_advice(died.evidence['result_shape'] is not None)}"
    evidence = {"size": died.evidence["asked"], **died.evidence}
    finding = Finding("memory_spike", name, message, None, died.location, evidence)
    return Explanation(finding, headline, role=Role.LEADS)


def _largest(loop: Loop, spikes: list[Spike]) -> Explanation | None:
    most = max((one.rise for one in spikes), default=0)
    if most < LARGE:
        return None
    large = [one for one in spikes if one.rise >= most / _BACKWARD_NEEDS]
    shapes = {one: broadcast_at(loop.recording, loop.rank, one.line.location) for one in large}
    alike = [one for one in large if one.rise >= _ALIKE * most or shapes[one]["result_shape"]]
    # The innermost of them, since its callers show its rise in the steps that don't follow it.
    spike = max(
        alike, key=lambda one: (bool(shapes[one]["result_shape"]), not one.in_calls, one.rise)
    )
    is_broadcast = shapes[spike]["result_shape"] is not None
    others = [
        one
        for one in spikes
        if one is not spike and (one not in alike or one.is_kept or _ALIKE * one.rise > spike.rise)
    ]
    rest = max((one.rise for one in others if one.line.location != spike.line.location), default=0)
    level = median(loop.steps["device_memory" if spike.on_device else "memory"])
    if not is_broadcast:
        is_ordinary = spike.in_calls and (
            loop.mode != "train" or spike.rise < _OF_THE_PROCESS * level
        )
        if is_ordinary or spike.is_kept or spike.only_at_first or spike.rise < _FAR_MORE * rest:
            return None
    limit, whose = limit_of(loop.environment, on_device=spike.on_device)
    seen = Evidence(
        size=spike.rise,
        on_device=spike.on_device,
        next_largest=rest,
        limit=limit,
        layer=_layer_at_peak(loop, spike.line) if spike.in_calls else None,
        out_of_memory=False,
        **shapes[spike],
    )
    brief = "" if spike.is_kept else " for a moment"
    where = f", in {seen.layer}" if seen.layer else ""
    sentences = [
        f"{memory_name(spike.on_device).capitalize()} rises by {size(seen.size)}{brief} at "
        f"{quoted(spike.line)}{where}.",
        *broadcast_in_words(vars(seen)),
    ]
    if limit and seen.size >= _OF_THE_LIMIT * limit:
        sentences.append(f"That is {percent(seen.size / limit)} of the {whose}'s {size(limit)}.")
    headline = " ".join([*sentences, _advice(is_broadcast)])
    name = seen.layer or line_name(spike.line)
    finding = Finding("memory_spike", name, headline, None, spike.line.location, vars(seen))
    large_enough = min(np.nan_to_num(level, nan=np.inf), _OF_THE_LIMIT * (limit or np.inf))
    leads = is_broadcast or seen.size >= large_enough
    return Explanation(finding, headline, role=Role.LEADS if leads else Role.REMARK)


def _advice(is_broadcast: bool) -> str:
    if is_broadcast:
        return "Give both the same shape, or if every pair is meant, work in chunks."
    return "To lower the peak, try working on less at a time."


def _layer_at_peak(loop: Loop, line: LineCost) -> str | None:
    """The innermost layer whose forward ran when the line's memory was highest."""
    peaks = noted(loop.events(MEMORY_PEAK))
    own = [one for one in peaks if one.location == line.location and not one.in_worker]
    if not own:
        return None
    time, found = max(own, key=lambda one: one.facts["rise"]).start, None
    for calls in loop.recording.call_slices():
        running = (calls["start"] <= time) & (calls["start"] + calls["duration"] >= time)
        is_layer = (calls["stage"] == "forward") & (calls["rank"] == loop.rank)
        names = calls["name"][running & is_layer & calls["worker"].isna()]
        found = str(names.iloc[-1]) if len(names) else found
    return found
