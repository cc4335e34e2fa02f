"""Saves the run: captures its parts if they are not saved yet, and has them written, in the background if allowed."""

import errno
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from resumer.checkpoint import disk
from resumer.checkpoint.manifest import CurveMark, FileEntry, Manifest, SharedEntry, section_and_rank
from resumer.checkpoint.progress import Progress
from resumer.checkpoint.sharing import Sharing, differing_sections
from resumer.checkpoint.snapshot import SnapshotBuffer
from resumer.checkpoint.stored import StoredCheckpoint
from resumer.checkpoint.tensor_file import TensorFile
from resumer.checkpoint.writing import Staging
from resumer.config.recording import flat_settings
from resumer.config.schema import CheckpointSettings, Config
from resumer.distributed.group import Ranks
from resumer.engine import environment, messages
from resumer.engine.journal import Journal
from resumer.engine.pace import Effort, Pace
from resumer.errors import StorageError
from resumer.metrics.console import Console
from resumer.metrics.curves import Curves
from resumer.runfolder import retention, rewind
from resumer.runfolder.claim import ReplacedError
from resumer.runfolder.folder import RunFolder
from resumer.state.part import Part

_RETRY_AFTER = 30.0
_ATTEMPTS_A_START = 10**6  # so that two starts never use the same staging folder
_DISK_ERRORS = (OSError, StorageError, ReplacedError)


