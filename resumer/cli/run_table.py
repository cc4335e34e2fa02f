"""`resumer status` on many runs: one table, as wide as the terminal."""

import json
import shutil
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from rich.cells import cell_len

from resumer.cli import layout
from resumer.config.edits import Edit
from resumer.runfolder import collection
from resumer.runfolder.collection import Glance
from resumer.wording import counted, listing

_WIDEST_VALUE = 24
Column = list[str]
"""Its title, and a cell for each run."""


def show(paths: Sequence[Path], show_all: bool, as_json: bool) -> None:
    glances = [collection.glance(folder) for folder in collection.runs_among(paths)]
    if as_json:
        layout.echo_json(_data(glances))
    else:
        layout.echo_lines(_lines(glances, None if show_all else shutil.get_terminal_size().columns))


def _lines(glances: Sequence[Glance], width: int | None) -> list[str]:
    """Without a `width`, nothing is cut or left out."""
    keys = sorted(collection.differing(glances), key=lambda key: not Edit(key, None, None).steers_training)
    names = ["run", *(glance.run for glance in glances)]
    results = _results(glances)
    settings = {key: [_title(key, keys), *(_value(glance, key) for glance in glances)] for key in keys}
    if width:
        settings = {key: _clipped(column, _WIDEST_VALUE) for key, column in settings.items()}
        results = [_clipped(column, width // 4) for column in results]
        room = width - sum(map(_room, results))
        names = _clipped(names, max(room - sum(map(_room, settings.values())), room // 2, 8))
        settings = _fitting(settings, room - _room(names) + 2)
    rows = list(zip(names, *settings.values(), *results, strict=True))
    head, *body = layout.columns(rows, right={len(settings) + 2, len(settings) + 3, len(settings) + 4}, indent="")
    notes = _notes(glances, [key for key in keys if key not in settings], width)
    notes = [layout.clipped(note, width) for note in notes] if width else notes
    return [click.style(head, bold=True), *body, *([""] if notes else []), *notes]


def _results(glances: Sequence[Glance]) -> list[Column]:
    monitors = {glance.scores.monitor for glance in glances if glance.scores.best}

    def cells(glance: Glance) -> tuple[str, ...]:
        best, of = glance.scores.best, f"/{glance.total_steps}" if glance.total_steps else ""
        metric = f"{glance.scores.monitor} " if len(monitors) > 1 else ""
        return (
            click.style(glance.state, layout.COLOURS[glance.state]),
            "" if glance.step is None else f"{glance.step}{of}",
            f"{metric}{best.value:.4g}" if best else "",
            str(best.step) if best else "",
        )

    titles = ("state", "step", f"best {min(monitors)}" if len(monitors) == 1 else "best", "at")
    return [list(column) for column in zip(titles, *map(cells, glances), strict=True)]


def _title(key: str, keys: Sequence[str]) -> str:
    """Without its section, where that leaves it clear."""
    last = key.rpartition(".")[2]
    is_clear = len(last) > 2 and last not in ("name", "every", "from", "state", "step", "type")
    return last if is_clear and sum(other.rpartition(".")[2] == last for other in keys) == 1 else key


def _value(glance: Glance, key: str) -> str:
    value = glance.settings.get(key)
    if value is None:
        return "-" if glance.settings else ""
    return " ".join(value.split()) if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _room(column: Column) -> int:
    return 2 + max(cell_len(click.unstyle(cell)) for cell in column)


def _clipped(column: Column, width: int) -> Column:
    return [
        cell if cell_len(click.unstyle(cell)) <= width else layout.clipped(click.unstyle(cell), width)
        for cell in column
    ]


def _fitting(settings: dict[str, Column], room: int) -> dict[str, Column]:
    kept = {}
    for key, column in settings.items():
        if _room(column) <= room:
            kept[key], room = column, room - _room(column)
    return kept


def _notes(glances: Sequence[Glance], hidden: Sequence[str], width: int | None) -> list[str]:
    notes = [f"{glance.run}: {glance.damage}" for glance in glances if glance.damage]
    if hidden:
        note = f"--all shows {counted(len(hidden), 'more setting')}: {listing(hidden)}"
        notes += textwrap.wrap(note, width or len(note), subsequent_indent="  ")
    if (winner := collection.best_of(glances)) and (best := winner.scores.best):
        notes.append(f"Best: {winner.run}, with {winner.scores.monitor} {best.value:.4g} at step {best.step}")
    return notes


def _data(glances: Sequence[Glance]) -> list[dict[str, Any]]:
    keys = collection.differing(glances)
    return [
        {
            "run": glance.run,
            "state": glance.state,
            "step": glance.step,
            "total_steps": glance.total_steps,
            "best": glance.scores.best and asdict(glance.scores.best) | {"monitor": glance.scores.monitor},
            "settings": {key: glance.settings.get(key) for key in keys},
            "damage": glance.damage,
        }
        for glance in glances
    ]
