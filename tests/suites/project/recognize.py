"""PaddleOCR's wheel has `tools/train.py`, its loop and its data, but no models, losses, optimizers or metrics."""

import sys
from importlib.util import find_spec
from types import ModuleType

import paddle
from paddle import nn


class Reader(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.columns = nn.Sequential(nn.Conv2D(3, 8, (32, 4), stride=4), nn.BatchNorm2D(8), nn.ReLU(), nn.Dropout(0.1))
        self.context, self.head = nn.LSTM(8, 8), nn.Linear(8, config["Head"]["out_channels"])

    def forward(self, images):
        return self.head(self.context(self.columns(images).squeeze(2).transpose([0, 2, 1]))[0])


def ctc(scores, batch):
    widths = paddle.full([len(scores)], scores.shape[1], "int64")
    return {"loss": nn.functional.ctc_loss(scores.transpose([1, 0, 2]), batch[1].astype("int32"), widths, batch[2])}


def adam(config, epochs, step_each_epoch, model):
    rate = paddle.optimizer.lr.CosineAnnealingDecay(config["rate"], epochs * step_each_epoch)
    return paddle.optimizer.Adam(rate, parameters=model.parameters()), rate


class Accuracy:
    main_indicator = "acc"

    def __init__(self, config):
        self.hits = []

    def __call__(self, decoded, batch):
        self.hits += [guess[0] == truth[0] for guess, truth in zip(*decoded, strict=True)]

    def get_metric(self):
        hits, self.hits = self.hits, []
        return {"acc": sum(hits) / len(hits)}


def supply(name, **members):
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(members)


supply("ppocr.modeling.architectures", build_model=Reader, apply_to_static=lambda model, *_: model)
supply("ppocr.losses", build_loss=lambda config: ctc)
supply("ppocr.optimizer", build_optimizer=adam)
supply("ppocr.metrics", build_metric=Accuracy)
sys.path[:0] = find_spec("paddleocr").submodule_search_locations

from tools import program, train  # noqa: E402

settings = program.preprocess(is_train=True)
train.set_seed(1)
train.main(*settings, seed=1)
