"""What a run depends on beside its config, and what may so change its bits."""

import os
import platform
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import Any

import numpy as np
import paddle

import resumer

_CHANGE_BITS = ("paddle", "device", "threads", "processes")


def describe(processes: int) -> dict[str, Any]:
    return {
        "resumer": resumer.__version__,
        "paddle": paddle.__version__,
        "numpy": np.__version__,
        "python": platform.python_version(),
        "device": paddle.get_device().partition(":")[0],
        "threads": os.environ.get("OMP_NUM_THREADS", "1"),  # Paddle's default
        "processes": processes,
    }


def differences(saved: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    for key in _CHANGE_BITS:
        if saved.get(key) != now[key]:
            yield f"{key}: {saved.get(key)} → {now[key]}; the run goes on, but its bits may differ from here"


def conflicts() -> Iterator[str]:
    """Both builds install into one folder, so the later one silently replaces the earlier."""
    try:
        metadata.distribution("paddlepaddle-gpu")
        metadata.distribution("paddlepaddle")
    except metadata.PackageNotFoundError:
        return
    yield (
        "paddlepaddle and paddlepaddle-gpu are both installed, and one has overwritten the other; "
        "uninstall both, then install paddlepaddle-gpu alone"
    )
