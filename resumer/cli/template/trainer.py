"""Tells three interleaved spirals apart. Replace the model and the data with your own."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

import resumer


def spirals(samples: int) -> tuple[np.ndarray, np.ndarray]:
    labels, radius = np.random.randint(3, size=samples), np.random.uniform(0.1, 1, samples)
    angle = 2 * np.pi * (labels / 3 + radius) + np.random.normal(0, 0.25, samples)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1).astype("float32"), labels.astype("int64")


class Spirals(resumer.Trainer):
    def build_model(self) -> nn.Layer:
        width = self.config.model["width"]
        return nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 3))

    def train_data(self) -> tuple[np.ndarray, np.ndarray]:
        return spirals(self.config.data["samples"])  # or any Dataset; the generators are seeded for you

    def val_data(self) -> tuple[np.ndarray, np.ndarray]:
        return spirals(500)

    def train_step(self, batch: tuple[paddle.Tensor, paddle.Tensor]) -> dict[str, paddle.Tensor]:
        points, labels = batch
        logits = self.model(points)
        accuracy = (logits.argmax(axis=1) == labels).astype("float32").mean()
        return {"loss": F.cross_entropy(logits, labels), "accuracy": accuracy}
