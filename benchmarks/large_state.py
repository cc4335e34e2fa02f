"""Saving and restoring about 1 GB of weights and Adam state, beside Paddle's own calls and the floors."""

import os
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np
import paddle

import resumer
from benchmarks.measuring import Stopwatch, memory, reset_peak_memory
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


def saving(scratch: str, repeats: int) -> dict[str, float]:
    """Leaves one checkpoint of each kind behind, for `restoring`."""
    folder, watch, (model, optimizer) = Path(scratch), Stopwatch(), build()
    views = views_of(model, optimizer)
    warm = np.ones(sum(map(len, views)), np.uint8)
    with resumer.Supervisor(folder / "run", model=model, optimizer=optimizer, checkpoint=KEEP_ALL) as sv:
        while not sv.should_stop() and sv.global_step <= repeats:
            for old in ("run/checkpoints", "paddle", "raw"):
                shutil.rmtree(folder / old, ignore_errors=True)
            (folder / "raw").mkdir()
            os.sync()
            with watch.timing("copy"):
                start = 0
                for view in views:
                    warm[start : start + len(view)] = view
                    start += len(view)
            with watch.timing("write and fsync"), (folder / "raw/bytes").open("wb", buffering=0) as file:
                file.write(warm.data)
                os.fsync(file.fileno())
            sv.step()
            with watch.timing("durable"):
                with watch.timing("held"):
                    sv.save()
                sv.wait()
            with watch.timing("paddle.save"):
                paddle_save(model, optimizer, folder / "paddle")
    return watch.medians() | {"held, first save": watch.times["held"][0], "bytes": len(warm)}


def memory_of_saving(scratch: str, background: bool) -> int:
    model, optimizer = build()
    settings = KEEP_ALL | {"background": background}
    with resumer.Supervisor(scratch, model=model, optimizer=optimizer, checkpoint=settings) as sv:
        reset_peak_memory()
        before = memory("VmRSS")
        while not sv.should_stop() and sv.global_step < 2:
            sv.step()
            sv.save()
        sv.wait()
        extra = memory("VmHWM") - before
    shutil.rmtree(scratch)
    return extra


def restoring(scratch: str, tool: str) -> dict[str, float]:
    """Seconds, and the peak memory beyond what the restored state itself takes."""
    folder, (model, optimizer) = Path(scratch), build(trained=False)
    supervisor = resumer.Supervisor  # its import is no part of a restore
    reset_peak_memory()
    began = time.perf_counter()

    def outcome() -> dict[str, float]:
        return {"seconds": time.perf_counter() - began, "memory": memory("VmHWM") - memory("VmRSS")}

    if tool == "paddle":
        model.set_state_dict(paddle.load(str(folder / "paddle/model.pdparams")))
        optimizer.set_state_dict(paddle.load(str(folder / "paddle/model.pdopt")))
        return outcome()
    with supervisor(folder / "run", model=model, optimizer=optimizer, checkpoint=KEEP_ALL) as sv:
        assert sv.resumed_from
        return outcome()


def saving_often(scratch: str, steps: int, every: int, repeats: int) -> dict[str, float]:
    """Whole runs, so that what a save costs the steps after it is counted too. Each includes its last save."""
    folder, watch, (model, optimizer) = Path(scratch), Stopwatch(), build()
    x = paddle.ones([32, WIDTH])
    for _ in range(repeats):
        for name in ("once", "background", "foreground", "paddle.save"):
            shutil.rmtree(folder, ignore_errors=True)
            os.sync()
            saves = name in ("background", "foreground")
            settings = {"every": every if saves else None, "background": name != "foreground", "keep_last": 1}
            supervisor = resumer.Supervisor(folder, model=model, optimizer=optimizer, steps=steps, checkpoint=settings)
            with watch.timing(name), supervisor as sv:
                while not sv.should_stop():
                    sv.minimize(model(x).mean())
                    sv.step()
                    if name == "paddle.save" and sv.every(every) and sv.global_step < steps:
                        paddle_save(model, optimizer, folder / "paddle")
    shutil.rmtree(folder)
    return {name: float(np.median(times)) for name, times in watch.times.items()}
