"""What a function needs in order to stand in for `nn.Module.__call__`."""

from __future__ import annotations

import functools
import sys
from types import FunctionType
from typing import Any


def fit_for(owner: Any, name: str, replacement: Any) -> Any:
    """The replacement, in a form that is safe at `owner.name`.

    With `with_stack=True`, torch's profiler takes any frame that runs the code of `Module.__call__`
    for a layer, and reads its variable `self`. The process crashes if there is none.
    """
    if name != "__call__" or type(replacement) is not FunctionType:
        return replacement
    if owner is not getattr(sys.modules.get("torch.nn"), "Module", None):
        return replacement

    @functools.wraps(replacement)
    def call_module(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return replacement(self, *args, **kwargs)

    vars(call_module).update(vars(replacement))  # so that `__wrapped__` still gives the original
    return call_module
