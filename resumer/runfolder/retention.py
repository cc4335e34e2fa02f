"""Which checkpoints stay, and why. Nothing else ever deletes one."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from resumer.checkpoint import shared
from resumer.checkpoint.manifest import DamageError, Manifest
from resumer.checkpoint.progress import Progress
from resumer.checkpoint.stored import StoredCheckpoint
from resumer.config.intervals import Interval
from resumer.errors import ResumerError
from resumer.runfolder.folder import RunFolder

if TYPE_CHECKING:
    from resumer.config.schema import CheckpointSettings


_PASSING = {"newest", "recent", "finite"}  # these reasons can end, as can those of a score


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
        "a training loop ended here": progress.phase_ends[: -1 if progress.finished else None],
        "finite": finite,
    }
    reasons: dict[int, list[str]] = {step: [] for step in sorted(steps)}
    for reason, kept in kept_for.items():
        for step in reasons.keys() & set(kept):
            reasons[step].append(reason)
    return reasons


class Retention:
    """Applies the rules to a run folder. It forgets what stays for good, so a save costs no more as the run grows."""

    def __init__(self, folder: RunFolder, rules: Rules) -> None:
        self._folder, self.rules = folder, rules
        self._undecided: set[int] = set()
        self._rewinds: int | None = None  # for which that set holds
        self._shared: set[str] | None = None  # the newest checkpoint's shared files, when all were last looked through

    def prune(self, newest: Manifest) -> None:
        """Delete what no rule keeps. Call it only once `newest` is durable."""
        if self.rules.keep_last is not None:
            self._prune_steps(newest)
        if self._shared != set(newest.shared):
            self._prune_shared(newest)

    def _prune_steps(self, newest: Manifest) -> None:
        if self._rewinds != newest.rewinds:
            self._undecided, self._rewinds = set(self._folder.steps()), newest.rewinds
        steps, progress = self._undecided, newest.progress
        steps.add(progress.step)
        finite = [] if newest.finite else self._finite(steps)
        ranked = {score.step for score in progress.scores.ranking}
        for step, reasons in reasons_to_keep(steps, progress, self.rules, finite).items():
            if not reasons and step < progress.step:
                self._delete(step, newest.run_id)
            elif reasons and not _PASSING.intersection(reasons) and step not in ranked:
                steps.remove(step)

    def _prune_shared(self, newest: Manifest) -> None:
        folder = self._folder
        if folder.shared.is_dir():
            for name in shared.unused(os.listdir(folder.shared), chain([newest], _manifests(folder))):
                folder.mover.remove(folder.shared / name)
        self._shared = set(newest.shared)

    def spare_step(self, progress: Progress) -> int | None:
        """The oldest checkpoint that is kept, if at all, only for being recent."""
        steps = self._folder.steps()
        if self.rules.keep_last is None or not steps:
            return None
        finite = [] if self._finite([max(steps)]) else self._finite(steps)
        reasons = reasons_to_keep(steps, progress, self.rules, finite)
        return next((step for step in steps if reasons[step] in ([], ["recent"])), None)

    def make_way(self, draft: Manifest) -> int | None:
        """There is no room for `draft`: delete the spare step, and give it."""
        if (step := self.spare_step(draft.progress)) is not None:
            self._delete(step, draft.run_id)
        return step

    def _delete(self, step: int, run_id: str) -> None:
        manifest = self._manifest(step)
        if manifest is None or manifest.run_id == run_id:
            self._folder.mover.delete(self._folder.checkpoint(step))
        self._undecided.discard(step)
        self._shared = None

    def _finite(self, steps: Iterable[int]) -> list[int]:
        """With those that may be."""
        return [step for step in steps if not (manifest := self._manifest(step)) or manifest.finite]

    def _manifest(self, step: int) -> Manifest | None:
        try:
            return StoredCheckpoint.open(self._folder.checkpoint(step)).manifest
        except ResumerError:
            return None


def _manifests(folder: RunFolder) -> Iterator[Manifest]:
    """Of the run's checkpoints, and of those set aside, which a rewind can bring back."""
    asides = folder.set_aside.iterdir() if folder.set_aside.is_dir() else ()
    # Not a glob, which takes a folder that it cannot list for an empty one.
    set_aside = (path for aside in asides if aside.is_dir() for path in aside.iterdir())
    for path in chain(folder.steps().values(), set_aside):
        with suppress(DamageError):
            yield StoredCheckpoint.open(path).manifest
