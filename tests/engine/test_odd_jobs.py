"""Things that real jobs do at the edges of the loop."""

import random
from collections import OrderedDict
from contextlib import suppress

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from click.testing import CliRunner
from paddle import io, nn

import resumer
from resumer.cli import resumer_command
from tests import toy
from tests.toy import Toy, assert_resumes_exactly, assert_same_run, rows, saved_steps, train


class SetsItsLength(Toy):
    class Data(toy.Samples):
        length = 24

        def set_epoch(self, epoch):
            self.length = 24 + 8 * epoch

        def __len__(self):
            return self.length

    def train_data(self):
        return self.Data()


class ShufflesItsFiles(Toy):
    class Data(io.IterableDataset):
        def __init__(self):
            self.files, self.samples = list(range(11)), toy.Samples()

        def __iter__(self):
            random.shuffle(self.files)
            return (self.samples[4 * file + row] for file in self.files for row in range(4))

    def train_data(self):
        return self.Data()


class ChangesItsLayers(Toy):
    def on_epoch_end(self):
        self.model.dropout.p = 0.5
        self.model.body.weight.stop_gradient = False


class GrowsACache(Toy):
    class Model(nn.Layer):
        def __init__(self):
            super().__init__()
            self.scale, self.cached = nn.Linear(1, 1), 0

        def forward(self, x):
            if x.shape[1] > self.cached:
                self.cached, self.table = x.shape[1], paddle.arange(x.shape[1], dtype="float32").cos()[:, None]
            return self.scale(x * self.table[: x.shape[1]])

    def build_model(self):
        return self.Model()

    def train_data(self):
        return (np.ones((44, 4, 1), "float32"),)

    def val_data(self):
        return (np.ones((8, 9, 1), "float32"),)

    def train_step(self, batch):
        return self.model(batch[0]).square().mean()


class TakesASecondStream(Toy):
    def on_start(self):
        self._more = self.supervisor.batches(toy.Samples(30), 4, name="unlabelled")

    def train_step(self, batch):
        return Toy.train_step(self, batch)["loss"] + self.model(next(self._more)[0]).square().mean()

    val_step = Toy.train_step


class Recurrent(Toy):
    def build_model(self):
        return nn.LSTM(1, 3)

    def collate(self, samples):
        return OrderedDict(zip("xyi", super().collate(samples), strict=True))

    def train_step(self, batch):
        return F.cross_entropy(self.model(batch["x"].unsqueeze(2))[0][:, -1], batch["y"])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (SetsItsLength, []),
        (ShufflesItsFiles, ["scheduler.name=null"]),
        (ChangesItsLayers, ["train.freeze=[body.*]"]),
        (ChangesItsLayers, ["train.freeze=[body.*]", "train.to_static=true", "model.dropout=0.5"]),
        (GrowsACache, []),
        (TakesASecondStream, []),
        (Recurrent, []),
    ],
)
def test_it_resumes_exactly(tmp_path, kind, settings):
    assert_resumes_exactly(tmp_path, *settings, stops=(7, 9), kind=kind)


def test_what_on_end_does_is_not_saved(tmp_path, undisturbed):
    class Tidying(Toy):
        def on_end(self):
            self.model.eval()
            self.model.head.bias.set_value(np.zeros(3, "float32"))
            self.supervisor.log("train", tidy=1)

    for _ in range(2):
        train(tmp_path, kind=Tidying)
    assert toy.tensor_bytes(tmp_path) == toy.tensor_bytes(undisturbed)
    assert sum("tidy" in row for row in rows(tmp_path)) == 1
    assert train(tmp_path, "train.epochs=4").model.training


def test_what_follows_ones_own_loop_adds_values_but_no_mode(tmp_path):
    def run(steps):
        model = nn.Linear(1, 1)
        with resumer.Supervisor(tmp_path, model=model, steps=steps) as sv:
            found = dict(sv.state), model.training
            while not sv.should_stop():
                sv.step()
            model.eval()
            sv.state["tested"] = True
            sv.log("validation", loss=1)
        return found

    assert [run(2), run(2), run(3)] == [({}, True), ({"tested": True}, True), ({"tested": True}, True)]
    assert [row["step"] for row in rows(tmp_path, "validation")] == [2, 3]


def test_a_step_that_is_saved_anew_after_reinit_is_kept_as_it_was(tmp_path, undisturbed):
    train(tmp_path, stop_at=12)  # its validation is owed
    train(tmp_path, "model.classes=5", "resume.reinit=[head.*]")
    arguments = ["rewind", str(tmp_path), "--to", "set-aside/0001-replaced/step-00000012"]
    assert CliRunner().invoke(resumer_command, arguments).exit_code == 0
    train(tmp_path)
    assert_same_run(tmp_path, undisturbed)


def test_a_buffer_made_from_the_config_follows_an_edit(tmp_path):
    class Weighted(Toy):
        def build_model(self):
            self.criterion = nn.CrossEntropyLoss(paddle.to_tensor(self.config.params["weights"]))
            model = super().build_model()
            model.positions = paddle.arange(self.config.params["length"])
            return model

    train(tmp_path, "params={weights: [1.0, 1.0, 1.0], length: 4}", kind=Weighted, stop_at=5)
    trainer = train(tmp_path, "params={weights: [1.0, 5.0, 9.0], length: 8}", kind=Weighted)
    assert (trainer.criterion.weight.tolist(), trainer.model.positions.shape) == ([1, 5, 9], [8])


