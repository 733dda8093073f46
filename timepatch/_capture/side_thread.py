"""Threads of our own, which the program does not notice."""

from __future__ import annotations

import _thread
import signal
from collections.abc import Callable

from timepatch._faults import contained


def start_side_thread(work: Callable[[], None]) -> None:
    """`threading` does not list it, exit does not wait for it, and it takes no signal."""

    def run() -> None:
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with contained("keep a thread of its own running"):
            work()

    _thread.start_new_thread(run, ())
