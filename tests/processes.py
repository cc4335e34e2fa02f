"""Real processes for tests. Each leads a process group of its own, so a test signals only what it started."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parent.parent

IS_WINDOWS = sys.platform == "win32"
posix_only = pytest.mark.skipif(IS_WINDOWS, reason="Windows lacks these signals, and cannot delete an open file")

# What ends a process at once, and the exit code after it. On Windows, os.kill does so with any number.
KILL = signal.SIGTERM if IS_WINDOWS else signal.SIGKILL
KILLED = int(KILL) if IS_WINDOWS else -KILL

# A server that has loaded Paddle forks each child, which saves two seconds a process.
_CONTEXT = multiprocessing.get_context("spawn" if IS_WINDOWS else "forkserver")
_CONTEXT.set_forkserver_preload(["tests.preloaded"])


def _enter(function, args, kwargs):
    if not IS_WINDOWS:
        os.setpgid(0, 0)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
        multiprocessing.set_start_method("fork", force=True)
    try:
        function(*args, **kwargs)
    except KeyboardInterrupt:
        sys.exit(130)


def start(function, *args, **kwargs):
    """Call a module-level function in a new process."""
    process = _CONTEXT.Process(target=_enter, args=(function, args, kwargs))
    process.start()
    return process


def exit_code(process, timeout=120):
    process.join(timeout)
    if process.is_alive():
        process.kill()
        raise TimeoutError("the process did not end")
    return process.exitcode


def call(function, *args, **kwargs):
    """The exit code of `function` in a new process: negative for a signal."""
    return exit_code(start(function, *args, **kwargs))


def command(*args):
    return [sys.executable, "-m", "resumer", *map(str, args)]


def _to_its_end(words, timeout=180, **options):
    return subprocess.run(
        words, capture_output=True, encoding="utf-8", timeout=timeout, start_new_session=True, **options
    )


def cli(*args, **options):
    """Run the real command to its end."""
    return _to_its_end(command(*args), **options)


def python(*args, **options):
    return _to_its_end([sys.executable, *args], **options)


def wait_for(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return value


def is_alive(process):
    """For a psutil.Process. An orphan stays a zombie where nothing reaps it."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
