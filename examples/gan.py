"""Two models and two optimizers: a GAN that learns to put points on a circle.

resumer train configs/gan.yaml
"""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

import resumer


def mlp(inputs, width, outputs):
    return nn.Sequential(
        nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, outputs)
    )


class CircleGan(resumer.Trainer):
    def build_model(self):
        noise, width = self.config.model["noise"], self.config.model["width"]
        return {"generator": mlp(noise, width, 2), "critic": mlp(2, width, 1)}

    def build_optimizer(self):
        rate = self.config.optimizer.learning_rate
        return {name: paddle.optimizer.Adam(rate, 0.5, parameters=net.parameters()) for name, net in self.model.items()}

    def train_data(self):
        angles = np.random.uniform(0, 2 * np.pi, 4096)
        return (2 * np.stack([np.cos(angles), np.sin(angles)], axis=1).astype("float32"),)

    def train_step(self, batch):
        (real,), critic = batch, self.model["critic"]
        fake = self.model["generator"](paddle.randn([len(real), self.config.model["noise"]]))

        critic_loss = F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()
        self.supervisor.minimize(critic_loss, "critic")
        generator_loss = F.softplus(-critic(fake)).mean()
        self.supervisor.minimize(generator_loss, "generator")

        off_circle = (fake.norm(axis=1) - 2).abs().mean()
        return {"critic": critic_loss, "generator": generator_loss, "off_circle": off_circle}
