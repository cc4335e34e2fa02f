"""Loads a checkpoint to look at, not to train from: no lock, no optimizer, nothing written."""

import os
from pathlib import Path

from resumer.checkpoint import fit
from resumer.engine.state import RunState
from resumer.errors import CheckpointError
from resumer.runfolder import locating


def load(state: RunState, at: int | str | os.PathLike[str] | None) -> None:
    """`at` is "best", a step, None for the latest, or the path of any checkpoint."""
    in_this_run = at is None or str(at) in ("best", "latest") or str(at).isdecimal()
    if in_this_run:
        checkpoint = locating.locate(state.folder.path, None if at is None else str(at))
    else:
        checkpoint = locating.locate(Path(str(at)))
    misfits = [d for d in fit.differences(checkpoint, state.live.expectation()) if d.optimizer is None]
    if misfits:
        lines = [f"{checkpoint.path} does not fit this model", *fit.table(misfits)]
        raise CheckpointError("\n".join([*lines, "Use the config that it was trained with."]))
    state.restore(checkpoint, [fit.Difference(name, "", "", optimizer=name) for name in state.live.optimizers])
