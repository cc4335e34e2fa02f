"""A run folder of format 1 opens, whole, and continues with the same sample order and seeds.

format-1/run was stopped at step 4, with its validation owed. format-1/expected.json is what it held, and what an
undisturbed run drew from there on. Neither may ever be written again.
"""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import paddle
import pytest
import xxhash
from paddle import nn

import resumer
from tests import toy

FOLDER = Path(__file__).parent / "format-1"


def draws():
    """Both generators repeat across versions. Paddle's need not, so it is its seed that is compared."""
    return [int(np.random.randint(10**9)), random.randrange(10**9), paddle.get_rng_state()[0].current_seed()]


class Numbers:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return np.float32([index % 7, index % 3]), index, draws()[0]


class Job(resumer.Trainer):
    """Epochs of three steps: the first two long enough for the Feistel network, the third short enough for the sort."""

    def build_model(self):
        self.trace, self.probe = [], nn.Linear(2, 1)
        return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1D(3), nn.Linear(3, 1))

    def train_data(self):
        self._data = Numbers(4200)
        return self._data

    def val_data(self):
        return Numbers(4)

    def train_step(self, batch):
        x, indices, loaded = batch
        self.trace.append([self.global_step, indices.tolist()[:3], int(indices.sum()), int(loaded.sum()), draws()])
        return self.model(x).square().mean()

    def on_step_end(self, metrics):
        self.state[self.global_step] = (np.float32(0.5), paddle.to_tensor([self.global_step]), {"a"})
        self.trace.append([self.global_step, "on_step_end", draws()])

    def on_epoch_end(self):
        self._data.length = 4200 if self.epoch < 2 else 10
        self.trace.append([self.global_step, "on_epoch_end", draws()])


def train(run_dir, stop_at=None):
    config = {
        "run_dir": str(run_dir),
        "seed": 7,
        "train": {"steps": 8, "batch_size": 1400, "micro_batch_size": 700, "ema": {}, "amp": {}},
        "scheduler": {"name": "CosineAnnealingWarmRestarts", "T_0": 2, "T_mult": 2, "warmup": 1},
        "validate": {"every": 2},
        "log": {"every": 3},
    }
    trainer = Job(config, callbacks=[toy.StopAt(stop_at)])
    trainer.run()
    return trainer


def checksums(path):
    return {name: xxhash.xxh3_64_hexdigest(a.tobytes()) for name, a in resumer.read_checkpoint(path).tensors.items()}


def test_it_opens_whole_and_continues(tmp_path, capsys):
    expected = json.loads((FOLDER / "expected.json").read_text())
    run = shutil.copytree(FOLDER / "run", tmp_path / "run")
    assert checksums(run) == expected["tensors"]
    trainer = train(run)
    assert trainer.supervisor.resumed_from.step == 4
    assert "edited" not in capsys.readouterr().out
    assert trainer.trace == expected["trace"]
    assert repr(trainer.state[4]) == repr((np.float32(0.5), paddle.to_tensor([4]), {"a"}))
    logged = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [row.pop("split") for row in logged] == [row.pop("split") for row in expected["rows"]]
    assert logged == [pytest.approx(row, rel=1e-3) for row in expected["rows"]]  # another CPU may round differently
    assert not (run / "set-aside").exists()
