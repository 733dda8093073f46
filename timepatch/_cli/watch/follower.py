"""Keep up with a folder's latest run: read what is new, and diagnose what is recent."""

from __future__ import annotations

import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from timepatch._analysis.caveats import FEW_STEPS
from timepatch._analysis.diagnosis import Diagnosis, diagnose
from timepatch._analysis.ending import about_damage
from timepatch._analysis.findings import Finding
from timepatch._analysis.units import listed
from timepatch._cli.terminal import UNREADABLE
from timepatch._cli.watch import status
from timepatch._cli.watch.history import History
from timepatch._storage.folder import ABRUPT, FINISHED, RUNNING, Rank, latest_run
from timepatch._storage.folder_reader import read_steps
from timepatch._storage.heartbeat import Heartbeat, read_heartbeat
from timepatch._storage.many_ranks import RankScan
from timepatch._tables.rank_grid import RankGrid

ABSENT = "absent"  # the state of a folder that holds no run
_RECENT_STEPS, _FEWEST_RECENT = 4000, 200  # for all ranks together, and at least for each
_RESTS = 3  # times as long as reading took, since the job may be on this machine
_JUMP = "sudden_slowdown"


@dataclass(frozen=True)
class News:
    """A finding as it stands now, and when it arose. News is equal however it is worded."""

    key: tuple[object, ...]
    clock: str = field(compare=False)  # the time of day
    finding: Finding = field(compare=False)


@dataclass(frozen=True)
class Frame:
    """All that the view shows at one moment."""

    folder: str
    state: str  # a rank's, or ABSENT
    history: History
    run: Path | None = None  # the directory of its first rank
    steps: int = 0
    is_stalled: bool = False
    alerts: tuple[str, ...] = ()
    diagnosis: Diagnosis | None = None  # of the recent steps
    news: tuple[News, ...] = ()
    curves_of: int | None = None  # the rank, if there are several
    grid: RankGrid | None = None


