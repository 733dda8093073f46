"""Recognise the generation of tokens by a model's inputs, whoever wrote the loop.

Each call is given one new token a sequence: alone if the model has a cache, and otherwise after all
the tokens before it. Ids are read only on the host, since reading a device's would wait for it.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from timepatch._capture.generation.acting import LEAST_CALLS
from timepatch._capture.tensors import PLAIN, host_view, tensors_in

Ids = NDArray[np.integer[Any]]
Shape = tuple[int, ...]

_NO_TOKENS = re.compile("mask|pos|label|target|type")  # in the name of an argument
_LEAST_PADDING = 3  # a row that ends in this many of one token has ended
_ONE_PADDING = 0.9  # of such tokens must be the same one, or the model just repeats itself


class Tokens(NamedTuple):
    """One argument that may hold token ids, with a row for each sequence."""

    rows: int
    length: int
    ids: Ids | None

    def is_same_as(self, other: Tokens) -> bool:
        """As far as can be seen."""
        if (self.rows, self.length) != (other.rows, other.length):
            return False
        return self.ids is None or other.ids is None or np.array_equal(self.ids, other.ids)

    def ends_with_one_more_than(self, before: Tokens) -> bool:
        """Each row goes on with any row before, since a beam search reorders them."""
        if self.ids is None or before.ids is None:
            return True
        starts, earlier = self.ids[:, :-1], before.ids[:, before.length + 1 - self.length :]
        if np.array_equal(starts, earlier):
            return True
        known = {row.tobytes() for row in earlier}
        return all(row.tobytes() in known for row in starts)


class ModelInput(NamedTuple):
    """What one call was given."""

    tokens: list[Tokens]
    states: list[Shape | None]  # of what may be a cache or a hidden state; None if that is opaque
    widest: int  # an attention mask grows with the sequence, even if the model has a cache

    @classmethod
    def of(cls, args: Any, kwargs: dict[str, Any], *, reads_single_tokens: bool) -> ModelInput:
        tokens, widest = [], 0
        states: list[Shape | None] = []
        for name, value in itertools.chain(zip(itertools.repeat(""), args), kwargs.items()):
            if not isinstance(value, torch.Tensor):
                if type(value) not in PLAIN:
                    states.append(next(_shapes_in(value), None))
            elif value.dim() != 2 or value.is_nested:
                if value.dim() > 2:
                    states.extend(_shapes_in(value))
            elif value.dtype in (torch.int64, torch.int32) and value.numel():
                rows, length = value.shape
                widest = max(widest, length)
                if not _NO_TOKENS.search(name):
                    view = host_view(value) if length > 1 or reads_single_tokens else None
                    tokens.append(Tokens(rows, length, None if view is None else view.copy()))
        return cls(tokens, states, widest)


def _shapes_in(value: Any) -> Iterator[Shape]:
    return (tuple(tensor.shape) for tensor in tensors_in(value) if not tensor.is_nested)


class Decoding:
    """The calls that generate one batch of sequences. Times are nanoseconds."""

    def __init__(self, first: ModelInput, *, has_gradients: bool) -> None:
        self.has_gradients = has_gradients
        self.location: str | None = None
        self._first = self._last = first
        self._prompt = self._given = first.tokens[0]
        self._new_ids: list[Ids | None] = []
        self._first_results: set[Shape] = set()
        self.calls, self.start, self.end = 1, 0, 0
        self._counts = Counter[str]()
        self.times_by_length: dict[int, int] = {}  # of the later calls that recompute a prefix

    @property
    def sequences(self) -> int:
        return self._prompt.rows

    def goes_on_with(self, now: ModelInput) -> bool:
        """Take this call in, if it is the one for the next token."""
        pairs = enumerate(zip(now.tokens, self._last.tokens, strict=False))
        # A translator is also given its source, which stays the same.
        changed = (at for at, (new, old) in pairs if new.length == 1 or not new.is_same_as(old))
        at = next(changed, 0)
        if not now.tokens or not self._follows(now, now.tokens[at], self._last.tokens[at]):
            return False
        if self.calls == 1:
            self._prompt = self._first.tokens[at]
        given = self._given = now.tokens[at]
        self._counts["tokens"] += given.rows
        if given.length > 1:
            self._counts["recomputing_calls"] += 1
            self._counts["recomputed_length"] += given.length
            self._counts["cropped_calls"] += given.length == self._last.tokens[at].length
        is_known = given.ids is not None and given.rows == self.sequences
        self._new_ids.append(given.ids[:, -1].copy() if is_known else None)  # type: ignore[index]
        self._last, self.calls = now, self.calls + 1
        return True

    def note_first_result(self, result: Any) -> None:
        if any(tokens.length == 1 for tokens in self._first.tokens):
            self._first_results = set(_shapes_in(result))

    def returned(self, start: int, end: int) -> None:
        if self.calls == 1:
            self.start, self._counts["first_time"] = start, end - start
        elif self._given.length > 1:
            self.times_by_length.setdefault(self._given.length, end - start)
        self.end = end

    def totals(self) -> Counter[str]:
        own = {"tokens": self.sequences, "prompt_length": self._prompt.length}
        return self._counts + Counter(own)

    def _follows(self, now: ModelInput, new: Tokens, old: Tokens) -> bool:
        if new.rows > old.rows:  # there may be fewer, if those that have ended are dropped
            return False
        recomputes = self._counts["recomputing_calls"] > 0
        if new.length == 1:
            if self.calls == 1:
                # A state comes from the call before, unlike the features beside a single id.
                return old.length > 1 or not {None, *self._first_results}.isdisjoint(now.states)
            has_lost_state = bool(self._last.states) and not now.states
            return not (recomputes or has_lost_state or now.widest < self._last.widest)
        if self.calls > 1 and not recomputes:
            return False
        # The length stays the same once the model's context is full. It also does for batches
        # that are sorted by length, so early on only the ids can tell.
        if new.length == old.length and self.calls < LEAST_CALLS:
            is_seen = new.ids is not None and new.rows == old.rows and not new.is_same_as(old)
            return is_seen and new.ends_with_one_more_than(old)
        return new.length - old.length in (0, 1) and new.ends_with_one_more_than(old)

    def repeated_endings(self) -> Counter[int] | None:
        """By id, the tokens that rows repeat until the end. None if the ids were not read."""
        read = [ids for ids in self._new_ids if ids is not None]
        if len(read) < len(self._new_ids):
            return None
        ids, endings = np.stack(read, axis=1), Counter[int]()
        lengths = (ids[:, ::-1] == ids[:, -1:]).cumprod(axis=1).sum(axis=1)
        # Generation would have stopped, had they all ended.
        for row in np.flatnonzero((lengths >= _LEAST_PADDING) & (lengths.min() < _LEAST_PADDING)):
            endings[int(ids[row, -1])] += int(lengths[row])
        return endings


def padding_among(endings: Counter[int]) -> int:
    """How many of those tokens only filled up a sequence that had ended."""
    commonest = max(endings.values(), default=0)
    return commonest if commonest >= _ONE_PADDING * endings.total() else 0
