"""The finding `memory_growth`: the host's or the accelerator's memory rises to the end of the run.

The first quarter of the steps is left to allocators that warm up. The rest is cut into six blocks,
whose lowest levels must keep rising at about the same pace, by 32 MB in all and by far more than
our own rows. A cache that is still filling when the run ends looks the same as a leak.

Free holes in glibc's heap often grow for a while, and then stop. So do Python's objects that no
variable holds, until the next full collection of garbage. Growth of those two kinds is reported
only once it has doubled the process.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from timepatch._analysis.events import Noted, noted
from timepatch._analysis.findings import Finding
from timepatch._analysis.lines import line_costs
from timepatch._analysis.loops import Loop
from timepatch._analysis.rules.memory_facts import death, limit_of, memory_name
from timepatch._analysis.rules.rule import Context, Evidence, Explanation, Role
from timepatch._analysis.thresholds import MOSTLY
from timepatch._analysis.units import seconds, size
from timepatch._analysis.wording import quoted_at
from timepatch._recording.memory import KEPT
from timepatch._tables.arrays import Floats, Integers

_WARMING_UP = 0.25  # of the steps
_BLOCKS, _LEAST_READINGS = 6, 16
_LEAST_GROWTH = 32e6  # bytes; a heap's fragments come to less
_LEAST_SHARE = 0.02  # of the memory in use, likewise
_BEYOND_OUR_OWN = 4  # times the growth of our rows, which the allocator pads
_A_RISE = 0.3  # of the mean pace, from block to block
_KEEPS_PACE = 0.6  # the later blocks' pace, as a share of the earlier ones'
_TAIL, _SHORTEST_TAIL = 0.05, 6  # the last steps, in which it may have levelled off
_NEARLY_ALWAYS = 0.1  # a quantile of what stretches as long as the tail have gained
_EXPLAINS = 0.5  # of the growth
_NEARLY_ALL = 0.75  # of the growth
_A_PART = 0.1  # of the growth, in new items; compiled objects, such as images, hide their size
_MANY_OBJECTS = 300  # in a step; our own notes are far fewer
_SOON = 24 * 3600  # seconds; a job may well be meant to run so long


class _Growth(NamedTuple):
    """A steady rise of memory, in bytes, and where it had got to."""

    on_device: bool
    per_step: float
    last_step: float
    last_level: float
    headroom: float  # how far a step's peak lies above its level
    holder: Noted | None
    in_holes: bool
    in_garbage: bool


def memory_growth(context: Context) -> Explanation | None:
    found = _growth(context.loop, on_device=True) or _growth(context.loop, on_device=False)
    return found and _describe(context.loop, found)


def _growth(loop: Loop, *, on_device: bool) -> _Growth | None:
    prefix = "device_" * on_device
    read = np.flatnonzero(~np.isnan(loop.steps[f"{prefix}memory"]))
    if len(read) < _LEAST_READINGS:
        return None
    read = read[int(_WARMING_UP * len(read)) :]
    steps, levels = loop.steps["step"][read], loop.steps[f"{prefix}memory"][read]
    blocks = np.array_split(np.arange(len(read)), _BLOCKS)
    lows = np.array([levels[block].min() for block in blocks])
    starts = steps[[block[0] for block in blocks]]
    paces, grown = np.diff(lows) / np.diff(starts), lows[-1] - lows[0]
    pace = grown / (starts[-1] - starts[0])
    ours = 0.0 if on_device else _our_growth(loop)
    if grown < max(_LEAST_GROWTH, _LEAST_SHARE * lows[0]) or pace < _BEYOND_OUR_OWN * ours:
        return None
    is_steady = paces.min() >= _A_RISE * pace and paces[-2:].sum() >= _KEEPS_PACE * paces[:2].sum()
    if not is_steady or _has_levelled_off(levels):
        return None
    holder = _holder(loop, pace - ours)
    in_holes = not on_device and _is_in_holes(loop, read)
    in_garbage = not (on_device or holder or in_holes) and _gains_objects(loop, read)
    if (in_holes or in_garbage) and levels[-1] < 2 * lows[0]:
        return None
    headroom = float(np.median(np.nan_to_num(loop.steps[f"{prefix}peak_memory"][read] - levels)))
    return _Growth(
        on_device, pace - ours, steps[-1], levels[-1], headroom, holder, in_holes, in_garbage
    )


def _gains_objects(loop: Loop, read: Integers) -> bool:
    """From one count to the next, in the usual case: a collection may have come between two."""
    counted = read[~np.isnan(loop.steps["python_objects"][read])]
    paces = np.diff(loop.steps["python_objects"][counted]) / np.diff(loop.steps["step"][counted])
    return bool(len(paces) and 2 * np.count_nonzero(paces >= _MANY_OBJECTS) >= len(paces))


def _is_in_holes(loop: Loop, read: Integers) -> bool:
    free, memory = loop.steps["free_in_heap"], loop.steps["memory"]
    both = read[~np.isnan(free[read])]
    if len(both) < 2:
        return False
    first, last = both[0], both[-1]
    return bool(free[last] - free[first] >= _NEARLY_ALL * (memory[last] - memory[first]))


def _our_growth(loop: Loop) -> float:
    weighed = np.flatnonzero(~np.isnan(loop.steps["own_memory"]))
    if not len(weighed):
        return 0.0
    last = weighed[-1]
    return float(
        loop.steps["own_memory"][last] / (loop.steps["step"][last] - loop.steps["step"][0] + 1)
    )


def _has_levelled_off(levels: Floats) -> bool:
    tail = max(int(_TAIL * len(levels)), _SHORTEST_TAIL)
    gains = levels[tail:] - levels[:-tail]
    usual = np.quantile(gains[: -tail // 2], _NEARLY_ALWAYS)
    return bool(usual > 0 and gains[-2:].max() < _NEARLY_ALWAYS * usual)


def _holder(loop: Loop, per_step: float) -> Noted | None:
    """The variable that holds most of the growth, else one that gathers graphs, or else items."""
    latest = {one.facts["name"]: one for one in noted(loop.events(KEPT))}.values()

    def likelihood(one: Noted) -> tuple[bool, float]:
        gain = one.facts["bytes_per_step"]
        return bool(one.facts.get("items_per_step")) and gain >= _EXPLAINS * per_step, gain

    largest = max((one for one in latest if _can_hold(one, per_step)), key=likelihood, default=None)
    share = largest.facts["bytes_per_step"] / per_step if largest else 0.0
    if largest and share >= _EXPLAINS:
        return largest
    with_graphs = next((one for one in latest if one.facts["graphs"]), None)
    return with_graphs or (
        largest if largest and largest.facts.get("items_per_step") and share >= _A_PART else None
    )


def _can_hold(variable: Noted, per_step: float) -> bool:
    """One that gains far more than memory does, and no items, has only met a larger batch."""
    facts = variable.facts
    return bool(facts.get("items_per_step") or _EXPLAINS * facts["bytes_per_step"] <= per_step)


def _allocating_line(loop: Loop, growth: _Growth) -> str | None:
    """The one line that keeps about as much as a step gains."""
    # What grows only in some steps fills the memory that a step has freed, and the next step's
    # lines then seem to take it.
    items = growth.holder and growth.holder.facts.get("items_per_step")
    if growth.in_holes or (items and items < MOSTLY):
        return None
    found = [
        line.location
        for line in line_costs(loop)
        if not line.in_worker
        and line.memory_on_device == growth.on_device
        and _EXPLAINS <= (line.memory_kept or 0) / growth.per_step <= 1 / _EXPLAINS
    ]
    return found[0] if len(set(found)) == 1 else None


def _describe(loop: Loop, growth: _Growth) -> Explanation:
    limit, whose = limit_of(loop.environment, on_device=growth.on_device)
    holder, died = growth.holder, death(loop.recording, loop.rank)
    died = died if died and died.evidence["on_device"] == growth.on_device else None
    left = limit and max(limit - growth.last_level - growth.headroom, 0) / growth.per_step
    seen = Evidence(
        growth_per_step=round(growth.per_step),
        on_device=growth.on_device,
        memory=int(growth.last_level),
        limit=limit,
        runs_out_at_step=None
        if left is None or died or growth.in_garbage
        else int(growth.last_step + left) + 1,
        **_about_holder(holder, growth.per_step),
        allocated_at=_allocating_line(loop, growth),
        fragmentation=growth.in_holes,
        garbage=growth.in_garbage,
    )
    location = (holder and holder.location) or seen.allocated_at
    memory = memory_name(growth.on_device).capitalize()
    sentences = [*(died.sentences if died else ())]
    at = f" at {quoted_at(loop, location)}" if location else ""
    sentences.append(f"{memory} grows by {size(seen.growth_per_step)} a step{at}{_where(seen)}.")
    if limit and left is not None and not died and not seen.garbage:
        sentences.append(
            f"At this rate the {whose}'s {size(limit)} will be full at about step "
            f"{seen.runs_out_at_step:,}, in {seconds(left * loop.step_time)}."
        )
    sentences.append(_advice(seen))
    headline = " ".join(sentences)
    evidence = (died.evidence if died else {}) | vars(seen)
    finding = Finding("memory_growth", seen.kept_in or "memory", headline, None, location, evidence)
    leads = died or left is None or left * loop.step_time < _SOON
    return Explanation(finding, headline, role=Role.LEADS if leads else Role.REMARK)


def _about_holder(holder: Noted | None, per_step: float) -> dict[str, Any]:
    facts = holder.facts if holder else {}
    held, views = facts.get("bytes_per_step"), facts.get("views_per_step")
    return {
        "kept_in": facts.get("name"),
        "holder_type": facts.get("type"),
        "items_per_step": facts.get("items_per_step"),
        "item_type": facts.get("item_type"),
        "held_per_step": held and round(min(held, per_step)),
        "keeps_graphs": facts.get("graphs"),
        "views_per_step": views and round(views),
    }


def _where(seen: Evidence) -> str:
    if seen.keeps_graphs:
        return f": `{seen.kept_in}` keeps autograd graphs alive"
    if seen.fragmentation:
        return ", in free blocks of the heap that the allocator fails to reuse"
    if seen.garbage:
        return ", along with Python objects that no variable holds"
    if not seen.kept_in:
        return ""
    if seen.views_per_step is not None:
        return (
            f": `{seen.kept_in}` gains views of {size(seen.views_per_step)}, which keep whole "
            f"{'arrays' if seen.item_type == 'ndarray' else 'tensors'} of "
            f"{size(seen.held_per_step)} alive"
        )
    kind = f" ({seen.item_type})" if seen.item_type else ""
    items = f", in ever more items{kind}" if seen.items_per_step else ""
    is_part = seen.held_per_step < _EXPLAINS * seen.growth_per_step
    held = f"at least {size(seen.held_per_step)} of that" if is_part else "it"
    return f": the {seen.holder_type or 'variable'} `{seen.kept_in}` holds {held}{items}"


def _advice(seen: Evidence) -> str:
    if seen.keeps_graphs:
        return "Keep `.item()` or `.detach()` of the tensor instead."
    if seen.fragmentation:
        return "Small things that outlive their step can pin them: keep numbers, not tensors."
    if seen.garbage:
        return "If those are garbage, calling gc.collect() now and then will free them."
    if seen.views_per_step is not None:
        return f"Keep a `.{'copy' if seen.item_type == 'ndarray' else 'clone'}()` of each instead."
    if (seen.kept_in or "").endswith("Gcf.figs"):
        return "pyplot keeps every figure that is not closed: call plt.close(fig) on each."
    if seen.holder_type == "lru_cache":
        return "Unless that cache will fit, give it a smaller `maxsize`."
    return "Unless that is a cache which will fit, keep less from each step."
