"""Which checkpoints stay, and why. Nothing else ever deletes one."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from resumer.checkpoint import disk, shared
from resumer.checkpoint.manifest import DamageError, Manifest
from resumer.checkpoint.progress import Progress
from resumer.checkpoint.stored import StoredCheckpoint
from resumer.config.intervals import Interval
from resumer.errors import ResumerError
from resumer.runfolder.folder import RunFolder

if TYPE_CHECKING:
    from resumer.config.schema import CheckpointSettings


class Rules(NamedTuple):
    """The `checkpoint.keep_*` settings, apart from the schema, which is slow to import."""

    keep_last: int | None
    keep_every: Interval | None
    keep_best: int

    @classmethod
    def of(cls, settings: "CheckpointSettings") -> "Rules":
        return cls(settings.keep_last, settings.keep_every, settings.keep_best)

    @classmethod
    def recorded_in(cls, manifest: Manifest) -> "Rules":
        last, every, best = (manifest.settings.get(f"checkpoint.{name}") for name in cls._fields)
        return cls(last, Interval.parse(every) if every else None, best or 0)


def reasons_to_keep(
    steps: Collection[int], progress: Progress, rules: Rules, finite: Iterable[int] = ()
) -> dict[int, list[str]]:
    """For each step, the rules that keep it; an empty list means it goes.

    `finite` names the sound checkpoints when the newest is not one of them: those all stay.
    """
    newest_first = sorted(steps, reverse=True)
    ranked = [score.step for score in progress.scores.ranking if score.step in steps]
    every = rules.keep_every
    if every and every.unit == "steps":
        milestones = [step for step in steps if step % every.amount == 0]
    else:
        milestones = list(progress.milestones) if every else []
    kept_for = {
        "newest": newest_first[:1],
        "recent": newest_first[1 : rules.keep_last],
        "best": ranked[:1],
        "among the best": ranked[1 : rules.keep_best],
        f"every {every}": milestones,
        "settings edited here": progress.edited_at,
        "finite": finite,
    }
    reasons: dict[int, list[str]] = {step: [] for step in sorted(steps)}
    for reason, kept in kept_for.items():
        for step in reasons.keys() & set(kept):
            reasons[step].append(reason)
    return reasons


def prune(folder: RunFolder, newest: Manifest, rules: Rules) -> None:
    """Delete what no rule keeps. Call it only once `newest` is durable."""
    present = folder.steps()
    finite = [] if newest.finite else [step for step, path in present.items() if _may_be_finite(path)]
    for step, reasons in reasons_to_keep(present, newest.progress, rules, finite).items():
        if not reasons and step < newest.progress.step:
            # Renamed first, so that a kill never leaves half a checkpoint under a checkpoint's name.
            doomed = folder.checkpoints / f".{folder.checkpoint(step).name}.deleted"
            disk.remove(doomed)
            disk.rename(present[step], doomed)
            disk.remove(doomed)
    if folder.shared.is_dir():
        for name in shared.unused(os.listdir(folder.shared), chain([newest], _manifests(folder))):
            disk.remove(folder.shared / name)


def _manifests(folder: RunFolder) -> Iterator[Manifest]:
    """Of the run's checkpoints, and of those set aside, which a rewind can bring back."""
    asides = folder.set_aside.iterdir() if folder.set_aside.is_dir() else ()
    # Not a glob, which takes a folder that it cannot list for an empty one.
    set_aside = (path for aside in asides if aside.is_dir() for path in aside.iterdir())
    for path in chain(folder.steps().values(), set_aside):
        with suppress(DamageError):
            yield StoredCheckpoint.open(path).manifest


def _may_be_finite(path: Path) -> bool:
    try:
        return StoredCheckpoint.open(path).manifest.finite
    except ResumerError:
        return True
