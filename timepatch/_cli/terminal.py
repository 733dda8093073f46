"""What the commands print. Results go to stdout, and remarks and errors to stderr."""

from __future__ import annotations

import contextlib
import os
import select
import sys
from typing import TextIO

COULD_NOT_RUN = 2  # the exit status for bad input, or output that could not be written
UNREADABLE = (OSError, ValueError, MemoryError)  # what reading a saved run or a folder may raise


def show(result: object, stream: TextIO | None) -> bool:
    """Print a result in one piece, so that ranks sharing a terminal do not interleave.

    Returns False, after a remark, if it could not be written. A reader that has stopped reading,
    as `| head` does, has what it wanted, so that is no failure.
    """
    if stream is None or stream.closed:  # Python has no stream if it was closed from the start
        remark("cannot write to standard output: it is closed")
        return False
    encoding = stream.encoding or "utf-8"
    text = _as_text(result, stream).encode(encoding, "replace").decode(encoding)
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        _discard_output(stream)
        if not isinstance(error, BrokenPipeError):
            remark(f"cannot write to standard output: {error.strerror or error}")
            return False
    return True


def has_reader(stream: TextIO | None) -> bool:
    """False once output is discarded, or the other end of a pipe has been closed."""
    try:
        descriptor = -1 if stream is None else stream.fileno()
        if os.path.samestat(os.fstat(descriptor), os.stat(os.devnull)):
            return False
        poll = select.poll()
    except (OSError, ValueError, AttributeError):  # it is no file, or the system can't tell
        return True
    poll.register(descriptor, 0)
    return not poll.poll(0)


def remark(message: object) -> None:
    stream = sys.__stderr__
    if stream is None:
        return
    try:
        stream.write(f"timepatch: {message}\n")
        stream.flush()
    except (OSError, ValueError):  # it is full or closed, or the terminal has gone
        _discard_output(stream)


def flush_scripts_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # the script may have closed or replaced it
            stream.flush()


def _as_text(result: object, stream: TextIO) -> str:
    if isinstance(result, str) or not stream.isatty():
        return f"{str(result).rstrip()}\n"
    from rich.console import Console

    console = Console(file=stream, markup=False, highlight=False, emoji=False)
    with console.capture() as captured:
        console.print(result)
    return captured.get()


def _discard_output(stream: TextIO) -> None:
    """What failed is still buffered. Python would try it again at exit, and change the status."""
    with contextlib.suppress(OSError, ValueError):
        descriptor, nowhere = stream.fileno(), os.open(os.devnull, os.O_WRONLY)
        if nowhere != descriptor:  # they are the same if the descriptor had been closed
            os.dup2(nowhere, descriptor)
            os.close(nowhere)
