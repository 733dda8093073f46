"""The private names of torch that counting FLOPs needs. If one is gone, FLOPs are missing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode


def running_node() -> Any:
    """The node of the graph that backward is at."""
    return torch._C._current_autograd_node()


def next_node_number() -> int:
    """Each thread numbers the nodes that it makes."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def watch_operators(
    formulas: dict[Any, Callable[..., int]], count: Callable[[Any, Any, int | None], None]
) -> contextlib.AbstractContextManager[Any]:
    """`count` is given each operator, its arguments, and its FLOPs if there is a formula."""

    class Watching(FlopCounterMode):
        """torch's counter, which hands each operator to `count` and keeps no totals."""

        def _count_flops(self, operator: Any, out: Any, args: Any, kwargs: Any) -> Any:
            formula = self.flop_registry.get(operator)
            count(operator, args, formula and formula(*args, **kwargs, out_val=out))
            return out

    counter = Watching(display=False, custom_mapping=formulas)
    # Its own tracker hooks tensors, which some backward passes refuse.
    counter.mod_tracker = _NoTracker()  # type: ignore[assignment]
    return counter


class _NoTracker:
    """Stands in for the counter's tracker of modules, and does nothing."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass
