"""Report faults of our own without stopping the user's program."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Iterator


class TimepatchWarning(UserWarning):
    """Something could not be measured. The program being timed is unaffected."""


def warn(message: str) -> None:
    try:
        warnings.warn(f"timepatch: {message}", TimepatchWarning, stacklevel=2)
    except TimepatchWarning as raised:  # `-W error` must not turn our fault into their crash
        print(raised, file=sys.stderr)


@contextlib.contextmanager
def contained(what: str) -> Iterator[None]:
    """Turn an exception in our own bookkeeping into a warning."""
    try:
        yield
    except Exception as error:
        warn(f"could not {what} ({type(error).__name__}: {error}); the program goes on")
