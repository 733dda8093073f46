"""A job's own rhythm: steps that are longer by design, and so are no stalls."""

from __future__ import annotations

import numpy as np

from timepatch._analysis.generation import rows_trained_on
from timepatch._analysis.path import CriticalPath
from timepatch._analysis.thresholds import MOSTLY
from timepatch._recording.exchanges import GRADIENTS, SHARDED_GRADIENTS
from timepatch._recording.stages import RARE_STAGES
from timepatch._tables.arrays import Floats, Integers, groups, median, numbered


def without_rhythm(path: CriticalPath, times: Floats) -> tuple[Floats, Integers]:
    """Each step's time as if it were of the commonest phase, and a number for its phase.

    A step's phase is whether it generates what the job learns from, and how many updates it makes,
    as in accumulating gradients or a GAN. A checkpoint is never part of the rhythm.
    """
    loop, calls = path.loop, path.loop.calls
    generating = rows_trained_on(loop)
    generates = np.round(loop.of_calls(calls.count, generating)) > 0
    updates = np.round(loop.of_calls(calls.count, calls.in_stage("optimizer") & calls.in_loop))
    phase = numbered(generates, updates)
    steady = np.flatnonzero(loop.steady)
    steps_of = {number: steady[at] for number, at in groups(phase[steady]).items()}
    if len(steps_of) == 1 and not generates.any():
        return times, phase

    inside = calls.with_children(generating)
    in_generating = loop.of_calls(loop.self_time, inside, on_host=True)
    times = times - in_generating  # an episode's length varies
    rare = calls.in_stage(*RARE_STAGES) & calls.in_loop & ~inside
    regular = times - loop.of_calls(loop.self_time, rare, on_host=True)
    for_update = calls.named(GRADIENTS) | calls.named(SHARDED_GRADIENTS)  # as after `no_sync`
    computing = loop.of_calls(loop.cost, (path.computing_calls | for_update) & ~inside)
    plain = min(steps_of.values(), key=lambda steps: (generates[steps[0]], -len(steps)))
    for number, steps in steps_of.items():
        extra, computed = (median(one[steps]) - median(one[plain]) for one in (regular, computing))
        # Something slow may also run just when a further update does.
        is_by_design = generates[steps[0]] or abs(computed) >= MOSTLY * abs(extra)
        times = times - (phase == number) * (extra if is_by_design else computed)
    # Noise is judged against the length of a step, which must not shrink to its update alone.
    return times + median(in_generating[steady]), phase
