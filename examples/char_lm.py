"""A character language model on a text stream, which resumes by seeking and so in constant time.

resumer train configs/char_lm.yaml -o data.file=my_corpus.txt
"""

import argparse

import numpy as np
import paddle.nn.functional as F
from paddle import io, nn

import resumer


class TextStream(io.IterableDataset):
    """Windows of a file's bytes, in order. Its only state is how far it has read."""

    def __init__(self, path, window):
        self.path, self.window, self.offset = path, window, 0

    def __iter__(self):
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            while len(chunk := file.read(self.window + 1)) > self.window:
                self.offset += len(chunk)  # before the yield: the state must not lag behind what was handed out
                codes = np.frombuffer(chunk, np.uint8).astype("int64")
                yield codes[:-1], codes[1:]
        self.offset = 0

    def state_dict(self):
        return {"offset": self.offset}

    def set_state_dict(self, state):
        self.offset = state["offset"]


class CharModel(nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.embedding, self.gru, self.head = nn.Embedding(256, width), nn.GRU(width, width), nn.Linear(width, 256)

    def forward(self, codes):
        return self.head(self.gru(self.embedding(codes))[0])


class CharLm(resumer.Trainer):
    def build_model(self):
        return CharModel(**self.config.model)

    def train_data(self):
        # Any long text will do, and every Python has this one.
        return TextStream(self.config.data["file"] or argparse.__file__, self.config.data["window"])

    def train_step(self, batch):
        codes, following = batch
        return F.cross_entropy(self.model(codes), following)
