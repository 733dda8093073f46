"""Findings about what sets the pace: the loader, the model, or both."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from timepatch._analysis.breakdown import fetch_cpu, wait_name
from timepatch._analysis.calls import COMPUTING
from timepatch._analysis.caveats import FEW_STEPS
from timepatch._analysis.findings import Finding
from timepatch._analysis.loader_costs import in_stream_threads
from timepatch._analysis.loops import Loop
from timepatch._analysis.predict.predictor import Predictor
from timepatch._analysis.predict.workload import Change, faster
from timepatch._analysis.rules.rule import WORTH_TRYING, Context, Evidence, RuleResult, gain
from timepatch._analysis.rules.worker_count import best_count, candidate_counts
from timepatch._analysis.thresholds import MOSTLY
from timepatch._analysis.units import count, percent, seconds
from timepatch._recording.loader_events import THREADED_STAGE
from timepatch._tables.arrays import Flags, median, ratio, total

_STARVED = 0.15  # of a step spent waiting for loading; a healthy loader stays well below this
_STANDS_OUT = 0.15  # of all computing, or of all loading: a smaller part is not worth naming
_QUICK_BATCH = 3e-3  # seconds; moving a batch between processes takes a good part of this
_SHORT_EPOCH = 0.5  # seconds, which is about what starting workers can cost
_SAME_SAVING = 0.02  # within this, a setting is a better fix than a change to the code
_WITH_INNER_CALLS = 1.05  # times its own cost: a layer's inner calls then need a mention
# The workers' pace over the main process's. In this range, speeding up one gains a third at most.
_EVEN_PACE = (0.8, 1.33)
_UNUSUAL_BATCH = 10  # times the median; ordinary batches differ far less
_CLEARLY_STARVED = 0.3  # of a step: with such a wait the loader is to blame, whatever its pace


def loader_starved(context: Context) -> RuleResult | None:
    loop, predictor = context.loop, context.predictor
    share = _starved_share(loop)
    if not share >= _STARVED or _evenly_matched(loop):
        return None
    (name, name_share), runner_up = _costliest_loading(loop)
    seen = Evidence(wait=share * loop.step_time, share=share, workers=loop.workers)
    waiting = f"{seconds(seen.wait)} a step ({percent(seen.share)})"
    if seen.workers:
        shown_as = "lock.acquire" if loop.settings.get("pin_memory") else "select.poll"
        message = (
            f"The loop is waiting for {count(seen.workers, 'worker')} {waiting}, which cProfile "
            f"shows as {shown_as}. "
        )
    else:
        message = f"Loading runs in the main process and takes {waiting}. "
    spent_on = "waiting for workers" if seen.workers else "loading in the main process"
    headline = f"Limited by data loading: {percent(seen.share)} of a step is spent {spent_on}"
    if not predictor.knows_fetches:
        message += "The workers sent no timings, so the cause was not measured."
        finding = Finding("loader_starved", name, message, None, evidence=vars(seen))
        return RuleResult(finding, None, f"{headline}.", share)

    if about_a_few := _explain_unseen_batches(loop, seen):
        finding = Finding(
            "loader_starved", wait_name(loop), message + about_a_few, None, evidence=vars(seen)
        )
        return RuleResult(finding, None, f"{headline}. {about_a_few}", share)

    if name_share:
        seen.share_of_loading = name_share
        seen.saving_if_twice_as_fast = predictor.saving(
            faster(loop.loading & loop.calls.named(name))
        )
        message += f"{name} takes {percent(seen.share_of_loading)} of loading"
        if runner_up[1] >= _STANDS_OUT:
            seen.runner_up, seen.runner_up_share = runner_up
            message += f", and {seen.runner_up} {percent(seen.runner_up_share)}"
        message += ". "
        seen.stands_out = name_share >= _untimed_loading(loop)
        headline += f", and {name} is the slowest {'part' if seen.stands_out else 'timed part'}"
    else:
        seen.saving_if_twice_as_fast = predictor.saving(Change(loading=0.5))
        message += "Nothing inside the loader was timed. "
    message += _explain_cpu_use(loop, seen)

    saving, action, fix = seen.saving_if_twice_as_fast, None, None
    if loop.settings.get("kind") != "iterable":  # a plain iterable can't have workers
        about_workers = _advise_on_workers(predictor, seen)
        message += about_workers
        if seen.best_workers > seen.workers:
            fix = about_workers
            # Whether a stream splits among workers was not measured, and many do not.
            action = None if loop.settings.get("iterable") else {"num_workers": seen.best_workers}
            if seen.saving_with_best_workers >= saving - _SAME_SAVING:
                saving = seen.saving_with_best_workers
    finding = Finding(
        "loader_starved", name, message.strip(), saving, evidence=vars(seen), action=action
    )
    return RuleResult(finding, fix, f"{headline}.", share, can_be_tuned=action is not None)


def about_to_starve(context: Context) -> RuleResult | None:
    """The loop has not waited yet, but the workers are slower than it is."""
    loop = context.loop
    if not loop.lives_on_first_batches or _starved_share(loop) >= _STARVED:
        return None
    (name, _), _ = _costliest_loading(loop)
    seen = Evidence(workers=loop.workers, loading_time=loop.pace, step_time=loop.step_time)
    pace = f"a step's data only every {seconds(seen.loading_time)}"
    message = (
        f"The loop hardly waited, since these steps used batches loaded during start-up. But "
        f"{count(seen.workers, 'worker')} can deliver {pace}, most of all for {name}, and the loop "
        f"needs it every {seconds(seen.step_time)}. Later steps will wait for them, which the "
        "samples per second and time per epoch here allow for."
    )
    return RuleResult(
        Finding("loader_starved", name, message, None, evidence=vars(seen)),
        headline=f"Limited by data loading once start-up is over: workers deliver {pace}.",
        share_explained=1.0,
    )


def compute_bound(context: Context) -> RuleResult | None:
    loop, predictor = context.loop, context.predictor
    costs = loop.costs(computing_calls(loop))
    computing = sum(costs.values())
    if len(loop.accelerators) > 1:  # they work side by side
        computing = min(computing, loop.step_time - loop.exposed_wait)
    share = min(ratio(computing, loop.step_time), 1.0)
    if not share >= MOSTLY or _evenly_matched(loop):
        return None
    if (loop.workers and _starved_share(loop) >= _STARVED) or loop.lives_on_first_batches:
        return None  # the workers set the pace, however much of the step the model fills
    name, cost = next(iter(costs.items()))
    named = loop.calls.named(name)
    seen = Evidence(computing_share=share, time=cost, share=min(cost / loop.step_time, 1.0))
    is_whole_backward = (named & loop.calls.outermost(loop.calls.in_stage("backward"))).any()
    if (loop.environment.get("world_size") or 1) > 1 and is_whole_backward:
        return _one_long_wait(loop, name, seen) or _exchanging_gradients(name, seen)

    headline = f"Limited by the model: computing takes {percent(seen.computing_share)} of a step"
    if loop.device and loop.device_time >= MOSTLY * loop.step_time:
        headline = f"Limited by the device: the model takes {percent(share)} of a step there"
    message = f"{name} costs the most, {seconds(seen.time)} a step"
    seen.forward = loop.costs(named & loop.calls.in_stage("forward")).get(name)
    seen.backward = loop.costs(named & loop.calls.in_stage("backward")).get(name)
    if seen.forward is not None and seen.backward is not None:
        message += f" ({seconds(seen.forward)} forward, {seconds(seen.backward)} backward)"
    if sum(loop.costs(loop.calls.with_children(named)).values()) > _WITH_INNER_CALLS * cost:
        message += ", not counting the calls inside it"
    seen.stands_out = cost >= _STANDS_OUT * computing
    saving = predictor.saving(faster(named if seen.stands_out else computing_calls(loop)))
    seen.saving_if_twice_as_fast = saving
    if seen.stands_out:
        headline += f", and {name} costs the most ({percent(seen.share)})."
        message += "."
    else:
        headline += f", spread over many layers; {name} costs the most, at {percent(seen.share)}."
        message += ", but no layer stands out."
    rates = context.rates
    if rates and rates.model and rates.is_normal and rates.model.time >= MOSTLY * loop.step_time:
        headline += " The model is simply large: it computes at a normal rate for this machine."
    message += _rule_out_loading(predictor, seen)
    finding = Finding("compute_bound", name, message, saving, evidence=vars(seen))
    return RuleResult(finding, None, headline, share, can_be_tuned=True)


def both_bound(context: Context) -> RuleResult | None:
    loop, predictor = context.loop, context.predictor
    if not _evenly_matched(loop):
        return None
    (loading_name, loading_share), _ = _costliest_loading(loop)
    faster_model = faster(computing_calls(loop))
    seen = Evidence(
        loading_time=loop.pace,
        main_time=loop.step_time - loop.exposed_wait,
        costliest_loading=loading_name if loading_share else None,
        costliest_computing=next(iter(loop.costs(computing_calls(loop)))),
        saving_from_model=predictor.saving(faster_model),
        saving_from_loading=predictor.saving(Change(loading=0.5)),
        saving_from_both=predictor.saving(replace(faster_model, loading=0.5)),
    )
    message = (
        f"The workers deliver a step's data every {seconds(seen.loading_time)} (most of all "
        f"{seen.costliest_loading or 'loading that is not timed'}), and the main process needs "
        f"{seconds(seen.main_time)} for it (most of all {seen.costliest_computing}). "
        "Either one would hold up the other, so both must get faster."
    )
    name = loading_name if seen.loading_time > seen.main_time else seen.costliest_computing
    return RuleResult(
        Finding("both_bound", name, message, seen.saving_from_both, evidence=vars(seen)),
        headline="Limited by both data loading and the model, which take about as long: "
        "speeding up one alone gains little.",
        share_explained=1.0,
        can_be_tuned=True,
    )


def _one_long_wait(loop: Loop, name: str, seen: Evidence) -> RuleResult | None:
    """A rank that hangs or dies holds the others up once, which says nothing of the exchange."""
    spent = loop.of_calls(loop.cost, loop.calls.named(name)) * loop.steady
    worst = np.argmax(spent)
    if loop.steady_steps < FEW_STEPS or spent[worst] < MOSTLY * total(spent):
        return None
    seen.slowest_step, seen.longest_time = int(loop.steps["step"][worst]), spent[worst]
    seen.stands_out = False
    message = (
        f"In step {seen.slowest_step:,} alone, rank {loop.rank} spent {seconds(seen.longest_time)} "
        "in backward but in no layer, where ranks wait for each other. Look for a rank that "
        "stalled or failed then."
    )
    finding = Finding("compute_bound", name, message, None, evidence=vars(seen))
    return RuleResult(finding, None, message, seen.computing_share)


def _exchanging_gradients(name: str, seen: Evidence) -> RuleResult:
    message = (
        f"{name} spends {seconds(seen.time)} a step in no layer. That is where ranks exchange "
        "gradients and wait for the slowest. With every rank's file loaded and no straggler found, "
        "suspect the exchange itself: the network, or the size of the gradients."
    )
    headline = (
        f"{percent(seen.share)} of a step is in backward but in no layer, which may be a wait for "
        "other ranks or the exchange of gradients."
    )
    finding = Finding("compute_bound", name, message, None, evidence=vars(seen))
    return RuleResult(finding, None, headline, seen.computing_share)


def computing_calls(loop: Loop) -> Flags:
    """The main process's own work on a batch: transforms, layers, loss and optimizer."""
    return loop.calls.in_loop & loop.calls.in_stage(*COMPUTING) & ~loop.loading


