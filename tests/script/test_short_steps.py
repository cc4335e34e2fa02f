"""Short steps are counted several at once, and nothing shows it."""

import json

import pytest

from resumer.config.intervals import Interval
from resumer.engine import rules
from resumer.runfolder.folder import RunFolder
from tests import processes
from tests.script.running import assert_same_end, command, project

pytestmark = processes.posix_only

SCRIPT = """
import sys, paddle
net, head = paddle.nn.Linear(2, 2), paddle.nn.Linear(2, 1)
opt, head_opt = (paddle.optimizer.Adam(0.01, parameters=each.parameters()) for each in (net, head))
def update():
    head(net(paddle.rand([3, 2]))).square().mean().backward()
    for each in (opt, head_opt):
        each.step(), each.clear_grad()
for step in range(1, 61):
    {body}
"""
BODIES = {
    "plain": "update()",
    "accumulating": "net(paddle.rand([2])).sum().backward(); step % 3 or (opt.step(), opt.clear_grad())",
    "new optimizers": "opt = paddle.optimizer.SGD(1 / step, net.parameters()) if step % 20 > 15 else opt; update()",
    "an inner loop now and then": "update()\n    for again in range(3 * (step % 9 == 0)): update()",
}


def run(folder, body, *options, **disturbance):
    (project(folder) / "own.py").write_text(SCRIPT.format(body=body))
    return command(folder, "run", "--run-dir", "run", "-o", "log.every=2", *options, "own.py", **disturbance)


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_the_run_is_the_one_that_is_saved_at_every_step(tmp_path, body):
    assert run(tmp_path / "each", body, "checkpoint.every=1").code == 0
    assert [run(tmp_path / "few", body, "checkpoint.every=1000", at=at).code for at in (23, 17, None)] == [143, 143, 0]
    assert_same_end(tmp_path / "few", tmp_path / "each")


def test_saves_and_stops_fall_on_their_steps(tmp_path):
    options = "checkpoint.every=11", "checkpoint.keep_every=15", "checkpoint.keep_last=99"
    assert run(tmp_path / "p", "update()", *options, at=37).code == 143
    assert list(RunFolder.at(tmp_path / "p" / "run").steps()) == [11, 15, 22, 30, 33, 37]


def test_an_error_finds_all_steps_before_it_logged(tmp_path):
    assert run(tmp_path / "p", "assert step < 27; update()").code == 1
    rows = (tmp_path / "p" / "run" / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(row)["step"] for row in rows] == list(range(2, 27, 2))


def test_no_interval_is_due_within_the_calm_steps():
    intervals = [Interval(4, "steps"), Interval(6, "steps"), Interval(1.0, "seconds"), None]
    assert [rules.steps_before_due(intervals, step) for step in range(9)] == [3, 2, 1, 0, 1, 0, 1, 0, 3]
