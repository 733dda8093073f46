"""What a rule has to say about a loop."""

from __future__ import annotations

from dataclasses import dataclass

from timepatch._analysis import units


@dataclass(frozen=True)
class Finding:
    """`code` is stable. `name` is the layer, transform, call or loader at fault."""

    code: str
    name: str
    message: str  # the evidence, then what to try
    saving: float | None  # the predicted share of the time that the fix would save

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


@dataclass(frozen=True)
class Lead:
    """A finding, with the short sentences that it offers the verdict."""

    finding: Finding
    remedy: str | None  # said if this finding saves the most
    headline: str | None = None  # said if it explains the most
    explains: float = 0.0  # this share of the step


def gain(saving: float) -> str:
    """Completes "... would"."""
    if saving < 0.02:
        return "gain nothing" if saving <= 0.005 else "gain almost nothing"
    if saving > 0.999:
        return "leave almost nothing of a step"
    return f"make steps {units.times(1 / (1 - saving))} faster"
