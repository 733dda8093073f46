"""Layers are timed forward and backward, and the model never notices."""

import copy
import dataclasses
import gc
import io
import pickle
import sys
import threading
import warnings
import weakref

import planted
import pytest
import torch
from planted import Net, Slow, Spend, counts, exactly, rows, sgd, unmeasured
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from timepatch import TimepatchWarning, profile, time_method, time_method_class, untime_method
from timepatch._recording import clock

X = torch.ones(3, 2)


def backward_times(recorder, column="duration"):
    table = rows(recorder, stage="backward")
    return table.groupby("name", observed=True)[column].sum().to_dict()


def gradients(model, run):
    model.zero_grad()
    torch.manual_seed(0)
    run(model)
    return [None if p.grad is None else p.grad.tolist() for p in model.parameters()]


def timed_backward(model, run=lambda model: model(X).sum().backward(), **options):
    """Also checks that timing leaves every gradient as it was."""
    expected = gradients(model, run)
    with profile({"m": model}, **options) as recorder:
        assert gradients(model, run) == expected
    times = backward_times(recorder)
    return recorder, {name: time for name, time in times.items() if "autograd" not in name}


def test_forward_of_one_module_sees_calls_and_not_direct_forward():
    model, other = Net(), Net()
    recorder = time_method(model, "forward")
    model(X), model.forward(X), other(X)
    assert len(model.time_of_forward) == 1
    untime_method(model, "forward")
    assert rows(recorder)[["name", "stage", "device"]].to_numpy().tolist() == [
        ["Net", "forward", "cpu"]
    ]


def test_forward_of_a_class_sees_direct_calls_too():
    model = Net()
    with time_method_class(model, "forward") as recorder:
        model(X), model.forward(X)
    assert counts(recorder, stage="forward") == {"Net.forward": 2}


def test_untiming_leaves_what_profile_installed():
    model = Net()
    with profile(model, depth=0) as recorder:
        with pytest.raises(ValueError, match="not timed"):
            untime_method(model, "forward")
        time_method(model, "forward", recorder=recorder)
        model(X)
        untime_method(model, "forward")
        model(X)
    assert counts(recorder) == {"Net": 2}


def test_planted_costs_come_back_per_layer(fake):
    model = nn.Sequential(Net((1, 2), (4, 8)), Slow(16, 32))
    with profile(model) as recorder:
        Spend.apply(model(X), 64).sum().backward()
    names = ["Sequential", "Sequential.0", "Sequential.0.first", "Sequential.0.second"]
    forward = rows(recorder, stage="forward")
    assert forward["name"].tolist() == [*names, "Sequential.1"]
    assert forward["duration"].tolist() == exactly([21, 5, 1, 4, 16])
    whole = {"torch.autograd.backward": 106, "Sequential.1": 32}
    assert backward_times(recorder) == exactly(
        whole | dict(zip(names, [42, 10, 2, 8], strict=True))
    )
    own = backward_times(recorder, "self_time")
    assert [own["torch.autograd.backward"], own["Sequential"]] == exactly([64, 0])
    table = rows(recorder, stage="backward").set_index("id")
    parents = table["parent"].map(table["name"]).set_axis(table["name"]).dropna().to_dict()
    assert parents["Sequential.0.first"] == "Sequential.0"
    assert parents["Sequential"] == "torch.autograd.backward"


@pytest.mark.parametrize(("depth", "layers"), [(0, 1), (1, 3), (2, 5), (None, 5)])
def test_depth_limits_the_layers_and_loses_no_time(fake, depth, layers):
    _, times = timed_backward(nn.Sequential(Net((0, 1), (0, 2)), Slow(0, 4)), depth=depth)
    assert len(times) == layers
    assert times["m"] == exactly(7)


@dataclasses.dataclass
class Output:
    main: torch.Tensor


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.a, self.b, self.relu = Slow(0, 1), Slow(0, 2), nn.ReLU(inplace=True)
        self.wiring = wiring

    def forward(self, x):
        return self.wiring(self, x)


def aside(m, x):
    m.extra = m.b(x)
    return m.a(x)


