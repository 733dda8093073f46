import os
import signal
import sys
from pathlib import Path

import made_up
import pytest
from commands import JOB, TIMEPATCH, finished, preloaded, write

import timepatch

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")

RUN = (*TIMEPATCH, "run")
SAVING = (*RUN, "-o", "run.parquet")
INSTALLED = (Path(sys.executable).with_name("timepatch"),)
SHOW_SURROUNDINGS = """
    import atexit, sys

    def annotated(x: int): ...

    print(sorted(globals()), __name__, __file__, __package__, __cached__, type(__builtins__))
    print(type(__loader__).__name__, __spec__ and __spec__.name, annotated.__annotations__)
    print(sys.argv, sys.path, sys.modules.keys() & {"torch", "numpy", "pandas"})
    atexit.register(lambda: print(sys.modules["__main__"].annotated is annotated))
"""


def save_earlier(path, steps=3):
    return timepatch.Timings(made_up.job(steps=steps)).save(path).read_bytes()


def steps_saved(folder):
    return len(timepatch.load(folder / "run.parquet").steps())


@pytest.mark.parametrize(
    ("entry", "program"),
    [
        (TIMEPATCH, ["my app/été.py"]),
        (TIMEPATCH, ["-m", "pkg.train"]),
        (TIMEPATCH, ["pkg"]),
        (INSTALLED, ["./link.py"]),
        (INSTALLED, ["-m", "pkg"]),
        (INSTALLED, ["pkg"]),
    ],
)
def test_the_script_sees_what_it_would_under_python(tmp_path, entry, program):
    for name in ("my app/été.py", "pkg/train.py", "pkg/__main__.py"):
        write(tmp_path / name, SHOW_SURROUNDINGS)
    write(tmp_path / "pkg/__init__.py", "import sys; print(sys.argv)")
    (tmp_path / "link.py").symlink_to("my app/été.py")
    command = [*program, "--", "-o", "x", "--s", "--steps", "3", "-m", "--help", "a b", ""]
    plain = finished(tmp_path, sys.executable, *command)
    timed = finished(tmp_path, *entry, "run", *command)
    assert (timed.returncode, plain.returncode) == (0, 0)
    assert timed.stdout == plain.stdout
    assert "did not import torch" in timed.stderr


