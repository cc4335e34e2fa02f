"""resumer rewind"""

import shlex
from pathlib import Path

import click

from resumer.checkpoints import history, locating, lock, rewinding
from resumer.checkpoints.checkpoint import StoredCheckpoint
from resumer.checkpoints.folder import RunFolder, checkpoint_name, step_of


@click.command("rewind")
@click.argument("run", type=click.Path(path_type=Path))
@click.option("--to", required=True, metavar="STEP|best|0|PATH", help="0 starts over; PATH brings back one set aside.")
def command(run: Path, to: str) -> None:
    """Make an earlier checkpoint the run's latest. Later ones are set aside, not deleted.

    \b
    Example:
      resumer rewind runs/digits --to best
    """
    folder = locating.run_folder(run)
    if folder is None:
        raise locating.absent(run)
    with lock.holding(folder):
        target, before = _target(folder, to), folder.steps()
        step, newest = target.step if target else 0, max(before, default=None)
        if newest == (target and step) and (target is None or target.path.samefile(before[step])):
            click.echo(f"{folder.shown} is at step {step} already")
            return
        aside = rewinding.rewind(folder, target, "rewound")
        history.append(folder, "rewind", step, f"from step {newest or 0}")
    click.echo(f"{folder.shown} " + (f"continues from step {step}" if target else "starts over") + " at its next start")
    if moved := sorted(filter(lambda found: found is not None, (step_of(path.name) for path in aside.iterdir()))):  # type: ignore[type-var]
        last = shlex.quote(folder.show(aside / checkpoint_name(moved[-1] or 0)))
        click.echo(f"Set aside:  step{'s' * (len(moved) > 1)} {', '.join(map(str, moved))}, in {folder.show(aside)}")
        click.echo(f"Undo:       resumer rewind {shlex.quote(folder.shown)} --to {last}")


def _target(folder: RunFolder, to: str) -> StoredCheckpoint | None:
    if to.isdecimal() and int(to) == 0:
        return None
    if to == "best" or to.isdecimal() or step_of(to) is not None:
        return locating.locate(folder.shown, to)
    return locating.locate(folder.path / to if (folder.path / to).exists() and not Path(to).exists() else to)
