"""Read a large job for its report: a few columns of every step, and then a few ranks in full."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from timepatch._storage import folder
from timepatch._storage.folder import ABRUPT, Rank
from timepatch._storage.folder_reader import read_run, read_steps, written_environment
from timepatch._storage.paths import GivenPath
from timepatch._tables import rank_grid
from timepatch._tables.excerpt import Excerpt
from timepatch._tables.rank_grid import RankGrid
from timepatch._tables.schema import TABLES, Recording

FEW_RANKS = 8  # are always read whole
# More are too, up to this many steps in all. Opening a rank costs as much as some of its steps.
_MOST_STEPS, _STEPS_OF_OPENING = 200_000, 2000
# The analysis compares with the middle rank, so the ordinary ones must outnumber the others.
_STANDING_OUT, _ORDINARY = 2, 3
_COLUMNS = 100
_LONG_RUN = 50  # steps; past this, those that are still in the spool are not worth its reading


class RankScan:
    """Keeps a grid of a run's ranks up to date, and reads each step once."""

    def __init__(self) -> None:
        self.grid = RankGrid()
        self._scanned: dict[int, int] = {}  # by rank, the number of its next step

    def catch_up(self, ranks: Sequence[Rank]) -> None:
        for rank in ranks:
            since, is_short = self._scanned.get(rank.rank, 0), rank.steps < _LONG_RUN
            steps = read_steps(rank, rank_grid.COLUMNS, since, replays=is_short)
            if len(steps):
                self.grid.add(rank.rank, steps)
                self._scanned[rank.rank] = int(steps.codes("step").max()) + 1

    def excerpt(
        self, ranks: Sequence[Rank], last_steps: int | None = None, other_runs: Sequence[str] = ()
    ) -> Recording:
        """As `read_run`, but of many ranks it has those that stand out and some that do not."""
        if len(ranks) <= FEW_RANKS:
            return read_run(ranks, last_steps, other_runs)
        since = max(self._scanned.values(), default=0) - last_steps if last_steps else 0
        examined = self._worth_examining(ranks, since)
        few = read_run([rank for rank in ranks if rank.rank in examined], last_steps, other_runs)
        environments = {
            str(rank.rank): few.rank_environments.get(rank.rank) or written_environment(rank)
            for rank in ranks
        }
        return Excerpt(
            environment=few.environment | {"ranks": environments},
            calls=few.call_slices,
            **{name: getattr(few, name) for name in TABLES},
            grid=self.grid,
            examined=sorted(examined),
            read_whole=functools.cache(lambda: read_run(ranks, last_steps, other_runs)),
        )

    def _worth_examining(self, ranks: Sequence[Rank], since: int) -> set[int]:
        died = [rank.rank for rank in ranks if rank.state == ABRUPT]
        chosen = {ranks[0].rank, *died[:1]}
        if (excess := self.grid.excess(_COLUMNS, since)) is not None:
            by_distance = np.argsort(np.nan_to_num(abs(excess.shares), nan=1).sum(axis=1))
            rows = [*excess.standing_out()[:_STANDING_OUT], *by_distance[:_ORDINARY]]
            return chosen | set(excess.ranks[rows].tolist())
        return chosen | {rank.rank for rank in ranks[:_ORDINARY]}


def read_folder(path: GivenPath) -> Recording:
    """The latest run, or the one that this process's directory is of."""
    ranks = folder.latest_run(path)
    directories = {rank.directory for rank in ranks}
    others = [run[0].directory for run in folder.runs(path) if run[0].directory not in directories]
    return read_job(ranks, other_runs=[directory.name for directory in others])


def read_job(ranks: Sequence[Rank], other_runs: Sequence[str] = ()) -> Recording:
    """Whole, or if it is large as an `Excerpt`."""
    if len(ranks) <= FEW_RANKS or sum(r.steps + _STEPS_OF_OPENING for r in ranks) <= _MOST_STEPS:
        return read_run(ranks, other_runs=other_runs)
    scan = RankScan()
    scan.catch_up(ranks)
    return scan.excerpt(ranks, other_runs=other_runs)
