"""A wheel is whole, and works in another environment that borrows this one's dependencies."""

import importlib.util
import os
import site
import sys
from pathlib import Path

import pytest
from commands import JOB, finished, write

CHECKOUT = Path(__file__).parents[2]

pytestmark = pytest.mark.skipif(
    os.name != "posix" or not all(map(importlib.util.find_spec, ("build", "pip"))),
    reason="needs the development requirements",
)


def files_in(package):
    """Without bytecode, and what an editor or the system may have left."""
    files = (path.relative_to(package) for path in package.rglob("[!.]*") if path.is_file())
    return {path for path in files if "__pycache__" not in path.parts}


def test_a_wheel_records_and_reports_outside_the_checkout(tmp_path):
    def succeeds(*command):
        done = finished(tmp_path, *command, PYTHONPATH="")
        assert done.returncode == 0, done.stderr
        assert "TimepatchWarning" not in done.stderr
        return done.stdout

    python, timepatch = tmp_path / "venv/bin/python", tmp_path / "venv/bin/timepatch"
    offline = ["--no-isolation"] if importlib.util.find_spec("hatchling") else []
    succeeds(sys.executable, "-m", "build", "--wheel", *offline, "--outdir", ".", CHECKOUT)
    succeeds(sys.executable, "-m", "venv", "--without-pip", "venv")
    (wheel,) = tmp_path.glob("*.whl")
    options = "--no-deps", "--no-index", "--no-compile"
    succeeds(sys.executable, "-m", "pip", "--python", python, "install", *options, wheel)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    assert files_in(packages / "timepatch") == files_in(CHECKOUT / "timepatch")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    assert succeeds(python, "-c", "import timepatch; print(timepatch.__file__)").startswith(
        str(packages)
    )

    write(tmp_path / "train.py", JOB, "train(num_workers=1, multiprocessing_context='fork')")
    report = succeeds(timepatch, "run", "-o", "run.parquet", "train.py")
    outputs = ("--html", "run.html", "--trace", "run.json", "--csv", "run.csv")
    assert succeeds(python, "-m", "timepatch", "report", "run.parquet", *outputs) == report
    assert 'id="verdict"' in (tmp_path / "run.html").read_text(encoding="utf-8")
    for name in ("run.json", "run.csv"):
        assert "Numbers.__getitem__" in (tmp_path / name).read_text(encoding="utf-8")
