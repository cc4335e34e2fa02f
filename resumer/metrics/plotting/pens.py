"""How curves and marks look, on a chart and in the key alike. Points are in pixels, and a NaN is a gap."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from resumer.metrics.plotting import svg
from resumer.metrics.plotting.svg import Point

GREY = "#595959"
_COLOURS = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#bcbd22", "#17becf")
_MOST_DOTS = 40


@dataclass(frozen=True)
class Pens:
    """One run's colours, and the width of its lines."""

    train: str = GREY
    validation: str = GREY
    marks: str = GREY
    weight: float = 1.3

    @classmethod
    def of_run(cls, index: int, runs: int) -> "Pens":
        """Colour tells the runs apart, or the splits of an only run. Later runs are thinner, so equal curves show."""
        if runs == 1:
            return cls(_COLOURS[0], _COLOURS[1])
        colour = _COLOURS[index % len(_COLOURS)]
        return cls(colour, colour, colour, 3.3 - 2 * index / (runs - 1))

    def curve(self, split: str, points: Sequence[Point]) -> str:
        """Validation is heavier, and has dots. So has a point between two gaps, which would not show otherwise."""
        dotted = split == "validation"
        colour, width = (self.validation, self.weight + 0.8) if dotted else (_paler(self.train), self.weight)
        strokes = [list(stroke) for is_gap, stroke in groupby(points, lambda point: math.isnan(point[1])) if not is_gap]
        every = math.ceil(len(points) / _MOST_DOTS)
        dots = [point for stroke in strokes if dotted or len(stroke) == 1 for point in stroke[::every]]
        line = svg.path(strokes, class_=split, stroke=colour, stroke_width=width)
        return line + "".join(svg.element("circle", cx=x, cy=y, r=width + 0.6, fill=colour) for x, y in dots)

    def band(self, split: str, ranges: Sequence[Sequence[Point]], width: float) -> str:
        colour = self.train if split == "train" else self.validation
        return svg.path(ranges, class_="range", stroke=colour, stroke_width=width, stroke_opacity=0.3)

    def resume(self, x: float, top: float, bottom: float) -> str:
        return svg.path([[(x, top), (x, bottom)]], class_="resume", stroke=self.marks, stroke_dasharray="1.2 2.4")

    def edit(self, x: float, top: float, bottom: float) -> str:
        return svg.path([[(x, top), (x, bottom)]], class_="edit", stroke=self.marks, stroke_dasharray="5 2.5")

    def badge(self, number: int, x: float, y: float) -> str:
        ring = svg.element("circle", cx=x, cy=y, r=8, fill="white", stroke=self.marks)
        return ring + svg.text(str(number), x, y, "middle", size=10, fill=self.marks)


def _paler(colour: str) -> str:
    """A quarter of the way to white. Lines that shone through would mix to a colour that no run has."""
    return "#" + bytes((3 * channel + 255) // 4 for channel in bytes.fromhex(colour[1:])).hex()
