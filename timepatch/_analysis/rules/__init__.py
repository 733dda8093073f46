"""The rules that produce findings, one file for each family.

To add a finding, write a function from `Context` to `RuleResult | None`, list it in `RULES`, and
describe its code and evidence in docs/findings.md.
"""

from __future__ import annotations

from enum import Enum, auto

from timepatch._analysis.rules import (
    compiling,
    cores,
    device,
    device_pace,
    drift,
    garbage,
    lines,
    loader_pace,
    memory_growth,
    memory_spike,
    model_pace,
    padding,
    ranks,
    restarts,
    sampler,
    samples,
    stalls,
    switches,
    worker_memory,
    workers,
)
from timepatch._analysis.rules.rule import Context, FindingRule, RuleResult


class AppliesTo(Enum):
    """Which loops a rule examines."""

    MAIN_LOOP = auto()  # the one with the most step time
    EVERY_LOOP = auto()  # also others that take a fair share of the time, such as validation


# Findings with equal savings are reported in this order.
RULES: dict[FindingRule, AppliesTo] = {
    drift.sudden_slowdown: AppliesTo.MAIN_LOOP,
    ranks.rank_straggler: AppliesTo.MAIN_LOOP,
    loader_pace.loader_starved: AppliesTo.EVERY_LOOP,
    loader_pace.about_to_starve: AppliesTo.EVERY_LOOP,
    samples.slow_sample: AppliesTo.EVERY_LOOP,
    workers.slow_startup: AppliesTo.EVERY_LOOP,
    workers.slow_transfer: AppliesTo.EVERY_LOOP,
    workers.unused_prefetch: AppliesTo.EVERY_LOOP,
    device.accelerator_unused: AppliesTo.MAIN_LOOP,
    device_pace.launch_bound: AppliesTo.MAIN_LOOP,
    device_pace.untimed_on_device: AppliesTo.MAIN_LOOP,
    model_pace.compute_bound: AppliesTo.MAIN_LOOP,
    model_pace.both_bound: AppliesTo.MAIN_LOOP,
    cores.oversubscribed: AppliesTo.MAIN_LOOP,
    stalls.periodic_stall: AppliesTo.MAIN_LOOP,
    device.sync_point: AppliesTo.MAIN_LOOP,
    device.slow_copy: AppliesTo.MAIN_LOOP,
    sampler.slow_sampler: AppliesTo.EVERY_LOOP,
    restarts.loader_restarted: AppliesTo.EVERY_LOOP,
    garbage.gc_pause: AppliesTo.MAIN_LOOP,
    compiling.recompiles: AppliesTo.MAIN_LOOP,
    switches.debug_mode: AppliesTo.MAIN_LOOP,
    drift.slowing_down: AppliesTo.MAIN_LOOP,
    lines.slow_line: AppliesTo.EVERY_LOOP,
    memory_growth.memory_growth: AppliesTo.MAIN_LOOP,
    memory_spike.memory_spike: AppliesTo.MAIN_LOOP,
    worker_memory.worker_memory: AppliesTo.MAIN_LOOP,
    padding.padding_waste: AppliesTo.MAIN_LOOP,
    stalls.warm_up: AppliesTo.MAIN_LOOP,
}

# A specific cause replaces a general one if it explains most of the same time: a wait that a few
# samples explain is no reason to blame the whole loader.
_MOST_OF_THE_SAME_TIME = 0.7


def apply_rules(context: Context, *, is_main_loop: bool) -> list[RuleResult]:
    chosen = [rule for rule in RULES if is_main_loop or RULES[rule] is AppliesTo.EVERY_LOOP]
    results = [result for rule in chosen if (result := rule(context))]
    return [one for one in results if not any(_replaces(other, one) for other in results)]


def _replaces(specific: RuleResult, general: RuleResult) -> bool:
    enough = _MOST_OF_THE_SAME_TIME * general.share_explained
    return general.finding.code in specific.replaces and specific.share_explained >= enough
