import os
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.static import InputSpec
from safetensors.numpy import load_file

import resumer
from resumer.exporting.weights import WRITERS
from tests import toy
from tests.cli import seeing
from tests.cli.seeing import run

X = np.random.RandomState(1).randn(5, 6).astype("float32")


def as_bytes(tensors):
    return {name: (np.array(t).dtype, np.array(t).shape, np.array(t).tobytes()) for name, t in tensors.items()}


def trained(kind, *overrides):
    return toy.train("run", f"trainer={__file__}:{kind.__name__}", *overrides, kind=kind, stop_at=3)


def export(*options, code=0):
    return run("export", "run", "--format", "inference", "--out", "out/net", *options, code=code)


def assert_answers_like(model, *inputs):
    model.eval()
    tensors = [paddle.to_tensor(array) for array in inputs]
    np.testing.assert_allclose(paddle.jit.load("out/net")(*tensors).numpy(), model(*tensors).numpy(), atol=1e-5)


@pytest.mark.parametrize(("kind", "load"), [("pdparams", paddle.load), ("safetensors", load_file)])
def test_the_weights_open_with_the_stock_loaders(kind, load):
    model = toy.train("run", stop_at=3).model
    run("export", "run", "--format", kind, "--out", "out/")
    loaded, fresh = load(f"out/model.{kind}"), toy.Net()
    assert fresh.set_state_dict(loaded) == ([], [])
    assert as_bytes(loaded) == as_bytes(fresh.state_dict()) == as_bytes(model.state_dict())


def test_at_chooses_the_checkpoint(undisturbed):
    best = seeing.answer("status", undisturbed)["best"]["step"]
    for at, step in (("best", best), (16, 16)):
        run("export", undisturbed, "--format", "pdparams", "--out", "m.pdparams", "--at", at)
        assert "identical" in run("diff", "m.pdparams", seeing.checkpoint(undisturbed, step))


def test_the_moving_average_replaces_the_weights():
    trainer = toy.train("run", "train.ema={}", stop_at=5)
    run("export", "run", "--format", "pdparams", "--out", "plain.pdparams", "--no-ema")
    assert as_bytes(paddle.load("plain.pdparams")) == as_bytes(trainer.model.state_dict())
    assert "the moving average of step 5" in run("export", "run", "--format", "pdparams", "--out", "ema.pdparams")
    assert "the moving average of step 5" in export("-c", toy.config_file("no-ema.yaml", "elsewhere"))
    with trainer.supervisor.averaged():
        assert as_bytes(paddle.load("ema.pdparams")) == as_bytes(trainer.model.state_dict())
        assert_answers_like(trainer.model, X)


def test_a_supervisor_run_gives_each_models_state_dict_and_no_loose_buffer():
    models = {"a": nn.Linear(2, 2), "b": nn.Linear(2, 3)}
    models["b"].to(dtype="bfloat16")
    models["b"].scratch = paddle.ones([2])
    with resumer.Supervisor("run", model=models, steps=1, ema={}) as sv:
        while not sv.should_stop():
            sv.step()
    run("export", "run", "--format", "pdparams", "--out", "all.pdparams")
    assert set(paddle.load("all.pdparams")) == {"a.weight", "a.bias", "b.weight", "b.bias"}
    run("export", "run", "--format", "pdparams", "--out", "b.pdparams", "--model", "b")
    assert paddle.load("b.pdparams")["weight"].dtype == paddle.bfloat16
    assert as_bytes(paddle.load("b.pdparams")) == as_bytes(models["b"].state_dict())
    assert "only a, b" in run("export", "run", "--format", "pdparams", "--out", "c", "--model", "c", code=2)
    assert "-c CONFIG" in export(code=2)


def test_a_supervisor_run_gives_an_inference_model_through_a_trainer_that_builds_the_same():
    model = toy.Net()
    with resumer.Supervisor("run", model=model, steps=1) as sv:
        while not sv.should_stop():
            sv.step()
    export("-c", toy.config_file("job.yaml", "elsewhere"))
    assert_answers_like(model, X)


@pytest.mark.parametrize("setting", ["seed=0", "train.to_static=true"])
def test_an_inference_model_takes_any_batch_size_and_leaves_the_run_alone(setting):
    model = toy.train("run", setting, stop_at=3).model
    os.rename("run", "moved")
    before = seeing.contents_of("moved")
    assert "x float32 [None, 6]" in run("export", "moved", "--format", "inference", "--out", "out/net")
    assert_answers_like(model, X)
    assert seeing.contents_of("moved") == before and sorted(os.listdir()) == ["moved", "out"]


