"""A curve with more points than a chart has pixels, summed up column by column."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import NamedTuple


class Column(NamedTuple):
    """Of its finite values; all NaN if it has none."""

    step: float
    mean: float
    least: float
    most: float


def columns(curve: Mapping[int, float], width: float) -> Iterator[Column]:
    """Those stretches of `width` steps that hold a point, each placed at its middle."""
    steps, start = sorted(curve), 0
    while start < len(steps):
        number = steps[start] // width
        end = bisect_left(steps, (number + 1) * width, start + 1)
        values = list(filter(math.isfinite, map(curve.__getitem__, steps[start:end]))) or [math.nan]
        yield Column((number + 0.5) * width, sum(values) / len(values), min(values), max(values))
        start = end
