"""Hold the messages that the writer has yet to read, in flat memory."""

from __future__ import annotations

import contextlib
import queue
import tempfile
import threading
from typing import IO

# Steps of some tens of microseconds come quicker than tables are built from them. What waits then
# goes to a temporary file with no name. Past its limit, it waits in the program, which can drop it.
_IN_MEMORY, _IN_FILE = 2 << 20, 1 << 30  # bytes


class Inbox:
    """A queue between two threads."""

    def __init__(self) -> None:
        self._entries: queue.SimpleQueue[bytes | tuple[int, int] | None] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._file: IO[bytes] | None = None
        self._file_end = 0
        self.waiting = 0  # bytes

    def put(self, message: bytes) -> None:
        """Waits if there is no room."""
        with self._changed:
            place = self._stored(message) if self.waiting > _IN_MEMORY else None
            if place is None:
                self._changed.wait_for(lambda: self.waiting <= _IN_MEMORY)
            self.waiting += len(message)
            self._entries.put(place or message)

    def close(self) -> None:
        self._entries.put(None)

    def get(self, timeout: float | None) -> bytes | None:
        """None after the timeout. Raises EOFError once it is closed and empty."""
        try:
            entry = self._entries.get(timeout=timeout)
        except queue.Empty:
            return None
        if entry is None:
            raise EOFError
        with self._changed:
            if isinstance(entry, tuple):
                assert self._file is not None
                self._file.seek(entry[0])
                entry = self._file.read(entry[1])
            self.waiting -= len(entry)
            if not self.waiting and self._file is not None:
                self._file.close()
                self._file, self._file_end = None, 0
            self._changed.notify()
        return entry

    def _stored(self, message: bytes) -> tuple[int, int] | None:
        """Its offset and length in the file, if that has room."""
        if self._file_end < _IN_FILE:
            with contextlib.suppress(OSError):
                self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                offset = self._file.seek(self._file_end)
                if self._file.write(message) == len(message):
                    self._file_end += len(message)
                    return offset, len(message)
        return None