class TwoInputs(toy.Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(44, 6)

    def forward(self, features, scale=1.0, ids=None):
        logits = toy.Net.forward(self, features["x"] * scale + self.table(ids))
        return {"logits": logits, "classes": logits.argmax(axis=1)}


class Keywords(toy.Toy):
    def build_model(self):
        return TwoInputs()

    def val_data(self):
        return None

    def train_step(self, batch):
        x, y, index = batch
        loss = F.cross_entropy(self.model({"x": x}, ids=index, scale=2.0)["logits"], y)
        self.supervisor.minimize(loss)
        return loss


def test_inputs_are_found_in_keywords_and_dicts_and_labels_are_none():
    model = trained(Keywords).model
    said = export()
    assert said.count("Input") == 2 and "x float32 [None, 6]" in said and "ids int64 [None]" in said
    model.eval()
    x, ids = paddle.to_tensor(X), paddle.arange(5)
    _, logits = paddle.jit.load("out/net")(x, ids)
    np.testing.assert_allclose(logits.numpy(), model({"x": x}, 2.0, ids)["logits"].numpy(), atol=1e-5)


class Pair(toy.Toy):
    def build_model(self):
        return {"first": nn.Linear(6, 4), "second": nn.Linear(4, 3), "unused": nn.Linear(7, 2)}

    def train_step(self, batch):
        return F.cross_entropy(self.model["second"](self.model["first"](batch[0])), batch[1])


class DeclaredPair(Pair):
    def input_spec(self):
        return self.config.params.get("spec") or [InputSpec([None, None, 7], "float32", "frames")]


def test_one_of_several_models_is_chosen_by_name():
    models = trained(Pair).model
    assert "first, second, unused" in export(code=2)
    assert "input_spec" in export("--model", "unused", code=2)
    export("--model", "second")
    assert_answers_like(models["second"], X[:, :4])


def test_input_spec_overrules_the_batch():
    models = trained(DeclaredPair).model
    assert "list of paddle.static.InputSpec" in export("--model", "unused", "-o", "params.spec=[7]", code=2)
    assert "frames float32 [None, None, 7]" in export("--model", "unused")
    assert_answers_like(models["unused"], np.ones((3, 9, 7), "float32"))


class Moody(toy.Net):
    def __init__(self, mood):
        super().__init__()
        self.mood = mood

    def forward(self, x):
        if self.mood == "random":
            return toy.Net.forward(self, x + paddle.randn(x.shape))
        return toy.Net.forward(self, x) + (0.0 if paddle.in_dynamic_mode() else 1.0)


class MoodyJob(toy.Toy):
    def build_model(self):
        self.seen = []
        return Moody(self.config.params["mood"])


def test_a_saved_model_that_answers_otherwise_is_not_delivered():
    trained(MoodyJob, "params.mood=two-faced")
    assert "away from the live one's; nothing was written" in export(code=1)
    assert os.listdir() == ["run"]


def test_a_model_that_draws_random_numbers_is_said_to():
    trained(MoodyJob, "params.mood=random")
    assert "only the shapes" in export()


def test_a_failed_export_keeps_the_old_file(monkeypatch):
    def full_disk(model, path):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    toy.train("run", stop_at=1)
    Path("m.pdparams").write_bytes(b"old")
    monkeypatch.setitem(WRITERS, "pdparams", full_disk)
    assert "No space left" in run("export", "run", "--format", "pdparams", "--out", "m.pdparams", code=1)
    assert Path("m.pdparams").read_bytes() == b"old" and sorted(os.listdir()) == ["m.pdparams", "run"]


def test_mistakes_are_told_briefly():
    toy.train("run", stop_at=1)
    inside = seeing.checkpoint("run", 1)
    assert "inside a checkpoint" in run("export", "run", "--format", "safetensors", "--out", inside, code=2)
    assert "cannot write" in run("export", "run", "--format", "pdparams", "--out", "run/train.log/m", code=1)
    assert "does not exist" in run("export", "nowhere", "--format", "pdparams", "--out", "m", code=3)
    assert "no best checkpoint" in export("--at", "best", code=3)
    assert "does not fit" in export("-o", "model.classes=5", code=3)
