"""Times the commands that look at a run, each as a whole process."""

import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.measuring import Stopwatch, caching_bytecode

DEMO = Path(__file__).parents[1] / "configs" / "digits.yaml"
COMMANDS = [
    "status a",
    "stop a",
    "verify a",
    "inspect a",
    "inspect a.pdparams",
    "diff a b",
    *(f"plot a b --out curves.{suffix}" for suffix in ("png", "svg", "pdf", "jpg", "webp")),
]
YARDSTICK = "import paddle"


def seeing(folder: Path, repeats: int) -> dict[str, float]:
    """On two copies of the demo's run, with Python's bytecode cached as it is after an install."""
    environment = caching_bytecode()

    def python(*arguments: str) -> None:
        subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, check=True)

    python("-m", "resumer", "train", str(DEMO), "-o", "run_dir=a")
    python("-m", "resumer", "export", "a", "--format", "pdparams", "--out", "a.pdparams")
    shutil.copytree(folder / "a", folder / "b")
    watch = Stopwatch()
    for _ in range(repeats + 1):
        for command in COMMANDS:
            with watch.timing(command):
                python("-m", "resumer", *command.split())
        with watch.timing(YARDSTICK):
            python("-c", YARDSTICK)
    return watch.medians()
