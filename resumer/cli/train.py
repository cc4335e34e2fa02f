"""resumer train"""

import os
import signal
import sys
import warnings
from collections.abc import Sequence
from types import FrameType

import click

from resumer.cli import configuring
from resumer.config.intervals import Interval
from resumer.config.schema import Config
from resumer.distributed.lifetime import STOP_SIGNALS
from resumer.errors import ConfigError, ConfigWarning
from resumer.launch import child, loading, policy
from resumer.launch.child_status import ChildStatus


def _duration(_: click.Context, __: click.Parameter, text: str | None) -> Interval | None:
    if text is None:
        return None
    for spelling in (text, f"{text} s"):
        try:
            interval = Interval.parse(spelling)
        except ValueError:
            continue
        if interval.unit == "seconds" and interval.amount:
            return interval
    raise click.BadParameter(f"{text!r} is not a time above zero; write it like 90, 30s, 10min or 1h")


@click.command("train", cls=configuring.TakesOverrides)
@configuring.config_arguments
@click.option(
    "--nproc", type=click.IntRange(min=1), default=1, metavar="N", help="Train in N processes, data-parallel."
)
@click.option("--restarts", type=click.IntRange(min=0), metavar="N", help="Start again after a crash, up to N times.")
@click.option(
    "--hang-timeout",
    callback=_duration,
    metavar="T",
    help="After this long without progress (90, 30s, 10min), dump all stacks and start again: "
    f"{policy.RESTARTS_FOR_HANGS} times, unless --restarts says otherwise.",
)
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
    _leave_on_signals()
    path = configuring.config_path(config, config_option)
    try:
        if status := ChildStatus.take_from_environment():
            exit_code = _train_as_child(status, path, overrides)
        elif nproc > 1 or restarts or hang_timeout:
            exit_code = _launch(path, overrides, nproc, restarts, hang_timeout)
        else:
            exit_code = _train(loading.checked_config(path, overrides))
    finally:
        _ignore_signals()
    sys.exit(exit_code)


def _train(settings: Config, status: ChildStatus | None = None) -> int:
    trainer = loading.trainer_class(settings, _leave_on_signals)(settings)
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
    from resumer.launch.launcher import Launch, Launcher
    from resumer.runfolder.folder import RunFolder

    if os.environ.get("PADDLE_TRAINERS_NUM", "1") != "1":
        raise ConfigError(
            "--nproc, --restarts and --hang-timeout start processes of their own, but this one is already a rank "
            "(PADDLE_TRAINERS_NUM is set).\nUse either them or paddle.distributed.launch."
        )
    settings = loading.checked_config(path, overrides)
    if not os.path.isfile(path):
        raise ConfigError(f"{path} can be read only once, and each process reads the config; put it in a file")
    arguments = ["--config", path, *(f"--override={override}" for override in overrides)]
    launch = Launch(
        command=[sys.executable, "-m", "resumer", "train", *arguments],
        folder=RunFolder.at(settings.run_dir or ""),
        ranks=ranks,
        restarts=restarts if restarts is not None else policy.RESTARTS_FOR_HANGS if timeout else 0,
        hang_timeout=timeout,
        time_limit=settings.train.time_limit,
    )
    return Launcher(launch).run()


def _leave_on_signals() -> None:
    """Outside the Supervisor there is nothing to save, but the exit code must still say what happened."""

    def leave(number: int, _: FrameType | None) -> None:
        _ignore_signals()
        sys.exit(policy.exit_code_for(number))

    for number in STOP_SIGNALS:
        if number.name != "SIGHUP":
            signal.signal(number, leave)


def _ignore_signals() -> None:
    """Launchers and schedulers repeat SIGTERM, which must not change the exit code of a run that is leaving."""
    for number in STOP_SIGNALS:
        if number != signal.SIGINT:
            signal.signal(number, signal.SIG_IGN)
