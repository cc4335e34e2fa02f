"""A CNN on Fashion-MNIST or MNIST, from a folder of IDX files, gzipped or not.

sudo apt-get install dataset-fashion-mnist
resumer train configs/fashion_mnist.yaml
"""

import gzip
from pathlib import Path

import numpy as np
import paddle.nn.functional as F
from paddle import io, nn

import resumer


def read_idx(folder, name):
    paths = [path for path in (Path(folder, name + ".gz"), Path(folder, name)) if path.is_file()]
    if not paths:
        raise resumer.ConfigError(
            f"there is no {name}[.gz] in {folder}: install Debian's dataset-fashion-mnist, or set data.folder"
        )
    raw = gzip.decompress(paths[0].read_bytes()) if paths[0].suffix == ".gz" else paths[0].read_bytes()
    dimensions = raw[3]
    return np.frombuffer(raw, np.uint8, offset=4 + 4 * dimensions).reshape(np.frombuffer(raw, ">u4", dimensions, 4))


class IdxImages(io.Dataset):
    def __init__(self, folder, split, flip=False):
        self.images = read_idx(folder, f"{split}-images-idx3-ubyte")
        self.labels = read_idx(folder, f"{split}-labels-idx1-ubyte").astype("int64")
        self.flip = flip

    def __len__(self):
        return len(self.labels)

    def __getitems__(self, indices):
        """All of a batch at once, which spares a Python call per sample."""
        images = self.images[indices, None].astype("float32") / 255
        if self.flip:
            flipped = np.random.rand(len(indices)) < 0.5
            images[flipped] = images[flipped, :, :, ::-1]
        return images, self.labels[indices]

    def __getitem__(self, index):
        images, labels = self.__getitems__([index])
        return images[0], labels[0]


def stage(inputs, outputs):
    return nn.Sequential(nn.Conv2D(inputs, outputs, 3, padding=1), nn.MaxPool2D(2), nn.BatchNorm2D(outputs), nn.ReLU())


class FashionMnist(resumer.Trainer):
    def build_model(self):
        width = self.config.model["width"]
        head = [nn.Flatten(), nn.Linear(2 * width * 7 * 7, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10)]
        return nn.Sequential(stage(1, width), stage(width, 2 * width), *head)

    def train_data(self):
        return IdxImages(self.config.data["folder"], "train", flip=self.config.data["flip"])

    def val_data(self):
        return IdxImages(self.config.data["folder"], "t10k")

    def train_step(self, batch):
        images, labels = batch
        logits = self.model(images)
        accuracy = (logits.argmax(axis=1) == labels).astype("float32").mean()
        return {"loss": F.cross_entropy(logits, labels), "accuracy": accuracy}
