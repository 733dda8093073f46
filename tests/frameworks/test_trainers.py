"""Real runs of Lightning, Transformers and Accelerate."""

import re

import accelerate
import datasets
import lightning
import planted
import pytest
import torch
import transformers
from planted import Net, Numbers, Pairs, Stream, counts, exactly, rows, sgd
from printed import in_full
from torch.utils.data import DataLoader

from timepatch import profile, time_batch


class SlowSGD(torch.optim.SGD):
    def step(self, closure=None):
        loss = super().step(closure)
        planted.spend(5)
        return loss


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net((1, 2), (4, 8))

    def training_step(self, batch):
        planted.spend(16)
        return self.net(batch).square().mean()

    def validation_step(self, batch):
        self.net(batch)

    def on_train_epoch_end(self):
        planted.spend(1000)

    def configure_optimizers(self):
        return SlowSGD(self.parameters(), lr=1e-4)


def lightning_trainer(folder, **options):
    quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    settings = dict.fromkeys(quiet, False) | {"num_sanity_val_steps": 0, "max_epochs": 2}
    return lightning.Trainer(accelerator="cpu", default_root_dir=folder, **settings | options)


@pytest.mark.parametrize("target", ["trainer", "nothing", "module"])
def test_lightning_gives_the_optimizer_only_its_own_time(fake, tmp_path, target):
    loaders = DataLoader(Numbers(6), 2), DataLoader(Numbers(2), 2)
    untimed, module, trainer = Module(), Module(), lightning_trainer(tmp_path)
    lightning_trainer(tmp_path).fit(untimed, *loaders)
    targets = {"trainer": [trainer], "nothing": [], "module": [module, *loaders]}[target]
    with profile(*targets) as recorder:
        trainer.fit(module, *loaders)
    assert torch.equal(module.net.first.weight, untimed.net.first.weight)
    steps = recorder.steps()
    assert steps["duration"].tolist() == exactly([36, 36, 36, 5] * 2)
    assert steps[["forward", "backward"]].iloc[1].tolist() == exactly([21, 10])
    assert rows(recorder, name="Module.net.second", stage="backward")["duration"].mean() == exactly(
        8
    )
    if target != "module":
        assert rows(recorder, stage="optimizer")["self_time"].tolist() == exactly([5] * 6)
        assert steps["loader"].tolist() == (["train"] * 3 + ["valid"]) * 2
        assert re.search(r"SlowSGD.step +optimizer +5.00 s", in_full(recorder))
        faster = recorder.what_if(scale={"SlowSGD.step": 0})
        assert faster.step_time == pytest.approx(31, rel=0.01)


def test_lightnings_read_ahead_batch_is_not_consumed(fake, tmp_path):
    trainer = lightning_trainer(tmp_path, max_steps=3, limit_val_batches=0)
    with profile(trainer) as recorder:
        trainer.fit(Module(), DataLoader(Stream(20), 2))
    assert recorder.batches()["step"].fillna(-1).tolist() == [0, 1, 2, -1]
    assert rows(recorder, name="Module.training_step", stage="forward")["batch"].tolist() == [
        0,
        1,
        2,
    ]


