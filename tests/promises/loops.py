"""The programs behind format-1/own-loop, format-1/static and format-1/sharded. Each gives what it saw and drew."""

import json
import os
import random
import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

import resumer

X = np.random.RandomState(0).randn(20, 3).astype("float32")
Y = X.sum(axis=1, keepdims=True)
DATA = (X, Y, np.arange(20))


def draws():
    """Both generators repeat across versions. Paddle's need not, so it is its seed that is compared."""
    return [int(np.random.randint(10**9)), random.randrange(10**9), paddle.get_rng_state()[0].current_seed()]


class Tally:
    def __init__(self):
        self.total = 0

    def state_dict(self):
        return {"total": self.total}

    def set_state_dict(self, saved):
        self.total = saved["total"]


class Scaled(nn.Layer):
    """With a buffer outside `state_dict()`, and a plain number that the loop changes."""

    def __init__(self):
        super().__init__()
        self.body, self.norm, self.head = nn.Linear(3, 4, bias_attr=False), nn.BatchNorm1D(4), nn.Linear(4, 1)
        self.carried, self.gain = paddle.zeros([1]), 1.0

    def forward(self, x):
        out = self.head(self.norm(self.body(x))) * self.gain + self.carried
        self.carried = 0.1 * out.detach().mean().reshape([1])
        return out


def own_loop(run_dir, stop_at=None):
    """Two streams, two optimizers, a tracked object, gradients cleared by hand, and a rate set by hand."""
    resumer.seed(1)
    model, tally, trace = Scaled(), Tally(), []
    optimizers = {
        "body": paddle.optimizer.Adam(paddle.optimizer.lr.StepDecay(0.05, 3), parameters=model.body.parameters()),
        "head": paddle.optimizer.Momentum(0.02, parameters=model.head.parameters()),
    }
    settings = {"seed": 3, "steps": 10, "log": {"every": 2}, "track": {"tally": tally}}
    with resumer.Supervisor(run_dir, model=model, optimizer=optimizers, **settings) as sv:
        others = sv.batches(DATA, 3, name="other")
        for x, y, index in sv.batches(DATA, 6):
            other = next(others)[2]
            loss = F.mse_loss(model(x), y)
            loss.backward()
            for optimizer in optimizers.values():
                optimizer.step()
                optimizer.clear_grad()
            tally.total += int(index.sum())
            sv.state.setdefault("firsts", []).append(int(index[0]))
            sv.step(loss=loss)
            trace.append([sv.global_step, sv.epoch, index.tolist(), other.tolist(), draws(), tally.total, model.gain])
            if sv.global_step == 2:
                optimizers["head"].set_lr(0.01)
                model.gain = 0.5
            if sv.every(3):
                sv.log("validation", loss=1 / sv.global_step)
            if sv.global_step == stop_at:
                sv.request_stop()
    return [*trace, sv.state["firsts"]]


def static(run_dir, stop_at=None):
    trace = []
    paddle.enable_static()
    try:
        resumer.seed(1)
        program, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(program, startup):
            x, y = paddle.static.data("x", [None, 3], "float32"), paddle.static.data("y", [None, 1], "float32")
            loss = F.mse_loss(paddle.static.nn.fc(paddle.static.nn.fc(x, 4), 1), y)
            paddle.optimizer.Adam(paddle.optimizer.lr.StepDecay(0.05, 3)).minimize(loss)
        executor = paddle.static.Executor()
        executor.run(startup)
        with resumer.Supervisor(run_dir, program=program, seed=3, steps=10, log={"every": 2}) as sv:
            for batch_x, batch_y, index in sv.batches(DATA, 6):
                (value,) = executor.run(program, feed={"x": batch_x, "y": batch_y}, fetch_list=[loss])
                sv.step(loss=value)
                trace.append([sv.global_step, sv.epoch, index.tolist(), draws()])
                if sv.global_step == stop_at:
                    sv.request_stop()
    finally:
        paddle.disable_static()
    return trace


class Sharded(resumer.Trainer):
    def build_model(self):
        self._trace = []
        return nn.Sequential(nn.Linear(3, 4, bias_attr=False), nn.BatchNorm1D(4), nn.Linear(4, 1))

    def train_data(self):
        return DATA

    def train_step(self, batch):
        x, y, index = batch
        self._trace.append([self.global_step + 1, self.epoch, index.tolist(), draws()])
        return F.mse_loss(self.model(x), y)

    def on_step_end(self, metrics):
        if self.global_step == self.stop_at:
            self.supervisor.request_stop()


def sharded(run_dir, stop_at=None):
    """One of two ranks. Leaves its trace beside the run folder."""
    train = {"steps": 10, "batch_size": 8, "shard_optimizer": True}
    trainer = Sharded(
        {"run_dir": run_dir, "seed": 3, "train": train, "optimizer": {"learning_rate": 0.05}, "log": {"every": 2}}
    )
    trainer.stop_at = stop_at
    trainer.run()
    Path(f"{run_dir}.trace-{os.environ['PADDLE_TRAINER_ID']}").write_text(json.dumps(trainer._trace))


if __name__ == "__main__":
    sharded(*json.loads(sys.argv[1]))
