"""Gradients that nothing uses. On the injected clock, each product of a layer takes 10 ms."""

import copy
import inspect
import signal
import weakref
from collections import OrderedDict

import planted
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import timepatch
from timepatch._patching.patches import Patch
from timepatch._profile import profile_targets

pytestmark = [
    pytest.mark.usefixtures("fake"),
    pytest.mark.filterwarnings("error::timepatch.TimepatchWarning"),
]
PRODUCT = 0.01


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        planted.spend(PRODUCT)
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        planted.spend(PRODUCT * sum(ctx.needs_input_grad))
        x, weight = ctx.saved_tensors
        return gradient @ weight.T, x.T @ gradient


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(2))

    def forward(self, x):
        return Product.apply(x, self.weight)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = stack(3), Dense()

    def forward(self, x):
        return self.head(self.backbone(x))


def stack(layers):
    return nn.Sequential(*(Dense() for _ in range(layers)))


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=1e-3)


def update(optimizer, output):
    optimizer.zero_grad()
    output.sum().backward()
    optimizer.step()


def report_of(step, steps=12, *, lines=False):
    with timepatch.profile(operators=False, lines=lines) as timings:
        for number, batch in enumerate(DataLoader(torch.ones(steps, 1, 2), batch_size=None)):
            step(number, batch)
    return timings.report()


def waste_in(report):
    return next((one for one in report.findings if one.code == "wasted_gradients"), None)


def check_saving(before, after):
    """The finding comes first, its remedy gains what it says, and then it is gone."""
    times = [report.to_dict()["totals"]["step_time"] for report in (before, after)]
    assert before.findings[0].code == "wasted_gradients"
    assert before.findings[0].saving == pytest.approx(1 - times[1] / times[0], abs=0.02)
    assert waste_in(after) is None


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(at for at, line in enumerate(lines) if text in line)}"


def gan(detach):
    generator, critic = stack(5), stack(1)
    for_generator, for_critic = sgd(generator), sgd(critic)

    def step(number, real):
        made = generator(real)
        update(for_critic, critic(made.detach() if detach else made))
        if number % 4 == 3:
            update(for_generator, critic(generator(real)))

    return report_of(step, steps=20, lines=True)


def test_a_missing_detach_is_found_at_the_call_of_the_generator():
    before, after = gan(detach=False), gan(detach=True)
    found = waste_in(before)
    assert (found.evidence["reason"], found.evidence["parts"]) == ("not_detached", "generator")
    assert found.location == line_of(gan, "made = ")
    assert found.evidence["backward_at"] == line_of(update, ".backward()")
    assert found.evidence["time"] == pytest.approx(9 * PRODUCT, rel=0.05)
    assert before.findings[0] == found
    # The critic's product for its input goes too, which the finding does not count on.
    times = [report.to_dict()["totals"]["step_time"] for report in (before, after)]
    assert times[0] - times[1] == pytest.approx(found.saving * times[0] + PRODUCT, rel=0.05)
    assert {one.code for one in after.findings} == {"compute_bound"}


def test_slow_work_that_only_coincides_with_a_further_update_is_still_a_stall():
    first, second = Dense(), Dense()
    optimizers = sgd(first), sgd(second)

    def step(number, batch):
        update(optimizers[0], first(batch))
        if number % 4 == 3:
            update(optimizers[1], second(batch))
            planted.spend(20 * PRODUCT)

    assert "periodic_stall" in [one.code for one in report_of(step, steps=20).findings]


@pytest.mark.parametrize("cleared", [False, True])
def test_a_backbone_that_is_in_no_optimizer(cleared):
    def run(freeze):
        model = Net()
        optimizer = sgd(model.head)
        model.backbone.requires_grad_(not freeze)

        def step(_, batch):
            update(optimizer, model(batch))
            if cleared:
                model.zero_grad()

        return report_of(step)

    found = waste_in(run(freeze=False))
    assert "`model.backbone.requires_grad_(False)`" in found.message
    assert (found.evidence["reason"], found.evidence["parameters"]) == ("no_optimizer", 12)
    assert (found.name, found.action) == ("Net", {"requires_grad": False})
    assert found.evidence["time"] == pytest.approx(5 * PRODUCT, rel=0.02)
    assert waste_in(run(freeze=True)) is None


def test_several_parts_are_named_by_variables_that_are_gone_when_the_recorder_stops():
    def train():
        net = stack(3)
        optimizer = sgd(net[2])
        for _ in range(6):
            update(optimizer, net(torch.ones(1, 2)))

    with timepatch.profile(operators=False) as timings:
        train()
    remedy = "`for part in (net[0], net[1]): part.requires_grad_(False)`"
    assert remedy in waste_in(timings.report()).message


def test_a_wrapped_model_is_to_be_frozen_before_it_is_wrapped():
    model = nn.Sequential(OrderedDict(module=Net()))  # as DDP holds it
    optimizer = sgd(model.module.head)
    message = waste_in(report_of(lambda _, x: update(optimizer, model(x)))).message
    assert "before the model is wrapped, with `model.backbone.requires_grad_(False)`" in message


def test_a_healthy_job_is_watched_ever_more_rarely():
    model, watched = Net(), []
    optimizer = sgd(model)

    def step(number, batch):
        update(optimizer, model(batch))
        watched.extend([number + 1] * ("grad" in vars(nn.Parameter)))

    assert waste_in(report_of(step, steps=12)) is None
    assert watched == [1, 2, 4, 8]


def test_a_teacher():
    def run(freeze):
        teacher, student = stack(3).requires_grad_(not freeze), stack(1)
        optimizer = sgd(student)
        return report_of(lambda _, x: update(optimizer, student(x) - teacher(x)))

    check_saving(run(freeze=False), run(freeze=True))