class Follower:
    """Never fails: what can't be read is said, and tried again."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._run: _Run | None = None
        self._is_restarted = False

    def look(self) -> Frame:
        try:
            ranks = latest_run(self._folder)
        except UNREADABLE as error:
            return Frame(str(self._folder), ABSENT, History(), alerts=(f"{error}.",))
        if self._run is None or not self._run.is_same(ranks):
            is_other = self._run is not None and not self._run.shares_a_rank(ranks)
            self._run, self._is_restarted = _Run(ranks), self._is_restarted or is_other
        frame = self._run.look(str(self._folder), ranks)
        if self._is_restarted and frame.diagnosis is None:
            return replace(frame, alerts=("A new run has begun.", *frame.alerts))
        return frame


class _Run:
    """What has been learnt of one run."""

    def __init__(self, ranks: Sequence[Rank]) -> None:
        self._processes = _processes(ranks)
        self._history, self._scan = History(), RankScan()
        self._diagnosis: Diagnosis | None = None
        self._read: object = None  # the writes that the diagnosis rests on
        self._rested = 0.0
        self._trouble: str | None = None
        self._news: dict[tuple[object, ...], News] = {}  # all that there has been
        self._current: list[News] = []
        self._jump: News | None = None
        self._jump_seen_at = 0  # the number of steps by then
        # The last jump that the whole run was read for, and the steps by then.
        self._sought = (0, 0)
        self._beats: dict[int, tuple[Heartbeat, float]] = {}  # and when it came, by our clock

    def is_same(self, ranks: Sequence[Rank]) -> bool:
        """Further ranks may have joined, but the curves are of the first."""
        return _processes(ranks)[0] == self._processes[0]

    def shares_a_rank(self, ranks: Sequence[Rank]) -> bool:
        return not set(_processes(ranks)).isdisjoint(self._processes)

    def look(self, folder: str, ranks: Sequence[Rank]) -> Frame:
        states = {rank.state for rank in ranks}
        state = next(one for one in (RUNNING, ABRUPT, FINISHED) if one in states)
        writes = [(rank.directory, rank.written, rank.state) for rank in ranks]
        if writes != self._read and (state != RUNNING or time.monotonic() >= self._rested):
            began = time.monotonic()
            try:
                self._trouble = None
                self._catch_up(ranks, is_over=state != RUNNING)
                self._read = writes
            except UNREADABLE as error:
                self._trouble = f"{error}."
            self._rested = time.monotonic() + _RESTS * (time.monotonic() - began)

        has_ranks = ranks[0].world_size > 1
        beats = self._heartbeats([rank for rank in ranks if rank.state == RUNNING])
        ended = [rank.rank for rank in ranks if rank.state != RUNNING]
        stalls = [*status.about_hangs(beats, ended), *status.about_stalls(beats, has_ranks)]
        trouble = [self._trouble] if self._trouble else []
        return Frame(
            folder,
            state,
            self._history,
            run=ranks[0].directory,
            steps=max([self._history.steps, *(beat.steps for beat, _ in beats.values())]),
            is_stalled=bool(stalls),
            alerts=(*stalls, *self._about_ranks(ranks, bool(stalls)), *trouble),
            diagnosis=self._diagnosis,
            news=tuple(self._current),
            curves_of=ranks[0].rank if has_ranks else None,
            grid=self._scan.grid,
        )

    def _about_ranks(self, ranks: Sequence[Rank], is_stalled: bool) -> list[str]:
        """The verdict says which have ended abruptly. Their heartbeats may say where."""
        ended = [rank for rank in ranks if rank.state == ABRUPT]
        beats = {rank.rank: beat for rank in ended if (beat := read_heartbeat(rank.directory))}
        sentences = status.last_seen(beats, has_ranks=ranks[0].world_size > 1)
        if self._diagnosis is None and not is_stalled and ranks[0].state == RUNNING:
            sentences.append("No step to show yet.")
        elif len(ranks) < ranks[0].world_size:
            present = listed([rank.rank for rank in ranks])
            sentences.append(f"Of {ranks[0].world_size} ranks, the folder has only: {present}.")
        return sentences

    def _heartbeats(self, ranks: Sequence[Rank]) -> dict[int, tuple[Heartbeat, float]]:
        """Each with its age. Another machine's clock may be wrong, so there only ours is used."""
        now, found = time.monotonic(), {}
        for rank in ranks:
            if (beat := read_heartbeat(rank.directory)) is None:
                continue
            if rank.rank not in self._beats or self._beats[rank.rank][0] != beat:
                is_here = beat.host == socket.gethostname()
                self._beats[rank.rank] = beat, now - is_here * max(time.time() - beat.time, 0.0)
            found[rank.rank] = beat, now - self._beats[rank.rank][1]
        return found

    def _catch_up(self, ranks: Sequence[Rank], *, is_over: bool) -> None:
        self._history.add(read_steps(ranks[0], History.COLUMNS, since=self._history.steps))
        if not self._history.steps and not is_over:
            return
        if ranks[0].world_size > 1:
            self._scan.catch_up(ranks)
        recent = self._scan.excerpt(ranks, max(_RECENT_STEPS // len(ranks), _FEWEST_RECENT))
        first = int(recent.steps["step"].min()) if len(recent.steps) else 0
        self._diagnosis = found = diagnose(recent)
        self._trouble = about_damage(recent)
        del recent
        is_early = self._history.steps < FEW_STEPS and not is_over
        # The first of the recent steps may be slow, but that is no warm-up.
        findings = [one for one in found.findings if not (first and one.code == "warm_up")]
        jumps = [one for one in findings if one.code == _JUMP]
        if not jumps and first and self._has_unexplained_jump():
            whole_run = diagnose(self._scan.excerpt(ranks))
            jumps = [one for one in whole_run.findings if one.code == _JUMP]
        self._note_jump(next(iter(jumps), None))
        others = [] if is_early else [one for one in findings if one.code != _JUMP]
        self._current = [self._as_news((one.code, one.name), one) for one in others]
        if self._jump is not None:
            self._current.insert(0, self._jump)

    def _as_news(self, key: tuple[object, ...], finding: Finding) -> News:
        clock = self._news[key].clock if key in self._news else time.strftime("%H:%M")
        self._news[key] = News((self._processes[0], *key), clock, finding)
        return self._news[key]

    def _has_unexplained_jump(self) -> bool:
        """Whether the curve shows one that is worth reading the whole run for, which is costly."""
        step, steps = self._history.jump(), self._history.steps
        if step is None or step < self._jump_seen_at:
            return False
        sought, by_then = self._sought
        if step < by_then and steps - sought < 2 * (by_then - sought):  # until it has lasted longer
            return False
        self._sought = step, steps
        return True

    def _note_jump(self, finding: Finding | None) -> None:
        """It stays in view after it has left the recent steps, for as long as steps stay slow."""
        if finding is not None:
            since = finding.evidence["since_step"]
            if self._jump is None or since >= self._jump_seen_at:
                key, self._jump_seen_at = (_JUMP, since), self._history.steps
            else:
                key = (_JUMP, self._jump.key[-1])
            self._jump = self._as_news(key, finding)
        elif self._jump is not None and self._diagnosis and self._diagnosis.breakdowns:
            seen = self._jump.finding.evidence
            if self._history.latest_step_time() < (seen["early_step"] + seen["late_step"]) / 2:
                self._jump = None


def _processes(ranks: Sequence[Rank]) -> list[tuple[Path, float]]:
    """A folder may be removed and made again, so a directory's name is not enough."""
    return [(rank.directory, rank.identity["started"]) for rank in ranks]
