"""Put an earlier value back into the very same object, and write only where it differs."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable
from types import CellType
from typing import Any

import numpy as np
import torch

from timepatch._patching.lookup import is_a
from timepatch._patching.patches import ABSENT
from timepatch._time_batch import kinds
from timepatch._time_batch.walk import Binding

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size


def _is_same(these: Any, those: Any) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _stays(now: Any, before: Any) -> bool:
    """A file that the step opened is kept, since the one before it may have been closed."""
    return now is before or is_a(now, kinds.OUTSIDE)


def refill(container: Any, contents: list[Any]) -> None:
    if not _is_same(container, contents):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)


def refill_dict(
    held: Any,
    contents: dict[Any, Any],
    is_left: Callable[[Any], bool],
    stays: Callable[[Any, Any], bool] = _stays,
) -> None:
    now = dict(held.items())
    if _is_same(now, contents) and _is_same(now.values(), contents.values()):
        return
    for key in {**now, **contents}:
        value = contents.get(key, ABSENT)
        if not (stays(now.get(key, ABSENT), value) or is_left(key)):
            held.__delitem__(key) if value is ABSENT else held.__setitem__(key, value)
    if not _is_same([key for key in held if key in contents], contents):  # in another order
        for key in [key for key in contents if key in held]:
            held[key] = held.pop(key)


def in_slot(holder: Any, slot: Any) -> Any:
    try:
        return slot.__get__(holder)
    except AttributeError:
        return ABSENT


def refill_slot(holder: Any, slot: Any, value: Any) -> None:
    if not _stays(in_slot(holder, slot), value):
        slot.__delete__(holder) if value is ABSENT else slot.__set__(holder, value)


def value_of(variable: Binding) -> Any:
    owner, name = variable
    if isinstance(owner, CellType):
        with contextlib.suppress(ValueError):  # it is not set yet
            return owner.cell_contents
        return ABSENT
    return (owner if isinstance(owner, dict) else vars(owner)).get(name, ABSENT)


def assign(variable: Binding, value: Any, stays: Callable[[Any, Any], bool] = _stays) -> None:
    owner, name = variable
    if stays(value_of(variable), value):
        return
    if isinstance(owner, dict):
        owner.pop(name) if value is ABSENT else owner.update({name: value})
    else:
        name = "cell_contents" if isinstance(owner, CellType) else name
        delattr(owner, name) if value is ABSENT else setattr(owner, name, value)


def refill_values(storage: Any, values: Any, may_be_data: bool) -> None:
    is_dense = storage.layout is torch.strided
    if is_dense and 0 in storage.stride() and storage.numel() > 1:
        return  # an expanded tensor can't be written to, and so has not been
    if may_be_data and is_dense and storage.is_cpu and _has_same_bits(storage, values):
        return  # it may be mapped from a file, even a read-only one
    with torch.inference_mode(storage.is_inference()):
        storage.copy_(values)


def refill_array(array: Any, values: Any) -> None:
    if array.tobytes() != values.tobytes():  # it may be mapped from a file
        np.copyto(array, values)


def _has_same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one.is_floating_point():  # as numbers, NaN differs from itself
        one, other = (tensor.view(_INTEGERS[tensor.itemsize]) for tensor in (one, other))
    return torch.equal(one, other)


def refill_leaf(tensor: Any, storage: Any, learns: bool, gradient: Any) -> None:
    if not tensor.is_leaf:  # as `total += loss` makes it
        tensor.detach_()
    tensor.grad = None
    tensor.data = storage
    tensor.requires_grad, tensor.grad = learns, gradient
