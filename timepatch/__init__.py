"""Find out why PyTorch training is slow, without changing a line of it.

Names load on first use, so that recording needs no pandas and reading a saved run needs no torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from timepatch._faults import TimepatchWarning
from timepatch._version import __version__

if TYPE_CHECKING:
    from timepatch._analysis.findings import Finding
    from timepatch._analysis.predict.what_if import Prediction
    from timepatch._by_hand import span, step
    from timepatch._magic import load_ipython_extension
    from timepatch._methods import (
        time_method,
        time_method_class,
        untime_method,
        untime_method_class,
    )
    from timepatch._monitor import monitor
    from timepatch._output.text.comparison import Comparison
    from timepatch._output.text.report import Report
    from timepatch._profile import profile
    from timepatch._recorder import Recorder
    from timepatch._time_batch import time_batch
    from timepatch._timings import Timings, compare, load
    from timepatch._tune.in_process import tune
    from timepatch._tune.trials import Trials

_HOMES = {
    "Comparison": "_output.text.comparison",
    "Finding": "_analysis.findings",
    "Prediction": "_analysis.predict.what_if",
    "Recorder": "_recorder",
    "Report": "_output.text.report",
    "Timings": "_timings",
    "Trials": "_tune.trials",
    "compare": "_timings",
    "load": "_timings",
    "load_ipython_extension": "_magic",
    "monitor": "_monitor",
    "profile": "_profile",
    "span": "_by_hand",
    "step": "_by_hand",
    "time_batch": "_time_batch",
    "time_method": "_methods",
    "time_method_class": "_methods",
    "tune": "_tune.in_process",
    "untime_method": "_methods",
    "untime_method_class": "_methods",
}

__all__ = [
    "Comparison",
    "Finding",
    "Prediction",
    "Recorder",
    "Report",
    "TimepatchWarning",
    "Timings",
    "Trials",
    "__version__",
    "compare",
    "load",
    "load_ipython_extension",
    "monitor",
    "profile",
    "span",
    "step",
    "time_batch",
    "time_method",
    "time_method_class",
    "tune",
    "untime_method",
    "untime_method_class",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'timepatch' has no attribute {name!r}")
    return getattr(importlib.import_module(f"timepatch.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
