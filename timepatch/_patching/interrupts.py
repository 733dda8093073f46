"""Hold signals back: Ctrl-C while patches are half made, and the exit of a child of ours."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType


def uninterrupted() -> contextlib.AbstractContextManager[None]:
    """A SIGINT that arrives inside the block is handed to its usual handler after it."""
    return _held_back(signal.SIGINT)


def child_exit_hidden() -> contextlib.AbstractContextManager[None]:
    """For a block that starts a child and waits for it: spare the program's SIGCHLD handler.

    The handler is still called, after the block, if one of the program's own children has news.
    """
    if not hasattr(os, "waitid"):
        return contextlib.nullcontext()
    return _held_back(signal.SIGCHLD, is_still_due=_a_child_has_news)


@contextlib.contextmanager
def _held_back(number: int, is_still_due: Callable[[], bool] = lambda: True) -> Iterator[None]:
    usual = signal.getsignal(number)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield
        return
    held: list[FrameType | None] = []
    try:
        signal.signal(number, lambda _, frame: held.append(frame))
        yield
    finally:
        signal.signal(number, usual)
        if held and is_still_due():
            usual(number, held.pop())


def _a_child_has_news() -> bool:
    """Whether one has ended, stopped or continued. It is left to be waited for."""
    changes = os.WEXITED | os.WSTOPPED | os.WCONTINUED
    try:
        return os.waitid(os.P_ALL, 0, changes | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:
        return False
