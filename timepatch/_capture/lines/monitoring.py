"""Line events on Python 3.12 and later, from `sys.monitoring`. Libraries run at full speed."""

from __future__ import annotations

import sys
from threading import get_ident
from types import CodeType, FrameType
from typing import Any

from timepatch._capture.lines.catalog import Catalog
from timepatch._capture.lines.signals import deaf_at_entry, sent_again
from timepatch._capture.lines.tracer import Clocked, Tracer

_monitoring: Any = getattr(sys, "monitoring", None)
# The two tool ids that are not set aside for debuggers, coverage, profilers or optimizers. The
# finder hears of each function once, and gives the follower events in those that are the user's.
_FINDER, _FOLLOWER = 3, 4
_NAME = "timepatch"


class EventRouter:
    """Holds the interpreter's tools for one recorder, and hands each event to its thread."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.tracers: dict[int, MonitoringTracer] = {}
        self.is_on = False
        self._followed: dict[int, CodeType] = {}
        self._silenced: dict[int, CodeType] = {}
        events = _monitoring.events
        self._starts = events.PY_START | events.PY_RESUME
        self._local = self._starts | events.LINE | events.PY_RETURN | events.PY_YIELD
        self._callbacks = {
            (_FINDER, events.PY_START): self._found,
            (_FINDER, events.PY_RESUME): self._found,
            (_FOLLOWER, events.PY_START): self._started,
            (_FOLLOWER, events.PY_RESUME): self._started,
            (_FOLLOWER, events.LINE): self._line,
            (_FOLLOWER, events.PY_RETURN): self._returned,
            (_FOLLOWER, events.PY_YIELD): self._returned,
            (_FOLLOWER, events.PY_UNWIND): self._raised,
        }

    def is_available(self) -> bool:
        return self.is_on or not any(map(_monitoring.get_tool, (_FINDER, _FOLLOWER)))

    def switch_on(self) -> None:
        self.is_on = True
        for tool in (_FINDER, _FOLLOWER):
            _monitoring.use_tool_id(tool, _NAME)
        for (tool, event), callback in self._callbacks.items():
            _monitoring.register_callback(tool, event, callback)
        _monitoring.set_events(_FINDER, self._starts)
        _monitoring.set_events(_FOLLOWER, _monitoring.events.PY_UNWIND)
        _monitoring.restart_events()  # an earlier recorder has heard of some functions already

    def switch_off(self) -> None:
        if not self.is_on:
            return
        self.is_on = False
        for tool, event in self._callbacks:
            _monitoring.register_callback(tool, event, None)
        while self._followed:
            _monitoring.set_local_events(_FOLLOWER, self._followed.popitem()[1], 0)
        self._silenced.clear()
        for tool in (_FINDER, _FOLLOWER):
            _monitoring.set_events(tool, 0)
            _monitoring.free_tool_id(tool)

    def follow(self, code: CodeType) -> None:
        if id(code) not in self._followed and self.is_on:
            self._followed[id(code)] = code
            _monitoring.set_local_events(_FOLLOWER, code, self._local)

    def end_silence(self) -> None:
        while self._silenced and self.is_on:
            code = self._silenced.popitem()[1]
            _monitoring.set_local_events(_FOLLOWER, code, 0)
            _monitoring.set_local_events(_FOLLOWER, code, self._local)

    def _silence(self, code: CodeType) -> object:
        """To be returned for an event that is not to come again before `end_silence`."""
        self._silenced[id(code)] = code
        return _monitoring.DISABLE

    def _found(self, code: CodeType, offset: int) -> object:
        if (tracer := self.tracers.get(get_ident())) is None:
            return None if self._catalog.function(code).is_users else _monitoring.DISABLE
        try:
            if self._catalog.function(code).is_users and id(code) not in self._followed:
                self.follow(code)
                if tracer.is_attached and not tracer.skimming:
                    tracer.enter(sys._getframe(1), self._catalog.function(code))
        except Exception as error:
            tracer.fail(error)
        return _monitoring.DISABLE

    def _started(self, code: CodeType, offset: int) -> object:
        if (tracer := self.tracers.get(get_ident())) is None:
            return None
        try:
            if tracer.skimming or not tracer.is_attached:
                return self._silence(code)
            frame, function = sys._getframe(1), self._catalog.function(code)
            is_followed = id(frame) == tracer.top.frame or tracer.enter(frame, function)
            if not is_followed and all(each.function is not function for each in tracer.stack):
                self._silence(code)
                _monitoring.set_local_events(_FOLLOWER, code, 0)
        except Exception as error:
            tracer.fail(error)
        return None

    @deaf_at_entry
    def _line(self, code: CodeType, line: int) -> object:
        tracer = None
        try:
            if (tracer := self.tracers.get(get_ident())) is None:
                return None
            if not tracer.is_attached:
                return self._silence(code)
            frame = sys._getframe(1)
            if loop := tracer.skimming:
                if code is not tracer.top.function.code or loop.first <= line <= loop.last:
                    return self._silence(code)
                if id(frame) != tracer.top.frame:
                    return None
                tracer.skimming = None
                self.end_silence()
            tracer.on_line(frame, line)
        except KeyboardInterrupt as interrupt:
            [_] = sent_again(interrupt)
        except Exception as error:
            if tracer is None:
                raise
            tracer.fail(error)
        return None

    def _returned(self, code: CodeType, offset: int, value: object) -> object:
        if (tracer := self.tracers.get(get_ident())) is None:
            return None
        if not tracer.is_attached or (tracer.skimming and code is not tracer.top.function.code):
            return self._silence(code)
        self._leave(tracer, sys._getframe(1), value)
        return None

    def _raised(self, code: CodeType, offset: int, error: object) -> None:
        tracer = self.tracers.get(get_ident()) if id(code) in self._followed else None
        if tracer is not None and tracer.is_attached:
            self._leave(tracer, sys._getframe(1))

    def _leave(self, tracer: MonitoringTracer, frame: FrameType, returned: object = None) -> None:
        try:
            was_skimming = tracer.skimming
            tracer.leave(frame, returned)
            if was_skimming and not tracer.skimming:
                self.end_silence()
        except Exception as error:
            tracer.fail(error)


class MonitoringTracer(Tracer):
    """Must be made on the thread that it is to follow."""

    def __init__(self, catalog: Catalog, clocked: Clocked, router: EventRouter) -> None:
        super().__init__(catalog, clocked)
        self._router, self._thread = router, get_ident()
        self.is_attached = False

    def obstacle(self) -> str | None:
        if self._router.is_available():
            return None
        return "another recorder or tool was using sys.monitoring's spare slots"

    def attach(self, frames: list[FrameType]) -> None:
        router = self._router
        router.tracers[self._thread] = self
        if not router.is_on:
            router.switch_on()
        router.end_silence()
        for running in self.stack[1:]:
            router.follow(running.function.code)
        self.is_attached = True

    def detach(self) -> None:
        self.is_attached = False

    def release(self) -> None:
        self.detach()
        self.stop_watching()
        self._router.tracers.pop(self._thread, None)
        if not self._router.tracers:
            self._router.switch_off()
