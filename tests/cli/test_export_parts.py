"""Adapters, and inference models whose batches hold more than the inputs."""

import os

import numpy as np
import paddle
import paddle.inference
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.static import InputSpec

import resumer
from tests import toy
from tests.cli.seeing import run
from tests.cli.test_export import as_bytes, export
from tests.importing.hints import refusal


def exported(*options):
    run("export", "run", "--format", "pdparams", "--out", "part.pdparams", *options)
    return as_bytes(paddle.load("part.pdparams"))


def first_weights(*overrides):
    trainer = toy.Toy(toy.config("next", "seed=9", "train.time_limit=0.0001 s", *overrides))
    assert trainer.run().step == 0
    return as_bytes(trainer.model.state_dict())


@pytest.mark.parametrize("kind", ["pdparams", "safetensors"])
def test_an_adapter_on_top_of_its_base_gives_the_trained_model(undisturbed, kind):
    model = toy.train("run", f"init.from={undisturbed}", "train.freeze=[body.*, norm.*]", stop_at=3).model
    run("export", "run", "--format", kind, "--out", f"adapter.{kind}", "--trainable")
    assert set(resumer.read_checkpoint(f"adapter.{kind}").tensors) == {"head.weight", "head.bias"}
    assert first_weights(f"init.from=[{undisturbed}, adapter.{kind}]") == as_bytes(model.state_dict())


def test_an_adapter_alone_leaves_the_frozen_weights_as_they_are_built_and_says_so(capsys):
    frozen = "train.freeze=[body.*, norm.*]"
    toy.train("run", frozen, stop_at=3)
    adapter = exported("--trainable")
    assert "not in the file" in refusal(first_weights, "init.from=part.pdparams")
    assert first_weights(frozen, "init.from=part.pdparams").items() > adapter.items()
    assert "holds only what trains" in capsys.readouterr().err


def test_an_adapter_of_another_model_is_refused(undisturbed):
    np.savez("other.npz", neck=np.ones(2))
    assert "does not have: neck" in refusal(first_weights, f"init.from=[{undisturbed}, other.npz]")
    assert "needs all weights" in export("--trainable", code=2)


def test_what_ever_trained_and_statistics_that_move_belong_to_the_adapter_of_an_own_loop():
    model, x = toy.Net(), paddle.randn([8, 6])
    for parameter in (*model.body.parameters(), *model.norm.parameters()):
        parameter.stop_gradient = True
    optimizer = paddle.optimizer.Adam(0.1, parameters=model.parameters())
    with resumer.Supervisor("run", model=model, optimizer=optimizer, steps=3, ema={"decay": 0.5}) as sv:
        while not sv.should_stop():
            model.body.bias.stop_gradient = sv.global_step != 1
            sv.minimize(model(x).square().mean())
            sv.step()
    plain, averaged = exported("--trainable", "--no-ema"), exported("--trainable")
    assert plain.keys() == averaged.keys() == {"head.weight", "head.bias", "body.bias", "norm._mean", "norm._variance"}
    assert plain.items() <= as_bytes(model.state_dict()).items() and plain != averaged
    with sv.averaged():
        assert averaged.items() <= as_bytes(model.state_dict()).items()
    assert exported("--trainable", "--model", "head").keys() == {"weight", "bias"}


def test_an_average_of_the_users_own_is_exported_by_its_name():
    average = toy.Net()
    with resumer.Supervisor("run", model=toy.Net(), track={"average": average}, steps=1) as sv:
        while not sv.should_stop():
            sv.step()
    assert exported("--model", "average") == as_bytes(average.state_dict())


class Text(nn.Layer):
    def __init__(self, divides_by_length):
        super().__init__()
        self.words, self.head, self.divides_by_length = nn.Embedding(50, 4), nn.Linear(4, 3), divides_by_length

    def forward(self, input_ids, token_type_ids=None, attention_mask=None, labels=None):
        pooled = (self.words(input_ids) * attention_mask.unsqueeze(2)).sum(axis=1)
        if self.divides_by_length:  # a fault that shows only at another length
            pooled = pooled / (input_ids.shape[1] if paddle.in_dynamic_mode() else 7)
        logits = self.head(pooled)
        return logits if labels is None else F.cross_entropy(logits, labels)


class ByKeywords(toy.Toy):
    def build_model(self):
        return Text(self.config.params.get("divides"))

    def collate(self, samples):
        ids = np.array([np.arange(7) + index for *_, index in samples])
        labels = np.array([label for _, label, _ in samples])
        return {"labels": labels, "attention_mask": np.ones(ids.shape, "float32"), "input_ids": ids}

    def train_step(self, batch):
        return self.model(**batch)


def trained(*overrides):
    return toy.train("run", f"trainer={__file__}:ByKeywords", *overrides, kind=ByKeywords, stop_at=3)


def test_labels_and_a_fixed_length_get_a_warning_whose_input_spec_mends_both(monkeypatch):
    model = trained().model
    said = export()
    assert "warning: labels is an input" in said and "only the length 7 of the first batch" in said
    advice = {"paddle": paddle}
    exec(said[said.index("def input_spec") : said.index("wrote ")], advice)
    monkeypatch.setattr(toy.Toy, "input_spec", advice["input_spec"])
    said = export()
    assert "warning" not in said and "[8, 7], [8, 7]; [9, 7], [9, 7]; [8, 6], [8, 6]" in said

    inputs = {"input_ids": np.arange(33).reshape(3, 11), "attention_mask": np.tri(3, 11, 4, dtype="float32")}
    (program,) = (file for file in ("out/net.json", "out/net.pdmodel") if os.path.exists(file))
    predictor = paddle.inference.create_predictor(paddle.inference.Config(program, "out/net.pdiparams"))
    assert sorted(predictor.get_input_names()) == sorted(inputs)
    for name, array in inputs.items():
        predictor.get_input_handle(name).copy_from_cpu(array)
    predictor.run()
    served = predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
    np.testing.assert_allclose(served, model(**{n: paddle.to_tensor(a) for n, a in inputs.items()}).numpy(), atol=1e-5)


def test_a_length_that_is_baked_into_the_graph_is_found(monkeypatch):
    specs = [InputSpec([None, None], "float32", "attention_mask"), InputSpec([None, None], "int64", "input_ids")]
    monkeypatch.setattr(toy.Toy, "input_spec", lambda self: specs)
    trained("params.divides=true")
    assert "on [8, 6], [8, 6], the saved model's answer is" in export(code=1)


def test_a_model_of_fixed_width_gets_no_warning():
    toy.train("run", stop_at=1)
    assert "warning" not in export()
