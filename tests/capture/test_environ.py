"""Timing leaves the variables of the environment as they were."""

from scripts import run_script

TIMED = """
    import os, sys, torch
    sys.modules.pop("threadpoolctl", None)  # importing it is what sets the variable
    os.environ.pop("KMP_DUPLICATE_LIB_OK", None)  # which this test run may have handed down
    before = dict(os.environ)

    import timepatch
    with timepatch.profile() as recorder:
        torch.nn.Linear(2, 2)(torch.ones(2))
    print(bool(recorder.environment["threads"]["pools"]), dict(os.environ) == before)
"""


def test_asking_for_the_thread_pools_sets_none(tmp_path):
    assert run_script(tmp_path, TIMED).split() == ["True", "True"]
