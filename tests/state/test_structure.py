"""Runs that change their own models and optimizers, and layers that change their weights with their mode."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.quantization import QAT, QuantConfig
from paddle.quantization.quanters import FakeQuanterWithAbsMaxObserver

import resumer
from tests import toy
from tests.toy import Toy, assert_resumes_exactly, rows, saved_steps, train


class Unfreezing(Toy):
    def build_optimizer(self):
        return paddle.optimizer.AdamW(0.02, parameters=[{"params": self.model.head.parameters()}])

    def on_epoch_end(self):
        if self.epoch == 1:
            self.optimizer._add_param_group({"params": self.model.body.parameters(), "weight_decay": 0.5})
            self.before = self.model.body.weight.numpy()


def test_a_group_that_joins_trains_and_comes_back(tmp_path):
    straight, _ = assert_resumes_exactly(tmp_path, stops=(3, 8, 13), kind=Unfreezing)
    assert np.abs(straight.model.body.weight.numpy() - straight.before).min() > 0


def test_parameters_outside_the_models_and_a_swapped_optimizer_are_refused_by_name(tmp_path):
    class Stray(Unfreezing):
        def on_epoch_end(self):
            self.optimizer._add_param_group({"params": nn.Linear(1, 1).parameters()})

    class Swapping(Toy):
        def build_optimizer(self):
            return {"main": super().build_optimizer()}

        def on_epoch_end(self):
            self.optimizer["main"] = paddle.optimizer.SGD(parameters=self.model.parameters())

    with pytest.raises(resumer.ConfigError, match="parameters that are in no model"):
        train(tmp_path / "a", kind=Stray)
    with pytest.raises(resumer.ConfigError, match=r"self.optimizer\['main'\] was replaced(?s:.*)before_restore"):
        train(tmp_path / "b", kind=Swapping)


def grow(self):
    self.model.dropout = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1))
    self.optimizer._parameter_list += self.model.dropout.parameters()


def replace_head(self):
    self.model.head = nn.Linear(8, 5)


def prune(self):
    head = self.model.head
    head.weight, head.bias = (self.model.create_parameter(shape) for shape in ([8, 4], [4]))
    self.optimizer = paddle.optimizer.Momentum(0.1, parameters=self.model.parameters())


def quantised(model, inplace):
    quanter = FakeQuanterWithAbsMaxObserver(moving_rate=0.9)
    return QAT(QuantConfig(activation=quanter, weight=quanter)).quantize(model, inplace=inplace)


def quantise(self):
    quantised(self.model, inplace=True)


def quantise_a_copy(self):
    self.model = quantised(self.model, inplace=False)
    self.optimizer = paddle.optimizer.Adam(0.01, parameters=self.model.parameters())


def changing(change, has_hook=True):
    def on_step_end(self, metrics):
        if self.global_step == 5:
            change(self)
            self.state["changed"] = True
        self.model.head.calls = getattr(self.model.head, "calls", 0) + 1
        self.model.dropout.p = 0.5 / self.model.head.calls

    def before_restore(self, saved):
        assert (saved.step >= 5, saved.epoch) == (saved.state.get("changed", False), saved.step // 6)
        if saved.step >= 5:
            change(self)

    return type("Job", (Toy,), {"on_step_end": on_step_end} | ({"before_restore": before_restore} if has_hook else {}))


@pytest.mark.parametrize("change", [grow, replace_head, prune, quantise, quantise_a_copy])
def test_with_before_restore_a_changed_model_resumes_exactly(tmp_path, capsys, change):
    options = ("train.epochs=2", "scheduler=null", "train.ema.decay=0.9")
    straight, stopped = assert_resumes_exactly(tmp_path, *options, stops=(3, 5, 8), kind=changing(change))
    assert stopped.model.head.calls == straight.model.head.calls
    assert stopped.evaluate(at=12) == straight.result.metrics
    assert capsys.readouterr().err == ""


def test_without_it_the_change_is_named_at_once_and_the_next_start_is_refused(tmp_path, capsys):
    kind = changing(grow, has_hook=False)
    train(tmp_path, kind=kind, stop_at=9)
    warning = capsys.readouterr().err
    assert "changed by step 5: dropout.0.weight, dropout.0.bias" in warning and warning.count("before_restore") == 1
    before = saved_steps(tmp_path)
    with pytest.raises(resumer.CheckpointError, match="before_restore"):
        train(tmp_path, kind=kind)
    assert saved_steps(tmp_path) == before
    assert train(tmp_path, kind=changing(grow)).supervisor.resumed_from.step == 9


def test_a_rollback_after_the_change_finds_a_checkpoint_that_fits(tmp_path):
    class Failing(changing(grow)):
        def train_step(self, batch):
            return super().train_step(batch)["loss"] * (np.nan if self.global_step == 6 and self.model.training else 1)

    assert train(tmp_path, "guard.on_nan=rollback", "checkpoint.every=100", kind=Failing).result.step == 18


class Lazy(Toy):
    def build_model(self):
        model = super().build_model()
        model.scale = None
        return model

    def make_scale(self):
        self.model.scale = self.model.create_parameter([3], default_initializer=nn.initializer.Constant(1))
        self.optimizer._parameter_list.append(self.model.scale)

    def before_restore(self, saved):
        self.make_scale()

    def train_step(self, batch):
        if self.model.scale is None:
            self.make_scale()
        return F.cross_entropy(self.model(batch[0]) * self.model.scale, batch[1])


def test_a_parameter_made_in_the_first_forward_pass_trains_and_resumes(tmp_path):
    straight, _ = assert_resumes_exactly(tmp_path, "train.epochs=2", kind=Lazy)
    assert (straight.model.scale.numpy() != 1).all()


def test_quantisation_aware_training_resumes_exactly(tmp_path, capsys):
    kind = type("Job", (Toy,), {"build_model": lambda self: quantised(Toy.build_model(self), inplace=False)})
    assert_resumes_exactly(tmp_path, "train.epochs=2", kind=kind)
    assert capsys.readouterr().err == ""


class Adapted(nn.Linear):
    def __init__(self, folds):
        super().__init__(6, 3)
        self.down, self.up = self.create_parameter([6, 2]), self.create_parameter([2, 3], is_bias=True)
        self.weight.stop_gradient = True
        self.folds, self.is_folded = folds, False

    def train(self):
        super().train()
        if self.is_folded:
            self.weight.set_value(self.weight - self.down @ self.up)
            self.is_folded = False

    def eval(self):
        super().eval()
        if self.folds and not self.is_folded:
            self.weight.set_value(self.weight + self.down @ self.up)
            self.is_folded = True

    def forward(self, x):
        return super().forward(x) + (0 if self.is_folded else x @ self.down @ self.up)


@pytest.mark.parametrize("ema", ["null", "{decay: 0.9}"])
def test_a_folded_adapter_is_validated_with_the_average_and_leaves_no_trace(tmp_path, ema):
    class Tuning(Toy):
        def build_model(self):
            self.seen = []
            return Adapted(self.config.params["folds"])

    for folds in (False, True):
        train(tmp_path / str(folds), f"params.folds={folds}", f"train.ema={ema}", kind=Tuning)
    losses = [[row["loss"] for row in rows(tmp_path / name, "validation")] for name in ("False", "True")]
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    assert toy.tensor_bytes(tmp_path / "True") == toy.tensor_bytes(tmp_path / "False")


@pytest.mark.parametrize("eval_first", [False, True])
def test_the_average_of_ones_own_loop_holds_the_adapter_in_either_order(tmp_path, eval_first):
    def outputs(folds):
        resumer.seed(0)
        model, x = Adapted(folds), paddle.ones([1, 6])
        optimizer = paddle.optimizer.SGD(0.5, parameters=model.parameters())
        with resumer.Supervisor(tmp_path / str(folds), model=model, optimizer=optimizer, steps=3, ema={}) as sv:
            while not sv.should_stop():
                sv.minimize(model(x).sum())
                sv.step()
            if eval_first:
                model.eval()
            with sv.averaged():
                model.eval()
                averaged = model(x).numpy()
            model.train()
        return np.concatenate([averaged, model(x).numpy()])

    np.testing.assert_allclose(outputs(True), outputs(False), rtol=1e-4)
