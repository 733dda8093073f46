"""The code that runs in place of `nn.Module.__call__`. This is the hot path.

Between two small operators the processor's caches are cold, and each Python frame costs a few
microseconds. So torch's function gets a new body that times a plain layer by itself, with no frame
added. Everything else goes on to `Layers.timed_module_call`.
"""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch

from timepatch._capture.compiler_internals import hide_from_compiler
from timepatch._patching.patches import Patch, laid

_PLACEHOLDER = "<what the body needs>"


def _body(self: Any, *args: Any, **kwargs: Any) -> Any:
    compiled = self._compiled_call_impl
    if torch.compiler.is_dynamo_compiling():  # first, since Dynamo can't read our constant
        return (self._call_impl if compiled is None else compiled)(*args, **kwargs)
    needs: Any = "<what the body needs>"
    running = needs.thread.running
    if running.skipping:
        return (self._call_impl if compiled is None else compiled)(*args, **kwargs)
    layer = needs.known.get(id(self))
    if layer is needs.ignored and compiled is None:
        needs.layers.passed_over += 1
        return self._call_impl(*args, **kwargs)
    site, stage, whole = layer or needs.ignored
    if not running.simple or stage != "forward" or whole or compiled is not None:
        ledger = needs.steps.ledger
        if ledger is not None and compiled is None:
            layer = layer or needs.stand_ins.get(type(self).__qualname__)
            if layer is not None:
                result = ledger.call(running, layer, self, self._call_impl, args, kwargs)
                if result is not needs.not_routine:
                    return result
        return needs.slow_call(self, *args, **kwargs)
    tape, number, now = running.tape, running.numbering, needs.now
    head, key, outer = site | running.flags, needs.next_key(), running.owner
    running.owner = owner = key << needs.word_bits | running.word
    tape.numbers.append(number())
    tape.owners.append(owner)
    start = now()
    try:
        return self._call_impl(*args, **kwargs)
    except BaseException as error:
        head |= needs.layers.failure(error)
        raise
    finally:
        needs.write(needs.pack(head, start, now(), key, running.thread))
        running.owner = outer
        if not key & 1023:  # rarely, since the outermost call looks too
            needs.layers.session.journal.spill_if_due()
        tape.numbers.append(number())
        tape.owners.append(outer)


class ModuleCallPatch(Patch):
    """Only for the function as torch wrote it: see `torch_internals.is_plain_module_call`."""

    def __init__(self, call: FunctionType, needs_for: Callable[[FunctionType], object]) -> None:
        """`needs_for` is given a copy of torch's function. It gives the body its constant."""
        original = FunctionType(call.__code__, call.__globals__)
        needs = needs_for(original)
        constants = [needs if one == _PLACEHOLDER else one for one in _body.__code__.co_consts]
        body = _body.__code__.replace(co_consts=tuple(constants), co_name=call.__code__.co_name)
        hide_from_compiler(body)
        super().__init__(call, "__code__", lambda _: body)
        self.may_step_aside = True
        self._is_aside = False

    @classmethod
    def make_room(cls) -> None:
        """Another recorder is about to lay its patch, and must find ours beneath it for good."""
        for patch in laid():
            if isinstance(patch, cls):
                patch.may_step_aside = False
                patch.step_back()

    def step_aside(self) -> None:
        """Give torch's function its own body until `step_back`, so that layers cost nothing."""
        if self.may_step_aside and self.owner.__code__ is self._replacement:
            self._is_aside, self.owner.__code__ = True, self._original

    def step_back(self) -> None:
        if self._is_aside:
            self.owner.__code__, self._is_aside = self._replacement, False

    def _read(self) -> CodeType:
        return self._replacement if self._is_aside else self.owner.__code__  # type: ignore[no-any-return]

    def _write(self, value: Any) -> None:
        self.owner.__code__, self._is_aside = value, False
