"""The writer's life. It starts with the standard library and psutil, so that it is there at once.

If it outlives a program that is killed, it writes what is in the spool, and notes how that ended.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import signal
import sys
from pathlib import Path

from timepatch._recording.feed import Reply
from timepatch._storage import folder
from timepatch._writer.program import Program

_NICENESS = 5  # training comes first, but a busy machine must not starve the writer
_NEW_OBJECTS = 100_000  # between collections; a part has tens of thousands of notes, and no cycles


def main(directory: Path) -> None:
    # A scheduler signals every process of a job. This one ends with the program, and no sooner.
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    with contextlib.suppress(OSError, AttributeError):
        os.nice(_NICENESS)
    bell, replies = os.fdopen(os.dup(0), "rb", 0), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not pass for a reply

    def reply(message: Reply) -> None:
        with contextlib.suppress(OSError):
            replies.write(json.dumps(message).encode() + b"\n")
            replies.flush()

    if not bell.read(1):  # `monitor` has failed, and is removing the directory
        return
    try:
        program = Program(directory, bell)
        with folder.hold_lock(directory) or contextlib.nullcontext():
            with contextlib.suppress(OSError, ValueError):
                folder.add_to_identity(directory, {"writer": folder.process_identity()})
            from timepatch._writer.writer import Writer

            gc.freeze()  # or each full collection would walk all of pandas
            gc.set_threshold(_NEW_OBJECTS)
            Writer(directory, program, reply).run()
    except Exception as error:
        reply(Reply(0, None, f"its writer failed with {type(error).__name__}: {error}"))
    sys.stderr.flush()
    os._exit(0)
