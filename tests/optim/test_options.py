import json

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import resumer
from resumer.optim.groups import HONOURED
from tests import toy
from tests.toy import Toy, assert_resumes_exactly, rows, train

CONSTANT = "scheduler={name: null, warmup: 0}"


def values_of(run_dir):
    return json.loads((resumer.latest_checkpoint(run_dir).path / "state.json").read_text())


@pytest.mark.parametrize(("name", "options"), [item for item in HONOURED.items() if item[1]])
def test_every_accepted_group_option_changes_the_update(tmp_path, name, options):
    def weights(label, option):
        group = f"optimizer.groups=[{ {'match': 'head.weight', **option} }]"
        trainer = train(
            tmp_path / label, f"optimizer.name={name}", CONSTANT, group, "train.steps=8", "validate.every=99"
        )
        return trainer.model.head.weight.numpy().tobytes()

    usual = weights("usual", {})
    dense_options = [option for option in options if option != "lazy_mode"]  # that one is for sparse gradients
    flags = ("use_nesterov", "centered")
    assert [o for o in dense_options if weights(o, {o: True if o in flags else 0.3}) == usual] == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["optimizer.groups=[{match: 'nothing.*'}]"], r"'nothing.\*' matches no parameter; the names are body.weight"),
        (["optimizer.groups=[{match: '*'}, {match: 'head.*'}]"], "the first match wins"),
        (["optimizer.groups=[{match: '*', learning_rate: 0.1}]"], "lr_scale"),
        (["optimizer.groups=[{match: '*', scheduler: {name: StepDecay}}]"], "lr_scale"),
        (["optimizer.groups=[{match: '*', momentum: 0.1}]"], "AdamW would ignore this"),
        (["optimizer={name: Lamb, groups: [{match: '*', weight_decay: 0}]}"], "did you mean lamb_weight_decay"),
        (["optimizer={name: Rprop, groups: [{match: '*', lr_scale: 2}]}"], "Rprop would ignore this"),
        (["optimizer.name=Rprop"], "Rprop would ignore a schedule"),
        (["optimizer.name=LBFGS"], "needs a closure"),
        (["optimizer.name=Adamm"], "did you mean Adam"),
        (["optimizer.weight_decy=0.1"], "did you mean weight_decay"),
        (["optimizer.beta1=2"], "AdamW refuses these settings"),
        (["optimizer.beta1='0.5'"], "must be a number"),
        (["optimizer.grad_clip=1"], "train.clip_grad_norm"),
        (["scheduler.name=StepDecay"], "StepDecay needs step_size"),
        (["scheduler={name: null, T_max: 5}"], "no scheduler.name"),
        (["train.freeze=['*']"], "no trainable parameters"),
        (["train.freeze=[trunk.*]"], "matches no parameter"),
        (["device=abacus"], "device"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(tmp_path, settings, message):
    with pytest.raises(resumer.ConfigError, match=message):
        train(tmp_path / "run", *settings)
    assert not (tmp_path / "run").exists()


def test_frozen_layers_stand_still_with_their_statistics(tmp_path):
    train(tmp_path, "train.freeze=[body.*, norm.*]", "checkpoint.keep_last=null")
    first, last = (toy.tensor_bytes(tmp_path / f"checkpoints/step-{step:08d}") for step in (4, 18))
    changed = {name for name in last if name.startswith("model/") and first[name] != last[name]}
    assert changed == {"model/head.weight", "model/head.bias"}


def test_an_epoch_schedule_begins_after_a_warm_up_by_steps(tmp_path):
    train(tmp_path, "scheduler={name: StepDecay, step_size: 1, gamma: 0.5, unit: epoch, warmup: 1 epoch}")
    assert [row["lr"] for row in rows(tmp_path)] == [0.02 * k / 6 for k in range(6)] + [0.02] * 6 + [0.01] * 6


def test_lengths_default_to_the_runs(tmp_path):
    train(tmp_path, "scheduler={name: PolynomialDecay, end_lr: 0, warmup: 2}")
    assert [row["lr"] for row in rows(tmp_path)][2:] == pytest.approx([0.02 * (1 - k / 16) for k in range(16)])


@pytest.mark.parametrize("warmup", [0, 4])
def test_stepping_the_scheduler_by_hand_is_an_error(tmp_path, warmup):
    class ByHand(Toy):
        def on_step_end(self, metrics):
            self.optimizer._learning_rate.step()

    with pytest.raises(resumer.ConfigError, match="stepped by hand"):
        train(tmp_path, f"scheduler.warmup={warmup}", kind=ByHand)


class OwnBuilders(Toy):
    def build_optimizer(self):
        return paddle.optimizer.Momentum(0.05, parameters=self.model.parameters())

    def build_scheduler(self):
        return paddle.optimizer.lr.PolynomialDecay(self.optimizer.get_lr(), self.total_steps, end_lr=0.0)


def test_optimizer_and_scheduler_may_come_from_hooks(tmp_path):
    assert_resumes_exactly(tmp_path, "scheduler={name: null, warmup: 0}", kind=OwnBuilders)
    assert [row["lr"] for row in rows(tmp_path / "stopped")] == pytest.approx([0.05 * (1 - k / 18) for k in range(18)])


class Overflowing(Toy):
    """The loss is finite, but at some steps its gradient overflows once scaled."""

    def train_step(self, batch):
        loss = super().train_step(batch)["loss"]
        return loss * 1e35 if self.global_step in (2, 9) and self.model.training else loss


def test_the_average_its_count_and_the_loss_scale_equal_the_uninterrupted_runs(tmp_path):
    assert_resumes_exactly(tmp_path, "train.ema={decay: 0.9}", "train.amp={dtype: float16}", kind=Overflowing)
    saved = values_of(tmp_path / "stopped")
    assert (saved["ema_count"], saved["loss_scale"]) == (18, {"scale": 2.0**14, "good_steps": 8, "overflows": 2})
    assert "ema/head.weight" in resumer.read_checkpoint(tmp_path / "stopped").tensors


def test_validation_uses_the_average_and_training_does_not(tmp_path, undisturbed):
    class Watching(Toy):
        def on_start(self):
            self._average = self.model.head.weight.numpy().astype("float64")

        def on_step_end(self, metrics):
            decay = min(0.6, self.global_step / (9 + self.global_step))
            self._average = decay * self._average + (1 - decay) * self.model.head.weight.numpy()

        def val_step(self, batch):
            np.testing.assert_allclose(self.model.head.weight.numpy(), self._average, atol=1e-6)
            return super().val_step(batch)

    train(tmp_path, "train.ema={decay: 0.6}", kind=Watching)
    assert rows(tmp_path) == rows(undisturbed)
    assert rows(tmp_path, "validation") != rows(undisturbed, "validation")


def test_master_weights_come_back(tmp_path):
    def run(run_dir, stop_at=None):
        resumer.seed(0)
        model = nn.Linear(4, 4)
        model.to(dtype="bfloat16")
        optimizer = paddle.optimizer.SGD(0.1, model.parameters(), multi_precision=True)  # the one such CPU kernel
        with resumer.Supervisor(run_dir, model=model, optimizer=optimizer, steps=6) as sv:
            while not sv.should_stop() and sv.global_step != stop_at:
                sv.minimize((model.weight.astype("float32") - paddle.rand([4, 4])).square().mean())
                sv.step()

    run(tmp_path / "straight")
    run(tmp_path / "stopped", 3)
    run(tmp_path / "stopped")
    toy.assert_same_run(tmp_path / "stopped", tmp_path / "straight")
    tensors = resumer.read_checkpoint(tmp_path / "stopped").tensors
    assert (tensors["optimizer/weight/master"].dtype, tensors["model/weight"].dtype) == ("float32", "uint16")


class Rivals(Toy):
    def build_model(self):
        return {"maker": nn.Linear(2, 6), "judge": toy.Net(classes=1)}

    def build_optimizer(self):
        return {name: paddle.optimizer.Adam(0.01, parameters=model.parameters()) for name, model in self.model.items()}

    def train_step(self, batch):
        real, judge = batch[0], self.model["judge"]
        fake = self.model["maker"](paddle.randn([len(real), 2]))
        judged = F.softplus(judge(fake.detach())).mean() + F.softplus(-judge(real)).mean()
        self.supervisor.minimize(judged, "judge")
        fooled = F.softplus(-judge(fake)).mean()
        self.supervisor.minimize(fooled, "maker")
        return {"loss": judged, "fooled": fooled}


@pytest.mark.parametrize("settings", [[], ["train.micro_batch_size=4", "train.clip_grad_norm=1"]])
def test_several_models_and_optimizers(tmp_path, settings):
    straight, _ = assert_resumes_exactly(tmp_path, *settings, kind=Rivals)
    tensors = resumer.read_checkpoint(tmp_path / "stopped").tensors
    assert tensors["optimizer/judge/judge.head.weight/beta1_pow_acc"] == pytest.approx(0.9**19)  # once a step
    assert {"lr/judge", "lr/maker", "fooled"} <= rows(tmp_path / "stopped")[0].keys()
    assert all(p.grad is None for model in straight.model.values() for p in model.parameters())


def test_one_optimizers_loss_leaves_the_others_gradients_alone(tmp_path):
    first, second = nn.Linear(2, 2), nn.Linear(2, 1)
    models = {"first": first, "second": second}
    optimizers = {name: paddle.optimizer.SGD(1.0, model.parameters()) for name, model in models.items()}
    with resumer.Supervisor(tmp_path, model=models, optimizer=optimizers, steps=1) as sv:
        while not sv.should_stop():
            second.bias.sum().backward()
            sv.minimize(second(first(paddle.ones([1, 2]))).sum(), "first")
            assert (second.bias.grad.tolist(), second.weight.grad) == ([1.0], None)
            with pytest.raises(resumer.ConfigError, match="no optimizer 'secnd'; did you mean second"):
                sv.minimize(second.bias.sum(), "secnd")
            sv.step()


def test_sparse_gradients_are_clipped_and_resume(tmp_path, capsys):
    class Sparse(Toy):
        def build_model(self):
            return nn.Sequential(nn.Embedding(44, 4, sparse=True), nn.Linear(4, 3))

        def train_step(self, batch):
            return F.cross_entropy(self.model(batch[2]), batch[1])

    assert_resumes_exactly(tmp_path, "optimizer={name: Adam, lazy_mode: true}", "train.clip_grad_norm=0.1", kind=Sparse)
    assert "lazy_mode" not in capsys.readouterr().err
    train(tmp_path / "eager", "optimizer.name=Adam", kind=Sparse, stop_at=1)
    assert "does not repeat on a sparse Embedding" in capsys.readouterr().err
