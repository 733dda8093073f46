"""In a hang, the rank that the others wait for is named."""

import sys
from dataclasses import replace

import made_up
import pytest
from commands import write
from test_real_ranks import SLOW_READ, TRAINING, pytestmark  # noqa: F401
from test_started_ranks import RANK, launch

import timepatch
from timepatch._analysis.hangs import about_hang

IN_BARRIER = {"inside": "torch.distributed.distributed_c10d.barrier", "location": "/a/train.py:30"}


def stall(place=IN_BARRIER, **collectives):
    return {"host": "node7", "quiet": 12.0, "collectives": collectives} | place


READING = {"location": "/a/data.py:8", "code": "lock.acquire()", "sample": "61"}


def test_a_rank_that_is_late_only_because_it_waits_in_another_group_is_not_blamed():
    stalls = {
        0: stall(first_row=9, first_column=4),
        1: stall(first_row=8, second_column=5),
        2: stall(second_row=9, first_column=4),
        3: stall(READING, second_row=8, second_column=4),
    }
    assert about_hang(stalls, ()) == (
        "Rank 3 has not entered the collective that ranks 0, 1 and 2 wait in at train.py:30, with "
        "no step for 12.0 s. It is reading sample 61, at data.py:8, `lock.acquire()`, on node7."
    )


def test_ranks_in_different_collectives_are_told_apart_by_their_lines():
    other = stall(IN_BARRIER | {"location": "/a/train.py:40"}, all=5)
    said = about_hang({0: stall(all=5), 1: stall(all=5), 2: other}, ())
    assert said.endswith("rank 2 at train.py:40; ranks 0 and 1 at train.py:30.")


def test_a_rank_that_has_gone_is_named_only_if_the_others_are_in_a_collective():
    assert about_hang({0: stall(all=5)}, [1]).startswith("Rank 1 ended or fell silent")
    assert about_hang({0: stall(READING, all=5)}, [1]) is None


@pytest.mark.parametrize("place", [IN_BARRIER, READING])
def test_ranks_that_all_pause_alike_blame_nobody(place):
    assert about_hang({0: stall(place, all=5), 1: stall(place, all=5)}, ()) is None


@pytest.mark.parametrize(
    ("ending", "is_last"), [(None, False), (None, True), ({"name": "SIGTERM"}, False)]
)
def test_a_wait_at_the_end_of_a_job_is_a_hang_only_if_the_job_did_not_get_past_it(ending, is_last):
    def rank(number, last_stall):
        recording = made_up.job(steps=8, rank=number, world_size=2)
        facts = {"monitor": {"state": "finished", "is_complete": True, "stall": last_stall}}
        facts |= {"ended_by": ending} if ending else {}
        return replace(recording, environment=recording.environment | facts)

    late, waiting = stall(READING, all=4) | {"is_last": is_last}, stall(all=5) | {"is_last": True}
    job = made_up.merged(rank(0, late), rank(1, waiting))
    verdict = timepatch.Timings(job).report().to_dict()["verdict"]
    assert verdict.startswith("Rank 0 has not entered") == bool(ending or is_last)


WATCHING = """
import multiprocessing, timepatch
from timepatch._cli.watch.follower import Follower
from timepatch._monitor import pulse

pulse._LOOK_EVERY, pulse._SHORTEST_STALL, pulse._STEADY_COUNTS = 0.1, 0.2, 0.2

def monitored(rank):
    timepatch.monitor("job", operators=False)
    main(rank)

ranks = [multiprocessing.get_context("fork").Process(target=monitored, args=[n]) for n in (0, 1)]
for rank in ranks:
    rank.start()
follower, alerts = Follower(pathlib.Path("job")), ""
while "has not entered" not in alerts or "`open(" not in alerts:
    assert all(rank.is_alive() for rank in ranks)
    time.sleep(0.3)
    alerts = " ".join(follower.look().alerts[:1]) if os.path.exists("stuck") else ""
print(alerts)
for rank in ranks:
    os.kill(rank.pid, 19)  # so that neither sees the other go
for rank in ranks:
    rank.kill()
"""


def test_a_real_hang_live_and_after_a_kill(tmp_path):
    hanging = TRAINING.replace(SLOW_READ, "read()")
    read = """
        reads = iter(range(99))
        def read():
            if dist.get_rank() == 1 and next(reads) == 30:
                open("stuck", "w").close() or time.sleep(600)
    """
    write(tmp_path / "train.py", read, hanging, RANK, WATCHING)
    done = launch(tmp_path, sys.executable, "train.py", "out")
    assert done.returncode == 0, done.stderr
    afterwards = timepatch.load(tmp_path / "job").report().to_dict()["verdict"]
    for said in (done.stdout, afterwards):
        assert said.startswith("Rank 1 has not entered the collective that rank 0 waits in")
        assert "at train.py:5, `open(" in said
