"""Randomness as a function of position, so that the state of a global generator need not be saved."""

import inspect
import operator
import random
import sys

import numpy as np
import paddle
import xxhash

from resumer.state import memory

_CPU_GENERATOR = paddle.base.core.default_cpu_generator()
_seed_numpy, _seed_python = (
    inspect.unwrap(np.random.seed),
    inspect.unwrap(random.seed),
)  # past `resumer run`'s listeners


def derive(run_seed: int, purpose: str, *position: int | str) -> int:
    """A 63-bit seed. Part of the run format: a change would alter the draws of every run that is continued."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, (run_seed, purpose, *position))).encode()) >> 1


def _seed_paddle(value: int) -> None:
    if memory.HAS_ONLY_CPU:
        _CPU_GENERATOR.manual_seed(value)  # all that `paddle.seed` comes to, much sooner
        return
    paddle.seed(value)
    if not paddle.in_dynamic_mode() and isinstance(place := memory.current_place(), paddle.CustomPlace):
        paddle.base.core.default_custom_device_generator(place).manual_seed(value)  # which Paddle forgets


def seed(value: int) -> None:
    """Seed Paddle's, NumPy's and Python's global generators, and OpenCV's if the program uses that."""
    value = operator.index(value)
    _seed_paddle(value)
    _seed_numpy(value % 2**32)
    _seed_python(value)
    if seed_opencv := getattr(sys.modules.get("cv2"), "setRNGSeed", None):
        seed_opencv(value % 2**31)


def seed_for(run_seed: int, purpose: str, *position: int | str) -> None:
    """Seed the three generators for what comes next."""
    seed(derive(run_seed, purpose, *position))
