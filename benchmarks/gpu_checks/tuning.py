"""`tune` on a card: its trials are true, they are taken back, and their failures are survived.

With --simulate the same code runs on the CPU, on tiny models, which shows only that it runs.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import timepatch
from gpu_checks.outcome import Outcome, near

_CLAIM = 0.2  # how far a claim may be from a rerun of a few dozen steps
_SCRIPT = """
import torch
device = "cuda" if torch.cuda.is_available() else "cpu"
layers = [torch.nn.Linear(64, 64) for _ in range(40)]
model = torch.nn.Sequential(*layers).to(device)
optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
for x in torch.utils.data.DataLoader(torch.randn(20_000, 64), 4):
    optimizer.zero_grad()
    model(x.to(device)).square().mean().backward()
    optimizer.step()
"""


def _device(backend):
    return "cuda" if backend.is_real else "cpu"


def _state(model, optimizer):
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    tensors = [*model.state_dict().values()]
    tensors += [value for state in optimizer.state.values() for value in state.values()]
    return [
        [(one.device, one.stride(), one.double().sum().item()) for one in tensors],
        (matmul.allow_tf32, getattr(matmul, "fp32_precision", None), cudnn.benchmark),
        (torch.is_autocast_enabled("cuda"), optimizer.param_groups[0]["fused"]),
        [state.tolist() for state in torch.cuda.get_rng_state_all()],
    ]


def _tuned(model, loader, **options):
    """The trials, their rows by change, and whether everything was restored."""
    optimizer, device = torch.optim.AdamW(model.parameters()), next(model.parameters()).device
    model(next(iter(loader))[0].to(device)).sum().backward()
    optimizer.step()  # so that it has state, as it would in a notebook
    before = _state(model, optimizer)
    trials = timepatch.tune(model, loader, loss_fn=nn.MSELoss(), optimizer=optimizer, **options)
    print(trials, file=sys.stderr)
    return trials, trials.to_dataframe().set_index("change"), _state(model, optimizer) == before


def _row(rows, word):
    found = rows[rows.index.str.contains(word)]
    return found.iloc[0] if len(found) else None


def fewer_bits_for_matrices(backend):
    """TF32 or bfloat16 is chosen and called `precision`, and a rerun bears the claim out."""
    device, width = _device(backend), 4096 if backend.is_real else 16
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(4))).to(device)
    batches = [(torch.randn(width, width, device=device), torch.randn(width, width, device=device))]
    trials, rows, restored = _tuned(model, batches, seconds=11, allow="precision")
    chosen = " ".join(rows.index[rows["chosen"]])

    def step_time(lines):
        torch.backends.cuda.matmul.allow_tf32 = "tf32" in lines
        optimizer = torch.optim.AdamW(model.parameters(), fused=True if "fused" in lines else None)
        for count in (5, 30):
            began = time.perf_counter()
            for _ in range(count):
                optimizer.zero_grad()
                with torch.autocast(device, dtype=torch.bfloat16, enabled="autocast" in lines):
                    loss = nn.functional.mse_loss(model(batches[0][0]), batches[0][1])
                loss.backward()
                optimizer.step()
            loss.item()
            model[0].weight.sum().item()
        return time.perf_counter() - began

    rerun = 1 / step_time(chosen) * step_time("")  # in this order, to leave TF32 off
    narrow = rows[rows.index.str.contains("tf32|autocast")]
    passed = restored and set(narrow["results"].dropna()) <= {"precision"}
    if backend.is_real and torch.cuda.get_device_capability()[0] >= 8:
        passed &= len(narrow) == 2 and narrow["chosen"].any() and narrow["low"].min() > 1.2
        passed &= near(trials.speedup, rerun, _CLAIM)
    return Outcome(passed, f"claimed {trials.speedup:.2f}x, rerun {rerun:.2f}x: {chosen}")


class _Wasteful(nn.Module):
    """Runs out of memory under autocast."""

    def forward(self, x):
        if torch.is_autocast_enabled(x.device.type):
            torch.empty(2**46, device=x.device)
        return x


def convolutions_and_a_loader(backend):
    """Layout, autotuner, pinned memory and workers all run; running out of memory is a row."""
    device, (width, side) = _device(backend), (64, 96) if backend.is_real else (2, 8)
    blocks = [(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)) for _ in range(3)]
    layers = nn.Conv2d(3, width, 3), *(layer for block in blocks for layer in block), _Wasteful()
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()).to(device)
    images = torch.randn(640, 3, side, side)
    data = torch.utils.data.ConcatDataset([TensorDataset(images, torch.randn(640, width))] * 50)
    _, rows, restored = _tuned(model, DataLoader(data, 64), seconds=20, allow="precision")
    words = ["channels_last"]
    words += ["cudnn.benchmark", "pin_memory", "num_workers", "fused"] if backend.is_real else []
    results = {word: getattr(_row(rows, word), "results", None) for word in words}
    memory = getattr(_row(rows, "autocast"), "note", "not tried")
    passed = restored and set(results.values()) <= {"identical", "rounding"}
    return Outcome(passed and "out of memory" in memory, f"{results}; {memory}; {restored=}")


def a_script_on_the_card(backend):
    """`timepatch tune` finds a better optimizer for a script, in the time it is given."""
    seconds = 38 if backend.is_real else 60
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(_SCRIPT)
        command = [sys.executable, "-m", "timepatch", "tune", f"--seconds={seconds}"]
        began = time.monotonic()
        done = subprocess.run([*command, Path(folder, "train.py")], capture_output=True, text=True)
        took = time.monotonic() - began
    print(done.stderr, done.stdout, file=sys.stderr)
    passed = "torch.optim.AdamW(..., f" in done.stdout and took < seconds + 3
    claim = [line for line in done.stdout.splitlines() if "measured again" in line]
    return Outcome(passed, f"{took:.0f} s; {claim[0] if claim else done.stderr[-150:]}")


TUNING = (fewer_bits_for_matrices, convolutions_and_a_loader, a_script_on_the_card)
