"""The folder of a long run that never ran, whose samples turn slow to read at some step."""

import made_up
import numpy as np
import pandas as pd
from made_up import MS

from timepatch._storage import folder
from timepatch._storage.folder_writer import FolderWriter
from timepatch._storage.parts import SCHEMAS, as_part
from timepatch._tables.schema import conform

_PATTERN = 50  # steps, of which one is detailed


def _pattern(read):
    recording = made_up.job(steps=_PATTERN, read=read, transforms={}, noise=0.05, batch_size=2)
    return made_up.thinned(recording, [7])


def write_long_run(path, steps, slow_from, part_steps=5000):
    """Yields after each write. Both numbers of steps are multiples of 50."""
    quick, slow = _pattern(0.25 * MS), _pattern(6 * MS)
    directory = folder.claim(path, 30.0, folder.launch(0, 1, 0))
    writer, environment = FolderWriter(directory), quick.environment | {"monitor": {}}
    for first in range(0, steps, part_steps):
        starts = np.arange(first, first + part_steps, _PATTERN)
        halves = ((quick, starts[starts < slow_from]), (slow, starts[starts >= slow_from]))
        tables = {
            name: conform(pd.concat([_repeated(*half, name) for half in halves]), SCHEMAS[name])
            for name in ("calls", "batches", "steps")
        }
        writer.add(as_part(tables))
        writer.tidy()
        writer.publish({}, {"environment": environment, "steps": first + part_steps})
        yield
    folder.mark_ended(directory, folder.FINISHED)


def _repeated(recording, starts, name):
    table = getattr(recording, name)
    shift = np.repeat(starts, len(table))
    table = table.iloc[np.tile(np.arange(len(table)), len(starts))].reset_index(drop=True)
    per_step = {"step": 1, "batch": 1, "id": 100, "parent": 100}
    per_step |= dict.fromkeys(("start", "fetch_start", "wait_start"), 0.05)
    return table.assign(**{c: table[c] + shift * by for c, by in per_step.items() if c in table})
