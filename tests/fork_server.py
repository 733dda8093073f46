"""Run `python ...` in a process that has torch and timepatch imported, which saves seconds.

One server imports the libraries, and forks a child for each command. The child has no history of
other tests, and it exits as a program does. Use a real interpreter where a test is about start-up,
the order of imports, or a variable that is read at import, such as OMP_NUM_THREADS.
"""

import atexit
import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import pkgutil
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

_PRELOADED = (
    *("torch", "torch._dynamo"),  # optimizers import the compiler
    *("torch.distributed.run", "pytest"),
)
# Of timepatch's modules, these are programs or need an optional library.
_NOT_PRELOADED = ("__main__", "_magic", "_output.plots")
_server = None
_exit_status = None  # of a child, once its program has ended other than by Ctrl-C


def fork_by_default():
    """As Linux did before Python 3.14. A test of another way to start a process names it."""
    if sys.platform == "linux" and sys.version_info >= (3, 14):
        multiprocessing.set_start_method("fork", force=True)


def _start():
    global _server
    _server = subprocess.Popen(
        [sys.executable, __file__],
        env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUTF8": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def stop():
    if _server is not None:
        with _server:
            _server.kill()


def python(folder, *arguments, **variables):
    """Runs a script, or `-m` and a module, to its end. Returns a `CompletedProcess`."""
    arguments, variables = list(map(str, arguments)), os.environ | variables
    if not hasattr(os, "fork") or sys.platform == "darwin":  # where system libraries forbid it
        options = {"capture_output": True, "encoding": "utf-8"}
        return subprocess.run([sys.executable, *arguments], cwd=folder, env=variables, **options)
    if _server is None:
        _start()
    with tempfile.TemporaryDirectory() as streams:
        paths = [os.path.join(streams, name) for name in ("stdout", "stderr")]
        status = _status_of([str(folder), arguments, variables, paths])
        out, err = (Path(path).read_text(encoding="utf-8") for path in paths)
    return subprocess.CompletedProcess(arguments, status, out, err)


def _status_of(request):
    print(json.dumps(request), file=_server.stdin, flush=True)
    child = int(_server.stdout.readline())
    try:
        return int(_server.stdout.readline())
    except BaseException:  # a timeout, or Ctrl-C
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)
        _server.stdout.readline()
        raise


def _serve():
    """Returns only in a child, with its request."""
    fork_by_default()
    gc.disable()  # collections would take a fifth of the imports' time
    for name in _PRELOADED:
        importlib.import_module(name)
    _import_with_its_modules("timepatch")
    gc.freeze()  # or each child would copy every page when it collects
    gc.enable()
    while request := sys.stdin.readline():
        if not (child := os.fork()):
            return json.loads(request)
        print(child, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    sys.exit()


def _import_with_its_modules(name):
    if name.removeprefix("timepatch.") not in _NOT_PRELOADED:
        for inner in pkgutil.iter_modules(getattr(importlib.import_module(name), "__path__", [])):
            _import_with_its_modules(f"{name}.{inner.name}")


def _become(folder, arguments, variables, paths):
    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None  # so that TMPDIR is read again
    for number, path in enumerate([os.devnull, *paths]):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND)
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.path[1:1] = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    if arguments[0] == "-m":
        sys.path[0], sys.argv[:] = os.getcwd(), arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        script = os.path.abspath(arguments[0])
        sys.path[0], sys.argv[:] = os.path.dirname(script), arguments
        runpy.run_path(script, run_name="__main__")


def _skip_teardown():
    """The last exit handler. Taking torch's modules apart would take another second."""
    if isinstance(_exit_status, int):
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os._exit(_exit_status)


if __name__ == "__main__":
    atexit.register(_skip_teardown)
    try:
        _become(*_serve())
        _exit_status = 0
    except SystemExit as leaving:
        _exit_status = leaving.code or 0
        raise
    except Exception:
        _exit_status = 1
        raise
