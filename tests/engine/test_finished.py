"""A finished run that is started with other settings, as by a sweep that forgot run_dir."""

import shutil

import paddle
import pytest

import resumer
from resumer.runfolder import history
from resumer.runfolder.folder import RunFolder
from tests import toy
from tests.mirror.mirrors import contents


def description(run):
    return {n: data for n, data in contents(run).items() if n.startswith(("checkpoints", "config", "metrics"))}


@pytest.mark.parametrize("edit", ["optimizer.learning_rate=0.5", "seed=3", "validate.mode=max", "train.epochs=2"])
def test_the_folder_still_describes_what_was_trained(undisturbed, capsys, edit):
    shutil.copytree(undisturbed, "run")
    assert toy.train("run", edit).result.status == "finished"
    out, err = capsys.readouterr()
    assert f"nothing was trained with {edit.partition('=')[0]}" in err
    assert "run_dir" in err
    assert "edited" not in out
    assert description("run") == description(undisturbed)
    assert "edit" not in [event.event for event in history.read(RunFolder.at("run"))]


def own_loop(rate, steps=2):
    model = paddle.nn.Linear(2, 1)
    optimizer = paddle.optimizer.SGD(rate, parameters=model.parameters())
    with resumer.Supervisor("run", model=model, optimizer=optimizer, steps=steps) as sv:
        while not sv.should_stop():
            sv.minimize(model(paddle.ones([1, 2])).sum())
            sv.step()


def test_so_it_does_for_a_rate_in_the_code_until_the_run_is_made_longer(capsys):
    own_loop(0.1)
    before = description("run")
    own_loop(0.5)
    assert "nothing was trained" in capsys.readouterr().err
    assert description("run") == before
    own_loop(0.5, steps=3)
    out, err = capsys.readouterr()
    assert ("0.1 → 0.5" in out, err) == (True, "")
    assert resumer.latest_checkpoint("run").step == 3
