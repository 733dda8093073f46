"""Changes to a real loader's workers are held back unless they give the same samples."""

import contextlib
import itertools
import random
import re
import sqlite3
import zipfile

import numpy as np
import pytest
import torch
import webdataset
from benches import unrecorded_job
from forked_script import ForkedScript
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from timepatch._tune.changes import PersistentWorkers, Workers
from timepatch._tune.data_check import check, reader
from timepatch._tune.data_check.check import DataCheck
from timepatch._tune.data_check.checksums import checksum
from timepatch._tune.plan import UNCHANGED, Plan

PERSISTENT = PersistentWorkers()
SHARED_RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def few_batches(monkeypatch):
    monkeypatch.setattr(reader, "_MOST_BATCHES", 8)


def checker(job, *, seconds=600):
    """The readings are ended by their counts, and not by the time that a busy machine takes."""
    facts = job.survey(Plan(UNCHANGED, 1e-6, 400))[0].facts

    def objection(*changes):
        data = DataCheck(read, facts.loader, seconds, is_isolated=job.is_isolated)
        data.settle(frozenset(changes))
        found = data.objections[frozenset(changes)]
        return found and found.note

    def read(changes, reading):
        return job.run(Plan(changes, 0.1, 400, facts, reading=reading))

    return objection


@contextlib.contextmanager
def in_this_process(subject, loader=None, step_fn=None, **options):
    with unrecorded_job(subject, loader, step_fn=step_fn) as job:
        yield checker(job, **options)


def objection(data, *changes, seconds=600, step=lambda batch: None, **settings):
    loader = DataLoader(data, **{"batch_size": 4, **settings})
    with in_this_process(torch.nn.Linear(1, 1), loader, step, seconds=seconds) as ask:
        return ask(*changes or [Workers(2)])


class Items(Dataset):
    def __init__(self, get, length=16, **attributes):
        self.get, self.length = get, length
        vars(self).update(attributes)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.get(self, index)


def reseed(worker_id):
    get_worker_info().dataset.rng = np.random.default_rng(get_worker_info().seed)


def made_on_first_use(self, index):
    if get_worker_info() and not self.is_seeded:
        self.rng, self.is_seeded = np.random.default_rng(get_worker_info().seed), True
    return self.rng.random()


def counts_its_calls(self, index):
    self.calls += 1
    return index


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        (Items(lambda _, i: (torch.randn(2), np.random.rand(), random.random(), str(i))), {}),
        (Items(lambda _, i: i + np.random.default_rng().random() + random.Random().random()), {}),
        (Items(lambda d, i: d.rng.random(), rng=SHARED_RNG), {"worker_init_fn": reseed}),
        (Items(made_on_first_use, rng=np.random.default_rng(), is_seeded=False), {}),
        (Items(counts_its_calls, calls=0), {"collate_fn": lambda b: random.sample(b, len(b))}),
        (Items(lambda _, i: torch.rand(1) + i, length=10**4), {"generator": torch.Generator()}),
    ],
)
def test_honest_augmentation_gets_its_workers(data, settings):
    assert objection(data, shuffle=True, **settings) is None


def test_a_sampler_that_goes_on_from_where_it_was_gives_both_runs_the_same_indices():
    class Endless(torch.utils.data.Sampler):
        position = 0

        def __iter__(self):
            while True:
                self.position += 1
                yield self.position

    assert objection(Items(lambda _, i: i), sampler=Endless(), seconds=1e-6) is None


def test_workers_can_be_taken_away_unless_the_samples_depend_on_them():
    assert objection(Items(lambda _, i: torch.randn(1)), Workers(0), num_workers=2) is None
    by_worker = Items(lambda _, i: i + (get_worker_info() is None))
    assert "batches differ" in objection(by_worker, Workers(0), num_workers=2)


def read_record(self, index):
    self.file.seek(index)
    return self.file.read(1)[0]


def test_a_shared_position_in_a_file_is_seen_though_the_race_is_seldom_lost(tmp_path):
    (tmp_path / "records").write_bytes(bytes(range(200)))
    with open(tmp_path / "records", "rb", buffering=0) as file:
        assert "open the file in each worker" in objection(Items(read_record, 200, file=file))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for number in range(32):
            archive.writestr(str(number), bytes([number]) * 10_000)
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        assert objection(Items(lambda _, i: archive.read(str(i))[0], 32))


