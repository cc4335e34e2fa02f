"""Every optimizer, scheduler and option: exact across a resume, and equal to a plain Paddle loop."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.optimizer import lr

import resumer
from tests import toy
from tests.toy import Toy, assert_resumes_exactly, rows, train

OPTIMIZERS = {
    "Adadelta": {},
    "Adagrad": {"initial_accumulator_value": 0.1},
    "Adam": {"weight_decay": 0.01},
    "Adamax": {},
    "AdamW": {},
    "ASGD": {"batch_num": 3},
    "Lamb": {},
    "Momentum": {"use_nesterov": True, "weight_decay": 0.01},
    "NAdam": {},
    "RAdam": {},
    "RMSProp": {"momentum": 0.5, "centered": True},
    "Rprop": {},
    "SGD": {},
}
SCHEDULERS = {
    "CosineAnnealingDecay": {"T_max": 14},
    "CosineAnnealingWarmRestarts": {"T_0": 2, "T_mult": 2},
    "CyclicLR": {"base_learning_rate": 0.001, "step_size_up": 3},
    "ExponentialDecay": {"gamma": 0.9},
    "InverseTimeDecay": {"gamma": 0.3},
    "LambdaDecay": {"lr_lambda": f"{__file__}:fading"},
    "LinearLR": {"total_steps": 10},
    "LinearWarmup": {"warmup_steps": 5, "start_lr": 0.001, "end_lr": 0.02},
    "MultiplicativeDecay": {"lr_lambda": f"{__file__}:fading"},
    "MultiStepDecay": {"milestones": [2, 7]},
    "NaturalExpDecay": {"gamma": 0.1},
    "NoamDecay": {"d_model": 4, "warmup_steps": 5},
    "OneCycleLR": {"total_steps": 18},
    "PiecewiseDecay": {"boundaries": [2, 7], "values": [0.02, 0.01, 0.005]},
    "PolynomialDecay": {"decay_steps": 9, "cycle": True},
    "ReduceOnPlateau": {"patience": 0, "factor": 0.5, "threshold": 0.3},
    "StepDecay": {"step_size": 4},
}
OPTIONS = [
    ["train.micro_batch_size=3"],
    ["train.clip_grad_norm=0.2"],
    ["train.freeze=[body.*, norm.*]"],
    ["train.amp={dtype: float16}"],
    ["train.amp={dtype: bfloat16, level: O2}"],
    ["train.ema={decay: 0.9}"],
    ["train.drop_last=true"],
    ["train.shuffle=false"],
    ["scheduler.unit=epoch"],
    ["scheduler.warmup=1 epoch"],
    ["checkpoint.background=false"],
    ["guard.on_nan=skip"],
    ["optimizer.groups=[{match: '*.bias', weight_decay: 0}, {match: 'body.*', lr_scale: 0.1, beta1: 0.5}]"],
    ["optimizer={name: Adam, amsgrad: true}"],
    [f"optimizer.name={__file__}:Signed", f"scheduler={{name: '{__file__}:Sawtooth', period: 4}}"],
]


def fading(step):
    return 1 / (1 + 0.01 * step)


class Signed(paddle.optimizer.SGD):
    """A user's optimizer, with state in attributes of its own and keyed by generated names."""

    def __init__(self, learning_rate, parameters):
        super().__init__(learning_rate, parameters)
        self.everything, self.calls, self.trace = parameters, 0, {}

    @paddle.no_grad()
    def step(self):
        self.calls += 1
        for p in (p for p in self.everything if p.grad is not None):
            self.trace[p.name] = 0.5 * self.trace.get(p.name, 0.0) + p.grad
            p.subtract_(self.trace[p.name].sign() * self.get_lr() / self.calls)


class Sawtooth(lr.LRScheduler):
    """A user's scheduler, with state that its state_dict() lacks."""

    def __init__(self, learning_rate, period):
        self.period, self.tooth = period, 0
        super().__init__(learning_rate)

    def get_lr(self):
        self.tooth = self.tooth % self.period + 1
        return self.base_lr / self.tooth


class Tangled(toy.Net):
    """With a tied, a frozen and a rarely used layer."""

    def __init__(self, **options):
        super().__init__(**options)
        self.mix, self.tied, self.frozen, self.rare = (nn.Linear(6, 6) for _ in range(4))
        self.tied.weight = self.mix.weight
        self.frozen.weight.stop_gradient = True

    def forward(self, x, rarely=False):
        x = x + self.frozen(self.tied(paddle.tanh(self.mix(x))))
        return super().forward(x + self.rare(x) if rarely else x)


