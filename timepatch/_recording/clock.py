"""The clocks. Tests replace `now` before they start a recorder."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

# Nanoseconds, comparable between the processes of one machine.
now: Callable[[], int] = time.perf_counter_ns

# Nanoseconds on a core for this thread, the same for its process, and waiting for a core.
Usage = tuple[int, int, int | None]

_STATISTICS = "/proc/thread-self/schedstat"


def usage() -> Usage:
    return time.thread_time_ns(), time.process_time_ns(), _runqueue_wait()


def spent(before: Usage, after: Usage) -> Usage:
    waited = None if before[2] is None or after[2] is None else after[2] - before[2]
    return after[0] - before[0], after[1] - before[1], waited


def _runqueue_wait() -> int | None:
    try:
        descriptor = os.open(_STATISTICS, os.O_RDONLY)
        try:
            on_core, waiting, _ = map(int, os.read(descriptor, 96).split())
        finally:
            os.close(descriptor)
    except (OSError, ValueError):  # not Linux
        return None
    return waiting if on_core else None  # all zeros where the kernel keeps no statistics
