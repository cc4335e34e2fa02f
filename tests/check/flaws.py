"""The toy job, written in ways that do not resume exactly, and in ways that only look so."""

import time
from pathlib import Path

import numpy as np

from tests.toy import Net, Samples, Toy


class Noisy(Samples):
    def __init__(self, seed):
        super().__init__()
        self.rng = np.random.default_rng(seed)

    def __getitem__(self, index):
        x, y, index = super().__getitem__(index)
        return x + np.float32(self.rng.random()), y, index


class Tidy(Toy):
    """Has a timer, and no list of what it has seen."""

    def build_model(self):
        self._began = time.time()
        return Net()

    def train_step(self, batch):
        x, y, _ = batch
        self.last_loss = ((self.model(x).sum(axis=1) - y.astype("float32")) ** 2).mean()
        return {"loss": self.last_loss * self.weight(), "seconds": time.time() - self._began}

    def weight(self):
        return 1.0


class Harmless(Tidy):
    def on_step_end(self, metrics):
        self.printed = getattr(self, "printed", 0) + 1
        self.state["elapsed"] = time.time() - self._began
        self.state["steps"] = self.state.get("steps", 0) + 1


class UnsavedCounter(Tidy):
    _calls = 0

    def weight(self):
        self._calls += 1
        return 1 / self._calls


class UnseededGenerator(Tidy):
    def train_data(self):
        return Noisy(None)


class OwnGenerator(Tidy):
    def train_data(self):
        return Noisy(7)


class ChangingData(Tidy):
    def train_data(self):
        with Path("starts").open("a") as file:
            file.write("x")
        samples = Samples()
        samples.x += Path("starts").stat().st_size
        return samples


class UnseededValidation(Tidy):
    def val_data(self):
        return Noisy(None)


class ResetOnStart(Tidy):
    def on_start(self):
        self.state["weight"] = 1.0

    def on_validation_end(self, metrics):
        self.state["weight"] /= 2

    def weight(self):
        return self.state["weight"]


class FailsOnResume(Tidy):
    def weight(self):
        if self.global_step == 0:
            self.first = 1.0
        return self.first


class Decay:
    """A callback that forgets how many epochs it has seen."""

    def __init__(self):
        self.epochs = 0

    def on_epoch_end(self):
        self.epochs += 1
        self.trainer.state["decay"] = 0.5**self.epochs
