"""The finding about `torch.compile` compiling a function again."""

from __future__ import annotations

import re

import pandas as pd

from timepatch._analysis.events import commonest_location
from timepatch._analysis.findings import Finding
from timepatch._analysis.loops import Loop
from timepatch._analysis.rules.rule import WORTH_TRYING, Context, Evidence, Explanation, gain
from timepatch._analysis.units import count, percent, seconds
from timepatch._recording import events

# A healthy job recompiles in up to this many steps: for its last, smaller batch, and to evaluate.
_HEALTHY_STEPS = 2

_NUMBER = re.compile(r"^(\S+?)(?:\.item\(\)\)?)? == -?\d[\d.e+-]*$")
_SHAPE = re.compile(r"(size|stride) mismatch|\.size\(\)|\.stride\(\)")


def recompiles(context: Context) -> Explanation | None:
    loop = context.loop
    again, limits = map(loop.events_in_steps, (events.RECOMPILE, events.RECOMPILE_LIMIT))
    if again.empty and limits.empty:
        return None
    steps = loop.steps.codes("step")
    # In the first step, a function that several layers share is compiled for each of them.
    later = again[again["step"] != steps[0]]
    keeps_on = later["step"].nunique() > _HEALTHY_STEPS
    after_warm_up = later[later["step"].isin(steps[loop.steady])]
    part = context.path.named(events.COMPILING, events.COMPILING_BACKWARD)
    part = part.at_most(_time(loop, after_warm_up) / loop.steady_steps)
    share = context.path.share(part)
    if limits.empty and not share >= WORTH_TRYING:
        return None

    counted = later if limits.empty else again
    function, guard, location = _main_cause(later if limits.empty else limits)
    seen = Evidence(
        recompiles=len(counted),
        time=_time(loop, counted),
        share=share,
        function=function,
        guard=guard,
        hit_limit=not limits.empty,
    )
    often = f"{count(seen.recompiles, 'time')}, for {seconds(seen.time)} in all"
    message = f"torch.compile compiled again {often}. "
    if seen.guard:
        message += f"In {seen.function}, what it had assumed no longer held: {seen.guard}. "
    headline = f"Limited by compiling: torch.compile compiled again {often}"
    headline += f" ({percent(seen.share)} of the time)."
    saving, action = None, None
    if seen.hit_limit:
        message += (
            f"It then reached its limit on recompiling, so {seen.function or 'the function'} now "
            "runs uncompiled whenever no earlier version fits. "
        )
    if keeps_on or seen.hit_limit:
        fix, action = _advice(seen.guard or "")
        message += fix
        if share >= WORTH_TRYING:
            saving = share
            message += f" In these steps, not compiling again would {gain(saving)}."
    else:
        message += "This is paid once for each new kind of input, so a long run may hardly feel it."
        if seen.guard:
            message += f" {_advice(seen.guard)[0]}"
    finding = Finding("recompiles", events.COMPILING, message, saving, location, vars(seen), action)
    return Explanation(finding, headline, part)


def _time(loop: Loop, again: pd.DataFrame) -> float:
    """Seconds in these compilations, and in those of the backward graphs that came with them."""
    backward = loop.events_in_steps(events.BACKWARD_COMPILE)
    backward = backward[backward["step"].isin(again["step"])]
    return float(again["duration"].sum() + backward["duration"].sum())


def _main_cause(again: pd.DataFrame) -> tuple[str | None, str | None, str | None]:
    """The function, guard and line behind the most time. Guards that differ in numbers are one."""
    details = again["detail"].astype(object).fillna("")
    kinds = details.str.replace(r"\d[\d.e+-]*", "", regex=True)
    chosen = kinds == again["duration"].groupby(kinds).sum().idxmax()
    function, _, guard = details[chosen].iloc[-1].partition(": ")
    return function or None, guard or None, commonest_location(again[chosen])


def _advice(guard: str) -> tuple[str, dict[str, object] | None]:
    if _SHAPE.search(guard):
        advice = "The shapes vary: try torch.compile(dynamic=True), or padding to a few sizes."
        return advice, {"dynamic": True}
    if (number := _NUMBER.match(guard)) and not guard.startswith("len("):
        name = number[1].removeprefix("___as_tensor(").removesuffix(")")
        return f"The Python number {name} changes: make it a tensor.", None
    if guard:
        return "Keep that the same in every call, or move it out of the compiled code.", None
    return "Run with TORCH_LOGS=recompiles to see what changes.", None
