"""Run a script for the search: a process for each run, and none left behind."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from timepatch._cli.tune import messages
from timepatch._cli.tune.messages import Reply, Request
from timepatch._cli.tune.processes import kill_family
from timepatch._faults import contained
from timepatch._patching.interrupts import uninterrupted
from timepatch._recording.liveness import is_running
from timepatch._timings import Timings, load
from timepatch._tune.plan import Measurement, Plan, cut_short_after

_POLL = 0.02  # seconds
_LAST_LINES = 15  # of a failed script's output


@contextlib.contextmanager
def script_job(program: list[str], *, is_module: bool) -> Iterator[ScriptJob]:
    def leave(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    usual = signal.signal(signal.SIGTERM, leave)
    with tempfile.TemporaryDirectory(prefix="timepatch-") as folder:
        job = ScriptJob(program, is_module, Path(folder))
        try:
            yield job
        finally:
            job.close_launcher()
            signal.signal(signal.SIGTERM, usual)


class ScriptJob:
    """Importing libraries can take longer than a run's steps. So on Linux a launcher imports
    whatever the first run does, alongside it, and forks for each of the others.
    """

    restarts = True

    def __init__(self, program: list[str], is_module: bool, folder: Path) -> None:
        self._program, self._is_module, self._folder = program, is_module, folder
        self._runs = 0
        self._launcher: subprocess.Popen[bytes] | None = None
        self._first_run = 0.0  # seconds
        self._can_fork = False  # known once the unchanged job has run that way

    def survey(self, plan: Plan) -> tuple[Measurement, Timings | None]:
        began = time.monotonic()
        if sys.platform == "linux":
            (self._folder / messages.IMPORTS).touch()
            with uninterrupted():
                self._launcher = _start("launcher", self._folder, stdin=subprocess.PIPE)
        reply, folder = self._run(plan)
        self._first_run = time.monotonic() - began
        if failure := reply.measurement.failure:
            output = (folder / messages.OUTPUT).read_text(errors="replace").splitlines()
            if failure == cut_short_after(plan):
                failure = f"its first steps took over {plan.limit:.0f} s; allow more --seconds"
            ending = ["Its output ended with:", *output[-_LAST_LINES:]] if output else []
            return Measurement(failure="\n".join([failure, *ending])), None
        recording = None
        with contained("read the recording"):
            recording = load(folder / messages.RECORDING)
        # So that the wait is not taken for a part of the next run.
        while self._launcher and self._launcher.poll() is None:
            if (self._folder / messages.PID).exists() or time.monotonic() > began + plan.limit:
                break
            time.sleep(_POLL)
        return reply.measurement, recording

    def run(self, plan: Plan) -> Measurement:
        if self._launcher is None or self._can_fork:
            return self._run(plan)[0].measurement
        began, limit = time.monotonic(), min(plan.limit, 2 * self._first_run)
        found = self._run(dataclasses.replace(plan, limit=limit))[0].measurement
        self._can_fork = found.failure is None
        if self._can_fork or limit == plan.limit <= time.monotonic() - began:
            return found
        self.close_launcher()  # one of the libraries does not survive a fork
        return self.run(dataclasses.replace(plan, limit=plan.limit - (time.monotonic() - began)))

    def close_launcher(self) -> None:
        if self._launcher is not None:
            kill_family(self._launcher.pid)
            self._launcher.communicate()
            self._launcher = None

    def _run(self, plan: Plan) -> tuple[Reply, Path]:
        deadline = time.monotonic() + plan.limit
        self._runs += 1
        folder = self._folder / str(self._runs)
        folder.mkdir()
        request = Request(self._program, self._is_module, plan, os.getpid())
        messages.send(folder / messages.REQUEST, request)
        if self._launcher is not None and self._launcher.poll() is not None:
            self.close_launcher()
        child, pid, reply = None, None, None
        try:
            with uninterrupted():
                if self._launcher and self._launcher.stdin and not plan.is_first:
                    os.write(self._launcher.stdin.fileno(), os.fsencode(folder) + b"\n")
                else:
                    child = _start("child", folder, stdin=subprocess.DEVNULL)
                    pid = child.pid
            while (reply := messages.receive(folder / messages.REPLY)) is None:
                pid = pid or messages.receive(folder / messages.PID)
                if time.monotonic() > deadline:
                    return Reply(Measurement(failure=cut_short_after(plan))), folder
                if pid and not is_running(pid):
                    failure = "its process died: it crashed, or was killed for its memory"
                    return Reply(Measurement(failure=failure)), folder
                time.sleep(_POLL)
            return reply, folder
        finally:
            with uninterrupted():
                if pid := pid or messages.receive(folder / messages.PID):
                    kill_family(pid)
                else:  # the launcher has yet to fork, and must not
                    self.close_launcher()
                if child is not None:
                    child.wait()
                for left in reply.temporary_folders if reply else ():
                    shutil.rmtree(left, ignore_errors=True)


def _start(module: str, folder: Path, stdin: int) -> subprocess.Popen[bytes]:
    """In a process group of its own, which Ctrl-C does not reach and which is killed whole."""
    # The script's folder is not yet on the path, and the current one must not be.
    code = f"import sys; sys.path[0] = {str(Path(__file__).parents[3])!r}; "
    code += f"from {__package__}.{module} import main; main()"
    with open(folder / messages.OUTPUT, "wb") as output:
        return subprocess.Popen(
            [sys.executable, "-c", code, folder],
            stdin=stdin,
            stdout=output,
            stderr=output,
            env={"PYTHONHASHSEED": "0", **os.environ},
            preexec_fn=getattr(os, "setpgrp", None),
        )
