"""Check timepatch on a real GPU, and print one table to paste into a bug report.

    python benchmarks/gpu.py [--simulate] [CHECK ...]

To add a check, write a function from a backend to an `Outcome` in gpu_checks, and list it there.
"""

import argparse
import platform
import subprocess
import sys
import time
import traceback
import warnings
from pathlib import Path

import torch
from gpu_checks.backends import CannotRun, Cuda, Simulated, need_a_card
from gpu_checks.causes import CAUSES
from gpu_checks.driver import DRIVER
from gpu_checks.jobs import JOBS
from gpu_checks.models import MODELS
from gpu_checks.monitoring import MONITORING
from gpu_checks.outcome import Outcome
from gpu_checks.rates import RATES
from gpu_checks.tuning import TUNING

import timepatch

TESTS = Path(__file__).resolve().parents[1] / "tests"
# No check starts after the first, and none takes over a minute but the tests, which come first.
_LAST_START, _TESTS_LIMIT = 480, 150  # seconds
_WIDEST_CELL = 200


def cuda_tests(backend):
    """The tests marked `cuda` pass."""
    need_a_card(backend)
    files = [path for path in TESTS.rglob("test_*.py") if "mark.cuda" in path.read_text("utf-8")]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", *map(str, files)]
    done = subprocess.run(
        command, cwd=TESTS.parent, capture_output=True, text=True, timeout=_TESTS_LIMIT
    )
    if done.returncode:
        print(done.stdout, done.stderr, file=sys.stderr)
    summary = (done.stdout or done.stderr).strip().splitlines()[-1]
    return Outcome(done.returncode == 0 and "passed" in summary, summary)


CHECKS = {
    check.__name__: check
    for check in (cuda_tests, *MODELS, *DRIVER, *RATES, *MONITORING, *TUNING, *CAUSES, *JOBS)
}


def attempt(check, backend):
    """The result and what was seen. A warning of timepatch's own is a failure."""
    try:
        with warnings.catch_warnings(record=True) as caught, backend.fresh():
            warnings.simplefilter("always", timepatch.TimepatchWarning)
            passed, seen = check(backend)
    except CannotRun as reason:
        return "skipped", str(reason)
    except Exception as error:
        traceback.print_exc()
        return "FAILED", f"{type(error).__name__}: {error}"
    ours = [str(one.message) for one in caught if one.category is timepatch.TimepatchWarning]
    return "ok" if passed and not ours else "FAILED", "; ".join([seen, *ours])


def run(checks, backend):
    """Print the table, and return whether nothing failed."""
    began, rows = time.monotonic(), []
    for check in checks:
        print(f"{check.__name__} ...", file=sys.stderr, flush=True)
        in_time = time.monotonic() - began < _LAST_START
        result, seen = attempt(check, backend) if in_time else ("FAILED", "no time was left")
        print(f"  {result}: {seen}", file=sys.stderr, flush=True)  # a later check may crash
        rows.append((check.__name__, result, seen, check.__doc__))
    versions = f"torch {torch.__version__}, Python {platform.python_version()}"
    print(f"\ntimepatch {timepatch.__version__} on {backend.name}; {versions}, {platform.system()}")
    print("\n| check | result | seen | expected |\n|---|---|---|---|")
    for row in rows:
        cells = (" ".join(cell.split()).replace("|", "/")[:_WIDEST_CELL] for cell in row)
        print(f"| {' | '.join(cells)} |")
    return all(result != "FAILED" for _, result, _, _ in rows)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--simulate", action="store_true", help="use the tests' simulated device")
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=", ".join(CHECKS))
    options = parser.parse_args(arguments)
    if unknown := set(options.checks) - set(CHECKS):
        parser.error(f"no check is named {min(unknown)}; choose from {', '.join(CHECKS)}")
    if options.simulate:
        sys.path.append(str(TESTS))
    elif not torch.cuda.is_available():
        sys.exit(f"No GPU: torch {torch.__version__} sees no CUDA device, so nothing was checked.")
    backend = Simulated() if options.simulate else Cuda()
    return 0 if run([CHECKS[name] for name in options.checks or CHECKS], backend) else 1


if __name__ == "__main__":
    sys.exit(main())
