"""One of two ranks: a series of runs, since starting a pair takes seconds. test_two_cards.py reads what they leave."""

import contextlib
import json
import os
import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import distributed, nn
from paddle.distributed.fleet.utils import recompute

import resumer
from tests import toy
from tests.device.trainers import Cast, Hungry  # noqa: F401

RANK = int(os.environ.get("PADDLE_TRAINER_ID", "0"))


class Placed(toy.Toy):
    """42 samples, so an epoch's last batch leaves rank 1 without any."""

    def train_data(self):
        return toy.Samples(42)

    def on_end(self):
        Path(f"{self.config.run_dir}.place-{RANK}").write_text(str(self.model.head.weight.place))


class Recomputing(Placed):
    def train_step(self, batch):
        hidden = self.model.body(batch[0])
        logits = recompute(self.model.head, hidden) if self.config.data["recompute"] else self.model.head(hidden)
        return F.cross_entropy(logits, batch[1])


class Collective(Placed):
    """Like SyncBatchNorm, which has no kernel for a CPU."""

    def val_data(self):
        return toy.Samples(10, augment=False)

    def train_step(self, batch):
        mean = batch[0].mean(axis=0)
        distributed.all_reduce(mean)
        return F.cross_entropy(self.model(batch[0] - mean / 2), batch[1])


class OneHungry(Hungry):
    """Only rank 1 runs out of memory, with four samples."""

    appetite = 0.3 * RANK


class HungryCollective(Hungry):
    def train_step(self, batch):
        distributed.all_reduce(paddle.ones([1]))
        return super().train_step(batch)


class Share(paddle.io.Sampler):
    def __init__(self):
        self.num_replicas, self.part = 2, RANK

    def __iter__(self):
        return iter(range(self.part, 44, self.num_replicas))

    def __len__(self):
        return 22


class Stream(paddle.io.IterableDataset):
    def __init__(self, order):
        self.samples, self.order = toy.Samples(), order

    def __iter__(self):
        return (self.samples[index] for index in self.order)


def sampled(sampler):
    batches = paddle.io.BatchSampler(sampler=sampler, batch_size=8)
    return paddle.io.DataLoader(toy.Samples(), batch_sampler=batches)


class Sourced(toy.Toy):
    def train_data(self):
        return {
            "sampler": lambda: sampled(Share()),
            "stream": lambda: Stream(Share()),
            "whole-sampler": lambda: sampled(paddle.io.WeightedRandomSampler(np.ones(44), 44)),
            "whole-stream": lambda: Stream(range(44)),
        }.get(self.config.data["source"], toy.Samples)()

    def val_data(self):
        return sampled(Share()) if self.config.data["source"] == "validation" else None


class FrozenSyncNorm(toy.Toy):
    def build_model(self):
        return nn.SyncBatchNorm.convert_sync_batchnorm(super().build_model())


def run(name, kind, settings, stop_at):
    with Path(f"{name}.said-{RANK}").open("a") as said, contextlib.redirect_stdout(said):
        try:
            toy.train(name, *settings, kind=globals()[kind], stop_at=stop_at)
        except resumer.ResumerError as error:
            print(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    for options in json.loads(sys.argv[1]):
        run(*options)
