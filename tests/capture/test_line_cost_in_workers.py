"""What following lines costs a worker is counted as ours, and not as the user's loading."""

import sys

import pytest
from torch.utils.data import DataLoader

import timepatch


class HotLoop:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return sum(n * n for n in range(50_000))


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="only 3.11 sits through a hot loop")
def test_sitting_through_a_hot_loop_is_charged_to_the_batch_in_which_it_happened():
    loader = DataLoader(HotLoop(), num_workers=1)
    with timepatch.profile(loader) as recorder:
        list(loader)
    ours = recorder._recording().batches["overhead"].to_numpy(float)
    assert ours[:2].min() > 0.002  # 100,000 events, at no less than 20 ns
    assert ours[:2].min() > 5 * ours[2:].min()
