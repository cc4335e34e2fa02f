"""resumer train"""

import signal
import sys
from types import FrameType

import click

from resumer.cli import configuring
from resumer.ranks.lifetime import STOP_SIGNALS

STOPPED = 75


@click.command("train", cls=configuring.TakesOverrides)
@configuring.config_arguments
def command(config: str | None, config_option: str | None, overrides: tuple[str, ...]) -> None:
    """Start the run that CONFIG describes, or continue it.

    \b
    Example:
      resumer train configs/digits.yaml -o train.epochs=20 optimizer.learning_rate=3e-4
    """
    _leave_on_signals()
    settings = configuring.checked_config(configuring.config_path(config, config_option), overrides)
    try:
        result = configuring.trainer_class(settings, _leave_on_signals)(settings).run()
    finally:
        _ignore_signals()
    sys.exit(0 if result.status == "finished" else STOPPED)


def _leave_on_signals() -> None:
    """Outside the Supervisor there is nothing to save, but the exit code must still say what happened."""

    def leave(number: int, _: FrameType | None) -> None:
        _ignore_signals()
        sys.exit(128 + number if number in (signal.SIGINT, signal.SIGTERM) else STOPPED)

    for number in STOP_SIGNALS:
        if number.name != "SIGHUP":
            signal.signal(number, leave)


def _ignore_signals() -> None:
    """Launchers and schedulers repeat SIGTERM, which must not change the exit code of a run that is leaving."""
    for number in STOP_SIGNALS:
        if number != signal.SIGINT:
            signal.signal(number, signal.SIG_IGN)
