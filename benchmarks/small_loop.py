"""What supervision costs a loop whose steps are as short as real ones get: an MLP 784-128-10 at batch 64."""

import shutil
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

import resumer
from benchmarks.measuring import Stopwatch

STEPS, BATCH = 1000, 64


def build() -> tuple[Any, Any]:
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    return model, paddle.optimizer.Adam(1e-3, parameters=model.parameters())


def bare(data: Any, _: str) -> None:
    """Shuffles and trains, and does nothing else: no logging, no check, no save."""
    (model, optimizer), order = build(), np.random.permutation(len(data[0]))
    for indices in order.reshape(STEPS, BATCH):
        x, y = (paddle.to_tensor(array[indices]) for array in data)
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.clear_grad()


def supervisor(data: Any, run_dir: str) -> None:
    model, optimizer = build()
    with resumer.Supervisor(run_dir, model=model, optimizer=optimizer, steps=STEPS) as sv:
        for x, y in sv.batches(data, BATCH):
            loss = F.cross_entropy(model(x), y)
            sv.minimize(loss)
            sv.step(loss=loss)


def trainer(data: Any, run_dir: str) -> None:
    class Mlp(resumer.Trainer):
        def build_model(self) -> Any:
            return build()[0]

        def train_data(self) -> Any:
            return data

        def train_step(self, batch: Any) -> Any:
            return F.cross_entropy(self.model(batch[0]), batch[1])

    Mlp({"run_dir": run_dir, "train": {"steps": STEPS, "batch_size": BATCH}}).run()


def fit(data: Any, _: str) -> None:
    class Pairs(paddle.io.Dataset):
        def __len__(self) -> int:
            return len(data[0])

        def __getitem__(self, index: int) -> Any:
            return data[0][index], data[1][index : index + 1]

    network, optimizer = build()
    model = paddle.Model(network)
    model.prepare(optimizer, nn.CrossEntropyLoss())
    model.fit(Pairs(), batch_size=BATCH, verbose=0)


def compare(run_dir: str, repeats: int) -> dict[str, float]:
    """Whole calls, from building the model to the last checkpoint being durable."""
    rng, watch = np.random.default_rng(0), Stopwatch()
    data = rng.standard_normal((STEPS * BATCH, 784), "float32"), rng.integers(10, size=STEPS * BATCH)
    for _ in range(repeats + 1):
        for loop in (bare, supervisor, trainer, fit):
            with watch.timing(loop.__name__):
                loop(data, run_dir)
            shutil.rmtree(run_dir, ignore_errors=True)
    return watch.medians()
