"""The rates that `time_batch` reports, against formulas and a stopwatch of the check's own."""

import time

import torch
from torch import nn

import timepatch
from gpu_checks.outcome import Outcome, near

_MOST_ERROR = 0.25  # a card's clock drops as it warms
_PRODUCTS = 20


def rate_of_a_large_model(backend):
    """Under autocast, wide layers have their formula's FLOPs and are called simply large."""
    device, side = ("cuda", 4096) if backend.is_real else (backend.use_the_cpu(), 16)
    model = nn.Sequential(*(nn.Linear(side, side) for _ in range(4))).to(device)
    x = torch.randn(4 * side, side, device=device)

    def step(batch):
        with torch.autocast(device, torch.bfloat16):
            output = model(batch)
        output.backward(output.detach())

    report = timepatch.time_batch(model, [x], step_fn=step).report().to_dict()
    found, product = report["rates"], 2 * len(x) * side * side
    passed = found["flops"] == (3 * 4 - 1) * product and found["precision"] == "bfloat16"
    is_possible, seen = _beside_the_product(found)
    passed &= is_possible
    if backend.is_real and is_possible:
        own = _product_rate(x[:side].bfloat16())
        passed &= near(found["matrix_product"], own, _MOST_ERROR)
        passed &= "simply large" in report["verdict"]
        seen += f"; a product by stopwatch {own / 1e12:.0f}; {report['verdict']}"
    return Outcome(passed, seen)


def rate_of_convolutions(backend):
    """Convolutions are compared with a product in TF32 where cuDNN uses that, and stay below it."""
    device, width, side = ("cuda", 256, 64) if backend.is_real else (backend.use_the_cpu(), 4, 4)
    model = nn.Sequential(*(nn.Conv2d(width, width, 3, padding=1) for _ in range(4))).to(device)
    x = torch.randn(32, width, side, side, device=device)
    timings = timepatch.time_batch(model, [(x, x)], loss_fn=nn.MSELoss())
    found = timings.report().to_dict()["rates"]
    has_tf32 = backend.is_real and torch.cuda.is_tf32_supported()
    passed = found["precision"] == ("TF32" if has_tf32 else "float32")
    passed &= timings.layers()["flops"].iloc[1] == 2 * x.numel() * width * 9
    is_possible, seen = _beside_the_product(found)
    return Outcome(passed and is_possible, f"{seen} in {found['precision']}")


def _beside_the_product(rates):
    """No model is much faster than a bare product. A report leaves out one that is far slower."""
    model, product = rates["rate"], rates["matrix_product"]
    if product is None:
        return Outcome(False, f"{model / 1e12:.0f} TFLOP/s, and no product to compare")
    seen = f"{model / 1e12:.0f} of {product / 1e12:.0f} TFLOP/s"
    return Outcome(model < (1 + _MOST_ERROR) * product, seen)


def _product_rate(matrix):
    matrix @ matrix
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_PRODUCTS):
        matrix @ matrix
    torch.cuda.synchronize()
    return _PRODUCTS * 2 * len(matrix) ** 3 / (time.perf_counter() - start)


RATES = (rate_of_a_large_model, rate_of_convolutions)
