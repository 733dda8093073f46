"""Findings about threads and processes of the job's own that take the GIL or the cores from it.

They slow whatever the loop happens to be running, so they come before the rules that would blame
that.
"""

from __future__ import annotations

import math

from timepatch._analysis.caveats import busy_share
from timepatch._analysis.contention import BusyChild, CoreDemand, Demand, core_demand
from timepatch._analysis.findings import Finding
from timepatch._analysis.hazards import after_repair, repair_for_workers
from timepatch._analysis.loops import UNTIMED, Loop
from timepatch._analysis.path import WAIT_FOR_GIL, Part
from timepatch._analysis.rules.rule import STANDS_OUT, Context, Evidence, Explanation, Role, gain
from timepatch._analysis.thresholds import MOSTLY
from timepatch._analysis.units import count, percent
from timepatch._analysis.wording import file_name, quoted_code

_TOO_MANY_THREADS = 1.25  # for each core; a slight excess only keeps the cores full
_QUEUES_OFTEN = 0.25  # of a thread's time; the ordinary work of an idle system causes far less
_POOL_QUEUES_OFTEN = 0.15  # one thread of a pool that queues holds up the others too
# Where the system does not report waits for a core, these two together stand for them.
_CORES_FULL = 0.85  # the share of all cores that the job uses
_OFTEN_OFF_A_CORE = 0.6  # the share of its time that a thread computes
_CHILDREN_MATTER = 0.2  # of the CPU time that the job gets
_OTHERS_MATTER = 0.25  # of the cores


def busy_thread(context: Context) -> Explanation | None:
    path, loop = context.path, context.loop
    waiting, found = path.named(WAIT_FOR_GIL), path.gil_wait
    if found is None or path.share(waiting) < STANDS_OUT:
        return None
    seen = Evidence(
        time=waiting.time,
        share=path.share(waiting),
        thread=found.thread,
        share_of_thread=found.time_of_thread / found.time,
        code=found.code,
        inside=found.inside,
    )
    places = [f"at {file_name(found.location)}"] if found.location else []
    places += [quoted_code(seen.code)] if seen.code else []
    places += [f"in {seen.inside}"] if seen.inside else []
    headline = (
        f"The loop waits for the GIL for {percent(seen.share)} of a step, while the thread "
        f"`{seen.thread}` holds it {', '.join(places) or 'in code that we could not see'}."
    )
    saving = None if busy_share(loop) else seen.share  # or the loop would queue in its place
    message = (
        f"{headline} Move that work to a process (concurrent.futures.ProcessPoolExecutor) or to "
        "a call that frees the GIL, as NumPy's and zlib's do, or do it less often."
    )
    message += f" Ending the wait would {gain(saving)}." if saving else ""
    finding = Finding("busy_thread", seen.thread, message, saving, found.location, vars(seen))
    # Any one node of the loop's may hold all of the wait that was taken from the others.
    doubt = waiting.time * (1 - seen.share)
    own = path.calls(loop.calls.in_loop) | Part(path.elsewhere)
    doubtful = Part({name: min(time, doubt) for name, time in own.times.items()})
    return Explanation(finding, headline, waiting | doubtful)


