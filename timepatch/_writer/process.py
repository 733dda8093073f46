"""The writer's life. It starts with the standard library and psutil, so that it is there at once.

It outlives a program that is killed, writes what it had been sent, and notes how the program ended.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import sys
import threading
import time
from pathlib import Path
from typing import IO

import psutil

from timepatch._recording.feed import Opening, Reply, Update, receive, send
from timepatch._recording.liveness import is_running
from timepatch._storage import folder
from timepatch._writer.inbox import Inbox

_NICENESS = 5  # training comes first, but a busy machine must not starve the writer
_LOOK_EVERY = 0.1  # seconds, at the program's memory
_LAST_WORDS = 1.0  # seconds for which a dead program's pipe is read, if a child holds it open


class Program:
    """The monitored program, as its writer knows it. Threads listen to it and look at it."""

    def __init__(self, opening: Opening, pipe: IO[bytes]) -> None:
        self._directory, self._process = Path(opening.directory), psutil.Process(opening.pid)
        self._inbox = Inbox()
        self._received_at = self._seen_at = time.monotonic()
        self._is_listening = True
        self.memory: int | None = None  # when it was last seen alive
        threading.Thread(target=self._listen, args=(pipe,), daemon=True).start()
        threading.Thread(target=self._look, daemon=True).start()

    @property
    def is_ahead(self) -> bool:
        """Whether it has sent updates that are yet to be read."""
        return self._inbox.waiting > 0

    @property
    def silence(self) -> float:
        """The seconds for which it has been seen alive since its last update."""
        return max(self._seen_at - self._received_at, 0.0)

    def next_update(self, timeout: float | None) -> Update | None:
        """None after the timeout. Raises EOFError once the program has died."""
        message = self._inbox.get(timeout)
        # It came through our own pipe, and never from the folder.
        update: Update | None = None if message is None else pickle.loads(message)
        return update

    def _listen(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._inbox.put(receive(pipe))
                self._received_at = time.monotonic()
        self._is_listening = False

    def _look(self) -> None:
        """The end of the pipe is no proof of death: a program may close every descriptor."""
        next_beat, readings = 0.0, [0, 0]
        with contextlib.suppress(psutil.Error):
            while is_running(self._process):
                self._seen_at = time.monotonic()
                readings = [readings[1], self._process.memory_info().rss]
                self.memory = max(readings) or self.memory  # a dying process has freed some
                if time.monotonic() >= next_beat:
                    next_beat = time.monotonic() + folder.BEAT
                    folder.beat(self._directory)
                time.sleep(_LOOK_EVERY)
        died = time.monotonic()
        while self._is_listening and (
            self.is_ahead or time.monotonic() < max(died, self._received_at) + _LAST_WORDS
        ):
            time.sleep(_LOOK_EVERY / 10)
        self._inbox.close()


def main() -> None:
    # A scheduler signals every process of a job. This one ends with the program, and no sooner.
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    with contextlib.suppress(OSError, AttributeError):
        os.nice(_NICENESS)
    updates, replies = os.fdopen(os.dup(0), "rb", 0), os.fdopen(os.dup(1), "wb", 0)
    os.dup2(2, 1)  # whatever a library prints must not pass for a reply

    def reply(message: Reply) -> None:
        with contextlib.suppress(OSError):
            send(replies, pickle.dumps(message))

    opening: Opening = pickle.loads(receive(updates))
    directory = Path(opening.directory)
    try:
        program = Program(opening, updates)
        with contextlib.suppress(OSError, ValueError):
            identity = folder.read_json(directory / folder.IDENTITY)
            writer = folder.process_identity()
            folder.write_json(directory / folder.IDENTITY, identity | {"writer": writer})
        from timepatch._writer.writer import Writer

        Writer(opening, program, reply).run()
    except Exception as error:
        reply(Reply(0, None, f"its writer failed with {type(error).__name__}: {error}"))
    sys.stderr.flush()
    os._exit(0)
