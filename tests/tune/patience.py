"""On a busy machine any trial may look far slower, and these tests are not about that."""

import pytest

from timepatch._tune import bench


@pytest.fixture(autouse=True)
def nothing_is_cut_short(monkeypatch):
    plan = bench.Plan
    monkeypatch.setattr(bench, "Plan", lambda *a, **named: plan(*a, **named | {"is_new": False}))
    monkeypatch.setattr(bench, "_SLACK", 100)
