"""Tell the training loop's thread from the other threads and processes that are not workers."""

from __future__ import annotations

import pandas as pd


def loop_threads(calls: pd.DataFrame) -> dict[int, tuple[int, int]]:
    """Each rank's pid and thread: of its first wait, else first call in a step, else first call."""
    outside_workers = calls["worker"].isna()
    in_step = outside_workers & calls["step"].notna()
    found = {}
    for chosen in (outside_workers, in_step, in_step & (calls["stage"] == "wait")):
        firsts = calls.loc[chosen, ["rank", "pid", "thread"]].drop_duplicates("rank").dropna()
        for rank, pid, thread in firsts.itertuples(index=False):
            found[int(rank)] = (int(pid), int(thread))
    return found
