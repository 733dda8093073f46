"""Callbacks, loggers, checkpoints and collators of the trainers get rows of their own."""

import functools
import pickle
import sys

import lightning
import pandas as pd
import planted
import pytest
import torch
import torchmetrics
import transformers
from fastai.callback.core import Callback
from fastai.tabular.all import TabularDataLoaders, tabular_learner
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.model_helpers import is_overridden
from planted import Net, Numbers, counts, exactly, rows, sgd
from torch.utils.data import DataLoader

from timepatch import profile, time_batch
from timepatch._capture.lines import settrace


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.mean = Net(), torchmetrics.MeanMetric()

    def training_step(self, batch):
        loss = self.net(batch).square().mean()
        self.log("mean", self.mean(loss))
        return loss

    def on_after_backward(self):
        planted.spend(1)

    def configure_optimizers(self):
        optimizer = sgd(self)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Diary(Logger):
    name, version = "diary", 0

    def log_metrics(self, metrics, step=None):
        planted.spend(4)

    def log_hyperparams(self, params):
        pass


class Scores(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        planted.spend(2)
        trainer.logger.log_metrics({})


def fit(folder, *callbacks, module=None):
    torch.manual_seed(0)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=Diary(),
        callbacks=[*callbacks, ModelCheckpoint(folder, "last", enable_version_counter=False)],
        gradient_clip_val=1.0,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module or Module(), DataLoader(Numbers(6), 2))
    return (folder / "last.ckpt").read_bytes()


def test_lightnings_callbacks_loggers_and_chores(fake, tmp_path):
    with profile() as recorder:
        fit(tmp_path, Scores(), LambdaCallback(on_train_batch_start=lambda *_: planted.spend(8)))
    callback = rows(recorder, name="Scores.on_train_batch_end", stage="callback")
    assert callback["duration"].tolist() == exactly([6] * 3)
    assert callback["self_time"].tolist() == exactly([2] * 3)
    assert recorder.steps()["callback"].tolist() == exactly([15] * 3)
    called = counts(recorder, stage="callback")
    assert [name for name in called if name.startswith("Scores")] == ["Scores.on_train_batch_end"]
    assert {name for name in called if name.startswith("Module")} == {
        "Module.log",
        "Module.on_after_backward",
    }
    assert called["Diary.log_metrics"] == 3
    chores = counts(recorder, stage="call")
    for name in ("SGD.zero_grad", "StepLR.step", "gradient clipping", "Module.mean"):
        assert chores[name] == 3
    assert rows(recorder, name="Lightning's loop")["step"].tolist() == [0, 1, 2]
    assert counts(recorder, stage="checkpoint")["Trainer.save_checkpoint"] == 1


def test_lightning_sees_and_saves_what_it_would_untimed(fake, tmp_path):
    def observed(*parts):
        hooks = [name for name in vars(lightning.Callback) if name.startswith("on_")]
        overridden = [
            name
            for part in parts
            for name in hooks
            if hasattr(part, name) and is_overridden(name, part)
        ]
        return overridden, pickle.dumps(parts[0])

    parts = Scores(), LambdaCallback(on_train_start=lambda *_: None), Module()
    expected, checkpoint = observed(*parts), fit(tmp_path, Scores())
    with profile():
        assert fit(tmp_path, Scores()) == checkpoint
        fit(tmp_path, *parts[:2], module=parts[2])
        del parts[0].log, parts[0].log_dict  # Lightning's own additions
        assert observed(*parts) == expected


def test_a_second_trainer_joins_the_rows_of_the_first(fake, tmp_path):
    with profile() as recorder:
        fit(tmp_path, Scores()), fit(tmp_path, Scores())
    assert counts(recorder)["Scores.on_train_batch_end"] == 6


def test_a_trainer_that_is_no_target_is_left_alone(fake, tmp_path):
    with profile(Net()) as recorder:
        fit(tmp_path, Scores())
    assert counts(recorder, stage="callback") == {}


class Watch(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_save = state.global_step == 2


def stack(samples, copies=1):
    words = torch.tensor([sample["input_ids"] * copies for sample in samples])
    return {"input_ids": words, "labels": words}


class Stacker:
    def __call__(self, samples):
        return stack(samples)


@pytest.mark.parametrize(
    ("collator", "name", "workers"),
    [(functools.partial(stack, copies=2), "stack", 0), (Stacker(), "Stacker", 1)],
)
def test_transformers_callbacks_checkpoints_and_collator(tmp_path, collator, name, workers):
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1, **ends)
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=2,
        num_train_epochs=1,
        dataloader_num_workers=workers,
        save_strategy="no",
        use_cpu=True,
    )
    data = [{"input_ids": [number, 1], "unused": 0} for number in range(6)]
    model = transformers.GPT2LMHeadModel(config)
    trainer = transformers.Trainer(model, arguments, collator, data, callbacks=[Watch()])
    with profile(trainer) as recorder:
        trainer.train()
    called = counts(recorder, stage="callback")
    assert {name: n for name, n in called.items() if "Watch" in name} == {"Watch.on_step_end": 3}
    assert called["ProgressCallback.on_step_end"] == 3
    assert rows(recorder, name="saving a checkpoint", stage="checkpoint")["step"].tolist() == [1]
    assert counts(recorder, stage="collate") == {name: 3}
    assert counts(recorder, stage="call")["gradient clipping"] == 3


