"""Say what is being tried. It is drawn between runs, so it does not disturb them."""

from __future__ import annotations

import contextlib
import shutil
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """One line that is rewritten, on a terminal or in a notebook; in a log, a line per trial."""
    stream, seen, width = sys.stderr, set(), shutil.get_terminal_size().columns - 1
    is_live = stream is not None and (stream.isatty() or "ipykernel" in sys.modules)

    def write(text: str) -> None:
        if stream is not None:
            with contextlib.suppress(OSError, ValueError):  # it is full or closed
                stream.write(text)
                stream.flush()

    def show(text: str) -> None:
        trial = text.partition(", ")[2]
        if is_live:
            write(f"\rtimepatch: {text}".ljust(width + 1)[: width + 1])
        elif trial not in seen:
            seen.add(trial)
            write(f"timepatch: {text}\n")

    try:
        yield show
    finally:
        if is_live:
            write(f"\r{' ' * width}\r")
