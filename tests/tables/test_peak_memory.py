"""The tables are built in the user's own process, so their peak memory must stay small."""

import tracemalloc

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import timepatch
from timepatch._tables.build import build


@pytest.mark.parametrize(("steps", "batch_size", "layers"), [(5, 4000, 1), (50, 1, 200)])
def test_building_takes_under_200_bytes_a_call(steps, batch_size, layers):
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(layers)))
    loader = DataLoader(TensorDataset(torch.ones(steps * batch_size, 1)), batch_size)
    # Lines and operators take some megabytes however few the calls are.
    with timepatch.profile(model, loader, lines=False, operators=False) as run:
        for (x,) in loader:
            model(x).sum().backward()
    snapshot = run._session.snapshot()
    calls = len(build(snapshot).calls)  # which also makes the imports
    assert calls > 20_000
    tracemalloc.start()
    try:
        build(snapshot)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak / calls < 200
