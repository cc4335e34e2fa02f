"""How the cost of a start and of a save grows."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import paddle

import resumer
from benchmarks.large_state import KEEP_ALL, build
from benchmarks.measuring import Stopwatch


class Numbers:
    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> np.ndarray:
        return np.full(4, index, "float32")


def _supervisor(run_dir: Path) -> resumer.Supervisor:
    model = paddle.nn.Linear(4, 4)
    optimizer = paddle.optimizer.Adam(
        paddle.optimizer.lr.CosineAnnealingDecay(0.1, 10**7), parameters=model.parameters()
    )
    return resumer.Supervisor(run_dir, model=model, optimizer=optimizer, steps=10**7)


def starts(scratch: str, repeats: int) -> dict[str, float]:
    """From building the model to holding the first batch. The long run has really counted and logged its steps."""
    cases = {"step 10": (10, 1000), "step 1,000,000": (10**6, 1000), "10^9 samples": (10, 10**9)}
    for name, (steps, length) in cases.items():
        with _supervisor(Path(scratch, name)) as sv:
            batches = sv.batches(Numbers(length), 32)
            while not sv.should_stop() and sv.global_step < steps:
                if sv.global_step < 10:
                    next(batches)
                sv.step(loss=1.0)
    watch = Stopwatch()
    for _ in range(repeats + 1):
        for name, (steps, length) in cases.items():
            timing = watch.timing(name)
            timing.__enter__()
            with _supervisor(Path(scratch, name)) as sv:
                next(sv.batches(Numbers(length), 32))
                timing.__exit__(None, None, None)
                assert sv.global_step == steps
    return watch.medians()


def _save_and_restore(run_dir: Path, objects: Any) -> None:
    for _ in range(2):  # the first start only saves; the second restores, and saves once more
        with resumer.Supervisor(run_dir, model=objects[0], optimizer=objects[1], checkpoint=KEEP_ALL) as sv:
            sv.step()


def tenfold(scratch: str, repeats: int) -> dict[str, float]:
    """Two starts with a step and a save each, at one size and at ten times that."""
    watch, run_dir = Stopwatch(), Path(scratch)
    cases = {"bytes": (20, 648), "bytes ×10": (20, 2048), "tensors": (100, 8), "tensors ×10": (1000, 8)}
    for name, size in cases.items():
        objects = build(*size)
        for _ in range(repeats + 1):
            with watch.timing(name):
                _save_and_restore(run_dir, objects)
            shutil.rmtree(run_dir)
    objects = build(2, 8)
    for name, count in {"checkpoints": 100, "checkpoints ×10": 1000}.items():
        with resumer.Supervisor(run_dir, model=objects[0], optimizer=objects[1], checkpoint=KEEP_ALL) as sv:
            while not sv.should_stop() and sv.global_step < count:
                sv.step()
                sv.save()
        for _ in range(repeats + 1):
            with watch.timing(name):
                _save_and_restore(run_dir, objects)
        shutil.rmtree(run_dir)
    return watch.medians()
