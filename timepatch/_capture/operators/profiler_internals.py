"""Drive torch's profiler, and read its events, by the private names beneath its public class.

That class would also record the program's own ranges. One that is open when a profiler stops, and
ends while the next one runs, writes into freed memory.
"""

from __future__ import annotations

import contextlib
import ctypes
import inspect
import json
import re
from collections.abc import Iterator
from typing import Any

import torch
import torch.autograd.profiler
import torch.autograd.profiler_legacy

from timepatch._capture.torch_internals import has_cuda_context
from timepatch._patching.environ import default_variable
from timepatch._recording.operators import DeviceEvent, HostEvent

_autograd: Any = torch.autograd
_to_json = json.JSONEncoder().encode  # the program may be timing `json.dumps`
_LOG_LEVEL = "_ZN9libkineto6Logger14severityLevel_E"  # Logger::severityLevel_ in C++
_SILENT = 97  # any level from 6 is, but this one can be told from one that the user has set
_TRACEABLE_DEVICES = ("cuda", "xpu")  # torch calls AMD's cards "cuda" too
_CALL_OF_DRIVER = re.compile(r"(cuda|cu|hip|ur|ze)[A-Z]")  # as in cudaMalloc or cuLaunchKernel

# One of these is called before any profiler of the program's starts. `step` gives away one that
# was warming up already when timing began.
STARTS_OF_A_PROFILER = (
    (torch.autograd.profiler, "_prepare_profiler"),
    (torch.autograd.profiler, "_enable_profiler"),
    (torch.autograd.profiler_legacy, "_enable_profiler_legacy"),
    (torch.profiler.profile, "step"),
)


def is_profiling() -> bool:
    """Whether any profiler runs in this thread, or one of the program's in any."""
    return bool(_autograd._profiler_enabled() or _autograd.profiler._is_profiler_enabled)


def device_in_use() -> str | None:
    """The kind of accelerator whose kernels can be recorded. Asking starts no driver."""
    supported = {each.name.lower() for each in torch.profiler.supported_activities()}
    usable = (kind for kind in _TRACEABLE_DEVICES if kind in supported)
    return next((kind for kind in usable if getattr(torch, kind).is_initialized()), None)


def is_capturing_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def start(device: str | None) -> None:
    """It records this thread and autograd's, and only this thread can stop it."""
    settings = _autograd.profiler.profile(use_device=device, use_kineto=True, record_shapes=True)
    scope = torch._C._profiler.RecordScope
    scopes = {scope.FUNCTION, scope.BACKWARD_FUNCTION}
    with _quiet():
        _autograd._prepare_profiler(settings.config(), settings.kineto_activities)
    with _quiet():  # again, since its first start sets the level
        _autograd._enable_profiler(settings.config(), settings.kineto_activities, scopes)


def stop(device: str | None) -> Any:
    """Returns what `profiler_events` takes."""
    try:
        if device is not None:  # a kernel is recorded only once it has run
            _wait_for(device)
    finally:
        with _quiet():
            result = _autograd._disable_profiler()
    return result


def detach_from_driver(device: str | None) -> None:
    """The hooks that record launches stay in the driver, unless a profiler is told as it stops."""
    with default_variable("TEARDOWN_CUPTI", "1"):
        start(device)
        stop(device)


def profiler_events(result: Any) -> tuple[list[HostEvent], list[DeviceEvent]]:
    """Their times are on the clock of `time.time_ns`."""
    host, device = [], []
    for event in result.events():
        if event.is_user_annotation():
            continue
        name, place = event.name(), event.device_resource_id()
        times = event.start_ns(), event.duration_ns()
        own, linked = event.correlation_id(), event.linked_correlation_id()
        if (kind := event.device_type().name.lower()) != "cpu":
            if not name.endswith((" Sync", " Wait Event")):  # which are no work
                where = f"{kind}:{event.device_index()}"
                device.append(DeviceEvent(name, where, place, *times, own, linked, _bytes(event)))
        elif _CALL_OF_DRIVER.match(name):
            host.append(HostEvent(name, "runtime", place, *times, -1, own, linked))
        elif _is_operator(event):
            inputs = _inputs(event)
            host.append(
                HostEvent(name, "operator", place, *times, event.sequence_nr(), 0, own, *inputs)
            )
    return host, device


def _wait_for(device: str) -> None:
    """Each card in use, and no other: waiting for one would make a context on it."""
    synchronize = inspect.unwrap(getattr(torch, device).synchronize)  # not timed as the job's
    if device != "cuda":
        synchronize()
        return
    for index in filter(has_cuda_context, range(torch.cuda.device_count())):
        synchronize(index)


def _is_operator(event: Any) -> bool:
    """Not the profiler's notes on its own work, such as "Activity Buffer Request"."""
    if hasattr(event, "activity_type"):
        return bool(event.activity_type() == "cpu_op")
    return bool(event.device_resource_id())  # older releases put such notes in thread 0


def _inputs(event: Any) -> tuple[str, str | None, str, str]:
    """Shapes, strides, types and values as JSON, which the text of a list of numbers is already."""
    types = _to_json(event.dtypes())
    values = _to_json(["" if value is None else str(value) for value in event.concrete_inputs()])
    if not hasattr(event, "structured_input_shapes"):  # older releases, without those of lists
        return str(event.shapes()), None, types, values
    shapes, strides = event.structured_input_shapes(), event.structured_input_strides()
    return str(shapes), str(strides), types, values


def _bytes(event: Any) -> int:
    with contextlib.suppress(AttributeError, ValueError, KeyError, TypeError):
        if event.name().startswith("Mem"):
            return int(json.loads(f"{{{event.metadata_json()}}}")["bytes"])
    return -1


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Kineto prints as it starts and stops. It reads its variable only once, and then for good."""
    try:
        level = ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), _LOG_LEVEL)
    except (OSError, ValueError):
        with default_variable("KINETO_LOG_LEVEL", str(_SILENT)):
            yield
        return
    usual, level.value = level.value, _SILENT
    try:
        yield
    finally:
        if level.value == _SILENT:  # unless it has just set one itself
            level.value = usual