@pytest.mark.parametrize(
    ("target", "workers"), [("prepared", 0), ("prepared", 2), ("original", 0), ("nothing", 2)]
)
def test_accelerates_read_ahead_batch_is_not_consumed(fake, workers, target):
    original, model = DataLoader(Numbers(8), 2, num_workers=workers), Net()
    loader = accelerate.Accelerator(cpu=True).prepare(original)
    targets = {"prepared": [loader, model], "original": [original, model], "nothing": []}[target]
    with profile(*targets) as recorder:
        planted.train(model, loader)
        planted.train(model, loader, stop_after=2)
        planted.spend(100)
    batches = recorder.batches()
    assert batches["step"].fillna(-1).tolist()[:7] == [0, 1, 2, 3, 4, 5, -1]
    assert rows(recorder, name="Net", stage="forward")["batch"].tolist() == [0, 1, 2, 3, 0, 1]
    loaded = rows(recorder, stage="dataset", consumed=True)
    assert (loaded["sample_index"] // 2 == loaded["batch"]).all()
    assert len(loaded) == 12
    assert len(rows(recorder, stage="wait")) == 6
    assert recorder.steps()["other"].max() < 1


def test_a_prepared_optimizer_and_loader_work_with_profile_and_time_batch():
    model = Net()
    parts = accelerate.Accelerator(cpu=True).prepare(model, DataLoader(Pairs(4), 2), sgd(model))
    timings = time_batch(
        model, parts[1], loss_fn=torch.nn.MSELoss(), optimizer=parts[2], num_batch=2
    )
    assert parts[1].iteration == 0
    with profile(*parts) as recorder:
        planted.train(*parts)
    for timed in (timings, recorder):
        assert counts(timed, stage="optimizer") == {"SGD.step": 2}
        assert counts(timed, stage="dataset") == {"Pairs.__getitem__": 4}


def test_batches_that_accelerate_skips_are_not_consumed():
    loader = accelerate.data_loader.DataLoaderShard(Numbers(8), batch_size=2, skip_batches=2)
    with profile(loader) as recorder:
        assert len(list(loader)) == 2
    assert recorder.batches()["consumed"].tolist() == [False, False, True, True]


def small_gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=32, n_positions=8, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def add_labels(batch):
    return batch | {"labels": batch["input_ids"]}


def test_a_transformers_trainer_with_a_datasets_dataset(tmp_path):
    def make_trainer():
        tokens = datasets.Dataset.from_dict({"input_ids": [[n, n + 1, n + 2] for n in range(12)]})
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=4,
            num_train_epochs=2,
            dataloader_num_workers=1,
            dataloader_pin_memory=False,
            save_strategy="epoch",
            disable_tqdm=True,
            use_cpu=True,
        )
        data = tokens.with_transform(add_labels)
        return transformers.Trainer(small_gpt2(), arguments, train_dataset=data)

    untimed = make_trainer()
    untimed.train()
    trainer = make_trainer()
    fingerprint = datasets.fingerprint.Hasher.hash(add_labels)
    with profile(trainer) as recorder:
        trainer.train()
        assert datasets.fingerprint.Hasher.hash(add_labels) == fingerprint
    for ours, theirs in zip(trainer.model.parameters(), untimed.model.parameters(), strict=True):
        assert torch.equal(ours, theirs)
    assert recorder.batches()["step"].tolist() == list(range(6))
    calls = recorder.summary().set_index(["stage", "name"])["calls"]
    for key in [
        ("dataset", "Dataset.__getitems__"),
        ("transform", "add_labels"),
        ("forward", "GPT2LMHeadModel.transformer.h.1.attn"),
        ("backward", "GPT2LMHeadModel.transformer.h.1.attn"),
        ("loss", "cross_entropy"),
        ("optimizer", "AdamW.step"),
    ]:
        assert calls[key] == 6
    assert sum(counts(recorder, stage="collate").values()) == 6


@pytest.mark.parametrize("window", [{}, {"skip": 1, "steps": 5}])
def test_each_batch_that_transformers_accumulates_is_a_step(tmp_path, window):
    data = [add_labels({"input_ids": [number, 1]}) for number in range(10)]
    quiet = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    arguments = transformers.TrainingArguments(tmp_path, num_train_epochs=2, **quiet, **sizes)
    trainer = transformers.Trainer(small_gpt2(), arguments, train_dataset=data)
    with profile(trainer, depth=0, **window) as recorder:
        trainer.train()
    steps = range(1, 6) if window else range(10)
    forward = rows(recorder, stage="forward")[["step", "batch"]].to_numpy().tolist()
    assert forward == [[step, step % 5] for step in steps]
    assert rows(recorder, stage="wait")["step"].dropna().tolist() == list(steps)
    assert (recorder._recording().steps["overhead"] >= 0).all()  # or the saved file is refused
    assert rows(recorder, stage="optimizer")["batch"].tolist() == [2, 4, 2, 4][: 2 if window else 4]


class UNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        nn = torch.nn
        self.down = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True))
        self.bottom = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(4, 8, 3, padding=1), nn.Dropout2d())
        self.up, self.head = nn.ConvTranspose2d(8, 4, 2, 2), nn.Conv2d(8, 2, 1)

    def forward(self, x):
        skip = self.down(x)
        return self.head(torch.cat([skip, self.up(self.bottom(skip))], 1))


@pytest.mark.parametrize("name", ["resnet", "unet", "gpt2"])
def test_real_models_train_to_identical_weights(name):
    from torchvision.models.resnet import BasicBlock, ResNet

    def resnet():
        return ResNet(BasicBlock, [2, 1, 1, 1], num_classes=4)

    def run():
        torch.manual_seed(0)
        model = {"resnet": resnet, "unet": UNet, "gpt2": small_gpt2}[name]()
        data = torch.randint(32, (12, 8)) if name == "gpt2" else torch.randn(12, 3, 32, 32)
        optimizer = sgd(model)
        for batch in DataLoader(data, 4, shuffle=True):
            loss = (
                model(batch, labels=batch).loss if name == "gpt2" else model(batch).square().mean()
            )
            loss.backward()
            optimizer.step()
        return [tensor.numpy().tobytes() for tensor in model.state_dict().values()]

    expected = run()
    with profile() as recorder:
        assert run() == expected
    steps, calls = recorder.steps(), rows(recorder)
    parts = steps.loc[:, "sampler":"other"]
    assert parts.sum(axis=1).tolist() == pytest.approx(steps["duration"].tolist())
    assert (parts.fillna(0) >= 0).all().all()
    own = calls.groupby("step")["self_time"].sum() + steps["other"].to_numpy()
    assert own.tolist() == pytest.approx(steps["duration"].tolist())
    forward, backward = (set(counts(recorder, stage=stage)) for stage in ("forward", "backward"))
    assert forward == backward - {"torch.autograd.backward", "cross_entropy"}
