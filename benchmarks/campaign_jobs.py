"""The kinds of job that the crash campaign disturbs. Each `train` is one start, in a process of its own."""

import os
import random
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

import resumer
from resumer import cli

SCRIPTS = Path(__file__).parent.parent / "tests/script/scripts"


class Images(paddle.io.Dataset):
    def __init__(self, length: int) -> None:
        self.images, self.rng = np.random.rand(length, 1, 8, 8).astype("float32"), np.random.default_rng(0)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        image, noise = self.images[index], np.random.normal(0, 0.05) + self.rng.normal(0, 0.05)
        return np.roll(image, random.randrange(3), axis=2) + np.float32(noise), int(image.mean() > 0.5)


class Weighting:
    """State in an ordinary object, on which every step depends."""

    def __init__(self) -> None:
        self.recent: list[float] = []

    def __call__(self, loss: paddle.Tensor) -> paddle.Tensor:
        self.recent = [*self.recent[-4:], loss.item()]
        return loss / (0.5 + sum(self.recent) / len(self.recent))


def network() -> nn.Layer:
    frozen = nn.Linear(256, 256, paddle.ParamAttr(trainable=False))
    head = [nn.Flatten(), nn.Dropout(0.2), nn.Linear(4 * 64, 256), nn.ReLU(), frozen, nn.Linear(256, 2)]
    return nn.Sequential(nn.Conv2D(1, 4, 3, padding=1), nn.BatchNorm2D(4), nn.ReLU(), *head)


class Cnn(resumer.Trainer):
    def build_model(self) -> nn.Layer:
        self.weighting = Weighting()
        return network()

    def train_data(self) -> Images:
        return Images(150)

    def val_data(self) -> Images:
        return Images(40)

    def train_step(self, batch: Any) -> paddle.Tensor:
        loss = F.cross_entropy(self.model(batch[0]), batch[1])
        return self.weighting(loss) if self.model.training else loss


def trainer(workers: int, background: bool, **checkpoint: Any) -> None:
    config = {
        "run_dir": "run",
        "train": {"epochs": 6, "batch_size": 16, "micro_batch_size": 8, "workers": workers, "ema": {}},
        "optimizer": {"name": "AdamW"},
        "scheduler": {"name": "CosineAnnealingDecay", "warmup": 7},
        "checkpoint": {"every": 3, "keep_last": 2, "keep_every": 12, "background": background} | checkpoint,
        "log": {"every": 2},
    }
    if Cnn(config).run().status == "stopped":
        sys.exit(75)


def own_loop(workers: int, background: bool) -> None:
    resumer.seed(0)
    model, data, weighting = network(), Images(150), Weighting()
    optimizer = paddle.optimizer.Momentum(paddle.optimizer.lr.StepDecay(0.01, 9), parameters=model.parameters())
    checkpoint = {"every": 3, "keep_last": 2, "background": background}
    objects = {"model": model, "optimizer": optimizer, "track": {"weighting": weighting}}
    with resumer.Supervisor("run", epochs=6, checkpoint=checkpoint, **objects) as sv:  # type: ignore[arg-type]
        for x, y in sv.batches(data, 16, workers=workers):
            (loss := weighting(F.cross_entropy(model(x), y))).backward()
            optimizer.step()
            optimizer.clear_grad()
            sv.step(loss=loss)
    if sv.status == "stopped":
        sys.exit(75)


def script(name: str, arguments: list[str], workers: int, background: bool) -> None:
    for file in ("common.py", name):
        shutil.copy(SCRIPTS / file, file)
    os.environ["PYTHONHASHSEED"] = "0"  # or the command would start anew, and load Paddle again
    options = [
        "--run-dir",
        "run",
        "-o",
        "checkpoint.every=2",
        "checkpoint.keep_last=2",
        f"checkpoint.background={background}",
    ]
    sys.argv[1:] = ["run", *options, name, *(argument.format(workers) for argument in arguments)]
    cli.main()


@dataclass(frozen=True)
class Job:
    train: Callable[[int, bool], None]
    share: int  # of the kills, in percent
    phases: tuple[str, ...] = ("validation",)  # beside those that all have
    ranks: int = 1
    has_mirror: bool = False
    needs_device: bool = False


JOBS = {
    "Trainer": Job(trainer, 24),
    "own loop": Job(own_loop, 14, ()),
    "script": Job(partial(script, "epochs.py", ["--epochs=10", "--workers={}"]), 15, ("catching up", "share")),
    "Model.fit": Job(partial(script, "fit.py", []), 10, ("catching up",)),
    "two ranks": Job(trainer, 10, ranks=2),
    "mirror": Job(partial(trainer, mirror="mirror"), 14, ("validation", "upload"), has_mirror=True),
    "shared, auto": Job(partial(trainer, share_frozen=True, every="auto"), 10, ("validation", "share")),
    "device": Job(trainer, 3, needs_device=True),
}
