import math

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import resumer
from tests import processes, toy
from tests.toy import SignalAt, assert_resumes_exactly, assert_same_run, rows, saved_steps, train


class Poisoned(toy.Toy):
    """At the `bad` steps the input is NaN, which also spoils the batch-norm statistics."""

    bad = (7, 12)

    def train_step(self, batch):
        x, y, index = batch
        is_bad = self.model.training and self.global_step + 1 in self.bad
        return super().train_step((x * math.nan if is_bad else x, y, index))


class BadGradient(toy.Toy):
    def train_step(self, batch):
        loss = super().train_step(batch)["loss"]
        return loss + (self.model.head.bias.sum() * 0).sqrt() if self.global_step == 6 else loss


@pytest.mark.parametrize(("kind", "what"), [(Poisoned, "loss"), (BadGradient, "gradient")])
def test_fail_names_the_step_and_its_samples(tmp_path, kind, what):
    trainer = kind(toy.config(tmp_path, "validate.every=99"))
    with pytest.raises(resumer.NotFiniteError) as failure:
        trainer.run()
    assert f"the {what} is not finite at step 7 (sample indices {trainer.seen[-1]})" in str(failure.value)
    assert saved_steps(tmp_path) == [4]


def test_skip_drops_the_update_puts_the_statistics_back_and_counts_the_step(tmp_path):
    train(tmp_path, "guard.on_nan=skip", "checkpoint={every: 1, keep_last: null}", kind=Poisoned)
    before, skipped, after = (toy.tensor_bytes(tmp_path / f"checkpoints/step-{step:08d}") for step in (6, 7, 8))
    assert before == skipped != after
    assert [row["step"] for row in rows(tmp_path) if "loss" not in row] == [7, 12]


@pytest.mark.parametrize("policy", ["skip", "rollback"])
def test_passing_over_is_exact_across_resumes(tmp_path, policy):
    assert_resumes_exactly(tmp_path, f"guard.on_nan={policy}", "train.ema={}", stops=(3, 6, 11), kind=Poisoned)
    assert all(np.isfinite(array).all() for array in resumer.read_checkpoint(tmp_path / "stopped").tensors.values())


@pytest.mark.parametrize("every", ["null", "5"])
def test_a_rollback_ends_the_same_whenever_checkpoints_were_taken(tmp_path, capsys, every):
    train(tmp_path / "skip", "guard.on_nan=skip", "validate.every=99", kind=Poisoned)
    train(tmp_path / "back", "guard.on_nan=rollback", "validate.every=99", f"checkpoint.every={every}", kind=Poisoned)
    assert f"rolled back to step {5 if every == '5' else 0}" in capsys.readouterr().out
    assert_same_run(tmp_path / "back", tmp_path / "skip")


class PoisonedOnce(Poisoned):
    bad = (10,)


@pytest.mark.parametrize("policy", ["skip", "rollback"])
def test_a_resume_takes_the_same_path_though_the_fault_has_passed(tmp_path, policy):
    settings = (f"guard.on_nan={policy}", "checkpoint.background=false")
    train(tmp_path / "straight", *settings, kind=PoisonedOnce)
    killing = [SignalAt(11, processes.KILL)]
    assert (
        processes.call(train, tmp_path / "killed", *settings, kind=PoisonedOnce, callbacks=killing) == processes.KILLED
    )
    assert saved_steps(tmp_path / "killed")[-1] == 8
    train(tmp_path / "killed", *settings)
    assert_same_run(tmp_path / "killed", tmp_path / "straight")


@pytest.mark.parametrize("policy", ["skip", "rollback"])
def test_both_give_up(tmp_path, policy):
    class Hopeless(Poisoned):
        bad = range(3, 99)

    with pytest.raises(resumer.NotFiniteError, match=r"step 13 .* 10 steps before; giving up"):
        train(tmp_path, f"guard.on_nan={policy}", kind=Hopeless)


def test_a_loop_that_steps_the_optimizer_itself_can_roll_back(tmp_path):
    def run(run_dir, policy, by_hand):
        resumer.seed(0)
        model = toy.Net()
        optimizer = paddle.optimizer.Adam(0.02, parameters=model.parameters())
        settings = {"steps": 9, "checkpoint": {"every": 3}, "log": {"every": 1}, "guard": {"on_nan": policy}}
        with resumer.Supervisor(run_dir, model=model, optimizer=optimizer, **settings) as sv:
            for x, y, _ in sv.batches(toy.Samples(), 8):
                loss = F.cross_entropy(model(x * (math.nan if sv.global_step == 4 else 1)), y)
                if by_hand:
                    loss.backward()
                    optimizer.step()
                    optimizer.clear_grad()
                else:
                    sv.minimize(loss)
                sv.step(loss=loss)

    run(tmp_path / "skip", "skip", by_hand=False)
    run(tmp_path / "back", "rollback", by_hand=True)
    assert_same_run(tmp_path / "back", tmp_path / "skip")
    with pytest.raises(resumer.NotFiniteError, match=r"skip needs sv\.minimize"):
        run(tmp_path / "late", "skip", by_hand=True)


def test_a_state_that_is_not_finite_pushes_out_no_good_checkpoint(tmp_path, capsys):
    def run(spoil):
        model = paddle.nn.Linear(2, 2)
        with resumer.Supervisor(tmp_path, model=model, steps=9, checkpoint={"every": 1, "keep_last": 2}) as sv:
            while not sv.should_stop() and sv.global_step < 7:
                sv.step()
                if spoil and sv.global_step == 4:
                    model.bias.set_value(np.float32([0, np.inf]))
        return sv

    run(spoil=True)
    assert saved_steps(tmp_path) == [2, 3, 6, 7]
    assert run(spoil=False).resumed_from.step == 3
    assert "step 7 holds values that are not finite" in capsys.readouterr().err
