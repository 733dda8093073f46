"""When a process dies or the user interrupts, training fares as it would without us."""

import contextlib
import itertools
import os
import random
import signal
import socket
import struct
import sys
import threading
import time
import warnings

import process_state
import psutil
import pytest
import torch
from manager_processes import managers
from planted import Net, Numbers, Pairs, counts, rows, sgd, train
from scripts import finish_script, run_script
from torch.optim.optimizer import _global_optimizer_pre_hooks, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from timepatch import Recorder, TimepatchWarning, profile, time_method
from timepatch._capture import torch_internals
from timepatch._capture.loader import fetching
from timepatch._capture.tensors import host_device
from timepatch._capture.workers.processes import Processes
from timepatch._patching import patches
from timepatch._recording import mailbox


def trained(model):
    return [parameter.tolist() for parameter in model.parameters()]


def job(workers=2, length=12):
    model = Net()
    return model, DataLoader(Pairs(length), 2, num_workers=workers), sgd(model)


def untimed_result(epochs=1, **options):
    parts = job(workers=0, **options)
    for _ in range(epochs):
        train(*parts)
    return trained(parts[0])


def test_a_killed_worker_loses_only_its_batch_in_progress(tmp_path):
    output = run_script(
        tmp_path,
        """
        import multiprocessing, os, signal, planted, timepatch, torch

        earlier_batches_arrived = multiprocessing.Event()

        class Fatal(planted.Numbers):
            def __getitem__(self, index):
                if index == 7:
                    earlier_batches_arrived.wait()
                    os.kill(os.getpid(), signal.SIGKILL)
                return index

        loader = torch.utils.data.DataLoader(Fatal(), 2, num_workers=1, collate_fn=list)
        try:
            with timepatch.profile(loader) as recorder:
                for batch in loader:
                    if batch == [4, 5]:
                        earlier_batches_arrived.set()
        except RuntimeError as error:
            assert "DataLoader worker" in str(error)
        print(planted.rows(recorder, stage="dataset")["sample_index"].tolist())
        """,
    )
    assert output.strip() == "[0, 1, 2, 3, 4, 5]"


def lose_manager(fate):
    (manager,) = managers()
    manager.send_signal(fate)
    with contextlib.suppress(psutil.NoSuchProcess):
        while manager.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
            time.sleep(0.01)


def lose_patience(recorder, monkeypatch):
    """Only once the manager is lost: a healthy one may be slow to answer on a busy machine."""
    monkeypatch.setattr(mailbox, "PATIENCE", 1)
    opened = recorder._session.probe(Processes).mailbox._list._connection
    with socket.socket(fileno=os.dup(opened.fileno())) as same:
        option, timeout = (socket.SOL_SOCKET, socket.SO_RCVTIMEO), struct.pack("ll", 1, 0)
        assert any(same.getsockopt(*option, len(timeout))), "it would wait for ever"
        same.setsockopt(*option, timeout)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
def test_a_lost_manager_costs_one_warning(monkeypatch, fate):
    parts = job()
    with pytest.warns(TimepatchWarning) as caught, profile(*parts) as recorder:
        train(*parts)
        before = recorder.summary().query("in_worker")
        lose_manager(fate)
        lose_patience(recorder, monkeypatch)
        train(*parts)
        train(*parts)
    assert len([w for w in caught if w.category is TimepatchWarning]) == 1
    assert trained(parts[0]) == untimed_result(epochs=3)
    assert recorder.batches()["fetch_time"].isna().tolist() == [False] * 6 + [True] * 12
    after = recorder.summary().query("in_worker")
    assert after["per_batch"].tolist() == before["per_batch"].tolist()
    assert "other processes" in recorder.environment["not_measured"]


