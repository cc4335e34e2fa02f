"""Randomness as a function of position, so that the state of a global generator need not be saved."""

import operator
import random
import sys

import numpy as np
import paddle
import xxhash

from resumer.state import memory

_HAS_CARDS = paddle.is_compiled_with_cuda() or paddle.is_compiled_with_xpu()


def derive(run_seed: int, purpose: str, *position: int | str) -> int:
    """A 63-bit seed. Part of the run format: a change would alter the draws of every run that is continued."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, (run_seed, purpose, *position))).encode()) >> 1


def _seed_paddle(value: int) -> None:
    place = memory.current_place()
    if isinstance(place, paddle.CPUPlace) and not _HAS_CARDS:
        paddle.base.core.default_cpu_generator().manual_seed(value)  # all that `paddle.seed` comes to, much sooner
        return
    paddle.seed(value)
    if isinstance(place, paddle.CustomPlace) and not paddle.in_dynamic_mode():
        paddle.base.core.default_custom_device_generator(place).manual_seed(value)  # which Paddle forgets


def seed(value: int) -> None:
    """Seed Paddle's, NumPy's and Python's global generators, and OpenCV's if the program uses that."""
    value = operator.index(value)
    _seed_paddle(value)
    np.random.seed(value % 2**32)
    random.seed(value)
    if seed_opencv := getattr(sys.modules.get("cv2"), "setRNGSeed", None):
        seed_opencv(value % 2**31)


def seed_for(run_seed: int, purpose: str, *position: int | str) -> None:
    """Seed the three generators for what comes next."""
    seed(derive(run_seed, purpose, *position))
