"""Trainers for what differs on a device."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.vision.transforms import ToTensor

from tests import toy
from tests.device import cards
from tests.optim.test_options import Rivals


class Gained(nn.Layer):
    """Made of the few operations that have half-precision kernels on a CPU, and so on the test device."""

    def __init__(self):
        super().__init__()
        self.gain = self.create_parameter([6])

    def forward(self, x):
        gains = self.gain.expand(x.shape)
        self.computed_in = str(gains.dtype)
        return (x * gains.astype("float32"))[:, :3]


class Cast(toy.Toy):
    def build_model(self):
        cards.allow_casts()
        return Gained()

    def train_step(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1])


class PictureSamples(toy.Samples):
    def __getitem__(self, index):
        picture = ToTensor()(np.full((2, 3, 1), index, "uint8"))
        noise = paddle.rand([6])
        assert noise.place.is_cpu_place()  # a real card draws other numbers, which the test device does not
        return picture.flatten() + noise, self.y[index], index


class Pictures(toy.Toy):
    def train_data(self):
        return PictureSamples()


class Hungry(toy.Toy):
    """From step 4 on, a forward pass ends by taking a share of the card for each sample: two fit, and four do not."""

    appetite = 0.3

    def build_model(self):
        model = super().build_model()
        model.codebook = nn.Embedding(1, 6, weight_attr=paddle.ParamAttr(trainable=False))
        return model

    def eat(self, samples):
        if self.global_step >= 3 and paddle.is_grad_enabled():
            cards.occupy(self.appetite * samples)

    def train_step(self, batch):
        metrics = super().train_step(batch)
        if self.model.training:
            self.state["passes"] = self.state.get("passes", 0) + 1
            self.model.codebook.weight.set_value(0.9 * self.model.codebook.weight + 0.1 * batch[0][:1])
        self.eat(len(batch[0]))
        return metrics | {"passes": self.state["passes"]}


class HungryRivals(Rivals, Hungry):
    """It runs out after both optimizers have made their update."""

    def train_step(self, batch):
        metrics = super().train_step(batch)
        self.eat(len(batch[0]))
        return metrics
