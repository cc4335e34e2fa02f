"""resumer train"""

import os
import sys
import warnings
from collections.abc import Sequence

import click

from resumer.cli import configuring, looking_after
from resumer.config.intervals import Interval
from resumer.config.schema import Config
from resumer.errors import ConfigError, ConfigWarning
from resumer.launch import child, loading, policy
from resumer.launch.child_status import ChildStatus


@click.command("train", cls=configuring.TakesOverrides)
@configuring.config_arguments
@click.option(
    "--nproc", type=click.IntRange(min=1), default=1, metavar="N", help="Train in N processes, data-parallel."
)
@looking_after.options
def command(
    config: str | None,
    config_option: str | None,
    overrides: tuple[str, ...],
    nproc: int,
    restarts: int | None,
    hang_timeout: Interval | None,
) -> None:
    """Start the run that CONFIG describes, or continue it.

    \b
    Examples:
      resumer train configs/digits.yaml -o train.epochs=20 optimizer.learning_rate=3e-4
      resumer train configs/digits.yaml --nproc 2 --restarts 5 --hang-timeout 10min
    """
    looking_after.leave_on_signals()
    path = configuring.config_path(config, config_option)
    try:
        if status := ChildStatus.take_from_environment():
            exit_code = _train_as_child(status, path, overrides)
        elif nproc > 1 or restarts or hang_timeout:
            exit_code = _launch(path, overrides, nproc, restarts, hang_timeout)
        else:
            exit_code = _train(loading.checked_config(path, overrides))
    finally:
        looking_after.ignore_signals()
    sys.exit(exit_code)


def _train(settings: Config, status: ChildStatus | None = None) -> int:
    trainer = loading.trainer_class(settings, looking_after.leave_on_signals)(settings)
    if status:
        from resumer.trainer import construction_of

        child.abort_quietly(status)
        construction_of(trainer).probe.observers.append(child.Launched(status))
    return 0 if trainer.run().status == "finished" else policy.STOPPED


def _train_as_child(status: ChildStatus, path: str, overrides: Sequence[str]) -> int:
    with child.answering_to(status):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConfigWarning)  # the launcher has shown them
            settings = loading.checked_config(path, overrides)
        return _train(settings, status)


def _launch(path: str, overrides: Sequence[str], ranks: int, restarts: int | None, timeout: Interval | None) -> int:
    looking_after.check_not_a_rank()
    settings = loading.checked_config(path, overrides)
    if not os.path.isfile(path):
        raise ConfigError(f"{path} can be read only once, and each process reads the config; put it in a file")
    arguments = ["--config", path, *(f"--override={override}" for override in overrides)]
    return looking_after.launch(
        [sys.executable, "-m", "resumer", "train", *arguments], settings, ranks, restarts, timeout
    )
