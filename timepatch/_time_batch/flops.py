"""Count each layer's floating-point operations in one step, with torch's own counter.

The counter has formulas for matrix products, convolutions and attention. It passes over what is
done element by element, which is by convention no part of a model's FLOPs.
"""

from __future__ import annotations

import contextlib
import re
import sys
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils import flop_counter

from timepatch._capture.model.ownership import nodes_of
from timepatch._capture.tensors import tensors_in
from timepatch._capture.torch_internals import in_backward, node_number
from timepatch._time_batch.flop_internals import next_node_number, running_node, watch_operators

# torch's operators that multiply matrices or the like. Where the counter has no formula for one,
# a count without it would be far too low. So it might be without any other library's operator.
_HEAVY = re.compile(
    r"mm(_|$)|mv$|matmul|dot$|conv(?!ert)|rnn|lstm|gru|attention|transformer|cdist|fft"
    r"|^(?!_?upsample).*linear|linalg_(?!vector_norm)"
)
_NO_ARITHMETIC = ("prim", "prims", "profiler", "c10d", "_c10d_functional", "fsdp")  # libraries


class Arithmetic(NamedTuple):
    """Where and how an operator computes. Under autocast, `dtype` is the one that it chose."""

    device: torch.device
    dtype: torch.dtype
    is_convolution: bool


@dataclass
class Counts:
    """FLOPs by layer's name, each with the layers inside it."""

    forward: Counter[str] = field(default_factory=Counter)
    backward: Counter[str] = field(default_factory=Counter)
    unknown: dict[str, str] = field(default_factory=dict)  # an operator that has no formula
    kinds: Counter[Arithmetic] = field(default_factory=Counter)


def count_flops(step: Callable[[], object], name_of: Callable[[Any], str | None]) -> Counts:
    """`name_of` gives a layer's name, and None for any other module."""
    layers, counts = _Layers(name_of), Counts()

    def count(operator: Any, arguments: Any, flops: int | None) -> None:
        library, _, name = str(operator).partition(".")
        if flops is None and not _is_heavy(library, name):
            return
        inside, operands = layers.now(), list(tensors_in(arguments))
        if flops is None or any(one.layout != torch.strided or one.is_nested for one in operands):
            counts.unknown = dict.fromkeys(inside, name) | counts.unknown
        elif inside and operands:
            (counts.backward if in_backward() else counts.forward).update(
                dict.fromkeys(inside, flops)
            )
            counts.kinds[Arithmetic(operands[0].device, operands[0].dtype, "conv" in name)] += flops

    with warnings.catch_warnings(), _uncompiled(), layers.followed():
        warnings.simplefilter("ignore")  # about our hooks; the timed steps gave the user's own
        with watch_operators(_formulas(), count):
            step()
    return counts


def _is_heavy(library: str, name: str) -> bool:
    return bool(_HEAVY.search(name)) if library == "aten" else library not in _NO_ARITHMETIC


def _formulas() -> dict[Any, Callable[..., int]]:
    """Those that torch lacks. They are given a tensor's shape in its place."""

    def attention(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
        return int(flop_counter.sdpa_flop_count(query, key, value))

    def attention_backward(*shapes: Any, **_: Any) -> int:
        return int(flop_counter.sdpa_backward_flop_count(*shapes[:4]))

    def convolution_backward(output: Any, x: Any, weight: Any, *rest: Any, **_: Any) -> int:
        """Each gradient costs what forward did. torch's own formula overlooks groups."""
        transposed, wanted = rest[4], rest[7]
        return flop_counter.conv_flop_count(x, weight, output, transposed) * int(sum(wanted[:2]))

    aten = torch.ops.aten
    return {
        aten._scaled_dot_product_flash_attention_for_cpu: attention,
        aten._scaled_dot_product_flash_attention_for_cpu_backward: attention_backward,
        aten.convolution_backward: convolution_backward,
    }


def _uncompiled() -> contextlib.AbstractContextManager[Any]:
    """Compiled code shows no operators, and would be compiled again if it met the counter."""
    if "torch._dynamo" not in sys.modules:
        return contextlib.nullcontext()
    stance: contextlib.AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
    return stance


class _Layers:
    """Knows which layers an operator runs in. In backward, they are those that made its node."""

    def __init__(self, name_of: Callable[[Any], str | None]) -> None:
        self._name_of = name_of
        # By thread: each running layer, and the number of the first node that it may have made.
        self._running: defaultdict[int, list[tuple[str, int]]] = defaultdict(list)
        self._makers: dict[Any, frozenset[str]] = {}  # by node

    def now(self) -> frozenset[str]:
        made_by = self._makers.get(running_node(), frozenset()) if in_backward() else frozenset()
        return made_by | {name for name, _ in self._running[threading.get_ident()]}

    @contextlib.contextmanager
    def followed(self) -> Iterator[None]:
        """By global hooks, since a module's own would switch off its fused paths."""
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
        ):
            yield

    def _enter(self, module: Any, inputs: Any) -> None:
        if (name := self._name_of(module)) is not None:
            self._running[threading.get_ident()].append((name, next_node_number()))

    def _leave(self, module: Any, inputs: Any, output: Any) -> None:
        if self._name_of(module) is None:
            return
        inside, (_, first) = self.now(), self._running[threading.get_ident()].pop()
        made, pending, seen = range(first, next_node_number()), nodes_of(output), set()
        while pending:
            node = pending.pop()
            if node is not None and node not in seen and node_number(node) in made:
                seen.add(node)
                self._makers.setdefault(node, inside)  # an inner layer has claimed its own
                pending += (following for following, _ in node.next_functions)
