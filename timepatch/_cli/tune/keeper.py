"""The process that stays outside the isolation, and clears up however the command ends."""

from __future__ import annotations

import os
import signal
import sys
import traceback
from pathlib import Path

import psutil

from timepatch._cli.tune import launcher, messages
from timepatch._cli.tune.messages import Script
from timepatch._cli.tune.processes import kill_all
from timepatch._isolation import linux
from timepatch._isolation.base import SHARED, Isolation, remove_tree
from timepatch._isolation.choice import CannotIsolate, choose
from timepatch._recording.liveness import descendants

_LOOK_EVERY = 0.1  # seconds, for whether the command is still there


def main() -> None:
    scratch, command, pipe = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    script: Script = messages.receive(scratch / SHARED / messages.SCRIPT)
    isolation = Isolation(scratch)
    if not hasattr(os, "fork") and script.in_place:
        launcher.launch(script, isolation, None)
    try:
        if not script.in_place:
            isolation = choose(scratch, script.program, network=script.network)
        _keep(script, isolation, command, pipe)
    except CannotIsolate as error:
        messages.send(scratch / SHARED / messages.ISOLATION, error)
    finally:
        if os.getppid() != command:
            remove_tree(scratch.parent)


def _keep(script: Script, isolation: Isolation, command: int, pipe: int) -> None:
    stops: list[int] = []
    # From here on there is something to clear up, so SIGTERM must not end this process at once.
    usual = signal.signal(signal.SIGTERM, lambda number, frame: stops.append(number))
    linux.adopt_orphans()
    isolation.prepare()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGTERM, usual)
            linux.die_with_parent()
            isolation.confine()
            launcher.launch(script, isolation, pipe)
        finally:
            traceback.print_exc()
            os._exit(1)
    try:
        while not stops and os.getppid() == command and not os.waitpid(child, os.WNOHANG)[0]:
            isolation.serve(_LOOK_EVERY)
    finally:
        kill_all(lambda: descendants(psutil.Process()))
        isolation.clean_up()
    if isolation.wanted_network():
        messages.send(isolation.scratch / SHARED / messages.WANTED_NETWORK)
