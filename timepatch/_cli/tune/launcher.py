"""A process that imports a script's libraries once, and forks for each run of the script."""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from timepatch._capture.user_code import is_users_file
from timepatch._cli.tune import messages
from timepatch._cli.tune.messages import Imports


class ImportLog:
    """A finder that finds nothing. It notes what the first run imports, and under what variables,
    since a library may read them as it loads.
    """

    def __init__(self) -> None:
        self._seen: Imports = []
        self._variables = dict(os.environ)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        now = dict(os.environ)
        self._seen.append((name, dict(now.items() - self._variables.items())))
        self._variables = now

    def libraries(self) -> Imports:
        """The user's own modules are left unnamed, since they must run afresh."""

        def is_library(name: str) -> bool:
            file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
            return isinstance(file, str) and not is_users_file(file)

        return [(name if is_library(name) else "", variables) for name, variables in self._seen]


def main() -> None:
    from timepatch._cli.tune import child

    folder = Path(sys.argv[1])
    _import(messages.receive(folder / messages.REQUEST))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no zombies are left
    messages.send(folder / messages.PID, os.getpid())
    for line in sys.stdin.buffer:  # it ends when the command does
        if os.fork() == 0:
            try:
                run = Path(os.fsdecode(line.rstrip(b"\n")))
                messages.send(run / messages.PID, os.getpid())
                os.setsid()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                child.run(run)
            finally:
                os._exit(1)
    os._exit(0)


def _import(imports: Imports) -> None:
    before: dict[str, str | None] = {}

    def set_for_now(variables: dict[str, str]) -> None:
        for name, value in variables.items():
            if os.environ.get(name) != value:  # else a library has just set it, for good
                before.setdefault(name, os.environ.get(name))
                os.environ[name] = value

    # Asking the driver whether there is a GPU would keep a forked process from using it.
    set_for_now({"PYTORCH_NVML_BASED_CUDA_CHECK": "1"})
    for module, variables in imports:
        set_for_now(variables)
        if module:
            with contextlib.suppress(Exception):
                importlib.import_module(module)
    for name, value in before.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
