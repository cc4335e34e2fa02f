"""Each example learns, and ends the same after an interruption."""

import gzip
import json
import os
import runpy
import signal
from pathlib import Path

import numpy as np
import pytest

import resumer
from resumer.launch.loading import trainer_class
from tests import kernels, processes, toy
from tests.processes import ROOT
from tests.toy import assert_same_run, rows


def train(name, run_dir, *overrides, stop_at=None):
    config = resumer.load_config(ROOT / f"configs/{name}.yaml", [f"run_dir={run_dir}", *overrides])
    return trainer_class(config)(config, callbacks=[toy.StopAt(stop_at)]).run()


def train_twice(name, *overrides):
    train(name, "straight", *overrides)
    assert train(name, "stopped", *overrides, stop_at=13).status == "stopped"
    result = train(name, "stopped", *overrides)
    assert_same_run("stopped", "straight")
    return result


def test_digits_and_fine_tuning_from_it():
    assert train_twice("digits", "train.epochs=3").metrics["accuracy"] > 0.9
    assert train("finetune", "tuned", "init.from=straight").metrics["accuracy"] > 0.85
    before, after = toy.tensor_bytes("straight"), toy.tensor_bytes("tuned")
    assert [name for name in after if name.startswith("model/") and after[name] != before[name]] == [
        "model/head.bias",
        "model/head.weight",
    ]


def test_fashion_mnist_reads_idx_files(tmp_path):
    labels = np.arange(320, dtype="uint8") % 10
    images = np.zeros((320, 28, 28), "uint8")
    images[np.arange(320), 2 * labels + 4] = 255  # the class is the height of a line
    for split, pack, suffix in [("train", gzip.compress, ".gz"), ("t10k", bytes, "")]:
        for name, array in [("images-idx3", images), ("labels-idx1", labels)]:
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (tmp_path / f"{split}-{name}-ubyte{suffix}").write_bytes(pack(header + array.tobytes()))
    settings = (f"data.folder={tmp_path}", "train={epochs: 2, batch_size: 16}", "scheduler.warmup=2", "model.width=4")
    assert train_twice("fashion_mnist", *settings).metrics["accuracy"] > 0.9


def test_gan():
    train_twice("gan", "train.steps=30")
    assert train("gan", "whole").metrics["off_circle"] < 0.3  # about 1 at the start


def test_char_lm():
    assert train_twice("char_lm", "train.steps=60").metrics["loss"] < 3  # guessing gives ln 256 = 5.5


def script(name, run_dir, interrupt_at=None):
    step = resumer.Supervisor.step

    def step_and_interrupt(sv, **metrics):
        step(sv, **metrics)
        if sv.global_step == interrupt_at:
            os.kill(os.getpid(), signal.SIGINT)

    resumer.Supervisor.step = step_and_interrupt
    runpy.run_path(str(ROOT / f"examples/{name}.py"))["main"](run_dir)


@pytest.mark.parametrize(("name", "loss"), [("regression", 0.05), ("static_graph", 0.5)])
def test_scripts_with_their_own_loop(tmp_path, name, loss):
    straight = processes.start(script, name, tmp_path / "straight")
    assert processes.call(script, name, tmp_path / "stopped", 333) == 130
    assert processes.call(script, name, tmp_path / "stopped") == processes.exit_code(straight) == 0
    assert_same_run(tmp_path / "stopped", tmp_path / "straight")
    assert rows(tmp_path / "stopped")[-1]["loss"] < loss


def test_the_notebook_in_a_real_kernel_interrupted_and_run_again(tmp_path):
    cells = json.loads((ROOT / "examples/notebook.ipynb").read_text(encoding="utf-8"))["cells"]
    define, run = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    with kernels.started(tmp_path) as kernel:
        kernel.run(define)
        kernel.send(run)
        metrics = Path("runs/notebook/metrics.jsonl")
        processes.wait_for(lambda: metrics.exists() and metrics.stat().st_size)
        kernel.interrupt()
        assert kernel.outcome() == "KeyboardInterrupt"
        assert 0 < resumer.latest_checkpoint("runs/notebook").step < 2000
        kernel.run(run, run.replace("runs/notebook", "straight"))
    assert_same_run("runs/notebook", "straight")
