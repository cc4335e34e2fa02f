"""A config as a run folder records it: plain values, no credentials, and comparable from start to start."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from resumer.config import document
from resumer.config.references import seen_from, with_references
from resumer.config.schema import Config

HEADER = "# Written by resumer at each start. Edit your own config: this copy is replaced.\n"

# These say where things are, or matter only once, so a change to them is no edit of the run.
_UNRECORDED = ("trainer", "run_dir", "init", "resume")
_TRAINERS_ONLY: dict[str, Any] = {
    **dict.fromkeys(("trainer", "device", "model", "data", "params", "optimizer", "callbacks"), True),
    "train": {
        "batch_size",
        "micro_batch_size",
        "workers",
        "shuffle",
        "drop_last",
        "freeze",
        "to_static",
        "shard_optimizer",
    },
    "scheduler": {"name", "warmup"},
    "validation": {"every", "batch_size"},
}


def redacted(text: str) -> str:
    """`text` with the user, password and query of every URL in it replaced by `***`."""
    if "://" not in text:
        return text
    return re.sub(r"(://[^\s?]*\?)[^\s'\"]+", r"\1***", re.sub(r"://[^\s?]*@", "://***@", text))


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key if isinstance(key, int) else str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, str | os.PathLike):
        return redacted(str(value))
    if hasattr(value, "item") and getattr(value, "shape", None) == ():
        return value.item()
    if isinstance(value, bool | int | float | None):
        return value
    return f"<{getattr(value, '__qualname__', type(value).__qualname__)}>"  # a repr would hold an address


def _dump(config: Config, folder: Path | None) -> dict[str, Any]:
    data = config.model_dump(by_alias=True, exclude=_TRAINERS_ONLY if config._of_own_loop else None)
    return with_references(_plain(data), lambda text: seen_from(text, folder))


def as_yaml(config: Config, folder: Path) -> str:
    """The resolved config, as a file in `folder` would spell it."""
    return HEADER + document.dump(_dump(config, folder))


def flat_settings(config: Config) -> dict[str, Any]:
    """The settings by dotted key, as a manifest holds them."""
    data = {key: value for key, value in _dump(config, None).items() if key not in _UNRECORDED}
    return json.loads(json.dumps(dict(_flatten(data, ""))))


def _flatten(data: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in data.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value
