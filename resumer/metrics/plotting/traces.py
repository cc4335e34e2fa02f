"""A run's curves as numbers, with the steps at which it was resumed or edited."""

import math
from dataclasses import dataclass

from resumer.runfolder import history, rows
from resumer.runfolder.folder import RunFolder


@dataclass(frozen=True)
class Traces:
    name: str
    curves: dict[str, dict[str, dict[int, float]]]
    """Metric, split, step, value. NaN where the value was not finite."""
    resumes: list[int]
    """Those without an edit."""
    edits: dict[int, str]


def read(folder: RunFolder) -> Traces:
    curves: dict[str, dict[str, dict[int, float]]] = {}
    last = 0
    for step, split, values in rows.read(folder.path):
        last = max(last, step)
        for metric, value in values.items():
            curves.setdefault(metric, {}).setdefault(split, {})[step] = math.nan if value is None else value
    marks = [mark for mark in history.marks(history.read(folder)) if mark.step < last]  # else nothing came of it
    edits: dict[int, str] = {}
    for mark in (mark for mark in marks if mark.event == "edit"):
        edits[mark.step] = "; ".join(filter(None, (edits.get(mark.step), mark.detail)))
    return Traces(folder.shown, curves, sorted({mark.step for mark in marks} - edits.keys()), edits)
