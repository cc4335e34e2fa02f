"""One metric's chart: its axes, every run's training and validation, and the resumes and edits."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from resumer.metrics.plotting import svg, thinning
from resumer.metrics.plotting.axes import Axis
from resumer.metrics.plotting.pens import Pens
from resumer.metrics.plotting.traces import Traces
from resumer.runfolder.curve_files import SPLITS

WIDTH, HEIGHT = 500, 320
_TOP, _BOTTOM, _RIGHT = 32, HEIGHT - 46, WIDTH - 24
_TICK = 4
_COLUMNS = 300


@dataclass(frozen=True)
class DrawnRun:
    traces: Traces
    pens: Pens
    edit_numbers: Mapping[int, int]
    """By step. They run on through all the runs of a picture."""


@dataclass(frozen=True)
class Chart:
    metric: str
    steps: Axis
    values: Axis
    left: float
    """The room for the values' labels."""

    def draw(self, runs: Sequence[DrawnRun]) -> Iterator[str]:
        """From the back to the front."""
        runs = [run for run in runs if self.metric in run.traces.curves]
        yield from self._frame()
        for run in runs:
            resumes = {round(self._x(step)): self._x(step) for step in run.traces.resumes}  # one a pixel
            yield from (run.pens.resume(x, _TOP, _BOTTOM) for x in resumes.values())
            yield from (run.pens.edit(self._x(step), _TOP, _BOTTOM) for step in run.edit_numbers)
        for split in SPLITS:
            for run in runs:
                if logged := run.traces.curves[self.metric].get(split):
                    yield from self._curve(run.pens, split, logged)
        for run in runs:
            for step, number in run.edit_numbers.items():  # at changing heights, as edits may lie close
                yield run.pens.badge(number, self._x(step), _TOP + 60 + 19 * ((number - 1) % 7))

    def _curve(self, pens: Pens, split: str, logged: Mapping[int, float]) -> Iterator[str]:
        """A long one is its columns' means over a band of their ranges, so that no spike is lost."""
        points: Iterable[tuple[float, float]] = logged.items()
        if len(logged) > _COLUMNS:
            columns = list(thinning.columns(logged, (self.steps.high - self.steps.low) / _COLUMNS))
            points = [(column.step, column.mean) for column in columns]
            spread = [column for column in columns if column.least < column.most]
            ranges = [[(self._x(c.step), self._y(c.least)), (self._x(c.step), self._y(c.most))] for c in spread]
            yield pens.band(split, ranges, (_RIGHT - self.left) / _COLUMNS)
        yield pens.curve(split, [(self._x(step), self._y(value)) for step, value in points])

    def _x(self, step: float) -> float:
        return self.left + self.steps.share(step) * (_RIGHT - self.left)

    def _y(self, value: float) -> float:
        return _BOTTOM - self.values.share(value) * (_BOTTOM - _TOP) if math.isfinite(value) else math.nan

    def _frame(self) -> Iterator[str]:
        left, middle = self.left, (self.left + _RIGHT) / 2
        xs = {self._x(step): label for step, label in self.steps.ticks.items()}
        ys = {self._y(value): label for value, label in self.values.ticks.items()}
        yield svg.path(([(left, y), (_RIGHT, y)] for y in ys), stroke="#ebebeb")  # upright lines are resumes and edits
        ticks = [[(x, _BOTTOM), (x, _BOTTOM + _TICK)] for x in xs] + [[(left - _TICK, y), (left, y)] for y in ys]
        yield svg.path([[(left, _TOP), (left, _BOTTOM), (_RIGHT, _BOTTOM)], *ticks], stroke="black")
        every = 1 if sum(svg.width(label) + 16 for label in xs.values()) < _RIGHT - left else 2
        yield from (svg.text(xs[x], x, _BOTTOM + 14, "middle", class_="step") for x in list(xs)[::every])
        yield from (svg.text(label, left - 2 * _TICK, y, "end", class_="value") for y, label in ys.items())
        yield svg.text("step", middle, _BOTTOM + 32, "middle")
        yield svg.text(svg.shortened(self.metric, _RIGHT - left, 14), middle, _TOP - 14, "middle", 14, class_="title")
