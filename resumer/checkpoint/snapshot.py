"""Copies a step's state into a buffer of its own, so that training can go on while it is written."""

import mmap
import threading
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
        self._toucher: threading.Thread | None = None
        self._enough = threading.Event()

    def prepare(self, files: Mapping[str, TensorFile]) -> None:
        """Make room for these files, and touch it on a thread."""
        if (needed := _room_for(files)) > max(len(self._memory), threads.PIECE):
            memory, self._enough = self._allocate(needed), threading.Event()
            self._toucher = threading.Thread(target=_touch, args=(memory, self._enough), daemon=True)
            self._toucher.start()

    def release(self) -> None:
        self._stop_touching()
        self._memory = np.empty(0, np.uint8)

    def _stop_touching(self) -> None:
        self._enough.set()
        if self._toucher:
            self._toucher.join()

    def _allocate(self, needed: int) -> mmap.mmap:
        self.release()  # free the old before taking the new
        private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
        memory = mmap.mmap(-1, needed + needed // 64, **private)
        _advise(memory, "MADV_HUGEPAGE")
        _advise(memory, "MADV_DONTFORK")  # or each new data worker would make the next snapshot copy every page twice
        self._memory = np.frombuffer(memory, np.uint8)
        return memory

    def capture(self, files: Mapping[str, TensorFile]) -> dict[str, TensorFile]:
        """The same files, each as one image in the buffer. The copy is complete when this returns."""
        self._stop_touching()
        if (needed := _room_for(files)) > len(self._memory):
            self._allocate(needed)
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


def _room_for(files: Mapping[str, TensorFile]) -> int:
    return sum(page_aligned(file.size) for file in files.values())


def _touch(memory: mmap.mmap, enough: threading.Event) -> None:
    for cut in threads.pieces(len(memory)):
        if enough.is_set():
            return
        np.frombuffer(memory, np.uint8)[cut][::PAGE] = 0
        # The run may never save in the background, so the system may take these pages back if it runs short.
        _advise(memory, "MADV_FREE", cut.start, cut.stop - cut.start)


def _advise(memory: mmap.mmap, advice: str, *extent: int) -> None:
    with suppress(AttributeError, OSError):
        memory.madvise(getattr(mmap, advice), *extent)
