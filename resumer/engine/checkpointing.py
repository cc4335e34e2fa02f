"""Decides whether this step is saved."""

from collections.abc import Mapping
from copy import copy

from resumer.checkpoint import disk
from resumer.checkpoint.manifest import CurveMark, section_and_rank
from resumer.checkpoint.progress import Progress
from resumer.checkpoint.stored import StoredCheckpoint
from resumer.checkpoint.tensor_file import TensorFile
from resumer.engine.cadence import Cadence
from resumer.engine.saving import Saver
from resumer.engine.state import RunState
from resumer.errors import StorageError
from resumer.runfolder import rewind


class Checkpointing:
    def __init__(self, state: RunState) -> None:
        self._state, self._settings = state, state.config.checkpoint
        self.saver = Saver(state.folder, self._settings, state.ranks, state.console)
        self._saved: tuple[Progress, bytes] | None = None
        self._early_at: int | None = None  # a step saved before its boundary, which may have changed since
        self._glimpse = ""  # of the tensors, at a save after which the user's code went on
        self._resumed: StoredCheckpoint | None = None
        self._marks: dict[str, CurveMark] = {}
        self.requested = False

    def _fingerprint(self) -> tuple[Progress, bytes]:
        # Values may differ by rank, and all ranks must come to one decision.
        return copy(self._state.progress), self._state.encoded_values()[0] if self._state.ranks.size == 1 else b""

    def note_resumed(self, checkpoint: StoredCheckpoint) -> None:
        self._saved, self._early_at, self._resumed = self._fingerprint(), None, checkpoint

    def _has_changed(self) -> bool:
        return self._saved is None or self._saved[0] != self._state.progress or self._saved != self._fingerprint()

    def _save(self, last: bool = False) -> None:
        self.saver.join()
        draft, files = self._state.capture()
        self._spare_what_would_be_lost(files)
        self.saver.save(draft, files, self._state.curves.open_files(), last)
        self._saved = copy(draft.progress), files["state.json"].header if self._state.ranks.size == 1 else b""

    def _spare_what_would_be_lost(self, files: Mapping[str, TensorFile]) -> None:
        """The resumed step is saved again if it owed a validation, and after an edit that may drop tensors."""
        state, (resumed, self._resumed) = self._state, (self._resumed, None)
        if not resumed or resumed.step != state.progress.step or not state.ranks.is_chief:
            return
        now = {(name, key, entry[:2]) for name, file in files.items() for key, entry in file.entries.items()}
        own = {name: listed for name, listed in resumed.manifest.files.items() if section_and_rank(name)[1] == 0}
        if any((name, key, entry[:2]) not in now for name in own for key, entry in own[name].tensors.items()):
            with disk.reporting(f"set step {resumed.step} aside before saving it anew"):
                kept = state.folder.show(rewind.keep_copy(state.folder, resumed.step))
            state.console.say(f"step {resumed.step} as it was before the edit is kept in {kept}")

    def save_now(self) -> None:
        self._save()
        self._early_at, self._glimpse = self._state.progress.step, self._state.live.layers.glimpse()

    def at_boundary(self, cadence: Cadence, requested: bool) -> None:
        """Save if that is due, or `requested` on any rank."""
        self.requested = False
        due = self._is_milestone(cadence) | cadence.due("checkpoint", self._settings.every)
        saved_early = self._early_at == self._state.progress.step
        if requested or ((due or saved_early) and self._has_changed()) or (saved_early and self._tensors_changed()):
            self._save()
        self._early_at = None

    def _tensors_changed(self) -> bool:
        return self._glimpse != self._state.live.layers.glimpse()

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

    def end_training(self) -> None:
        self._state.live.end_training()
        self._glimpse, self._marks = self._state.live.layers.glimpse(), self._state.curves.marks()

    def save_afterthoughts(self, cadence: Cadence) -> None:
        """Add to a finished run what was logged or put into `state` after its loop, but never other weights."""
        if self._state.ranks.size == 1 and (self._has_changed() or self._marks != self._state.curves.marks()):
            if self._tensors_changed():
                self._state.console.warn("the model was changed after the loop, so nothing from after it is saved")
            else:
                self._saved = None
                self.save_last(cadence)

    def wait(self) -> None:
        self.saver.join()
        if failure := self.saver.failure():
            raise StorageError(failure)
