from pathlib import Path

import numpy as np
import pytest

import resumer
from tests import toy
from tests.cli import seeing
from tests.cli.seeing import answer, run

FIXTURES = Path(__file__).parent.parent / "importing" / "fixtures"


def test_a_run_shows_its_latest_checkpoint_or_the_one_asked_for(undisturbed):
    found = answer("inspect", undisturbed)
    assert (found["step"], found["optimizers"], found["settings"]["train.epochs"]) == (18, {"": "AdamW"}, 3)
    assert found["tensors"].keys() == resumer.read_checkpoint(undisturbed).tensors.keys()
    assert found["tensors"]["model/head.weight"] == {"dtype": "float32", "shape": [8, 3], "bytes": 96}
    assert answer("inspect", undisturbed, "--at", 16)["step"] == 16
    assert "Steps saved" in run("inspect", undisturbed, "--at", 17, code=3)


def test_the_users_state_is_shown_as_it_is():
    class Counting(toy.Toy):
        def on_start(self):
            self.state.update({"[red]计数": (1, float("nan")), "weights": np.ones(3)})

    toy.train("run", "params.limit=.inf", kind=Counting, stop_at=1)
    assert answer("inspect", "run")["state"] == {"[red]计数": "(1, nan)", "weights": "<state/state/weights>"}
    assert "[red]计数  (1, nan)" in run("inspect", "run")


@pytest.mark.parametrize("name", ["paddle-3.3-bf16", "fluid-1.8-dir", "fluid-1.8-combined", "tf-1.15-supervisor"])
def test_other_tools_checkpoints_are_listed(name):
    path = FIXTURES / name / "ckpt"
    shapes = {name: list(array.shape) for name, array in resumer.read_checkpoint(path).tensors.items()}
    assert {name: form["shape"] for name, form in answer("inspect", path)["tensors"].items()} == shapes
    text = run("inspect", path)
    assert all(name in text for name in shapes) and ("bfloat16" in text) == ("bf16" in name)


def test_what_cannot_be_read_is_refused():
    Path("notes.txt").write_text("no weights here")
    seeing.killed("run", 2)
    assert "is not a checkpoint" in run("inspect", "notes.txt", code=3)
    assert "no undamaged checkpoint" in run("inspect", "run", code=3)
    assert "no run folder" in run("inspect", "notes.txt", "--at", "best", code=2)
