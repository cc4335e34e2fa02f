"""Copies a step's state into a buffer of its own, so that training can go on while it is written."""

import mmap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from resumer.checkpoint import threads
from resumer.checkpoint.tensor_file import TensorFile

PAGE = 4096  # direct I/O wants complete, aligned pages


def page_aligned(size: int) -> int:
    return -(-size // PAGE) * PAGE


class SnapshotBuffer:
    """One buffer for all saves: touching fresh memory costs more than the copy itself."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)

    def capture(self, files: Mapping[str, TensorFile]) -> dict[str, TensorFile]:
        """The same files, each as one image in the buffer. The copy is complete when this returns."""
        needed = sum(page_aligned(file.size) for file in files.values())
        if needed > len(self._memory):
            self._memory = np.empty(0, np.uint8)  # free the old before taking the new
            self._memory = _allocate(needed + needed // 64)
        captured, jobs, start = {}, [], 0
        for name, file in files.items():
            image = self._memory[start : start + page_aligned(file.size)]
            start += len(image)
            image[: len(file.header)] = np.frombuffer(file.header, np.uint8)
            for key, blob in file.blobs.items():
                source, offset = blob.read(), file.entries[key].offset
                target = image[offset : offset + len(source)]
                if blob.in_place:
                    jobs += [(target[cut], source[cut]) for cut in threads.pieces(len(source))]
                else:
                    target[:] = source
            captured[name] = replace(file, image=image)
        threads.spread(_copy, jobs, needed)
        return captured


def _copy(jobs: Iterator[tuple[np.ndarray, np.ndarray]]) -> None:
    for target, source in jobs:
        target[:] = source


def _allocate(size: int) -> np.ndarray:
    private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
    memory = mmap.mmap(-1, size, **private)
    # Without DONTFORK, each new data worker would make the next snapshot copy every page twice.
    for advice in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
        with suppress(AttributeError, OSError):
            memory.madvise(getattr(mmap, advice))
    return np.frombuffer(memory, np.uint8)
