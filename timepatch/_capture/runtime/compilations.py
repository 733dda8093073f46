"""Give each of `torch.compile`'s compilations a row, and note why it was needed."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from typing import Any

from timepatch._blanking import blank_guard
from timepatch._capture import torch_internals
from timepatch._capture.operators.probe import Operators
from timepatch._capture.probe import Probe
from timepatch._capture.session import Session
from timepatch._capture.user_code import users_location
from timepatch._faults import contained
from timepatch._recording import clock, events
from timepatch._recording.rows import Event

_LONGEST_GUARD = 200  # characters; a guard may quote a whole list or text
_COMPILE_ID = re.compile(r"^[\d/_!-]+: ")  # such as "0/3: "
_RESUMED = re.compile(r"torch_dynamo_resume_in_|_at_\d+$")  # the rest of a function after a break


class _Compilation(threading.local):
    """The one under way in this thread."""

    depth = start = 0
    kind = events.FIRST_COMPILE
    detail: str | None = None


class Compilations(Probe):
    """Listens to the compiler's own bookkeeping, and asks it nothing.

    No frame of ours is on the stack while it compiles, so its tracebacks and logs stay the same.
    """

    in_workers = True

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._current = _Compilation()

    def start(self) -> None:
        self.when_imported(torch_internals.COMPILER, self._follow)

    def _follow(self, compiler: Any) -> None:
        if (found := torch_internals.need("compilations")) is None:
            return
        self.intercept(found.Metrics, "__enter__", self._begin)
        self.intercept(found.Metrics, "__exit__", self._end)
        if (found := torch_internals.need("the reasons for recompiling")) is not None:
            self.intercept(found.guards, found.failed_guards_name, self._note_guard)
        if (found := torch_internals.need("the limit on recompiling")) is not None:
            self.intercept(found.cache_size, found.exceeds_limit_name, self._note_limit)

    def _begin(self, original: Callable[..., Any], /, *args: Any) -> Any:
        current, entered = self._current, original(*args)
        if not current.depth:
            if (ledger := self.session.steps.ledger) is not None:
                ledger.hand_back()  # it would take the compiler's calls for the loop's
            self.session.probe(Operators).interrupt()  # what it runs are not the job's operators
            is_backward = torch_internals.is_compiling_backward()
            current.kind = events.BACKWARD_COMPILE if is_backward else events.FIRST_COMPILE
            current.start, current.detail = clock.now(), None
        current.depth += 1
        return entered

    def _end(self, original: Callable[..., Any], /, *args: Any) -> Any:
        current = self._current
        try:
            return original(*args)
        finally:
            if current.depth == 1:
                with contained("time a compilation"):
                    self._write(current)
            current.depth = max(current.depth - 1, 0)  # it may have begun before timing did

    def _write(self, done: _Compilation) -> None:
        is_backward, end = done.kind == events.BACKWARD_COMPILE, clock.now()
        name = events.COMPILING_BACKWARD if is_backward else events.COMPILING
        journal = self.session.journal
        journal.note(Event(done.kind, done.start, end, users_location(), done.detail))
        journal.write(self.session.site_named(name, "compile"), done.start, end)

    def _note_guard(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        reasons = original(*args, **kwargs)
        with contained("read why a function was recompiled"):
            function = _RESUMED.sub("", torch_internals.recompiled_function(args))
            guard = plain_guard(reasons[0]) if reasons else ""
            self._current.kind, self._current.detail = events.RECOMPILE, f"{function}: {guard}"
        return reasons

    def _note_limit(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        answer = original(*args, **kwargs)
        with contained("read whether a function may be recompiled"):
            if answer[0]:
                self._current.kind = events.RECOMPILE_LIMIT
        return answer


def plain_guard(reason: str) -> str:
    """The condition alone, without its strings, or the source and hints that torch adds."""
    condition = _COMPILE_ID.sub("", reason.strip().partition("\n")[0]).partition("  #")[0]
    return blank_guard(re.sub(r"\b[LG]\['(\w+)'\]", r"\1", condition)).strip()[:_LONGEST_GUARD]
