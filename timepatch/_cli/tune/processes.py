"""End a run's process, with all that it started."""

from __future__ import annotations

import contextlib
import os
import signal
import time

import psutil

from timepatch._recording.liveness import is_running

_TO_DIE, _POLL = 2.0, 0.005  # seconds that killed processes are waited for, and between looks


def kill_family(pid: int) -> None:
    """The process, its descendants and its group. It may be this process, which then goes last.

    Any other goes first, so that it does not see its workers die and run its `finally`.
    """
    family = []
    with contextlib.suppress(psutil.Error):
        leader = psutil.Process(pid)
        family = [one for one in (leader, *leader.children(True)) if one.pid != os.getpid()]
    for process in family:
        with contextlib.suppress(psutil.Error):
            process.kill()
    if hasattr(os, "killpg"):
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
    deadline = time.monotonic() + _TO_DIE  # until then they hold their memory, and the GPU's
    while any(map(is_running, family)) and time.monotonic() < deadline:
        time.sleep(_POLL)
