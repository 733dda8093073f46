"""Draw step time over the run."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from timepatch._output.plots.drawing import COLOURS, GREY, finish, say, unit_for
from timepatch._recording.stages import STEP_PARTS
from timepatch._tables.schema import Recording

_MOST_COLUMNS = 400  # about two pixels each
_LEAST_COLUMNS = 10  # fewer would show no trend
_MOST_POINTS = 20_000  # over all ranks; it bounds the size of the page
_MOST_NAMED_RANKS = 8  # more colours than this can't be told apart


def draw_steps(axes: Axes, recording: Recording) -> float:
    """Returns the height in inches that the picture needs."""
    steps = recording.steps
    if steps.empty:
        say(axes, "No steps were recorded")
        return 1.0
    factor, unit = unit_for(steps["duration"].max())
    ranks = steps["rank"].nunique()
    columns = min(_MOST_COLUMNS, max(_MOST_POINTS // ranks, _LEAST_COLUMNS))
    numbers = steps["step"].astype("int64")
    first, last = int(numbers.min()), int(numbers.max())
    width = -(-(last + 1 - first) // columns)
    steps = steps.assign(column=first + (numbers - first) // width * width)
    draw = _stages_stacked if ranks == 1 else _line_per_rank
    legend = draw(axes, steps, width, factor)
    top = 1.08 * factor * (steps["duration"].max() or 1e-6)
    axes.set(xlim=(first - 0.5, last + 0.5), ylim=(0, top), xlabel="step", ylabel=unit)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    kind = "mean" if ranks == 1 else "slowest"
    finish(axes, "Step time" + (f", {kind} of each {width:,} steps" if width > 1 else ""), legend)
    return 3.0


def _stages_stacked(
    axes: Axes, steps: pd.DataFrame, width: int, factor: float
) -> dict[str, Artist]:
    stages = [stage for stage in STEP_PARTS if steps[stage].notna().any()]
    # A stage with no call in some step adds nothing to that step's height.
    means = steps[stages].fillna(0).groupby(steps["column"]).mean() * factor
    starts = means.index.to_numpy()
    edges = np.append(starts, starts[-1] + width) - 0.5
    floor = np.zeros(len(means))
    layers: dict[str, Artist] = {}
    for stage in stages:
        top = floor + means[stage].to_numpy()
        layers[stage] = axes.stairs(top, edges, baseline=floor, fill=True, color=COLOURS[stage])
        floor = top
    slowest = steps.groupby("column")["duration"].max().to_numpy() * factor
    (line,) = axes.plot(
        starts + (width - 1) / 2, slowest, color=GREY, drawstyle="steps-mid", lw=0.8
    )
    return {"slowest step" if width > 1 else "whole step": line, **dict(reversed(layers.items()))}


def _line_per_rank(axes: Axes, steps: pd.DataFrame, width: int, factor: float) -> dict[str, Artist]:
    ranks = steps.groupby("rank")
    named = ranks.ngroups <= _MOST_NAMED_RANKS
    legend: dict[str, Artist] = {}
    for rank, own in ranks:
        slowest = own.groupby("column")["duration"].max() * factor
        (line,) = axes.plot(
            slowest.index.to_numpy() + (width - 1) / 2,
            slowest.to_numpy(),
            color=None if named else COLOURS["forward"],
            alpha=1 if named else 0.4,
            linewidth=1.2,
            marker="." if len(slowest) == 1 else "",
        )
        legend[f"rank {rank}" if named else f"each of {ranks.ngroups} ranks"] = line
    return legend