def test_a_file_that_each_worker_opens_is_safe(tmp_path):
    def open_on_first_use(self, index):
        self.file = self.file or closing.enter_context((tmp_path / "records").open("rb", 0))
        return read_record(self, index)

    (tmp_path / "records").write_bytes(bytes(range(200)))
    with contextlib.ExitStack() as closing:
        data = Items(open_on_first_use, 200, file=None)
        assert objection(data) is None
        assert data.file is None  # or the user's own workers would share the one that we opened


def test_a_generator_that_each_worker_makes_is_safe():
    def draw(self, index):
        self.rng = self.rng or np.random.default_rng(torch.initial_seed())
        return self.rng.random()

    data = Items(draw, rng=None)
    assert objection(data) is None
    assert objection(data, Workers(0), num_workers=2) is None
    assert data.rng is None  # or the user's own workers would all draw the same numbers


def test_a_cursor_is_copied_into_each_worker():
    assert "loading changes Items.calls" in objection(
        Items(lambda d, i: counts_its_calls(d, i) + d.calls, calls=0)
    )
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        rows = database.execute("WITH n(i) AS (SELECT 0 UNION SELECT i + 1 FROM n) SELECT * FROM n")
        assert "keep no position" in objection(Items(lambda d, i: next(d.rows), rows=rows))


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (Items(lambda d, i: d.rng.random(), rng=np.random.default_rng(0)), "Items.rng"),
        (Items(lambda d, i: d.rng[0].random(), rng=[random.Random()]), "Items.rng"),
        (Items(lambda d, i: torch.rand(1, generator=d.rng), rng=torch.Generator()), "Items.rng"),
        (Items(lambda d, i: SHARED_RNG.random() + torch.rand(1)), "SHARED_RNG"),
    ],
)
def test_a_datasets_own_generator_is_repeated_by_workers(data, name):
    assert f"each worker repeats the same random numbers from {name};" in objection(data)


def test_with_one_worker_it_is_repeated_by_epochs():
    data = Items(lambda d, i: d.rng.random(), rng=np.random.default_rng(0))
    assert "each epoch repeats the same random numbers from Items.rng;" in objection(
        data, Workers(1)
    )


def test_a_worker_init_fn_that_seeds_every_epoch_alike():
    data = Items(lambda d, i: np.random.rand())
    assert "each epoch repeats" in objection(data, worker_init_fn=np.random.seed)


def test_what_the_steps_tell_the_dataset_does_not_reach_workers():
    data = Items(lambda d, i: i + d.progress, progress=0)

    def step(batch):
        data.progress += 1

    assert "workers never see Items.progress change" in objection(data, step=step)


def test_persistent_workers_are_compared_as_far_as_they_can_be_without_the_loop_over_epochs():
    assert objection(Items(lambda d, i: i + random.random()), Workers(1), PERSISTENT) is None
    data = Items(lambda d, i: d.rng.random(), rng=random.Random())
    assert "each worker repeats the same random" in objection(data, Workers(2), PERSISTENT)


class Stream(IterableDataset):
    def __init__(self, make):
        self.make, self.epoch = make, 0

    def __iter__(self):
        info = get_worker_info()
        return self.make(self, *((info.id, info.num_workers) if info else (0, 1)))


def augmented(self, worker, workers):
    rng = np.random.default_rng(torch.initial_seed())
    for number in range(worker, 50, workers):
        yield number + torch.rand(1) + rng.random()


def shuffled_in_a_buffer(self, worker, workers):
    return webdataset.shuffle(10)(iter(range(worker, 50, workers)))


def in_batches(self, worker, workers):
    return iter(torch.arange(worker, 50, workers).split(4))


def shuffled_before_it_is_divided(self, worker, workers):
    yield from torch.randperm(50)[worker::workers]


def counts_its_epochs(self, worker, workers):
    self.epoch += 1
    return iter(random.Random(self.epoch).sample(range(50), 50)[worker::workers])


@pytest.mark.parametrize(
    ("make", "settings"),
    [(augmented, {}), (shuffled_in_a_buffer, {}), (in_batches, {"batch_size": None})],
)
def test_a_stream_that_is_divided_gets_its_workers(make, settings):
    assert objection(Stream(make), **settings) is None


