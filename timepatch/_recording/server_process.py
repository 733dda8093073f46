"""Start and end the process that runs `server.py`."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from multiprocessing import connection
from pathlib import Path

from timepatch._patching.interrupts import child_exit_hidden
from timepatch._recording.helper_process import is_frozen, start_helper

_TIME_TO_END = 2  # seconds; it needs milliseconds, unless it hangs


class ServerProcess:
    """A manager that is no child of the program's, so that `os.wait()` never waits for it.

    The process that we start forks the server and exits. The server keeps its pipes: a line on
    its input ends it, and the end of its output shows that it has ended.
    """

    def __init__(self, script: Path, key: bytes, patience: float) -> None:
        if is_frozen():
            raise RuntimeError("a frozen program needs Recorder(manager=...)")
        with child_exit_hidden():
            self._launcher = start_helper(["-S", str(script), str(os.getpid())])
            assert self._launcher.stdin is not None
            assert self._launcher.stdout is not None
            self._input, self._output = self._launcher.stdin, self._launcher.stdout
            try:
                self._pid, self.location = self._introduce(key, patience)
            except BaseException:
                self._launcher.kill()
                self._launcher.wait()
                self._close_pipes()
                raise
            if sys.platform != "win32":  # which has no fork, and no way to wait for all children
                self._launcher.wait()

    def stop(self) -> None:
        try:
            self._launcher.communicate(b"stop\n", timeout=_TIME_TO_END)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(OSError):
                os.kill(self._pid, getattr(signal, "SIGKILL", signal.SIGTERM))
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._launcher.communicate(timeout=_TIME_TO_END)
        self._close_pipes()
        if sys.platform != "win32":
            # A program that adopts orphans, as process 1 of a container does, is its parent.
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._pid, 0)

    def disown(self) -> None:
        """In a forked child: the server must see its input end when the parent dies."""
        self._close_pipes()

    def _introduce(self, key: bytes, patience: float) -> tuple[int, str]:
        """Give the server its key, and get its process id and address."""
        self._input.write(key.hex().encode() + b"\n")
        if sys.platform != "win32" and not connection.wait([self._output.fileno()], patience):
            raise TimeoutError("it did not answer")
        reply = self._output.readline().decode()
        if not reply:
            raise ChildProcessError(f"{sys.executable} exited at once")
        pid, location = reply.split()
        return int(pid), bytes.fromhex(location).decode()

    def _close_pipes(self) -> None:
        self._input.close()
        self._output.close()