def computing_time(loop: Loop) -> float:
    return sum(loop.costs(computing_calls(loop)).values())


def computing_share(loop: Loop) -> float:
    return min(ratio(computing_time(loop), loop.step_time), 1.0)


def _starved_share(loop: Loop) -> float:
    """The share of a step that waits for loading, and not for a sampler or a finished batch."""
    waits = loop.waits
    if not loop.workers:
        sampling = loop.calls.with_children(loop.calls.in_stage("sampler")) & loop.loading
        return ratio(loop.exposed_wait - loop.mean_of(loop.self_time, sampling), loop.step_time)
    others = waits.in_main
    if loop.device:  # which `exposed_wait` has lost already
        others = np.maximum(others - loop.device.blocked_in_waits, 0.0)
    if not loop.workers_never_rest:  # else the loop would wait for loading in place of these
        others = others + waits.transfer + waits.unexplained
    return ratio(loop.exposed_wait - loop.per_step(loop.of_batches(others)), loop.step_time)


def _fetching_calls(loop: Loop) -> Flags:
    """The calls that a worker makes, or would if there were one."""
    sampling = loop.calls.with_children(loop.calls.in_stage("sampler"))
    fetching = loop.loading & ~loop.calls.in_stage("wait") & ~sampling
    if (in_threads := in_stream_threads(loop.calls)).any():
        return (fetching | in_threads) & ~loop.calls.named(THREADED_STAGE)
    return fetching