WIRINGS = {
    "in-place relu": (lambda m, x: m.b(m.relu(m.a(x))), lambda m, y: y, (1, 2)),
    "skip connection": (lambda m, x: (h := m.a(x)) + m.b(h), lambda m, y: y, (1, 2)),
    "parallel branches": (lambda m, x: m.a(x) * m.b(x), lambda m, y: y, (1, 2)),
    "dict": (lambda m, x: {"y": m.b(m.a(x))}, lambda m, y: y["y"], (1, 2)),
    "dataclass": (lambda m, x: Output(m.b(m.a(x))), lambda m, y: y.main, (1, 2)),
    "called twice": (lambda m, x: m.a(m.b(m.a(x))), lambda m, y: y, (2, 2)),
    "unused output": (lambda m, x: (m.a(x), m.b(x)), lambda m, y: y[0], (1, None)),
    "side output": (aside, lambda m, y: y + m.extra, (1, 2)),
}


@pytest.mark.parametrize(("wiring", "read", "costs"), WIRINGS.values(), ids=WIRINGS)
def test_backward_is_right_however_layers_are_wired(fake, wiring, read, costs):
    _, times = timed_backward(Wired(wiring), lambda m: read(m, m(X)).sum().backward())
    assert times["m.a"] == exactly(costs[0])
    assert times.get("m.b") == (costs[1] and exactly(costs[1]))


def test_a_shared_layer_has_one_name_and_a_row_per_call(fake):
    shared = Slow(1, 2)
    recorder, _ = timed_backward(nn.Sequential(shared, shared))
    assert rows(recorder, name="m.0")["duration"].tolist() == exactly([1, 1, 2, 2])


def test_a_frozen_first_layer_has_no_backward_row(fake):
    model = Net((0, 1), (0, 2))
    model.first.requires_grad_(False)
    assert timed_backward(model)[1] == exactly({"m": 2, "m.second": 2})


def test_a_tensors_own_hook_is_charged_to_no_other_layer(fake):
    def wiring(m, x):
        hidden = m.a(x)
        hidden.register_hook(lambda gradient: planted.spend(100))
        return m.b(hidden)

    assert timed_backward(Wired(wiring))[1] == exactly({"m": 3, "m.a": 1, "m.b": 2})


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_labels_the_recomputation(fake, reentrant):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.block = Slow(0, 16), Net((1, 2), (4, 8))

        def forward(self, x):
            return checkpoint(self.block, self.stem(x), use_reentrant=reentrant)

    recorder, times = timed_backward(Checkpointed())
    expected = {"m": 26, "m.stem": 16, "m.block": 10, "m.block.first": 2, "m.block.second": 8}
    assert times == exactly(expected)
    assert set(counts(recorder).values()) <= {1, 2}
    again = rows(recorder, name="m.block (recomputed)")
    assert again["duration"].tolist() == exactly([5])
    whole = rows(recorder, name="torch.autograd.backward")
    assert again["parent"].tolist() == whole["id"].tolist()
    assert whole[["duration", "self_time"]].iloc[0].tolist() == exactly([31, 0])
    assert rows(recorder)["error"].isna().all()


