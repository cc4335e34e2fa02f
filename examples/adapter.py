"""Fine-tunes a published text encoder with a low-rank adapter, to tell which Python package a docstring is from.

docs/finetuning.md goes through the job, from the download to a model that serves.
"""

import ast
import sysconfig
import zlib
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
from bert import Bert
from paddle import nn
from paddle.static import InputSpec
from tokenizers import Padding, Tokenizer, Truncation

import resumer

PACKAGES = ["asyncio", "email", "importlib", "logging"]


def docstrings(split):
    """(first paragraph, class). A hash of the text decides the split, so no text is in two."""
    found = {}
    for label, package in enumerate(PACKAGES):
        for file in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.ClassDef) and (text := ast.get_docstring(node)):
                    found[text.partition("\n\n")[0]] = label
    shares = {"val": [0], "test": [1], "train": [2, 3, 4, 5]}[split]
    return [(text, label) for text, label in found.items() if zlib.crc32(text.encode()) % 6 in shares]


def tokenizer_in(folder):
    return Tokenizer.from_file(str(Path(folder, "tokenizer.json"))).compile()


def encoded(tokenizer, texts):
    rows = tokenizer.encode_batch(list(texts), padding=Padding(), truncation=Truncation(32))  # to the longest
    return np.array([row.ids for row in rows], "int64"), np.array([row.attention_mask for row in rows], "int64")


class Adapted(nn.Linear):
    """A Linear layer with a low-rank term (LoRA), which begins at zero."""

    def __init__(self, width, rank):
        super().__init__(width, width)
        self.lora_in = self.create_parameter([width, rank])
        self.lora_out = self.create_parameter([rank, width], default_initializer=nn.initializer.Constant(0))

    def forward(self, x):
        return F.linear(x, self.weight, self.bias) + x @ self.lora_in @ self.lora_out


class Classifier(Bert):
    def __init__(self, folder, rank):
        super().__init__(folder)
        for block in self.encoder["layer"]:
            attention = block.attention["self"]
            attention.query, attention.value = Adapted(self.width, rank), Adapted(self.width, rank)
        self.head = nn.Linear(self.width, len(PACKAGES))

    def forward(self, tokens, mask):
        return self.head(self.pooled(tokens, mask))


class Docstrings(resumer.Trainer):
    def build_model(self):
        self._tokenizer = tokenizer_in(self.config.model["folder"])
        return Classifier(**self.config.model)

    def train_data(self):
        return docstrings("train")

    def val_data(self):
        return docstrings(self.config.data["split"])

    def collate(self, samples):
        texts, labels = zip(*samples, strict=True)
        return *encoded(self._tokenizer, texts), np.array(labels, "int64")

    def train_step(self, batch):
        tokens, mask, labels = batch
        logits = self.model(tokens, mask)
        accuracy = paddle.mean((logits.argmax(axis=1) == labels).astype("float32"))
        return {"loss": F.cross_entropy(logits, labels), "accuracy": accuracy}

    def input_spec(self):
        return [InputSpec([None, None], "int64", "tokens"), InputSpec([None, None], "int64", "mask")]
