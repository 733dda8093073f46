"""`timepatch tune`: try changes on an unedited script, which is started afresh for each run."""

from __future__ import annotations

import argparse
import sys

from timepatch._cli.terminal import COULD_NOT_RUN, remark, show
from timepatch._cli.timed_script import check_script
from timepatch._storage.paths import shown


def tune(options: argparse.Namespace) -> int:
    from timepatch._cli.tune.job import script_job
    from timepatch._tune.plan import CannotTune
    from timepatch._tune.progress import progress
    from timepatch._tune.search import Search

    name = shown(options.program[0])
    try:
        check_script(options)
    except OSError as error:
        remark(error)
        return COULD_NOT_RUN
    remark(
        f"{name} will be run many times in the next {options.seconds:g} s, side effects and all. "
        "Each run is ended after a few steps, counted in optimizer updates. Ctrl-C stops early."
    )
    try:
        with script_job(options.program, is_module=options.is_module) as job, progress() as say:
            trials = Search(job, options.seconds, options.allow, say).run()
    except CannotTune as error:
        remark(f"cannot tune {name}: {error}")
        return COULD_NOT_RUN
    return 0 if show(str(trials), sys.stdout) else COULD_NOT_RUN
