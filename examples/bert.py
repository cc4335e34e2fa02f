"""A BERT encoder under the names that Hugging Face's files use, so that `init.from` loads those as they are."""

import json
from pathlib import Path

import paddle
import paddle.nn.functional as F
from paddle import nn


class Embeddings(nn.Layer):
    def __init__(self, sizes):
        super().__init__()
        width = sizes["hidden_size"]
        self.word_embeddings = nn.Embedding(sizes["vocab_size"], width)
        self.position_embeddings = nn.Embedding(sizes["max_position_embeddings"], width)
        self.token_type_embeddings = nn.Embedding(sizes["type_vocab_size"], width)
        self.LayerNorm = nn.LayerNorm(width, sizes["layer_norm_eps"])

    def forward(self, tokens):
        positions = paddle.ones_like(tokens).cumsum(axis=1) - 1
        kinds = self.token_type_embeddings(paddle.zeros_like(tokens))
        return self.LayerNorm(self.word_embeddings(tokens) + kinds + self.position_embeddings(positions))


class Attention(nn.Layer):
    def __init__(self, sizes):
        super().__init__()
        self.width, self.heads = sizes["hidden_size"], sizes["num_attention_heads"]
        self.query, self.key, self.value = (nn.Linear(self.width, self.width) for _ in range(3))

    def by_head(self, x):
        return x.reshape([0, 0, self.heads, self.width // self.heads]).transpose([0, 2, 1, 3])

    def forward(self, x, penalty):
        scores = paddle.matmul(self.by_head(self.query(x)), self.by_head(self.key(x)), transpose_y=True)
        weights = F.softmax(scores / (self.width // self.heads) ** 0.5 + penalty)
        return paddle.matmul(weights, self.by_head(self.value(x))).transpose([0, 2, 1, 3]).reshape([0, 0, self.width])


class Output(nn.Layer):
    def __init__(self, inner, sizes):
        super().__init__()
        self.dense = nn.Linear(inner, sizes["hidden_size"])
        self.dropout = nn.Dropout(sizes["hidden_dropout_prob"])
        self.LayerNorm = nn.LayerNorm(sizes["hidden_size"], sizes["layer_norm_eps"])

    def forward(self, x, residual):
        return self.LayerNorm(self.dropout(self.dense(x)) + residual)


class Block(nn.Layer):
    def __init__(self, sizes):
        super().__init__()
        width, inner = sizes["hidden_size"], sizes["intermediate_size"]
        self.attention = nn.LayerDict({"self": Attention(sizes), "output": Output(width, sizes)})
        self.intermediate = nn.Sequential(("dense", nn.Linear(width, inner)), ("act", nn.GELU()))
        self.output = Output(inner, sizes)

    def forward(self, x, penalty):
        x = self.attention["output"](self.attention["self"](x, penalty), x)
        return self.output(self.intermediate(x), x)


class Bert(nn.Layer):
    """`folder` has the published config.json. A subclass adds a head, and its `forward`."""

    def __init__(self, folder):
        super().__init__()
        sizes = json.loads(Path(folder, "config.json").read_text(encoding="utf-8"))
        self.width = sizes["hidden_size"]
        self.embeddings = Embeddings(sizes)
        self.encoder = nn.LayerDict({"layer": nn.LayerList([Block(sizes) for _ in range(sizes["num_hidden_layers"])])})

    def pooled(self, tokens, mask):
        """One vector for each text: the mean over its tokens."""
        mask = mask.astype("float32")
        x, penalty = self.embeddings(tokens), (mask.unsqueeze([1, 2]) - 1) * 1e9
        for block in self.encoder["layer"]:
            x = block(x, penalty)
        return (x * mask.unsqueeze(2)).sum(axis=1) / mask.sum(axis=1, keepdim=True)
