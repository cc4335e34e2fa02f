"""Kills training at random moments until it finishes, and checks that every run ends as an undisturbed one does.

python -m benchmarks.crash_campaign [--kills 300] [--seed 0]

A kill is a real SIGKILL. To have short phases get their share, the child reports each phase that it enters, and the
kill comes a random time after a random entry of the phase drawn. It is counted under the phase reported last.
Needs Linux.
"""

import argparse
import io
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
import psutil
from paddle import nn
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import resumer
from resumer.checkpoint.sharing import Sharing
from resumer.checkpoint.writing import Staging
from resumer.cli.rewind import command as rewind_command
from resumer.engine.restore import Restorer
from resumer.runfolder import retention, rewind
from resumer.runfolder.folder import RunFolder
from resumer.trainer import validation

# Each phase, the function that is it, and about how many seconds that takes.
PHASES: dict[str, tuple[Any, str, float]] = {
    "resume": (Restorer, "restore", 0.01),
    "validation": (validation.Validation, "run", 0.01),
    "share": (Sharing, "share", 0.005),
    "save": (Staging, "write_part", 0.015),
    "commit": (Staging, "commit", 0.004),
    "prune": (retention, "prune", 0.002),
    "rewind": (rewind, "rewind", 0.03),
}
STEP = "step"


class Images(paddle.io.Dataset):
    def __init__(self, length: int) -> None:
        self.images = np.random.rand(length, 1, 8, 8).astype("float32")

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        image = self.images[index]
        return np.roll(image, random.randrange(3), axis=2) + np.float32(np.random.normal(0, 0.05)), int(
            image.mean() > 0.5
        )


class Job(resumer.Trainer):
    def build_model(self) -> nn.Layer:
        frozen = nn.Linear(256, 256, paddle.ParamAttr(trainable=False))
        head = [nn.Flatten(), nn.Dropout(0.2), nn.Linear(4 * 64, 256), nn.ReLU(), frozen, nn.Linear(256, 2)]
        return nn.Sequential(nn.Conv2D(1, 4, 3, padding=1), nn.BatchNorm2D(4), nn.ReLU(), *head)

    def train_data(self) -> Images:
        return Images(150)

    def val_data(self) -> Images:
        return Images(40)

    def train_step(self, batch: Any) -> paddle.Tensor:
        return F.cross_entropy(self.model(batch[0]), batch[1])


def train(run_dir: Path, workers: int = 0, background: bool = True) -> None:
    config = {
        "run_dir": run_dir,
        "train": {"epochs": 6, "batch_size": 16, "micro_batch_size": 8, "workers": workers, "ema": {}},
        "optimizer": {"name": "AdamW"},
        "scheduler": {"name": "CosineAnnealingDecay", "warmup": 7},
        "checkpoint": {"every": 3, "keep_last": 2, "keep_every": 12, "background": background, "share_frozen": True},
        "log": {"every": 2},
    }
    with redirect_stdout(io.StringIO()):
        Job(config).run()