def test_a_manager_that_cannot_start_costs_one_warning_even_as_an_error(monkeypatch, capsys):
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    parts = job()
    with warnings.catch_warnings():
        warnings.simplefilter("error", TimepatchWarning)
        with profile(*parts) as recorder:
            train(*parts)
    assert capsys.readouterr().err.count("could not be started") == 1
    assert trained(parts[0]) == untimed_result()
    assert len(recorder.steps()) == 6


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 9)", "sys.exit()"])
def test_nothing_outlives_the_parent(tmp_path, ending):
    (scratch := tmp_path / "scratch").mkdir()
    source = f"""
        import os, sys, manager_processes, planted, psutil, timepatch, torch
        loader = torch.utils.data.DataLoader(
            planted.Numbers(), 2, num_workers=1, persistent_workers=True, collate_fn=len
        )
        recorder = timepatch.profile(loader)
        list(loader)
        (manager,) = manager_processes.managers()
        print(manager.pid, *(child.pid for child in psutil.Process().children()), flush=True)
        {ending}
        """
    done = finish_script(tmp_path, source, TMPDIR=str(scratch))
    pids, deadline = done.stdout.split(), time.monotonic() + 60
    assert len(pids) >= 2, done.stderr
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            while is_alive(psutil.Process(int(pid))):
                assert time.monotonic() < deadline
                time.sleep(0.1)
    assert not list(scratch.glob("timepatch*"))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def interrupt_at(line_number, work):
    """Run `work` with a real SIGINT at the nth line of ours. Returns how many lines ran."""
    lines, me = itertools.count(), os.getpid()

    def trace(frame, event, _):
        if f"timepatch{os.sep}_" not in frame.f_code.co_filename or os.getpid() != me:
            return None
        if event == "line" and next(lines) == line_number:
            sys.settrace(None)
            signal.raise_signal(signal.SIGINT)
        return trace

    sys.settrace(trace)
    try:
        # In a generator, so that an exception being handled at that line goes with it.
        list(work() for _ in range(1))  # noqa: C400
    finally:
        sys.settrace(None)
    return next(lines)


@pytest.mark.parametrize(
    ("phase", "workers", "moments"),
    [
        ("start", 0, 15),
        ("train", 0, 40),
        ("stop", 0, 15),
        ("train", 1, 8),
        ("read", 1, 12),
        ("stop", 1, 8),
    ],
)
def test_ctrl_c_at_any_moment(fake, monkeypatch, phase, workers, moments):
    arrived, swallowed = [], []
    monkeypatch.setattr(sys, "unraisablehook", lambda event: swallowed.append(event.exc_type))

    def attempt(line_number):
        parts, held = job(workers, length=4), []
        phases = {
            "start": lambda: held.append(profile(*parts, torch.nn.functional.mse_loss)),
            "train": lambda: train(*parts),
            "read": lambda: held[0]._session.snapshot(),
            "stop": lambda: held[0].stop(),
        }
        lines = None
        try:
            for name, work in phases.items():
                if name == phase:
                    lines = interrupt_at(line_number, work)
                else:
                    work()
        except KeyboardInterrupt:
            arrived.append(line_number)
        for recorder in held:
            recorder.stop()
            assert len(recorder.steps()) <= 2
            assert (recorder.to_dataframe()["self_time"] >= 0).all()
            if phase != "train":
                assert counts(recorder, stage="dataset") == {"Pairs.__getitem__": 4}
        return lines

    attempt(-1)  # the first run also does what is done only once
    total, settings = attempt(-1), process_state.settings()
    for line_number in random.Random(0).sample(range(total), moments):
        arrived.clear(), swallowed.clear()
        lines = attempt(line_number)
        # Python drops what a finalizer raises, and a run may take fewer lines than the first.
        assert arrived or swallowed == [KeyboardInterrupt] or lines <= line_number
        assert not patches._laid, f"interrupted at line {line_number} of {total}"
        assert not managers()
        assert process_state.settings() == settings


def test_ctrl_c_at_any_line_leaves_torch_functions_on():
    def look():
        return host_device([torch.ones(1)])

    for line_number in range(interrupt_at(-1, look)):
        with pytest.raises(KeyboardInterrupt) as kept:  # as a notebook keeps the last traceback
            interrupt_at(line_number, look)
        assert torch._C._is_torch_function_enabled(), kept.traceback[-2]


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
def test_a_signal_between_any_two_instructions_leaves_torch_functions_on(tmp_path):
    source = """
        import signal, torch
        from timepatch._capture.tensors import host_device

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        tensors, left_on = [torch.ones(1)], 0
        for attempt in range(2000):
            try:
                signal.setitimer(signal.ITIMER_REAL, 2e-5 + attempt * 3e-8)
                while True:
                    host_device(tensors)
            except KeyboardInterrupt:
                left_on += torch._C._is_torch_function_enabled()
        print(left_on)
        """
    assert run_script(tmp_path, source) == "2000\n"


def test_the_event_limit_with_workers_changes_no_result():
    parts = job(length=40)
    recorder = Recorder(max_events=100)
    with pytest.warns(TimepatchWarning, match="max_events"), profile(*parts, recorder=recorder):
        train(*parts)
    assert trained(parts[0]) == untimed_result(length=40)
    assert 0 < len(rows(recorder)) <= 100
    assert recorder.environment["truncated"]
    assert (recorder.steps()["backward"] > 0).all()
    assert "max_events" in str(recorder.report())


