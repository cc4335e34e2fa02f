"""From a config file to the user's Trainer class, in a process that has not loaded Paddle yet."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from resumer.config import references
from resumer.config.loading import load_config
from resumer.config.schema import Config
from resumer.distributed.lifetime import signals_held

if TYPE_CHECKING:
    from resumer.trainer import Trainer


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
