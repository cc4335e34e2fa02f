"""Copies a step's state into a buffer of its own, so that training can go on while it is written."""

import mmap
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np
import xxhash

from resumer.checkpoint import threads
from resumer.checkpoint.tensor_file import TensorFile

PAGE = 4096  # direct I/O wants complete, aligned pages


def page_aligned(size: int) -> int:
    return -(-size // PAGE) * PAGE


class SnapshotBuffer:
    """One buffer for all saves: touching fresh memory costs more than the copy itself."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)
        self._images: dict[str, np.ndarray] = {}  # of the latest capture, by file name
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
        self._memory, self._images = np.empty(0, np.uint8), {}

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
        captured, start, self._images = {}, 0, {}
        for name, file in files.items():
            image = self._memory[start : start + page_aligned(file.size)]
            captured[name], self._images[name] = replace(file, image=image), image[: file.size]
            start += len(image)
        self._pair_up(files, np.copyto)
        return captured

    def holds(self, files: Mapping[str, TensorFile]) -> bool:
        """Whether the latest capture has all the bytes of these files."""
        same = [{name: file.size for name, file in files.items()} == {n: len(i) for n, i in self._images.items()}]
        if same[0]:
            digest = xxhash.xxh3_128_digest  # quicker than NumPy's comparison, and takes no memory
            self._pair_up(files, lambda copy, live: same.append(digest(copy.data) == digest(live.data)))
        return all(same)

    def _pair_up(self, files: Mapping[str, TensorFile], act: Callable[[np.ndarray, np.ndarray], object]) -> None:
        """Call `act` with each piece of the images and the live bytes that belong there, on several threads."""
        jobs = []
        for name, file in files.items():
            image = self._images[name]
            act(image[: len(file.header)], np.frombuffer(file.header, np.uint8))
            for key, blob in file.blobs.items():
                live = blob.read()
                copy = image[file.entries[key].offset :][: len(live)]
                if blob.in_place:
                    jobs += [(copy[cut], live[cut]) for cut in threads.pieces(len(live))]
                else:
                    act(copy, live)

        def work(pairs: Iterator[tuple[np.ndarray, np.ndarray]]) -> None:
            for pair in pairs:
                act(*pair)

        threads.spread(work, jobs, _room_for(files))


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