@pytest.mark.parametrize("measurement", torch_internals.NEEDS)
def test_a_missing_private_name_drops_one_measurement(monkeypatch, measurement):
    # torch needs these names itself, so they are hidden from us alone.
    find, gone = torch_internals._find, next(iter(torch_internals.NEEDS[measurement].values()))
    monkeypatch.setattr(torch_internals, "_find", lambda path: None if path == gone else find(path))
    parts = job(workers=1)
    with pytest.warns(TimepatchWarning, match=f"not measuring {measurement}") as caught:
        recorder = profile(*parts)
    with recorder:
        train(*parts)
    assert len(caught) == 1
    assert trained(parts[0]) == untimed_result()
    assert counts(recorder, stage="forward")["Net.first"] == 6
    assert counts(recorder, stage="dataset") == {"Pairs.__getitem__": 12}
    assert str(recorder.report())


@pytest.mark.parametrize(
    ("owner", "name"),
    [(torch_internals, "delivered_task"), (fetching, "_samples"), (torch_internals, "in_backward")],
)
def test_a_fault_in_our_bookkeeping_does_not_stop_training(monkeypatch, owner, name):
    parts = job(workers=int(name == "delivered_task"))
    with pytest.warns(TimepatchWarning, match="ZeroDivisionError"), profile(*parts) as recorder:
        monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
        train(*parts)
    assert trained(parts[0]) == untimed_result()
    assert counts(recorder, stage="optimizer") == {"SGD.step": 6}


def test_a_patch_that_cannot_be_undone_does_not_keep_the_others():
    dataset = Numbers()
    recorder = time_method(dataset, "__getitem__")
    recorder._session.undo.add("stubborn", lambda: 1 / 0)
    with pytest.warns(TimepatchWarning, match="could not restore"):
        recorder.stop()
    assert not patches._laid


def test_ctrl_c_in_a_terminal_reaches_the_workers_and_spares_the_results(tmp_path):
    source = """
        import os, signal, time, planted, timepatch, torch
        signal.signal(signal.SIGINT, signal.default_int_handler)
        loader = torch.utils.data.DataLoader(planted.Numbers(1000), 2, num_workers=2)
        try:
            with timepatch.profile(loader) as recorder:
                for step, _ in enumerate(loader):
                    if step == 2:
                        os.killpg(0, signal.SIGINT)
                        time.sleep(60)
        except KeyboardInterrupt:
            print(len(planted.rows(recorder, stage="dataset", consumed=True)))
        """
    assert run_script(tmp_path, source).strip() == "6"


def test_a_worker_restores_itself_in_silence(capfd):
    loader = DataLoader(Numbers(4), 2, num_workers=1, persistent_workers=True)
    with profile(loader):
        list(loader)
    list(loader)
    assert "timepatch" not in capfd.readouterr().err


def stop_from_a_thread(recorder):
    thread = threading.Thread(target=recorder.stop)
    thread.start()
    thread.join()


def test_a_stop_from_another_thread_during_discovery_leaves_nothing():
    class Stopping(Net):
        def named_children(self):
            stop_from_a_thread(recorder)
            return super().named_children()

    recorder = profile()
    Stopping()(torch.ones(2))
    assert not patches._laid


def test_a_stop_from_another_thread_spares_a_users_optimizer_hooks():
    optimizer = sgd(Net())
    recorder = profile(optimizer)
    with (
        register_optimizer_step_pre_hook(lambda *_: stop_from_a_thread(recorder)),
        register_optimizer_step_pre_hook(lambda *_: None),
    ):
        optimizer.step()
    assert len(_global_optimizer_pre_hooks) == 0


def test_collecting_from_inside_a_collection_doubles_nothing(monkeypatch):
    call = mailbox.ListConnection.call

    def interrupted_by_a_finalizer(line, method, *args):
        if method == "__delitem__":
            recorder._session.probe(Processes).collect()
        return call(line, method, *args)

    monkeypatch.setattr(mailbox.ListConnection, "call", interrupted_by_a_finalizer)
    with profile(loader := DataLoader(Numbers(4), 2, num_workers=1)) as recorder:
        list(loader)
    assert counts(recorder, stage="dataset") == {"Numbers.__getitem__": 4}
