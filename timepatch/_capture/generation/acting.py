"""Recognise an agent that acts: a model is given a few observations at a time, and then learns.

Evaluating looks much the same. But a job must act before it can first learn, it does so more
often than it evaluates, and it sees something new each time.
"""

from __future__ import annotations

import sys
from collections import Counter
from dataclasses import dataclass
from types import FrameType

import torch

from timepatch._capture.model.modes import ACTING
from timepatch._capture.tensors import host_view
from timepatch._capture.user_code import OUR_FOLDER, users_location
from timepatch._recording.rows import Request

LEAST_CALLS = 4
# A row ends with its last call, before the simulator's last step. So an agent that acts a few times
# before every update is better shown by its lines.
_LEAST_IN_EVERY_STEP = 16

_CallSite = tuple[int, int]  # a model's site, and a hash of the stack that called it


@dataclass(slots=True)
class Rollout:
    """Calls of a model from one place, with no learning and no request for a batch between them."""

    site: int
    request: Request | None  # the latest for a batch
    size: int  # of one call's observations, in elements
    sequences: int
    in_eval_mode: bool
    location: str | None = None
    calls: int = 0
    glimpse: bytes | None = None  # of an observation late in it
    start: int = 0
    end: int = 0

    def returned(self, start: int, end: int) -> None:
        self.start, self.end = self.start or start, end


class Acting:
    """Keeps the calls since the last learning, until it is known which of them were acting."""

    def __init__(self) -> None:
        self.rollouts: dict[_CallSite, Rollout] = {}
        self._uses = Counter[_CallSite]()  # in how many cycles
        self._actor: int | None = None  # its site
        self._last_glimpse: bytes | None = None

    def add(self, first: Rollout, observation: torch.Tensor) -> Rollout:
        """The rollout that this call goes on with, or else begins."""
        place = first.site, _hash_of_stack()
        rollout = self.rollouts.get(place)
        if rollout is None or rollout.request is not first.request:
            rollout = self.rollouts[place] = first
        rollout.calls += 1
        if rollout.calls == LEAST_CALLS:
            rollout.location = users_location()
        if rollout.calls >= LEAST_CALLS and rollout.calls.bit_count() == 1:  # ever more rarely
            view = host_view(observation)
            rollout.glimpse = None if view is None else view.tobytes()
        return rollout

    def take(
        self, batch_size: int, request: Request | None, *, is_first: bool, in_every_step: bool
    ) -> Rollout | None:
        """The job is learning. Returns the rollout that it learns from, if there is one.

        `request` is for the batch that it learns from, which must be younger than the rollout.
        """
        least = _LEAST_IN_EVERY_STEP if in_every_step else LEAST_CALLS
        found = {
            place: one
            for place, one in self.rollouts.items()
            if one.calls >= least and one.size <= ACTING * batch_size
            if request is None or one.request is not request
        }
        self._uses.update(self.rollouts.keys())
        self.rollouts = {}
        if found and self._actor is None:
            first = next(iter(found.values()))
            # A job may also begin with random actions.
            is_only_use = len(self._places_of(first.site)) == 1 and not first.in_eval_mode
            self._actor = first.site if is_first or (is_only_use and request is None) else None
        if not found or self._actor is None:
            return None
        # Where uses are equal, the later place is the nearer to learning.
        place = max(reversed(self._places_of(self._actor)), key=self._uses.__getitem__)
        if (rollout := found.get(place)) is None:
            return None
        before, self._last_glimpse = self._last_glimpse, rollout.glimpse
        return None if before is not None and before == rollout.glimpse else rollout

    def _places_of(self, site: int) -> list[_CallSite]:
        return [place for place in self._uses if place[0] == site]


def _hash_of_stack() -> int:
    """Without our own frames, which differ between windows."""
    lines = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_code.co_filename.startswith(OUR_FOLDER):
            lines.append(frame.f_lineno)
        frame = frame.f_back
    return hash(tuple(lines))
