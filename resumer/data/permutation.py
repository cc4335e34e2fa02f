"""A shuffle that is computed, not stored: any stretch of it takes the same time for ten samples or a billion.

Part of the run format: a change would alter the order of every run that is continued.
"""

import numpy as np

_ROUNDS = 6
_SMALL = 4096  # a Feistel network has too few bits to mix below this, and sorting is as quick


def _mix(x: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _draws(key: int, count: int) -> np.ndarray:
    return _mix(np.uint64(key) + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15))


def _feistel(x: np.ndarray, half: np.uint64, round_keys: np.ndarray) -> np.ndarray:
    mask = np.uint64(2 ** int(half) - 1)
    left, right = x >> half, x & mask
    for round_key in round_keys:
        left, right = right, left ^ (_mix(right ^ round_key) & mask)
    return left << half | right


def shuffled(key: int, length: int, start: int, stop: int) -> np.ndarray:
    """Items `start` to `stop` of the permutation of range(length) that `key` picks."""
    if length <= _SMALL:
        return np.argsort(_draws(key, length), kind="stable")[start:stop].astype(np.int64)
    half, round_keys = np.uint64(((length - 1).bit_length() + 1) // 2), _draws(key, _ROUNDS)
    indices = np.arange(start, stop, dtype=np.uint64)
    # The network permutes up to four times too many numbers. Those that land outside go through again.
    outside = np.arange(len(indices))
    while len(outside):
        indices[outside] = _feistel(indices[outside], half, round_keys)
        outside = outside[indices[outside] >= np.uint64(length)]
    return indices.astype(np.int64)
