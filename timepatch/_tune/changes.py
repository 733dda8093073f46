"""Each change that can be tried: how it is made in a trial, and how a user would write it.

torch is imported where it is used, since the command line reads these without it.
"""

from __future__ import annotations

import functools
import gc
import importlib.metadata
import os
import sys
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from timepatch._analysis.thresholds import GC_THRESHOLD
from timepatch._tune.facts import Facts

if TYPE_CHECKING:
    from timepatch._tune.live_job import LiveJob

IDENTICAL, ROUNDING, PRECISION = LEVELS = ("identical", "rounding", "precision")

_ALREADY_FROZEN = 10_000  # objects; some versions of Python freeze a few hundred themselves
_TRAINING_ARGUMENTS = "TrainingArguments"
_KINDS: list[type[Change]] = []


class PastedLine(NamedTuple):
    """Code to paste: a statement, or an argument to add to a `call` that the user has."""

    code: str
    call: str | None = None
    where: str = ""


@dataclass(frozen=True)
class Change:
    """One setting that differs from the job's own."""

    code: ClassVar[str]
    of_loader: ClassVar[bool] = False
    needs_workers: ClassVar[bool] = False
    needs_restart: ClassVar[bool] = False  # so it can be tried only on a script
    warms_up_slowly: ClassVar[bool] = False
    computes: ClassVar[bool] = True  # whether it can alter what a given batch leads to
    redraws: ClassVar[bool] = False  # whether it can alter dropout's random numbers
    # What it does to results even where the few steps that are compared do not show it.
    at_best: ClassVar[str] = IDENTICAL
    caution: ClassVar[str] = ""

    def __init_subclass__(cls) -> None:
        _KINDS.append(cls)

    def __str__(self) -> str:
        return self.code.format_map(vars(self))

    @property
    def slot(self) -> str:
        """Changes of one slot are alternatives."""
        return type(self).__name__

    def at_start(self, live: LiveJob) -> None:
        """Before the job has run at all."""

    def on_loader(self, loader: Any, live: LiveJob) -> None:
        """Before the first pass over the training loader."""

    def after_first_step(self, live: LiveJob) -> None:
        """The job has now made its own settings, and shown its models and optimizers."""

    def lines(self, facts: Facts) -> list[PastedLine]:
        return [PastedLine(str(self), where="before the loop")]


class _OfLoader(Change):
    of_loader, computes = True, False

    def lines(self, facts: Facts) -> list[PastedLine]:
        return [_loader_line(str(self), facts)]


def _loader_line(setting: str, facts: Facts) -> PastedLine:
    if facts.loader and facts.loader.is_fastai:
        return PastedLine(
            setting, "dataloaders", "or from_folder, or whatever else makes the loaders"
        )
    if facts.framework == "transformers":
        return PastedLine(f"dataloader_{setting}", _TRAINING_ARGUMENTS)
    return PastedLine(setting, "DataLoader", "the training loader")


@dataclass(frozen=True)
class Workers(_OfLoader):
    count: int
    code = "num_workers={count}"

    def on_loader(self, loader: Any, live: LiveJob) -> None:
        live.set(loader, "num_workers", self.count)
        if "prefetch_factor" in vars(loader):  # fastai's loader has a fixed one
            if not self.count:
                live.set(loader, "persistent_workers", False)
                live.set(loader, "timeout", 0)
            elif loader.prefetch_factor is None:
                live.set(loader, "prefetch_factor", 2)

    def lines(self, facts: Facts) -> list[PastedLine]:
        line = _loader_line(str(self), facts)
        if self.count or facts.loader is None or facts.loader.is_fastai:
            return [line]
        return [line._replace(where="and remove its other settings for workers")]


@dataclass(frozen=True)
class Prefetch(_OfLoader):
    batches: int
    code, needs_workers = "prefetch_factor={batches}", True

    def on_loader(self, loader: Any, live: LiveJob) -> None:
        live.set(loader, "prefetch_factor", self.batches)


class PersistentWorkers(_OfLoader):
    code, needs_workers = "persistent_workers=True", True
    at_best, caution = ROUNDING, "another random stream from the second epoch on"

    def on_loader(self, loader: Any, live: LiveJob) -> None:
        live.set(loader, "persistent_workers", True)


