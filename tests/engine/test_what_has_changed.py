"""Whether a step has begun, and whether a checkpoint is up to date, is never judged from a sample."""

import copy
import math
import tracemalloc

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import resumer
from resumer.state import memory
from tests import toy
from tests.toy import assert_same_run, saved_steps, train


class TwoHeads(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body, self.norms = nn.Linear(6, 8), nn.LayerList([nn.BatchNorm1D(8), nn.BatchNorm1D(8)])
        self.heads = nn.LayerList([nn.Linear(8, 3), nn.Linear(8, 4)])
        self.register_buffer("seen", paddle.zeros([1000]))


ACTS = {
    "nothing": lambda model, optimizer, x: None,
    "a pass without statistics": lambda model, optimizer, x: model.heads[1](model.body(x)),
    "the second norm": lambda model, optimizer, x: model.norms[1](model.body(x)),
    "the end of a buffer": lambda model, optimizer, x: model.seen[-1:].add_(paddle.ones([1])),
    "a new buffer": lambda model, optimizer, x: setattr(model, "carried", x.mean()),
    "backward": lambda model, optimizer, x: model.heads[1](model.body(x)).sum().backward(),
    "step": lambda model, optimizer, x: optimizer.step(),
    "minimize": lambda model, optimizer, x: optimizer.minimize(x.sum()),
}


@pytest.mark.parametrize("act", ACTS)
def test_a_break_saves_only_if_the_step_has_changed_nothing(tmp_path, act):
    def run(run_dir, leave_at=None):
        resumer.seed(0)
        model = TwoHeads()
        optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
        with resumer.Supervisor(run_dir, model=model, optimizer=optimizer, steps=9, checkpoint={"every": 4}) as sv:
            for x, y, _ in sv.batches(toy.Samples(), 8):
                if sv.global_step == leave_at:
                    ACTS[act](model, optimizer, x)
                    break
                turn = sv.global_step % 2
                F.cross_entropy(model.heads[turn](model.norms[turn](model.body(x))), y).backward()
                optimizer.step()
                optimizer.clear_grad()
                sv.step()

    run(tmp_path / "left", 5)
    assert saved_steps(tmp_path / "left")[-1] == (5 if act in ("nothing", "a pass without statistics") else 4)
    run(tmp_path / "left")
    run(tmp_path / "straight")
    assert_same_run(tmp_path / "left", tmp_path / "straight")


@pytest.mark.parametrize(("runs_first", "saved"), [(False, [2]), (True, [])])
def test_a_break_in_a_static_loop(tmp_path, runs_first, saved):
    paddle.enable_static()
    try:
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup):
            paddle.optimizer.SGD().minimize(paddle.static.nn.fc(paddle.ones([2, 2]), 1).mean())
        executor = paddle.static.Executor()
        executor.run(startup)
        with resumer.Supervisor(tmp_path, program=main, steps=9) as sv:
            while not sv.should_stop() and (runs_first or sv.global_step < 2):
                executor.run(main)
                if sv.global_step == 2:
                    break
                sv.step()
    finally:
        paddle.disable_static()
    assert saved_steps(tmp_path) == saved


def test_the_optimizer_is_left_as_it_was_and_a_copy_updates_only_itself(tmp_path):
    model = nn.Linear(2, 2)
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    with resumer.Supervisor(tmp_path, model=model, optimizer=optimizer, steps=1):
        model(paddle.ones([1, 2])).sum().backward()
        before = model.weight.numpy()
        copy.deepcopy(optimizer).step()
        assert (model.weight.numpy() == before).all()
    assert not {"step", "_apply_optimize"} & vars(optimizer).keys()


def sparse_loop(run_dir, rows, stop=None, on_step=lambda: None):
    model = nn.Embedding(rows, 256, sparse=True, weight_attr=nn.initializer.Constant(1.0))
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    with resumer.Supervisor(run_dir, model=model, optimizer=optimizer, steps=4, checkpoint={"keep_last": 1}) as sv:
        while not sv.should_stop():
            on_step()
            sv.minimize(model(paddle.to_tensor([rows - 1 - sv.global_step])).sum())
            sv.step()
            if sv.global_step == stop:
                sv.request_stop()
    return model(paddle.arange(rows - 5, rows))[:, 0].tolist()


def test_a_step_reads_no_weight_of_a_large_embedding(tmp_path, monkeypatch):
    read, view = [], memory._view
    monkeypatch.setattr(memory, "_view", lambda tensor: read.append(math.prod(tensor.shape)) or view(tensor))
    counts, peaks = [], []
    tracemalloc.start()
    try:
        sparse_loop(
            tmp_path,
            100_000,
            on_step=lambda: (counts.append(sum(read)), peaks.append(tracemalloc.get_traced_memory()[1])),
        )
    finally:
        tracemalloc.stop()
    assert counts == [0] * 4
    assert max(peaks) < 10e6


