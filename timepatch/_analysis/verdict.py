"""The report's opening sentences, and the one name that is most to blame."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from timepatch._analysis.blame import guilty_line
from timepatch._analysis.breakdown import wait_name
from timepatch._analysis.caveats import FEW_STEPS
from timepatch._analysis.lines import line_costs, slowest_line
from timepatch._analysis.loops import UNTIMED, Loop
from timepatch._analysis.predict.predictor import Predictor
from timepatch._analysis.predict.workload import Change, faster
from timepatch._analysis.rules.rule import WORTH_TRYING, RuleResult
from timepatch._analysis.thresholds import MOSTLY
from timepatch._analysis.units import count, percent, seconds
from timepatch._analysis.wording import in_loop, in_words, line_name, quoted
from timepatch._tables.arrays import ratio

_NEARLY_ALL_STEP_TIME = 0.95  # a loop with this share speaks for the whole run
_LOSES_A_TIE = 0.99  # a rule that explains the same time has more to say about it
_CLEARLY_MORE = 0.01  # of a step; predicted savings that differ by less are alike
_NO_RULE_OF_THEIR_OWN = ("call", "callback", "checkpoint")  # stages
_TRY_TUNE = "To find which fixes work on this job, use timepatch.tune() or `timepatch tune`."


def verdict(loop: Loop, share_of_run: float, results: Sequence[RuleResult]) -> str:
    """What limits the loop, and the best fix. `share_of_run` is of all loops' step time."""
    with_headlines = [one for one in results if one.headline]
    cause = max(with_headlines, key=lambda one: one.share_explained, default=None)
    explained, headline = _plain_headline(loop)
    # One slow line is the better answer, also where quicker ones add up to more beside it.
    if cause and (cause.share_explained >= explained or _is_most_of(cause, explained)):
        explained, headline = cause.share_explained, cause.headline or ""
    else:
        cause = None
    sentences = [headline]
    if loop.steady_steps < FEW_STEPS:
        sentences.append(f"This rests on only {count(loop.steady_steps, 'step')}.")
    elif not math.isinf(explained):
        sentences += [fix for fix in _fixes(cause, results) if fix not in headline]
        if any(one.can_be_tuned for one in results if one is cause or not one.headline):
            sentences.append(_TRY_TUNE)
    if share_of_run < _NEARLY_ALL_STEP_TIME:
        where = in_loop(loop.loader, loop.mode if loop.mode == "train" or not loop.loader else None)
        sentences.insert(0, f"{where} ({percent(share_of_run)} of all step time):")
    return " ".join(sentences)


def _is_most_of(cause: RuleResult, share: float) -> bool:
    return cause.finding.location is not None and cause.share_explained >= MOSTLY * share


def _fixes(cause: RuleResult | None, results: Sequence[RuleResult]) -> list[str]:
    """The fix for the headline's cause. Then a loss that limits no step, if that one is larger."""

    def saving(result: RuleResult | None) -> float:
        worth = (result.finding.saving or 0.0) if result and result.fix else 0.0
        return worth if worth >= WORTH_TRYING else 0.0

    beside = max((one for one in results if not one.headline), key=saving, default=None)
    offered = [cause, beside] if saving(beside) > saving(cause) else [cause]
    return [one.fix for one in offered if one and one.fix and saving(one)]


def _plain_headline(loop: Loop) -> tuple[float, str]:
    """The share explained and a headline, for what no rule covers: untimed code, and own calls."""
    costs = loop.costs(loop.calls.in_loop)
    untimed = loop.per_step(loop.untimed_work)
    if loop.device:  # the host's work holds nothing up while the device has its own
        untimed = min(untimed, max(loop.step_time - loop.device_time, 0.0))
    name, cost = next(iter(costs.items()), ("", 0.0))
    share = float(np.nan_to_num(ratio(max(cost, untimed), loop.step_time)))
    if cost <= untimed:
        largest = f"The largest part of a step, {percent(share)}, is"
        return _LOSES_A_TIE * share, f"{largest} {_untimed_code(loop, untimed)}"
    headline = (
        f"A step takes {seconds(loop.step_time)}, and {in_words(name)} costs the most "
        f"({percent(share)})."
    )
    if line := guilty_line(loop, name):
        headline += f" Its slow line is {quoted(line)}."
    has_no_rule = (loop.calls.named(name) & loop.calls.in_stage(*_NO_RULE_OF_THEIR_OWN)).any()
    return _LOSES_A_TIE * share if has_no_rule else 0.0, headline


def _untimed_code(loop: Loop, untimed: float) -> str:
    lines = [line for line in line_costs(loop) if line.inside is None and not line.in_worker]
    if not lines:
        return "code that is not timed. Pass its objects to profile(), or use timepatch.span()."
    if sum(line.per_step for line in lines) < MOSTLY * untimed:
        return "unexplained: it is in no timed call or line. Narrow it down with timepatch.span()."
    slowest = f"{seconds(lines[0].per_step)}, is {quoted(lines[0])}"
    if guilty_line(loop, UNTIMED):
        return f"your own code. Most of it, {slowest}."
    return f"your own code, spread over many lines. The slowest, at {slowest}."


def bottleneck(predictor: Predictor) -> str | None:
    """The name whose speed-up would gain most."""
    loop, calls = predictor.loop, predictor.loop.calls
    waits = calls.in_stage("wait") & loop.own_calls & calls.in_loop
    loading = loop.costs(loop.loading)
    if loop.lives_on_first_batches and loading:
        return next(iter(loading))
    working = loop.costs(calls.in_loop & ~loop.loading & ~waits)
    spent = dict(working)
    for name, cost in _felt_loading(loop, loading or loop.costs(waits)).items():
        spent[name] = spent.get(name, 0.0) + cost
    if not spent:  # the steps were marked in one thread, and the work done elsewhere
        spent = loop.costs(np.ones(len(calls), dtype=bool))
    best = max(spent, key=spent.__getitem__, default=None)
    line = slowest_line(loop)
    on_host = line and not line.in_worker and not loop.accelerators
    if line and on_host and line.per_step > max(spent.values(), default=0.0):
        best = line_name(line)
    if not (loop.workers and loading and best) or best in loading or best == wait_name(loop):
        return best
    # Time saved in the main process is only waited away if the workers set the pace.
    slowest_load = next(iter(loading))
    in_main = faster(calls.named(best)) if best in working else Change(untimed=0.5)
    from_loading = predictor.saving(faster(loop.loading & calls.named(slowest_load)))
    return slowest_load if from_loading > predictor.saving(in_main) + _CLEARLY_MORE else best


def _felt_loading(loop: Loop, loading: dict[str, float]) -> dict[str, float]:
    """Share the wait that holds the loop up among the calls that it waits for."""
    exposed = float(np.nan_to_num(ratio(loop.exposed_wait, loop.wait), nan=1.0))
    if loop.workers and loop.costs(loop.loading):
        transfer = loop.per_step(loop.of_batches(loop.waits.transfer))
        felt = (loop.wait - transfer) / max(loop.fetching, sum(loading.values()))
        loading = {name: cost * felt for name, cost in loading.items()}
        loading[wait_name(loop)] = transfer
    return {name: cost * exposed for name, cost in loading.items()}