def test_a_shuffled_stream_gets_one_worker():
    assert objection(Stream(shuffled_in_a_buffer), Workers(1)) is None


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda *_: iter(range(50)), "each worker gives the same data"),
        (lambda *_: (torch.rand(1) for _ in range(50)), "100 samples in place of 50, since each"),
        (lambda _, w, n: iter(range(w, 51 // n * n, n)), "50 samples in place of 51"),
        (shuffled_before_it_is_divided, "the same data|are missing"),
        (counts_its_epochs, "order, since workers have a copy of Stream.epoch"),
    ],
)
def test_a_stream_that_workers_would_damage(make, said):
    found = objection(Stream(make))
    assert re.search(said, found)


def test_a_stream_that_is_too_long_to_read_gets_one_worker_and_no_more():
    endless = Stream(lambda _, worker, workers: itertools.count(worker, workers))
    assert "could not be shown" in objection(endless, seconds=0.1)
    assert objection(endless, Workers(1), seconds=0.1) is None


def test_webdataset_is_safe_until_it_is_given_a_length(tmp_path):
    with webdataset.ShardWriter(str(tmp_path / "%d.tar"), maxcount=10, verbose=0) as writer:
        for number in range(40):
            writer.write({"__key__": str(number), "cls": number})

    def shards():
        found = webdataset.WebDataset(str(tmp_path / "{0..3}.tar"), shardshuffle=False)
        return found.shuffle(8).decode().to_tuple("cls")

    assert objection(shards()) is None
    assert "32 samples in place of 16, since each worker" in objection(shards().with_epoch(16))


def test_a_learner():
    from fastai.basics import DataLoaders, Learner

    def objection_for(get):
        data = Items(lambda d, i: (get(d), torch.ones(1)), rng=random.Random())
        loaders = DataLoaders.from_dsets(data, data, bs=4, num_workers=0)
        learn = Learner(loaders, torch.nn.Linear(1, 1), loss_func=torch.nn.MSELoss())
        with in_this_process(learn) as ask:
            return ask(Workers(2))

    assert objection_for(lambda data: torch.rand(1)) is None
    assert "repeats the same random" in objection_for(lambda d: torch.tensor([d.rng.random()]))


def test_a_checksum_is_of_the_contents_alone():
    table = torch.arange(6.0).reshape(2, 3)
    assert checksum({"x": table[:, 1]}) == checksum({"x": torch.tensor([1.0, 4.0])})
    kinds = [table, table.T, table.bfloat16(), table.to_sparse(), table.numpy(), table[0, 0], None]
    assert len(set(map(checksum, kinds))) == len(kinds)


SCRIPT = """
import pathlib, torch

how = pathlib.Path("how").read_text()
offset = 0

class Lessons(torch.utils.data.Dataset):
    epoch, transform, shared = 0, abs, torch.zeros(1).share_memory_()

    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        late = self.epoch >= 5
        return self.transform(torch.rand(1) + index + late + offset + self.shared)

data, net = Lessons(), torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(net.parameters())
loader = torch.utils.data.DataLoader(data, 2, shuffle=True, num_workers=1)
for epoch in range(1 if how == "one epoch" else 6):
    if how == "shared":
        data.shared.fill_(epoch)
    elif how == "global":
        offset = epoch
    elif how == "late":
        data.epoch = epoch
    elif how == "transform" and epoch == 2:
        data.transform = torch.neg
    for number, x in enumerate(loader, 1):
        net(x).sum().backward()
        if number % 5 == 0:
            optimizer.step()
    for x in torch.utils.data.DataLoader(range(10**9)):
        pass
"""


@pytest.mark.fresh_process
def test_a_script_is_taken_through_its_epochs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(check, "_LONGEST_START", 100)
    (tmp_path / "train.py").write_text(SCRIPT)

    def when(how, *changes):
        (tmp_path / "how").write_text(how)
        return ask(*changes)

    (tmp_path / "how").write_text("")
    ask = checker(ForkedScript("train.py"), seconds=10_000)
    assert when("shared", Workers(2), PERSISTENT) is None
    assert "persistent workers never see offset change" in when("global", PERSISTENT)
    assert "never see Lessons.epoch change" in when("late", PERSISTENT)
    assert "never see Lessons.transform change" in when("transform", PERSISTENT)
    assert when("one epoch", Workers(2)) is None
