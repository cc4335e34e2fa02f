"""Brings a run to where its latest usable checkpoint stands, and says what has changed since."""

import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from resumer.checkpoint import fit
from resumer.checkpoint.progress import Horizon, Scores
from resumer.checkpoint.stored import StoredCheckpoint
from resumer.config.edits import Edit, edits_between
from resumer.engine import environment
from resumer.engine.mirroring import Mirroring
from resumer.engine.state import RunState
from resumer.runfolder import history, rewind, search
from resumer.runfolder.folder import checkpoint_name

_LENGTH_KEYS = {"train.steps", "train.epochs", "train.batch_size", "train.drop_last"}

Planner = Callable[[Horizon], None]  # gives the optimizers new schedulers for a run of this length


@dataclass
class Changes:
    """How this start differs from the checkpoint's."""

    edits: list[Edit] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)  # further things to say

    @property
    def steer_training(self) -> bool:
        return any(edit.steers_training for edit in self.edits)


def choose(state: RunState, mirroring: Mirroring | None) -> search.Choice:
    """The chief searches the run folder, and the mirror if one is given; every rank gets its choice."""
    folder, expectation = state.folder, state.live.expectation()

    def among(candidates: Iterable[tuple[int, Path]]) -> search.Choice:
        differences = partial(fit.differences, live=expectation)
        return search.choose(folder, candidates, differences, state.config.resume.reinit)

    def run_search() -> search.Choice:
        return mirroring.choose(among) if mirroring else among(reversed(folder.steps().items()))

    return state.ranks.by_chief(run_search)


def resume(
    state: RunState, checkpoint: StoredCheckpoint, fresh: Sequence[fit.Difference], plan: Planner | None
) -> Changes:
    """Restore the checkpoint, with the settings of this start."""
    manifest, planned_for = checkpoint.manifest, state.progress.horizon
    saved = state.restore(checkpoint, fresh)
    edits = edits_between(manifest.settings, state.settings)
    if plan:
        if not any(edit.key == "train.batch_size" for edit in edits):  # a DataLoader has its own
            edits += [replace(edit, key="train.batch_size") for edit in state.feeds.edits("", saved["streams"].get(""))]
        # Otherwise the saved length holds: a dataset that grows as the run goes must not bend the schedule on a resume.
        if any(edit.key in _LENGTH_KEYS for edit in edits) or state.progress.horizon == Horizon():
            state.progress.horizon = state.feeds.horizon(state.progress.step)
        if state.progress.horizon != planned_for:
            _plan_again(state, plan)
    state.schedules.restore(saved["schedules"], state.progress.step, state.progress.epoch)
    changes = Changes(edits + _unexplained(state.code_edits(saved), edits, configured=plan is not None))
    changes.edits += [Edit(f"{d.name} starts anew", d.saved, d.now) for d in fresh]
    _restart_scores(state, changes, model_changed=any(difference.optimizer is None for difference in fresh))
    changes.lines += _rate_lines(saved["rates"], state.schedules.rates(), always=changes.steer_training)
    before, now = set(manifest.tracked), set(state.live.tracked_names)
    changes.lines += [f"{name} is tracked from here on, and begins as it was built" for name in sorted(now - before)]
    changes.lines += [f"{name} is no longer tracked; its saved state is left out" for name in sorted(before - now)]
    for difference in environment.differences(manifest.environment, environment.describe(state.ranks.size)):
        state.console.warn(difference)
    return changes


def follow_the_data(state: RunState, plan: Planner | None) -> None:
    """After the unnamed stream has jumped or changed its length: the epoch is its, and the run's length may change."""
    assert state.feeds.main
    progress, rates, saved = state.progress, state.schedules.rates(), state.schedules.state_dict()
    progress.epoch = state.feeds.main.position.epoch
    if plan:
        progress.horizon = state.feeds.horizon(progress.step)
        _plan_again(state, plan)
    state.schedules.restore(saved, progress.step, progress.epoch)
    for line in _rate_lines(rates, state.schedules.rates(), always=False):
        state.console.say(line)


def _plan_again(state: RunState, plan: Planner) -> None:
    state.schedules.reset()
    plan(state.progress.horizon)
    state.schedules.find()


def _unexplained(code_edits: list[Edit], edits: Sequence[Edit], configured: bool) -> list[Edit]:
    """An edit of the config shows in the objects built from it too, and is told once."""
    keys = {edit.key for edit in edits}
    echoes = {key.partition(".")[0] for key in keys} & {"optimizer", "scheduler"} if configured else set()
    echoes |= {"scheduler"} if configured and (echoes or keys & _LENGTH_KEYS) else set()
    echoes |= {"tensors without gradients"} if "train.freeze" in keys else set()
    return [edit for edit in code_edits if edit.key not in keys and edit.key.partition(".")[0] not in echoes]


def _restart_scores(state: RunState, changes: Changes, model_changed: bool) -> None:
    wanted, scores = state.config.validate, state.progress.scores
    if model_changed or (scores.monitor, scores.mode) != (wanted.monitor, wanted.mode):
        state.progress.scores = Scores(wanted.monitor, wanted.mode)
        state.schedules.forget_scores()
        changes.lines += ["the best score starts afresh"] if scores.best else []


def _rate_lines(before: Mapping[str, float], now: Mapping[str, Any], always: bool) -> list[str]:
    return [
        f"{name} of the next step: {before[name]:.6g} → {rate:.6g}"
        for name, rate in now.items()
        if name in before and (always or before[name] != rate)
    ]


def report(state: RunState, changes: Changes) -> None:
    """Show the changes everywhere, and keep the checkpoint from which an edit can be undone."""
    progress = state.progress
    lines = [f"edited {edit}" for edit in changes.edits] + changes.lines
    if lines:
        state.console.say("\n".join(f"  {line}" for line in lines))
        state.curves.text("edits", "\n".join(lines))
    if changes.edits and state.ranks.is_chief:
        history.append(state.folder, "edit", progress.step, "; ".join(map(str, changes.edits)))
    if changes.steer_training:
        progress.edited_at = tuple(sorted({*progress.edited_at, progress.step}))


def set_aside(state: RunState, choice: search.Choice) -> None:
    """Say why each newer checkpoint was passed over, and move it out of the way. The chief's job."""
    if not choice.rejected:
        return
    folder, passed_over = state.folder, rewind.record_of(state.folder).passed_over
    aside = rewind.rewind(folder, choice.checkpoint, choice.rejected[0].verdict)
    folder.write_record(replace(rewind.record_of(folder), passed_over=passed_over))
    for rejection in choice.rejected:
        lines = [*rejection.lines(), f"It is now in {folder.show(aside)}."]
        if rejection.verdict != "damaged":
            path = shlex.quote(folder.show(aside / checkpoint_name(rejection.step)))
            lines.append(f"Bring it back:  resumer rewind {shlex.quote(folder.shown)} --to {path}")
        state.console.warn("\n".join(lines))
    history.append(folder, "rewind", state.progress.step, "; ".join(r.lines()[0].rstrip(":") for r in choice.rejected))


def forked(state: RunState) -> None:
    """A fork takes the progress of another run, but none of its checkpoints, the best included, nor its end."""
    scores = Scores(state.config.validate.monitor, state.config.validate.mode)
    state.progress = replace(
        state.progress, finished=False, ended_for_good=False, scores=scores, edited_at=(), milestones=()
    )
