"""Real models: each layer's device time against torch.profiler's, and what timing costs."""

import collections
import contextlib
import operator
import statistics
import time

import torch
from torch.profiler import record_function

import timepatch
from gpu_checks.outcome import Outcome

_PASSES = 3
_HEAD_START = 0.1  # seconds of work queued first, so that no layer's kernels wait for the host
_WORTH_COMPARING = 0.05  # of all the kernels' time
_MOST_ERROR = 0.2  # our time includes the gaps between a layer's kernels
_MOST_COST = 0.1  # of a step, on a real card
_LABEL, _NODE = "layer ", "autograd::engine::evaluate_function"


def layers_against_the_profiler(backend):
    """Each layer's device time is that of its kernels, forward and backward."""
    model, x = backend.layered_model()

    def passes():
        for _ in range(_PASSES):
            model.zero_grad()
            backend.queue(_HEAD_START)
            model(x).sum().backward()
            backend.synchronize()

    passes()
    with timepatch.profile({"model": model}, depth=1) as run:
        passes()
    ours = run.to_dataframe().groupby(["name", "stage"], observed=True)["device_time"].sum()
    for name, layer in model.named_children():
        layer.forward = record_function(f"{_LABEL}model.{name}")(layer.forward)
    with backend.profiler() as profiler:
        passes()
    theirs = _kernel_times(backend, profiler.events())
    least = _WORTH_COMPARING * sum(theirs.values())
    errors = {key: ours.get(key, 0.0) / time - 1 for key, time in theirs.items() if time > least}
    worst = max(errors, key=lambda key: abs(errors[key]))
    passed = abs(errors[worst]) <= _MOST_ERROR
    passed &= {stage for _, stage in errors} == {"forward", "backward"}
    return Outcome(passed, f"of {len(errors)}, worst is {' '.join(worst)}: {errors[worst]:+.1%}")


def _kernel_times(backend, events):
    """By layer and stage. A node of backward has the number of the last operator to bear it."""
    events = [event for event in events if event.device_type == torch.autograd.DeviceType.CPU]
    times, owners = collections.Counter(), {}
    for event in sorted(events, key=lambda event: event.time_range.start):
        outermost = event
        while outermost.cpu_parent is not None:
            outermost = outermost.cpu_parent
        if outermost.name.startswith(_NODE):
            layer, stage = owners.get(outermost.sequence_nr), "backward"
        else:
            is_layer = outermost.name.startswith(_LABEL)
            layer, stage = outermost.name.removeprefix(_LABEL) if is_layer else None, "forward"
            if event.sequence_nr >= 0:
                owners[event.sequence_nr] = layer
        if layer:
            times[layer, stage] += backend.kernel_time(event)
    return times


def cost_on_resnet50(backend):
    """Timing every layer of a ResNet-50 costs under 10% of a step."""
    from torchvision.models.resnet import Bottleneck, ResNet

    blocks, batch, side = ([3, 4, 6, 3], 32, 224) if backend.is_real else ([1] * 4, 2, 8)
    model = ResNet(Bottleneck, blocks, width_per_group=64 if backend.is_real else 4)
    images = torch.randn(batch, 3, side, side).to(backend.destination)
    return _cost(backend, model, lambda: model(images).square().mean())


def cost_on_gpt2(backend):
    """Timing every layer of a GPT-2 costs under 10% of a step."""
    from transformers import GPT2Config, GPT2LMHeadModel

    small = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 64}
    model = GPT2LMHeadModel(GPT2Config(**({} if backend.is_real else small)))
    tokens = torch.randint(64, (4, 512 if backend.is_real else 8), device=backend.kind)
    return _cost(backend, model, lambda: model(tokens, labels=tokens).loss)


def _cost(backend, model, loss):
    rounds, steps = (3, 15) if backend.is_real else (1, 2)
    optimizer = torch.optim.SGD(model.to(backend.destination).parameters(), lr=0.0)

    def step_time(timing):
        times = []
        with timing:
            for _ in range(steps):
                start = time.perf_counter()
                optimizer.zero_grad()
                loss().backward()
                optimizer.step()
                backend.synchronize()
                times.append(time.perf_counter() - start)
        return statistics.median(times)

    step_time(contextlib.nullcontext())
    untimed, timed = [], []
    for _ in range(rounds):
        untimed.append(step_time(contextlib.nullcontext()))
        timed.append(step_time(run := timepatch.profile(model, optimizer)))
    cost = statistics.median(map(operator.truediv, timed, untimed)) - 1
    measured = run.to_dataframe()["device_time"].count()
    passed = measured > 0 and (cost <= _MOST_COST or not backend.is_real)
    calls = f"{measured // steps} calls a step on the device"
    return Outcome(passed, f"{cost:+.1%} of {statistics.median(untimed) * 1e3:.0f} ms; {calls}")


MODELS = (layers_against_the_profiler, cost_on_resnet50, cost_on_gpt2)
