"""Find out why PyTorch training is slow, without changing a line of it.

Names load on first use, so that recording needs no pandas and reading a saved run needs no torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from timepatch._faults import TimepatchWarning
from timepatch._version import __version__

if TYPE_CHECKING:
    from timepatch._timings import Timings

_HOMES = {
    "Timings": "_timings",
}

__all__ = [
    "TimepatchWarning",
    "Timings",
    "__version__",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'timepatch' has no attribute {name!r}")
    return getattr(importlib.import_module(f"timepatch.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
