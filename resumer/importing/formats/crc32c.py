"""CRC-32C in NumPy. The standard library has only the other CRC-32, and a Python loop is too slow for weights."""

import math
from functools import cache

import numpy as np

_POLYNOMIAL = 0x82F63B78
_ALL_ONES = 0xFFFFFFFF
_WORTH_VECTORISING = 4096


def crc32c(data: bytes | memoryview) -> int:
    """The Castagnoli checksum of `data`."""
    state, done = _ALL_ONES, 0
    if len(data) >= _WORTH_VECTORISING:
        side = math.isqrt(len(data))
        done = side * side
        state = _advance_by_rows(state, np.frombuffer(data, np.uint8, done).reshape(side, side))
    table = _table()
    for byte in data[done:]:
        state = table[(state ^ byte) & 0xFF] ^ (state >> 8)
    return state ^ _ALL_ONES


def _advance_by_rows(state: int, rows: np.ndarray) -> int:
    """A CRC is linear: sum all rows side by side, then chain them by what a row of zeros does to each bit."""
    table = np.array(_table(), np.uint32)
    sums: np.ndarray = np.zeros(len(rows), np.uint32)
    bits = np.array([1 << bit for bit in range(32)], np.uint32)
    shifted: np.ndarray = bits
    for column in rows.T:
        sums = table.take(sums.astype(np.uint8) ^ column) ^ (sums >> 8)
        shifted = table.take(shifted.astype(np.uint8)) ^ (shifted >> 8)
    for row_sum in sums.tolist():
        state = row_sum ^ int(np.bitwise_xor.reduce(shifted[(bits & np.uint32(state)) != 0]))
    return state


@cache
def _table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [(entry >> 1) ^ (_POLYNOMIAL if entry & 1 else 0) for entry in table]
    return table