def _evenly_matched(loop: Loop) -> bool:
    """Whether the workers and the model take about as long as each other."""
    work, (least, most) = loop.step_time - loop.exposed_wait, _EVEN_PACE
    if not least <= ratio(loop.pace, work) <= most or _starved_share(loop) > _CLEARLY_STARVED:
        return False
    return computing_time(loop) >= MOSTLY * work


def _costliest_loading(loop: Loop) -> list[tuple[str, float]]:
    """The two costliest names, with their shares of loading. The wait, at 0, fills any gap."""
    costs = loop.costs(_fetching_calls(loop))
    whole = max(loop.fetching, sum(costs.values()))
    shares = [(name, cost / whole) for name, cost in costs.items()]
    return (shares + [(wait_name(loop), 0.0)] * 2)[:2]


def _untimed_loading(loop: Loop) -> float:
    """The share of loading that lies in no timed call."""
    timed = sum(loop.costs(_fetching_calls(loop)).values())
    return 1 - ratio(timed, max(loop.fetching, timed))


# Each function below adds its figures to the evidence, and returns them as a sentence.


def _explain_unseen_batches(loop: Loop, seen: Evidence) -> str:
    """Under a budget, a rare slow batch seldom falls in a detailed step."""
    steps = loop.step_of_batch[loop.steady_batches]
    fetches = loop.batches["fetch_time"][loop.steady_batches]
    slow = ~loop.detailed[steps] & (fetches > _UNUSUAL_BATCH * median(fetches))
    if not (total(fetches[slow]) > MOSTLY * total(fetches) and _untimed_loading(loop) > MOSTLY):
        return ""
    worst = np.argmax(np.where(slow, fetches, 0.0))
    seen.slow_batches, seen.stands_out = np.count_nonzero(slow), False
    seen.slowest_step, seen.longest_time = int(loop.steps["step"][steps[worst]]), fetches[worst]
    seen.median_time = median(fetches)
    return (
        f"Most of loading went to {count(seen.slow_batches, 'slow batch', 'slow batches')}: that "
        f"of step {seen.slowest_step:,} took {seconds(seen.longest_time)}, against a median of "
        f"{seconds(seen.median_time)}. Samples were not timed there, so the cause was not "
        "measured; `timepatch run` and profile() time every sample."
    )


