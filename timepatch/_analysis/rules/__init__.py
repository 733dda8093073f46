"""The rules that produce findings, one file for each family.

To add a finding, write a function from `Context` to `Explanation | None`, list it in `RULES`, and
describe its code and evidence in docs/findings.md.
"""

from __future__ import annotations

from timepatch._analysis.path import Part
from timepatch._analysis.rules import (
    communication,
    compiling,
    contention,
    device,
    device_idling,
    device_pace,
    drift,
    garbage,
    generation,
    gradients,
    idle_workers,
    lines,
    loader_pace,
    long_stall,
    memory_growth,
    memory_spike,
    model_pace,
    operators,
    padding,
    ranks,
    restarts,
    row_by_row,
    sampler,
    samples,
    stalls,
    switches,
    worker_memory,
    workers,
)
from timepatch._analysis.rules.rule import Context, Explanation, FindingRule, Role

# From the most specific to the most general, since time that one rule has explained is not
# explained again: a wait that a few samples cause is no reason to blame the whole loader.
RULES: tuple[FindingRule, ...] = (
    drift.sudden_slowdown,
    ranks.rank_straggler,
    ranks.changing_straggler,
    communication.communication_bound,
    memory_growth.memory_growth,
    memory_spike.memory_spike,
    worker_memory.worker_memory,
    contention.busy_thread,
    contention.oversubscribed,
    device.accelerator_unused,
    device_pace.untimed_on_device,
    device_idling.planning,
    device_idling.allocating,
    device_idling.work_on_host,
    device.sync_point,
    device.slow_copy,
    restarts.loader_restarted,
    compiling.recompiles,
    row_by_row.row_by_row,
    garbage.gc_pause,
    sampler.slow_sampler,
    stalls.warm_up,
    switches.debug_mode,
    stalls.periodic_stall,
    drift.slowing_down,
    long_stall.long_stall,
    samples.slow_sample,
    idle_workers.idle_workers,
    workers.slow_startup,
    workers.slow_transfer,
    operators.slow_operator,
    generation.slow_generation,
    device_pace.launch_bound,
    gradients.wasted_gradients,
    padding.padding_waste,
    model_pace.both_bound,
    loader_pace.loader_starved,
    loader_pace.about_to_starve,
    model_pace.compute_bound,
    lines.own_code,
    workers.unused_prefetch,
)
# Other loops, such as validation, are examined only by the rules of these files.
_FOR_EVERY_LOOP = {
    family.__name__
    for family in (
        generation,
        idle_workers,
        lines,
        loader_pace,
        long_stall,
        restarts,
        row_by_row,
        sampler,
        samples,
        workers,
    )
}
_ALREADY_EXPLAINED = 0.7  # of a finding's part


def apply_rules(context: Context) -> list[Explanation]:
    found, explained = [], Part()
    for rule in RULES:
        applies = context.is_main_loop or rule.__module__ in _FOR_EVERY_LOOP
        if not applies or (one := rule(context)) is None:
            continue
        if not (one.part & explained).time >= _ALREADY_EXPLAINED * one.part.time > 0:
            found.append(one)
            explained |= one.part if one.role is Role.CAUSE else Part()
    return found
