"""Amounts in three digits."""

from __future__ import annotations

import math


def short(amount: float, unit: str = "") -> str:
    """Return 4.66M for 4,658,000, or 4.66 MB with the unit B. The prefixes are decimal."""
    rounded = float(f"{amount:.3g}")
    power = min(int(math.log10(rounded)) // 3, 4) if rounded >= 1 else 0
    return f"{rounded / 1000**power:g}{' ' if unit else ''}{['', 'k', 'M', 'G', 'T'][power]}{unit}"


def power_of_two(scale: float) -> str:
    return f"2^{round(math.log2(scale))}"
