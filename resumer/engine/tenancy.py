"""A start's stay in the run folder: what it writes on arriving, its signs of life, and its record on leaving."""

import math
import os
import re
import shutil
import socket
import time
from contextlib import suppress
from pathlib import Path

from resumer.checkpoint import disk
from resumer.checkpoint.stored import StoredCheckpoint
from resumer.config import recording
from resumer.engine.state import RunState
from resumer.errors import ConfigError, StorageError
from resumer.runfolder import curve_files, history, lock, rewind, rows

_BEAT_EVERY = 1.0
_LAUNCHER_DUMP = re.compile(r"backup_env\.\d+\.json|envlog\.\d+|[^.]+\.[a-z]{6}\.log")
_SLOTS_AT_LEAST = {"SGD": 0, "LBFGS": 0, "Momentum": 1, "Adagrad": 1}  # of a parameter's size; others have two


class Tenancy:
    def __init__(self, state: RunState) -> None:
        self._state, self._folder = state, state.folder
        self._started, self._next_beat = time.time(), 0.0
        self._settled = False
        self.detail = ""  # of how this start ended

    def announce(self) -> None:
        """Just after taking the lock: note how the last holder ended, and say who holds it now."""
        if last := lock.read_heartbeat(self._folder):
            step = max(last.step, rows.last_step(self._folder.path))  # either may be a little behind
            history.append(self._folder, "crashed", step, seconds=last.training_seconds, at=last.time)
        lock.clear_signs(self._folder)
        self.beat(0.0, None)

    def settle(self, checkpoint: StoredCheckpoint | None) -> None:
        """Once the start is certain. A start that is refused changes nothing. The chief's job."""
        state, folder = self._state, self._folder
        with disk.reporting(f"write to {folder.shown}"):
            if checkpoint is None:
                self._check_room()
                if folder.record() is None and curve_files.names(folder.path):  # of some other program
                    rewind.rewind(folder, None, "found-here")
            if folder.record() is None:
                folder.write_record(rewind.record_of(folder))
            state.console.open_log(folder.path / "train.log")
            state.curves.open(checkpoint.manifest.curves if checkpoint else {}, checkpoint.step if checkpoint else -1)
        self._copy_config()
        self._remove_launcher_dumps()
        processes = f", {state.ranks.size} processes" * (state.ranks.size > 1)
        history.append(folder, "start", state.progress.step, f"{socket.gethostname()}{processes}", at=self._started)
        self._settled, self._next_beat = True, 0.0

    def check_shared(self) -> None:
        """Every rank writes its own part of a checkpoint, so all must see the chief's folder."""
        state = self._state
        state.record = state.ranks.by_chief(lambda: rewind.record_of(self._folder))
        sees = state.ranks.is_chief or (self._folder.path.is_dir() and rewind.record_of(self._folder) == state.record)
        if not all(state.ranks.exchange(sees)):
            raise ConfigError(f"not every rank sees the same {self._folder.shown}: put run_dir on a shared file system")

    def _copy_config(self) -> None:
        text = recording.as_yaml(self._state.config, self._folder.path)
        self._state.curves.text("config", text.removeprefix(recording.HEADER))
        path = self._folder.path / "config.yaml"
        try:
            if path.exists() and not path.read_bytes().startswith(recording.HEADER.encode()):
                path = path.with_name("config.resolved.yaml")  # the user keeps their own config here
            disk.replace(path, text.encode(errors="replace"))
        except OSError as error:
            self._state.console.warn(f"cannot write {self._folder.show(path)}: {error.strerror}")

    def _remove_launcher_dumps(self) -> None:
        """Paddle's launcher writes the whole environment, secrets included, to three kinds of file among its logs."""
        logs = Path(os.environ.get("PADDLE_LOG_DIR") or os.devnull).absolute()
        if logs.is_dir() and logs.is_relative_to(self._folder.path):
            for path in (path for path in logs.iterdir() if _LAUNCHER_DUMP.fullmatch(path.name)):
                path.unlink(missing_ok=True)
                self._state.console.note(f"removed {self._folder.show(path)}, which held the environment")

    def _check_room(self) -> None:
        live = self._state.live
        needed = sum(blob.size for name, blob in live.blobs(True).items() if not name.startswith("optimizer/"))
        for optimizer in live.optimizers.values():
            trained = sum(math.prod(p.shape) * p.element_size() for p in optimizer.parameters if not p.stop_gradient)
            needed += trained * _SLOTS_AT_LEAST.get(optimizer.kind, 2)
        if (free := shutil.disk_usage(self._folder.path).free) < needed:
            raise StorageError(
                f"too little space in {self._folder.shown}: a checkpoint needs about {disk.size_text(needed)}, "
                f"and {disk.size_text(free)} is free.\nFree some, or choose another run_dir."
            )

    def beat_due(self, seconds: float) -> bool:
        return seconds >= self._next_beat and self._state.ranks.is_chief

    def beat(self, seconds: float, total_steps: int | None) -> None:
        state = self._state
        self._next_beat = seconds + _BEAT_EVERY
        lock.beat(self._folder, self._started, state.progress.step, total_steps, state.logbook.since_start.seconds)

    def leave(self, kind: history.Kind) -> None:
        """The chief's last act before it gives up the lock."""
        if self._settled:
            history.append(
                self._folder, kind, self._state.progress.step, self.detail, self._state.logbook.since_start.seconds
            )
            with suppress(OSError, StorageError):
                self._folder.clear_leftovers()
        lock.clear_signs(self._folder)