class PinMemory(_OfLoader):
    code = "pin_memory=True"

    def on_loader(self, loader: Any, live: LiveJob) -> None:
        live.set(loader, "pin_memory", True)


class WorkerThreads(_OfLoader):
    code, needs_workers = "worker_init_fn=one_thread", True

    def on_loader(self, loader: Any, live: LiveJob) -> None:
        live.set(loader, "worker_init_fn", functools.partial(_one_thread, loader.worker_init_fn))

    def lines(self, facts: Facts) -> list[PastedLine]:
        body = ["import threadpoolctl", "threadpoolctl.threadpool_limits(1)"]
        if facts.uses_opencv:
            body += ["import cv2", "cv2.setNumThreads(0)"]
        has_own = facts.loader is not None and facts.loader.has_worker_init
        function = PastedLine(
            "\n    ".join(["def one_thread(worker_id):", *body]),
            where="and call your own worker_init_fn in it" if has_own else "at the top of the file",
        )
        return [function, *super().lines(facts)]


def _one_thread(users_init: Callable[[int], object] | None, worker_id: int) -> None:
    import threadpoolctl

    threadpoolctl.threadpool_limits(1)
    if "cv2" in sys.modules:
        sys.modules["cv2"].setNumThreads(0)
    if users_init is not None:
        users_init(worker_id)


@dataclass(frozen=True)
class Threads(Change):
    count: int
    code = "torch.set_num_threads({count})"

    def after_first_step(self, live: LiveJob) -> None:
        import torch

        live.undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(self.count)


class AnomalyOff(Change):
    code, computes = "torch.autograd.set_detect_anomaly(False)", False

    def after_first_step(self, live: LiveJob) -> None:
        import torch

        was = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
        live.undo.callback(torch.set_anomaly_enabled, *was)
        torch.set_anomaly_enabled(False)
        live.disable(torch, "set_anomaly_enabled")

    def lines(self, facts: Facts) -> list[PastedLine]:
        if facts.framework == "lightning":
            return [
                PastedLine("detect_anomaly=False", "Trainer", "and remove any set_detect_anomaly")
            ]
        return [PastedLine(str(self), where="in place of the line that switches it on")]


class _Removal(Change):
    computes = False

    def lines(self, facts: Facts) -> list[PastedLine]:
        return [PastedLine(str(self))]


class NoCollect(_Removal):
    code, caution = "# remove gc.collect()", "memory held in cycles is then freed later"

    def after_first_step(self, live: LiveJob) -> None:
        live.disable(gc, "collect", result=0)


class NoTracemalloc(_Removal):
    code, needs_restart = "# remove tracemalloc.start()", True

    def after_first_step(self, live: LiveJob) -> None:
        tracemalloc.stop()
        live.disable(tracemalloc, "start")


class NoProfiler(_Removal):
    code, needs_restart = "# remove torch's profiler", True

    def at_start(self, live: LiveJob) -> None:
        import torch

        for method in ("start", "step", "stop"):
            live.disable(torch.profiler.profile, method)
        for method in ("__enter__", "__exit__"):
            live.disable(torch.autograd.profiler.profile, method)


@dataclass(frozen=True)
class Unset(_Removal):
    variable: str
    code, needs_restart = "# unset {variable}", True

    @property
    def slot(self) -> str:
        return self.variable

    def at_start(self, live: LiveJob) -> None:
        def keep_unset(putenv: Any, name: Any, value: Any) -> None:
            if os.fsdecode(name) != self.variable:
                putenv(name, value)

        os.environ.pop(self.variable, None)
        live.intercept(os, "putenv", keep_unset)


class QuietCollector(Change):
    code, computes = f"gc.freeze(); gc.set_threshold({GC_THRESHOLD:_})", False

    def on_loader(self, loader: Any, live: LiveJob) -> None:
        self.after_first_step(live)  # already now, so that forked workers inherit it

    def after_first_step(self, live: LiveJob) -> None:
        if gc.get_freeze_count() < _ALREADY_FROZEN:  # else unfreezing would undo the user's too
            live.undo.callback(gc.unfreeze)
            gc.freeze()
        live.undo.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(GC_THRESHOLD)

    def lines(self, facts: Facts) -> list[PastedLine]:
        return [PastedLine(f"import gc; {self}", where="just before the loop")]


