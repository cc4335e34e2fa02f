"""A stop signal while the user's own validation reads a plain Paddle DataLoader with workers."""

import os
import signal
from pathlib import Path

import paddle
import psutil
import pytest

from tests import processes, toy
from tests.engine.test_own_loop import loop


def validating(run_dir, send=None, number=None):
    def validate(sv):
        if sv.global_step == 6:
            total = 0.0
            for index, (x, *_) in enumerate(paddle.io.DataLoader(toy.Samples(augment=False), num_workers=2)):
                if send and index == 2:
                    send(number)
                total += float(x.sum())
            sv.state["total"] = total

    loop(run_dir, validate, steps=9)


def to_the_group(number):
    assert os.getpgid(0) == os.getpid()
    os.killpg(os.getpid(), number)


def to_every_process(number):
    for process in (psutil.Process(), *psutil.Process().children()):
        process.send_signal(number)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_group_lets_the_validation_end_and_saves(number):
    assert processes.call(validating, os.path.abspath("run"), to_the_group, number) == 128 + number
    assert toy.saved_steps("run")[-1] == 6
    assert b'"total"' in Path("run/checkpoints/step-00000006/state.json").read_bytes()


def test_a_signal_to_every_process_still_saves():
    assert processes.call(validating, os.path.abspath("run"), to_every_process, signal.SIGTERM) == 143
    assert toy.saved_steps("run")[-1] == 6
