"""What the first run of a job showed of it. All of it can be pickled."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class LoaderInfo:
    """The loader that feeds the training steps, as the job itself set it up."""

    key: tuple[object, ...]  # what it is recognised by in the next run
    workers: int
    prefetch: int | None = None
    batches: int | None = None  # in an epoch
    is_persistent: bool = False
    is_pinned: bool = False
    is_fastai: bool = False
    is_stream: bool = False
    has_worker_init: bool = False


@dataclass(frozen=True)
class Facts:
    """What the first run showed of the job."""

    device: str = "cpu"
    cores: int = 1
    threads: int = 1
    world_size: int = 1
    framework: str | None = None  # "lightning", "transformers" or "fastai"
    loader: LoaderInfo | None = None
    models: tuple[str, ...] = ()  # as the user's code names them
    optimizer: str | None = None  # its class
    asks_for_foreach: bool = False  # which torch refuses together with `fused=True`
    possible: frozenset[str] = frozenset()  # changes to the computing that are not made already
    is_compiled: bool = False
    is_coarse: bool = False  # it already computes with fewer bits than float32 has
    uses_opencv: bool = False