@dataclass(frozen=True)
class OptimizerKernel(Change):
    option: str  # "fused" or "foreach"
    code = "{option}=True"

    def after_first_step(self, live: LiveJob) -> None:
        import torch

        is_fused = self.option == "fused"
        for optimizer in live.optimizers_with(self.option):
            for group in optimizer.param_groups:
                group.update({name: None for name in ("fused", "foreach") if name in group})
                group[self.option] = True
            if is_fused:  # what its constructor and first step would have done
                live.set(optimizer, "_step_supports_amp_scaling", True)
                for parameter, state in optimizer.state.items():
                    if torch.is_tensor(state.get("step")):
                        state["step"] = state["step"].to(parameter.device, torch.float32)

    def lines(self, facts: Facts) -> list[PastedLine]:
        if facts.framework == "transformers" and str(facts.optimizer).endswith("AdamW"):
            where = "or fused=True, if you make the optimizer yourself"
            return [PastedLine('optim="adamw_torch_fused"', _TRAINING_ARGUMENTS, where)]
        where = "in place of foreach=True" if facts.asks_for_foreach else ""
        return [PastedLine(str(self), facts.optimizer, where)]


class ChannelsLast(Change):
    code, redraws = "memory_format=torch.channels_last", True

    def after_first_step(self, live: LiveJob) -> None:
        import torch

        for model in live.models:
            model.to(memory_format=torch.channels_last)
        for optimizer in live.optimizers:  # its state would have been made in the same format
            for parameter, state in optimizer.state.items():
                for name, value in state.items():
                    if torch.is_tensor(value) and value.dim() and value.shape == parameter.shape:
                        state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)

    def lines(self, facts: Facts) -> list[PastedLine]:
        return [PastedLine(f"{name}.to({self})", where="once it is built") for name in facts.models]


class Compile(Change):
    code, redraws, warms_up_slowly = "model.compile()", True, True

    def after_first_step(self, live: LiveJob) -> None:
        for model in live.models:
            live.compile(model)

    def lines(self, facts: Facts) -> list[PastedLine]:
        # Not Transformers' `torch_compile=True`, which also switches TF32 on.
        return [PastedLine(f"{name}.compile()", where="once it is built") for name in facts.models]


@dataclass(frozen=True)
class Autocast(Change):
    device: str
    code = 'torch.autocast("{device}", dtype=torch.bfloat16)'
    at_best, redraws = PRECISION, True

    def after_first_step(self, live: LiveJob) -> None:
        import torch

        if live.clips_fused_gradients():
            raise RuntimeError("Lightning can't clip gradients with this and a fused optimizer")
        live.surround_forward(lambda: torch.autocast(self.device, dtype=torch.bfloat16))

    def lines(self, facts: Facts) -> list[PastedLine]:
        on_cpu = ", use_cpu=True" if self.device == "cpu" else ""  # or Transformers refuses
        by_framework = {
            "lightning": PastedLine('precision="bf16-mixed"', "Trainer"),
            "transformers": PastedLine(f"bf16=True{on_cpu}", _TRAINING_ARGUMENTS),
            "fastai": PastedLine("learn.to_bf16()"),
        }
        plain = PastedLine(f"with {self}:", where="round the forward pass and the loss")
        return [by_framework.get(facts.framework or "", plain)]


class TensorFloat32(Change):
    code, at_best = 'torch.backends.cuda.matmul.fp32_precision = "tf32"', PRECISION
    older_code = 'torch.set_float32_matmul_precision("high")'

    def __str__(self) -> str:
        return self.code if _has_fp32_precision() else self.older_code

    def after_first_step(self, live: LiveJob) -> None:
        import torch

        from timepatch._tune import internals

        live.undo.enter_context(internals.matmul_precision_restored())
        if _has_fp32_precision():
            torch.backends.cuda.matmul.fp32_precision = "tf32"
        else:
            torch.set_float32_matmul_precision("high")

    def lines(self, facts: Facts) -> list[PastedLine]:
        # Lightning reads the older setting, and torch raises if only the newer one was changed.
        code = self.older_code if facts.framework == "lightning" else str(self)
        return [PastedLine(code, where="before the loop")]


