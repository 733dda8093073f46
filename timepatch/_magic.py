"""The `%%timepatch` cell magic."""

from __future__ import annotations

import ast
import keyword
from typing import Any

from IPython.core import magic, magic_arguments
from IPython.core.error import UsageError
from IPython.display import display


def load_ipython_extension(ipython: Any) -> None:
    """Register `%%timepatch`. IPython calls this for `%load_ext timepatch`."""

    def timepatch(line: str, cell: str) -> object:
        """Time the training in this cell, and show the report."""
        return _time_cell(ipython, magic_arguments.parse_argstring(timepatch, line), cell)

    argument = magic_arguments.argument
    for decorate in (
        argument("--depth", type=int, metavar="N", help="time layers down to N levels"),
        argument("--steps", type=int, metavar="N", help="record N steps; the cell still runs on"),
        argument("--skip", type=int, metavar="N", default=0, help="leave out the first N steps"),
        argument("name", nargs="?", help="a variable to keep the recording in"),
        magic_arguments.magic_arguments(),
        magic.output_can_be_silenced,
    ):
        decorate(timepatch)
    ipython.register_magic_function(timepatch, magic_kind="cell")


def _time_cell(ipython: Any, options: Any, cell: str) -> object:
    name = options.name
    if name is not None and (not name.isidentifier() or keyword.iskeyword(name)):
        raise UsageError(f"{name!r} cannot be the name of a variable to keep the recording in")
    statements, last_expression = _compile(ipython, cell)

    from timepatch._profile import profile

    recorder = None
    try:
        with profile(depth=options.depth, skip=options.skip, steps=options.steps) as recorder:
            exec(statements, ipython.user_global_ns, ipython.user_ns)
            return eval(last_expression, ipython.user_global_ns, ipython.user_ns)
    finally:
        if recorder is not None:
            recorder.stop()  # again, in case an interrupt landed in the first
            if name is not None:
                ipython.user_ns[name] = recorder
            display(recorder)


def _compile(ipython: Any, cell: str) -> tuple[Any, Any]:
    """Compile as IPython would. Its `run_cell` would swallow errors, and "Run all" would go on."""
    source = ipython.transform_cell(cell)
    filename = ipython.compile.cache(source, ipython.execution_count, raw_code=cell)
    tree = ipython.transform_ast(ipython.compile.ast_parse(source, filename=filename))
    ends_in_value = tree.body and isinstance(tree.body[-1], ast.Expr)
    value = tree.body.pop().value if ends_in_value else ast.Constant(None)
    expression = ast.fix_missing_locations(ast.Expression(value))
    return ipython.compile(tree, filename, "exec"), ipython.compile(expression, filename, "eval")
