"""Run the core tests on the oldest and newest versions that timepatch claims to work with.

python tests/versions.py [NAME ...]

Each set gets a virtual environment of its own, of several gigabytes where torch is a CUDA build.
"""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
FLOORS = "pandas==2.2.0 numpy==1.24.0 pyarrow==16.0.0 wrapt==2.4.0 rich==13.0.0 jinja2==3.1.0"
SETS = {
    "oldest": ("3.10", ["torch==2.6.0", "threadpoolctl==3.1.0", *FLOORS.split()]),
    "torch-2.13": ("3.11", ["torch==2.13.0"]),
    "python-3.12": ("3.12", ["torch==2.11.0"]),
    "newest": ("3.13", ["torch==2.14.1"]),
}
CORE = ["tests/capture", "tests/analysis", "--ignore=tests/analysis/test_forum_questions.py"]
CORE += ["-k", "not cost_on_ and not copies_inside_next"]  # these need libraries of models


def find_python(version):
    candidates = sorted(Path.home().glob(f".pyenv/versions/{version}.*/bin/python"))
    return candidates[-1] if candidates else shutil.which(f"python{version}")


def run(name):
    version, pins = SETS[name]
    python, environment = find_python(version), ROOT / f".venv-{name}"
    if python is None:
        return f"not run: there is no Python {version} here"
    inner = environment / "bin" / "python"
    if not inner.exists():
        subprocess.run([python, "-m", "venv", environment], check=True)
    install = [inner, "-m", "pip", "install", "-q", "-e", ".[test]", "cloudpickle", *pins]
    if subprocess.run(install, cwd=ROOT).returncode:
        return "not run: it could not be installed"
    tests = subprocess.run([inner, "-m", "pytest", "-q", "-n", "2", *CORE], cwd=ROOT)
    return "failed" if tests.returncode else "passed"


if __name__ == "__main__":
    results = {name: run(name) for name in sys.argv[1:] or SETS}
    for name, result in results.items():
        print(f"{name} (Python {SETS[name][0]}, {SETS[name][1][0]}): {result}")
    sys.exit(set(results.values()) != {"passed"})
