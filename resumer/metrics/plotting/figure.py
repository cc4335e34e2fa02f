"""The picture: a legend, one chart for each metric, and below them what each edit changed. Sizes are in points."""

import io
import itertools
import logging
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from resumer.metrics.plotting import labels
from resumer.runfolder.curve_files import SPLITS
from resumer.runfolder.overview import LoggedCurves

_WIDTH, _HEIGHT, _LINE, _MARGIN = 360, 230, 15, 8  # of a chart; of a line of text; around the picture
_TITLE_SIZE = 11
_COLUMNS = 300
_MOST_DOTS = 40
_LARGEST = 1e300  # beyond this, matplotlib's arithmetic on an axis overflows
_GREY = "#595959"
_COLOURS = ("C0", "C1", "C2", "C3", "C4", "C5", "C6", "C8", "C9")  # C7 is grey, like the legend's samples
_DASHES: dict[str, Any] = {"resumed": (0, (1.2, 2.4)), "edited": (0, (5, 2.5))}
_SETTINGS = {
    "font.size": labels.SIZE,
    "text.parse_math": False,  # a $ in a name is a $
    "svg.fonttype": "none",
    "savefig.dpi": 150,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 6),
    "axes.axisbelow": True,
    "legend.frameon": False,
    "legend.borderpad": 0,
    "legend.borderaxespad": 0,
}


@dataclass(frozen=True)
class _Style:
    """One run's colours, and the width of its lines."""

    train: str = _GREY
    validation: str = _GREY
    marks: str = _GREY
    weight: float = 1.0

    @classmethod
    def of_run(cls, index: int, runs: int) -> "_Style":
        """Colour tells the runs apart, or the splits of a single run. Later runs are thinner, so equal curves show."""
        if runs == 1:
            return cls(_COLOURS[0], _COLOURS[1])
        colour = _COLOURS[index % len(_COLOURS)]
        return cls(colour, colour, colour, 2.4 - 1.5 * index / (runs - 1))

    def curve(self, split: str) -> dict[str, Any]:
        if split == "validation":
            return {"color": self.validation, "lw": self.weight + 0.6, "ms": 2 * self.weight + 2, "zorder": 3}
        # Paler, but opaque: lines that show through each other mix to a colour that no run has.
        paler = to_hex(tuple(0.75 * np.array(to_rgb(self.train)) + 0.25))
        return {"color": paler, "lw": self.weight, "ms": 2 * self.weight + 1}

    def badge(self) -> dict[str, Any]:
        ring = {"boxstyle": "circle,pad=0.25", "facecolor": "white", "edgecolor": self.marks, "linewidth": 0.8}
        return {"color": self.marks, "size": 7, "ha": "center", "va": "center", "bbox": ring, "zorder": 4}


@dataclass(frozen=True)
class _Run:
    logged: LoggedCurves
    style: _Style
    edit_numbers: Mapping[int, int]
    """By step. The count goes on through all the runs of a picture."""