class Doubler(Callback):
    def before_batch(self):
        self.learn.xb = (self.xb[0], self.xb[1] * 2)
        planted.spend(0.001)


class Last(Callback):
    order = 1000

    def after_batch(self):
        planted.spend(0.002)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="lines need Python 3.11")
def test_the_line_of_a_fastai_callback_that_runs_after_many_others_is_seen(fake, tmp_path):
    table = pd.DataFrame({"x": [float(n) for n in range(20)], "y": pd.Categorical([0, 1] * 10)})
    loaders = TabularDataLoaders.from_df(table, cont_names=["x"], y_names="y", bs=4, path=tmp_path)
    learn = tabular_learner(loaders, layers=[2], cbs=[Callback(), Callback(), Last()])
    with profile(learn) as recorder, learn.no_bar(), learn.no_logging():
        learn.fit(2)
    assert "Last.after_batch" in set(recorder.lines()["inside"].dropna())


def test_fastais_callbacks_and_checkpoints(tmp_path):
    table = pd.DataFrame({"x": [float(n) for n in range(20)], "y": pd.Categorical([0, 1] * 10)})
    loaders = TabularDataLoaders.from_df(table, cont_names=["x"], y_names="y", bs=4, path=tmp_path)
    learn = tabular_learner(loaders, layers=[2], cbs=[Doubler(), Callback(after_step=id)])
    with profile(learn) as recorder, learn.no_bar(), learn.no_logging():
        learn.fit(1)
        called = counts(recorder, stage="callback")
        learn.save("weights")
        assert not any("Doubler" in key for key in time_batch(learn).environment["not_measured"])
    assert {name: n for name, n in called.items() if "Doubler" in name} == {
        "Doubler.before_batch": 5
    }
    assert called["Callback.after_step"] == 4
    assert called["Recorder.after_batch"] == 5
    assert counts(recorder, stage="checkpoint")["TabularLearner.save"] == 1


class SlowLogger(lightning.pytorch.loggers.CSVLogger):
    def log_metrics(self, *_, **__):
        planted.spend(0.02)


class Logs(lightning.Callback):
    def __init__(self, every=1):
        self.every = every

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step % self.every == 0:
            trainer.logger.log_metrics({}, 0)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="lines need Python 3.11")
def test_a_stall_in_a_logger_is_never_blamed_on_the_line_that_starts_the_trainer(
    fake, tmp_path, monkeypatch
):
    monkeypatch.setattr(settrace, "_DEEP_SHARE", 0.0)
    monkeypatch.setattr(settrace, "_FIRST_DEEP_STEPS", 1)
    model = BoringModel()
    model.layer.register_forward_hook(lambda *_: fake.sleep(0.002))
    trainer = lightning.Trainer(
        max_epochs=1,
        accelerator="cpu",
        logger=SlowLogger(tmp_path),
        callbacks=[Logs(every=5)],
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    with profile() as recorder:
        trainer.fit(model, torch.utils.data.DataLoader(torch.ones(40, 32)))
    (found,) = (one for one in recorder.report().findings if one.code == "periodic_stall")
    assert "trainer.fit" not in found.message


@pytest.mark.skipif(sys.version_info < (3, 11), reason="lines need Python 3.11")
def test_a_callbacks_line_is_blamed_though_few_steps_are_followed(fake, tmp_path, monkeypatch):
    monkeypatch.setattr(settrace, "_DEEP_SHARE", 0.0)
    monkeypatch.setattr(settrace, "_FIRST_DEEP_STEPS", 8)  # past any warm-up
    trainer = lightning.Trainer(
        max_epochs=1,
        accelerator="cpu",
        logger=SlowLogger(tmp_path),
        callbacks=[Logs()],
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    with profile() as recorder:
        trainer.fit(BoringModel(), torch.utils.data.DataLoader(torch.ones(40, 32)))
    (found,) = (one for one in recorder.report().findings if one.code == "slow_line")
    assert found.evidence["time"] >= 0.015
