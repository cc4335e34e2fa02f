"""Opens or verifies a run's checkpoints without its lock, while a live run may be saving and pruning them."""

from dataclasses import dataclass
from pathlib import Path

from resumer.checkpoint.manifest import DamageError, Manifest
from resumer.checkpoint.stored import StoredCheckpoint
from resumer.runfolder.folder import RunFolder


@dataclass(frozen=True)
class Finding:
    """A checkpoint with its manifest, or else with what is wrong with it."""

    step: int | None
    path: Path
    manifest: Manifest | None = None
    damage: str | None = None


def examine(step: int | None, path: Path, checksums: bool) -> Finding:
    """`step` is the one that the folder's name promises."""
    try:
        checkpoint = StoredCheckpoint.open(path)
        if step not in (None, checkpoint.step):
            raise DamageError(f"its manifest is that of step {checkpoint.step}")
        return Finding(checkpoint.step, path, (checkpoint.verify() if checksums else checkpoint).manifest)
    except DamageError as damage:
        return Finding(step, path, damage=str(damage))


def examine_run(folder: RunFolder, checksums: bool) -> list[Finding]:
    """By rising step. A checkpoint that was pruned or replaced while it was read is not damaged."""
    while True:
        listed = {step: (path, _identity(path)) for step, path in folder.steps().items()}
        findings = []
        for step, (path, identity) in listed.items():
            finding = examine(step, path, checksums)
            if finding.manifest or (identity and _identity(path) == identity):
                findings.append(finding)
        if findings or folder.steps().keys() == listed.keys():
            return findings


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
