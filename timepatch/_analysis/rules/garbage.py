"""The finding about garbage collection, whether the program asked for it or not."""

from __future__ import annotations

import numpy as np

from timepatch._analysis.events import commonest_location
from timepatch._analysis.findings import Finding
from timepatch._analysis.loops import Loop
from timepatch._analysis.predict.workload import faster
from timepatch._analysis.rules.rule import WORTH_TRYING, Context, Evidence, Explanation, gain
from timepatch._analysis.thresholds import GC_THRESHOLD, MOSTLY
from timepatch._analysis.units import count, percent, seconds
from timepatch._recording.events import ASKED_TO_COLLECT, COLLECT
from timepatch._tables.arrays import Flags, groups, total

# Seconds. After importing torch, any process has one full collection coming that may take this
# long. In a short recording it would look like a large share of every step.
_ORDINARY_PAUSE = 0.4


def gc_pause(context: Context) -> Explanation | None:
    loop, calls = context.loop, context.loop.calls
    pauses = calls.in_stage("gc") & (calls.in_loop | loop.loading_calls) & loop.steady_calls
    pauses &= ~calls.with_children(calls.in_stage("compile"))  # those go when compiling does
    if not pauses.any():
        return None

    def saving_without(chosen: Flags) -> float:
        return context.predictor.saving(faster(chosen, 0.0)) if chosen.any() else 0.0

    if saving_without(pauses & ~_one_off(loop, pauses)) < WORTH_TRYING:
        return None
    name = next(iter(loop.costs(pauses)))
    pauses &= calls.named(name)
    time, saving = loop.mean_of(loop.self_time, pauses), saving_without(pauses)
    collections = round(total((calls.count * loop.stands_for)[pauses]))
    seen = Evidence(
        explicit=name == COLLECT,
        in_worker=loop.mean_of(loop.self_time, pauses & calls.in_worker) > MOSTLY * time,
        collections=collections,
        mean_pause=total((loop.self_time * loop.stands_for)[pauses]) / collections,
        time=time,
    )
    what = "gc.collect()" if seen.explicit else "Python's garbage collector"
    where = " in the workers" if seen.in_worker else ""
    message = (
        f"{what} ran {count(seen.collections, 'time')}{where}, for {seconds(seen.mean_pause)} on "
        f"average, which comes to {seconds(seen.time)} a step. "
    )
    asked = loop.events_in_steps(ASKED_TO_COLLECT)
    location = commonest_location(asked) if seen.explicit else None
    action: dict[str, object] = {"gc.freeze": True}
    freeze = f"call gc.freeze() {_where_to_freeze(loop, seen.in_worker)}"
    if seen.explicit:
        action = {"gc.collect": False}
        message += (
            f"Removing the call would {gain(saving)}. If it must stay, {freeze}, so that it skips "
            "all that set-up made."
        )
    else:
        action["gc.set_threshold"] = GC_THRESHOLD
        message += (
            f"To make it skip all that set-up made, {freeze}. To make it run less often, call "
            f"gc.set_threshold({GC_THRESHOLD:_}) there too. Ending these pauses altogether would "
            f"{gain(saving)}."
        )
    part = context.path.calls(pauses & calls.in_loop)
    if (pauses & calls.in_worker).any():  # a pause there shows as a wait for the whole batch
        part |= context.path.fetching.at_most(saving * loop.step_time - part.time)
    return Explanation(
        Finding("gc_pause", name, message, saving, location, vars(seen), action),
        f"Limited by garbage collection: {what}{where} costs {percent(saving)} of a step.",
        part,
        can_be_tuned=True,
    )


def _one_off(loop: Loop, pauses: Flags) -> Flags:
    """The longest ordinary pause of the main process, and of each worker over all epochs."""
    table, chosen = loop.calls.table, np.zeros(len(loop.calls), dtype=bool)
    rows = np.flatnonzero(pauses & (table["duration"] < _ORDINARY_PAUSE) & (table["count"] == 1))
    for own in groups(table.codes("worker")[rows] + 1).values():
        chosen[rows[own][table["duration"][rows[own]].argmax()]] = True
    return chosen


def _where_to_freeze(loop: Loop, in_worker: bool) -> str:
    inherits = not in_worker or loop.settings.get("start_method") == "fork"
    return "once before the loop" if inherits else "in the loader's worker_init_fn"
