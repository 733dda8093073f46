"""Lightning, Transformers and fastai, with only some steps timed in detail."""

import lightning
import numpy as np
import pytest
import torch
import transformers
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader as FastaiLoader
from fastai.learner import Learner
from printed import in_full
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from timepatch._frameworks.lightning import Lightning
from timepatch._profile import profile_targets

STEPS = 32


class Samples(Dataset):
    def __init__(self, make, length=2 * STEPS):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make()


class Stream(IterableDataset):
    """Lightning reads one with no length a batch ahead."""

    def __iter__(self):
        yield from (torch.ones(4) for _ in range(2 * STEPS))


def assert_in_step(recorder, model, *inner):
    """Every training step has the model's call, and just the detailed ones have the others."""
    steps, calls = recorder._recording().steps, recorder.to_dataframe()
    assert steps["detailed"].notna().all()
    assert steps["memory"][steps["detailed"]].notna().all()
    steps = steps[steps["mode"] == "train"]
    calls, detailed = calls[calls["step"].isin(steps["step"])], {*steps["step"][steps["detailed"]]}
    assert len(steps) == STEPS
    assert 5 < len(detailed) < 12
    assert {*calls["step"][calls["name"] == model]} == {*steps["step"]}
    ran_in = np.searchsorted(steps["start"], calls["start"]) - 1
    # A batch that the loop itself loads ahead is also timed if that happens in a detailed step.
    # The second step is one until it gets its batch, which was loaded without detail.
    is_ahead = (steps["detailed"].to_numpy(bool)[ran_in] | (ran_in == 1)) & calls["worker"].isna()
    for name in inner:
        named = calls["name"] == name
        assert {*calls["step"][named]} == detailed | {*calls["step"][named & is_ahead]}, name
    assert "seen in detail" in in_full(recorder)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 1)

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def validation_step(self, batch):
        self.net(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def quiet_trainer(folder):
    quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    return lightning.Trainer(
        accelerator="cpu",
        default_root_dir=folder,
        max_epochs=1,
        num_sanity_val_steps=0,
        **dict.fromkeys(quiet, False),
    )


@pytest.mark.parametrize(
    ("dataset", "name"),
    [(Samples(lambda: torch.ones(4)), "Samples.__getitem__"), (Stream(), "Stream.__iter__")],
)
def test_lightning(every_fifth, tmp_path, dataset, name):
    trainer = quiet_trainer(tmp_path)
    valid = DataLoader(Samples(lambda: torch.ones(4), 8), 2)
    with profile_targets((), budget=0.01) as recorder:
        trainer.fit(Module(), DataLoader(dataset, 2), valid)
    assert_in_step(recorder, "Module.training_step", "Module.net", name)


def test_a_trainers_parts_are_not_looked_over_between_windows(every_fifth, tmp_path, monkeypatch):
    looks, look = [], Lightning._time_parts
    monkeypatch.setattr(Lightning, "_time_parts", lambda *args: looks.append(1) or look(*args))

    def looks_in(steps):
        looks.clear()
        with profile_targets((), budget=0.01, operators=False):
            quiet_trainer(tmp_path).fit(Module(), DataLoader(torch.ones(steps, 4)))
        return len(looks)

    assert looks_in(15) - looks_in(5) == 2


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 1)

    def forward(self, x):
        return {"loss": self.net(x).square().mean()}


@pytest.mark.parametrize(("accumulated", "workers"), [(1, 0), (4, 0), (4, 1)])
def test_transformers(every_fifth, tmp_path, accumulated, workers):
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=accumulated,
        dataloader_num_workers=workers,
        num_train_epochs=1,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    dataset = Samples(lambda: {"x": torch.ones(4)})
    trainer = transformers.Trainer(Regression(), arguments, train_dataset=dataset)
    with profile_targets([trainer], budget=0.01) as recorder:
        trainer.train()
    assert_in_step(recorder, "Regression", "Regression.net", "Samples.__getitem__")


@pytest.mark.parametrize("workers", [0, 2])
def test_fastai(every_fifth, tmp_path, workers):
    def loader(length):
        pairs = Samples(lambda: (torch.ones(4), torch.ones(1)), length)
        return FastaiLoader(pairs, bs=2, num_workers=workers)

    model = nn.Sequential(nn.Linear(4, 1))
    loaders = DataLoaders(loader(2 * STEPS), loader(8))
    learner = Learner(loaders, model, loss_func=nn.MSELoss(), path=tmp_path)
    with (
        profile_targets([learner], budget=0.01) as recorder,
        learner.no_logging(),
    ):
        learner.fit(1)
    assert_in_step(recorder, "Sequential", "Sequential.0", "DataLoader.create_item")