def _has_fp32_precision() -> bool:
    major, minor, *_ = importlib.metadata.version("torch").split(".")
    return (int(major), int(minor)) >= (2, 9)


class CudnnAutotuner(Change):
    code, warms_up_slowly = "torch.backends.cudnn.benchmark = True", True
    at_best, caution = ROUNDING, "it may choose other kernels in each run"

    def after_first_step(self, live: LiveJob) -> None:
        import torch

        live.undo.callback(setattr, torch.backends.cudnn, "benchmark", False)
        torch.backends.cudnn.benchmark = True


class AutocastOff(Change):
    code, at_best, redraws = "# remove torch.autocast", ROUNDING, True

    def after_first_step(self, live: LiveJob) -> None:
        import torch

        # Every autocast block sets this as it is entered, even one that was made long ago.
        switch, device = torch.set_autocast_enabled, live.device
        if torch.is_autocast_enabled(device):  # the whole loop is in one
            live.undo.callback(switch, device, True)
            switch(device, False)
        live.intercept(torch, "set_autocast_enabled", lambda own, *args: own(*args[:-1], False))

    def lines(self, facts: Facts) -> list[PastedLine]:
        by_framework = {
            "lightning": PastedLine('precision="32-true"', "Trainer"),
            "transformers": PastedLine("bf16=False, fp16=False", _TRAINING_ARGUMENTS),
            "fastai": PastedLine("learn.to_fp32()"),
        }
        return [by_framework.get(facts.framework or "", PastedLine(str(self)))]


class DeterminismOff(Change):
    code = "torch.use_deterministic_algorithms(False)"
    at_best, caution = ROUNDING, "runs may no longer repeat exactly"

    def after_first_step(self, live: LiveJob) -> None:
        import torch

        was = torch.are_deterministic_algorithms_enabled()
        only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
        live.undo.callback(torch.use_deterministic_algorithms, was, warn_only=only_warns)
        torch.use_deterministic_algorithms(False)
        cudnn = torch.backends.cudnn
        live.undo.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
        cudnn.deterministic = False

    def lines(self, facts: Facts) -> list[PastedLine]:
        code = f"{self}; torch.backends.cudnn.deterministic = False"
        return [PastedLine(code, where="in place of what switches them on")]


@dataclass(frozen=True)
class Freeze(Change):
    """A trial has other objects than the recording had, so it knows each part by its size."""

    parts: tuple[tuple[str, int], ...]  # as the user's code names each, and its parameters
    code = "freeze what no optimizer has"

    def after_first_step(self, live: LiveJob) -> None:
        import torch

        # Also those that have not stepped yet, such as a generator's.
        others = [one for one in gc.get_objects() if issubclass(type(one), torch.optim.Optimizer)]
        groups = [
            g for one in (*live.optimizers, *others) for g in getattr(one, "param_groups", ())
        ]
        trained = {id(parameter) for group in groups for parameter in group["params"]}
        modules = [module for model in live.models for module in model.modules()]
        candidates = [[one for one in m.parameters() if one.requires_grad] for m in modules]
        candidates += [[one] for held in candidates for one in held]
        sizes = [size for _, size in self.parts]
        chosen: dict[int, torch.Tensor] = {}
        for held in candidates:
            if sum(one.numel() for one in held) in sizes and trained.isdisjoint(map(id, held)):
                chosen |= {id(one): one for one in held}
        if sum(one.numel() for one in chosen.values()) != sum(sizes):
            raise RuntimeError("an optimizer has them after all, or they can't be told from others")
        for parameter in chosen.values():
            live.undo.callback(parameter.requires_grad_, True)
            parameter.requires_grad_(False)

    def lines(self, facts: Facts) -> list[PastedLine]:
        where = "once it is built"
        return [PastedLine(f"{code}.requires_grad_(False)", where=where) for code, _ in self.parts]


def in_order(changes: frozenset[Change]) -> list[Change]:
    """As their classes are defined, which is the order to make them in and to list them in."""
    return sorted(changes, key=lambda change: (_KINDS.index(type(change)), str(change)))