class Square(torch.autograd.Function):
    """Its backward makes a node that is slow in turn."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        planted.spend(1)
        return Spend.apply(2 * ctx.saved_tensors[0] * gradient, 4)


def in_a_thread(run):
    def threaded(model):
        thread = threading.Thread(target=run, args=[model])
        thread.start()
        thread.join()

    return threaded


@pytest.mark.parametrize("where", [lambda run: run, in_a_thread], ids=["main", "thread"])
def test_double_backward_is_charged_to_the_layer(fake, where):
    class Squaring(nn.Module):
        def forward(self, x):
            return Square.apply(x)

    def run(model):
        x = X.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.sum().backward()

    recorder, _ = timed_backward(nn.Sequential(nn.Linear(2, 2), Squaring()), where(run))
    assert rows(recorder, name="m.1", stage="backward")["duration"].tolist() == exactly([1, 4])
    assert counts(recorder)["torch.autograd.grad"] == 1


def test_layers_that_ran_in_other_threads_keep_their_backward(fake):
    def wiring(m, x):
        results = []
        for layer in (m.a, m.b):
            in_a_thread(lambda layer: results.append(layer(x)))(layer)
        return sum(results)

    _, times = timed_backward(Wired(wiring))
    assert [times["m.a"], times["m.b"]] == exactly([1, 2])


def test_a_kept_graph_gives_a_row_for_each_pass(fake):
    def run(model):
        total = model(X).sum()
        total.backward(retain_graph=True)
        total.backward()

    recorder, _ = timed_backward(Net((0, 1), (0, 2)), run)
    assert rows(recorder, name="m", stage="backward")["duration"].tolist() == exactly([3, 3])


def test_autocast_changes_no_gradient():
    def run(model):
        with torch.autocast("cpu", torch.bfloat16):
            output = model(torch.randn(3, 2))
        output.float().sum().backward()

    _, times = timed_backward(nn.Sequential(nn.Linear(2, 8), nn.GELU(), nn.Linear(8, 1)), run)
    assert set(times) == {"m", "m.0", "m.1", "m.2"}


def test_no_graph_and_no_model_is_kept_alive():
    class Witness(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.token = token = torch.zeros(1)
            tokens.append(weakref.ref(token))
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    tokens, model = [], Wired(lambda m, x: m.b(Witness.apply(m.a(x))))
    gc.disable()
    try:
        with profile() as recorder:
            model(X)
            model(X).sum().backward()
            alive = weakref.ref(model)
            del model
            assert [reference() for reference in (*tokens, alive)] == [None] * 3
    finally:
        gc.enable()
    assert counts(recorder, stage="backward")["Wired.a"] == 1


def test_saving_and_copying_while_timed():
    model = Net()
    untimed = pickle.dumps(sorted(vars(model)))
    with profile(model) as recorder:
        time_method(model, "forward", recorder=recorder)
        torch.save(model, saved := io.BytesIO())
        twin = copy.deepcopy(model)
        twin.first.weight.data.fill_(3)
        assert twin(X).tolist() == (3 * model(X)).tolist()
        assert pickle.dumps(sorted(vars(model))) == untimed
    assert b"timepatch" not in saved.getvalue()
    assert counts(recorder)["Net"] == 1


def test_the_fused_transformer_path_still_runs():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    x = torch.randn(2, 3, 8)
    with torch.no_grad():
        expected = layer(x)
        with profile(layer) as recorder:
            assert torch.equal(layer(x), expected)
    assert counts(recorder) == {"TransformerEncoderLayer": 1}


def mlp():
    return nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 2))


class Graphs:
    def __init__(self):
        self.made = 0

    def __call__(self, graph, inputs):
        self.made += 1
        return graph.forward


def compile_wrapped(model, backend):
    return torch.compile(model, backend=backend, fullgraph=True)


def compile_in_place(model, backend):
    model.compile(backend=backend, fullgraph=True)
    return model


def script(model, backend):
    return torch.jit.script(model)


def trace(model, backend):
    return torch.jit.trace(model, X)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x):
        return self.body(x).tanh()


@pytest.fixture
def graphs():
    torch._dynamo.reset()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("ignore", r".*torch\.jit")
        yield Graphs()


@pytest.mark.parametrize("convert", [compile_wrapped, compile_in_place, script, trace])
@pytest.mark.parametrize("when", ["before", "while timed"])
@pytest.mark.parametrize("discovered", [False, True])
def test_compiled_and_scripted_models_are_timed_as_a_whole(graphs, convert, when, discovered):
    model = Plain()
    expected = model(X)
    if when == "before":
        model = convert(model, graphs)
        model(X)
    with profile(*[model] * (not discovered)) as recorder:
        if when != "before":
            model = convert(model, graphs)
        for _ in range(3):
            output = model(X)
            output.sum().backward()
    model(X)
    assert torch.equal(output, expected)
    assert graphs.made == (convert in (compile_wrapped, compile_in_place))
    assert counts(recorder, stage="forward") == {"Plain": 3}
    assert counts(recorder, stage="backward") == {"Plain": 3, "torch.autograd.backward": 3}
    assert "Plain.*" in recorder.environment["not_measured"]


def test_many_compiled_models_hit_no_limit_of_ours(graphs):
    with profile() as recorder:
        for number in range(10):
            scope = {}
            exec(f"def forward(self, x): return x + {number}", scope)
            model = type(f"Model{number}", (nn.Module,), {"forward": scope["forward"]})()
            assert compile_wrapped(model, graphs)(X).tolist() == (X + number).tolist()
    assert counts(recorder) == {f"Model{n}": 1 for n in range(10)} | {"torch.compile": 10}
    assert graphs.made == 10


def test_a_function_that_breaks_its_graph_makes_no_graph_of_ours(graphs):
    class Breaking(Plain):
        def forward(self, x):
            for layer in self.body:
                x = layer(x)
                torch._dynamo.graph_break()
            return x

    def run():
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        model = Breaking()
        optimizer = sgd(model)
        torch.compile(planted.train, backend=graphs)(model, [X, X], optimizer)
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]

    expected = run()
    with profile():
        assert run() == expected


@pytest.mark.skipif(torch.__version__ < "2.7", reason="it can skip a frame, but not its callees")
@pytest.mark.parametrize("batches", [list, DataLoader])
def test_what_our_bookkeeping_calls_is_not_compiled(graphs, monkeypatch, batches):
    def runqueue_wait():
        """Stands for a library's function in which the compiler would find something to do."""
        results.append(X.cos())
        return 0

    def loop(model, optimizer, loader):
        for x in loader:
            torch._dynamo.graph_break()
            model(x).sum().backward()
            optimizer.step()

    def graphs_made():
        torch._dynamo.reset()
        model, graphs.made = Plain(), 0
        torch.compile(loop, backend=graphs)(model, sgd(model), batches([X, X]))
        return graphs.made

    results, expected = [X], graphs_made()
    monkeypatch.setattr(clock, "_runqueue_wait", runqueue_wait)
    with profile() as recorder:
        assert graphs_made() == expected
    assert len(recorder.steps()) == 2
    assert len(results) > 1


