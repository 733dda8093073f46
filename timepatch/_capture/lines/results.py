"""A checksum of what a line gave, to tell whether it is the same each time. No user's code runs."""

from __future__ import annotations

import ctypes
import itertools
import zlib
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from timepatch._capture.discovery import parts
from timepatch._capture.memory.saved_internals import storage_of
from timepatch._capture.torch_internals import plain_tensors
from timepatch._patching.lookup import HEAP_TYPE, is_a, library_of

# Of anything longer, about so many are compared, spread evenly over it.
_ELEMENTS, _ITEMS = 16_384, 32  # numbers or bytes, and objects
_SMALL_DICT = 512
_MOST_VALUES, _DEPTH = 400, 16
_LEAST_BYTES = 64  # a flag or a label may well be the same by chance
_SCALARS = (bool, int, float, complex, type(None), torch.dtype, torch.device)
_NEAREST = 0  # Pillow's quickest way to resize


class _OpaqueError(Exception):
    """Some of the value lies where it can't be read, as in a file or in C."""


def result_checksum(values: list[Any], seed: int) -> int | None:
    """None if they are too small to tell apart, or can't be read."""
    found, size = seed, 0
    try:
        with plain_tensors():
            for piece in itertools.islice(_pieces(values, _DEPTH), _MOST_VALUES):
                found, size = zlib.crc32(piece, found), size + len(piece)
    except (_OpaqueError, RuntimeError, ValueError):  # such as of an image that was closed
        return None
    return found if size >= _LEAST_BYTES else None


def _pieces(value: Any, depth: int) -> Iterator[bytes]:
    kind = type(value)
    if kind in _SCALARS or is_a(value, np.generic):
        yield str(hash(value) if kind is int else value).encode()
    elif kind in (str, bytes, bytearray):
        piece = _spread(value, len(value))
        yield piece.encode(errors="replace") if kind is str else piece
    elif is_a(value, torch.Tensor):
        yield repr(value.shape).encode() + _spread(*_memory_of(value))
    elif kind is np.ndarray and not value.dtype.hasobject:
        yield repr(value.shape).encode() + _spread(value.flat, value.size).tobytes()
    elif kind in (list, tuple) and _is_of_numbers(value):  # such as a few tokens, and padding
        yield np.fromiter(map(hash, _spread(value, len(value))), np.int64).tobytes()
    elif not is_a(value, (type, FunctionType, ModuleType)):
        items = _items(value) if depth else ()
        yield str(len(items)).encode()
        for item in items[:: max(len(items) // _ITEMS, 1)]:
            yield from _pieces(item, depth - 1)


def _spread(data: Any, length: int) -> Any:
    """An odd stride reaches each byte of a number, and more of a picture than its blank edge."""
    return data[0 : length : length // _ELEMENTS | 1]


def _is_of_numbers(items: Any) -> bool:
    return len(items) > _ITEMS and {*map(type, _spread(items, len(items)))} <= {int, float, bool}


def _memory_of(tensor: torch.Tensor) -> tuple[Any, int]:
    """From its first element to its last. `numpy()` would leave the tensor unable to grow."""
    is_plain = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
    if not is_plain or storage_of(tensor) is None or not tensor.numel() or not tensor.data_ptr():
        raise _OpaqueError
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    length = (last + 1) * tensor.element_size()
    if tensor.storage_offset() * tensor.element_size() + length > tensor.untyped_storage().nbytes():
        raise _OpaqueError  # its storage has been freed
    return (ctypes.c_char * length).from_address(tensor.data_ptr()), length


def _items(value: Any) -> Any:
    """What a collection or an object holds, as a sequence."""
    kind = type(value)
    if kind in (list, tuple):
        return value
    if kind is np.ndarray:
        return value.flat
    if is_a(value, dict):
        is_small = dict.__len__(value) <= _SMALL_DICT
        return list(dict.items(value)) if is_small else _some_entries(value)
    if is_a(value, (set, frozenset)) and library_of(kind) == "builtins":
        return [len(value), *itertools.islice(value, _ITEMS)]
    if library_of(kind) == "pandas" and kind.__name__ in ("DataFrame", "Series"):
        return [value.shape, value.iloc[:: max(len(value) // _ITEMS, 1)].to_numpy()]
    if (kind.__module__, kind.__name__) == ("PIL.Image", "Image"):  # a file's would be loaded
        return [value.size, value.resize((_ITEMS, _ITEMS), _NEAREST).tobytes()]
    held = parts.attributes(value)
    if not held or not all(base.__flags__ & HEAP_TYPE for base in kind.__mro__[:-1]):
        raise _OpaqueError
    return list(held.values())


def _some_entries(value: dict[Any, Any]) -> list[Any]:
    length = dict.__len__(value)
    return [length, *itertools.islice(dict.items(value), 0, None, length // _ITEMS)]
