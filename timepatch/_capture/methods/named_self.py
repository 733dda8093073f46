"""What a wrapper needs in order to stand in for `nn.Module.__call__`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def fit_for(owner: Any, name: str, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """The wrapper, in a form that is safe at `owner.name`.

    With `with_stack=True`, torch's profiler takes any frame that runs the code of `Module.__call__`
    for a layer, and reads its variable `self`. The process crashes if there is none.
    """
    if owner is not torch.nn.Module or name != "__call__":
        return wrapper

    def call_module(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(self, *args, **kwargs)

    return call_module
