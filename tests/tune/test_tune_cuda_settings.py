"""The changes that are meant for a GPU, as far as they can be checked without one."""

import itertools

import pytest
import torch

from timepatch._tune import changes, internals
from timepatch._tune.facts import Facts
from timepatch._tune.live_job import LiveJob

TF32 = changes.TensorFloat32()
MATMUL = torch.backends.cuda.matmul
WIDEST_FIRST = (torch.backends, torch.backends.cudnn, MATMUL)
HAS_NEWER_API = hasattr(MATMUL, "fp32_precision")
needs_newer_api = pytest.mark.skipif(not HAS_NEWER_API, reason="this torch has no fp32_precision")


@pytest.fixture(autouse=True)
def default_precision():
    yield
    torch.set_float32_matmul_precision("highest")
    for setting in (*WIDEST_FIRST, torch.backends.mkldnn.matmul) if HAS_NEWER_API else ():
        setting.fp32_precision = "none"


def uses_tf32():
    return MATMUL.fp32_precision == "tf32" if HAS_NEWER_API else MATMUL.allow_tf32


def try_tf32():
    live = LiveJob()
    with live.undo:
        TF32.after_first_step(live)
        assert uses_tf32()


def compile_something():
    with internals.compiler_restored():
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))


@needs_newer_api
@pytest.mark.parametrize("trial", [try_tf32, compile_something])
def test_what_was_inherited_still_is_after_a_trial(trial):
    def follows(own_values, trial):
        for setting, value in zip(WIDEST_FIRST, own_values, strict=True):
            setting.fp32_precision = value
        trial()
        shown = []
        for parent, value in itertools.product(WIDEST_FIRST[:2], ("tf32", "ieee", "none")):
            shown.append([setting.fp32_precision for setting in WIDEST_FIRST])
            parent.fp32_precision = value
        return shown

    for own_values in itertools.product(("none", "ieee", "tf32"), repeat=3):
        assert follows(own_values, trial) == follows(own_values, lambda: None), own_values


def test_the_older_names_can_be_read_after_a_trial():
    try_tf32()
    assert (MATMUL.allow_tf32, torch.get_float32_matmul_precision()) == (False, "highest")


def test_the_tf32_line_is_the_one_that_this_torch_has():
    (line,) = TF32.lines(Facts())
    exec(line.code)
    assert uses_tf32()
    assert ("fp32_precision" in line.code) == HAS_NEWER_API


def test_the_tf32_line_for_lightning_leaves_the_older_name_readable():
    (line,) = TF32.lines(Facts(framework="lightning"))
    exec(line.code)
    assert uses_tf32()
    assert torch.get_float32_matmul_precision() == "high"


def test_fused_adagrad_counts_steps_on_the_device_of_its_parameters():
    def step_of(optimizer):
        (state,) = optimizer.state.values()
        return state["step"].device, state["step"].dtype

    elsewhere = [torch.nn.Parameter(torch.ones(2, device="meta"))]
    live = LiveJob()
    live.optimizers.append(torch.optim.Adagrad(elsewhere))
    changes.OptimizerKernel("fused").after_first_step(live)
    assert step_of(live.optimizers[0]) == (torch.device("meta"), torch.float32)
