"""`timepatch watch`, in a terminal and in a pipe."""

import io
import os
import re
import select
import shutil
import signal
import struct
import subprocess
import sys
import time

import numpy as np
import planted
import pytest
from commands import JOB, TIMEPATCH, finished, started, write
from long_folder import write_long_run
from rich.cells import cell_len
from rich.console import Console

import timepatch
from timepatch._cli import main
from timepatch._cli.watch import follower
from timepatch._cli.watch.follower import Follower
from timepatch._cli.watch.history import History
from timepatch._cli.watch.screen import Screen
from timepatch._storage import thinning
from timepatch._storage.folder import UNWATCHED
from timepatch._tables.arrays import Table
from timepatch._writer.writer import EarlyWrites

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs a pty and signals")

HOSTILE = "[red]x[/] \x1b[2J\n"


def step_on(recorder, steps, seconds):
    for _ in range(steps):
        with timepatch.span(HOSTILE):
            planted.spend(seconds)
        with timepatch.span("steady"):
            planted.spend(0.01)
        timepatch.step()
    recorder.steps()  # which has them written


@pytest.fixture
def slowed(tmp_path, tmp_path_factory, fake):
    """A copy of a finished run whose steps turned slow at step 60."""
    if not (original := tmp_path_factory.getbasetemp() / "slowed").exists():
        with timepatch.monitor(original, budget=1, operators=False) as recorder:
            step_on(recorder, 60, 0.01)
            step_on(recorder, 40, 0.05)
    return shutil.copytree(original, tmp_path / "run [bold]\x1b")


def steps_table(durations, evaluates=0):
    numbers = np.arange(len(durations), dtype=float)
    columns = {"step": numbers, "duration": durations, "mode": evaluates + 0 * numbers}
    columns |= {"memory": numbers, "device_memory": np.nan * numbers}
    return Table.from_columns(columns, {"mode": ["train", "eval"]})


def drawn(frame, width, height):
    console = Console(file=io.StringIO(), width=width, height=height)
    console.print(Screen(frame))
    return console.file.getvalue()


def test_the_picture_fits_any_terminal_and_keeps_text_as_text(slowed):
    frame = Follower(slowed).look()
    for width, height in [(80, 24), (200, 50), (120, 30), (40, 10), (5, 3)]:
        picture = drawn(frame, width, height)
        assert len(picture.splitlines()) < height
        assert max(map(cell_len, picture.splitlines())) <= width
        assert "\x1b" not in picture
        for wanted in ("Since step 60 ", r"[red]x[/]", "step time", "memory", "█") * (width >= 80):
            assert wanted in picture


def test_piped_it_prints_plain_lines_without_torch(slowed):
    code = "import sys; from timepatch._cli import main; sys.modules['torch'] = None; exit(main())"
    done = finished(slowed, sys.executable, "-c", code, "watch", ".", FORCE_COLOR="1")
    assert (done.returncode, done.stderr) == (0, "")
    assert all(re.match(r"\d\d:\d\d:\d\d [ -~]+$", line) for line in done.stdout.splitlines())
    assert "finished, 100 steps" in done.stdout
    assert "new finding, sudden_slowdown: Since step 60 steps are 3.0x slower" in done.stdout


def test_piped_it_ends_when_its_reader_has_gone(tmp_path):
    with started(tmp_path, *TIMEPATCH, "watch", "absent") as watcher:
        assert "waiting for a run" in watcher.stdout.readline()
        watcher.stdout.close()
        assert (watcher.wait(60), watcher.stderr.read()) == (0, "")


def test_it_follows_a_folder_that_comes_grows_restarts_and_goes(tmp_path, fake, monkeypatch):
    monkeypatch.setattr(follower, "_RESTS", 0)
    watcher = Follower(folder := tmp_path / "run")
    assert watcher.look().state == "absent"
    folder.mkdir()
    assert "waiting for a run" in drawn(watcher.look(), 80, 24)
    with timepatch.monitor(folder, budget=1, operators=False) as recorder:
        assert "running" in drawn(watcher.look(), 80, 24)
        step_on(recorder, 60, 0.01)
        assert "sudden_slowdown" not in [one.finding.code for one in watcher.look().news]
        step_on(recorder, 30, 0.05)
        news = watcher.look().news[0]
        assert news.finding.evidence["since_step"] == 60
        step_on(recorder, 10, 0.05)
        assert watcher.look().news[0] == news
        step_on(recorder, 60, 0.01)
        assert news not in watcher.look().news
    assert watcher.look().state == "finished"
    with timepatch.monitor(folder, operators=False) as recorder:
        step_on(recorder, 7, 0.01)
    assert watcher.look().steps == 7
    shutil.rmtree(folder)
    assert watcher.look().state == "absent"


@pytest.mark.parametrize(("every", "expected"), [(30, [1, 2, 4, 8, 16]), (1, []), (UNWATCHED, [])])
def test_the_first_steps_are_written_within_seconds_however_long_set_up_takes(every, expected):
    early, first_step = EarlyWrites(every), 300
    times = (tick / 2 for tick in range(2000))
    due = [now - first_step for now in times if early.is_due(int(now >= first_step), now)]
    assert due == expected


