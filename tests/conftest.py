import contextlib
import gc
import importlib
import math
import multiprocessing
import os
import random
import signal
import time

import fake_clock
import fork_server
import fresh_process
import numpy as np
import process_state
import psutil
import pytest
import simulated_device
import torch
from leaks import Leaks
from manager_processes import managers

from timepatch._capture import user_code
from timepatch._capture.compiler_internals import has_compiled
from timepatch._capture.contention import children, gil, scheduler
from timepatch._capture.loader import samplers
from timepatch._capture.operators import pace
from timepatch._capture.runtime import compiler, garbage
from timepatch._capture.window_schedule import Schedule
from timepatch._recording import clock

os.environ.setdefault("MPLBACKEND", "Agg")
# Threads that fight for cores would drown the planted costs, here and in each subprocess.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
fork_server.fork_by_default()
multiprocessing.set_forkserver_preload(["torch", "pandas", "pytest"])

_SETTINGS = pytest.StashKey()
_LONG_LIVED = (
    "resource_tracker",
    "forkserver",
    "fork_server",
    "torch_shm_manager",
    "compile_worker",
)


def _our_processes(earlier):
    """The command lines of our children and managers, but for those with these earlier ids."""
    new, found = set(psutil.pids()) - earlier, []
    serving_us = {manager.pid for manager in managers(among=new)}
    for pid in new:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if pid in serving_us or process.ppid() == os.getpid():
                found.append(" ".join(process.cmdline()))
    return [one for one in found if one and not any(name in one for name in _LONG_LIVED)]


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """The frameworks leave a million objects, and a collection of them all takes a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def nothing_leaks():
    """After every test, no patch, hook, signal handler or process of its making is left."""
    leaks, before = Leaks(), set(psutil.pids())
    yield
    assert leaks.remove() == []
    deadline = time.monotonic() + 60  # torch may wait five seconds for each worker
    while (processes := _our_processes(before)) and time.monotonic() < deadline:
        gc.collect()  # a loader's workers end when it is collected
        time.sleep(0.01)
    assert not processes


def _reseed():
    """pytest-randomly would also run thinc's seeder, which takes milliseconds each time."""
    for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seed(2718)  # not 0, or reseeding to that would go unseen


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    _reseed()
    item.stash[_SETTINGS] = process_state.settings()
    return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    _reseed()  # again, since only a module's first test makes its fixtures
    if not fresh_process.is_needed(pyfuncitem):
        return None
    fresh_process.run(pyfuncitem)
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """A fixture would look too early, before others such as `monkeypatch` have restored."""
    yield
    if _SETTINGS in item.stash:
        assert process_state.restore(item.stash[_SETTINGS]) == item.stash[_SETTINGS]


@pytest.fixture(autouse=True)
def no_chance_collections(monkeypatch):
    """A collection may come at any moment, and would add a row to tests that list every row."""
    monkeypatch.setattr(garbage, "NOTICEABLE", math.inf)


@pytest.fixture(scope="session", autouse=True)
def no_chance_pauses():
    """On the real clock, a pause would give a sampler another row, or have more steps traced.

    Returns the product's own limits, for `fake` to put back.
    """
    names = (samplers, "_NOTICEABLE"), (pace, "_SHORTEST_STALL")
    own = [(module, name, getattr(module, name)) for module, name in names]
    with pytest.MonkeyPatch.context() as patch:
        for module, name in names:
            patch.setattr(module, name, math.inf)
        yield own


@pytest.fixture(autouse=True)
def no_chance_contention(monkeypatch):
    """Any thread or child of the test run may compute for a moment, which would add an event."""
    monkeypatch.setattr(gil, "_OFTEN_ASLEEP", math.inf)
    monkeypatch.setattr(children, "_WORTH_NOTING", math.inf)


@pytest.fixture(scope="session", autouse=True)
def hidden_frames():
    """This is done once in a process, and would miss what the first test had replaced."""
    importlib.import_module("timepatch._probes")
    compiler.hide_our_frames()


@pytest.fixture(autouse=True)
def compiler_forgets():
    """Probes act otherwise once anything has been compiled, which must not reach the next test."""
    yield
    if has_compiled():
        torch.compiler.reset()


@pytest.fixture
def fake(monkeypatch, no_chance_pauses):
    """An injected clock. Code that calls `planted.spend(seconds)` takes exactly that long."""
    import planted

    for limit in no_chance_pauses:
        monkeypatch.setattr(*limit)
    injected = fake_clock.FakeClock()
    monkeypatch.setattr(clock, "now", injected)
    monkeypatch.setattr(planted, "spend", injected.sleep)
    # Real waits for a core would dwarf these times on a busy machine, and change the findings.
    monkeypatch.setattr(clock, "usage", lambda: None)
    monkeypatch.setitem(user_code._known, fake_clock.__file__, False)  # none of the job's lines
    monkeypatch.setattr(user_code, "_MOST_REMEMBERED", math.inf)  # or that could be forgotten
    return injected


@pytest.fixture
def fake_with_workers(fake, monkeypatch):
    """As `fake`, and a loader's real workers and its loop wait for each other on that clock."""
    fake_clock.share_with_workers(monkeypatch, fake)
    monkeypatch.setattr(clock, "usage", lambda: (0, 0, 0))  # planted costs need no core
    monkeypatch.setattr(scheduler, "counts_queueing", lambda: False)  # its times are real
    return fake


@pytest.fixture
def every_fifth(monkeypatch):
    """A budget's choice of steps that no machine's speed can change."""
    monkeypatch.setattr(Schedule, "is_chosen", lambda _, step: step <= 2 or step % 5 == 0)


@pytest.fixture
def simulation(monkeypatch, request):
    """A simulated accelerator. Together with `fake` it runs on that clock, so times are exact."""
    if "fake" in request.fixturenames:
        simulated_device.use_clock(monkeypatch, request.getfixturevalue("fake"))
    return simulated_device.install(monkeypatch)


def pytest_configure():
    # A shell starts background jobs with SIGINT ignored, and every process that they start
    # inherits that. With a handler here, our subprocesses and kernels get the default action.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing the frameworks makes little garbage, and looking for it would take seconds."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    fork_server.stop()


def pytest_terminal_summary(terminalreporter, exitstatus, config):
    seed = config.getoption("randomly_seed", None)  # `-q` hides the header that has it
    if exitstatus and seed is not None:
        terminalreporter.write_line(f"The tests were shuffled with --randomly-seed={seed}")