def render(runs: Sequence[LoggedCurves], metrics: Sequence[str], kind: str) -> tuple[bytes, str]:
    """A picture file of this kind, and the characters that it shows as boxes. Some run must have logged each metric."""
    logging.getLogger("matplotlib.font_manager").setLevel(logging.ERROR)  # it reports every weight that a font lacks
    file = io.BytesIO()
    with matplotlib.style.context(["default", _SETTINGS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        texts = [*metrics, *(text for run in runs for text in (run.name, *run.edits.values()))]
        matplotlib.rcParams["font.family"], missing = labels.fonts_for("".join(texts))
        _figure(runs, metrics).savefig(file, format=kind)
    return file.getvalue(), "" if kind == "svg" else missing  # an SVG is drawn with its viewer's fonts


def _figure(logged: Sequence[LoggedCurves], metrics: Sequence[str]) -> Figure:
    numbers = itertools.count(1)
    runs = [
        _Run(run, _Style.of_run(index, len(logged)), {step: next(numbers) for step in run.edits})
        for index, run in enumerate(logged)
    ]
    columns = 2 if len(metrics) == 4 else min(len(metrics), 3)
    rows, width = math.ceil(len(metrics) / columns), columns * _WIDTH
    legend, notes = [*_name_rows(runs, width), _samples(runs, metrics)], _notes(runs, width)
    top, bottom = _MARGIN + _LINE * len(legend), _MARGIN + _LINE * len(notes)
    height = top + rows * _HEIGHT + bottom

    figure = Figure(figsize=(width / 72, height / 72))
    charts_area = (0, bottom / height, 1, rows * _HEIGHT / height)
    figure.set_layout_engine("constrained", rect=charts_area, w_pad=_MARGIN / 72, h_pad=_MARGIN / 108)
    steps = _step_range(logged, metrics)
    for place, metric in enumerate(metrics, 1):
        _chart(figure.add_subplot(rows, columns, place, xlim=steps), metric, runs)
    for row, entries in enumerate(legend):
        anchor, names = (0.5, 1 - (_MARGIN + _LINE * row) / height), [str(line.get_label()) for line in entries]
        room = {"handlelength": 0, "handletextpad": 0} if len(runs) == 1 and row == 0 else {}
        figure.legend(entries, names, loc="upper center", bbox_to_anchor=anchor, ncols=len(entries), **room)
    for row, (style, number, text) in enumerate(notes):
        y = (bottom - _LINE * (row + 0.5)) / height
        figure.text(4 * _MARGIN / width, y, text, color=_GREY, va="center", label="note")
        if number:
            figure.text(2 * _MARGIN / width, y, str(number), **style.badge())
    return figure


def _step_range(runs: Sequence[LoggedCurves], metrics: Sequence[str]) -> tuple[float, float]:
    """The same for all charts, so that a step lies at the same place in each."""
    curves = [curve for run in runs for metric in metrics for curve in run.curves.get(metric, {}).values()]
    steps = [end(curve) for curve in curves for end in (min, max)]
    steps += [step for run in runs for step in (*run.resumes, *run.edits)]
    margin = max(0.04 * (max(steps) - min(steps)), 0.5)
    return min(steps) - margin, max(steps) + margin


def _chart(axes: Axes, metric: str, runs: Sequence[_Run]) -> None:
    axes.set_title(labels.shortened(metric, 0.75 * _WIDTH, _TITLE_SIZE), size=_TITLE_SIZE)
    axes.set_xlabel("step")
    bins = 8 if axes.get_xlim()[1] < 1e5 else 5  # longer labels need more room
    axes.xaxis.set_major_locator(MaxNLocator(bins, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter(lambda step, _: f"{round(step):,}")
    axes.grid(axis="y", color="#ebebeb")  # vertical lines are resumes and edits
    full_height = axes.get_xaxis_transform()
    for run in runs:
        if metric not in run.logged.curves:
            continue
        for split, curve in run.logged.curves[metric].items():
            _curve(axes, split, curve, run.style)
        for mark, steps in (("resumed", run.logged.resumes), ("edited", list(run.edit_numbers))):
            look: dict[str, Any] = {"colors": run.style.marks, "linestyles": [_DASHES[mark]], "lw": 0.8, "zorder": 1}
            if steps:
                axes.vlines(steps, 0, 1, transform=full_height, label=mark, **look)
        for step, number in run.edit_numbers.items():  # at changing heights, as edits may lie close together
            axes.text(step, 0.78 - 0.085 * ((number - 1) % 7), str(number), transform=full_height, **run.style.badge())


def _curve(axes: Axes, split: str, curve: Mapping[int, float], style: _Style) -> None:
    """A long curve is drawn as its columns' means over a band of their ranges, so that no spike is lost."""
    steps, values = np.array(sorted(curve.items()), float).T
    values = np.where(np.isfinite(values), values.clip(-_LARGEST, _LARGEST), np.nan)
    look = style.curve(split)
    if len(steps) > _COLUMNS:
        low, high = axes.get_xlim()
        steps, values, least, most = _columns(steps, values, (high - low) / _COLUMNS)
        axes.fill_between(steps, least, most, step="mid", color=look["color"], alpha=0.3, lw=0, label="range")
    # Validation has dots. So has a point between two gaps, which would not show otherwise.
    finite = np.pad(np.isfinite(values), 1)
    dots = finite[1:-1] & ~finite[:-2] & ~finite[2:]
    if split == "validation":
        dots[:: math.ceil(len(steps) / _MOST_DOTS)] = True
    axes.plot(steps, values, marker="o", markevery=dots.tolist(), mew=0, label=split, **look)


def _columns(steps: np.ndarray, values: np.ndarray, width: float) -> tuple[np.ndarray, ...]:
    """For each stretch of `width` steps that holds a point: its middle, and its mean, least and greatest value."""
    numbers, starts, column = np.unique(steps // width, return_index=True, return_inverse=True)
    finite = np.isfinite(values)
    with np.errstate(invalid="ignore"):  # a column without a finite value is a gap
        means = np.bincount(column, np.where(finite, values, 0)) / np.bincount(column, finite)
    return (numbers + 0.5) * width, means, np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)


def _name_rows(runs: Sequence[_Run], width: float) -> list[list[Line2D]]:
    """The runs' names with their colours, in as many rows as they need."""
    rows: list[list[Line2D]] = []
    left, sample = 0.0, 5 * labels.SIZE
    for run in runs:
        name = labels.shortened(run.logged.name, width - 2 * _MARGIN - sample)
        if (needed := sample + labels.width(name)) > left:
            rows.append([])
            left = width - 2 * _MARGIN
        rows[-1].append(Line2D([], [], color=run.style.train, lw=4 if len(runs) > 1 else 0, label=name))
        left -= needed
    return rows


def _samples(runs: Sequence[_Run], metrics: Sequence[str]) -> list[Line2D]:
    """What each kind of line means."""
    style = runs[0].style if len(runs) == 1 else _Style()
    splits = {split for run in runs for metric in metrics for split in run.logged.curves.get(metric, ())}
    looks: dict[str, Any] = {"train": {"label": "training"}, "validation": {"label": "validation", "marker": "o"}}
    samples = [Line2D([], [], **looks[split], **style.curve(split)) for split in SPLITS if split in splits]
    if any(run.logged.resumes for run in runs):
        samples.append(Line2D([], [], color=_GREY, lw=0.8, linestyle=_DASHES["resumed"], label="resumed"))
    if any(run.edit_numbers for run in runs):
        samples.append(Line2D([], [], color=_GREY, lw=0.8, linestyle=_DASHES["edited"], label="edited"))
    return samples


def _notes(runs: Sequence[_Run], width: float) -> list[tuple[_Style, int | None, str]]:
    """The lines that say what each edit changed. An edit's first line has its number."""
    notes: list[tuple[_Style, int | None, str]] = []
    for run in runs:
        whose = f"{run.logged.name}, " if len(runs) > 1 else ""
        for step, number in run.edit_numbers.items():
            first, *rest = labels.wrapped(f"{whose}step {step}: {run.logged.edits[step]}", width - 6 * _MARGIN)
            notes += [(run.style, number, first), *((run.style, None, line) for line in rest)]
    return notes
