"""The program's link to its writer. Only threads of ours ever wait on it."""

from __future__ import annotations

import collections
import contextlib
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from timepatch._patching.interrupts import child_exit_hidden
from timepatch._recording.feed import Opening, Reply, Update, receive, send
from timepatch._recording.helper_process import is_frozen, start_helper

# As an orphan, the writer is not among the program's children, and `os.wait()` never waits for it.
_LAUNCH = """
import os, sys
if hasattr(os, "fork") and os.fork():
    os._exit(0)
sys.path[:] = sys.argv[1:]
from timepatch._writer.process import main
main()
"""
# It needs no thread pools, and Arrow's own allocator would hold on to what it has freed.
_VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
}


class Link:
    """Starts the writer. `on_reply` is called on a side thread, and with None when it has gone."""

    def __init__(self, on_reply: Callable[[Reply | None], None]) -> None:
        if is_frozen():
            raise RuntimeError("monitor() needs a Python interpreter, which a frozen program lacks")
        self._on_reply = on_reply
        self._outbox: collections.deque[bytes | None] = collections.deque()
        self._waiting = threading.Semaphore(0)
        self._posted = self._sent = 0  # bytes
        paths = [os.path.abspath(path) for path in sys.path if isinstance(path, str)]
        paths.append(str(Path(__file__).parents[2]))
        with child_exit_hidden():
            self._launcher = start_helper(["-c", _LAUNCH, *paths], os.environ | _VARIABLES)
            if hasattr(os, "fork"):
                self._launcher.wait()
        assert self._launcher.stdin is not None
        assert self._launcher.stdout is not None
        self._input, self._output = self._launcher.stdin, self._launcher.stdout
        self._threads = [
            threading.Thread(target=target, name=f"timepatch {name}", daemon=True)
            for name, target in (("sender", self._send), ("listener", self._listen))
        ]
        for thread in self._threads:
            thread.start()

    @property
    def backlog(self) -> int:
        """The bytes that the writer has yet to take."""
        return self._posted - self._sent

    def post(self, message: Opening | Update) -> None:
        packed = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._posted += len(packed)
        self._outbox.append(packed)
        self._waiting.release()

    def close(self, patience: float) -> None:
        """After what has been posted. Waits up to so many seconds for each thread."""
        self._outbox.append(None)
        self._waiting.release()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(patience)

    def disown(self) -> None:
        """In a forked child: the writer must see its input end when the parent dies."""
        self._outbox.clear()
        self._input.close()
        self._output.close()

    def _send(self) -> None:
        if hasattr(signal, "pthread_sigmask"):  # the program may have made SIGPIPE fatal
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})
        with contextlib.suppress(OSError), self._input:
            while self._waiting.acquire() and (message := self._outbox.popleft()) is not None:
                send(self._input, message)
                self._sent += len(message)

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError), self._output:
            while True:
                self._on_reply(pickle.loads(receive(self._output)))
        self._on_reply(None)