def oversubscribed(context: Context) -> Explanation | None:
    """Only where the job wants more cores than there are, whatever else runs on the machine."""
    path, loop, cores = context.path, context.loop, context.loop.cores
    if not cores or (demand := core_demand(loop)) is None:
        return None
    # CPU times can't tell threads that take turns at the GIL from threads that run at once.
    if path.gil_wait and not demand.child:
        return None
    child = demand.child if demand.children.used >= _CHILDREN_MATTER * demand.used else None
    # As in a container that is shown its host's cores. They sleep between operators, so far fewer
    # than all of them seem to want a core.
    is_oversized = demand.main.has_pool and loop.torch_threads >= _TOO_MANY_THREADS * cores
    threads = max(demand.wanted, loop.torch_threads * is_oversized)
    least = _POOL_QUEUES_OFTEN if is_oversized else _QUEUES_OFTEN
    slows_loop = bool(child or is_oversized) and demand.main.queued_share >= least
    worst = demand.main if slows_loop else _most_crowded(demand, cores)
    if worst is None or not threads >= _TOO_MANY_THREADS * cores:
        return None

    seen = Evidence(
        threads=threads,
        cores=cores,
        in_workers=worst is demand.workers,
        cpu_share=worst.cpu_share,
        queued_share=worst.queued_share,
    )
    name, location = str(loop.loader or "threads"), None
    headline = f"About {count(round(threads), 'thread')} of this job compete"
    if slows_loop and child:
        name, location = child.name, child.location
        seen.child, seen.threads_of_children = name, demand.children.wanted
        seen.share_of_others = max(1 - demand.used / cores, 0.0)
        headline = _child_competes(child)
    elif slows_loop:
        headline = f"The {loop.torch_threads} threads of torch compete"
    headline += f" for {count(cores, 'core')}."
    advice, action = _advice(loop, cores, demand, seen)
    if demand.used < MOSTLY * cores and not advice:  # other programs do, which a note tells of
        return None
    if slows_loop and not child and context.rates and context.rates.is_normal:
        advice = "The model still runs at a normal rate, so fewer would gain little."
        slows_loop, action = False, {}
    message = f"{headline} {_how_crowded(seen)} {advice}".rstrip()
    finding = Finding("oversubscribed", name, message, None, location, vars(seen), action)
    if not slows_loop:
        return Explanation(finding, headline, role=Role.REMARK, can_be_tuned=bool(action))
    part = path.computing
    if child:
        part = path.calls(loop.calls.in_loop & ~path.wait_calls) | path.named(UNTIMED)
    if "num_threads" not in action:  # with no pool to hold up, the loop loses only what it queues
        part = part.at_most(worst.queued_share * worst.wanted * loop.step_time)
    return Explanation(finding, headline, part, can_be_tuned=bool(action))


def _most_crowded(demand: CoreDemand, cores: float) -> Demand | None:
    """The main process or the workers, if either is often without a core that it wants."""
    sides = [side for side in (demand.main, demand.workers) if side.used]
    if queueing := [side for side in sides if not math.isnan(side.queued_share)]:
        worst = max(queueing, key=lambda side: side.queued_share)
        return worst if worst.queued_share >= _QUEUES_OFTEN else None
    is_full = sides and demand.used >= _CORES_FULL * cores
    return sides[-1] if is_full and sides[-1].cpu_share < _OFTEN_OFF_A_CORE else None


def _child_competes(child: BusyChild) -> str:
    started = f", started at {file_name(child.location)}," if child.location else ""
    if child.number == 1:
        return f"The job's own process `{child.name}`{started} competes with the loop"
    return f"The job's own {child.number} processes `{child.name}`{started} compete with the loop"


def _how_crowded(seen: Evidence) -> str:
    who = "Loading a batch" if seen.in_workers else "The main process"
    words = f"{who} gets CPU time for only {percent(seen.cpu_share)} of its wall time"
    if not math.isnan(seen.queued_share):
        words = f"{who} queues for a core for {percent(seen.queued_share)} of its time"
    if getattr(seen, "share_of_others", 0.0) >= _OTHERS_MATTER:
        words += f", partly since the job gets only {percent(1 - seen.share_of_others)} of them"
    return f"{words}."


def _advice(
    loop: Loop, cores: float, demand: CoreDemand, seen: Evidence
) -> tuple[str, dict[str, int]]:
    """What to try, in words and as settings."""
    fixes, action = [], {}
    if seen.in_workers and demand.workers.has_pool:
        action["OMP_NUM_THREADS"] = 1
        fixes.append(
            "limiting each worker's thread pools (OMP_NUM_THREADS=1, cv2.setNumThreads(0))"
        )
    for_workers = demand.workers.wanted if hasattr(seen, "child") else loop.workers
    spare = max(math.floor(cores - round(for_workers + demand.children.wanted)), 1)
    if demand.main.has_pool and loop.torch_threads > spare:
        action["num_threads"] = spare
        fixes.append(f"torch.set_num_threads({spare}), since each operator waits for its slowest")
    # Behind other programs, even a child with little to do is always waiting for a core.
    elif hasattr(seen, "child") and (
        seen.share_of_others <= MOSTLY or seen.threads_of_children >= cores
    ):
        fixes.append("fewer of those processes, one thread in each, or os.nice(10) in them")
    once_mended = ""
    if loop.workers > (fewer := math.ceil(cores)):
        at_most = f"at most {count(fewer, 'worker')}"
        seen.repair = repair_for_workers(loop.settings, loop.workers, fewer)
        if seen.repair:
            once_mended = after_repair(seen.repair, f"Try {at_most}.")
        else:
            fixes.append(at_most)
            if not loop.settings.get("iterable"):  # what a stream gives may depend on their number
                action["num_workers"] = fewer
    to_try = f"Try {', or '.join(fixes)}." if fixes else ""
    return f"{to_try} {once_mended}".strip(), action
