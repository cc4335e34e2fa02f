"""The range of an axis, and round numbers to mark it with."""

import math
from dataclasses import dataclass

_MARGIN = 0.04  # of the range, at each end
_MOST_TICKS = 8
_LARGEST, _FINEST = 1e300, 1e-300  # beyond these, a range's own arithmetic would overflow


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: dict[float, str]

    def share(self, value: float) -> float:
        """How far along the axis a value lies, from 0 to 1."""
        return (min(max(value, self.low), self.high) - self.low) / (self.high - self.low)


def of_steps(first: int, last: int) -> Axis:
    margin = max(_MARGIN * (last - first), 0.5)
    low, high = first - margin, last + margin
    multiples, power = _round_numbers(low, high, finest_power=0)
    return Axis(low, high, {step: f"{step:,}" for step in (multiple * 10**power for multiple in multiples)})


def of_values(least: float, most: float) -> Axis:
    least, most = (min(max(value, -_LARGEST), _LARGEST) for value in (least, most))
    size = max(abs(least), abs(most))
    is_flat = most - least < max(1e-12 * size, _FINEST)
    margin = (0.1 * size if size > _FINEST else 1) if is_flat else _MARGIN * (most - least)
    low, high = least - margin, most + margin
    multiples, power = _round_numbers(low, high)
    values = [float(f"{multiple}e{power}") for multiple in multiples]
    digits = len(str(max(map(abs, multiples))))
    if -4 < digits + power <= 6:
        return Axis(low, high, {value: f"{value:,.{max(-power, 0)}f}" for value in values})
    return Axis(low, high, {value: f"{value:.{digits - 1}e}" if value else "0" for value in values})


def _round_numbers(low: float, high: float, finest_power: int = -400) -> tuple[range, int]:
    """The multiples of 1, 2 or 5 that, times a power of ten, mark the range; and that power."""
    power = max(math.floor(math.log10((high - low) / _MOST_TICKS)), finest_power)
    factor = next((factor for factor in (1, 2, 5) if factor * 10.0**power * _MOST_TICKS >= high - low), None)
    factor, power = (factor, power) if factor else (1, power + 1)
    gap = factor * 10.0**power
    return range(factor * math.ceil(low / gap), factor * math.floor(high / gap) + 1, factor), power
