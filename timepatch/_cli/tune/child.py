"""The process of one run of a script. It replies, and then waits to be killed.

So nothing of the script runs after the last step: no `finally`, and no exit handler.
"""

from __future__ import annotations

import contextlib
import os
import random
import shutil
import sys
import threading
import time
import traceback
import tracemalloc
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import psutil

from timepatch._cli import program
from timepatch._cli.terminal import flush_scripts_output
from timepatch._cli.tune import messages
from timepatch._cli.tune.launcher import ImportLog
from timepatch._cli.tune.messages import Reply, Request
from timepatch._cli.tune.processes import kill_family
from timepatch._cli.tune.saving import SavingWatcher
from timepatch._faults import contained
from timepatch._patching.imports import ImportWatcher
from timepatch._recording.liveness import is_running
from timepatch._tune.plan import Measurement, reason

if TYPE_CHECKING:
    from timepatch._recorder import Recorder
    from timepatch._tune.trial import Trial

_LOOK_EVERY = 0.5  # seconds, for whether the command is still there
_NO_STEPS = "no training step was seen in its main process"


def main() -> NoReturn:
    run(Path(sys.argv[1]))


def run(folder: Path) -> NoReturn:
    request: Request = messages.receive(folder / messages.REQUEST)
    arguments = request.command_pid, folder.parent
    threading.Thread(target=_die_with, args=arguments, daemon=True).start()
    _ScriptRun(request, folder).run()


def _die_with(pid: int, its_folder: Path) -> None:
    """The command can't clear up if it is killed, or its terminal is closed."""
    with contextlib.suppress(psutil.Error):
        command = psutil.Process(pid)
        while is_running(command):
            time.sleep(_LOOK_EVERY)
    shutil.rmtree(its_folder, ignore_errors=True)
    kill_family(os.getpid())
    os._exit(1)


class _ScriptRun:
    """A step ends with the first optimizer's update; with no torch optimizer, at backward."""

    def __init__(self, request: Request, folder: Path) -> None:
        self._request, self._folder, self._pid = request, folder, os.getpid()
        self._library_folders = sys.path[1:]
        self._imports: ImportLog | None = None
        self._saving = SavingWatcher(self._steps, lambda: self._finish(met_the_end=True))
        self._trial: Trial | None = None
        self._recorder: Recorder | None = None
        self._has_optimizer = self._has_new_gradients = self._is_finishing = False

    def run(self) -> NoReturn:
        if self._request.plan.is_first:
            self._imports = ImportLog(self._folder.parent / messages.IMPORTS)
            sys.meta_path.insert(0, self._imports)
        random.seed(0)  # so that runs can be compared, if the script sets no seed itself
        self._saving.start()
        ImportWatcher().when_imported("torch", self._start)
        try:
            program.run_as_main(self._request.program, is_module=self._request.is_module)
        except SystemExit as leaving:
            if leaving.code:
                self._finish(failure=f"it exited with {leaving.code}")
        except BaseException as error:
            sys.excepthook(type(error), error, error.__traceback__)
            self._finish(failure=reason(error))
        self._finish(met_the_end=True)

    def _steps(self) -> int:
        return self._trial.pace.steps if self._trial and not self._is_finishing else 0

    def _start(self, torch: Any) -> None:
        import numpy as np
        from torch.optim.optimizer import register_optimizer_step_post_hook

        from timepatch._profile import profile
        from timepatch._tune.internals import never_compiled
        from timepatch._tune.trial import Trial

        np.random.seed(0)
        torch.manual_seed(0)
        if self._request.plan.is_first:
            with contained("start timing"):
                self._recorder = profile(lines=False)
        self._trial = trial = Trial(self._request.plan)
        trial.after_backward = self._after_backward
        trial.start()
        trial.scene.intercept(torch.optim.Optimizer, "__init__", self._make_optimizer)
        register_optimizer_step_post_hook(never_compiled(self._after_update))

    def _make_optimizer(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._has_optimizer = True
        return original(*args, **kwargs)

    def _after_backward(self) -> None:
        self._has_new_gradients = True
        if not self._has_optimizer:
            self._step_ended()

    def _after_update(self, optimizer: Any, *_: Any) -> None:
        trial = self._trial
        # An optimizer that wraps another, or extends one, gets here twice.
        is_new = trial is not None and (self._has_new_gradients or not trial.has_backward)
        if trial and is_new and optimizer is trial.scene.optimizers[0]:
            self._step_ended()

    def _step_ended(self) -> None:
        self._has_new_gradients = False
        if not self._steps():
            self._saving.watch_files()
        if self._trial and os.getpid() == self._pid and self._trial.step_ended():
            self._finish()

    def _finish(self, failure: str | None = None, *, met_the_end: bool = False) -> NoReturn:
        if os.getpid() != self._pid:  # the script forked
            os._exit(0)
        has_stepped, self._is_finishing = self._steps() > 0, True
        tracemalloc.stop()  # the script's own tracing would make saving many times slower
        reply = Reply(Measurement(failure=failure or _NO_STEPS))
        if self._imports:
            self._imports.close()
        reply.temporary_folders = self._saving.temporary_folders[:]
        sys.path[:0] = self._library_folders  # a `csv.py` beside the script must not be ours
        try:
            if self._recorder:
                self._recorder.stop()
            if self._trial and has_stepped and failure is None:
                reply.measurement = self._trial.measurement()
                reply.measurement.met_the_end = met_the_end
                if reply.measurement.failure and self._saving.spared:
                    reply.measurement.failure += f"; it was stopped at {self._saving.spared}"
                if self._recorder:
                    with contained("save the recording"):
                        self._recorder.save(self._folder / messages.RECORDING)
        except Exception as error:
            traceback.print_exc()
            reply.measurement = Measurement(failure=reason(error))
        flush_scripts_output()
        messages.send(self._folder / messages.REPLY, reply)
        while True:
            time.sleep(_LOOK_EVERY)
