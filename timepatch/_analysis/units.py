"""Numbers in the units and precision that a reader wants."""

from __future__ import annotations

from collections.abc import Sequence


def seconds(value: float) -> str:
    size = abs(value)
    if size == 0:
        return "0 s"
    if size < 0.9995e-3:
        return f"{figure(value * 1e6)} us"
    if size < 0.9995:
        return f"{figure(value * 1e3)} ms"
    if size < 120:
        return f"{figure(value)} s"
    return f"{figure(value / 60)} min" if size < 7200 else f"{figure(value / 3600)} h"


def figure(value: float) -> str:
    """About three digits, and never an exponent."""
    size = abs(value)
    return f"{value:,.{0 if size >= 99.95 else 1 if size >= 9.995 else 2}f}"


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def times(factor: float) -> str:
    return f"{factor:.{0 if factor >= 9.95 else 1 if factor >= 1.195 else 2}f}x"


def count(number: float, noun: str, plural: str | None = None) -> str:
    written = f"{number:,.0f}" if number == int(number) else f"{number:.1f}"
    return f"{written} {noun if number == 1 else plural or noun + 's'}"


def listed(items: Sequence[object], most: int = 5) -> str:
    """Such as "a, b and c", or "a, b and 7 more"."""
    words = [str(item) for item in items[:most]]
    if len(items) > most:
        words.append(f"{len(items) - most:,} more")
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
