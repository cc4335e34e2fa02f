"""Saving and restoring about 1 GB of weights and Adam state, beside Paddle's own calls and the floors."""

import multiprocessing
import os
import shutil
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import paddle

import resumer
from benchmarks.measuring import Stopwatch, memory, reset_peak_memory, set_cached
from resumer.state.memory import bytes_of

LAYERS, WIDTH = 20, 2048
KEEP_ALL = {"every": None, "keep_last": None}


def build(layers: int = LAYERS, width: int = WIDTH, trained: bool = True) -> tuple[Any, Any]:
    constant = paddle.nn.initializer.Constant(1 / width)  # drawing 84 million numbers takes longer than the rest
    model = paddle.nn.Sequential(*(paddle.nn.Linear(width, width, weight_attr=constant) for _ in range(layers)))
    optimizer = paddle.optimizer.Adam(1e-6, parameters=model.parameters())
    if trained:
        model(paddle.ones([1, width])).mean().backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
    return model, optimizer


def views_of(model: Any, optimizer: Any) -> list[np.ndarray]:
    return [bytes_of(tensor) for tensor in (*model.state_dict().values(), *optimizer.state_dict().values())]


def paddle_save(model: Any, optimizer: Any, folder: Path) -> None:
    paddle.save(model.state_dict(), str(folder / "model.pdparams"))
    paddle.save(optimizer.state_dict(), str(folder / "model.pdopt"))


def saving(scratch: str, starts: int) -> dict[str, list[float]]:
    """Each start makes its first save, two that are due at a boundary, and one by `sv.save()` after a step."""
    folder, watch, (model, optimizer) = Path(scratch), Stopwatch(), build()
    views = views_of(model, optimizer)
    warm = np.ones(sum(map(len, views)), np.uint8)

    def copy() -> None:
        with watch.timing("copy"):
            start = 0
            for view in views:
                warm[start : start + len(view)] = view
                start += len(view)

    for _ in range(starts):
        with resumer.Supervisor(folder / "run", model=model, optimizer=optimizer, checkpoint=KEEP_ALL) as sv:
            sv.should_stop()
            trained_at = time.monotonic() + 5  # a first save follows some training
            while time.monotonic() < trained_at:
                model(paddle.ones([1, WIDTH]))
            for name in ("first", "due", "due"):
                sv.save()  # inside a step, this asks for a save at its boundary
                sv.step()
                with watch.timing("durable"):
                    with watch.timing(name):
                        sv.should_stop()
                    sv.wait()
                copy()
            sv.step()
            with watch.timing("early"):
                sv.save()
            with watch.timing("check"):
                sv.should_stop()
        with watch.timing("write and fsync"), (folder / "raw").open("wb", buffering=0) as file:
            file.write(warm.data)
            os.fsync(file.fileno())
        with watch.timing("paddle.save"):
            paddle_save(model, optimizer, folder / "run")
        shutil.rmtree(folder / "run")
        (folder / "raw").unlink()
        os.sync()
    return watch.times


def memory_of_saving(scratch: str, background: bool) -> tuple[int, int]:
    """The peak beyond what was in use before the start, and the size of the state."""
    model, optimizer = build()
    supervisor = resumer.Supervisor(
        Path(scratch, str(background)),
        model=model,
        optimizer=optimizer,
        checkpoint=KEEP_ALL | {"background": background},
    )
    reset_peak_memory()
    before = memory("VmRSS")
    with supervisor as sv:
        while not sv.should_stop() and sv.global_step < 2:
            sv.step()
            sv.save()
    return memory("VmHWM") - before, sum(map(len, views_of(model, optimizer)))


def leave_checkpoints(scratch: str) -> int:
    """One of each kind, for `restoring`. Gives the size of the state."""
    folder, (model, optimizer) = Path(scratch), build()
    with resumer.Supervisor(folder / "run", model=model, optimizer=optimizer, checkpoint=KEEP_ALL) as sv:
        sv.step()
    paddle_save(model, optimizer, folder / "paddle")
    os.sync()
    return sum(map(len, views_of(model, optimizer)))


def restoring(scratch: str, repeats: int) -> dict[str, float]:
    """Each restore has a new process, and so fresh memory, as a real one does."""
    found, _ = defaultdict(list), resumer.Supervisor  # its import is no part of a restore
    for cache, _, tool in product(("warm", "cold"), range(repeats), ("run", "paddle")):
        set_cached(Path(scratch, tool), cache == "warm")
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            seconds, extra = process.submit(_restore, Path(scratch, tool)).result()
        found[f"{tool} {cache}"].append(seconds)
        found["memory"] += [extra] if tool == "run" else []
    return {name: max(values) if name == "memory" else median(values) for name, values in found.items()}


def _restore(folder: Path) -> tuple[float, int]:
    """Seconds, and the peak memory beyond what the restored state itself takes."""
    model, optimizer = build(trained=False)
    # The host of a virtual machine takes free memory back. Getting it again would add up to 2 s to either, at random.
    np.ones(3 * 10**9, np.uint8)
    reset_peak_memory()
    began = time.perf_counter()

    def outcome() -> tuple[float, int]:
        return time.perf_counter() - began, memory("VmHWM") - memory("VmRSS")

    if folder.name == "paddle":
        model.set_state_dict(paddle.load(str(folder / "model.pdparams")))
        optimizer.set_state_dict(paddle.load(str(folder / "model.pdopt")))
        return outcome()
    with resumer.Supervisor(folder, model=model, optimizer=optimizer, checkpoint=KEEP_ALL) as sv:
        assert sv.resumed_from
        return outcome()
