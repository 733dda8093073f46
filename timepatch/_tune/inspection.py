"""Find out the `Facts` of a job from inside its first step."""

from __future__ import annotations

import math
import sys
import traceback
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from timepatch._capture import torch_internals
from timepatch._capture.runtime import environment
from timepatch._capture.user_code import users_frames
from timepatch._capture.variable_names import ways_to
from timepatch._recording.rank import current_rank
from timepatch._tune.facts import Facts, LoaderInfo
from timepatch._tune.live_job import LiveJob

# The module of each framework's loop.
_LOOPS = {
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
    "transformers.trainer": "transformers",
    "fastai.learner": "fastai",
}
_MOST_MODELS = 4  # more are the layers of a model whose `forward` is called directly
_AMPERE = 8  # the first CUDA cards with TF32 and bfloat16


def running_framework() -> tuple[str | None, Any]:
    """Its name, and the object that runs the loop."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if name := _LOOPS.get(frame.f_globals.get("__name__", "")):
            return name, frame.f_locals.get("self")
    return None, None


def name_of(model: Any) -> str:
    """The shortest way to this module from the user's running code."""
    ways = [way for frame in reversed(users_frames()) for way in ways_to(model, frame)]
    return min(ways, key=lambda way: way.count(".") + way.count("["), default="model")


def settings_of(loader: Any) -> Any:
    """The object whose attributes torch's iterator reads."""
    return loader if isinstance(loader, DataLoader) else loader.fake_l


def key_of(loader: Any) -> tuple[object, ...]:
    return type(loader.dataset).__name__, length_of(loader)


def describe_loader(loader: Any) -> LoaderInfo:
    settings, is_fastai = settings_of(loader), not isinstance(loader, DataLoader)
    is_stream = not loader.indexed if is_fastai else isinstance(loader.dataset, IterableDataset)
    return LoaderInfo(
        key=key_of(loader),
        workers=settings.num_workers,
        prefetch=settings.prefetch_factor,
        batches=length_of(loader),
        is_persistent=settings.persistent_workers,
        is_pinned=settings.pin_memory,
        is_fastai=is_fastai,
        is_stream=is_stream,
        has_worker_init=settings.worker_init_fn is not None,
    )


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def describe(
    live: LiveJob, names: list[str], loader: LoaderInfo | None, *, uses_autocast: bool
) -> Facts:
    framework = live.framework
    modules = [module for model in live.models for module in model.modules()]
    compilers = (torch_internals.is_compiled, torch_internals.compiled_original)
    is_compiled = any(check(module) is not None for module in modules for check in compilers)
    convolves = any(isinstance(module, torch.nn.Conv2d) for module in modules)
    is_narrow = uses_autocast or any(p.element_size() < 4 for p in live.parameters())
    is_ampere = live.device == "cuda" and torch.cuda.get_device_capability()[0] >= _AMPERE
    uses_tf32 = is_ampere and environment._backends()["tf32"]
    kernels = [p for module in modules for p in module.parameters(recurse=False) if p.dim() == 4]
    can_wrap = 0 < len(live.models) <= _MOST_MODELS
    has_bfloat16 = is_ampere or (live.device in ("cpu", "xpu") and framework != "fastai")
    possible = {
        "fused": _is_off(live, "fused"),
        "foreach": _is_off(live, "foreach") and framework != "transformers",
        "channels_last": can_wrap and convolves and not all(map(_is_channels_last, kernels)),
        "compile": can_wrap and not is_compiled,
        "autocast": can_wrap and has_bfloat16 and not is_narrow,
        "tf32": is_ampere and not uses_tf32 and not is_narrow,
        "autotuner": live.device == "cuda"
        and convolves
        and not (torch.backends.cudnn.benchmark or torch.backends.cudnn.deterministic),
    }
    kind = next((type(one) for one in live.optimizers_with("foreach")), None)
    is_torchs = kind is not None and getattr(torch.optim, kind.__name__, None) is kind
    return Facts(
        device=live.device,
        cores=math.ceil(environment._cores()["usable"] or 1),
        threads=torch.get_num_threads(),
        world_size=current_rank().world_size,
        framework=framework,
        loader=loader,
        models=tuple(dict.fromkeys(names)),
        optimizer=f"{'torch.optim.' if is_torchs else ''}{kind.__name__}" if kind else None,
        asks_for_foreach=any(one.defaults["foreach"] for one in live.optimizers_with("foreach")),
        possible=frozenset(name for name, is_possible in possible.items() if is_possible),
        is_compiled=is_compiled,
        # cuDNN convolves in TF32 unless it is told not to.
        is_coarse=is_narrow or uses_tf32 or (is_ampere and convolves),
        uses_opencv="cv2" in sys.modules,
    )


def _is_off(live: LiveJob, option: str) -> bool:
    groups = [group for one in live.optimizers_with(option) for group in one.param_groups]
    by_default = option == "foreach" and live.device != "cpu"
    return any(
        not group.get("fused") and not (by_default if group[option] is None else group[option])
        for group in groups
    )


def _is_channels_last(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous(memory_format=torch.channels_last)
