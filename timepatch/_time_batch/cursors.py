"""Notice that loading has moved a dataset on, so that training would begin at other samples."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from timepatch._capture.loader.dataset_state import first_changed, outlines
from timepatch._capture.loader.hazard_signs import is_cursor
from timepatch._capture.loader.reach import Reach, ReachedValue
from timepatch._patching.lookup import is_a
from timepatch._time_batch import watching
from timepatch._time_batch.walk import Found


def watch_cursors(dataset: Any) -> Iterator[tuple[Found, Callable[[], bool]]]:
    """They are not put back, since a counter may go with a position in a file that can't be."""
    reach = Reach({"dataset": dataset})

    def has_advanced(counter: ReachedValue) -> bool:
        return first_changed(Reach({"dataset": dataset}).parts, outlines([counter])) is not None

    for part in reach.parts:
        if is_cursor(part, reach, is_stream=is_a(dataset, IterableDataset)):
            found = Found(part.value, part.where)
            if is_a(part.value, (int, float)):
                yield found, functools.partial(has_advanced, part)
            else:
                yield found, watching.watch(part.value)
