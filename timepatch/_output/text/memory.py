"""The sentences about memory, in a report and in a comparison."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from timepatch._analysis.memory import PARTS, MemoryUse
from timepatch._analysis.thresholds import MOSTLY
from timepatch._analysis.units import listed, size

_WORTH_DIVIDING = 0.01  # of the peak; parts that add up to less say nothing about it
# Peaks that differ by less than this share, or this many bytes, differ between any two runs.
_LEAST_CHANGE, _LEAST_BYTES = 0.1, 30_000_000


def of_run(places: Mapping[str, MemoryUse]) -> Iterator[str]:
    """One paragraph, or none where nothing was measured."""
    sentences = [_of_place(_title(place, len(places)), use) for place, use in places.items()]
    workers = [use.largest_worker for use in places.values() if use.largest_worker is not None]
    sentences += [f"A worker has up to {size(most)} of its own." for most in workers]
    if sentences:
        yield " ".join(sentences)


def of_change(before: Mapping[str, MemoryUse], after: Mapping[str, MemoryUse]) -> Iterator[str]:
    """A sentence for each peak that has clearly moved, and that both runs measured."""
    for place in (place for place in before if place in after):
        old, new = before[place], after[place]
        if _differ(old.peak, new.peak):
            title = _title(place, len(before))
            yield f"{title} peaked at {_both(old.peak, new.peak)}.{_changed_part(old, new)}"
        workers = old.largest_worker, new.largest_worker
        if workers[0] is not None and workers[1] is not None and _differ(workers[0], workers[1]):
            yield f"A worker's own memory peaked at {_both(workers[0], workers[1])}."


def _title(place: str, places: int) -> str:
    return "Memory" if place == "host" and places == 1 else f"{place.capitalize()} memory"


def _of_place(title: str, use: MemoryUse) -> str:
    sentence = f"{title}: peak {size(use.peak)}" + (f" of {size(use.limit)}" if use.limit else "")
    if sum(use.parts.values()) <= _WORTH_DIVIDING * use.peak:
        return f"{sentence}."
    parts = [f"{_in_words(part)} {size(held)}" for part, held in use.parts.items() if held]
    if use.rest is None:
        return f"{sentence} ({listed(parts)}, though never all at once)."
    return f"{sentence} ({', '.join(parts)}, the rest {size(use.rest)})."


def _changed_part(old: MemoryUse, new: MemoryUse) -> str:
    shares = {
        part: (new.parts[part] - old.parts[part]) / (new.peak - old.peak)
        for part in PARTS
        if part in old.parts and part in new.parts
    }
    part = max(shares, key=shares.__getitem__, default=None)
    if part is None or shares[part] < MOSTLY:
        return ""
    return f" {_in_words(part).capitalize()} took {_both(old.parts[part], new.parts[part])}."


def _differ(old: int, new: int) -> bool:
    return abs(new - old) >= max(_LEAST_CHANGE * min(old, new), _LEAST_BYTES)


def _both(old: int, new: int) -> str:
    return f"{size(old)} before and {size(new)} after"


def _in_words(part: str) -> str:
    return part.replace("_", " ")
