"""Real fastai Learners."""

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.tabular import all as tabular
from fastai.vision import all as vision
from PIL import Image
from planted import Net, Pairs, counts, rows
from torchvision.models.resnet import BasicBlock

from timepatch import profile, time_batch, time_method


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder, noise = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for number in range(20):
        (folder / "ab"[number % 2]).mkdir(exist_ok=True)
        pixels = noise.integers(0, 255, (48, 40, 3), np.uint8)
        Image.fromarray(pixels).save(folder / "ab"[number % 2] / f"{number}.jpg")
    return folder


def narrow_resnet(**_):
    nn = torch.nn
    stem = nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    blocks = nn.Sequential(BasicBlock(8, 8), BasicBlock(8, 8))
    return nn.Sequential(*stem, blocks, nn.AdaptiveAvgPool2d(1))


def image_learner(images, path, workers=2, **options):
    vision.set_seed(0)
    block = vision.DataBlock(
        (vision.ImageBlock, vision.CategoryBlock),
        get_items=lambda folder: vision.get_image_files(folder).sorted(),
        get_y=vision.parent_label,
        splitter=vision.RandomSplitter(0.2, seed=0),
        item_tfms=vision.Resize(32),
        batch_tfms=vision.aug_transforms(),
    )
    loaders = block.dataloaders(images, bs=4, num_workers=workers, persistent_workers=True)
    learner = vision.vision_learner(loaders, narrow_resnet, pretrained=False, path=path, **options)
    learner.remove_cb(vision.ProgressCallback)
    return learner


def table_learner(path, **options):
    vision.set_seed(0)
    frame = pd.DataFrame({"x": np.arange(40.0), "kind": list("abcd") * 10, "y": [0, 1] * 20})
    loaders = tabular.TabularDataLoaders.from_df(
        frame.astype({"y": "category"}),
        path,
        procs=[tabular.Categorify, tabular.Normalize],
        cat_names=["kind"],
        cont_names=["x"],
        y_names="y",
        bs=8,
    )
    learner = tabular.tabular_learner(loaders, [4], **options)
    return learner.remove_cb(vision.ProgressCallback)


def outcome(learner):
    weights = b"".join(t.numpy().tobytes() for t in learner.model.state_dict().values())
    return weights, [list(values) for values in learner.recorder.values], len(learner.recorder.lrs)


def test_time_batch_gives_the_whole_table_for_a_vision_learner(images, tmp_path):
    timings = time_batch(image_learner(images, tmp_path), num_batch=5, warmup=1)
    summary = timings.summary().set_index(["stage", "name"])
    calls = summary["calls"]
    for key in [("dataset", "TfmdDL.create_item"), ("transform", "PILBase.create")]:
        assert calls[key] == 20
    assert calls["transform", "Resize"] == calls["transform", "ToTensor"] == 20
    for key in [
        ("collate", "TfmdDL.create_batch"),
        ("wait", "train"),
        ("batch_transform", "IntToFloatTensor"),
        ("batch_transform", "Flip"),
        ("forward", "Sequential.0.4.1.conv1"),
        ("loss", "CrossEntropyLossFlat"),
        ("backward", "CrossEntropyLossFlat"),
        ("backward", "Sequential.0.4.1.conv1"),
        ("optimizer", "Adam.step"),
    ]:
        assert calls[key] == 5
    assert ("to_device", "to_device") in calls
    assert summary.loc[("transform", "Resize"), "in_worker"]
    assert timings.batches()["samples"].tolist() == [4] * 5
    settings = timings.environment["loaders"]["train"]
    assert (settings["num_workers"], settings["persistent_workers"]) == (2, False)


def test_time_batch_times_prediction(tmp_path):
    timings = time_batch(table_learner(tmp_path), "valid", 3)
    assert set(timings.steps()["loader"]) == {"valid"}
    assert counts(timings)["TabularModel"] == counts(timings)["ReadTabBatch"] == 3
    assert not {"backward", "optimizer"} & set(timings.summary()["stage"])
    with pytest.raises(ValueError, match="'train' or 'valid'"):
        time_batch(table_learner(tmp_path), "test")


class Diary(vision.Callback):
    def after_batch(self):
        self.loss = 0
        (self.path / "diary").write_text("a batch")


class Drift:
    level = 0


class Doubling(vision.Callback):
    seen, interrupt_at = 0, None

    def __init__(self):
        self.noise = Drift()

    def after_batch(self):
        (self.path / "losses").write_text(str(self.recorder.losses))

    def after_pred(self):
        self.seen += 1
        self.noise.level += 0.01
        if self.seen == self.interrupt_at:
            raise KeyboardInterrupt
        self.learn.pred = self.pred * 2 + self.noise.level * self.seen


