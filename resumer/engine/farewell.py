"""The last line that a start prints."""

from resumer.engine.state import RunState


def stopped(step: int, reason: str | None) -> str:
    saved = " and saved" * bool(step)
    return f"stopped at step {step} ({reason}){saved}; run the same command again to continue"


def finished(state: RunState, already: bool) -> str:
    progress, patience = state.progress, state.config.validate.patience
    text = f"{state.folder.shown} {'has already finished' if already else 'finished'} at step {progress.step}"
    if patience and progress.scores.since_best >= patience:
        text += f", after {patience} validations without a better score"
    if best := progress.scores.best:
        text += f"; best {progress.scores.monitor} {best.value:.4g} at step {best.step}"
    return text