@pytest.mark.parametrize(
    "ending",
    [
        "import sys; sys.exit(7)",
        "import sys; sys.exit('no data')",
        "def fail():\n    raise ValueError('[red]bad')\nfail()",
        "raise KeyboardInterrupt",
        "def broken(:",
        "import sys; sys.excepthook = lambda *a: print('own hook', a[2].tb_lineno); 1 / 0",
        "import os, signal, time; os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)",
    ],
)
def test_the_exit_status_and_traceback_are_those_of_python(tmp_path, ending):
    write(tmp_path / "train.py", ending)
    plain = finished(tmp_path, sys.executable, "train.py")
    timed = finished(tmp_path, *RUN, "train.py")
    assert timed.returncode == plain.returncode != 0
    assert timed.stdout == plain.stdout
    remark, _, rest = timed.stderr.partition("\n")
    assert remark.startswith("timepatch: nothing was timed")
    assert rest == plain.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.py"], "no script 'absent.py'"),
        (["-o", "absent/run.parquet", "train.py"], "no folder"),
        (["-o", ".", "train.py"], "is a folder"),
        (["-o", "train.py", "train.py"], "names a script"),
        (["--steps", "0", "train.py"], "1 or more"),
        (["--skip", "x", "train.py"], "whole number"),
        ([], "name a script"),
    ],
)
def test_a_mistake_is_named_before_the_script_runs(tmp_path, arguments, cause):
    write(tmp_path / "train.py", "print('ran')")
    done = preloaded(tmp_path, *RUN, *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr.splitlines()[-1]


def test_an_unedited_script_with_spawned_workers_is_timed(tmp_path):
    preamble = "import os; os.environ['OMP_NUM_THREADS'] = '2'\n"
    main = """
        if __name__ == "__main__":
            os.chdir("elsewhere")
            train(num_workers=1, multiprocessing_context="spawn")
    """
    write(tmp_path / "train.py", preamble, JOB, main)
    write(tmp_path / "pandas.py", "raise ImportError('a file that only shares the name')")
    (tmp_path / "elsewhere").mkdir()
    command = [*INSTALLED, "run", "-o", "run.parquet"]
    done = finished(tmp_path, *command, "--skip", "2", "--steps", "3", "--depth", "0", "train.py")
    assert done.returncode == 0, done.stderr
    run = timepatch.load(tmp_path / "run.parquet")
    assert done.stdout.strip() == str(run.report()).strip()
    assert run.steps()["step"].tolist() == [2, 3, 4]
    used = run.to_dataframe().query("name == 'Numbers.__getitem__' and consumed")
    assert used["sample_index"].tolist() == list(range(4, 10))
    assert used["worker"].notna().all()
    assert run.environment["threads"]["torch"] == min(2, run.environment["cores"]["logical"])


def test_the_recording_is_saved_after_an_exception(tmp_path):
    write(tmp_path / "train.py", JOB, "train(lambda step: 1 / (2 - step))")
    done = preloaded(tmp_path, *SAVING, "-m", "train")
    assert done.returncode == 1
    assert done.stderr.endswith("ZeroDivisionError: division by zero\n")
    assert steps_saved(tmp_path) == 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_the_recording_is_saved_when_the_whole_job_is_signalled(tmp_path, number):
    main = f"""
        def signal_the_job(step):
            if step == 2:
                os.killpg(0, {number:d})
                time.sleep(200)

        try:
            train(signal_the_job, num_workers=2)
        finally:
            print("cleaned up")
    """
    write(tmp_path / "train.py", JOB, main)
    done = preloaded(tmp_path, *SAVING, "train.py")
    assert done.returncode == -number, done.stderr
    assert ("cleaned up" in done.stdout) == (number == signal.SIGINT)
    assert done.stderr.count("timepatch: saved") == 1
    run = timepatch.load(tmp_path / "run.parquet")
    assert len(run.steps()) == 3
    assert len(run.to_dataframe().query("stage == 'dataset' and consumed")) == 6


def test_sigterm_saves_while_the_main_thread_is_stuck_outside_python(tmp_path):
    main = """
        import subprocess

        def hang(step):
            if step == 2:
                subprocess.Popen(["sh", "-c", f"sleep 1; kill {os.getpid()}"])
                torch.futures.Future().wait()

        train(hang)
    """
    write(tmp_path / "train.py", JOB, main)
    assert preloaded(tmp_path, *SAVING, "train.py").returncode == -signal.SIGTERM
    assert steps_saved(tmp_path) == 3


def test_a_scripts_own_sigterm_handler_decides_even_if_it_calls_the_previous_one(tmp_path):
    write(
        tmp_path / "train.py",
        """
        import os, signal, time

        def note(*arguments):
            print("noted")
            if callable(previous):
                previous(*arguments)

        previous = signal.signal(signal.SIGTERM, note)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.5)
        print("went on")
        """,
    )
    done = finished(tmp_path, *RUN, "train.py")
    assert (done.returncode, done.stdout) == (0, "noted\nwent on\n")


def test_forked_children_die_as_usual_and_never_report(tmp_path):
    write(
        tmp_path / "train.py",
        """
        import os, signal, sys, time

        statuses = set()
        for _ in range(30):
            if not (child := os.fork()):
                time.sleep(100)
            os.kill(child, signal.SIGTERM)
            statuses.add(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        if not os.fork():
            sys.exit(3)
        print(statuses, os.waitstatus_to_exitcode(os.wait()[1]))
        """,
    )
    done = finished(tmp_path, *RUN, "train.py")
    assert (done.returncode, done.stdout) == (0, "{-15} 3\n")
    assert done.stderr.count("timepatch:") == 1


def test_training_in_a_thread_that_outlives_the_script_is_recorded(tmp_path):
    main = """
        import threading

        def later():
            threading.main_thread().join()
            train()

        threading.Thread(target=later).start()
    """
    write(tmp_path / "train.py", JOB, main)
    done = preloaded(tmp_path, *SAVING, "train.py")
    assert "Warning" not in done.stderr
    assert done.stdout
    assert steps_saved(tmp_path) == 8


def test_a_recording_that_cannot_be_saved_where_asked_is_kept_elsewhere(tmp_path):
    write(tmp_path / "train.py", JOB, "train(); os.rmdir('out'); sys.exit(5)")
    for name in ("out", "spare"):
        (tmp_path / name).mkdir()
    done = preloaded(
        tmp_path, *RUN, "-o", "out/run.parquet", "train.py", TMPDIR=str(tmp_path / "spare")
    )
    (kept,) = tmp_path.glob("spare/*/run.parquet")
    assert done.returncode == 5
    assert "no folder" in done.stderr
    assert f"saved '{kept}'" in done.stderr
    assert steps_saved(kept.parent) == 8


def test_an_earlier_file_never_passes_for_a_run_that_timed_nothing(tmp_path):
    write(tmp_path / "train.py", "print('no torch here')")
    earlier = save_earlier(tmp_path / "run.parquet")
    assert finished(tmp_path, *SAVING, "train.py").returncode == 0
    assert steps_saved(tmp_path) == 0
    assert (tmp_path / "run.parquet.earlier").read_bytes() == earlier


def test_max_events_cuts_the_recording_short_but_not_the_script(tmp_path):
    write(tmp_path / "train.py", JOB, "for _ in range(20):\n    train()\nprint('finished')")
    done = preloaded(tmp_path, *SAVING, "--max-events", "100", "train.py")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("finished\n")
    assert "max_events" in done.stdout
    run = timepatch.load(tmp_path / "run.parquet")
    assert run.environment["truncated"]
    assert 0 < len(run.steps()) < 20 * 8


def test_an_ignored_sigint_stays_ignored(tmp_path):
    main = """
        train(lambda step: os.killpg(0, signal.SIGINT), num_workers=1)
        print(signal.getsignal(signal.SIGINT) == signal.SIG_IGN)
    """
    write(tmp_path / "train.py", JOB, main)
    ignoring = """
        import runpy, signal

        signal.signal(signal.SIGINT, signal.SIG_IGN)  # as a shell starts a background job
        runpy.run_module("timepatch", run_name="__main__")
    """
    write(tmp_path / "ignoring.py", ignoring)
    done = preloaded(
        tmp_path, sys.executable, "ignoring.py", "run", "-o", "run.parquet", "train.py"
    )
    assert (done.returncode, done.stdout[:5]) == (0, "True\n"), done.stderr
    assert done.stderr.count("timepatch:") == 1
    run = timepatch.load(tmp_path / "run.parquet")
    assert len(run.steps()) == 8
    assert len(run.to_dataframe().query("stage == 'dataset'")) == 16


def test_a_window_is_saved_and_printed_when_it_ends_and_leaves_the_script_alone(tmp_path):
    main = """
        def look(step):
            if step == 6:
                print("goes on", "pandas" in sys.modules, flush=True)
                os.kill(os.getpid(), signal.SIGKILL)

        train(look)
    """
    write(tmp_path / "train.py", JOB, main)
    save_earlier(tmp_path / "run.parquet")
    (tmp_path / "run.parquet").chmod(0o600)
    done = finished(tmp_path, *SAVING, "--all", "--steps", "4", "train.py")
    assert done.returncode == -signal.SIGKILL
    run = timepatch.load(tmp_path / "run.parquet")
    assert len(run.steps()) == 4
    assert done.stdout == f"{run.report()._in_full()}\ngoes on False\n"
    assert sorted(os.listdir(tmp_path)) == ["run.parquet", "train.py"]
    assert (tmp_path / "run.parquet").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(("rank", "name"), [("0", "run.parquet"), ("1", "run-rank1.parquet")])
def test_an_earlier_file_neither_passes_for_a_killed_run_nor_is_lost(tmp_path, rank, name):
    write(tmp_path / "train.py", "import os; os.kill(os.getpid(), 9)")
    expected = {}
    for steps, ending in ((1, "earlier"), (2, "earlier-2")):
        expected[f"{name}.{ending}"] = save_earlier(tmp_path / name, steps)
        done = finished(tmp_path, *SAVING, "train.py", RANK=rank, WORLD_SIZE="2")
        assert f"{name}.earlier" in done.stderr
    assert {path.name: path.read_bytes() for path in tmp_path.glob("run*")} == expected


@pytest.mark.parametrize("window", [(), ("--steps", "4")])
def test_the_scripts_own_files_survive_at_our_paths_and_so_does_the_recording(tmp_path, window):
    main = """
        train()
        for name in ("run.parquet", "run.parquet.earlier"):
            open(name, "w").write("the script's")
    """
    write(tmp_path / "train.py", JOB, main)
    save_earlier(tmp_path / "run.parquet")
    done = preloaded(tmp_path, *SAVING, *window, "train.py")
    assert done.returncode == 0, done.stderr
    assert [path.read_text() for path in tmp_path.glob("run*")] == ["the script's"] * 2
    (kept,) = tmp_path.glob("timepatch-*/run.parquet")
    assert f"saved '{kept}'" in done.stderr
    assert steps_saved(kept.parent) == (4 if window else 8)


def test_sighup_stays_ignored_under_nohup(tmp_path):
    write(tmp_path / "train.py", "import os, time; os.kill(0, 1); time.sleep(0.3); print('lives')")
    done = finished(tmp_path, "nohup", *RUN, "train.py")
    assert (done.returncode, done.stdout) == (0, "lives\n")


def test_more_ctrl_cs_do_not_destroy_the_save(tmp_path):
    main = """
        def interrupt_the_save(event, arguments):
            if event == "open" and ".timepatch-" in str(arguments[0]):
                print("again", flush=True)
                os.kill(os.getpid(), signal.SIGINT)

        sys.addaudithook(interrupt_the_save)
        train(lambda step: step == 2 and signal.raise_signal(signal.SIGINT))
    """
    write(tmp_path / "train.py", JOB, main)
    done = preloaded(tmp_path, *SAVING, "train.py")
    assert (done.returncode, done.stdout[:6]) == (-signal.SIGINT, "again\n")
    assert done.stderr.count("KeyboardInterrupt") == 1
    assert steps_saved(tmp_path) == 3


@pytest.mark.parametrize("ending", ["", "os.kill(os.getpid(), signal.SIGTERM); time.sleep(99)"])
def test_a_long_run_leaves_memory_as_it_goes_and_keeps_every_step(tmp_path, ending):
    long_job = f"""
        from timepatch._capture.session import sessions
        from timepatch._monitor import overflow

        overflow._MOST_STEPS, steps = 300, []
        (session,) = sessions.values()
        while session.probe(overflow.Overflow).directory is None:
            assert len(steps) < 20_000
            train(steps.append)
        for _ in range(10):
            train(steps.append)
        print(len(steps))
        while session.journal.size() > 10_000:
            time.sleep(0.05)
        print(*os.listdir(os.environ["TMPDIR"]), flush=True)
        {ending}
    """
    write(tmp_path / "train.py", JOB, long_job)
    (tmp_path / "tmp").mkdir()
    done = preloaded(tmp_path, *SAVING, "train.py", TMPDIR=str(tmp_path / "tmp"))
    assert done.returncode == (-signal.SIGTERM if ending else 0), done.stderr
    assert "timepatch-run-" in done.stdout
    assert not [*tmp_path.glob("tmp/timepatch*")]
    assert "abruptly" not in done.stdout
    run = timepatch.load(tmp_path / "run.parquet")
    steps, taken = run.steps(), int(done.stdout.split()[0])
    assert steps["step"].tolist() == list(range(taken))
    assert steps["detailed"][:200].all()
    assert not steps["detailed"].all()
    assert len(run.batches()) == taken
