"""Time a ResNet-18 as it trains on JPEG files through a two-worker DataLoader.

python examples/resnet18.py [IMAGE_FOLDER]

The folder holds a subfolder of images for each class. With none, some are made up.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image
from torchvision import transforms

import timepatch

STEPS = 24


def write_images(folder, count):
    noise = np.random.default_rng(0)
    for number in range(count):
        path = folder / f"class{number % 4}" / f"{number}.jpg"
        path.parent.mkdir(exist_ok=True)
        patches = Image.fromarray(noise.integers(0, 256, (24, 32, 3), np.uint8))
        patches.resize((640, 480), Image.Resampling.BICUBIC).save(path, quality=90)


def make_job(folder):
    augment = transforms.Compose(
        [
            transforms.RandomResizedCrop(64),
            transforms.RandomHorizontalFlip(),
            transforms.ColorJitter(0.4, 0.4, 0.4, 0.1),
            transforms.ToTensor(),
        ]
    )
    dataset = torchvision.datasets.ImageFolder(folder, augment)
    loader = torch.utils.data.DataLoader(dataset, batch_size=16, shuffle=True, num_workers=2)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torchvision.models.resnet18(num_classes=len(dataset.classes)).to(device)
    return model, loader, torch.optim.SGD(model.parameters(), 0.01), torch.nn.CrossEntropyLoss()


def train(model, loader, optimizer, loss_fn):
    """An ordinary loop, which knows nothing of timepatch."""
    device = next(model.parameters()).device
    for step, (images, labels) in enumerate(loader, 1):
        optimizer.zero_grad()
        loss_fn(model(images.to(device)), labels.to(device)).backward()
        optimizer.step()
        if step == STEPS:
            break


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="an ImageFolder of your own")
    given = parser.parse_args().folder
    with tempfile.TemporaryDirectory() as scratch:
        if given is None:
            write_images(Path(scratch), 16 * (STEPS + 8))
        try:
            job = make_job(given or scratch)
        except OSError as error:
            parser.error(f"{given} needs a subfolder of images for each class: {error}")

        with timepatch.profile(*job) as recorder:
            train(*job)

    print(recorder.report())
    batches = recorder.batches()
    loaded, consumed = batches["samples"].sum(), batches.query("consumed")["samples"].sum()
    print(f"\nSamples: {loaded} loaded, {consumed} consumed, {loaded - consumed} left over.")


if __name__ == "__main__":
    main()
