"""`timepatch watch`: follow a monitored run's folder, from any machine that sees it."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from timepatch._cli.terminal import COULD_NOT_RUN, remark
from timepatch._storage.paths import shown

if TYPE_CHECKING:
    from timepatch._cli.watch.follower import Follower, Frame

_LOOK_EVERY = 0.5  # seconds
_AWAITS_RESTART = 20.0  # seconds; a launcher that restarts a job does so sooner


def watch(options: argparse.Namespace) -> int:
    folder = Path(os.path.expanduser(options.folder))
    if not options.folder or (os.path.exists(folder) and not os.path.isdir(folder)):
        remark(f"{shown(options.folder)} is no folder; for a saved file, use `timepatch report`")
        return COULD_NOT_RUN
    with contextlib.suppress(KeyboardInterrupt):
        from timepatch._cli.watch.follower import Follower

        follower, stream = Follower(folder), sys.stdout
        if stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb":
            _draw(follower)
        else:
            from timepatch._cli.watch.lines import print_news

            return 0 if print_news(_until_over(_frames(follower)), stream) else COULD_NOT_RUN
    return 0


def _frames(follower: Follower) -> Iterator[Frame]:
    while True:
        yield follower.look()
        time.sleep(_LOOK_EVERY)


def _until_over(frames: Iterator[Frame]) -> Iterator[Frame]:
    """A pipe has nobody to press Ctrl-C, so it ends with a run that is not restarted."""
    last_alive = -math.inf
    for frame in frames:
        yield frame
        if frame.state == "running":
            last_alive = time.monotonic()
        elif frame.state != "absent" and time.monotonic() - last_alive >= _AWAITS_RESTART:
            return


def _draw(follower: Follower) -> None:
    from rich.console import Console
    from rich.live import Live

    from timepatch._cli.watch.screen import Screen

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the terminal is restored
    console, screen = Console(markup=False, highlight=False, emoji=False), None
    try:
        with Live(console=console, screen=True, auto_refresh=False) as live:
            drawn = None
            for frame in _frames(follower):
                if (frame, console.size) != drawn:
                    drawn, screen = (frame, console.size), Screen(frame)
                    live.update(screen, refresh=True)
    finally:
        if screen is not None:  # the last picture stays
            console.print(screen)