def _child(report: int, work: Callable[[], object]) -> None:
    """Tells the parent of each phase that begins or ends."""

    def reporting(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def reported(*args: Any, **kwargs: Any) -> Any:
            os.write(report, f"{name}\n".encode())
            try:
                return function(*args, **kwargs)
            finally:
                os.write(report, f"{STEP}\n".encode())

        return reported

    for name, (owner, attribute, _) in PHASES.items():
        setattr(owner, attribute, reporting(name, getattr(owner, attribute)))
    with redirect_stdout(io.StringIO()):
        work()


@dataclass
class Campaign:
    rng: random.Random
    kills: Counter[tuple[str, bool]]

    def attempt(self, work: Callable[[], object], aim: str, with_workers: bool) -> bool:
        """Run `work` in a child and kill it. Says whether it got to its end first."""
        reading, writing = os.pipe()
        child = multiprocessing.get_context("fork").Process(target=_child, args=(writing, work))
        child.start()
        os.close(writing)
        entries = 1 if aim in ("resume", "rewind") else self.rng.randint(1, 3)
        with os.fdopen(reading) as reports:
            for line in reports:
                if line.strip() == aim and not (entries := entries - 1):
                    time.sleep(self.rng.uniform(0, PHASES[aim][2] if aim in PHASES else 0.05))
                    os.kill(child.pid, signal.SIGKILL)  # type: ignore[arg-type]
                    break
            phase = (reports.read().split() or [aim])[-1]  # the pipe ends once the workers are gone too
        child.join()
        if child.exitcode == -signal.SIGKILL:
            self.kills[phase, with_workers] += 1
        else:
            assert child.exitcode == 0, f"a start failed with exit code {child.exitcode}"
        return child.exitcode == 0

    def one_run(self, run_dir: Path) -> None:
        rng, folder, rewinds_left = self.rng, RunFolder.at(run_dir), 4
        while True:
            before, workers, background = set(folder.steps()), rng.choice([0, 0, 1, 2]), rng.random() < 0.7
            if len(before) > 1 and rewinds_left and rng.random() < 0.25:
                rewinds_left -= 1
                self.rewind(run_dir, rng.choice(sorted(before)[-3:-1]))
                continue
            aim = rng.choice([STEP, *(name for name in PHASES if name != "rewind")])
            done = self.attempt(lambda w=workers, b=background: train(run_dir, w, b), aim, workers > 0)  # type: ignore[misc]
            latest = resumer.latest_checkpoint(run_dir)
            assert (latest.step if latest else 0) == max(folder.steps(), default=0), "the newest checkpoint is damaged"
            assert max(folder.steps(), default=0) >= max(before, default=0), "a checkpoint was lost"
            if done:
                return

    def rewind(self, run_dir: Path, step: int) -> None:
        def everything() -> set[bytes]:
            return {path.read_bytes() for path in run_dir.rglob("step-*/manifest.json")}

        before = everything()
        self.attempt(lambda: rewind_command([str(run_dir), "--to", str(step)], standalone_mode=False), "rewind", False)
        assert before <= everything(), "a rewind lost a checkpoint"


def outcome(run_dir: Path) -> dict[str, Any]:
    """All by which a run is judged."""
    tensors = {name: array.tobytes() for name, array in resumer.read_checkpoint(run_dir).tensors.items()}
    files = sorted(run_dir.glob("summaries/*/*"))
    events = [(path.parent.name, event) for path in files for event in LegacyEventFileLoader(str(path)).Load()]
    return {
        "tensors": tensors,
        "metrics.jsonl": (run_dir / "metrics.jsonl").read_bytes(),
        "curves": [(split, e.step, v.simple_value) for split, e in events for v in e.summary.value if v.tag == "loss"],
        "checkpoints": sorted(os.listdir(run_dir / "checkpoints")),
        "other files": sorted(set(os.listdir(run_dir)) - {"set-aside"}),
        "set aside as damaged": list(run_dir.glob("set-aside/*-damaged")),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    campaign, scratch = Campaign(random.Random(options.seed), Counter()), Path(tempfile.mkdtemp(prefix="campaign-"))
    shared_memory, runs = set(os.listdir("/dev/shm")), 0
    train(scratch / "undisturbed")
    expected = outcome(scratch / "undisturbed")
    while campaign.kills.total() < options.kills:
        runs += 1
        campaign.one_run(scratch / str(runs))
        if differing := [key for key, value in outcome(scratch / str(runs)).items() if value != expected[key]]:
            sys.exit(f"run {scratch / str(runs)} differs from the undisturbed one in: {', '.join(differing)}")
        print(f"run {runs}: identical, after {campaign.kills.total()} kills in all", flush=True)
    if left := [*psutil.Process().children(recursive=True), *(set(os.listdir("/dev/shm")) - shared_memory)]:
        sys.exit(f"left behind: {left}")
    shutil.rmtree(scratch)
    print("\n| Killed in | Without workers | With workers |\n|---|---|---|")
    for phase in (STEP, *PHASES):
        print(f"| {phase} | {campaign.kills[phase, False]} | {campaign.kills[phase, True]} |")
    print(
        f"\n{campaign.kills.total()} kills in {runs} runs, each identical to the undisturbed one; nothing left behind"
    )


if __name__ == "__main__":
    main()
