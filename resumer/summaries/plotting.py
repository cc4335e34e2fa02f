"""Draws runs: one chart a metric, with training and validation together."""

import math
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from resumer.summaries import fonts
from resumer.summaries.traces import Traces

FORMATS = sorted(FigureCanvasBase.get_supported_filetypes().keys() & {"png", "svg", "pdf", "jpg", "jpeg", "webp"})

_CHART = (5.2, 3.3)  # inches
_GREY = "0.35"
_MARKERS = 40  # on one validation curve, at most
_STYLE = {
    "text.parse_math": False,  # a $ in a name is a dollar
    "text.usetex": False,
    "axes.formatter.useoffset": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.grid.axis": "y",  # upright lines are resumes and edits
    "grid.alpha": 0.25,
    "font.size": 9,
    "savefig.dpi": 150,
}


def save(runs: Sequence[Traces], metrics: Sequence[str], out: Path) -> str:
    """Write the picture. Gives the characters for which there is no font."""
    edits = [text for run in runs for text in run.edits.values()]
    families, lacking = fonts.covering("".join([*metrics, *edits, *(run.name for run in runs)]))
    with matplotlib.rc_context(_STYLE | {"font.family": families}), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        draw(runs, metrics).savefig(out, bbox_inches="tight")
    return lacking


def draw(runs: Sequence[Traces], metrics: Sequence[str]) -> Figure:
    columns = len(metrics) if len(metrics) <= 3 else 2 if len(metrics) == 4 else 3
    rows = math.ceil(len(metrics) / columns)
    figure = Figure(figsize=(_CHART[0] * columns, _CHART[1] * rows), layout="constrained")
    for place, metric in enumerate(metrics, 1):
        axes = figure.add_subplot(rows, columns, place, sharex=figure.axes[0] if figure.axes else None)
        axes.set(title=metric, xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        for index, run in enumerate(runs):
            if metric in run.curves:
                weight = 1 + 2 * (1 - index / (len(runs) - 1)) if len(runs) > 1 else 1  # so equal curves both show
                _curves(axes, run.curves[metric], *_colours(index, len(runs)), weight)
                _marks(axes, run, _GREY if len(runs) == 1 else f"C{index}", _first_edit(runs, index))
    _legend(figure, runs, metrics, columns)
    return figure


def _colours(index: int, runs: int) -> tuple[str, str]:
    """For training and validation. Colour tells the runs apart, or the two if there is only one run."""
    return ("C0", "C1") if runs == 1 else (f"C{index}", f"C{index}")


def _first_edit(runs: Sequence[Traces], index: int) -> int:
    return 1 + sum(len(run.edits) for run in runs[:index])


def _curves(axes: Axes, splits: dict[str, dict[int, float]], train: str, validation: str, weight: float) -> None:
    if points := splits.get("train"):
        alpha, marker = 0.7 if "validation" in splits else 0.9, "." if len(points) == 1 else ""
        axes.plot(list(points), list(points.values()), color=train, lw=weight, alpha=alpha, marker=marker, gid="train")
    if points := splits.get("validation"):
        every = math.ceil(len(points) / _MARKERS)
        steps, values = list(points), list(points.values())
        axes.plot(
            steps,
            values,
            "o-",
            color=validation,
            lw=0.6 + weight,
            ms=1.5 + 2 * weight,
            markevery=every,
            gid="validation",
        )


def _marks(axes: Axes, run: Traces, colour: str, first_edit: int) -> None:
    for step in sorted(set(run.resumes) - run.edits.keys()):
        axes.axvline(step, color=colour, ls=":", lw=0.9, alpha=0.7, zorder=1, gid="resume")
    for number, step in enumerate(run.edits, first_edit):
        axes.axvline(step, color=colour, ls="--", lw=1, zorder=1, gid="edit")
        place = {"xycoords": axes.get_xaxis_transform(), "ha": "center", "va": "center", "size": 7}
        badge = {"boxstyle": "circle,pad=0.25", "facecolor": "white", "edgecolor": colour}
        axes.annotate(str(number), (step, 0.5), color=colour, bbox=badge, **place)  # type: ignore[arg-type]


def _legend(figure: Figure, runs: Sequence[Traces], metrics: Sequence[str], columns: int) -> None:
    """The key goes above the charts, and what each edit changed below them."""
    alone = len(runs) == 1
    train, validation = _colours(0, 1) if alone else (_GREY, _GREY)
    splits = {split for run in runs for metric in metrics for split in run.curves.get(metric, ())}
    key = [] if alone else [(run.name, Line2D([], [], color=f"C{i}", lw=4)) for i, run in enumerate(runs)]
    if "train" in splits:
        key.append(("training", Line2D([], [], color=train, lw=1, alpha=0.7)))
    if "validation" in splits:
        key.append(("validation", Line2D([], [], color=validation, lw=1.6, marker="o", ms=3.5)))
    if any(set(run.resumes) - run.edits.keys() for run in runs):
        key.append(("resumed", Line2D([], [], color=_GREY, ls=":", lw=0.9)))
    if any(run.edits for run in runs):
        key.append(("edited", Line2D([], [], color=_GREY, ls="--", lw=1)))
    labels, handles = zip(*key, strict=True)
    title = runs[0].name if alone else None
    figure.legend(
        handles, labels, title=title, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3 * columns, frameon=False
    )
    edits = [f"{run.name}, " * (not alone) + f"step {s}: {text}" for run in runs for s, text in run.edits.items()]
    notes = [textwrap.fill(f"{n}  {text}", 75 * columns, subsequent_indent="    ") for n, text in enumerate(edits, 1)]
    figure.text(0.01, -0.01, "\n".join(notes), va="top", color=_GREY)
