"""Run a few lines in a fresh interpreter."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

TESTS = Path(__file__).parent.parent


def start_script(folder, source, **options):
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS), str(TESTS.parent)])}
    return subprocess.Popen(
        [sys.executable, script],
        cwd=folder,
        env=environment | options.pop("env", {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def run_script(folder, source):
    with start_script(folder, source) as process:
        output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    assert "timepatch:" not in errors
    return output
