"""See that a script is about to save, so that a run can be ended before it does.

A few steps' weights must not replace a trained model. A run usually ends long before that, but a
short script, or one that saves often, gets there first.
"""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from types import CodeType
from typing import Any

from timepatch._capture.user_code import is_users_file
from timepatch._patching.functions import intercept
from timepatch._patching.imports import ImportWatcher
from timepatch._storage.paths import shown

# These open their file outside Python, where it is not seen. Each has the position of its path.
_SAVERS = {
    "torch.serialization": ("save", 1),
    "torch.jit._serialization": ("save", 1),
    "safetensors.torch": ("save_file", 1),
}
_FILE_EVENTS = {"open", "os.mkdir", "os.remove", "os.rename", "shutil.rmtree"}
_MODEL_FILES = (
    *(".bin", ".ckpt", ".joblib", ".npy", ".npz", ".onnx", ".pickle", ".pkl", ".pt", ".pth"),
    *(".safetensors", ".tar"),
)
# What these write is a cache or a log. A name that ends in a dot is a whole package.
_NOT_SAVING = (
    *("importlib.", "_frozen_importlib", "filelock.", "logging.", "multiprocessing.", "numba."),
    *("torch._", "torch.utils.tensorboard.", "triton.", "tensorboard.", "tensorboardX."),
    *("wandb.", "mlflow.", "lightning.fabric.loggers.", "lightning_fabric.loggers."),
    *("lightning.pytorch.loggers.", "pytorch_lightning.loggers."),
)
_LOGS_BEGIN_BY = 2  # steps; a file that is written this early, and is no model, is a log


class SavingWatcher:
    """Calls `on_saving` once training has begun. It stays for the life of the process."""

    def __init__(self, steps: Callable[[], int], on_saving: Callable[[], object]) -> None:
        self._steps, self._on_saving = steps, on_saving
        self._logs = {os.devnull}
        self._around_training: set[CodeType] = set()
        self._thread, self._pid = threading.get_ident(), os.getpid()
        self._began, self._new_folders = time.time(), list[str]()
        self.temporary_folders: list[str] = []
        self.spared: str | None = None  # what the script was about to do

    def start(self) -> None:
        intercept(tempfile, "mkdtemp", self._make_folder)
        imports = ImportWatcher()
        for module, (function, position) in _SAVERS.items():
            imports.when_imported(module, self._guard(function, position))

    def watch_files(self) -> None:
        """Call it from inside the first step. Any earlier, it would slow every import."""
        self._around_training = {frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())}
        sys.addaudithook(self._audit)

    def _make_folder(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        path = original(*args, **kwargs)
        self.temporary_folders.append(os.path.abspath(os.fsdecode(path)))
        return path

    def _guard(self, function: str, position: int) -> Callable[[Any], None]:
        def save(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            is_buffer = len(args) > position and hasattr(args[position], "write")
            if not is_buffer and self._is_training() and not self._is_cache_or_log():
                self._end_run(f"{function}()")
            return original(*args, **kwargs)

        def guard(module: Any) -> None:
            intercept(module, function, save)

        return guard

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _FILE_EVENTS or isinstance(arguments[0], int) or not self._is_training():
            return
        path = os.fsdecode(arguments[0])
        if event == "open":
            if arguments[2] & os.O_TRUNC:
                self._before_replacing(path)
        elif event == "os.mkdir":
            if not os.path.lexists(path):
                self._new_folders.append(os.path.abspath(path))
        else:
            # The last checkpoint is often deleted, or moved aside, just before the next is saved.
            if self._is_older_than_the_run(path):
                self._before_replacing(path)
            if event == "os.rename":
                self._before_replacing(os.fsdecode(arguments[1]))

    def _is_older_than_the_run(self, path: str) -> bool:
        try:
            return os.lstat(path).st_mtime < self._began
        except OSError:
            return False

    def _before_replacing(self, path: str) -> None:
        may_be_model = path.endswith(_MODEL_FILES) or os.path.isdir(path)
        if self._steps() <= _LOGS_BEGIN_BY and not may_be_model:
            self._logs.add(path)
        if path not in self._logs and not self._is_cache_or_log():
            self._end_run(f"changing {shown(path)}")

    def _end_run(self, spared: str) -> None:
        self.spared = spared
        # A Trainer would try to resume from the empty folder of a checkpoint.
        for folder in reversed(self._new_folders):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
        self._on_saving()

    def _is_training(self) -> bool:
        is_here = (threading.get_ident(), os.getpid()) == (self._thread, self._pid)
        return is_here and self._steps() > 0

    def _is_cache_or_log(self) -> bool:
        """Whether one of those libraries is writing, on behalf of the user's innermost line.

        One that runs the training itself doesn't count, as `importlib` does for `import train`.
        """
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code in self._around_training or is_users_file(frame.f_code.co_filename):
                return False
            if f"{frame.f_globals.get('__name__')}.".startswith(_NOT_SAVING):
                return True
        return False
