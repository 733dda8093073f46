"""Draw the timeline of a short training run whose loader now and then falls behind.

python examples/timeline.py docs/images/timeline.png
"""

import itertools
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import timepatch


class RemoteImages(Dataset):
    """A sleep stands in for the network. One image takes far longer than the rest."""

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        time.sleep(0.25 if index == 100 else 0.003)
        return torch.randn(3, 64, 64), index % 10


def main(path):
    torch.set_num_threads(1)
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )
    optimizer = torch.optim.Adam(model.parameters())
    loss_fn = nn.CrossEntropyLoss()
    loader = DataLoader(RemoteImages(), batch_size=16, num_workers=2)

    with timepatch.profile(model, loader, optimizer, loss_fn) as run:
        for images, labels in itertools.islice(loader, 12):
            optimizer.zero_grad()
            loss_fn(model(images), labels).backward()
            optimizer.step()

    print(run)
    run.plot("timeline").figure.savefig(path, dpi=130)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "timeline.png")
