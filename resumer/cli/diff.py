"""resumer diff"""

import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from resumer.cli import layout
from resumer.importing import contents
from resumer.importing.comparison import Comparison, Mismatch, compare
from resumer.importing.contents import Contents
from resumer.wording import counted

_SHOWN = 10


@click.command("diff")
@click.argument("a", type=click.Path(path_type=Path))
@click.argument("b", type=click.Path(path_type=Path))
@click.option("--all", "show_all", is_flag=True, help=f"List all differences, not {_SHOWN} of each kind.")
@layout.json_option
def command(a: Path, b: Path, show_all: bool, as_json: bool) -> None:
    """Compare two checkpoints. Exits 0 only if their tensors are identical, bit for bit, and 1 if not.

    \b
    Example:
      resumer diff runs/straight runs/interrupted
    """
    found = contents.using([a, b], None, compare)
    if as_json:
        layout.echo_json(_data(found))
    else:
        layout.echo_lines(_lines(found, show_all))
    raise SystemExit(1 if found.mismatches else 0)


def _lines(found: Comparison, show_all: bool) -> list[str]:
    def section(title: str, rows: Sequence[Sequence[str]]) -> list[str]:
        if show_all:
            return layout.section(title, layout.columns(rows))
        rest = [f"  ({len(rows) - _SHOWN} more; --all lists them)"] if len(rows) > _SHOWN else []
        shown = [[layout.clipped(cell, 100) for cell in row] for row in rows[:_SHOWN]]
        return layout.section(title, layout.columns(shown) + rest)

    lines = [_verdict(found), *layout.columns([("A", *_side(found.a)), ("B", *_side(found.b))], indent="")]
    if found.weights_only:
        lines.append("Of resumer's checkpoint, only the model's weights are compared.")
    for title, edits in found.edits.items():
        lines += section(title.capitalize(), [[str(edit)] for edit in edits])
    tensors = found.mismatches if show_all else sorted(found.mismatches, key=_importance)
    return lines + section("Tensors", [(one.name, *_how(one)) for one in tensors])


def _importance(one: Mismatch) -> tuple[bool, bool, float]:
    """Other forms before other values, the model before the rest, and large differences before small ones."""
    return one.differing is not None, not one.name.startswith("model/"), -_size(one)


def _size(one: Mismatch) -> float:
    return math.inf if math.isnan(one.largest or 0) else one.largest or 0


def _side(side: Contents) -> tuple[str, str]:
    return layout.short_path(side.path), side.format + ("" if side.step is None else f", step {side.step}")


def _how(one: Mismatch) -> tuple[str, str]:
    if one.a is None or one.b is None:
        return f"only in {'A' if one.a else 'B'}", str(one.a or one.b)
    if one.differing is None:
        return "another shape" if one.a.shape != one.b.shape else "another dtype", f"{one.a} → {one.b}"
    gap = "" if one.largest is None else f"largest difference {one.largest:.3g}"
    return f"{one.differing:,} of {one.a.values:,} values", gap


def _verdict(found: Comparison) -> str:
    if not found.mismatches:
        return click.style(f"identical: {counted(found.tensors, 'tensor')}, bit for bit", "green")
    text = f"different: {len(found.mismatches)} of {counted(found.tensors, 'tensor')}"
    if measured := [one for one in found.mismatches if one.largest is not None]:
        worst = max(measured, key=_size)
        text += f"; the largest difference is {worst.largest:.3g}, in {worst.name}"
    return click.style(text, "red")


def _data(found: Comparison) -> dict[str, Any]:
    return {
        "identical": not found.mismatches,
        "a": {"path": str(found.a.path), "step": found.a.step},
        "b": {"path": str(found.b.path), "step": found.b.step},
        "weights_only": found.weights_only,
        **{title: {e.key: {"a": e.old, "b": e.new} for e in edits} for title, edits in found.edits.items()},
        "tensors": [
            asdict(one) | {"a": one.a and one.a._asdict(), "b": one.b and one.b._asdict()} for one in found.mismatches
        ],
    }
