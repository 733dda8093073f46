"""Give a row of the stage `generate` to the calls that make one batch of sequences, or one rollout.

Such a row is written once its last call is known to have been the last. It holds all that ran
between its calls, such as sampling or a simulator. If the job learns from what it generates, that
is a phase of its cycle. If not, it is an interruption, as evaluation is.
"""

from __future__ import annotations

from collections import Counter
from threading import get_ident
from typing import Any, NamedTuple

import torch

from timepatch._capture.generation.acting import LEAST_CALLS, Acting, Rollout
from timepatch._capture.generation.decoding import Decoding, ModelInput
from timepatch._capture.generation.tally import Tally
from timepatch._capture.loader.loaders import Loaders
from timepatch._capture.loader.waits import Waits
from timepatch._capture.model.layers import Layers
from timepatch._capture.model.modes import ACTING, UPDATES_APART
from timepatch._capture.probe import Probe
from timepatch._capture.session import Session
from timepatch._capture.tensors import tensors_in
from timepatch._capture.torch_internals import plain_tensors
from timepatch._capture.user_code import users_location
from timepatch._faults import contained
from timepatch._recording import clock
from timepatch._recording.events import ACTED
from timepatch._recording.rows import NO_KEY, Event, Request, StepRule, pack


class _Phase(NamedTuple):
    """Nothing is generated across learning, a request for a batch, or a step made by hand."""

    learnt: int
    request: Request | None
    step_by_hand: int


class _Batch(NamedTuple):
    """A model's first input."""

    rows: int
    size: int  # in elements
    in_eval_mode: bool


