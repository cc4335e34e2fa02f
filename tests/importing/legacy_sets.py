"""The fixture sets, and the networks and optimizers that wrote them."""

from pathlib import Path

import numpy as np
import paddle
from paddle import nn

FIXTURES = Path(__file__).parent / "fixtures"
SETS = sorted(folder.name for folder in FIXTURES.iterdir() if folder.is_dir())


def ckpt(name):
    return FIXTURES / name / "ckpt"


def arrays(name, file="expected.npz"):
    with np.load(FIXTURES / name / file) as archive:
        return dict(archive)


def conv_net(classes=3):
    features = [nn.Conv2D(1, 4, 3, padding=1), nn.BatchNorm2D(4), nn.ReLU(), nn.MaxPool2D(2, 2), nn.Flatten()]
    return nn.Sequential(*features, nn.Linear(64, classes))


def deep_mlp(classes=3):
    hidden = [layer for index in range(12) for layer in (nn.Linear(8 if index else 6, 8), nn.Tanh())]
    return nn.Sequential(*hidden, nn.Linear(8, classes))


def dense_net(classes=3):
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, classes))


class SmallNet(nn.Layer):
    def __init__(self, classes=3):
        super().__init__()
        self.fc1 = nn.Linear(6, 8)
        self.norm = nn.LayerNorm(8)
        self.fc2 = nn.Linear(8, classes)

    def forward(self, x):
        return self.fc2(paddle.tanh(self.norm(self.fc1(x))))


def network_of(name):
    if name.startswith("fluid"):
        return deep_mlp() if "combined" in name else conv_net()
    return dense_net() if name.startswith("tf") else SmallNet()


def optimizer_of(name, model):
    """The optimizer that wrote a set, and its schedule."""
    optim, lr = paddle.optimizer, paddle.optimizer.lr
    if name.startswith("paddle"):
        schedule = lr.StepDecay(0.01, step_size=7, gamma=0.5)
        return optim.AdamW(schedule, weight_decay=0.01, parameters=model.parameters()), schedule
    if "dygraph" in name:
        schedule = lr.ExponentialDecay(0.01, gamma=0.5**0.1)
    elif "combined" in name or name.startswith("tf"):
        schedule = lr.ExponentialDecay(0.01, gamma=0.999999999)  # constant; Paddle refuses a gamma of 1
    else:
        schedule = lr.ExponentialDecay(0.05, gamma=0.5**0.1)
        return optim.Momentum(schedule, momentum=0.9, parameters=model.parameters()), schedule
    return optim.Adam(schedule, parameters=model.parameters()), schedule
