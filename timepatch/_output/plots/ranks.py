"""Draw ranks against steps, shaded by how much each holds the others up."""

from __future__ import annotations

import itertools

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch, PathPatch
from matplotlib.path import Path
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from timepatch._output.plots.drawing import GREY, finish, say
from timepatch._tables.arrays import Integers
from timepatch._tables.rank_grid import SHADES, ExtraWork, RankGrid, shades

_MOST_ROWS, _MOST_COLUMNS = 64, 80  # a thinner row could be missed
_MOST_NAMED = 4
_COLOURS = ("#f3d27a", "#f2a541", "#e8603c", "#b0233a")  # for each of SHADES
_LIKE_THE_OTHERS = 0.15  # the opacity of grey


def draw_ranks(axes: Axes, grid: RankGrid) -> float:
    """Returns the height in inches that the picture needs."""
    if (excess := grid.excess(_MOST_COLUMNS)) is None:
        say(axes, "Fewer than two ranks took training steps")
        return 1.0
    span = int(excess.ranks[-1] - excess.ranks[0]) + 1
    per_row = -(-span // _MOST_ROWS)
    rows = np.full((-(-span // per_row), len(excess.edges) - 1), -1)
    np.maximum.at(rows, (excess.ranks - excess.ranks[0]) // per_row, shades(excess.shares))
    tops = excess.ranks[0] + per_row * np.arange(len(rows) + 1) - 0.5

    legend: dict[str, Artist] = {}
    for shade, colour in reversed(list(enumerate((GREY, *_COLOURS)))):
        style = {"facecolor": colour, "alpha": None if shade else _LIKE_THE_OTHERS, "linewidth": 0}
        axes.add_artist(PathPatch(_cells(rows, shade, excess.edges, tops), **style))
        name = f"over {SHADES[shade - 1]:.0%}" if shade else "like the others"
        legend[name] = Patch(**style)  # type: ignore[arg-type]
    axes.set(xlim=excess.edges[[0, -1]], ylim=tops[[-1, 0]], xlabel="step", ylabel="rank")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
        axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    if per_row > 1:
        _name_slowest(axes, excess, per_row)
    title = "Each rank's own work beyond the middle rank's, as a share of a step"
    finish(axes, title + (f" (the most of each {per_row} ranks)" if per_row > 1 else ""), legend)
    return float(np.clip(1.0 + 0.2 * len(rows), 2.0, 4.5))


def _cells(rows: Integers, shade: int, edges: Integers, tops: Integers) -> Path:
    """One shape for all the cells of a shade, since the page may hold no image and little text."""
    corners = []
    for row, top, bottom in zip(rows, tops, tops[1:], strict=False):
        for is_shade, run in itertools.groupby(range(len(row)), (row == shade).__getitem__):
            if is_shade:
                columns = list(run)
                left, right = edges[columns[0]], edges[columns[-1] + 1]
                corners.append([(left, top), (right, top), (right, bottom), (left, bottom)])
    return Path.make_compound_path_from_polys(np.reshape(corners, (-1, 4, 2)))


def _name_slowest(axes: Axes, excess: ExtraWork, per_row: int) -> None:
    """Above where each is furthest behind, as far as there is room."""
    named: list[int] = []
    for row in excess.standing_out()[:_MOST_NAMED]:
        rank, shares = int(excess.ranks[row]), np.nan_to_num(excess.shares[row])
        has_room = all(abs(rank - other) > 3 * per_row for other in named)
        if has_room and shares.max() >= SHADES[1]:
            named.append(rank)
            column = int(np.argmax(shares >= shares.max() / 2))
            is_left, is_top = column < 0.9 * len(shares), rank - excess.ranks[0] < 4 * per_row
            axes.annotate(
                f"rank {rank}",
                (excess.edges[column + (not is_left)], rank + per_row * (1 if is_top else -1)),
                ha="left" if is_left else "right",
                va="top" if is_top else "bottom",
                fontsize=9,
            )
