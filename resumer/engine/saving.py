"""Takes a captured step to disk, in the background if allowed, and brings what went wrong back to the loop."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from resumer.checkpoint import disk
from resumer.checkpoint.manifest import Manifest
from resumer.checkpoint.snapshot import SnapshotBuffer
from resumer.checkpoint.tensor_file import TensorFile
from resumer.checkpoint.writing import Staging
from resumer.config.schema import CheckpointSettings
from resumer.distributed.group import Ranks
from resumer.errors import StorageError
from resumer.metrics.console import Console
from resumer.runfolder import retention
from resumer.runfolder.folder import RunFolder

_RETRY_AFTER = 30.0


class Saver:
    """One save is in flight at a time."""

    def __init__(self, folder: RunFolder, settings: CheckpointSettings, ranks: Ranks, console: Console) -> None:
        self._folder, self._settings, self._ranks, self._console = folder, settings, ranks, console
        self._rules = retention.Rules.of(settings)
        self._buffer = SnapshotBuffer()
        self._thread: threading.Thread | None = None
        self._abandoned = threading.Event()
        self._attempts = 0
        self._failure: tuple[int, BaseException] | None = None
        self._retry_at: float | None = None
        self.on_commit: Callable[[Manifest], None] = lambda _: None

    def save(self, draft: Manifest, files: Mapping[str, TensorFile], curves: Sequence[Path], last: bool) -> None:
        """Returns once the live tensors may change. Nothing trains after the `last` save, so it needs no copy."""
        self.join()
        self.retry_due()
        self._attempts, self._failure, self._retry_at = self._attempts + 1, None, None
        staging = Staging(self._folder.checkpoint(draft.progress.step), self._attempts, self._abandoned)
        if self._settings.background and not last:
            with suppress(MemoryError, OSError):  # with no room for a copy, the save still happens
                captured = self._buffer.capture(files)
                self._thread = threading.Thread(target=self._write, args=(staging, draft, captured, curves))
                return self._thread.start()
        self._write(staging, draft, files, curves)
        if self._failure and not isinstance(self._failure[1], OSError):
            raise self._failure[1]
        return None

    def _write(
        self, staging: Staging, draft: Manifest, files: Mapping[str, TensorFile], curves: Sequence[Path]
    ) -> None:
        try:
            part = staging.write_part(files)
            if not self._ranks.is_chief:
                return staging.hand_in(self._ranks.rank, part)
            for path in curves:
                with suppress(OSError):  # a resume copes with curves that are shorter than their marks
                    disk.sync(path)
            manifest = staging.commit(draft, part, self._ranks.size)
        except BaseException as error:
            staging.give_up(self._ranks.rank)
            self._failure = draft.progress.step, error
            return None
        return self._committed(manifest)

    def _committed(self, manifest: Manifest) -> None:
        step = manifest.progress.step
        self._console.note(f"saved step {step} ({disk.size_text(manifest.size)})")
        if not manifest.finite:
            self._console.warn(f"step {step} holds values that are not finite; all finite checkpoints are kept")
        self._prune(manifest)
        self.on_commit(manifest)

    def complete_pruning(self, manifest: Manifest) -> None:
        """A kill may have cut it short after a run's last save. Edited rules hold only from the next save."""
        if retention.Rules.recorded_in(manifest) == self._rules:
            self._prune(manifest)

    def _prune(self, manifest: Manifest) -> None:
        try:
            retention.prune(self._folder, manifest, self._rules)
        except (OSError, StorageError) as error:
            self._console.warn(f"could not remove an old checkpoint ({error}); will try after the next save")

    def retry_due(self) -> bool:
        """Warn of a failed save, once, and say when it is time to try again."""
        if self._failure is None:
            return False
        if self._retry_at is None:
            self._retry_at = time.monotonic() + _RETRY_AFTER
            self._console.warn(f"{self.failure()}; training goes on, and the save will be tried again")
        return time.monotonic() >= self._retry_at

    def failure(self) -> str | None:
        """What went wrong with the latest save. Raises it if it is no fault of the disk."""
        if self._failure is None:
            return None
        step, error = self._failure
        if not isinstance(error, OSError | StorageError):
            raise error
        return f"could not save step {step} in {self._folder.shown}: {getattr(error, 'strerror', None) or error}"

    def join(self) -> None:
        if self._thread:
            self._thread.join()
            self._thread = None

    def close(self, abandon: bool) -> None:
        """No thread may write once the lock is gone, so even an abandoned save is awaited, to its next piece."""
        if abandon:
            self._abandoned.set()
        try:
            self.join()
        finally:
            self._abandoned.set()
            self.join()
            self._buffer = SnapshotBuffer()