def own_loss(output, target):
    return (output - target).square().mean()


@pytest.mark.parametrize("loss_fn", [own_loss, functional.mse_loss, nn.MSELoss()])
def test_a_compiled_step_traces_through_our_patches(graphs, loss_fn):
    model = Plain()
    step = torch.compile(lambda x: loss_fn(model(x), x), backend=graphs, fullgraph=True)
    with profile(model, loss_fn) as recorder:
        time_method_class(Plain, "forward", recorder=recorder)
        step(X).backward()
        step(X).backward()
    assert graphs.made == 1
    assert counts(recorder, stage="backward")["torch.autograd.backward"] == 2
    assert "Plain" in recorder.environment["not_measured"]


def test_scripting_and_tracing_see_the_original_code(graphs):
    model = Plain()
    expected = torch.fx.symbolic_trace(model).code, torch.jit.script(model).code
    with profile(), time_method_class(Plain, "forward"):
        assert (torch.fx.symbolic_trace(model).code, torch.jit.script(model).code) == expected
        assert torch.equal(torch.export.export(model, (X,)).module()(X), model(X))


def test_a_replica_is_timed_under_its_originals_name():
    model = nn.Linear(2, 2)
    replica = model._replicate_for_data_parallel()
    replica.weight, replica.bias = model.weight * 1, model.bias * 1
    with profile(model) as recorder:
        replica(X)
    assert counts(recorder) == {"Linear": 1}


@pytest.mark.parametrize(
    ("loss_fn", "name"),
    [(nn.MSELoss(), "MSELoss"), (functional.mse_loss, "mse_loss"), (own_loss, "own_loss")],
)
def test_a_loss_is_timed_forward_and_backward(loss_fn, name):
    model = Net()
    with profile(model, loss_fn) as recorder:
        loss_fn(model(X), X).backward()
    assert rows(recorder, name=name)["stage"].tolist() == ["loss", "backward"]


class Halving(torch.optim.SGD):
    def step(self, closure=None):
        planted.spend(1)
        if self.defaults.pop("fail", False):
            raise FloatingPointError
        return super().step(closure)


@pytest.mark.parametrize("when", ["before", "while timed"])
@pytest.mark.parametrize("timer", [profile, lambda optimizer: time_method(optimizer, "step")])
def test_a_scheduler_changes_nothing(when, timer):
    optimizer = sgd(Net())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        if when == "before":
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        with timer(optimizer) as recorder:
            if when != "before":
                scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
            for _ in range(3):
                optimizer.step()
                scheduler.step()
        optimizer.step()
    assert counts(recorder, stage="optimizer") == {"SGD.step": 3}
    assert scheduler.get_last_lr() == [1e-4 / 8]