class Saver:
    """Knows what the latest checkpoint holds, by all of its bytes, and so whether another is needed."""

    def __init__(
        self,
        config: Config,
        parts: Part,
        writer: "Writer",
        ranks: Ranks,
        journal: Journal,
        curves: Curves,
        before_save: Callable[[], None],
        after_save: Sequence[Callable[[], None]],
    ) -> None:
        self._before_save, self._after_save = before_save, after_save
        self._settings, self._parts, self._writer = flat_settings(config), parts, writer
        self._ranks, self._journal, self._curves = ranks, journal, curves
        self._saved: Progress | None = None
        self._marks: Mapping[str, CurveMark] = {}
        self._resumed: StoredCheckpoint | None = None
        self._was_early = False  # the latest save came before its step's boundary
        self._pace = Pace(time.perf_counter()) if config.checkpoint.every == "auto" and ranks.is_chief else None
        self._steps = 0  # of this start
        self.requested = False
        self.is_off = False  # for a finished run, whose checkpoint must keep the settings that it was trained with

    def _files(self) -> Mapping[str, TensorFile]:
        return self._parts.capture().files(self._ranks.rank)

    def note_start(self, progress: Progress) -> None:
        """Training is about to begin, or to go on after a restore."""
        self._writer.begin(progress.step, self._files, self._resumed.manifest if self._resumed else None)

    def step_took(self, seconds: float) -> None:
        self._steps += 1
        if self._pace:
            self._pace.step_took(seconds)

    def is_wanted(self) -> bool:
        """Whether this rank asks all for a save at this boundary. With `every: auto`, the chief keeps the time."""
        if self._writer.retry_due() or self.requested:
            return True
        if not self._pace or not (effort := self._writer.effort):
            return False
        self._pace.save_ended(effort)
        return self._pace.is_due(time.perf_counter(), lambda: sum(file.size for file in self._files().values()))

    def note_resumed(self, checkpoint: StoredCheckpoint, progress: Progress) -> None:
        self._saved, self._was_early, self._resumed = progress, False, checkpoint

    def differs_from_resumed(self) -> bool:
        """Whether this start has something that its checkpoint lacks: an edit, a new tensor, a new value."""
        if self._resumed is None or self._resumed.manifest.settings != self._settings:
            return True
        manifest, rank = self._resumed.manifest, self._ranks.rank
        own = {name: entry for name, entry in manifest.files.items() if section_and_rank(name)[1] == rank}
        return bool(differing_sections(self._files(), own, {} if rank else manifest.shared))

    def _save(self, progress: Progress, last: bool = False) -> None:
        if self.is_off:
            return
        self._writer.join()
        began = time.perf_counter()
        if self._ranks.size > 1:
            self._before_save()
        captured, record = self._parts.capture(), self._journal.record
        files = captured.files(self._ranks.rank)
        draft = Manifest(
            format=2 if any(self._ranks.exchange(captured.needs_format_2)) else 1,
            run_id=record.run_id,
            rewinds=record.rewinds,
            generation=record.generation,
            start=self._journal.start,
            lineage=self._journal.lineage,
            created=time.time(),
            progress=progress,
            settings=self._settings,
            environment=environment.describe(self._ranks.size),
            optimizers=dict(captured.optimizers),
            tracked=captured.tracked,
            loose=captured.loose,
            curves=self._curves.marks(),
        )
        if self._resumed and self._resumed.step == progress.step and _drops_tensors(files, self._resumed):
            self._writer.keep_copy(progress.step)
        self._writer.write(draft, files, self._curves.open_files(), last)
        self._saved, self._marks, self._resumed, self._was_early = progress, draft.curves, None, False
        for call in self._after_save:
            call()
        if self._pace:
            self._pace.save_began(began, held=time.perf_counter() - began)

    def save_early(self, progress: Progress) -> None:
        """Save a complete step before its boundary. The user's code goes on until then, and may change anything."""
        self._save(progress)
        self._was_early = True

    def _is_outdated(self, progress: Progress) -> bool:
        return self._saved != progress or (self._was_early and not self._writer.has_taken(self._files()))

    def at_boundary(self, progress: Progress, due: bool, can_save: bool) -> None:
        if not can_save:
            self.requested |= due and self._is_outdated(progress)
            return
        requested, self.requested = self.requested, False
        if requested or ((due or self._was_early) and self._is_outdated(progress)):
            self._save(progress)
        elif self._steps == 1:  # the optimizer now has its slots
            self._writer.prepare(self._files)
        self._was_early = False

    def save_last(self, progress: Progress) -> None:
        """Make sure that the present state is durable. Raises StorageError, on every rank, if it cannot be."""
        self._writer.join()
        failed = any(self._ranks.exchange(self._writer.failure() is not None))
        nothing_yet = self._saved is None and progress.step == 0 and not progress.finished
        if failed or (self._is_outdated(progress) and not nothing_yet):
            self._save(progress, last=True)
        if any(self._ranks.exchange(self._writer.has_room_to_retry)):
            self._save(progress, last=True)
        folder = self._writer.folder
        if not all(self._ranks.exchange(folder.claim.holds())):
            raise self._rescue(progress, folder)
        if failure := self._failure_of_any_rank():
            raise StorageError(
                f"{failure}\n{messages.what_is_saved(folder)} Fix the error above, and run the same command again."
            )

    def _failure_of_any_rank(self) -> str | None:
        return next(filter(None, reversed(self._ranks.exchange(self._writer.failure()))), None)

    def _rescue(self, progress: Progress, lost: RunFolder) -> ReplacedError:
        """Save into a new run folder beside the one that was lost."""
        rescue = lost.beside(f"rescued-{lost.claim.token[:6]}")
        self._curves.close()
        self._writer, self._resumed, self.is_off = self._writer.to(rescue), None, False
        self._save(progress, last=True)
        has_mirror = bool(self._settings.get("checkpoint.mirror"))
        outcome = self._failure_of_any_rank() or messages.rescued(progress.step, rescue.shown, has_mirror)
        return ReplacedError(f"{lost.claim.loss}, and is left as it is\n{outcome}")

    def amend(self, progress: Progress) -> bool:
        """Save the last step again if values or curves were added since. False if other tensors changed too."""
        changed = differing_sections(self._files(), *self._writer.written)
        if "state" not in changed and self._marks == self._curves.marks():
            return True
        if changed - {"state"}:
            return False
        self._saved = None
        self.save_last(progress)
        return True


def _drops_tensors(files: Mapping[str, TensorFile], before: StoredCheckpoint) -> bool:
    """Whether saving the resumed step again, after an edit, would lose tensors of the chief's."""
    now = {f"{section_and_rank(n)[0]}/{key}": e[:2] for n, file in files.items() for key, e in file.entries.items()}
    own = {name: at.entry[:2] for name, at in before.index.items() if ".rank-" not in at.file}
    return not own.items() <= now.items()


