"""The private names of torch that show when it compiles, and keep it away from our own code."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from timepatch._capture.probe import Probe

_CONVERTER = "torch._dynamo.convert_frame"


def has_compiled() -> bool:
    """Whether `torch.compile` has worked on any function in this process."""
    codes = getattr(sys.modules.get(_CONVERTER), "input_codes", None)
    return bool(getattr(codes, "seen", None))


def intercept_compiling(probe: Probe, around: Callable[..., Any]) -> None:
    """Send the compiling of each function through `around`, without importing the compiler."""
    probe.when_imported(
        _CONVERTER, lambda module: probe.intercept(module.ConvertFrameAssert, "__call__", around)
    )


def hide_from_compiler(code: CodeType) -> None:
    """Keep TorchDynamo from compiling a frame of ours, and from counting it toward its limits."""
    frames = _frame_evaluation()
    for inner in _with_nested(code):
        if hasattr(frames, "set_code_exec_strategy"):
            _skip(inner, callees=frames._FrameAction.DEFAULT)
        elif hasattr(frames, "skip_code"):
            frames.skip_code(inner)


def hide_with_callees(code: CodeType) -> None:
    """A trace function runs in the midst of compiled code, and what it calls must not compile.

    Releases that lack these names still skip our own functions, and the standard library's.
    """
    if hasattr(frames := _frame_evaluation(), "set_code_exec_strategy"):
        _skip(code, callees=frames._FrameAction.SKIP)


def _skip(code: CodeType, *, callees: object) -> None:
    frames = _frame_evaluation()
    frames.set_code_exec_strategy(
        code, frames._FrameExecStrategy(frames._FrameAction.SKIP, callees)
    )


def _frame_evaluation() -> Any:
    return getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
