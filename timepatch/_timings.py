"""A finished recording, and every question that can be asked of one.

Imports are deferred: a process that only records must not pay for pandas.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

    from timepatch._tables.schema import Recording


class Timings:
    """A finished recording. Times are in seconds; what was not measured is missing."""

    def __init__(self, recording: Recording) -> None:
        self._finished = recording

    def _recording(self) -> Recording:
        return self._finished

    @property
    def environment(self) -> dict[str, Any]:
        """Versions, cores, thread pools, devices and each loader's settings."""
        return copy.deepcopy(self._recording().environment)

    def to_dataframe(self) -> pd.DataFrame:
        """A row per timed call."""
        return self._recording().calls.copy()

    def summary(self) -> pd.DataFrame:
        """A row per rank, loader, process kind, stage and name, without unconsumed work."""
        from timepatch._analysis.summary import summarise

        return summarise(self._recording())

    def batches(self) -> pd.DataFrame:
        """A row per batch loaded, whether or not the loop consumed it."""
        from timepatch._tables.schema import PUBLIC_BATCHES

        return self._recording().batches[list(PUBLIC_BATCHES)].copy()

    def steps(self) -> pd.DataFrame:
        """A row per step. The stage columns and `other` add up to `duration`."""
        from timepatch._tables.schema import PUBLIC_STEPS

        return self._recording().steps[list(PUBLIC_STEPS)].copy()
