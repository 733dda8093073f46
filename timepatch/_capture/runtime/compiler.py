"""Keep `torch.compile` from compiling our own functions."""

from __future__ import annotations

import functools
import sys
from types import FunctionType

from timepatch._capture.compiler_internals import hide_from_compiler
from timepatch._capture.probe import Probe, Starts

_CAPTURING = tuple(
    f"timepatch._{layer}"
    for layer in ("faults", "by_hand", "patching", "recording", "capture", "frameworks", "recorder")
)


class HiddenFrames(Probe):
    """Our frames run between a compiled function's graphs, and must not become graphs too."""

    starts, in_workers = Starts.ALWAYS, True

    def start(self) -> None:
        for name in list(sys.modules):
            if name.startswith(_CAPTURING):
                _hide_module(name)


@functools.cache
def _hide_module(name: str) -> None:
    module = sys.modules[name]
    owners = [module, *(value for value in vars(module).values() if isinstance(value, type))]
    for value in (value for owner in owners for value in vars(owner).values()):
        if isinstance(value, FunctionType) and value.__module__ == name:
            hide_from_compiler(value.__code__)