class Generation(Probe):
    """Hears from `Layers` of outermost calls, and follows those of the first thread to make one."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._steps, self._layers = session.steps, session.probe(Layers)
        self._waits = session.probe(Waits)
        self._thread, self._phase = 0, _Phase(0, None, 0)
        self._decodings: dict[int, Decoding] = {}  # by site
        self._acting = Acting()
        self._under_way: list[Decoding | Rollout] = []  # what the running call may be a part of
        self._tallies: dict[str, Tally] = {}
        self._written_until = 0
        self._untrained: Counter[str] = Counter()  # sequences generated since the last training
        self._batch: _Batch | None = None  # of training
        self._last_cycle = 0  # the number of updates when something was last generated
        self._graphs = Counter[bool]()  # calls before any learning, by whether they made a graph
        self._graph_location: str | None = None
        self._in_window = True

    def start(self) -> None:
        self._layers.generation = self

    def stop(self) -> None:
        self._layers.generation = None

    def set_detail(self, detailed: bool) -> None:
        self._in_window = detailed

    def each_step(self) -> None:
        if self._is_pending and self._thread == get_ident():
            self._follow_phase()

    def before_stop(self) -> None:
        self._follow_phase()
        self._end_decodings()

    def collect(self) -> None:
        if self.is_on and self._thread == get_ident():
            self.before_stop()

    def describe(self, environment: dict[str, Any]) -> None:
        if tallies := self._tallies.copy():
            environment["generation"] = {
                name: one.described(has_learnt=self._steps.learnt > 0)
                for name, one in tallies.items()
            }
        if self._graphs[True] > self._graphs[False] and not self._steps.learnt:
            environment["unused_graphs"] = {"location": self._graph_location}

    def before_call(self, site: int, module: Any, args: Any, kwargs: Any) -> bool:
        """Returns whether this call goes on with a generation, and so begins no step."""
        has_gradients = torch.is_grad_enabled()
        trains = has_gradients and self._steps.learnt > 0
        if (trains and not self._is_pending) or self._thread not in (0, get_ident()):
            return False
        self._thread, self._under_way = get_ident(), []
        with contained("follow generation"), plain_tensors():
            self._follow_phase()
            args = args if module is None else args[1:]
            is_plain = len(args) == 1 and not kwargs and isinstance(args[0], torch.Tensor)
            has_no_tokens = is_plain and args[0].is_floating_point() and not self._decodings
            if not (trains or has_no_tokens) and self._goes_on_decoding(site, args, kwargs):
                return True
            given = args[0] if is_plain else next(tensors_in((args, kwargs)), None)
            if given is None or given.is_nested:
                return False
            rows = given.shape[0] if given.dim() > 1 else 1
            batch = _Batch(rows, given.numel(), module is not None and not module.training)
            if has_gradients:
                self._batch = batch
                self._end_cycle(clock.now())
            elif self._batch is None or batch.size <= ACTING * self._batch.size:
                first = Rollout(site, self._phase.request, batch.size, rows, batch.in_eval_mode)
                self._under_way.append(self._acting.add(first, given))
        return False

    def after_call(self, start: int, result: Any) -> None:
        if (self._steps.learnt and not self._under_way) or self._thread != get_ident():
            return
        end = clock.now()
        while self._under_way:
            (one := self._under_way.pop()).returned(start, end)
            if isinstance(one, Decoding) and one.calls == 1:
                with contained("look at a model's output"), plain_tensors():
                    one.note_first_result(result)
        if self._in_window and not self._steps.learnt:
            self._graphs[torch.is_grad_enabled() and self._has_graph(result)] += 1
        self.session.overhead += clock.now() - end

    def _has_graph(self, result: Any) -> bool:
        with contained("look at a model's output"), plain_tensors():
            if any(tensor.grad_fn is not None for tensor in tensors_in(result)):
                self._graph_location = users_location()
                return True
        return False

    @property
    def _is_pending(self) -> bool:
        return bool(self._decodings or self._acting.rollouts or self._untrained)

    def _follow_phase(self) -> None:
        steps = self._steps
        by_hand = steps.last_end if steps.rule is StepRule.BY_HAND else 0
        if (phase := _Phase(steps.learnt, self._waits.last_use, by_hand)) == self._phase:
            return
        if phase.learnt != self._phase.learnt:
            # With gradients, it was a decoder being trained a token at a time.
            decodings = self._decodings.items()
            self._decodings = {site: one for site, one in decodings if not one.has_gradients}
            self._end_cycle(None)
        self._end_decodings()
        self._decodings, self._phase = {}, phase

    def _goes_on_decoding(self, site: int, args: Any, kwargs: Any) -> bool:
        given = ModelInput.of(args, kwargs, reads_single_tokens=self._in_window)
        decoding, has_gradients = self._decodings.get(site), torch.is_grad_enabled()
        if decoding and decoding.has_gradients is has_gradients and decoding.goes_on_with(given):
            if decoding.calls == LEAST_CALLS:
                decoding.location = users_location()
            self._under_way.append(decoding)
            return True
        if decoding is not None and decoding.calls >= LEAST_CALLS:
            self._end_decodings()
        self._decodings.pop(site, None)
        if given.tokens:
            self._decodings[site] = Decoding(given, has_gradients=has_gradients)
            self._under_way.append(self._decodings[site])
        return False

    def _end_decodings(self) -> None:
        for site, decoding in list(self._decodings.items()):
            if decoding.calls >= LEAST_CALLS:
                del self._decodings[site]
                name = self._write("generating", site, decoding)
                if name and not decoding.has_gradients:
                    self._untrained[name] += decoding.sequences

    def _end_cycle(self, now: int | None) -> None:
        """Training begins at this time, or has begun unseen."""
        self._end_decodings()
        steps, batch, untrained = self._steps, self._batch, self._untrained
        self._untrained = Counter()
        if batch is None or not (untrained or self._acting.rollouts):
            self._acting.rollouts = {}
            return
        is_first = not self._phase.learnt
        in_every_step = steps.updates - self._last_cycle < UPDATES_APART
        self._last_cycle = steps.updates
        # A few samples to look at are less than a batch, or come only after some training.
        sources = [
            name
            for name, sequences in untrained.items()
            if self._tallies[name].is_trained_on
            or (sequences >= batch.rows and (is_first or in_every_step))
        ]
        request = self._waits.last_use if steps.has_batch else None
        rollout = self._acting.take(
            batch.size, request, is_first=is_first, in_every_step=in_every_step
        )
        if rollout is not None and (name := self._write("acting", rollout.site, rollout)):
            sources.append(name)
            if request is not None:
                self.session.probe(Loaders).hold_rollouts = True
                self.session.journal.note(Event(ACTED, rollout.start, rollout.end))
        for name in sources:
            self._tallies[name].train_on(now if name == sources[-1] else None)
        if sources and steps.modes is not None:
            steps.modes.inference = None  # it was no evaluation

    def _write(self, doing: str, site: int, one: Decoding | Rollout) -> str | None:
        """Returns the row's name. Where two models take turns, the first one's row stands."""
        if one.start <= self._written_until:
            return None
        session, self._written_until = self.session, one.end
        name = f"{doing} with {session.sites.all[site].name}"
        head = session.site_named(name, "generate")
        session.journal.rows.extend(pack(head, one.start, one.end, NO_KEY, self._thread))
        self._tallies.setdefault(name, Tally(one.location)).add(one)
        return name
