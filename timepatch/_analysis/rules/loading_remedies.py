"""Why a loader is slow, and what would help. Each function adds its figures to the evidence."""

from __future__ import annotations

import math
from typing import NamedTuple

from timepatch._analysis.hazards import after_repair, knows_split, repair_for_workers
from timepatch._analysis.line_runs import LineRuns
from timepatch._analysis.lines import LineCost
from timepatch._analysis.loading import CpuUse
from timepatch._analysis.predict.workload import faster
from timepatch._analysis.rules.rule import WORTH_TRYING, Context, Evidence, gain
from timepatch._analysis.rules.worker_count import best_count, candidate_counts, how_to_reshard
from timepatch._analysis.thresholds import MOSTLY
from timepatch._analysis.units import count, figure, size
from timepatch._tables.arrays import ratio

_QUICK_BATCH = 3e-3  # seconds; moving a batch between processes takes a good part of this
_SHORT_EPOCH = 0.5  # seconds, which is about what starting workers can cost
_WASTEFUL = 10  # bytes read for each that is returned; a crop or a smaller dtype explains fewer
_WORTH_SPARING = 32_768  # bytes; reading a header fills a buffer of a quarter of this


class Remedy(NamedTuple):
    """A sentence, and the share of a step that following it would save."""

    words: str
    saving: float


def within_the_wait(context: Context, saving: float) -> float:
    """A replay may also end the loop's queueing for a core, which is not to be promised."""
    return min(saving, context.path.share(context.path.fetching))


def gain_in_loading(context: Context, saving: float) -> str:
    return gain(within_the_wait(context, saving))


def note_cpu_use(use: CpuUse | None, seen: Evidence) -> str:
    """A sentence about all of loading."""
    if use is None:
        return ""
    seen.cpu_share, seen.queued_share, seen.idle_share = use.computing, use.queued, use.idle
    if (seen.queued_share or 0) > max(seen.cpu_share, seen.idle_share):
        return "Loading mostly queues for a core."
    if seen.cpu_share >= seen.idle_share:
        return "Loading is mostly computation."
    causes = "I/O, sleep or a fight for cores" if seen.queued_share is None else "I/O or sleep"
    return f"Loading is mostly off the CPU ({causes})."


def note_line_runs(runs: LineRuns, seen: Evidence) -> str:
    """A sentence about the slow line."""
    seen.line_cpu_share, seen.same_result = runs.cpu_share, runs.same_result
    seen.bytes_read, seen.read_per_byte = runs.bytes_read, runs.read_per_byte
    if not _waits(seen):
        facts = ["computes"]
    elif runs.is_from_storage:
        facts = ["waits for storage"]
    else:
        facts = ["waits off the CPU (for a network, a lock or a sleep)"]
    if seen.bytes_read:
        facts.append(f"reads {size(seen.bytes_read)} each time")
    if seen.read_per_byte:
        facts[-1] += f" ({figure(seen.read_per_byte)} bytes for each byte of a sample)"
    if seen.same_result:
        when = "whenever a sample came again"
        if seen.same_result == "always":
            when = f"in all {runs.runs} runs that were compared"
        facts.append(f"gave the same result {when}")
    return f"That line {', '.join(facts[:-1])}{' and ' * (len(facts) > 1)}{facts[-1]}."


def remedy_for_line(context: Context, line: LineCost, seen: Evidence) -> Remedy | None:
    """Where its runs have shown that most of its work is needless."""
    same, each = getattr(seen, "same_result", None), getattr(seen, "read_per_byte", None) or 0
    if same == "always":
        advice = (
            "Run it once, in __init__ or under functools.cache, and copy the result if later lines "
            "change it: that would"
        )
    elif each >= _WASTEFUL and seen.bytes_read >= _WORTH_SPARING:
        advice = (
            "Read only what a sample needs, from files made smaller beforehand or from a memory "
            "map such as np.load(mmap_mode='r'): that could at best"
        )
    elif line.library == "pandas" and not _waits(seen) and each < 1:
        advice = (
            "pandas is slow a row at a time, so take arrays from it once, with to_numpy() in "
            "__init__, and index those: that could at best"
        )
    elif same:
        advice = "Compute it for each sample once, and store it: in later epochs that could at best"
    else:
        return None
    loop = context.loop
    around = loop.loading_calls & loop.calls.named(str(line.inside))
    left = max(1 - ratio(line.per_step, loop.mean_of(loop.self_time, around)), 0.0)
    saving = seen.saving_without_line = context.predictor.saving(faster(around, left))
    if saving < WORTH_TRYING:
        return None
    return Remedy(f"{advice} {gain_in_loading(context, saving)}.", saving)


def remedy_in_workers(context: Context, seen: Evidence) -> Remedy | None:
    loop, loading, predictor = context.loop, context.path.loading, context.predictor
    seen.cores = loop.cores
    seen.best_workers, step_time = best_count(predictor, loading)
    saving = seen.saving_with_best_workers = 1 - step_time / predictor.baseline
    if seen.best_workers == seen.workers:
        return _more_shards(context, seen)
    words = f"num_workers={seen.best_workers} would {gain_in_loading(context, saving)}"
    seen.repair = repair_for_workers(loop.settings, seen.workers, seen.best_workers)
    if loop.settings.get("iterable") and not knows_split(loop.settings):
        words += ", if the dataset splits its stream among them"
    if step_time * (loop.epoch_length or math.inf) < _SHORT_EPOCH:
        words += ", though in so short an epoch starting them may cost more"
    return Remedy(after_repair(seen.repair, f"{words}."), saving)


def _more_shards(context: Context, seen: Evidence) -> Remedy | None:
    loop, predictor = context.loop, context.predictor
    if not (shards := loop.settings.get("shards")):
        return None
    workers, step_time = best_count(predictor, context.path.loading, resharded=True)
    if workers <= max(shards, seen.workers):
        return None
    seen.shards, seen.saving_if_resharded = shards, 1 - step_time / predictor.baseline
    words = (
        f"With only {count(shards, 'shard')}, more workers would sit idle. "
        f"{how_to_reshard(loop, workers)}: then {workers} workers would "
        f"{gain_in_loading(context, seen.saving_if_resharded)}."
    )
    return Remedy(words, seen.saving_if_resharded)


def cheaper_loading(context: Context, seen: Evidence) -> Remedy:
    """What is left to try where neither workers nor anything that was seen of a line helps."""
    loop, loading = context.loop, context.path.loading
    why = ""
    if _waits(seen):
        advice = "overlap a batch's reads in threads, in __getitems__, or keep the data nearer"
    else:
        advice = "do that work before training if it allows, or on whole batches"
        if not seen.workers and ratio(loading.fetch_time, loading.batches_per_step) < _QUICK_BATCH:
            why = "A batch loads too quickly for workers to pay, so "
        elif hasattr(seen, "best_workers") and loop.cores and candidate_counts(context.predictor):
            others = " with other programs" if context.predictor.shares_cores else ""
            why = f"More workers would only share the {count(loop.cores, 'core')}{others}, so "
    halved = gain_in_loading(context, seen.saving_if_twice_as_fast)
    words = f"{why}{advice}: halving its cost would {halved}."
    return Remedy(words[0].upper() + words[1:], seen.saving_if_twice_as_fast)


def _waits(seen: Evidence) -> bool:
    if (share := getattr(seen, "line_cpu_share", None)) is not None:
        return bool(share < MOSTLY)
    return bool(getattr(seen, "idle_share", 0.0) >= MOSTLY)
