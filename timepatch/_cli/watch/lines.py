"""The live view in plain lines, for a pipe or a log: each says something that has changed."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterable, Iterator
from typing import TextIO

from timepatch._analysis.diagnosis import Diagnosis
from timepatch._analysis.units import count, percent, seconds, size
from timepatch._cli.terminal import has_reader, show
from timepatch._cli.watch.follower import Frame, News
from timepatch._output.text.loop_rows import SMALL
from timepatch._output.text.page import printable

_STATES = {"abrupt": "ended abruptly", "absent": "waiting for a run"}
_REPEAT_AFTER = 60.0  # seconds; so often, what is still so is said again
_PROGRESS_EVERY = 5.0  # seconds, at most
_PASSING = re.compile(r", inside [^ ,]+[^.,]|, for [^,]* or more")
_FIGURES = re.compile(r"[\d.,<]+(%|x| (us|ms|s|min|h|[kMG]?B)\b)|step [\d,]+")


def print_news(frames: Iterable[Frame], stream: TextIO | None) -> bool:
    """Returns False if they could not be printed."""
    news = _News()
    for frame in frames:
        lines = [f"{time.strftime('%H:%M:%S')} {printable(line)}" for line in news.of(frame)]
        if lines and not show("\n".join(lines), stream):
            return False
        if not has_reader(stream):
            break
    return True


def progress(frame: Frame) -> str:
    """Such as "running, 4,200 steps, lately 31.0 ms each, 1.20 GB"."""
    is_stalled = frame.is_stalled and frame.steps > 0
    facts = ["no step is coming" if is_stalled else _STATES.get(frame.state, frame.state)]
    if frame.state != "absent":
        facts.append(f"{frame.steps:,} steps")
    if frame.history.steps and not math.isnan(latest := frame.history.latest_step_time()):
        facts.append(f"lately {seconds(latest)} each")
    if frame.history.latest_memory is not None:
        facts.append(size(frame.history.latest_memory))
    return ", ".join(facts)


def is_verdict(news: News, frame: Frame) -> bool:
    return frame.diagnosis is not None and news.finding == frame.diagnosis.opening.finding


def stage_shares(found: Diagnosis) -> str:
    loop = found.breakdowns[0]
    stages = sorted(loop.stages.items(), key=lambda stage: -stage[1])
    whole = sum(loop.stages.values()) or 1.0
    shares = [f"{name} {percent(time / whole)}" for name, time in stages if time > SMALL * whole]
    whose = f" of rank {loop.rank}" if found.ranks else ""
    return f"The last {count(loop.steady_steps, 'step')}{whose}: {', '.join(shares)}."


class _News:
    """Remembers what has been said."""

    def __init__(self) -> None:
        self._said: dict[str, tuple[object, float]] = {}  # by topic: the gist, and when
        self._told: set[News] = set()

    def of(self, frame: Frame) -> Iterator[str]:
        found = frame.diagnosis
        gist = frame.run, frame.state, frame.is_stalled and frame.steps > 0
        again = _PROGRESS_EVERY if self._differs("steps", frame.history.steps) else math.inf
        if self._is_due("progress", (*gist, found is None), again):
            self._said["steps"] = frame.history.steps, 0.0
            has_stages = found is not None and found.breakdowns
            yield f"{progress(frame)}.{f' {stage_shares(found)}' if found and has_stages else ''}"
            for rank in found.ranks if found else ():
                data = "" if rank.wait is None else f", {seconds(rank.wait)} of it for data"
                yield f"{rank.title}: {seconds(rank.step_time)} a step{data}"
        yield from self._alerts(frame)
        wording = found and _FIGURES.sub("", found.verdict)
        if found and self._is_due("verdict", (frame.run, wording), math.inf):
            yield f"verdict: {found.verdict}"
        for news in frame.news:
            if news not in self._told:
                self._told.add(news)
                yield f"new finding, {news.finding}"

    def _alerts(self, frame: Frame) -> Iterator[str]:
        """A loop that is busy between steps is somewhere else at every look, which is no news."""
        gists = [_FIGURES.sub("", _PASSING.sub("", alert)) for alert in frame.alerts]
        gist = (frame.run, frame.state, len(gists))
        has_moved = self._differs("places", gists)
        again = _PROGRESS_EVERY if has_moved else _REPEAT_AFTER if frame.is_stalled else math.inf
        if self._is_due("alerts", gist, again):
            self._said["places"] = gists, 0.0
            yield from frame.alerts

    def _differs(self, topic: str, gist: object) -> bool:
        return topic not in self._said or self._said[topic][0] != gist

    def _is_due(self, topic: str, gist: object, again_after: float) -> bool:
        now = time.monotonic()
        is_due = self._differs(topic, gist) or now - self._said[topic][1] >= again_after
        if is_due:
            self._said[topic] = gist, now
        return is_due
