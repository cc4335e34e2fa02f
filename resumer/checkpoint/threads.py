"""Spreads copying, reading and hashing, which all release the GIL, over a few threads."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

PIECE = 16 * 2**20
_MAX_THREADS = 4  # more only queue for memory bandwidth


def thread_count(total_bytes: int) -> int:
    """How many threads are worth starting for this much data."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, _MAX_THREADS, total_bytes // PIECE))


def spread(work: Callable[[Iterator[T]], None], jobs: Sequence[T], total_bytes: int) -> None:
    """Run `work` on each thread, this one included. All draw from one iterator over `jobs`."""
    shared = iter(jobs)
    if not (helpers := thread_count(total_bytes) - 1):
        return work(shared)
    with ThreadPoolExecutor(helpers) as pool:
        others = [pool.submit(work, shared) for _ in range(helpers)]
        work(shared)
        for other in others:
            other.result()
    return None


def pieces(size: int) -> Iterable[slice]:
    """Slices that cut `size` bytes into jobs of even length."""
    return (slice(start, min(start + PIECE, size)) for start in range(0, size, PIECE))
