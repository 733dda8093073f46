"""A running recorder keeps nothing alive that the program has dropped."""

import functools
import gc
import weakref

import pytest
import torch
from planted import counts, rows
from torch import nn
from torch.utils.data import DataLoader, Dataset, SequentialSampler

from timepatch import Recorder, _methods, profile, time_method, time_method_class
from timepatch._patching import functions, patches


class Chain:
    def __init__(self, *transforms):
        self.transforms = list(transforms)

    def __call__(self, x):
        for transform in self.transforms:
            x = transform(x)
        return x

    def shift(self, x):
        return x


def trial(start, workers=0):
    """Each part refers to all the others, so one that is kept alive keeps the data too."""
    everything = [torch.ones(4)]

    class Rows(Dataset):
        def __init__(self):
            bound = functools.partial(lambda held, x: x, everything)
            self.transform = Chain(lambda x: x - everything[0][0], bound, self.scale)

        def scale(self, x):
            return x

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return self.transform(everything[0])

    class Sampler(SequentialSampler):
        held = everything

    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x) * everything[0]

    class Penalty(nn.Module):
        def forward(self, x):
            return (x * everything[0]).sum()

    class Optimizer(torch.optim.SGD):
        held = everything

    def collate(samples):
        return torch.stack(samples) * everything[0]

    def loss(output, target):
        return (output - target * everything[0]).sum()

    dataset, model, penalty = Rows(), Model(4, 4), Penalty()
    loader = DataLoader(
        dataset, 2, sampler=Sampler(dataset), collate_fn=collate, num_workers=workers
    )
    optimizer = Optimizer(model.parameters(), lr=0.1)
    everything += [dataset, model, penalty, loader, optimizer, loss]
    start(loader, model, loss, optimizer)
    for x in loader:
        (loss(model(x), x) + penalty(x)).backward()
        optimizer.step()
    return weakref.ref(everything[0])


def survivors(references):
    for _ in range(3):
        gc.collect()
    return sum(reference() is not None for reference in references)


def table_sizes(recorder):
    session = recorder._session
    tables = patches._laid, functions.destinations, session.undo._actions, _methods._timed
    return [len(table) for table in tables]


def by_methods(recorder, loader, model, loss, optimizer):
    chain = loader.dataset.transform
    for target, name in [
        (loader.dataset, "__getitem__"),
        (loader.dataset, "transform"),
        (chain, "__call__"),
        (loader, "collate_fn"),
        (model, "forward"),
        (loss, "__call__"),
        (optimizer, "step"),
    ]:
        time_method(target, name, recorder=recorder)
    time_method_class(loader.dataset, "scale", recorder=recorder)
    time_method_class(loader.sampler, "__len__", recorder=recorder)


@pytest.mark.parametrize(
    ("how", "workers"), [("discovery", 0), ("discovery", 1), ("targets", 0), ("methods", 1)]
)
def test_finished_trials_are_freed_and_leave_no_patch_behind(how, workers):
    trial(lambda *targets: None)  # the imports that a first optimizer sets off keep its frame
    with profile() if how == "discovery" else Recorder() as recorder:
        start = {
            "discovery": lambda *targets: None,
            "targets": functools.partial(profile, recorder=recorder),
            "methods": functools.partial(by_methods, recorder),
        }[how]
        sizes = []
        for _ in range(3):
            assert survivors([trial(start, workers)]) == 0
            sizes.append(table_sizes(recorder))
        assert all(later <= earlier for earlier, later in zip(*sizes[1:], strict=True))
    assert len(rows(recorder, stage="dataset")) == 3 * 4


def test_a_list_that_served_as_a_dataset_is_freed():
    with profile():
        samples = [torch.ones(1)]
        list(DataLoader(samples))
        sample = weakref.ref(samples[0])
        del samples
        assert survivors([sample]) == 0


def test_transforms_that_allow_no_weak_reference_do_not_pile_up():
    class Shift:
        __slots__ = ("data",)

        def __call__(self, x):
            return x

    def slotted_trial():
        shift = Shift()
        shift.data = torch.ones(1)
        profile({"transform": shift}, recorder=recorder)
        shift(1)
        return weakref.ref(shift.data)

    with Recorder() as recorder:
        in_use = Shift()
        time_method(in_use, "__call__", recorder=recorder, label="in use")
        assert survivors([slotted_trial() for _ in range(100)][:50]) == 0
        in_use(1)
    assert counts(recorder)["in use"] == 1
    assert len(rows(recorder)) == 101


def test_a_second_loader_over_a_timed_list_is_timed():
    samples = [torch.ones(1)]
    first = DataLoader(samples)
    with profile(first) as recorder:
        list(DataLoader(samples))
    assert len(rows(recorder, stage="wait")) == 1


def test_what_is_still_in_use_stays_timed_through_a_collection():
    class Local:
        def method(self):
            pass

        @property
        def size(self):
            return 1

        @staticmethod
        def static():
            pass

    local, function = Local(), lambda: None
    with time_method(function, "__call__") as recorder:
        for name in ("method", "size", "static"):
            time_method(local, name, recorder=recorder)
        gc.collect()
        function(), local.method(), local.size, local.static()
        assert len(local.time_of_method) == 1
    assert counts(recorder) == {
        "<lambda>": 1,
        "Local.method": 1,
        "Local.size": 1,
        "Local.static": 1,
    }


def test_a_timed_function_keeps_its_attributes():
    def function():
        pass

    attributes, function.old = vars(function), 1
    with time_method(function, "__call__"):
        function.new = 2
        assert vars(function) == {"old": 1, "new": 2}
    assert vars(function) is attributes
    assert attributes == {"old": 1, "new": 2}


def test_a_timed_function_compiles_into_one_graph():
    def double(x):
        return 2 * x

    with time_method(double, "__call__"):
        compiled = torch.compile(lambda x: double(x) + 1, backend="eager", fullgraph=True)
        assert compiled(torch.ones(1)).item() == 3
