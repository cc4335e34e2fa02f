"""What the walk over the user's objects costs, where these are large."""

import shutil
import time
from collections import deque
from typing import Any

import numpy as np
import paddle
from paddle import nn

import resumer


class Records:
    def __init__(self, count: int, table_bytes: int) -> None:
        self.rows = [{"path": f"images/{number}.png", "label": number % 10} for number in range(count)]
        self.tables = [np.ones(table_bytes // 10, np.uint8) for _ in range(10)]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return np.float32([self.rows[index]["label"]] * 1024)


def _start_and_save(run_dir: str, data: Records) -> tuple[float, float]:
    """Seconds until the first batch, and of a save until it is durable. The model has 50 MB with its slots."""
    shutil.rmtree(run_dir)
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(4)))
    optimizer, began = paddle.optimizer.Adam(parameters=model.parameters()), time.perf_counter()
    with resumer.Supervisor(run_dir, model=model, optimizer=optimizer, checkpoint={"background": False}) as sv:
        batch = next(sv.batches(data))
        start = time.perf_counter() - began
        sv.minimize(model(batch).mean())
        sv.step()
        began = time.perf_counter()
        sv.save()
        return start, time.perf_counter() - began


def large_data(run_dir: str, repeats: int) -> dict[str, list[float]]:
    datasets = {"small": Records(1000, 10**6), "records": Records(10**6, 10**6), "arrays": Records(1000, 10**10)}
    runs = [{name: _start_and_save(run_dir, data) for name, data in datasets.items()} for _ in range(repeats + 1)]
    return {name: np.median([run[name] for run in runs[1:]], axis=0).tolist() for name in datasets}


def replay_buffer(run_dir: str) -> tuple[float, float]:
    """Seconds to save a million transitions, and for `paddle.save` to pickle them."""
    states = list(np.zeros((10**6 + 1, 4), np.float32))
    buffer = deque((states[n], n % 2, 0.5, states[n + 1], False) for n in range(10**6))
    with resumer.Supervisor(run_dir, checkpoint={"background": False}) as sv:
        sv.state["buffer"] = buffer
        sv.step()
        began = time.perf_counter()
        sv.save()
        ours, began = time.perf_counter() - began, time.perf_counter()
        sv.state.clear()
    began = time.perf_counter()
    paddle.save({"buffer": list(buffer)}, f"{run_dir}/pickled")  # it refuses a deque
    return ours, time.perf_counter() - began
