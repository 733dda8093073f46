"""Run a few lines in a process of their own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import fork_server

TESTS = Path(__file__).parent.parent
_IMPORT_PATH = {"PYTHONPATH": os.pathsep.join([str(TESTS), str(TESTS.parent)])}


def _write(folder, source):
    (folder / "script.py").write_text(textwrap.dedent(source))
    return folder / "script.py"


def start_script(folder, source, **options):
    return subprocess.Popen(
        [sys.executable, _write(folder, source)],
        cwd=folder,
        env=os.environ | _IMPORT_PATH | options.pop("env", {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def finish_script(folder, source, **variables):
    """In a process group of its own, with torch, pandas and timepatch imported already."""
    return fork_server.python(folder, _write(folder, source), **_IMPORT_PATH, **variables)


def run_script(folder, source, *, preloaded=True):
    """With `preloaded`, torch, pandas and timepatch are imported before the script starts."""
    if preloaded:
        process = finish_script(folder, source)
        output, errors = process.stdout, process.stderr
    else:
        with start_script(folder, source) as process:
            output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    assert "timepatch:" not in errors
    return output
