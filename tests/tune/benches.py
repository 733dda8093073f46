"""Real trials, for tests of what a change does to the results.

A busy machine must not cut these short. `test_tune_time_limit.py` tests the limits that they lift.
"""

import contextlib
from dataclasses import replace

from timepatch._tune import internals
from timepatch._tune.bench import Bench
from timepatch._tune.in_process import job_for
from timepatch._tune.plan import UNCHANGED


class Unhurried:
    """A job whose trials take their fewest steps, however long those last."""

    def __init__(self, job):
        self.job, self.restarts, self.is_isolated = job, job.restarts, job.is_isolated

    def survey(self, plan):
        return self.job.survey(replace(plan, window=1e-6))

    def run(self, plan):
        return self.job.run(replace(plan, window=1e-6, limit=400, is_new=False))


def surveyed(job):
    """A bench that has run the unchanged job twice, and the recording. Its clock stands still."""
    bench = Bench(Unhurried(job), 400, lambda text: None, lambda: 0.0)
    _, recording = bench.survey()
    for _ in range(2):
        bench.measure(UNCHANGED, UNCHANGED)
    return bench, recording


@contextlib.contextmanager
def unrecorded_job(*job, **parts):
    with job_for(*job, **parts) as found:
        found.time_batch = lambda num_batch: None
        yield found


@contextlib.contextmanager
def bench_for(*job, **parts):
    with internals.compiler_restored(), unrecorded_job(*job, **parts) as found:
        yield surveyed(found)[0]


def tried(bench, *made):
    bench.measure(frozenset(made), UNCHANGED)
    bench.keeps_the_data(frozenset(made))
    return bench.failures.get(frozenset(made)) or bench.shown_results(frozenset(made))