@pytest.mark.parametrize("kind", ["vision", "tabular"])
def test_the_next_fit_is_bit_identical(images, tmp_path, capsys, kind):
    def fit(dry_run):
        path = tmp_path / str(dry_run)
        path.mkdir()
        doubling = Doubling()
        callbacks = [vision.CSVLogger(), vision.SaveModelCallback(), Diary(), doubling]
        callbacks.append(vision.GradientAccumulation(12))
        if kind == "vision":
            learner = image_learner(images, path, workers=1, cbs=[*callbacks, vision.MixUp()])
        else:
            learner = table_learner(path, cbs=callbacks)
            learner.fit(1)
        capsys.readouterr()
        files = {file: file.stat().st_mtime_ns for file in path.rglob("*")}
        if dry_run:
            doubling.interrupt_at = doubling.seen + 3
            with pytest.raises(KeyboardInterrupt):
                time_batch(learner)
            doubling.interrupt_at = None
            left_out = time_batch(learner, num_batch=4).environment["not_measured"]
            assert list(left_out) == ["Diary"]
            time_batch(learner, "valid", 1, warmup=0)
        assert capsys.readouterr().out == ""
        assert files == {file: file.stat().st_mtime_ns for file in path.rglob("*")}
        learner.fit_one_cycle(1)
        return outcome(learner)

    assert fit(dry_run=True) == fit(dry_run=False)


def test_a_learners_persistent_torch_workers_are_left_alone():
    loader = torch.utils.data.DataLoader(Pairs(4), 2, num_workers=1, persistent_workers=True)
    learner = vision.Learner(vision.DataLoaders(loader, loader), Net(), torch.nn.MSELoss())
    next(workers := iter(loader))
    assert counts(time_batch(learner, num_batch=3), stage="dataset") == {"Pairs.__getitem__": 6}
    assert loader._iterator is workers
    assert len(list(workers)) == 1
    workers._shutdown_workers()  # a Learner is a cycle, and collecting workers takes five seconds


def test_ctrl_c_does_not_leave_autocast_on(tmp_path):
    class Casting(Doubling):
        interrupt_at = 1

        def before_batch(self):
            torch.autocast("cpu").__enter__()

    with pytest.raises(KeyboardInterrupt):
        time_batch(table_learner(tmp_path, cbs=Casting()))
    assert not torch.is_autocast_enabled("cpu")


@pytest.fixture(scope="module")
def untimed_outcome(images, tmp_path_factory):
    learner = image_learner(images, tmp_path_factory.mktemp("untimed"))
    learner.fit(2)
    return outcome(learner)


@pytest.mark.parametrize("discovered", [False, True])
def test_profile_around_fit_changes_nothing_and_keeps_the_loaders_apart(
    images, tmp_path, untimed_outcome, discovered
):
    learner = image_learner(images, tmp_path)
    with profile(*[learner] * (not discovered)) as recorder:
        learner.fit(2)
    assert outcome(learner) == untimed_outcome
    assert recorder.steps()["loader"].tolist() == (["train"] * 4 + ["valid"]) * 2
    assert counts(recorder, stage="optimizer") == {"Adam.step": 8}
    assert counts(recorder, stage="loss") == {"CrossEntropyLossFlat": 10}
    assert rows(recorder, name="Resize").groupby("loader", observed=True).size().tolist() == [32, 8]
    assert recorder.batches()["worker"].tolist() == [0, 1, 0, 1, 0] * 2


def test_validation_decoding_and_export_work_while_timed(images, tmp_path):
    learner = image_learner(images, tmp_path, workers=0)
    batch = learner.dls.valid.one_batch()
    decoded = learner.dls.decode(batch)
    with profile(learner):
        assert torch.equal(learner.dls.valid.one_batch()[0], batch[0])
        assert torch.equal(learner.dls.decode(batch)[0], decoded[0])
        learner.export()
        label = learner.predict(next(images.rglob("*.jpg")))[0]
    assert label in ("a", "b")
    assert b"timepatch._" not in (tmp_path / "export.pkl").read_bytes()


def test_one_method_of_a_fastai_dataset_is_tied_to_its_batches(images, tmp_path):
    loader = image_learner(images, tmp_path).dls.train
    with time_method(loader.dataset, "__getitem__") as recorder:
        list(loader)
    assert rows(recorder, stage="dataset").groupby("step").size().tolist() == [4] * 4
