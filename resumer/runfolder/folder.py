"""Where things lie in a run folder, and which run it is."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from resumer.checkpoint import disk, records, shared
from resumer.checkpoint.progress import PassedOver

_CHECKPOINT = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})")
_LEFTOVER = re.compile(r"\.(step-[0-9]{8,})\.(partial(?:-[0-9]+)?|replaced|deleted)")


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


def step_of(name: str) -> int | None:
    """The step in a checkpoint folder's name, or None for any other name."""
    found = _CHECKPOINT.fullmatch(name)
    return int(found[1]) if found else None


@dataclass(frozen=True)
class Rewind:
    """A rewind, written down before its first move so that whoever comes next can complete it."""

    step: int | None
    """The checkpoint that ends up the latest; None to start over."""
    aside: str
    """The folder under set-aside/ that takes what leaves."""
    leaving: tuple[str, ...]
    source: str | None = None
    """The folder under set-aside/ from which checkpoints and curves come back."""
    returning: tuple[str, ...] = ()


@dataclass(frozen=True)
class RunRecord:
    """run.json: what must outlive any one checkpoint."""

    run_id: str
    rewinds: int = 0
    standing: tuple[tuple[int, int], ...] = ()
    """(step, rewinds) of each checkpoint that the latest rewind left in the run."""
    passed_over: tuple[PassedOver, ...] = ()
    pending: Rewind | None = None

    def admits(self, step: int, rewinds: int) -> bool:
        """Whether a checkpoint belongs to the run as it is now, and not to a branch that a rewind abandoned."""
        return rewinds >= self.rewinds or (step, rewinds) in self.standing


@dataclass(frozen=True)
class RunFolder:
    """A run folder. `shown` is the path as the user gave it; `path` survives a change of working folder."""

    path: Path
    shown: str

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "RunFolder":
        return cls(Path(path).expanduser().absolute(), os.fspath(path))

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def shared(self) -> Path:
        return self.checkpoints / shared.FOLDER

    @property
    def set_aside(self) -> Path:
        return self.path / "set-aside"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / checkpoint_name(step)

    def show(self, path: Path) -> str:
        """A path inside the folder, spelt as the user would."""
        return str(Path(self.shown) / path.relative_to(self.path)) if path.is_relative_to(self.path) else str(path)

    def steps(self) -> dict[int, Path]:
        """The run's checkpoints by rising step, as they will be once an interrupted save or rewind is dealt with."""
        record = self.record()
        rewind = record.pending if record else None
        found: dict[int, Path] = {}
        for name in sorted(self._entries()):  # a dot sorts first, so a replacement wins over what it replaces
            leftover = _LEFTOVER.fullmatch(name)
            step = step_of(leftover[1] if leftover and leftover[2] == "replaced" else name)
            if step is not None and (self.checkpoints / name).is_dir():
                found[step] = self.checkpoints / name
        if rewind:
            found = {step: path for step, path in found.items() if rewind.step is not None and step <= rewind.step}
        return dict(sorted(found.items()))

    def clear_leftovers(self) -> None:
        """Undo what a kill left of a save or a deletion. Only the holder of the lock may."""
        for leftover in filter(None, map(_LEFTOVER.fullmatch, self._entries())):
            path, place = self.checkpoints / leftover[0], self.checkpoints / leftover[1]
            if leftover[2] == "replaced" and not place.exists():
                disk.rename(path, place)
            with suppress(OSError):  # it does no harm until the next start tries again
                disk.remove(path)
        for name in ("run.json", "live.json", "config.yaml", "config.resolved.yaml"):
            with suppress(OSError):
                disk.remove(self.path / f".{name}.partial")

    def _entries(self) -> list[str]:
        with disk.reporting(f"list {self.show(self.checkpoints)}"):
            try:
                return os.listdir(self.checkpoints)
            except (FileNotFoundError, NotADirectoryError):
                return []

    def record(self) -> RunRecord | None:
        """None if run.json is missing or garbled; the next start rebuilds it from a manifest."""
        with disk.reporting(f"read {self.show(self.path / 'run.json')}"):
            try:
                return records.decode_or_none(RunRecord, (self.path / "run.json").read_bytes())
            except (FileNotFoundError, NotADirectoryError):
                return None

    def write_record(self, record: RunRecord) -> None:
        disk.replace(self.path / "run.json", records.encode(record, indent=2))