def test_an_optimizer_that_calls_super_or_raises_stays_paired(fake):
    sgd(model := Net())  # so that SGD.step fires the hooks too
    optimizer = Halving(model.parameters())
    with profile(optimizer) as recorder:
        optimizer.defaults["fail"] = True
        with pytest.raises(FloatingPointError):
            optimizer.step()
        optimizer.step()
        optimizer.step()
    assert rows(recorder)["duration"].tolist() == exactly([1, 1, 1])
    assert rows(recorder)["error"].dropna().to_dict() == {0: "FloatingPointError"}


def test_an_optimizer_class_is_timed_before_its_first_instance():
    class Fresh(Halving):
        def step(self):
            pass

    with time_method_class(Fresh, "step") as recorder:
        Fresh(Net().parameters()).step()
        sgd(Net()).step()
        assert len(Fresh.time_of_step) == 1
    assert counts(recorder) == {"Fresh.step": 1}
    assert not hasattr(Fresh.step.__wrapped__, "__wrapped__")


def test_a_layer_that_is_replaced_while_timed_is_picked_up():
    model = Net()
    with profile(model) as recorder:
        model.second = Slow()
        model(X)
    assert list(counts(recorder)) == ["Net", "Net.first", "Net.second#2"]


def test_layers_hidden_by_a_compiled_function_are_shown_as_not_measured(graphs):
    model, other = Plain(), Plain()
    model.forward = torch.compile(model.forward, backend="aot_eager")
    step = torch.compile(lambda x: other(x), backend="aot_eager")
    with profile() as recorder:
        model(X), step(X)
    assert counts(recorder) == {"Plain": 1, "torch.compile": 2}
    unseen = set(unmeasured(recorder))
    # Older versions run a compiled function's graph without calling any module.
    assert unseen == {"Plain.*", *["compiled functions"] * calls_a_module(lambda: step(X))}


def calls_a_module(run):
    called = set()
    sys.setprofile(lambda frame, event, value: called.add(frame.f_code.co_name))
    try:
        run()
    finally:
        sys.setprofile(None)
    return "_call_impl" in called


def test_a_compiled_optimizer_step_is_unchanged(graphs):
    def weights():
        torch._dynamo.reset()
        model = Net()
        step = torch.compile(torch.optim.Adam(model.parameters()).step, backend=graphs)
        for _ in range(2):
            model(X).sum().backward()
            step()
        return model.first.weight.tolist()

    expected, untimed_graphs = weights(), graphs.made
    with profile():
        assert weights() == expected
    assert graphs.made == 2 * untimed_graphs


def test_an_optimizers_own_time_leaves_out_its_closure(fake):
    model = Net((2, 4))
    optimizer = Halving(model.parameters())
    with profile(model, optimizer) as recorder:
        optimizer.step(lambda: model(X).sum().backward())
    update = rows(recorder, stage="optimizer").iloc[0]
    assert [update["duration"], update["self_time"]] == exactly([7, 1])
    assert recorder.steps()[["forward", "backward", "optimizer"]].iloc[0].tolist() == exactly(
        [2, 4, 1]
    )


def test_ctrl_c_in_a_forward_pass_leaves_results_and_the_next_recording():
    def interrupt(m, x):
        m.a(x)
        raise KeyboardInterrupt

    model = Wired(interrupt)
    with pytest.raises(KeyboardInterrupt), profile(model) as recorder:
        model(X)
    assert rows(recorder)["error"].isna().tolist() == [False, True]
    assert set(timed_backward(Net())[1]) == {"m", "m.first", "m.second"}


def test_without_node_numbers_backward_is_timed_as_a_whole(monkeypatch):
    monkeypatch.delattr(torch.autograd, "_get_sequence_nr")
    with pytest.warns(TimepatchWarning, match="not measuring backward time per layer"):
        recorder, times = timed_backward(Net())
    assert times == {}
    assert counts(recorder, stage="backward") == {"torch.autograd.backward": 1}