def _explain_cpu_use(loop: Loop, seen: Evidence) -> str:
    use = fetch_cpu(loop)
    if use is None:
        return ""
    seen.cpu_share, seen.queued_share, seen.idle_share = use.computing, use.queued, use.idle
    if (seen.queued_share or 0) > max(seen.cpu_share, seen.idle_share):
        return "Loading mostly queues for a core. "
    if seen.cpu_share >= seen.idle_share:
        return "Loading is mostly computation. "
    causes = "I/O, sleep or a fight for cores" if seen.queued_share is None else "I/O or sleep"
    return f"Loading is mostly off the CPU ({causes}). "


def _advise_on_workers(predictor: Predictor, seen: Evidence) -> str:
    loop = predictor.loop
    seen.cores = loop.cores
    seen.best_workers, step_time = best_count(predictor)
    seen.saving_with_best_workers = 1 - step_time / predictor.baseline
    if seen.best_workers == seen.workers:
        if not seen.workers and ratio(loop.fetching, loop.batches_per_step) < _QUICK_BATCH:
            return "A batch loads so quickly that workers may cost more than they save."
        needs_cores = getattr(seen, "idle_share", 1.0) < MOSTLY
        if not (needs_cores and seen.cores and candidate_counts(predictor)):
            return "More workers would gain little."
        others = " with other programs" if predictor.shares_cores else ""
        cores = count(seen.cores, "core")
        return f"More workers would gain little: they would only share the {cores}{others}."
    words = f"num_workers={seen.best_workers} would {gain(seen.saving_with_best_workers)}"
    if loop.settings.get("iterable"):
        words += ", if the dataset splits its stream among them"
    if step_time * (loop.epoch_length or math.inf) < _SHORT_EPOCH:
        words += ", though in so short an epoch starting them may cost more"
    return f"{words}."


def _rule_out_loading(predictor: Predictor, seen: Evidence) -> str:
    loop = predictor.loop
    if not loop.batches_per_step or not predictor.knows_fetches:
        return ""
    free = seen.saving_if_loading_were_free = predictor.saving(Change(loading=0.0, transfer=0.0))
    if loop.workers:
        seen.workers_busy_share = min(loop.pace / loop.step_time, 1.0)
    if free >= WORTH_TRYING:
        return ""
    if not loop.workers and loop.accelerators:
        # The table shows a long wait for each batch, which needs explaining. A short one does not.
        if loop.wait < WORTH_TRYING * max(loop.step_time, loop.device_time):
            return ""
        return " The device has work queued while a batch loads, which hides that time."
    if not loop.workers:
        return " Loading is not the limit."
    who = "The worker keeps" if loop.workers == 1 else "The workers keep"
    busy = percent(seen.workers_busy_share)
    return f" {who} up (busy {busy} of the time), so loading is not the limit."
