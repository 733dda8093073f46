"""What the writer knows of the program that it writes for."""

from __future__ import annotations

import contextlib
import threading
import time
from pathlib import Path
from typing import IO

import psutil

from timepatch._recording.liveness import is_running
from timepatch._storage import folder

_LOOK_EVERY = 0.1  # seconds, at the program's memory
_LONGEST_WAIT = 1.0  # seconds between looks at the spool, for a program that has closed its pipe


class Program:
    """The monitored program, as its writer knows it. Threads listen to it and look at it."""

    def __init__(self, directory: Path, bell: IO[bytes]) -> None:
        rank = folder.read_rank(directory)
        self._directory, self.every, self.keeps_all = directory, rank.every, rank.keeps_all
        self._has_news = threading.Event()
        self._heard_at = self._seen_at = time.monotonic()
        self._is_listening = self._is_alive = True
        self._silence = 0.0  # when the pipe was closed
        self.memory: int | None = None  # when it was last seen alive
        threading.Thread(target=self._listen, args=(bell,), daemon=True).start()
        threading.Thread(target=self._look, args=(rank.identity["pid"],), daemon=True).start()

    @property
    def is_over(self) -> bool:
        """Whether nothing more will come. A closed pipe is no proof: it may close all it has."""
        has_stopped = not self._is_listening and not (self._directory / folder.RUNNING).exists()
        return has_stopped or not self._is_alive

    @property
    def silence(self) -> float:
        """The seconds for which it has been seen alive since its last update."""
        return max(self._seen_at - self._heard_at, 0.0) if self._is_listening else self._silence

    def wait(self, timeout: float) -> None:
        """Until it may have added to its spool, or have died."""
        self._has_news.wait(min(timeout, _LONGEST_WAIT))
        self._has_news.clear()

    def _listen(self, bell: IO[bytes]) -> None:
        """The program sends a byte after each record."""
        with contextlib.suppress(OSError):
            while bell.read(4096):
                self._heard_at = time.monotonic()
                self._has_news.set()
        self._silence = self.silence
        self._is_listening = False
        self._has_news.set()

    def _look(self, pid: int) -> None:
        next_beat, readings = 0.0, [0, 0]
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            while True:
                # Its state costs most to ask for. A program that dies closes its pipe as a rule.
                is_beat = time.monotonic() >= next_beat
                if (is_beat or not self._is_listening) and not is_running(process):
                    break
                if resident := process.memory_info().rss:  # a dead one has none
                    self._seen_at = time.monotonic()
                    readings = [readings[1], resident]
                    self.memory = max(readings)  # a dying process has freed some
                if is_beat:
                    next_beat = time.monotonic() + folder.BEAT
                    folder.beat(self._directory)
                time.sleep(_LOOK_EVERY)
        self._is_alive = False
        self._has_news.set()