def test_only_the_weights_share_is_waste_where_gradients_must_pass_through():
    def run(toggle):
        generator, critic = stack(1), stack(4)
        for_generator, for_critic = sgd(generator), sgd(critic)

        def step(_, real):
            update(for_critic, critic(real))
            critic.requires_grad_(not toggle)
            update(for_generator, critic(generator(real)))
            critic.requires_grad_(True)

        return report_of(step)

    before = run(toggle=False)
    assert waste_in(before).evidence["reason"] == "passed_through"
    assert waste_in(before).location == line_of(update, ".backward()")
    check_saving(before, run(toggle=True))


def accumulating(model, number, loss, head):
    loss.backward()
    head.step()
    head.zero_grad()
    if number == 0:
        model.slow = [sgd(model.backbone)]
    if number == 29:  # long after the watch has ended
        model.slow[0].step()


def by_hand(model, number, loss, head):
    loss.backward()
    for parameter in model.backbone.parameters():
        parameter.data -= 1e-3 * parameter.grad
    head.step()
    model.zero_grad()


def clipped(model, number, loss, head):
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    head.step()
    model.zero_grad()


def hooked(model, number, loss, head):
    for parameter in model.backbone.parameters() if number == 0 else ():
        parameter.register_hook(lambda gradient: None)
    update(head, loss)


def in_a_flat_buffer(model, number, loss, head):
    if number == 0:
        for parameter, view in zip(model.backbone.parameters(), torch.zeros(3, 2, 2), strict=True):
            parameter.grad = view
    update(head, loss)


def functional(model, number, loss, head):
    torch.autograd.grad(loss, list(model.parameters()))
    head.step()


def never_updated(model, number, loss, head):
    model.zero_grad()
    loss.backward()


def skipped_by_a_scaler(model, number, loss, head):
    scaler, optimizer = torch.amp.GradScaler("cpu", init_scale=1e38), sgd(model.backbone)
    scaler.scale(loss * 1e30).backward()
    scaler.step(optimizer)
    head.step()
    model.zero_grad()


USES = [accumulating, by_hand, clipped, hooked, in_a_flat_buffer, functional, never_updated]


@pytest.mark.parametrize("use", [*USES, skipped_by_a_scaler])
def test_what_is_no_waste(use):
    model = Net()
    head = sgd(model.head)
    assert waste_in(report_of(lambda n, x: use(model, n, model(x).sum(), head), steps=30)) is None


def test_layers_inside_a_reentrant_checkpoint_are_not_taken_for_unused():
    first, hidden, last = stack(3), Dense(), Dense()
    optimizer = sgd(nn.ModuleList([hidden, last]))

    def step(_, x):
        update(optimizer, last(checkpoint(hidden, first(x), use_reentrant=True)))

    assert waste_in(report_of(step)) is None


def test_it_is_found_on_a_budget_and_nothing_is_watched_between_windows(every_fifth, tmp_path):
    model, watched = Net(), []
    optimizer = sgd(model.head)
    with profile_targets((), budget=0.02, operators=False) as run:
        for batch in DataLoader(torch.ones(20, 1, 2), batch_size=None):
            update(optimizer, model(batch))
            watched.append("grad" in vars(nn.Parameter))
    assert watched == run.steps()["detailed"].tolist() != [True] * 20
    found = waste_in(timepatch.load(run.save(tmp_path / "run")).report())
    assert found.evidence["time"] == pytest.approx(5 * PRODUCT, rel=0.02)


def test_results_are_the_same_and_nothing_is_left():
    model = Net()
    twin, optimizer = copy.deepcopy(model), sgd(model.head)
    with timepatch.profile(operators=False) as second:  # it must not blind the other
        assert waste_in(report_of(lambda _, x: update(optimizer, model(x)))) is not None
    assert waste_in(second.report()) is not None
    for _ in range(12):
        update(sgd(twin.head), twin(torch.ones(1, 2)))
    assert "grad" not in vars(nn.Parameter)
    for ours, plain in zip(model.parameters(), twin.parameters(), strict=True):
        assert torch.equal(ours, plain)
        assert torch.equal(ours.grad, plain.grad)
        assert (vars(ours), weakref.getweakrefs(ours), ours._backward_hooks) == ({}, [], None)


def test_a_compiled_update_is_a_use_and_is_compiled_once():
    model, graphs = Net(), []
    head = sgd(model.head)

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def descend():
        with torch.no_grad():
            for parameter in model.backbone.parameters():
                parameter -= 1e-3 * parameter.grad

    def step(_, batch):
        model.zero_grad()
        update(head, model(batch))
        descend()

    assert waste_in(report_of(step, steps=30)) is None  # the watch ends on the way
    assert len(graphs) == 1


@pytest.mark.parametrize("moment", ["apply", "undo"])
def test_ctrl_c_while_the_watch_begins_or_ends_leaves_nothing(monkeypatch, moment):
    original, sent = getattr(Patch, moment), []

    def interrupt(patch):
        if patch.name == "grad" and not sent:
            sent.append(True)
            signal.raise_signal(signal.SIGINT)

    def apply(patch):
        original(patch)
        interrupt(patch)
        return patch

    def undo(patch):
        interrupt(patch)
        original(patch)

    monkeypatch.setattr(Patch, moment, {"apply": apply, "undo": undo}[moment])
    model = Net()
    head = sgd(model.head)
    with pytest.raises(KeyboardInterrupt):
        report_of(lambda n, x: update(head, model(x).sum()), steps=30)
    assert "grad" not in vars(nn.Parameter)
