"""One process at a time works on a run. The lock is the kernel's, so it ends with its holder, however that dies."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from filelock import FileLock, Timeout

from resumer.checkpoint import disk, records
from resumer.errors import RunInUseError
from resumer.runfolder import rewind
from resumer.runfolder.folder import RunFolder
from resumer.wording import quoted

_GRACE = 0.5  # `is_locked` holds the lock for an instant, which must not turn a start away


@dataclass(frozen=True)
class Heartbeat:
    """live.json: who holds the run and how far it is. One that outlives its lock tells of a crash."""

    host: str
    pid: int
    started: float
    time: float
    step: int
    total_steps: int | None = None
    training_seconds: float = 0.0


def _lock_of(folder: RunFolder) -> FileLock:
    return FileLock(folder.path / ".lock", thread_local=False)


@contextmanager
def holding(folder: RunFolder) -> Iterator[None]:
    """Hold the run, and first put right what a killed holder left half done."""
    lock = _lock_of(folder)
    with disk.reporting(f"use {folder.shown} as a run folder"):
        disk.make_folder(folder.path)
        try:
            lock.acquire(timeout=_GRACE)
        except Timeout:
            raise _in_use(folder) from None
    try:
        with disk.reporting(f"tidy {folder.shown} after an interruption"):
            folder.clear_leftovers()
            rewind.complete_pending(folder)
        yield
    finally:
        lock.release()


def is_locked(folder: RunFolder) -> bool:
    """Whether a process holds the run just now."""
    if not (folder.path / ".lock").exists():
        return False
    try:
        with _lock_of(folder).acquire(timeout=0):
            return False
    except Timeout:
        return True


def _in_use(folder: RunFolder) -> RunInUseError:
    beat = read_heartbeat(folder)
    holder = f"process {beat.pid} on {beat.host}, since {time.ctime(beat.started)}" if beat else "another process"
    return RunInUseError(
        f"{folder.shown} is in use by {holder}\n"
        f"Stop it:        resumer stop {quoted(folder.shown)}\n"
        "Start beside:   -o run_dir=<another folder>"
    )


def beat(folder: RunFolder, started: float, step: int, total_steps: int | None, training_seconds: float) -> None:
    """Publish a heartbeat. It is only a courtesy, so it is neither made durable nor allowed to fail."""
    heartbeat = Heartbeat(
        host=socket.gethostname(),
        pid=os.getpid(),
        started=started,
        time=time.time(),
        step=step,
        total_steps=total_steps,
        training_seconds=training_seconds,
    )
    with suppress(OSError):
        (folder.path / ".live.json.partial").write_bytes(records.encode(heartbeat))
        os.replace(folder.path / ".live.json.partial", folder.path / "live.json")


def read_heartbeat(folder: RunFolder) -> Heartbeat | None:
    try:
        return records.decode_or_none(Heartbeat, (folder.path / "live.json").read_bytes())
    except OSError:
        return None


def request_stop(folder: RunFolder) -> None:
    """Ask the holder, on whatever host, to save and leave."""
    (folder.path / "stop").touch()


def stop_requested(folder: RunFolder) -> bool:
    return os.path.exists(folder.path / "stop")


def drop_stop_request(folder: RunFolder) -> None:
    with suppress(OSError):
        disk.remove(folder.path / "stop")


def clear_signs(folder: RunFolder) -> None:
    """Remove the heartbeat and any request to stop: both concern one start only."""
    drop_stop_request(folder)
    with suppress(OSError):
        disk.remove(folder.path / "live.json")


FRESH = 120.0  # seconds; allows for a slow step, a file system's caching and two clocks that disagree


@dataclass(frozen=True)
class Presence:
    """A heartbeat without `running` is that of a run that was killed."""

    running: bool
    heartbeat: Heartbeat | None

    @property
    def elsewhere(self) -> bool:
        return self.heartbeat is not None and self.heartbeat.host != socket.gethostname()


def look(folder: RunFolder) -> Presence:
    """The lock decides. Where it may not reach, a fresh heartbeat does."""
    while True:
        heartbeat = read_heartbeat(folder)
        try:
            if is_locked(folder):
                return Presence(True, heartbeat)
            lock_tells = not Presence(False, heartbeat).elsewhere  # not every file system shares locks
        except OSError:  # someone else's run, or a read-only mount
            lock_tells = False
        if not lock_tells:
            return Presence(heartbeat is not None and time.time() - heartbeat.time < FRESH, heartbeat)
        if read_heartbeat(folder) == heartbeat:  # else the run left or began just now
            return Presence(False, heartbeat)
