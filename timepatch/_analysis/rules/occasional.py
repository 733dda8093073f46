"""What the rules about collections and compilations share."""

from __future__ import annotations

import pandas as pd

from timepatch._analysis.loops import Loop
from timepatch._analysis.rules.rule import Context
from timepatch._analysis.rules.stalls import periodic_stall


def in_steps(loop: Loop, kind: str) -> pd.DataFrame:
    """The events of one kind that happened in this loop's steps."""
    events = loop.events(kind)
    return events[events["step"].isin(loop.steps.codes("step"))]


def stall_in(context: Context, stage: str) -> tuple[str, ...]:
    """The code of the periodic stall, to be replaced, if that stall is a call of this stage."""
    calls, stall = context.loop.calls, periodic_stall(context)
    if stall and (calls.named(stall.finding.name) & calls.in_stage(stage)).any():
        return (stall.finding.code,)
    return ()
