"""Brings a mirror up to a run folder. A pass may be cut at any point: the next one does what is left."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

import xxhash

from resumer.checkpoint import disk, records
from resumer.checkpoint import manifest as manifests
from resumer.checkpoint.manifest import CurveMark, DamageError, FileEntry, Manifest
from resumer.config.schema import CheckpointSettings
from resumer.errors import ResumerError, StorageError
from resumer.mirror import Reporter, curves, reconciling, shared, survey
from resumer.mirror.link import Link
from resumer.mirror.stores import CHUNK
from resumer.mirror.survey import Copy, MirrorState
from resumer.runfolder import retention
from resumer.runfolder.folder import RunFolder, RunRecord, checkpoint_name

_MODEL = manifests.file_name("model", 0, "safetensors")


class AheadError(ResumerError):
    """The mirror knows more than the run folder, so writing to it would undo something."""


class Publisher:
    """Without `settings` nothing is pruned, and only the newest checkpoint is sent."""

    def __init__(self, folder: RunFolder, link: Link, settings: CheckpointSettings | None, reporter: Reporter) -> None:
        self._folder, self._link, self._settings, self._reporter = folder, link, settings, reporter
        self._copies: dict[int, Copy] = {}
        self._sent_curves: tuple[int, Mapping[str, CurveMark]] = (0, {})  # and the count of rewinds they hold for
        self._curves_fail = False  # then they go last, and hold back no checkpoint
        self._damaged: list[Manifest] = []
        self._shared_in_use: set[str] | None = None  # when the shared files were last pruned

    @property
    def newest_step(self) -> int | None:
        """The newest checkpoint that the mirror was last seen to hold."""
        return max(list(self._copies), default=None)

    def publish(self, is_outdated: Callable[[], bool] = lambda: False) -> None:
        """One pass. Once it `is_outdated`, checkpoints that are kept only for being recent are left to the next."""
        ours, local = self._folder.record(), reconciling.local_manifests(self._folder)
        if ours is None or ours.pending or ours != self._folder.record():
            return  # a rollback is moving things, and asks for a pass when it is done
        found = survey.take(self._link, self._copies)
        record = self._agree(ours, found)
        self._tidy(record, found)
        own = {step: m for step, m in local.items() if m and reconciling.belongs(m, record) and m not in self._damaged}
        newest = own[max(own)] if own else None
        if self._copies and max(self._copies) > max(local, default=-1):
            raise AheadError(f"it is at step {self.newest_step}, further than {self._folder.shown}")
        owes_curves = max(own, default=-1) >= max(self._copies, default=-1)
        if owes_curves and not self._curves_fail:  # first, so that a checkpoint is not there without them
            with suppress(StorageError, OSError):
                self._send_curves(found.curves, newest, record.rewinds)
        if newest:
            for step, is_essential in self._missing(own, newest):
                if is_essential or not is_outdated():
                    self._send(own[step])
        self._prune()
        if owes_curves and self._curves_fail:
            self._send_curves(curves.listed(self._link), newest, record.rewinds)

    def _send_curves(self, files: Mapping[str, int], newest: Manifest | None, rewinds: int) -> None:
        marks, (sent_at, sent) = newest.curves if newest else {}, self._sent_curves
        self._curves_fail = True
        curves.send(self._link, files, self._folder.path, marks, sent if sent_at == rewinds else {})
        self._curves_fail, self._sent_curves = False, (rewinds, marks)

    def _agree(self, ours: RunRecord, found: MirrorState) -> RunRecord:
        """run.json goes first: from then on nothing that a rewind abandoned can come back."""
        reconciling.check_same_run(ours, found, self._link.shown)
        if reconciling.rewound_elsewhere(ours, found):
            raise AheadError("the run was rewound elsewhere")
        record = reconciling.merged(ours, found)
        if record != found.record or not found.record_is_stored:
            self._link.put(survey.RECORD, records.encode(record, indent=2))
        disk.remove(reconciling.pending_rewind_file(self._folder))
        return record

    def _tidy(self, record: RunRecord, found: MirrorState) -> None:
        checkpoints = found.checkpoints
        self._copies = {
            s: c for s, c in checkpoints.items() if c.is_complete and reconciling.belongs(c.manifest, record)
        }
        for copy in found.leftovers:
            self._remove(copy)
        unwanted = [copy for step, copy in checkpoints.items() if step not in self._copies]
        for label, complete in (("rewound", True), ("damaged", False)):
            if leaving := [copy for copy in unwanted if copy.is_complete == complete]:
                self._set_aside(leaving, f"set-aside/{record.rewinds:04d}-{label}", found.curves if complete else {})

    def _set_aside(self, leaving: list[Copy], aside: str, curve_files: Mapping[str, int]) -> None:
        for name, size in curve_files.items():
            self._link.copy(name, f"{aside}/{name}", size)
        for copy in leaving:
            self._move(copy, f"{aside}/{checkpoint_name(copy.step)}")
        steps = ", ".join(str(copy.step) for copy in leaving)
        noun = "steps" if len(leaving) > 1 else "step"
        self._reporter.say(f"set aside on the mirror: {noun} {steps}, in {aside}")

    def _missing(self, own: dict[int, Manifest], newest: Manifest) -> list[tuple[int, bool]]:
        """The steps to send, the newest first, each with whether it is kept for more than being recent."""
        kept = self._reasons({*own, *self._copies}, newest) if self._settings else {newest.progress.step: ["newest"]}
        missing = []
        for step, manifest in reversed(own.items()):
            theirs = self._copies[step].manifest if step in self._copies else None
            differs = theirs is None or (manifest.created, manifest.files) != (theirs.created, theirs.files)
            if (
                kept.get(step)
                and differs
                and (not theirs or manifest is newest or reconciling.supersedes(manifest, theirs))
            ):
                missing.append((step, kept[step] != ["recent"]))
        return missing

    def _reasons(self, steps: set[int], newest: Manifest) -> dict[int, list[str]]:
        assert self._settings
        unsound = {step for step, copy in self._copies.items() if copy.manifest and not copy.manifest.finite}
        finite = () if newest.finite else steps - unsound
        return retention.reasons_to_keep(steps, newest.progress, retention.Rules.of(self._settings), finite)

    def _prune(self) -> None:
        """By what the mirror holds, not by what the run folder does: a new machine has few of the kept ones."""
        if self._settings and self._copies and (newest := self._copies[max(self._copies)].manifest):
            for step, reasons in self._reasons(set(self._copies), newest).items():
                if not reasons:
                    self._remove(self._copies.pop(step))
            in_use = [copy.manifest for copy in self._copies.values() if copy.manifest]
            if (keys := {key for manifest in in_use for key in manifest.shared}) != self._shared_in_use:
                shared.prune(self._link, in_use)
                self._shared_in_use = keys

    def _send(self, manifest: Manifest) -> None:
        step = manifest.progress.step
        path = self._folder.checkpoint(step)
        try:
            with ExitStack() as stack:
                # All are opened first, and so stay readable if retention removes them during a slow upload.
                raw = (path / manifests.NAME).read_bytes()
                files = {name: stack.enter_context((path / name).open("rb")) for name in manifest.files}
                self._upload(manifests.decode(raw, path), raw, files)
        except (FileNotFoundError, DamageError) as error:
            now = reconciling.local_manifests(self._folder).get(step)
            if now and now.created == manifest.created:  # else it was pruned or saved again, and a pass is due anyway
                self._damaged.append(manifest)
                self._reporter.warn(f"step {step} is damaged in {self._folder.shown}, so it is not mirrored: {error}")
                raise StorageError(f"step {step} could not be read") from None

    def _upload(self, manifest: Manifest, raw: bytes, files: Mapping[str, BinaryIO]) -> None:
        step = manifest.progress.step
        place, old = survey.place_of(step), self._copies.get(step)
        if manifest.files.keys() != files.keys():
            raise DamageError("its files have changed")
        shared.send(self._link, manifest, self._folder.shared, self._upload_file)
        if old and old.place == place:
            old = self._copies[step] = self._move(old, survey.replaced_place_of(step))
        for name, entry in manifest.files.items():
            self._link.write(f"{place}/{name}", _checked(files[name], name, entry), entry.size)
        self._link.put(f"{place}/{manifests.NAME}", raw)
        sizes = {name: entry.size for name, entry in manifest.files.items()} | {manifests.NAME: len(raw)}
        self._copies[step] = Copy(step, place, sizes, manifest)
        self._reporter.note(f"mirrored step {step}")
        if old and old.manifest and _weights(old.manifest) != _weights(manifest):
            # Not a second save of the step: two run folders went their own ways during an outage.
            self._set_aside([old], f"set-aside/{manifest.rewinds:04d}-diverged", {})
        elif old:
            self._remove(old)

    def _upload_file(self, name: str, path: Path, entry: FileEntry) -> None:
        with path.open("rb") as file:
            self._link.write(name, _checked(file, path.name, entry), entry.size)

    def _move(self, copy: Copy, place: str) -> Copy:
        for name in sorted(copy.files, key=lambda name: name == manifests.NAME):
            self._link.copy(f"{copy.place}/{name}", f"{place}/{name}", copy.files[name])
        self._remove(copy)
        return Copy(copy.step, place, copy.files, copy.manifest)

    def _remove(self, copy: Copy) -> None:
        self._link.remove(f"{copy.place}/{manifests.NAME}")  # first, so that what a cut leaves is no checkpoint
        self._link.remove(copy.place)


def _weights(manifest: Manifest) -> object:
    return manifest.files.get(_MODEL), manifest.shared


def _checked(file: BinaryIO, name: str, entry: FileEntry) -> Iterator[bytes]:
    digest = xxhash.xxh3_64()
    while True:
        with disk.reporting(f"read {name}"):
            chunk = file.read(CHUNK)
        if not chunk:
            break
        digest.update(chunk)
        yield chunk
    if digest.hexdigest() != entry.checksum:
        raise DamageError(f"{name} fails its checksum")
