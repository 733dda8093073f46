"""Wait for a device, in an experiment of our own. A recording never does."""

from __future__ import annotations

import torch


def synchronize(device: torch.device) -> None:
    backend = getattr(torch, device.type, None)
    if device.type == "mps":
        torch.mps.synchronize()
    elif backend is not None and hasattr(backend, "synchronize"):
        backend.synchronize(device)