class Writer:
    """Takes captured files to disk, one save at a time, and brings what went wrong back to the loop."""

    def __init__(
        self,
        folder: RunFolder,
        settings: CheckpointSettings,
        ranks: Ranks,
        console: Console,
        on_commit: Callable[[Manifest], None],
    ) -> None:
        self.folder, self._settings, self._ranks, self._console = folder, settings, ranks, console
        self._retention = retention.Retention(folder, retention.Rules.of(settings))
        self._has_made_way = False  # since the latest save that succeeded
        self._was_full = self.has_room_to_retry = False
        self._buffer = SnapshotBuffer()
        self._thread: threading.Thread | None = None
        self._abandoned = threading.Event()
        self._attempts = 0
        self._is_from_copy, self._was_finite = False, True  # the latest save
        self._failure: tuple[int, BaseException] | None = None
        self._retry_at: float | None = None
        self._on_commit = on_commit
        self._sharing = Sharing(folder.shared, console.warn) if settings.share_frozen and ranks.is_chief else None
        self.written: tuple[Mapping[str, FileEntry], Mapping[str, SharedEntry]] = {}, {}  # by this rank, last
        self.effort: Effort | None = Effort()  # of the latest save; None while it is under way, and if it failed

    def begin(self, step: int, files: Callable[[], Mapping[str, TensorFile]], resumed: Manifest | None) -> None:
        self.join()
        if self._sharing:
            self._sharing.begin(step, files(), resumed)
        self.prepare(files)

    def prepare(self, files: Callable[[], Mapping[str, TensorFile]]) -> None:
        """Get the memory for a copy ready, so that the first save holds training no longer than the others."""
        if self._settings.background and not self._thread:
            with suppress(MemoryError, OSError):
                self._buffer.prepare(files())

    def to(self, folder: RunFolder) -> "Writer":
        return Writer(folder, self._settings, self._ranks, self._console, lambda _: None)

    def keep_copy(self, step: int) -> None:
        """Before a checkpoint is replaced by one that lacks some of its tensors."""
        if self._ranks.is_chief:
            with disk.reporting(f"set step {step} aside before saving it anew"):
                kept = self.folder.show(rewind.keep_copy(self.folder, step))
            self._console.say(f"step {step} as it was before the edit is kept in {kept}")

    def write(self, draft: Manifest, files: Mapping[str, TensorFile], curves: Sequence[Path], last: bool) -> None:
        """Returns once the live tensors may change. Nothing trains after the `last` save, so it needs no copy."""
        self.join()
        self.retry_due()
        self._attempts, self._failure, self._retry_at, self.effort = self._attempts + 1, None, None, None
        self._is_from_copy = self.has_room_to_retry = False
        attempt = _ATTEMPTS_A_START * (draft.generation - 1) + self._attempts
        place = self.folder.checkpoint(draft.progress.step)
        staging = Staging(place, attempt, self._abandoned, self.folder.claim.check)
        if self._settings.background and not last:
            with suppress(MemoryError, OSError):  # with no room for a copy, the save still happens
                captured, self._is_from_copy = self._buffer.capture(files), True
                self._thread = threading.Thread(target=self._write_beside, args=(staging, draft, captured, curves))
                return self._thread.start()
        self._write(staging, draft, files, curves)
        if self._failure and not isinstance(self._failure[1], _DISK_ERRORS):
            raise self._failure[1]
        self.effort = None if self._failure else Effort()
        return None

    def has_taken(self, files: Mapping[str, TensorFile]) -> bool:
        """Whether the latest save was given these very bytes. It does not wait for the writing."""
        if self._is_from_copy:
            return self._buffer.holds(files)
        return self._failure is not None or not differing_sections(files, *self.written)  # a failure is tried again

    def _write_beside(self, *save: Any) -> None:
        began = time.perf_counter()
        self._write(*save)
        self.effort = None if self._failure else Effort(time.perf_counter() - began, time.thread_time())

    def _write(
        self, staging: Staging, draft: Manifest, files: Mapping[str, TensorFile], curves: Sequence[Path]
    ) -> None:
        self._attempt(staging, draft, files, curves)
        if self._failure and disk.is_full(self._failure[1]) and self._make_way(draft):
            if self._ranks.size > 1:  # all must write their parts again
                self.has_room_to_retry = True
            else:
                self._failure = None
                self._attempt(staging, draft, files, curves)

    def _make_way(self, draft: Manifest) -> bool:
        """Once: if that does not help, something else is filling the disk."""
        if self._ranks.is_chief and not self._has_made_way:
            with suppress(*_DISK_ERRORS):
                if (step := self._retention.make_way(draft)) is not None:
                    self._has_made_way = True
                    tell = self._console.note if self._was_full else self._console.warn
                    tell(f"the disk is full, so step {step} was removed to make room for step {draft.progress.step}")
                    self._was_full = True
                    return True
        return False

    def _attempt(
        self, staging: Staging, draft: Manifest, files: Mapping[str, TensorFile], curves: Sequence[Path]
    ) -> None:
        try:
            self.folder.claim.check()
            with suppress(OSError):
                self.folder.mover.free_room()
            if self._sharing:
                files, shared = self._sharing.share(draft.progress.step, files, staging.write_file)
                draft = replace(draft, shared=shared, format=2 if shared else draft.format)
            part = staging.write_part(files)
            self.written = part.files, draft.shared
            if not self._ranks.is_chief:
                return staging.hand_in(self._ranks.rank, part)
            for path in curves:
                with suppress(OSError):  # a resume copes with curves that are shorter than their marks
                    disk.sync(path)
            manifest = staging.complete(draft, part, self._ranks.size, self._ranks.failure_of)
            self.folder.mover.commit(staging.path, staging.place)
        except BaseException as error:
            with suppress(*_DISK_ERRORS):
                if self._ranks.is_chief:
                    self.folder.mover.remove(staging.path)
                else:
                    staging.give_up(self._ranks.rank)
            if not self._ranks.is_chief:
                self._ranks.report_failure(staging.path.name, errno.ENOSPC if disk.is_full(error) else errno.EIO)
            self._failure = draft.progress.step, error
            return None
        return self._committed(manifest)

    def _committed(self, manifest: Manifest) -> None:
        step, self._has_made_way = manifest.progress.step, False
        self._console.note(f"saved step {step} ({disk.size_text(manifest.size)})")
        if self._was_finite and not manifest.finite:  # once, as saves may come every second
            self._console.warn(f"step {step} holds values that are not finite; all finite checkpoints are kept")
        self._was_finite = manifest.finite
        self._prune(manifest)
        self._on_commit(manifest)

    def complete_pruning(self, manifest: Manifest) -> None:
        """A kill may have cut it short after a run's last save. Edited rules hold only from the next save."""
        if retention.Rules.recorded_in(manifest) == self._retention.rules:
            self._prune(manifest)

    def _prune(self, manifest: Manifest) -> None:
        try:
            self._retention.prune(manifest)
        except _DISK_ERRORS as error:
            self._console.warn(f"could not remove an old checkpoint ({error}); will try after the next save")

    def retry_due(self) -> bool:
        """Warn of a failed save, once, and say when it is time to try again."""
        if self._failure is None or self.has_room_to_retry or not self.folder.claim.holds():
            return self.has_room_to_retry
        if self._retry_at is None:
            self._retry_at = time.perf_counter() + _RETRY_AFTER
            self._console.warn(f"{self.failure()}; training goes on, and the save will be tried again")
        return time.perf_counter() >= self._retry_at

    def failure(self) -> str | None:
        """What went wrong with the latest save. Raises it if it is no fault of the disk."""
        if self._failure is None:
            return None
        step, error = self._failure
        if not isinstance(error, _DISK_ERRORS):
            raise error
        return f"could not save step {step} in {self.folder.shown}: {getattr(error, 'strerror', None) or error}"

    def join(self) -> None:
        if self._thread:
            self._thread.join()
            self._thread = None

    def wait(self) -> None:
        self.join()
        if failure := self.failure():
            raise StorageError(failure)

    def close(self, abandon: bool) -> None:
        """No thread may write once the lock is gone, so even an abandoned save is awaited, to its next piece."""
        if abandon:
            self._abandoned.set()
        try:
            self.join()
        finally:
            self._abandoned.set()
            self.join()
            self._buffer.release()
