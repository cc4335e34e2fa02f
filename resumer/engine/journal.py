"""What a start writes into the run folder beside checkpoints: history, heartbeat, log, config and run.json."""

import os
import re
import shutil
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from resumer.checkpoint import disk
from resumer.checkpoint.progress import PassedOver
from resumer.checkpoint.stored import StoredCheckpoint
from resumer.config import recording
from resumer.config.schema import Config
from resumer.distributed.group import Ranks
from resumer.errors import ConfigError, StorageError
from resumer.metrics.console import Console
from resumer.metrics.curves import Curves
from resumer.runfolder import curve_files, history, lock, rewind, rows
from resumer.runfolder.folder import RunFolder, RunRecord, checkpoint_name
from resumer.runfolder.search import Choice
from resumer.wording import quoted

_BEAT_EVERY = 1.0
_LAUNCHER_DUMP = re.compile(r"backup_env\.\d+\.json|envlog\.\d+|[^.]+\.[a-z]{6}\.log")


class Journal:
    """Every rank calls it, and only the chief writes."""

    def __init__(self, folder: RunFolder, config: Config, ranks: Ranks, console: Console, curves: Curves) -> None:
        self._folder, self._config, self._ranks, self._console, self._curves = folder, config, ranks, console, curves
        self._started, self._next_beat = time.time(), 0.0
        self._is_open = False
        self.record = RunRecord(run_id="")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the run folder, and note a crash of the last holder. For the chief alone."""
        folder = self._folder
        with lock.holding(folder):
            if last := lock.read_heartbeat(folder):
                step = max(last.step, rows.last_step(folder.path))  # either may be a little behind
                history.append(folder, "crashed", step, seconds=last.training_seconds, at=last.time)
            lock.clear_signs(folder)
            self.beat(0.0, 0, None, 0.0)
            try:
                yield
            finally:
                if self._is_open:
                    with suppress(OSError, StorageError):
                        folder.clear_leftovers()
                lock.clear_signs(folder)

    def continue_from(self, choice: Choice, step: int, least_bytes: int) -> None:
        """Remove from the run what came after the chosen checkpoint. A start that is refused never gets here."""

        def write() -> RunRecord:
            self._set_aside(choice, step)
            with disk.reporting(f"write to {self._folder.shown}"):
                if not self._is_open:
                    self._prepare(choice.checkpoint, least_bytes)
                at = choice.checkpoint
                self._curves.open(at.manifest.curves if at else {}, at.step if at else -1)
            if not self._is_open:
                self._note_start(step)
            return rewind.record_of(self._folder)

        self.record = self._ranks.by_chief(write)
        self._check_shared()

    def _set_aside(self, choice: Choice, step: int) -> None:
        """Say why each newer checkpoint was passed over, and move it out of the way."""
        if not choice.rejected:
            return
        folder, passed_over = self._folder, rewind.record_of(self._folder).passed_over
        aside = rewind.rewind(folder, choice.checkpoint, choice.rejected[0].verdict)
        folder.write_record(replace(rewind.record_of(folder), passed_over=passed_over))
        for rejection in choice.rejected:
            lines = [*rejection.lines(), f"It is now in {folder.show(aside)}."]
            if rejection.verdict != "damaged":
                path = quoted(folder.show(aside / checkpoint_name(rejection.step)))
                lines.append(f"Bring it back:  resumer rewind {quoted(folder.shown)} --to {path}")
            self._console.warn("\n".join(lines))
        history.append(folder, "rewind", step, "; ".join(r.lines()[0].rstrip(":") for r in choice.rejected))

    def _prepare(self, checkpoint: StoredCheckpoint | None, least_bytes: int) -> None:
        folder = self._folder
        if checkpoint is None:
            self._check_room(least_bytes)
            if folder.record() is None and curve_files.names(folder.path):  # of some other program
                rewind.rewind(folder, None, "found-here")
        if folder.record() is None:
            folder.write_record(rewind.record_of(folder))
        self._console.open_log(folder.path / "train.log")

    def _note_start(self, step: int) -> None:
        self._copy_config()
        self._remove_launcher_dumps()
        host, size = socket.gethostname(), self._ranks.size
        history.append(self._folder, "start", step, f"{host}, {size} processes" if size > 1 else host, at=self._started)
        self._is_open, self._next_beat = True, 0.0

    def _check_shared(self) -> None:
        """Every rank writes its own part of a checkpoint, so all must see the chief's folder."""
        folder = self._folder
        sees = self._ranks.is_chief or (folder.path.is_dir() and rewind.record_of(folder) == self.record)
        if not all(self._ranks.exchange(sees)):
            raise ConfigError(f"not every rank sees the same {folder.shown}: put run_dir on a shared file system")

    def _copy_config(self) -> None:
        text = recording.as_yaml(self._config, self._folder.path)
        self._curves.text("config", text.removeprefix(recording.HEADER))
        path = self._folder.path / "config.yaml"
        try:
            if path.exists() and not path.read_bytes().startswith(recording.HEADER.encode()):
                path = path.with_name("config.resolved.yaml")  # the user keeps their own config here
            disk.replace(path, text.encode(errors="replace"))
        except OSError as error:
            self._console.warn(f"cannot write {self._folder.show(path)}: {error.strerror}")

    def _remove_launcher_dumps(self) -> None:
        """Paddle's launcher writes all of the environment, secrets included, to three kinds of file among its logs."""
        logs = Path(os.environ.get("PADDLE_LOG_DIR") or os.devnull).absolute()
        if logs.is_dir() and logs.is_relative_to(self._folder.path):
            for path in (path for path in logs.iterdir() if _LAUNCHER_DUMP.fullmatch(path.name)):
                path.unlink(missing_ok=True)
                self._console.note(f"removed {self._folder.show(path)}, which held the environment")

    def _check_room(self, needed: int) -> None:
        if (free := shutil.disk_usage(self._folder.path).free) < needed:
            raise StorageError(
                f"too little space in {self._folder.shown}: a checkpoint needs about {disk.size_text(needed)}, "
                f"and {disk.size_text(free)} is free.\nFree some, or choose another run_dir."
            )

    def beat_due(self, seconds: float) -> bool:
        return seconds >= self._next_beat and self._ranks.is_chief

    def beat(self, seconds: float, step: int, total_steps: int | None, training_seconds: float) -> None:
        self._next_beat = seconds + _BEAT_EVERY
        lock.beat(self._folder, self._started, step, total_steps, training_seconds)

    def note(self, kind: history.Kind, step: int, detail: str, training_seconds: float = 0.0) -> None:
        """Add an event to the history."""
        if self._is_open:
            history.append(self._folder, kind, step, detail, training_seconds)

    def keep_passes(self, passes: Sequence[PassedOver]) -> None:
        """Written at once: if the fault does not come again, a resume would otherwise take another path."""
        self.record = replace(self.record, passed_over=tuple(passes))
        if self._ranks.is_chief:
            with suppress(OSError):  # the next checkpoint holds it too
                self._folder.write_record(self.record)
