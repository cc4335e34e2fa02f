"""The arguments that name a config, and the way from them to a Trainer."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from resumer.config import references
from resumer.config.loading import load_config
from resumer.config.schema import Config
from resumer.ranks.lifetime import signals_held

if TYPE_CHECKING:
    from resumer.trainer import Trainer


class TakesOverrides(click.Command):
    """Lets one `-o` take several values: `-o a=1 b=2` reads as `-o a=1 -o b=2`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spelt_out: list[str] = []
        for argument in args:
            follows_override = spelt_out[-2:-1] in (["-o"], ["--override"])
            is_one_too = "=" in argument and not argument.startswith("-") and not os.path.isfile(argument)
            spelt_out += ["-o", argument] if follows_override and is_one_too else [argument]
        return super().parse_args(ctx, spelt_out)


def config_arguments(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds `CONFIG`, `-c CONFIG` and `-o`, as the parameters `config`, `config_option` and `overrides`."""
    for add in (
        click.option("-o", "--override", "overrides", multiple=True, metavar="KEY=VALUE...", help="Change settings."),
        click.option("-c", "--config", "config_option", metavar="CONFIG", help="Another way to name CONFIG."),
        click.argument("config", required=False),
    ):
        command = add(command)
    return command


def config_path(config: str | None, config_option: str | None) -> str:
    if (config is None) == (config_option is None):
        raise click.UsageError("name one config, as CONFIG or with -c; an override is -o key=value")
    return config or config_option or ""


def checked_config(path: str, overrides: Sequence[str]) -> Config:
    """Comes before Paddle is loaded, so that a mistake is told at once."""
    config = load_config(path, overrides)
    if config.trainer is None:
        raise config.mistake("trainer", "not set, and the command line needs it: write `trainer: my_file.py:MyTrainer`")
    return config


def trainer_class(config: Config, on_paddle_loaded: Callable[[], None] = lambda: None) -> type["Trainer"]:
    """Load Paddle, quietly, and then the user's code."""
    os.environ.setdefault("GLOG_minloglevel", "2")
    with signals_held():  # Paddle sets a SIGTERM handler that prints a C++ trace
        from resumer.trainer import Trainer

        on_paddle_loaded()
    mistake = partial(config.mistake, "trainer")
    found = references.resolve(config.trainer or "", mistake)
    if not (isinstance(found, type) and issubclass(found, Trainer)):
        raise mistake(f"{config.trainer} is not a subclass of resumer.Trainer")
    return found
