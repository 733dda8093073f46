"""What the rules about memory share: its limit, its events, and how they are put into words."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from timepatch._analysis.events import events_of, noted
from timepatch._analysis.units import listed, size
from timepatch._analysis.wording import file_name
from timepatch._recording.memory import BROADCAST, OUT_OF_MEMORY
from timepatch._tables.schema import Recording


def limit_of(environment: Mapping[str, Any], *, on_device: bool) -> tuple[int | None, str]:
    """In bytes, and whose it is."""
    limits = environment.get("memory_limit") or {}
    if on_device:
        return limits.get("device"), "accelerator"
    return limits.get("host"), limits.get("host_source") or "machine"


def memory_name(on_device: bool) -> str:
    return "the accelerator's memory" if on_device else "memory"


def broadcast_at(recording: Recording, rank: int, location: str | None) -> dict[str, str | None]:
    """As evidence: the shapes of the operands and of the result, or None for each."""
    broadcasts = noted(events_of(recording, rank, BROADCAST))
    found = [one.facts for one in broadcasts if one.location == location]
    return {
        f"{part}_shape": str(tuple(found[-1][part])) if found else None
        for part in ("left", "right", "result")
    }


def broadcast_in_words(shapes: Mapping[str, Any]) -> list[str]:
    """A sentence, or none."""
    if shapes["result_shape"] is None:
        return []
    operands = f"{shapes['left_shape']} and {shapes['right_shape']}"
    return [f"It broadcasts shapes {operands} into {shapes['result_shape']}."]


class Death(NamedTuple):
    """How a program ran out of memory."""

    location: str | None
    evidence: dict[str, Any]
    sentences: Sequence[str]


def death(recording: Recording, rank: int) -> Death | None:
    if not (events := noted(events_of(recording, rank, OUT_OF_MEMORY))):
        return None
    location, facts = events[-1].location, events[-1].facts
    shapes = broadcast_at(recording, rank, location)
    holders = listed([f"`{name}` ({size(held)})" for name, held in facts["holders"].items()])
    asked = f"{size(facts['asked'])} more" if facts["asked"] else "more"
    asker = file_name(location) if location else "it"
    memory = memory_name(facts["on_device"])
    sentences = [f"The program ran out of {memory} when {asker} asked for {asked}."]
    sentences += broadcast_in_words(shapes)
    if facts["in_use"]:
        sentences.append(f"It held {size(facts['in_use'])} by then.")
    if holders:
        sentences.append(f"Its largest variables: {holders}.")
    evidence = {
        "out_of_memory": True,
        **{name: facts[name] for name in ("on_device", "asked", "in_use")},
        "holders": holders or None,
        **shapes,
    }
    return Death(location, evidence, sentences)
