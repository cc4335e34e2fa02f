"""The settings of `resumer run` and `%%resume`."""

import os
from collections.abc import Sequence

from resumer.config.loading import load_config
from resumer.config.mistakes import validated
from resumer.config.schema import Config, Places
from resumer.errors import ConfigError

_ALLOWED = ("seed", "checkpoint", "log", "train.time_limit")


def config_for(run_dir: str, overrides: Sequence[str]) -> Config:
    for key in (override.partition("=")[0].strip() for override in overrides):
        if not f"{key}.".startswith(tuple(f"{allowed}." for allowed in _ALLOWED)):
            raise ConfigError(
                f"-o {key}: a script takes only seed, checkpoint.*, log.* and train.time_limit.\n"
                "It keeps its own schedule and data; put its own arguments after its name."
            )
    defaults = {"run_dir": run_dir, "train": {"steps": 1}, "checkpoint": {"every": "auto", "share_frozen": True}}
    data = load_config(defaults, overrides).model_dump(by_alias=True, exclude_unset=True)
    del data["train"]["steps"]  # only the script knows its length
    if (mirror := data["checkpoint"].get("mirror")) and "://" not in mirror:  # the script may change its folder
        data["checkpoint"]["mirror"] = os.path.abspath(os.path.expanduser(mirror))
    config = validated(data, Places({"": "-o"}), of_own_loop=True)
    for name in ("every", "keep_every"):
        if getattr(getattr(config.checkpoint, name), "unit", None) == "epochs":
            raise ConfigError(f"-o checkpoint.{name}: resumer does not know a script's epochs; count in steps or time")
    if getattr(config.log.every, "unit", None) == "epochs":
        raise ConfigError("-o log.every: resumer does not know a script's epochs; count in steps or time")
    return config