def test_a_random_buffer_of_an_unseeded_build_comes_back(tmp_path):
    def run(seed):
        resumer.seed(seed)
        model = nn.Linear(2, 2)
        model.projection = paddle.rand([3])
        with resumer.Supervisor(tmp_path, model=model) as sv:
            sv.step()
        return model.projection.tolist()

    assert run(1) == run(2)


def test_a_dataloaders_edited_batch_size_moves_the_end_of_the_schedule(tmp_path, capsys):
    class Loading(Toy):
        def train_data(self):
            return io.DataLoader(toy.Samples(), batch_size=self.config.params["size"], shuffle=True)

    for name, kind, before, after in [
        ("loader", Loading, "params.size=8", "params.size=4"),
        ("config", Toy, "seed=0", "train.batch_size=4"),
    ]:
        train(tmp_path / name, before, kind=kind, stop_at=7)
        train(tmp_path / name, after, kind=kind)
    assert_same_run(tmp_path / "loader", tmp_path / "config")
    assert "train.batch_size has no effect: the DataLoader's 4 holds" in capsys.readouterr().out


def test_the_body_around_the_step_is_covered_by_a_save_in_it(tmp_path):
    def run(run_dir, crash_at=None):
        resumer.seed(0)
        model, target = toy.Net(), toy.Net()
        optimizer = paddle.optimizer.Adam(0.02, parameters=model.parameters())
        settings = {"steps": 14, "ema": {}, "track": {"target": target}}
        with suppress(KeyError), resumer.Supervisor(run_dir, model=model, optimizer=optimizer, **settings) as sv:
            for x, _, _ in sv.batches(toy.Samples(), 8):
                if sv.global_step == crash_at:
                    raise KeyError
                if sv.every(5) or sv.every("1 epoch"):
                    optimizer.set_lr(optimizer.get_lr() / 2)
                sv.minimize(F.mse_loss(model(x), target(x).detach() + 1))
                sv.step()
                if sv.every(5):
                    sv.save()
                    target.set_state_dict(model.state_dict())
                if sv.every(6):
                    with sv.averaged():
                        sv.save()

    run(tmp_path / "straight")
    for crash_at in (5, 7, 11, None):
        run(tmp_path / "crashed", crash_at)
    assert_same_run(tmp_path / "crashed", tmp_path / "straight")


def test_a_score_logged_before_its_step_has_a_checkpoint(tmp_path):
    with resumer.Supervisor(tmp_path, steps=20, checkpoint={"keep_last": 1}) as sv:
        while not sv.should_stop():
            sv.log("validation", loss=abs(sv.global_step - 10))
            sv.step()
    assert saved_steps(tmp_path) == [11, 20]


def test_a_finished_run_takes_no_further_step(tmp_path):
    def step_first():
        with resumer.Supervisor(tmp_path, steps=1) as sv:
            sv.step()

    step_first()
    with pytest.raises(resumer.ConfigError, match="already finished"):
        step_first()


def test_what_could_not_be_resumed_is_refused(tmp_path):
    class Swapping(Toy):
        def on_epoch_end(self):
            self.optimizer = paddle.optimizer.SGD(0.5, self.model.parameters())

    class Sharding(Toy):
        def train_data(self):
            sampler = type("Shards", (io.DistributedBatchSampler,), {})(range(44), 4, num_replicas=2, rank=0)
            return io.DataLoader(toy.Samples(), batch_sampler=sampler)

    for kind, settings, message in [
        (Swapping, [], "was replaced during the run"),
        (Sharding, [], "num_replicas=1"),
        (Toy, ["scheduler.name=ReduceOnPlateau", "validate.every=1 min"], "the clock would steer"),
        (type("Greedy", (TakesASecondStream,), {"val_step": Toy.val_step}), [], "define val_step"),
    ]:
        with pytest.raises(resumer.ConfigError, match=message):
            train(tmp_path / kind.__name__, *settings, kind=kind)


def test_a_trainer_can_step_lbfgs_and_is_told_how_if_it_does_not(tmp_path):
    class Plain(toy.Toy):
        def build_optimizer(self):
            return paddle.optimizer.LBFGS(0.5, max_iter=2, parameters=self.model.parameters())

    class Polishing(Plain):
        def val_step(self, batch):
            return Plain.train_step(self, batch)

        def train_step(self, batch):
            def closure():
                self.optimizer.clear_grad()
                (loss := self.val_step(batch)["loss"]).backward()
                return loss

            return {"loss": self.optimizer.step(closure), "in a list": [1.5]}

    toy.assert_resumes_exactly(tmp_path, "scheduler=null", "train.steps=5", stops=(3,), kind=Polishing)
    assert toy.rows(tmp_path / "straight")[0]["in a list"] == 1.5
    with pytest.raises(resumer.ConfigError, match="In a Trainer, train_step makes that call"):
        toy.train(tmp_path / "plain", "scheduler=null", kind=Plain)


def test_optimizers_in_a_list_are_asked_for_as_a_dict(tmp_path):
    kind = type("Listing", (toy.Toy,), {"build_optimizer": lambda self: [toy.Toy.build_optimizer(self)]})
    with pytest.raises(resumer.ConfigError, match="give several as a dict"):
        toy.train(tmp_path, kind=kind)
