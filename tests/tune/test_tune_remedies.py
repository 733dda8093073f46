"""Real trials of what the findings about the model advise."""

import pytest
import torch
from benches import bench_for, tried
from torch import nn

import timepatch
from timepatch._tune import changes, offers
from timepatch._tune.facts import Facts
from timepatch._tune.plan import Measurement

BATCHES = [torch.linspace(-1, 1, 8).view(2, 4)] * 20


def fine_tuning(context=torch.enable_grad):
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 1))
    optimizer, seen = torch.optim.SGD(model[1].parameters(), lr=1e-3), []

    def step(batch):
        optimizer.zero_grad()
        with context():
            output = model(batch)
        (output.float() - 3).square().mean().backward()
        optimizer.step()
        is_strict = torch.are_deterministic_algorithms_enabled()
        seen.append((output.dtype, model[0].weight.requires_grad, is_strict))

    return model, step, seen


def test_freezing_keeps_the_results_and_is_taken_back():
    model, step, seen = fine_tuning()
    freeze = changes.Freeze((("model[0]", 15),))
    with bench_for(model, BATCHES, step_fn=step) as bench:
        assert tried(bench, freeze) == ("identical", "")
        assert (torch.float32, False, False) in seen
        generators_optimizer = torch.optim.SGD(model[0].parameters())  # it has not stepped yet
        assert "an optimizer has them" in tried(bench, changes.Freeze((("other", 15),)))
        del generators_optimizer
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert [line.code for line in freeze.lines(Facts())] == ["model[0].requires_grad_(False)"]


def test_autocast_is_switched_off_even_in_a_block_that_was_made_before():
    block = torch.autocast("cpu", torch.bfloat16)
    model, step, seen = fine_tuning(lambda: block)
    with bench_for(model, BATCHES, step_fn=step) as bench:
        assert tried(bench, changes.AutocastOff()).level == "rounding"
    assert (torch.float32, True, False) in seen
    step(BATCHES[0])
    assert seen[-1][0] == torch.bfloat16


def test_deterministic_algorithms_are_switched_off_and_on_again():
    model, step, seen = fine_tuning()
    torch.use_deterministic_algorithms(True)
    try:
        with bench_for(model, BATCHES, step_fn=step) as bench:
            assert tried(bench, changes.DeterminismOff()).level == "rounding"
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)
    assert (torch.float32, True, False) in seen


@pytest.mark.parametrize(
    ("action", "possible", "change", "promise"),
    [
        ({"autocast": False}, (), changes.AutocastOff(), 0.9),
        ({"requires_grad": False}, (), changes.Freeze((("teacher", 7),)), 0.9),
        ({"tf32": True}, ("tf32",), changes.TensorFloat32(), 0.9),
        ({"tf32": True}, (), changes.TensorFloat32(), None),
    ],
)
def test_a_findings_action_is_offered_if_it_can_be_made(
    action, possible, change, promise, monkeypatch
):
    class Baseline:
        findings = (timepatch.Finding("code", "name", "message", 0.9, action=action),)
        environment = {"wasted_gradients": {"no_optimizer": {"parts": {"teacher": 7}}}}  # noqa: RUF012

        def report(self):
            return self

    monkeypatch.setattr(offers, "_optimizer_share", lambda _: 0.2)
    found = offers.offers(Measurement(), Facts(possible=frozenset(possible)), Baseline())
    assert found.get(change) == promise
