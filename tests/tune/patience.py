"""On a busy machine any trial may look far slower, and these tests are not about that."""

import pytest

from timepatch._tune import bench, pace


@pytest.fixture(autouse=True)
def nothing_is_cut_short(monkeypatch):
    monkeypatch.setattr(pace, "_HICCUP", 100)
    monkeypatch.setattr(bench, "_SLACK", 100)
