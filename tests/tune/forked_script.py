"""A script's runs as `timepatch tune` makes them, less the isolation and the seconds of imports."""

import multiprocessing
import tempfile
from pathlib import Path

import psutil

from timepatch._cli.tune import child, messages
from timepatch._cli.tune.processes import kill_all
from timepatch._recording.liveness import descendants


class ForkedScript:
    """Each run is a fork of this process, so a test that uses it needs a `fresh_process`."""

    restarts = is_isolated = True

    def __init__(self, path):
        self._script = messages.Script([str(path)])

    def survey(self, plan):
        return self.run(plan), None

    def run(self, plan):
        with tempfile.TemporaryDirectory() as above:
            (folder := Path(above, "run")).mkdir()
            messages.send(folder / messages.PLAN, plan)
            forking = multiprocessing.get_context("fork")
            process = forking.Process(target=child.run, args=(self._script, folder))
            process.start()
            while process.is_alive() and not (folder / messages.REPLY).exists():
                process.join(0.01)
            if process.is_alive():
                run = psutil.Process(process.pid)
                kill_all(lambda: [run, *descendants(run)])
            process.join()
            return messages.receive(folder / messages.REPLY)
