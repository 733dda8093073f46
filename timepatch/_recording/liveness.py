"""Whether another process still runs."""

from __future__ import annotations

import psutil


def is_running(process: psutil.Process | int) -> bool:
    """One that has ended does not, though its parent has yet to collect it."""
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
