"""What only the real driver can show: the calls that it gets, and its own allocator's figures."""

import collections
import os
import subprocess
import sys
import tempfile

import torch
from torch import nn
from torch.profiler import profile

import timepatch
from gpu_checks.backends import need_a_card
from gpu_checks.outcome import Outcome, near

_STEPS_TO_SETTLE, _STEPS_COUNTED = 300, 20
_TINY_BUDGET = 1e-6
_PEAKS = """
import torch, timepatch
with timepatch.profile() as run:
    for _ in range(8):
        torch.ones(2**26, device="cuda").sum().item()
        run.step()
print(run.steps()["device_peak_memory"].max(), torch.cuda.max_memory_allocated())
"""


def nothing_between_windows(backend):
    """Between windows, the driver gets the same calls as without `monitor`."""
    need_a_card(backend)
    model = nn.Linear(4, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.ones(2, 4).cuda()).sum().backward()
            optimizer.step()

    def calls_of_the_driver():
        train(_STEPS_TO_SETTLE)
        with profile() as profiler:
            train(_STEPS_COUNTED)
        names = (event.name for event in profiler.events())
        return collections.Counter(name for name in names if name.startswith(("cu", "hip")))

    untimed = calls_of_the_driver()
    with tempfile.TemporaryDirectory() as folder, timepatch.monitor(folder, budget=_TINY_BUDGET):
        timed = calls_of_the_driver()
    added = timed - untimed
    seen = f"{timed.total()} calls, of which added: {dict(added) or 'none'}"
    return Outcome(bool(timed) and not added, seen)


def asynchronous_allocator(backend):
    """With cudaMallocAsync, which keeps fewer statistics, a step's peak is still found."""
    need_a_card(backend)
    variables = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    printed = subprocess.check_output([sys.executable, "-c", _PEAKS], env=variables, text=True)
    ours, torchs = (float(word) / 1e6 for word in printed.split())
    return Outcome(near(ours, torchs, 0.01), f"{ours:.0f} MB, where torch has {torchs:.0f} MB")


DRIVER = (nothing_between_windows, asynchronous_allocator)