class Tangle(Toy):
    def build_model(self):
        self.seen = []
        return Tangled(**self.config.model)

    def train_step(self, batch):
        x, y, _ = batch
        if self.model.training:
            self.seen.append((x, y))
        return F.cross_entropy(self.model(x, rarely=self.global_step % 7 == 1), y)


def optimizer_settings(name):
    unscheduled = ["scheduler={name: null, warmup: 0}"] * (name == "Rprop")
    return [f"optimizer={ {'name': name.lower(), **OPTIMIZERS[name]} }", *unscheduled]


def scheduler_settings(name, warmup=2):
    return [f"scheduler={ {'name': name.upper(), 'warmup': warmup, **SCHEDULERS[name]} }", "validate.every=2"]


def test_the_tables_name_all_that_paddle_has():
    assert {*OPTIMIZERS, "LBFGS", "Optimizer"} == set(paddle.optimizer.__all__)
    assert {*SCHEDULERS, "LRScheduler"} == set(lr.__all__)


@pytest.mark.parametrize(
    "settings",
    [*map(optimizer_settings, OPTIMIZERS), *map(scheduler_settings, SCHEDULERS), *OPTIONS],
    ids=[*OPTIMIZERS, *SCHEDULERS, *(option[0].replace(__file__, "") for option in OPTIONS)],
)
def test_stop_and_resume_is_identical(tmp_path, settings):
    straight, _ = assert_resumes_exactly(tmp_path, *settings, stops=(1, 6, 11), kind=Tangle)
    assert straight.result.status == "finished"


def test_fused_updates_resume_identically(tmp_path):
    assert_resumes_exactly(tmp_path, "optimizer={name: Momentum, use_multi_tensor: true}")  # needs every gradient


def test_a_compiled_model_resumes_identically(tmp_path):
    straight, _ = assert_resumes_exactly(tmp_path, "train.to_static=true", stops=(7,))
    assert isinstance(straight.model.forward, paddle.jit.dy2static.program_translator.StaticFunction)


class Recorded(Tangle):
    def on_start(self):
        self._first = {name: tensor.numpy() for name, tensor in self.model.state_dict().items()}


def plain_loop(trainer, make_optimizer, schedule=None, score=None):
    """The same first weights and batches, with nothing of resumer's."""
    model = Tangled(**trainer.config.model)
    model.set_state_dict(trainer._first)
    optimizer = make_optimizer(model)
    for step, (x, y) in enumerate(trainer.seen):
        F.cross_entropy(model(x, rarely=step % 7 == 1), y).backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
        if schedule and not score:
            schedule.step()
        elif schedule and step + 1 in score:
            schedule.step(score[step + 1])
    return model


def assert_same_weights(ours, theirs):
    for name, tensor in ours.state_dict().items():
        assert tensor.numpy().tobytes() == theirs.state_dict()[name].numpy().tobytes(), name


PLAIN = ("model.dropout=0.0", "scheduler={name: null, warmup: 0}")


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_updates_as_in_a_plain_loop(tmp_path, name):
    trainer = train(tmp_path, *PLAIN, *optimizer_settings(name), kind=Recorded)
    kind = getattr(paddle.optimizer, name)
    plain = plain_loop(trainer, lambda model: kind(0.02, parameters=model.parameters(), **OPTIMIZERS[name]))
    assert_same_weights(trainer.model, plain)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_each_scheduler_updates_as_in_a_plain_loop(tmp_path, name):
    trainer = train(tmp_path, *PLAIN, *scheduler_settings(name, warmup=0), kind=Recorded)
    arguments = {key: fading if key == "lr_lambda" else value for key, value in SCHEDULERS[name].items()}
    rate = {"OneCycleLR": "max_learning_rate", "CyclicLR": "max_learning_rate"}.get(name, "learning_rate")
    schedule = getattr(lr, name)(**arguments, **({} if name == "PiecewiseDecay" else {rate: 0.02}))
    scores = {row["step"]: row["loss"] for row in rows(tmp_path, "validation")} if "Plateau" in name else None
    plain = plain_loop(trainer, lambda m: paddle.optimizer.AdamW(schedule, parameters=m.parameters()), schedule, scores)
    assert_same_weights(trainer.model, plain)
    assert len({row["lr"] for row in rows(tmp_path)}) > 1


