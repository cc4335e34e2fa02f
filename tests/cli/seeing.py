"""Runs the commands that only look at a run, and makes runs for them to look at."""

import json
import os
import time
from contextlib import contextmanager
from pathlib import Path

from click.testing import CliRunner

from resumer.cli import resumer_command
from tests import processes, toy


def run(*args, code=0):
    """What the command printed, in this process. A traceback fails the test."""
    result = CliRunner().invoke(resumer_command, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def answer(*args, code=0):
    """The same with --json, which must be strict."""
    return json.loads(run(*args, "--json", code=code), parse_constant=lambda name: 1 / 0)


def checkpoint(run_dir, step):
    return Path(run_dir) / "checkpoints" / f"step-{step:08d}"


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def contents_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


class _PauseAt:
    """Holds the run in a step until the file `go` appears."""

    def __init__(self, step):
        self.step = step

    def on_step_end(self, metrics):
        if self.trainer.global_step == self.step:
            self.trainer.supervisor.wait()
            Path("paused").touch()
            while not Path("go").exists():
                time.sleep(0.01)


def _train(folder, run_dir, overrides, callback):
    os.chdir(folder)
    toy.train(run_dir, "checkpoint.background=false", *overrides, callbacks=[callback])


def killed(run_dir, step, *overrides):
    """Train in another process, which dies of SIGKILL at that step."""
    callback = toy.SignalAt(step, processes.KILL)
    assert processes.call(_train, Path.cwd(), run_dir, overrides, callback) == processes.KILLED


@contextmanager
def live(run_dir, *overrides, paused_at=None):
    """A run in another process that does not end by itself."""
    process = processes.start(_train, Path.cwd(), run_dir, ("train.epochs=100000", *overrides), _PauseAt(paused_at))
    try:
        sign = Path("paused") if paused_at else Path(run_dir) / "checkpoints"
        processes.wait_for(lambda: sign.exists() and (paused_at or toy.saved_steps(run_dir)))
        yield process
    finally:
        process.kill()
        process.join()


def heartbeat_from_elsewhere(run_dir, age, step=9):
    beat = {"host": "another-node", "pid": 1, "started": time.time() - age - 5, "time": time.time() - age, "step": step}
    (Path(run_dir) / "live.json").write_text(json.dumps(beat))
