"""Where the time of one loop's step goes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from timepatch._analysis.lines import LineCost, line_costs
from timepatch._analysis.loops import OUR_COST, STILL_QUEUED, UNTIMED, Loop
from timepatch._analysis.thresholds import NO_TIME
from timepatch._analysis.tree import Node, grow, with_parts
from timepatch._analysis.units import count
from timepatch._analysis.waits import CAUSES
from timepatch._recording.stages import STAGES
from timepatch._tables.arrays import Flags, known, mean, ratio, sums, total

# Our own cost gets a row from this share of a step, or of its loading. Less would print as "<1%".
SHOWN_OVERHEAD = 0.01
_SHOWN_QUEUED = 0.05  # of a step; the last step of any run leaves a little work queued


@dataclass(frozen=True)
class CpuUse:
    """Shares of the time that loading a batch took."""

    computing: float
    queued: float | None  # waiting for a core; where None, this lies within `idle`
    idle: float  # off the cores by choice: I/O, locks or sleep


@dataclass(frozen=True)
class Breakdown:
    """Seconds per steady step. None is what was not measured.

    Every figure is of the job as it would run without our timers, and shares are of `step_time`.
    What the timers added comes on top of that, as the row `OUR_COST` where it is large enough.
    """

    rank: int
    loader: str | None
    mode: str | None  # "train" or "eval"
    steps: int  # not counting `warm_up`
    warm_up: int
    step_time: float
    overhead: float  # a step was measured to take this much longer
    main: tuple[Node, ...]  # apart from `OUR_COST`, these add up to `step_time`
    in_workers: tuple[Node, ...]  # beside the main process
    in_threads: tuple[Node, ...]  # likewise
    stages: dict[str, float]  # of the main process, in pipeline order, on the device's clock if any
    workers: int
    accelerators: tuple[str, ...]
    fetch_time: float | None  # of one batch
    fetch_cpu: CpuUse | None
    wait: float | None
    longest_wait: float | None
    startup: float | None  # this and the next two are per epoch
    shutdown: float | None
    epoch_time: float | None
    samples_per_second: float | None
    batches_per_second: float | None
    lines: tuple[LineCost, ...]  # the user's, largest first
    layer_types: dict[str, str]  # by name

    def lines_in(self, tree: Sequence[Node]) -> list[LineCost]:
        """The lines that ran in one of the three trees. Those of other threads are not timed."""
        if tree is self.main or tree is self.in_workers:
            return [line for line in self.lines if line.in_worker == (tree is not self.main)]
        return []

    @property
    def workers_title(self) -> str:
        return f"{count(self.workers, 'worker') if self.workers else 'Workers'}, beside the loop"


def break_down(loop: Loop) -> Breakdown:
    batches = loop.batches.take(loop.steady_batches)
    waits = (loop.batches["wait_time"] - loop.waits.startup)[loop.steady_batches]
    samples = mean(batches["samples"]) * loop.batches_per_step
    return Breakdown(
        rank=loop.rank,
        loader=loop.loader,
        mode=loop.mode,
        steps=loop.steady_steps,
        warm_up=loop.warm_up,
        step_time=loop.step_time,
        overhead=loop.overhead,
        main=_main(loop),
        in_workers=_in_workers(loop),
        in_threads=_in_threads(loop),
        stages=stage_costs(loop),
        workers=loop.workers,
        accelerators=tuple(loop.accelerators),
        fetch_time=known(mean(batches["fetch_time"])),
        fetch_cpu=fetch_cpu(loop),
        wait=loop.wait if len(waits) and not loop.lives_on_first_batches else None,
        longest_wait=known(np.fmax.reduce(waits, initial=np.nan)),
        startup=loop.epoch_startup,
        shutdown=loop.epoch_shutdown,
        epoch_time=epoch_time(loop),
        samples_per_second=known(ratio(samples, loop.sustained_step_time)),
        batches_per_second=known(ratio(loop.batches_per_step or np.nan, loop.sustained_step_time)),
        lines=tuple(line for line in line_costs(loop) if line.per_step > 0),
        layer_types=layer_types(loop),
    )


def layer_types(loop: Loop) -> dict[str, str]:
    layers = loop.recording.layers
    layers = layers[layers["rank"] == loop.rank].dropna(subset=["name", "type"])
    return dict(zip(layers["name"], layers["type"], strict=True))


def stage_costs(loop: Loop) -> dict[str, float]:
    among = loop.calls.in_loop & loop.steady_calls
    spent = sums(loop.calls.stage[among], (loop.cost * loop.steady_weights)[among], len(STAGES))
    seen = np.bincount(loop.calls.stage[among], minlength=len(STAGES))
    stages = {stage: float(spent[code]) for code, stage in enumerate(STAGES) if seen[code]}
    return {**stages, "other": loop.per_step(loop.untimed)}


def epoch_time(loop: Loop) -> float | None:
    if not loop.epoch_length or not loop.batches_per_step:
        return None
    running = loop.sustained_step_time * loop.epoch_length / loop.batches_per_step
    return running + (loop.epoch_startup or 0.0) + (loop.epoch_shutdown or 0.0)


def fetch_cpu(loop: Loop) -> CpuUse | None:
    batches = loop.batches.take(loop.steady_batches & ~np.isnan(loop.batches["cpu_time"]))
    took = total(batches["fetch_time"])
    if not took:
        return None
    computing = min(total(batches["cpu_time"]) / took, 1.0)
    queued = known(np.minimum(mean(batches["runqueue_time"]) * len(batches) / took, 1 - computing))
    return CpuUse(computing, queued, idle=1 - computing - (queued or 0.0))


def wait_name(loop: Loop) -> str:
    """What the calls that wait for this loop's loader are named."""
    calls = loop.calls
    rows = np.flatnonzero(calls.waits_for(loop.loader))
    return calls.names[calls.name[rows[0]]] if len(rows) else str(loop.loader)


