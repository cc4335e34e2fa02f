"""history.jsonl: every start, end, crash, edit and rewind of a run. A resume never depends on it."""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from resumer.checkpoints import records
from resumer.checkpoints.folder import RunFolder

Kind = Literal["start", "edit", "finished", "stopped", "failed", "crashed", "rewind", "passed-over"]


@dataclass(frozen=True)
class Event:
    event: Kind
    time: float
    step: int
    detail: str = ""
    training_seconds: float = 0.0
    """For the four kinds that end a start: the time it spent in steps, without validating or saving."""


def append(
    folder: RunFolder, kind: Kind, step: int, detail: str = "", seconds: float = 0.0, at: float | None = None
) -> None:
    """Add an event. A full disk costs the line, not the run."""
    event = Event(event=kind, time=at or time.time(), step=step, detail=detail, training_seconds=seconds)
    with suppress(OSError), (folder.path / "history.jsonl").open("ab+") as file:
        file.seek(max(file.seek(0, 2) - 1, 0))
        torn = file.read(1) not in (b"", b"\n")
        file.write(b"\n" * torn + records.encode(event) + b"\n")


def read(folder: RunFolder) -> list[Event]:
    """All events, oldest first, less any line that a kill tore."""
    with suppress(FileNotFoundError), (folder.path / "history.jsonl").open("rb") as file:
        return [event for line in file if (event := records.if_whole(Event, line))]
    return []
