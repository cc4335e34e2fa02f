"""From a locked run folder to a state that is ready for its next step."""

import math

from resumer.checkpoint.progress import PassedOver
from resumer.checkpoint.stored import StoredCheckpoint
from resumer.engine import environment, resuming
from resumer.engine.mirroring import Mirroring
from resumer.engine.state import RunState
from resumer.engine.tenancy import Tenancy
from resumer.errors import CheckpointError

_SUMMARY_LINES = 300


def start(
    state: RunState, tenancy: Tenancy, mirroring: Mirroring, plan: resuming.Planner | None
) -> StoredCheckpoint | None:
    """Resume, initialise or begin afresh. Gives the checkpoint that was resumed."""
    state.check_user_values()
    choice = resuming.choose(state, mirroring)
    checkpoint = choice.checkpoint
    changes = resuming.resume(state, checkpoint, choice.fresh, plan) if checkpoint else _begin(state, plan)

    def move_in() -> None:
        resuming.set_aside(state, choice)
        tenancy.settle(checkpoint)

    state.ranks.by_chief(move_in)
    tenancy.check_shared()
    state.progress.passed_over = _passes(state, keep_later=not changes.steer_training)
    for conflict in (*environment.conflicts(), *state.live.unrepeatable()):
        state.console.warn(conflict)
    if checkpoint is None:
        state.console.say(
            f"starting {state.folder.shown}" + f" at step {state.progress.step}" * bool(state.progress.step)
        )
        state.curves.text("model", _summary(state))
    elif not (state.progress.finished and state.at_end):
        epoch = f" (epoch {state.progress.epoch})" * bool(state.feeds.state_dict())
        state.console.say(f"resumed {state.folder.shown} from step {checkpoint.step}{epoch}")
    resuming.report(state, changes)
    return checkpoint


def _begin(state: RunState, plan: resuming.Planner | None) -> resuming.Changes:
    if state.live.were_trained:
        state.console.warn(
            "this model was trained before, but the run has no checkpoint; build it anew to start afresh"
        )
    if state.average:
        state.average.reset()
    changes = resuming.Changes()
    if state.config.init.source:
        from resumer.engine.initialising import initialise

        changes = initialise(state, plan)
    state.ranks.broadcast(state.live.layers.parameters().values() if not state.progress.step else ())
    if state.average and not state.average.count:
        state.average.reset()
    return changes


def _passes(state: RunState, keep_later: bool) -> tuple[PassedOver, ...]:
    """Steps past the checkpoint that were not finite are passed over again, unless an edit has changed the path."""
    known = {passed.step: passed for passed in (*state.progress.passed_over, *state.record.passed_over)}
    keep_later = keep_later and state.config.guard.on_nan != "fail"
    return tuple(passed for step, passed in sorted(known.items()) if keep_later or step <= state.progress.step)


def roll_back(state: RunState, plan: resuming.Planner | None) -> StoredCheckpoint:
    """Return to the last good checkpoint, as a new start would."""
    choice, passes = resuming.choose(state, None), state.progress.passed_over
    checkpoint = choice.checkpoint
    if checkpoint is None:
        raise CheckpointError(f"{state.folder.shown} has no checkpoint to roll back to")
    changes = resuming.resume(state, checkpoint, choice.fresh, plan)
    state.progress.passed_over = passes

    def trim() -> None:
        resuming.set_aside(state, choice)
        state.curves.open(checkpoint.manifest.curves, checkpoint.step)

    state.ranks.by_chief(trim)
    state.record = state.ranks.by_chief(lambda: state.folder.record() or state.record)
    state.console.say(f"rolled back to step {checkpoint.step}")
    resuming.report(state, changes)
    return checkpoint


def _summary(state: RunState) -> str:
    forms = {name.partition("/")[2]: form for name, form in state.live.expectation().tensors.items()}
    width, values = max(map(len, forms), default=0), sum(math.prod(shape) for _, shape in forms.values())
    lines = [f"{name:{width}}  {dtype} {list(shape)}" for name, (dtype, shape) in forms.items()]
    return "\n".join([f"{len(forms)} tensors, {values:,} values", *lines[:_SUMMARY_LINES]])
