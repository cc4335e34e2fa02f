"""What the launchers start: a series of runs in one pair of processes, since starting a pair takes seconds."""

import json
import math
import os
import sys
import time
from pathlib import Path
from unittest.mock import patch

import paddle
import paddle.nn.functional as F

import resumer
from resumer.engine import pace
from tests import processes, toy
from tests.optim.test_everything_resumes import Tangled
from tests.optim.test_options import Rivals
from tests.runfolder.test_sharing import Tuned
from tests.test_trainer import Ranked

RANK = int(os.environ.get("PADDLE_TRAINER_ID", "0"))


class Branching(Ranked):
    """42 samples, so the last batch leaves a rank empty; and a layer that only some micro-batches use."""

    def build_model(self):
        self.seen = []
        return Tangled(**self.config.model)

    def train_data(self):
        return toy.Samples(42)

    def train_step(self, batch):
        x, y, index = batch
        with Path(f"{self.config.run_dir}.seen-{RANK}").open("a") as file:
            print(self.global_step, *index.tolist(), file=file)
        return F.cross_entropy(self.model(x, rarely=0 in index.tolist()), y)

    def on_step_end(self, metrics):
        assert "loss" in metrics  # on a rank without samples too


class Poisoned(Branching):
    def train_step(self, batch):
        return super().train_step(batch) + (math.nan if (RANK, self.global_step) == (1, 6) else 0)


class Hasty(Tuned):
    """Only the chief's clock says that a save is due, at every boundary."""

    def on_start(self):
        self._pace = patch.multiple(pace, SHORTEST=1e9 * RANK, SHARE=1e9)
        self._pace.start()

    def on_end(self):
        self._pace.stop()


class ShortRivals(Rivals):
    def train_data(self):
        return toy.Samples(42)


class Fate:
    """On the last rank alone: ask for a stop, die, or wait for the launcher's signal."""

    def __init__(self, step, what):
        self.step, self.what = step, what

    def on_step_end(self, metrics):
        supervisor = self.trainer.supervisor
        if self.trainer.global_step != self.step or paddle.distributed.get_world_size() != RANK + 1:
            return
        if self.what == "stop":
            supervisor.request_stop()
        elif self.what == "die":
            os.kill(os.getpid(), processes.KILL)
        else:
            Path("waiting").touch()
            while not supervisor._engine.stops.reason:
                time.sleep(0.01)


def own_loop(run_dir, stop_at):
    resumer.seed(RANK)  # so that only the chief's weights can explain equal results
    model = toy.Net(norm=False, dropout=0)
    optimizer = paddle.optimizer.Momentum(0.1, parameters=model.parameters())
    settings = {"steps": 12, "log": {"every": 1}, "validate": {"patience": 2}}
    with resumer.Supervisor(run_dir, model=model, optimizer=optimizer, **settings) as sv:
        for x, y, _ in sv.batches(toy.Samples(42, augment=False), 8):
            loss = F.cross_entropy(model(x), y)
            sv.minimize(loss)
            sv.step(loss=loss)
            if sv.is_chief and sv.every(2):
                sv.log("validation", loss=abs(sv.global_step - 6))
            if sv.global_step == stop_at:
                break


def run(run_dir, kind="Branching", overrides=(), fate=None):
    if kind == "own_loop":
        return own_loop(run_dir, fate)
    return toy.train(run_dir, *overrides, kind=globals()[kind], callbacks=[Fate(*fate)] if fate else [])


if __name__ == "__main__":
    for options in json.loads(sys.argv[1]):
        run(**options)
