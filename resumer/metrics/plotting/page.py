"""The whole picture: a key, a grid of charts, and below them what each edit changed."""

import itertools
import math
from collections.abc import Iterator, Sequence

from resumer.metrics.plotting import axes, chart, svg
from resumer.metrics.plotting.chart import Chart, DrawnRun
from resumer.metrics.plotting.pens import GREY, Pens
from resumer.metrics.plotting.traces import Traces

_MARGIN = 12
_LINE = 20
_SAMPLE = 32  # the room for a pen's sample in the key
_GAP = 22


def draw(traces: Sequence[Traces], metrics: Sequence[str]) -> str:
    """An SVG document with one chart a metric. Some run must have logged each."""
    numbers = itertools.count(1)
    runs = [
        DrawnRun(run, Pens.of_run(index, len(traces)), {step: next(numbers) for step in run.edits})
        for index, run in enumerate(traces)
    ]
    columns = 2 if len(metrics) == 4 else min(len(metrics), 3)
    width = columns * chart.WIDTH
    key = [*_flowed(_names(runs, width), width), *_flowed(_meanings(runs, metrics), width)]
    charts = [
        svg.moved(place % columns * chart.WIDTH, 0, *one.draw(runs), class_="chart")
        for place, one in enumerate(_charts(traces, metrics))
    ]
    rows = [
        *((line, _LINE) for line in key),
        *(("".join(charts[i : i + columns]), chart.HEIGHT) for i in range(0, len(charts), columns)),
        *((line, _LINE) for line in _notes(runs, width)),
    ]
    *tops, bottom = itertools.accumulate((height for _, height in rows), initial=_MARGIN)
    stacked = (svg.moved(0, top, row) for top, (row, _) in zip(tops, rows, strict=True))
    return svg.document(width, bottom + _MARGIN, *stacked)


def _charts(runs: Sequence[Traces], metrics: Sequence[str]) -> list[Chart]:
    """They share their steps and their left edge, so that a step lies at the same place in each."""
    curves = {metric: [c for run in runs for c in run.curves.get(metric, {}).values()] for metric in metrics}
    ends = [end(curve) for logged in curves.values() for curve in logged for end in (min, max)]
    ends += [step for run in runs for step in (*run.resumes, *run.edits)]
    steps, values = axes.of_steps(min(ends), max(ends)), {}
    for metric, logged in curves.items():
        finite = list(filter(math.isfinite, itertools.chain(*(curve.values() for curve in logged))))
        values[metric] = axes.of_values(min(finite, default=0), max(finite, default=0))
    left = 2 * _MARGIN + max(svg.width(label) for axis in values.values() for label in axis.ticks.values())
    return [Chart(metric, steps, axis, left) for metric, axis in values.items()]


def _entry(sample: str, label: str) -> tuple[str, float]:
    """An entry of the key, and its width."""
    return sample + svg.text(label, _SAMPLE, 0), _SAMPLE + svg.width(label)


def _names(runs: Sequence[DrawnRun], width: float) -> Iterator[tuple[str, float]]:
    for run in runs:
        name = svg.shortened(run.traces.name, width - 2 * (_MARGIN + _SAMPLE))
        if len(runs) == 1:
            yield svg.text(name, 0, 0), svg.width(name)
        else:
            yield _entry(svg.path([[(0, 0), (24, 0)]], stroke=run.pens.train, stroke_width=6), name)


def _meanings(runs: Sequence[DrawnRun], metrics: Sequence[str]) -> Iterator[tuple[str, float]]:
    pens = runs[0].pens if len(runs) == 1 else Pens()
    splits = {split for run in runs for metric in metrics for split in run.traces.curves.get(metric, ())}
    if "train" in splits:
        yield _entry(pens.curve("train", [(0, 0), (24, 0)]), "training")
    if "validation" in splits:
        yield _entry(pens.curve("validation", [(3, 0), (21, 0)]), "validation")
    if any(run.traces.resumes for run in runs):
        yield _entry(pens.resume(22, -8, 8), "resumed")
    if any(run.edit_numbers for run in runs):
        yield _entry(pens.edit(22, -7, 7), "edited")


def _flowed(entries: Iterator[tuple[str, float]], width: float) -> Iterator[str]:
    """Centred lines, as many as the entries need."""
    line: list[str] = []
    used = 0.0
    for entry, room in entries:
        if line and used + room > width - 2 * _MARGIN:
            yield svg.moved((width - used + _GAP) / 2, _LINE / 2, *line)
            line, used = [], 0.0
        line.append(svg.moved(used, 0, entry))
        used += room + _GAP
    yield svg.moved((width - used + _GAP) / 2, _LINE / 2, *line)


def _notes(runs: Sequence[DrawnRun], width: float) -> Iterator[str]:
    left = _MARGIN + 24
    for run in runs:
        whose = f"{run.traces.name}, " if len(runs) > 1 else ""
        for step, number in run.edit_numbers.items():
            lines = svg.wrapped(f"{whose}step {step}: {run.traces.edits[step]}", width - left - 2 * _MARGIN)
            for index, line in enumerate(lines):
                badge = "" if index else run.pens.badge(number, _MARGIN + 8, _LINE / 2)
                yield badge + svg.text(line, left, _LINE / 2, fill=GREY, class_="note")
