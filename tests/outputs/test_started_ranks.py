"""One command times the ranks that a script starts, over gloo on the loopback interface."""

import importlib.util
import os
import signal
import sys

import pytest
from commands import JOB, TIMEPATCH, WAIT_UNTIL_SENT, finished, preloaded, write
from test_real_ranks import (
    SLOW_READ,
    TRAINING,
    assert_both_ranks_are_timed,
    pytestmark,  # noqa: F401
)

import timepatch

RANK = """
def main(rank):
    store = pathlib.Path(f"{sys.argv[1]}-store").absolute().as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    leave(train())
"""
STARTING = """
if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""
STARTING_BOTH_WAYS = """
if __name__ == "__main__":
    contexts = map(torch.multiprocessing.get_context, ("fork", "spawn"))
    ranks = [context.Process(target=main, args=[n]) for n, context in enumerate(contexts)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))
"""
LAUNCHED = "main(int(os.environ['RANK']))"
# It hands the job to torchrun's code.
ACCELERATE = (
    *("-m", "accelerate.commands.launch"),
    *("--multi_gpu", "--num_processes", "2", "--main_process_port", "0"),
)
# As a launcher does that is put first: each rank is a command of its own.
BESIDE_EACH_OTHER = """
def command(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    sys.argv[1:] = ["run", *sys.argv[2:], "train.py", sys.argv[1]]
    runpy.run_module("timepatch", run_name="__main__")

if "RANK" in os.environ:
    main(int(os.environ["RANK"]))
else:
    import multiprocessing, runpy

    ranks = [multiprocessing.get_context("fork").Process(target=command, args=[n]) for n in (0, 1)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    print([rank.exitcode for rank in ranks])
"""
LAST_LINE = "--all and to_html()"  # of any report, whatever it finds
RUN, MONITOR = (*TIMEPATCH, "run", "-o", "job.parquet"), (*TIMEPATCH, "monitor", "-o", "job")

needs_accelerate = pytest.mark.skipif(
    not importlib.util.find_spec("accelerate"), reason="needs accelerate"
)


def launch(folder, *command, **variables):
    (folder / "tmp").mkdir(exist_ok=True)
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "TMPDIR": str(folder / "tmp")}
    return preloaded(folder, *command, **variables)


@pytest.fixture(scope="module")
def untimed(tmp_path_factory):
    """The gradients' checksum, and the number of collectives."""
    folder = tmp_path_factory.mktemp("untimed")
    write(folder / "train.py", TRAINING, RANK, STARTING)
    assert launch(folder, sys.executable, "train.py", "out").returncode == 0
    return (folder / "out-0.txt").read_text()


@pytest.mark.parametrize(
    ("command", "start", "arguments"),
    [
        (RUN, STARTING_BOTH_WAYS, ["train.py", "out"]),
        pytest.param(MONITOR, LAUNCHED, [*ACCELERATE, "train.py", "out"], marks=needs_accelerate),
    ],
    ids=["fork and spawn", "torchrun through accelerate"],
)
def test_the_job_ends_with_one_report_of_all_its_ranks(
    tmp_path, untimed, command, start, arguments
):
    write(tmp_path / "train.py", TRAINING, RANK, start)
    done = launch(tmp_path, *command, *arguments, SLURM_PROCID="0", SLURM_STEP_NUM_TASKS="2")
    assert done.returncode == 0, done.stderr
    assert "TimepatchWarning" not in done.stderr
    assert [path.read_text() for path in tmp_path.glob("out-*.txt")] == [untimed] * 2
    job = timepatch.load(tmp_path / command[-1])
    assert_both_ranks_are_timed(job)
    assert done.stdout.count(LAST_LINE) == 1
    assert "other run" not in done.stdout
    assert not [*tmp_path.glob("tmp/timepatch*")]


def test_a_rank_that_dies_is_named_and_the_script_fails_as_it_would(tmp_path):
    dying = TRAINING.replace(SLOW_READ, "die()")
    die = """
        reads = iter(range(99))
        def die():
            if dist.get_rank() == 1 and next(reads) == 30:
                wait_until_sent()
                os.kill(os.getpid(), 9)
    """
    write(tmp_path / "train.py", dying, WAIT_UNTIL_SENT, die, RANK, STARTING)
    done = launch(tmp_path, *RUN, "train.py", "out")
    assert done.returncode == 1
    assert "torch.multiprocessing.spawn.Process" in done.stderr  # of the rank seen to end first
    ranks = timepatch.load(tmp_path / "job.parquet").environment["ranks"]
    assert ranks["1"]["monitor"]["state"] == "abrupt"


def test_ctrl_c_ends_the_job_as_it_would_and_leaves_its_report(tmp_path):
    pressing = TRAINING.replace(SLOW_READ, "press()")
    press = """
        import signal
        reads = iter(range(99))
        def press():
            if dist.get_rank() == 1 and next(reads) == 30:
                wait_until_sent()
                os.killpg(0, signal.SIGINT)
    """
    write(tmp_path / "train.py", pressing, WAIT_UNTIL_SENT, press, RANK, STARTING)
    done = launch(tmp_path, *RUN, "train.py", "out")
    assert done.returncode == -signal.SIGINT, done.stderr
    assert done.stdout.count(LAST_LINE) == 1
    assert timepatch.load(tmp_path / "job.parquet").environment["ranks"].keys() == {"0", "1"}


def test_a_rank_that_raises_is_named_with_its_line(tmp_path):
    raising = TRAINING.replace(SLOW_READ, "read()")
    read = """
        reads = iter(range(99))
        def read():
            if dist.get_rank() == 1 and next(reads) == 30:
                raise ZeroDivisionError("a secret")
    """
    write(tmp_path / "train.py", read, raising, RANK, BESIDE_EACH_OTHER)
    done = launch(tmp_path, sys.executable, "train.py", "out", "-o", "job.parquet")
    assert done.stdout.splitlines()[-1] == "[1, 1]"
    assert (
        " ".join(done.stdout.split()).count("Rank 1 ended with ZeroDivisionError at train.py:5")
        == 1
    )
    assert "secret" not in str(timepatch.load(*tmp_path.glob("job*.parquet")).environment)
    assert not [*tmp_path.glob("tmp/timepatch*")]


def test_ranks_that_a_launcher_started_report_once_as_soon_as_their_steps_are_over(tmp_path):
    late = TRAINING.replace(
        "    dist.barrier()", "    print('the end', flush=True)\n    dist.barrier()"
    )
    write(tmp_path / "train.py", late, RANK, BESIDE_EACH_OTHER)
    options = ("-o", "job.parquet", "--skip", "3", "--steps", "8")
    done = launch(tmp_path, sys.executable, "train.py", "out", *options)
    assert done.stdout.splitlines()[-1] == "[0, 0]", done.stderr
    before, _, after = done.stdout.partition("the end")
    assert (before.count(LAST_LINE), after.count(LAST_LINE)) == (1, 0)
    job = timepatch.load(*tmp_path.glob("job*.parquet"))
    assert_steps_are(job, range(3, 11))
    assert not [*tmp_path.glob("tmp/timepatch*")]


def test_children_skip_steps_too_and_their_own_recorders_get_lines(tmp_path):
    profiling = """
        def main(rank):
            import timepatch

            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            gradients = train()
            with timepatch.profile() as run:
                train()
            is_refused, has_lines = "lines" in run.environment["not_measured"], len(run.lines()) > 0
            print(f"lines: {is_refused} {has_lines}")  # in one write, since both ranks print
            leave(gradients)
    """
    write(tmp_path / "train.py", TRAINING, profiling, STARTING)
    done = launch(tmp_path, *RUN, "--skip", "5", "train.py", "out")
    assert done.returncode == 0, done.stderr
    assert_steps_are(timepatch.load(tmp_path / "job.parquet"), range(5, 32))
    assert done.stdout.count("lines: False True") == 2 or sys.version_info < (3, 11)


def assert_steps_are(job, numbers):
    assert job.steps().groupby("rank")["step"].agg(list).tolist() == [list(numbers)] * 2
    batches = job.batches().dropna(subset="step")
    assert batches["batch"].tolist() == [number % 16 for number in numbers] * 2
    assert "Missing from" not in str(job.report())


def test_lightning_on_two_devices(tmp_path):
    """The script is rank 0, and runs itself again for the other."""
    pytest.importorskip("lightning")
    script = """
        import lightning
        from timepatch._cli import started

        started._PATIENCE = 120  # nothing else waits for the second rank

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = torch.nn.Linear(8, 1)

            def training_step(self, x):
                return self.net(x).square().mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=1, **quiet)
        trainer.fit(Model(), torch.utils.data.DataLoader(Shards(), 3))
    """
    write(tmp_path / "train.py", TRAINING, script)
    done = launch(tmp_path, *RUN, "train.py")
    assert done.returncode == 0, done.stderr
    assert "TimepatchWarning" not in done.stderr
    assert_both_ranks_are_timed(timepatch.load(tmp_path / "job.parquet"))
    assert done.stdout.count(LAST_LINE) == 1
    assert "missing" not in done.stdout
    assert "other run" not in done.stdout
    assert not [*tmp_path.glob("tmp/timepatch*")]


def test_a_child_that_does_not_train_sees_nothing_of_ours(tmp_path):
    child = """
        import os, sys, sitecustomize
        print(sitecustomize.WHOSE, sys.path, sorted(os.environ.items()), "torch" in sys.modules)
    """
    parent = """
        import os, subprocess, sys
        os.environ.pop("_", None)
        print(sorted(os.environ.items()), flush=True)
        subprocess.run([sys.executable, "child.py"], check=True)
        subprocess.run([sys.executable, "child.py"], check=True, env={"PYTHONPATH": path})
    """
    write(tmp_path / "site/sitecustomize.py", "WHOSE = 'theirs'")
    write(tmp_path / "child.py", child)
    path = os.pathsep.join([str(tmp_path / "site"), os.path.dirname(timepatch.__path__[0])])
    write(tmp_path / "parent.py", f"path = {path!r}\n", parent)
    plain = finished(tmp_path, sys.executable, "parent.py", PYTHONPATH=path)
    timed = finished(tmp_path, *TIMEPATCH, "run", "parent.py", PYTHONPATH=path)
    assert plain.stdout.count("theirs") == 2
    assert timed.stdout.startswith(plain.stdout)


@pytest.mark.parametrize("command", [RUN, MONITOR])
def test_where_training_could_not_be_followed_nothing_else_is_blamed(tmp_path, command):
    busy = "import time\nwhile time.process_time() < 1.2: pass"
    starting = f"subprocess.run([sys.executable, '-I', '-c', {busy!r}])"
    write(tmp_path / "train.py", "import gc, subprocess, sys, torch\ngc.collect()\n", starting)
    done = launch(tmp_path, *command, "train.py")
    assert done.stdout.startswith("The script itself took no step")
    assert "garbage" not in done.stdout


@pytest.mark.parametrize("command", [RUN, MONITOR])
def test_a_pools_training_is_reported_over_a_trial_step_and_the_scripts_timers_work(
    tmp_path, command
):
    script = """
        import multiprocessing, timepatch

        class Work:
            def do(self):
                pass

        def job(_):
            for _ in range(3):
                train(lambda step: Work().do())
            wait_until_sent()

        torch.nn.Linear(4, 1)(next(iter(torch.utils.data.DataLoader(Numbers(), 2)))[0])
        with timepatch.time_method_class(Work, "do") as timer:
            with multiprocessing.get_context("fork").Pool(1) as pool:
                pool.map(job, [0])
        print("calls:", (timer.to_dataframe()["name"] == "Work.do").sum())
    """
    write(tmp_path / "train.py", JOB, WAIT_UNTIL_SENT, script)
    done = launch(tmp_path, *command, "train.py")
    assert done.returncode == 0, done.stderr
    assert "calls: 24" in done.stdout
    assert "abruptly" not in done.stdout
    assert len(timepatch.load(tmp_path / command[-1]).steps()) > 16
