"""Decides whether this step is saved."""

from copy import copy

from resumer.checkpoints.progress import Progress
from resumer.errors import StorageError
from resumer.run.cadence import Cadence
from resumer.run.saving import Saver
from resumer.run.state import RunState


class Checkpointing:
    def __init__(self, state: RunState) -> None:
        self._state, self._settings = state, state.config.checkpoint
        self.saver = Saver(state.folder, self._settings, state.ranks, state.console)
        self._saved: tuple[Progress, bytes] | None = None
        self._early_at: int | None = None  # a step saved before its boundary, which may have changed since
        self.requested = False

    def _fingerprint(self) -> tuple[Progress, bytes]:
        # Values may differ by rank, and all ranks must come to one decision.
        return copy(self._state.progress), self._state.encoded_values()[0] if self._state.ranks.size == 1 else b""

    def note_saved(self) -> None:
        """The live state is that of the latest checkpoint."""
        self._saved, self._early_at = self._fingerprint(), None

    def _has_changed(self) -> bool:
        return self._saved is None or self._saved[0] != self._state.progress or self._saved != self._fingerprint()

    def _save(self, last: bool = False) -> None:
        self.saver.join()
        draft, files = self._state.capture()
        self.saver.save(draft, files, self._state.curves.open_files(), last)
        self._saved = copy(draft.progress), files["state.json"].header if self._state.ranks.size == 1 else b""

    def save_now(self) -> None:
        self._save()
        self._early_at = self._state.progress.step

    def at_boundary(self, cadence: Cadence, requested: bool) -> None:
        """Save if that is due, or `requested` on any rank."""
        self.requested = False
        due = self._is_milestone(cadence) | cadence.due("checkpoint", self._settings.every)
        if requested or ((due or self._early_at == self._state.progress.step) and self._has_changed()):
            self._save()

    def _is_milestone(self, cadence: Cadence) -> bool:
        progress, every = self._state.progress, self._settings.keep_every
        due = cadence.due("keep", every)
        if due and every and every.unit != "steps" and progress.step not in progress.milestones:
            progress.milestones += (progress.step,)
        return due

    def save_last(self, cadence: Cadence) -> None:
        """Make sure that the present state is durable. Raises StorageError, on every rank, if it cannot be."""
        progress = self._state.progress
        self._is_milestone(cadence)
        self.saver.join()
        failed = any(self._state.ranks.exchange(self.saver.failure() is not None))
        nothing_yet = self._saved is None and progress.step == 0 and not progress.finished
        if failed or self._early_at == progress.step or (self._has_changed() and not nothing_yet):
            self._save(last=True)
            self._early_at = None
        if failure := next(filter(None, reversed(self._state.ranks.exchange(self.saver.failure()))), None):
            raise StorageError(f"{failure}\nEarlier checkpoints are whole: mend that, and run the same command again.")

    def wait(self) -> None:
        self.saver.join()
        if failure := self.saver.failure():
            raise StorageError(failure)
