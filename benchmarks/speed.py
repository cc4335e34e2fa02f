"""Measures resumer beside its peers and the floors, and prints a Markdown table of ratios. Needs Linux.

python -m benchmarks.speed [--only checkpoints often loop start scale commands] [--folder DIR]
"""

import argparse
import importlib.util
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.commands import YARDSTICK, seeing
from benchmarks.measuring import in_new_process, set_cached

LARGE = "benchmarks.large_state"


class Row(NamedTuple):
    what: str
    ours: float
    rival: str
    theirs: float
    target: float | None = None
    unit: str = "s"

    def __str__(self) -> str:
        ratio = self.ours / self.theirs
        verdict = "" if self.target is None else f"≤ {self.target}: {'met' if ratio <= self.target else 'MISSED'}"
        amounts = [f"{amount:{',.0f' if amount >= 100 else '.3g'}} {self.unit}" for amount in (self.ours, self.theirs)]
        return f"| {self.what} | {amounts[0]} | {self.rival} | {amounts[1]} | {ratio:.2f} | {verdict} |"


def checkpoints(folder: Path, repeats: int) -> Iterator[Row]:
    saved = in_new_process(f"{LARGE}:saving", str(folder), repeats)
    held = "Training held by `sv.save()`"
    yield Row(held, saved["held"], "copy into a warm buffer", saved["copy"], 0.8)
    yield Row(held, saved["held"], "`paddle.save`", saved["paddle.save"])
    yield Row("… by a start's first save", saved["held, first save"], "copy into a warm buffer", saved["copy"])
    yield Row("Time until durable", saved["durable"], "raw write and fsync", saved["write and fsync"], 1.15)
    if importlib.util.find_spec("torch"):
        torch = in_new_process("benchmarks.torch_peer:saving", str(folder / "torch"), repeats, 20, 2048)
        yield Row(held, saved["held"], "torch `async_save`", torch["async_save held"], 1)
        yield Row(held, saved["held"], "`torch.save`", torch["torch.save"])
        yield Row("Time until durable", saved["durable"], "torch `async_save`", torch["async_save durable"])
    for cached in (True, False):
        runs: dict[str, list[dict[str, float]]] = {"run": [], "paddle": []}
        for _ in range(repeats):
            for tool, results in runs.items():
                set_cached(folder / tool, cached)
                results.append(in_new_process(f"{LARGE}:restoring", str(folder), tool))
        ours, theirs = (statistics.median(result["seconds"] for result in results) for results in runs.values())
        what = f"Verify and restore, {'warm' if cached else 'cold'} page cache"
        yield Row(what, ours, "`paddle.load` + `set_state_dict`", theirs, 0.6)
    size = saved["bytes"] / 1e6
    yield Row(
        "Extra memory, restore", max(result["memory"] for result in runs["run"]) / 1e6, "the state", size, 0.1, "MB"
    )
    for background, target in [(True, 1.1), (False, 0.1)]:
        extra = in_new_process(f"{LARGE}:memory_of_saving", str(folder / "memory"), background) / 1e6
        yield Row(
            f"Extra memory, {'back' if background else 'fore'}ground save", extra, "the state", size, target, "MB"
        )


def often(folder: Path, repeats: int) -> Iterator[Row]:
    times = in_new_process(f"{LARGE}:saving_often", str(folder), 20, 5, min(repeats, 3))
    for name, how in [
        ("background", "in the background"),
        ("foreground", "in the foreground"),
        ("paddle.save", "by `paddle.save`"),
    ]:
        yield Row(f"20 steps, saved every 5 {how}", times[name], "saved only at the end", times["once"])


def loop(folder: Path, repeats: int) -> Iterator[Row]:
    times = in_new_process("benchmarks.small_loop:compare", str(folder), repeats)
    for name in ("supervisor", "trainer"):
        yield Row(f"1,000 MLP steps, {name.title()}", times[name][0], "bare loop", times[name][1], 1.05)
    fit_beside_trainer = times["fit"][0] / times["fit"][1] * times["trainer"][1]  # the bare loop is the yardstick
    yield Row("1,000 MLP steps, Trainer", times["trainer"][0], "`paddle.Model.fit`", fit_beside_trainer, 1)
    parts = in_new_process("benchmarks.small_loop:profile", str(folder))
    bare = parts.pop("bare step")
    yield from (Row(f"… of which {name}", share, "a bare step", bare, unit="µs") for name, share in parts.items())


def start(folder: Path, repeats: int) -> Iterator[Row]:
    times = in_new_process("benchmarks.scaling:starts", str(folder), 6 * repeats)
    for name, what in [("step 1,000,000", "Start at step 1,000,000"), ("10^9 samples", "Start on 10⁹ samples")]:
        yield Row(what, times[name], "at step 10, on 1,000", times["step 10"], 1.2)


def scale(folder: Path, repeats: int) -> Iterator[Row]:
    times = in_new_process("benchmarks.scaling:tenfold", str(folder), repeats)
    for name, large, small in [
        ("bytes", "1 GB", "100 MB"),
        ("tensors", "10,000", "1,000"),
        ("checkpoints", "1,000", "100"),
    ]:
        yield Row(f"Ten times the {name}: {large}", times[f"{name} ×10"], small, times[name], 11)


def commands(folder: Path, repeats: int) -> Iterator[Row]:
    times = seeing(folder, 3 * repeats)
    paddle = times.pop(YARDSTICK)
    yield from (Row(f"`resumer {command}`", seconds, "half a second", 0.5, 1) for command, seconds in times.items())
    yield Row("The slowest of these commands", max(times.values()), f"`{YARDSTICK}`", paddle)


def main() -> None:
    parts = {part.__name__: part for part in (checkpoints, often, loop, start, scale, commands)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--folder", default=".", help="on the disk to measure; needs 6 GB")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    print("| What | resumer | Beside | | Ratio | Target |\n|---|---|---|---|---|---|")
    for name in options.only:
        folder = Path(tempfile.mkdtemp(prefix="benchmark-", dir=options.folder)).absolute()
        try:
            for row in parts[name](folder, options.repeats):
                print(row, flush=True)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
