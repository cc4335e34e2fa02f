"""resumer diff"""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from resumer.cli import layout
from resumer.importing import contents
from resumer.importing.comparison import Comparison, Mismatch, compare
from resumer.importing.contents import Contents
from resumer.wording import counted


@click.command("diff")
@click.argument("a", type=click.Path(path_type=Path))
@click.argument("b", type=click.Path(path_type=Path))
@layout.json_option
def command(a: Path, b: Path, as_json: bool) -> None:
    """Compare two checkpoints. Exits 0 only if their tensors are identical, bit for bit, and 1 if not.

    \b
    Example:
      resumer diff runs/straight runs/interrupted
    """
    found = contents.using([a, b], None, compare)
    if as_json:
        layout.echo_json(_data(found))
    else:
        layout.echo_lines(_lines(found))
    raise SystemExit(1 if found.mismatches else 0)


def _lines(found: Comparison) -> list[str]:
    lines = layout.columns([("A", *_side(found.a)), ("B", *_side(found.b))], indent="")
    if found.weights_only:
        lines.append("Of resumer's checkpoint, only the model's weights are compared.")
    for title, edits in found.edits.items():
        lines += layout.section(title.capitalize(), [f"  {edit}" for edit in edits])
    lines += layout.section("Tensors", layout.columns([(one.name, *_how(one)) for one in found.mismatches]))
    return [*lines, "", _verdict(found)]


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
    if gaps := [(one.largest, one.name) for one in found.mismatches if one.largest is not None]:
        largest, name = max(gaps, key=lambda gap: math.inf if math.isnan(gap[0]) else gap[0])
        text += f"; the largest difference is {largest:.3g}, in {name}"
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
