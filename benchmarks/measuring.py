"""Timing, memory, and measuring in a process of its own."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class Stopwatch:
    """Collects times by name. Rivals take turns, so that a slow spell of the machine hits them alike."""

    def __init__(self) -> None:
        self.times: dict[str, list[float]] = defaultdict(list)

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.times[name].append(time.perf_counter() - began)

    def medians(self) -> dict[str, float]:
        """Without each first time, which pays for cold memory and cold code."""
        return {name: statistics.median(times[1:] or times) for name, times in self.times.items()}


def caching_bytecode() -> dict[str, str]:
    """The environment for a process that is timed whole. After an install, none has to compile its modules."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}


def memory(field: str) -> int:
    """Bytes, from Linux's account of this process: VmRSS is now, and VmHWM the peak."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def reset_peak_memory() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def set_cached(folder: Path, cached: bool) -> None:
    """Put a folder's files into the page cache, or take them out."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            while cached and file.read(2**24):
                pass
            if not cached:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def in_new_process(function: str, *args: Any, python: str = sys.executable) -> Any:
    """Call "module:name" in a fresh interpreter. Arguments and the result are JSON."""
    code = (
        "import importlib, json, sys; module, name = sys.argv[1].split(':');"
        "result = getattr(importlib.import_module(module), name)(*json.loads(sys.argv[2]));"
        "print('\\n' + json.dumps(result))"
    )
    done = subprocess.run([python, "-c", code, function, json.dumps(args)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{function} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])
