"""Small real jobs whose rows refer to each other across many steps. Each calls `pause` often."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset

import timepatch


class Samples(Dataset):
    def __len__(self):
        return 36

    def __getitem__(self, index):
        return self.decode(index)

    def decode(self, index):
        return torch.full((2,), float(index))


class Stream(IterableDataset):
    def __iter__(self):
        for index in range(14):
            yield self.decode(index)
        self.decode(0)  # work after the last item

    def decode(self, index):
        return torch.full((2,), float(index))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), nn.Linear(2, 1)

    def forward(self, x):
        return self.head(checkpoint(self.body, x, use_reentrant=False))


def _train(pause, dataset=None, workers=0):
    model, dataset = Net(), dataset or Samples()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    loader = DataLoader(dataset, 3, num_workers=workers, persistent_workers=workers > 1)
    with timepatch.profile(model, loader, optimizer, operators=False) as run, run.span("all"):
        timepatch.time_method(dataset, "decode", recorder=run)
        for epoch in range(3):
            with run.span("epoch"):
                for number, x in enumerate(loader):
                    model(x).sum().backward()
                    pause(run)
                    optimizer.step()
                    if (epoch, number) == (1, 7):
                        break
            pause(run)
    return run


def spans_round_epochs(pause):
    return _train(pause)


def persistent_workers(pause):
    return _train(pause, workers=2)


def a_stream_in_a_worker(pause):
    return _train(pause, Stream(), workers=1)
