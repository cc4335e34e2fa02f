"""Text for the commands that report. Lines are never wrapped, so they read alike on a terminal and in a pipe."""

import json
import math
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Answer in JSON.")
COLOURS = {"running": "cyan", "stopped": "yellow", "finished": "green"} | dict.fromkeys(
    ("crashed", "failed", "damaged"), "red"
)


def columns(rows: Sequence[Sequence[str]], right: Collection[int] = (), indent: str = "  ") -> list[str]:
    """Aligned lines. The columns numbered in `right` are flush right."""
    from rich.cells import cell_len  # a Chinese character is two cells wide

    lengths = [[cell_len(click.unstyle(cell)) for cell in row] for row in rows]
    widths = [max(column) for column in zip(*lengths, strict=True)]

    def padded(index: int, cell: str, length: int) -> str:
        gap = " " * (widths[index] - length)
        return gap + cell if index in right else cell + gap

    cells = (map(padded, range(len(row)), row, sizes) for row, sizes in zip(rows, lengths, strict=True))
    return [(indent + "  ".join(row)).rstrip() for row in cells]


def clipped(text: str, width: int) -> str:
    """In one line of at most `width` cells. The middle goes, as paths and names differ at their ends."""
    from rich.cells import cell_len, set_cell_size

    text = " ".join(text.splitlines())
    if cell_len(text) <= width:
        return text
    start = (width - 3) // 2
    return f"{set_cell_size(text, start)}...{set_cell_size(text[::-1], width - 3 - start)[::-1]}"


def section(title: str, lines: Sequence[str]) -> list[str]:
    """A heading over its lines, or nothing if there are none."""
    return ["", click.style(title, bold=True), *lines] if lines else []


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def short_path(path: Path) -> str:
    """From the working folder, if it lies in there."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def echo_lines(lines: Sequence[str]) -> None:
    click.echo("\n".join(lines))


def echo_json(data: Any) -> None:
    """Strict JSON: a number that is not finite becomes null."""
    click.echo(json.dumps(_finite(data), indent=2))


def _finite(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _finite(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_finite(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data
