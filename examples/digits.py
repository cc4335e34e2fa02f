"""A small CNN on scikit-learn's 8×8 handwritten digits, with augmentation. Needs no download.

resumer train configs/digits.yaml
"""

import numpy as np
import paddle.nn.functional as F
from paddle import io, nn
from sklearn.datasets import load_digits

import resumer


def conv_block(inputs, outputs):
    return nn.Sequential(nn.Conv2D(inputs, outputs, 3, padding=1), nn.BatchNorm2D(outputs), nn.ReLU())


class Net(nn.Layer):
    def __init__(self, width=16, dropout=0.2, classes=10):
        super().__init__()
        self.backbone = nn.Sequential(conv_block(1, width), conv_block(width, 2 * width), nn.MaxPool2D(2), nn.Flatten())
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(2 * width * 4 * 4, classes)

    def forward(self, images):
        return self.head(self.dropout(self.backbone(images)))


class DigitSet(io.Dataset):
    """Every fifth image is for validation. Training images are shifted by up to a pixel, and get some noise."""

    def __init__(self, split):
        digits = load_digits()
        chosen = (np.arange(len(digits.target)) % 5 == 0) == (split == "val")
        self.images, self.labels = digits.images[chosen] / 16, digits.target[chosen].astype("int64")
        self.augment = split == "train"

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.images[index]
        if self.augment:
            top, left = np.random.randint(3, size=2)
            image = np.pad(image, 1)[top : top + 8, left : left + 8] + np.random.normal(0, 0.05, (8, 8))
        return image[None].astype("float32"), self.labels[index]


class Digits(resumer.Trainer):
    def build_model(self):
        return Net(**self.config.model)

    def train_data(self):
        return DigitSet("train")

    def val_data(self):
        return DigitSet("val")

    def train_step(self, batch):
        images, labels = batch
        logits = self.model(images)
        accuracy = (logits.argmax(axis=1) == labels).astype("float32").mean()
        return {"loss": F.cross_entropy(logits, labels), "accuracy": accuracy}
