"""Sort a snapshot by process, and find out which sites are datasets and which loaders count."""

from __future__ import annotations

import numpy as np

from timepatch._recording.rows import CHILD_SITES, Block, Pass, Snapshot
from timepatch._tables.arrays import Integers
from timepatch._tables.labels import as_label
from timepatch._tables.notes import Notes
from timepatch._tables.processes import STAGE, Process


class Run:
    """Everything in a snapshot. The recorder's own process comes first."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        senders: dict[tuple[int, int], list[Block]] = {(snapshot.pid, 0): []}
        for block in snapshot.blocks:
            born = 0 if block.pid == snapshot.pid else block.born
            senders.setdefault((block.pid, born), []).append(block)
        notes = {sender: Notes(blocks) for sender, blocks in senders.items()}
        keys = sorted({one.key for each in notes.values() for one in each.passes})
        self.pass_keys = np.array(keys, np.int64)
        self.sites = list(snapshot.sites)
        self.pids: dict[Process, int] = {}
        self._first_own: dict[Process, int] = {}
        for (pid, born), blocks in senders.items():
            times = snapshot.device_times if pid == snapshot.pid else b""
            process = Process(blocks, notes[pid, born], snapshot.sites, self.pass_keys, times)
            self.pids[process], self._first_own[process] = pid, len(self.sites)
            self.sites += process.own_sites
        self.processes = list(self.pids)
        self.main = self.processes[0]

        passes = {
            one.key: one._replace(loader=int(self.site_of(process, np.array(one.loader))))
            for process in self.processes
            for one in process.notes.passes
        }
        self.passes: dict[int, Pass] = passes
        self.pass_loaders = np.array([passes[key].loader for key in keys], np.int64)
        self.pass_epochs = np.array([passes[key].epoch for key in keys], np.int64)
        self.stages = np.array([STAGE[site.stage] for site in self.sites], np.int64)
        # Those that were asked for, and those in which something timed ran.
        self.loaders = set(snapshot.watched)
        for process in self.processes:
            self.stages[self.site_of(process, process.datasets())] = STAGE["dataset"]
            self.loaders.update(self.pass_loaders[process.passes_used()].tolist())
        self.pass_counts = np.isin(self.pass_loaders, list(self.loaders))

        named = [self.sites[site].loader for site in self.pass_loaders]
        self.pass_names = [as_label(name or "") for name in named]

    def site_of(self, process: Process, numbers: Integers) -> Integers:
        """Where the sites that a process's rows name are in `sites`."""
        own = numbers - CHILD_SITES + self._first_own[process]
        return np.where(numbers >= CHILD_SITES, own, numbers)
