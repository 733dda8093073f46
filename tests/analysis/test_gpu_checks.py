"""The checks of `make test-gpu`, on the simulated device: each GPU job gets its right answer."""

import sys
import warnings
from pathlib import Path

import pytest
import simulated_device
import torch

import timepatch
from timepatch._tune import search
from timepatch._tune.changes import Autocast

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
import gpu
from gpu_checks.backends import Simulated
from gpu_checks.outcome import Outcome

NAME_A_LINE = {"untimed_device_work", "graph_replay"}


@pytest.mark.parametrize("check", [*gpu.JOBS, *gpu.MONITORING], ids=lambda check: check.__name__)
def test_the_job_gets_its_answer(check, fake, monkeypatch):
    if check.__name__ in NAME_A_LINE and sys.version_info < (3, 11):
        pytest.skip("lines need Python 3.11")
    if check.__name__ == "compiled_copy" and torch.__version__ < "2.7":
        pytest.skip("this version breaks the graph there, as docs/limits.md says")
    simulated_device.use_clock(monkeypatch, fake)
    result, seen = gpu.attempt(check, Simulated())
    assert result == "ok", seen


@pytest.mark.parametrize("check", gpu.RATES, ids=lambda check: check.__name__)
@pytest.mark.parametrize(("share", "expected"), [(0.9, "ok"), (1.4, "FAILED"), (3, "FAILED")])
def test_a_check_of_rates_fails_if_the_model_seems_to_outrun_the_machine(
    check, share, expected, monkeypatch
):
    time_batch = timepatch.time_batch

    def at_that_share_of_the_product(*job, **options):
        timings = time_batch(*job, **options)
        rate = timings.report().to_dict()["rates"]["rate"]
        timings._recording().environment["matrix_product"]["rate"] = rate / share
        return timings

    monkeypatch.setattr(timepatch, "time_batch", at_that_share_of_the_product)
    result, seen = gpu.attempt(check, Simulated())
    assert result == expected, seen
    assert "TFLOP/s" in seen  # and so it did not just raise


def test_the_check_of_fewer_bits_passes(monkeypatch):
    """The search ends when it has tried the one change. Other checks of `tune` need many trials."""
    tune, found = timepatch.tune, []

    def unhurried(*job, **options):
        found.append(tune(*job, **options | {"seconds": 500}))
        return found[0]

    monkeypatch.setattr(timepatch, "tune", unhurried)
    monkeypatch.setattr(search, "offers", lambda *_: {Autocast("cpu"): 0.5})
    monkeypatch.setattr(search, "_LAST_ROUNDS", 2)
    monkeypatch.setattr("timepatch._tune.bench._SLACK", 100)
    monkeypatch.setattr("timepatch._tune.bench._WINDOWS", (0.1, 0.1))
    result, seen = gpu.attempt(gpu.CHECKS["fewer_bits_for_matrices"], Simulated())
    assert result == "ok", seen
    assert found[0].to_dataframe()["results"].tolist() == ["precision"]


def test_what_only_a_card_can_show_is_skipped_and_never_passed():
    checks = *gpu.CAUSES, *gpu.MODELS, *gpu.DRIVER
    results = {gpu.attempt(check, Simulated()) for check in checks}
    assert results == {("skipped", "needs a real GPU")}


def test_a_check_that_fails_raises_or_warns_is_a_row(monkeypatch, capsys):
    def wrong(backend):
        """Right."""
        return Outcome(False, "a | b")

    def raises(backend):
        """Returns."""
        raise RuntimeError("out of\nmemory")

    def warns(backend):
        """Is quiet."""
        warnings.warn("no clock", timepatch.TimepatchWarning, stacklevel=1)
        return Outcome(True, "fine")

    monkeypatch.setattr(gpu, "CHECKS", {"a": wrong, "b": raises, "c": warns, "d": gpu.cuda_tests})
    assert gpu.main(["--simulate"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert f"on the simulated device; torch {torch.__version__}" in lines[1]
    assert lines[-4:] == [
        "| wrong | FAILED | a / b | Right. |",
        "| raises | FAILED | RuntimeError: out of memory | Returns. |",
        "| warns | FAILED | fine; no clock | Is quiet. |",
        "| cuda_tests | skipped | needs a real GPU | The tests marked `cuda` pass. |",
    ]
    assert gpu.main(["--simulate", "d"]) == 0


def test_with_no_gpu_it_says_so_and_checks_nothing(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="No GPU"):
        gpu.main([])
    assert not capsys.readouterr().out