def test_warm_up_clipping_and_loss_scaling_update_as_in_a_plain_loop(tmp_path):
    trainer = train(tmp_path, "model.dropout=0.0", "train.clip_grad_norm=0.8", "train.amp={}", kind=Recorded)
    schedule = lr.LinearWarmup(lr.CosineAnnealingDecay(0.02, T_max=14), 4, 0.0, 0.02)
    clip = nn.ClipGradByGlobalNorm(0.8)
    plain = plain_loop(
        trainer, lambda m: paddle.optimizer.AdamW(schedule, parameters=m.parameters(), grad_clip=clip), schedule
    )
    assert_same_weights(trainer.model, plain)
    norms = [row["grad_norm"] for row in rows(tmp_path)]
    assert min(norms) < 0.8 < max(norms)


def test_groups_update_as_in_a_plain_loop(tmp_path, capsys):
    groups = "optimizer.groups=[{match: '*.bias', weight_decay: 0}, {match: 'head.*', lr_scale: 0.1}]"
    trainer = train(tmp_path, *PLAIN, groups, kind=Recorded)

    def make(model):
        biases = [p for name, p in model.named_parameters() if name.endswith("bias")]
        rest = [p for name, p in model.named_parameters() if not name.endswith("bias") and name != "head.weight"]
        grouped = [{"params": biases, "weight_decay": 0.0}, {"params": [model.head.weight], "learning_rate": 0.1}]
        return paddle.optimizer.AdamW(0.02, parameters=[*grouped, {"params": rest}])

    assert_same_weights(trainer.model, plain_loop(trainer, make))
    assert "group head.*: 1 tensors, 24 values, lr_scale 0.1" in capsys.readouterr().out


def test_accumulation_weights_an_uneven_batch_by_its_samples(tmp_path):
    settings = ("model={norm: false, dropout: 0.0}", "data.augment=false", "optimizer.name=SGD")
    whole, cut = train(tmp_path / "a", *settings), train(tmp_path / "b", *settings, "train.micro_batch_size=3")
    assert [len(piece) for piece in cut.seen[12:17]] == [3, 3, 2, 3, 1]
    np.testing.assert_allclose(cut.model.head.weight.numpy(), whole.model.head.weight.numpy(), atol=1e-6)
    losses = [[row["loss"] for row in rows(tmp_path / name)] for name in "ab"]
    np.testing.assert_allclose(*losses, atol=1e-6)


def own_loop(run_dir, make_optimizer, update, stop_at=None):
    resumer.seed(0)
    model = Tangled()
    optimizer = make_optimizer(model)
    with resumer.Supervisor(run_dir, model=model, optimizer=optimizer, steps=12, log={"every": 1}) as sv:
        for x, y, _ in sv.batches(toy.Samples(), 8):
            sv.step(loss=update(sv, optimizer, lambda x=x, y=y: F.cross_entropy(model(x, sv.global_step % 7 == 1), y)))
            if sv.global_step == stop_at:
                sv.request_stop()


def with_closure(sv, optimizer, loss_of):
    def closure():
        optimizer.clear_grad()
        loss = loss_of()
        loss.backward()
        return loss

    return optimizer.step(closure)


def clearing_to_zero(sv, optimizer, loss_of):
    (loss := loss_of()).backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


def accumulating_across_steps(sv, optimizer, loss_of):
    (loss := loss_of()).backward()
    if sv.global_step % 3 == 2:
        optimizer.step()
        optimizer.clear_grad()
    return loss


def adam(model):
    return paddle.optimizer.Adam(0.02, parameters=model.parameters(), name="prefixed")


def lbfgs(model):
    trained = [p for name, p in model.named_parameters() if not p.stop_gradient]
    return paddle.optimizer.LBFGS(0.1, max_iter=3, history_size=4, parameters=trained)


def look_ahead(model):
    return paddle.incubate.LookAhead(adam(model), k=3)


@pytest.mark.parametrize(
    ("make", "update"),
    [
        (lbfgs, with_closure),
        (adam, clearing_to_zero),
        (adam, accumulating_across_steps),
        (look_ahead, clearing_to_zero),
    ],
)
def test_stepping_the_optimizer_oneself_is_just_as_exact(tmp_path, make, update):
    own_loop(tmp_path / "straight", make, update)
    for stop_at in (1, 4, 8, None):
        own_loop(tmp_path / "stopped", make, update, stop_at)
    toy.assert_same_run(tmp_path / "stopped", tmp_path / "straight")
