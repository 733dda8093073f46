"""Where the loop and its workers were seen while no step came."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from timepatch._analysis.events import Noted, events_of, noted
from timepatch._analysis.thresholds import MOSTLY
from timepatch._recording.events import STALL, WAITS_FOR_WORKERS
from timepatch._tables.schema import Recording


class Sighting(NamedTuple):
    """One look at one process. The fields are those of the heartbeat's `Whereabouts`."""

    time: float  # the seconds that it stands for
    location: str | None = None
    worker: int | None = None
    silent: str | None = None
    doing: str | None = None
    code: str | None = None
    inside: str | None = None
    sample: str | None = None


def sightings(recording: Recording, rank: int, steps: Collection[float]) -> list[Sighting]:
    """Of whoever held these steps up: the workers while the loop waited for them, or the loop."""
    events, found = events_of(recording, rank, STALL), []
    for _, look in events[events["step"].isin(steps)].groupby("start"):
        seen = [*map(_sighting, noted(look))]
        loop = [one for one in seen if one.worker is None]
        workers = [one for one in seen if one.worker is not None]
        found += (
            workers if workers and any(one.doing == WAITS_FOR_WORKERS for one in loop) else loop
        )
    return found


def mostly_at(seen: Sequence[Sighting], stalled: float) -> Sighting | None:
    """The place that held most of a stall's seconds, with its sample if one sample did."""

    def commonest(among: Sequence[Sighting], key: Callable[[Sighting], object]) -> list[Sighting]:
        times: dict[object, float] = defaultdict(float)
        for one in among:
            times[key(one)] += one.time
        most = max(times, key=times.__getitem__, default=None)
        return [one for one in among if key(one) == most and times[most] >= MOSTLY * stalled]

    there = commonest(seen, lambda one: (one.worker, one.location, one.silent))
    if not there:
        return None
    alike = commonest(there, lambda one: one.sample)
    return alike[-1] if alike else there[-1]._replace(sample=None)


def _sighting(event: Noted) -> Sighting:
    known = {name: event.facts[name] for name in Sighting._fields if name in event.facts}
    return Sighting(event.duration, event.location, **known)