def _tree(loop: Loop, among: Flags) -> tuple[Node, ...]:
    among = among & loop.steady_calls
    return grow(loop.calls, loop.self_time, among, loop.steady_weights, loop.host_weights)


def _in_threads(loop: Loop) -> tuple[Node, ...]:
    """Any thread may set off a brief collection of garbage, and ours do in a monitored run."""
    nodes = _tree(loop, ~loop.calls.in_loop & ~loop.calls.in_worker)
    is_idle = all(one.stage == "gc" and one.time < SHOWN_OVERHEAD * loop.step_time for one in nodes)
    return () if is_idle else nodes


def _our_cost(overhead: float, beside: float) -> tuple[Node, ...]:
    shown = overhead > NO_TIME and overhead >= SHOWN_OVERHEAD * beside
    return (Node(OUR_COST, None, overhead, overhead),) if shown else ()


def _main(loop: Loop) -> tuple[Node, ...]:
    nodes = _tree(loop, loop.calls.in_loop)
    if loop.workers:
        parts = {
            words: loop.per_step(loop.of_batches(getattr(loop.waits, cause)))
            for cause, words in CAUSES.items()
        }
        causes = tuple(
            Node(words, None, part, part) for words, part in parts.items() if part > NO_TIME
        )
        nodes = with_parts(nodes, wait_name(loop), causes)
    untimed = loop.per_step(loop.untimed)
    if (queued := loop.per_step(loop.unfinished)) >= _SHOWN_QUEUED * loop.step_time > 0:
        nodes += (Node(STILL_QUEUED, None, queued, queued),)
    else:
        untimed += queued
    ours = _our_cost(loop.overhead, loop.step_time)
    return (*nodes, *ours, Node(UNTIMED, None, untimed, untimed))


def _in_workers(loop: Loop) -> tuple[Node, ...]:
    nodes = _tree(loop, loop.calls.in_worker)
    if not loop.workers:
        return nodes
    nodes += _our_cost(loop.fetch_overhead, loop.fetching)
    untimed = loop.fetching - sum(loop.costs(loop.loading).values())
    return (*nodes, Node(UNTIMED, None, untimed, untimed)) if untimed > NO_TIME else nodes
