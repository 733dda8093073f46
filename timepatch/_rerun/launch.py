"""Run a job's suspect operators again, in a process of their own, once its recording is over.

So the job's random state, flags, caches and memory are left alone, and a crash costs only the
answer. This is only ever given a run that was just recorded, and never one from a file.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from timepatch._analysis.recorded import torch_threads
from timepatch._analysis.slow_operators.calls import OperatorCalls
from timepatch._analysis.slow_operators.measured import least_saving
from timepatch._analysis.slow_operators.suspects import LEAST_TIME, Suspect, find_suspects
from timepatch._faults import contained
from timepatch._patching.interrupts import child_exit_hidden
from timepatch._recording.helper_process import import_paths, is_frozen, start_helper
from timepatch._tables.arrays import Table, median
from timepatch._tables.schema import RERUNS, Recording, conform

_LAUNCH = (
    "import sys; sys.path[:] = sys.argv[1:]; from timepatch._rerun.process import main; main()"
)
_PATIENCE = 45.0  # seconds, mostly to import torch from a slow disk; `monitor` waits for 60
_LONGEST_CALL = 5.0  # seconds
_MOST_RERUNS, _NEGLIGIBLE = 64, 0.002  # of a step


def with_reruns(recording: Recording) -> Recording:
    tables = recording.operator_calls, recording.kernels, recording.steps
    return replace(
        recording, calls=recording.call_slices, reruns=rerun(recording.environment, *tables)
    )


def rerun(
    environment: Mapping[str, Any],
    operator_calls: pd.DataFrame,
    kernels: pd.DataFrame,
    steps: pd.DataFrame,
) -> pd.DataFrame:
    """The table of reruns. Where nothing costly is suspect, no process is started."""
    rows = []
    # The ranks run the same operators, so one speaks for all.
    if len(operator_calls) and not environment.get("rank") and not is_frozen():
        with contained("run operators again"):
            calls = OperatorCalls(Table.of(operator_calls), Table.of(kernels))
            suspects = _worth_a_rerun(calls, Table.of(steps), environment.get("backends") or {})
            rows = measure(suspects, environment) if suspects else []
    return conform(pd.DataFrame(rows), RERUNS)


def _worth_a_rerun(
    calls: OperatorCalls, steps: Table, backends: Mapping[str, Any]
) -> list[Suspect]:
    """Those whose cause could be a finding, the costliest first."""
    if not len(calls.kernels) and median(steps["device_memory"]) > 0:
        return []  # it is not known which calls ran on the device
    costs = {
        one: calls.cost[one.rows].sum() / calls.steps for one in find_suspects(calls, backends)
    }
    by_reason = Counter[str]()
    for one, cost in costs.items():
        by_reason[one.request.reason] += cost
    step = median(steps["duration"])
    reasons = {
        r for r, cost in by_reason.items() if cost >= max(LEAST_TIME, least_saving(r) * step)
    }
    costly = [
        one for one in costs if one.request.reason in reasons and costs[one] >= _NEGLIGIBLE * step
    ]
    costly = [one for one in costly if one.request.time <= _LONGEST_CALL]
    return sorted(costly, key=lambda one: -costs[one])[:_MOST_RERUNS]


def measure(suspects: list[Suspect], environment: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A row for each suspect that could be run in time."""
    threads = torch_threads(environment)
    order = {
        "threads": threads,
        "backends": environment.get("backends") or {},
        "requests": [one.request for one in suspects],
    }
    variables = os.environ | {"OMP_NUM_THREADS": str(threads)}
    with child_exit_hidden(), start_helper(["-c", _LAUNCH, *import_paths()], variables) as process:
        try:
            answers, _ = process.communicate(json.dumps(order).encode(), _PATIENCE)
        except subprocess.TimeoutExpired as late:
            answers = late.output or b""
        finally:
            process.kill()
    rows = []
    for line in answers.splitlines():
        with contextlib.suppress(ValueError, TypeError):  # a library may print too
            number, time, time_without = json.loads(line)
            row = {
                "reason": suspects[number].request.reason,
                "signature": suspects[number].signature,
            }
            rows.append(row | {"rank": 0, "time": time, "time_without": time_without})
    return rows
