"""What the commands print. Results go to stdout, and remarks and errors to stderr."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import TextIO

BAD_INPUT = 2


def show(result: object, stream: TextIO) -> None:
    """Write a report in one piece, so that ranks sharing a terminal do not interleave."""
    if stream.isatty():
        from rich.console import Console

        console = Console(file=stream, markup=False, highlight=False, emoji=False)
        with console.capture() as captured:
            console.print(result)
        text = captured.get()
    else:
        text = f"{str(result).rstrip()}\n"
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "replace").decode(encoding))
        stream.flush()
    except BrokenPipeError:  # as under `| head`; flushing again at exit would change the status
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def remark(message: object) -> None:
    stream = sys.__stderr__
    if stream is not None:
        with contextlib.suppress(OSError, ValueError):  # closed, or the terminal has gone
            stream.write(f"timepatch: {message}\n")
            stream.flush()
