import made_up
import pandas as pd
import pytest

import timepatch
from timepatch import Timings


def rank(number, world_size=3, **settings):
    return Timings(made_up.job(rank=number, world_size=world_size, steps=6, **settings))


def idle(number):
    recording = made_up.empty()
    recording.environment.update(rank=number, world_size=3)
    return recording


@pytest.fixture(scope="module")
def ranks():
    return [rank(0), rank(1, workers=2, transforms={"Blur": 0.001}), rank(2, loader=None)]


@pytest.fixture
def files(ranks, tmp_path):
    return [one.save(tmp_path / "run-{rank}.parquet") for one in ranks]


def test_each_rank_keeps_its_rows_times_and_parents(ranks, files):
    merged = timepatch.load(*reversed(files))
    calls = merged.to_dataframe()
    assert calls["id"].is_unique
    assert calls.dtypes.map(str).equals(ranks[0].to_dataframe().dtypes.map(str))

    def with_parent_names(table):
        names = table.set_index("id")["name"].astype(str)
        table = table.assign(parent=table["parent"].map(names)).drop(columns="id")
        return table.astype(object).reset_index(drop=True)

    for number, own in enumerate(ranks):
        pd.testing.assert_frame_equal(
            with_parent_names(calls[calls["rank"] == number]), with_parent_names(own.to_dataframe())
        )
        assert merged.environment["ranks"][str(number)] == own.environment
    assert merged.steps()["rank"].tolist() == [0] * 6 + [1] * 6 + [2] * 6
    assert merged.batches()["rank"].tolist() == [0] * 6 + [1] * 6


def test_a_merged_file_merges_with_the_rank_it_lacked(files, tmp_path):
    partial = timepatch.load(files[0], files[2]).save(tmp_path / "run-{rank}.parquet")
    assert partial.name == "run-merged.parquet"
    late, at_once = timepatch.load(files[1], partial), timepatch.load(*files)
    assert late.to_dataframe()["id"].is_unique
    assert late.environment == at_once.environment
    pd.testing.assert_frame_equal(late.steps(), at_once.steps())
    pd.testing.assert_frame_equal(late.summary(), at_once.summary())


def test_rank_in_a_path_loads_every_numbered_file(files, tmp_path):
    (tmp_path / "run-old.parquet").write_text("not a rank")
    assert list(timepatch.load(tmp_path / "run-{rank}.parquet").environment["ranks"]) == list("012")


def test_a_rank_that_recorded_nothing_still_counts(files, tmp_path):
    merged = timepatch.load(Timings(idle(0)).save(tmp_path / "idle.parquet"), *files[1:])
    assert list(merged.environment["ranks"]) == list("012")
    assert set(merged.to_dataframe()["rank"]) == {1, 2}


def test_the_same_rank_twice_names_both_files(files, tmp_path):
    again = rank(1).save(tmp_path / "again-{rank}.parquet")
    with pytest.raises(ValueError, match=r"run-1.parquet' and .*again-1.parquet' both hold rank 1"):
        timepatch.load(*files, again)


def test_ranks_of_different_jobs_are_refused(files, tmp_path):
    with pytest.raises(ValueError, match="world sizes are 3 and 8"):
        timepatch.load(files[0], rank(5, world_size=8).save(tmp_path / "other.parquet"))


def test_one_truncated_rank_marks_the_whole(files, tmp_path):
    assert not timepatch.load(*files).environment["truncated"]
    rank(2, environment={"truncated": True}).save(tmp_path / "run-{rank}.parquet")
    assert timepatch.load(*files).environment["truncated"]


@pytest.mark.parametrize("write", ["save", "to_html", "to_trace"])
def test_ranks_given_one_name_do_not_overwrite_each_other(tmp_path, write):
    ranks = [Timings(idle(number)) for number in range(3)]
    written = [getattr(one, write)(tmp_path / "run.out") for one in ranks]
    assert [path.name for path in written] == ["run.out", "run-rank1.out", "run-rank2.out"]
    assert set(tmp_path.iterdir()) == set(written)


def test_a_rank_read_from_disk_writes_to_the_name_given(files, tmp_path):
    assert timepatch.load(files[2]).to_trace(tmp_path / "trace.json").name == "trace.json"