def test_a_tensor_of_more_than_2_gb_saves_and_resumes(tmp_path):
    sparse_loop(tmp_path, 2**21 + 8, stop=2)
    assert sparse_loop(tmp_path, 2**21 + 8) == pytest.approx([1, 0.9, 0.9, 0.9, 0.9])
    for file in tmp_path.glob("checkpoints/*/model.safetensors"):
        assert file.stat().st_size > 2**31
        file.unlink()  # pytest keeps the folders of its last runs


CHANGES = {
    "late rows": lambda model, optimizer, state: model[0].weight.detach()[5:].zero_(),
    "a slot": lambda model, optimizer, state: next(iter(optimizer._accumulators["moment1"].values())).zero_(),
    "an array": lambda model, optimizer, state: state["weights"].__imul__(np.float32([1, 3, 1])),
    "a new value": lambda model, optimizer, state: state.update(seen=True),
    "nothing": lambda model, optimizer, state: None,
}


@pytest.mark.parametrize("saving", [{}, {"background": False, "share_frozen": True}])
@pytest.mark.parametrize("change", CHANGES)
def test_the_boundary_saves_again_if_anything_changed_after_save(tmp_path, change, saving):
    def run(run_dir, fail_at=None):
        resumer.seed(0)
        model = nn.Sequential(nn.Linear(6, 64), nn.Linear(64, 3))
        optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
        with resumer.Supervisor(run_dir, model=model, optimizer=optimizer, steps=9, checkpoint=saving) as sv:
            sv.state.setdefault("weights", np.ones(3, "float32"))
            for x, y, _ in sv.batches(toy.Samples(), 8):
                if sv.global_step == fail_at:
                    sv.wait()
                    raise InterruptedError
                sv.minimize(F.cross_entropy(model(x), y, weight=paddle.to_tensor(sv.state["weights"])))
                sv.step()
                if sv.global_step == 4:
                    sv.save()
                    CHANGES[change](model, optimizer, sv.state)

    with pytest.raises(InterruptedError):
        run(tmp_path / "failed", 6)
    assert (tmp_path / "failed/train.log").read_text().count("saved step 4") == (1 if change == "nothing" else 2)
    run(tmp_path / "failed")
    run(tmp_path / "straight")
    assert_same_run(tmp_path / "failed", tmp_path / "straight")


def test_late_rows_changed_after_the_loop_are_not_saved_with_the_last_values(tmp_path, capsys):
    model = nn.Linear(600, 2)
    with resumer.Supervisor(tmp_path, model=model, steps=1) as sv:
        while not sv.should_stop():
            sv.step()
        model.weight.detach()[-1:].zero_()
        sv.state["test score"] = 1
    assert "the model was changed after the loop" in capsys.readouterr().err
    assert resumer.read_checkpoint(tmp_path).tensors["model/weight"][-1].all()


def test_a_subclass_may_use_any_private_name(tmp_path, undisturbed):
    names = "_start _run _build _validate _state _made _life _feed _emit _settle _restore _train_on _engine _job"
    own = dict.fromkeys(names.split(), lambda self: "mine")
    kind = type("Private", (toy.Toy,), own)
    train(tmp_path, kind=kind, stop_at=5)
    trainer = train(tmp_path, kind=kind)
    trainer.evaluate()
    assert {getattr(trainer, name)() for name in own} == {"mine"}
    assert [name for name in dir(trainer) if name[0] == "_" != name[1] and name not in own] == ["_resumer", "_seen"]
    assert_same_run(tmp_path, undisturbed)


class Counter:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def set_state_dict(self, saved):
        self.count = saved["count"]


class Spiking(toy.Toy):
    """Step 11 is not finite. `params.new` names what the trainer has gained."""

    def build_model(self):
        new = self.config.params.get("new")
        if new == "tracked":
            self.counter = Counter()
        if new == "state":
            self.state["count"] = 0
        return super().build_model()

    def train_step(self, batch):
        loss = super().train_step(batch)["loss"]
        count = self.counter.count if hasattr(self, "counter") else self.state.get("count", 0)
        return loss * (math.nan if self.global_step == 10 else 1 + count)

    def on_step_end(self, metrics):
        if hasattr(self, "counter"):
            self.counter.count += 1
        if "count" in self.state:
            self.state["count"] += 1


@pytest.mark.parametrize(
    "edit", [("model.classes=4", "resume.reinit=[head.*]"), ("params.new=tracked",), ("params.new=state",)]
)
def test_a_rollback_to_where_an_edit_took_effect_ends_as_if_stopped_there(tmp_path, edit):
    settings = ("guard.on_nan=rollback", "checkpoint.every=99", "validate.every=99")
    for name in ("rolled", "stopped"):
        train(tmp_path / name, *settings, kind=Spiking, stop_at=7)
    train(tmp_path / "rolled", *settings, *edit, kind=Spiking)
    train(tmp_path / "stopped", *settings, *edit, kind=Spiking, stop_at=9)
    train(tmp_path / "stopped", *settings, *edit, kind=Spiking)
    assert "rolled back to step 7" in (tmp_path / "rolled/train.log").read_text(encoding="utf-8")
    assert_same_run(tmp_path / "rolled", tmp_path / "stopped")
