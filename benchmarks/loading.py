"""Image batches from two workers, beside Paddle's DataLoader with its shared memory."""

import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import paddle

import resumer
from benchmarks.measuring import Stopwatch

BATCHES, BATCH, WORKERS = 60, 64, 2


class Pictures(paddle.io.Dataset):
    """They cost nothing to load, so only the handing over is timed."""

    def __init__(self) -> None:
        self._pictures = np.random.default_rng(0).random((16, 3, 224, 224), "float32")

    def __len__(self) -> int:
        return BATCHES * BATCH

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self._pictures[index % 16], index % 10


def ours(dataset: Pictures, run_dir: Path) -> Iterator[Any]:
    with resumer.Supervisor(run_dir, epochs=1) as sv:
        for batch in sv.batches(dataset, BATCH, workers=WORKERS):
            yield batch
            sv.step()


def theirs(dataset: Pictures, _: Path) -> Iterator[Any]:
    return iter(paddle.io.DataLoader(dataset, batch_size=BATCH, shuffle=True, num_workers=WORKERS))


def compare(scratch: str, repeats: int) -> dict[str, float]:
    """One epoch, with the start and the end of its workers."""
    dataset, watch = Pictures(), Stopwatch()
    for repeat, (name, batches) in product(range(repeats + 1), {"ours": ours, "paddle": theirs}.items()):
        began = time.thread_time()
        with watch.timing(f"{name} wall"):
            for pictures, _ in batches(dataset, Path(scratch, str(repeat))):
                np.from_dlpack(pictures).reshape(-1)[::1024].sum()  # memory is mapped only once it is read
        watch.times[f"{name} cpu"].append(time.thread_time() - began)
    return watch.medians()
