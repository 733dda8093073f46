"""Say what each function is to the tracer, and give lines and libraries their numbers."""

from __future__ import annotations

import itertools
import os
import threading
from types import CodeType

from timepatch._capture.user_code import OUR_FOLDER, is_users_file, line_text, text_around
from timepatch._patching.functions import RESUMABLE
from timepatch._recording.marks import SourceLine

_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_OUR_WRAPPERS = tuple(OUR_FOLDER + name for name in ("_capture", "_patching", "_frameworks"))
# Importing and compiling run a great deal of Python, and our calibration must run at full speed.
_NEVER_FOLLOWED = (
    "<frozen importlib",
    *(os.path.join("", "torch", name, "") for name in ("_dynamo", "_inductor", "_functorch")),
    os.path.join("torch", "fx", ""),
    os.path.join(OUR_FOLDER, "_capture", "runtime", "overhead"),
    os.path.join(OUR_FOLDER, "_capture", "runtime", "replaced_timers"),
    os.path.join(OUR_FOLDER, "_capture", "memory", ""),
    os.path.join(OUR_FOLDER, "_capture", "lines", "threads"),
    os.path.join(OUR_FOLDER, "_capture", "user_code"),
)
_MOST_FUNCTIONS = 50_000  # a program may make new code without end


class Line:
    """A line of the user's, and how often it has run."""

    __slots__ = ("number", "runs")

    def __init__(self, number: int) -> None:
        self.number, self.runs = number, 0


class Function:
    """What is known of one code object."""

    __slots__ = (
        "code",
        "is_closed",
        "is_ours",
        "is_resumable",
        "is_users",
        "leads_to_user",
        "lines",
        "raises",
        "starts_program",
    )

    def __init__(self, code: CodeType) -> None:
        self.code = code  # kept alive, since its identity is the key
        file = os.path.normcase(code.co_filename)
        is_stub = "_timepatch" in code.co_varnames  # it bears the name of the function's own file
        self.is_ours = is_stub or file.startswith(OUR_FOLDER)
        is_written_by_user = not is_stub and is_users_file(code.co_filename)
        # A comprehension is part of the line that holds it.
        self.is_users = is_written_by_user and code.co_name not in _COMPREHENSIONS
        self.is_resumable = bool(code.co_flags & RESUMABLE)
        self.is_closed = any(part in file for part in _NEVER_FOLLOWED) or (
            file.startswith(OUR_FOLDER) and not file.startswith(_OUR_WRAPPERS)
        )
        self.starts_program = file.startswith(OUR_FOLDER + "_cli")
        self.leads_to_user = False  # whether the user's code has been seen to run beneath it
        self.raises = False  # whether it has been seen to raise into the user's code
        self.lines: dict[int, Line] = {}


class Catalog:
    """One process's functions, lines and libraries, shared by its threads."""

    def __init__(self) -> None:
        self.functions: dict[int, Function] = {}
        self._lines: dict[tuple[str, int, str], Line] = {}
        self._libraries: dict[str, int] = {}
        self._lines_told = self._libraries_told = 0
        self._lock = threading.RLock()

    def function(self, code: CodeType) -> Function:
        if (known := self.functions.get(id(code))) is None:
            if len(self.functions) > _MOST_FUNCTIONS:
                self.functions.clear()
            known = self.functions[id(code)] = Function(code)
        return known

    def line(self, function: Function, line: int) -> Line:
        if (known := function.lines.get(line)) is None:
            code = function.code
            key = code.co_filename, line, getattr(code, "co_qualname", code.co_name)
            with self._lock:
                known = self._lines.setdefault(key, Line(len(self._lines) + 1))
            function.lines[line] = known
        return known

    def place(self, number: int) -> tuple[str, int]:
        """The file and line that have this number."""
        with self._lock:
            return next(itertools.islice(self._lines, number - 1, None))[:2]

    def library(self, name: str) -> int:
        with self._lock:
            return self._libraries.setdefault(name, len(self._libraries))

    def news(self) -> tuple[tuple[SourceLine, ...], tuple[str, ...]]:
        """The lines and libraries that were numbered since this was last asked."""
        if (self._lines_told, self._libraries_told) == (len(self._lines), len(self._libraries)):
            return (), ()
        with self._lock:
            lines = list(self._lines)[self._lines_told :]
            libraries = tuple(self._libraries)[self._libraries_told :]
            texts = [(line_text(*key[:2]), text_around(*key[:2])) for key in lines]
            self._lines_told += len(lines)
            self._libraries_told += len(libraries)
        pairs = zip(lines, texts, strict=True)
        return tuple(SourceLine(*key, *text) for key, text in pairs), libraries