def test_a_verdict_comes_though_no_regular_update_is_due(tmp_path):
    watcher, deadline = Follower(tmp_path), time.monotonic() + 120
    with timepatch.monitor(tmp_path, every=500, operators=False):
        while watcher.look().history.steps < 8:
            assert time.monotonic() < deadline
            with timepatch.span("work"):
                time.sleep(0.05)
            timepatch.step()
        assert watcher.look().diagnosis.verdict


def test_the_latest_pace_is_right_where_workers_deliver_in_rounds():
    history = History()
    history.add(steps_table(np.where(np.arange(400) % 4, 0.01, 0.37)))
    assert history.latest_step_time() == pytest.approx(0.1)


def test_the_history_of_a_million_steps_is_small_and_shows_a_jump():
    history, numbers = History(), np.arange(1_000_000)
    durations = np.where(numbers < 412_000, 0.010, 0.013)
    evaluates = numbers % 100 < 10
    steps = steps_table(np.where(evaluates, 5.0, durations), evaluates)
    for first in range(0, len(steps), 300_000):
        history.add(steps.take(numbers[first : first + 300_001]))
    assert history.step_time(10)[[0, -1]] == pytest.approx([0.010, 0.013])
    assert history.memory("memory", 10)[-1] == 999_999
    assert history.jump() == pytest.approx(412_000, abs=2000)
    assert len(history.step_time()) <= 1024


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["watch", "train.py"], "is no folder"),
        (["monitor", "train.py"], "required: -o"),
        (["monitor", "-o", "run"], "name a script"),
        (["monitor", "-o", "run", "absent.py"], "no script"),
        (["monitor", "-o", "train.py", "train.py"], "is no folder"),
        (["monitor", "-o", "run-{rank}", "train.py"], "ranks share one folder"),
        (["monitor", "-o", "run", "--budget", "0", "train.py"], "above 0"),
        (["monitor", "-o", "run", "--every", "nan", "train.py"], "positive number"),
        (["monitor", "-o", "run", "--tensorboard", "train.py/x", "train.py"], "is no folder"),
    ],
)
def test_a_mistake_is_named_at_once(tmp_path, monkeypatch, capfd, arguments, cause):
    write(tmp_path / "train.py", "print('ran')")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(arguments))
    assert cause in capfd.readouterr().err
    assert os.listdir(tmp_path) == ["train.py"]


def test_a_terminal_shows_a_job_from_before_its_start_to_its_hang_and_death(tmp_path):
    import fcntl
    import termios

    main = """
        for _ in range(3):
            train()
        train(lambda step: step == 2 and time.sleep(300))
    """
    write(tmp_path / "train.py", JOB, main)
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    variables = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")}
    variables |= {"TERM": "xterm", "PYTHONUTF8": "1"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    watcher = subprocess.Popen([*TIMEPATCH, "watch", "run"], cwd=tmp_path, env=variables, **streams)

    def wait_for(*texts):
        seen, deadline = b"", time.monotonic() + 120
        while not all(text.encode() in seen for text in texts):
            assert select.select([ours], [], [], deadline - time.monotonic())[0], seen[-3000:]
            seen += os.read(ours, 65536)

    try:
        wait_for("\x1b[?1049h", "waiting for a run")
        command = (*TIMEPATCH, "monitor", "-o", "run", "--every", "0.5", "train.py")
        with started(tmp_path, *command) as job:
            wait_for("No step for", "time.sleep(300)", "step time", "█")
            job.kill()
        wait_for("ended abruptly", "The loop was last")
        watcher.send_signal(signal.SIGINT)
        wait_for("\x1b[?1049l", "\x1b[?25h", "step time")  # the terminal is restored
        assert watcher.wait(60) == 0
    finally:
        watcher.kill()
        watcher.wait()
        os.close(ours)
        os.close(theirs)


def test_a_jump_long_before_the_recent_steps_is_found_while_the_folder_is_thinned(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(follower, "_RESTS", 0)
    monkeypatch.setattr(thinning, "MOST_STEPS", 3000)
    watcher = Follower(tmp_path)
    for writes, _ in enumerate(write_long_run(tmp_path, 20_000, slow_from=6350), 1):
        if writes >= 3:
            frame = watcher.look()
            assert (frame.steps, frame.alerts) == (5000 * writes, ())
            assert frame.diagnosis.breakdowns[0].steady_steps <= 5000
            assert frame.news[0].finding.message.startswith("Since step 6,350 steps are 3")


def test_damage_is_said(slowed):
    for part in slowed.glob("*/part-*"):
        part.write_bytes(b"damaged")
    assert "Left out as damaged" in drawn(Follower(slowed).look(), 80, 24)
    next(slowed.glob("*/process.json")).write_text("[")
    assert "damaged" in drawn(Follower(slowed).look(), 200, 24)
