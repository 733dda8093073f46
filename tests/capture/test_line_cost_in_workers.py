"""What following lines costs a worker is counted as ours, and not as the user's loading."""

import sys

import planted
import pytest
from torch.utils.data import DataLoader

import timepatch
from timepatch._capture.lines import settrace
from timepatch._capture.memory.gauges import HostGauge


class HotLoop:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        planted.spend(1)
        return sum(n * n for n in range(20_000))


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="only 3.11 sits through a hot loop")
@pytest.mark.usefixtures("fake_with_workers")
def test_sitting_through_a_hot_loop_is_charged_to_the_batch_in_which_it_happened(monkeypatch):
    monkeypatch.setattr(settrace, "_DEEP_SHARE", 0)  # only two batches are followed to their end
    monkeypatch.setattr(settrace.Tracer, "_time_a_mark", lambda _: 1000)  # nanoseconds an event
    loader = DataLoader(HotLoop(), num_workers=1)
    with timepatch.profile(loader) as recorder:
        list(loader)
    events = recorder._recording().batches["overhead"].to_numpy(float) / 1e-6
    assert events.tolist() == pytest.approx([20_000] * 2 + [0] * 4, abs=3000)


class OneQuickSample(HotLoop):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        planted.spend(0.01 if index == 6 else 1)
        return sum(n * n for n in range(20_000))


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="only 3.11 sits through a hot loop")
@pytest.mark.usefixtures("fake_with_workers")
def test_ordinary_batches_after_a_quick_one_are_not_followed_as_stalls(monkeypatch):
    monkeypatch.setattr(settrace, "_DEEP_SHARE", 0)
    monkeypatch.setattr(settrace.Tracer, "_time_a_mark", lambda _: 1000)
    loader = DataLoader(OneQuickSample(), num_workers=1)
    with timepatch.profile(loader) as recorder:
        list(loader)
    events = recorder._recording().batches["overhead"].to_numpy(float) / 1e-6
    assert events[2:].tolist() == pytest.approx([0] * 18, abs=3000)


class Waits(HotLoop):
    def __getitem__(self, index):
        planted.spend(0.002)
        return index


@pytest.mark.skipif(sys.version_info < (3, 11), reason="lines need Python 3.11")
@pytest.mark.skipif(sys.platform != "linux", reason="the worker must inherit the slow gauge")
def test_a_reading_that_lost_its_core_is_not_counted_as_our_computing(monkeypatch, fake):
    """That time is in the batch's queueing already, and would be taken off twice."""
    level = HostGauge.level
    monkeypatch.setattr(HostGauge, "level", lambda self: fake.sleep(0.03) or level(self))
    loader = DataLoader(Waits(), num_workers=1, multiprocessing_context="fork")
    with timepatch.profile(loader) as recorder:
        list(loader)
    first = recorder._recording().batches.iloc[0]
    assert first["fetch_time"] > 0.03 > first["overhead"]
