"""Finds out what a file system can do, by trying it."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from resumer.checkpoint import disk
from resumer.errors import StorageError

_PROBE = ".probe"


@dataclass(frozen=True)
class Abilities:
    renames_folders: bool = True
    """In one step. A bucket mount may do it object by object, and is known by its lack of hard links."""
    may_have_trash: bool = False
    """Whether a deleted file may keep its room, as on a synced drive."""


@contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    disk.remove(folder / _PROBE)
    (folder / _PROBE).mkdir()
    try:
        yield folder / _PROBE
    finally:
        with suppress(OSError):
            disk.remove(folder / _PROBE)


def probe(folder: Path, shown: str) -> Abilities:
    """Raises StorageError if no run can be kept in `folder`. Whether there is room is for `lack_of_room` to say."""
    action = "make a folder"
    try:
        with _scratch(folder) as scratch:
            first, second = scratch / "first", scratch / "second"
            first.mkdir()
            action = "write a file"
            for name in ("old", "new"):
                (first / name).write_bytes(name.encode())
            action = "append to a file"
            with (first / "new").open("ab") as file:
                file.write(b"er")
            action = "make a file durable (fsync)"
            disk.sync(first / "new")
            action = "rename a file over another"
            disk.rename(first / "new", first / "old")
            action = "read back what was written"
            if (first / "old").read_bytes() != b"newer":
                raise OSError("other bytes came")
            with suppress(OSError):
                disk.rename(first, second)
            was_renamed, action = not first.exists(), "delete a file"
            links = _links_left_by_deleting(second if was_renamed else first)
            return Abilities(renames_folders=was_renamed and links > 0, may_have_trash=links != 1)
    except OSError as error:
        if disk.is_full(error):
            return Abilities(may_have_trash=True)
        raise StorageError(
            f"cannot keep a run in {shown}: its file system fails to {action} ({error.strerror or error})\n"
            "Choose a run_dir on another disk. For a bucket, give its URL as checkpoint.mirror."
        ) from error


def _links_left_by_deleting(folder: Path) -> int:
    """Of a file that has a second link: 1 if the first is really gone, 2 if it is in a trash, 0 without hard links."""
    second = folder.with_name("link")
    with suppress(OSError):
        os.link(folder / "old", second)
    disk.remove(folder)
    return second.stat().st_nlink if second.exists() else 0


def lack_of_room(folder: Path, size: int, reserve: bool) -> str | None:
    """Why `size` bytes do not fit, if they do not. Only to `reserve` them shows a quota or a limit on a file's size."""
    if 0 < (free := shutil.disk_usage(folder).free) < size:  # some bucket mounts always say 0
        return f"{disk.size_text(free)} is free"
    try:
        with _scratch(folder) as scratch:
            for name in ("model", "optimizer"):
                with (scratch / name).open("wb", buffering=0) as file:
                    file.write(b"\0")
                    if reserve and hasattr(os, "posix_fallocate"):
                        os.posix_fallocate(file.fileno(), 0, size // 2 + 1)
    except OSError as error:
        if disk.is_full(error) or error.errno == errno.EFBIG:
            return f"a trial to take that much failed ({error.strerror})"
    return None


def shortens_files(folder: Path) -> bool:
    """s3fs-fuse 1.90 fills what is left with zeros, and `rclone mount` fails until it has uploaded the file."""
    try:
        with _scratch(folder) as scratch:
            (scratch / "file").write_bytes(b"kept, cut")
            os.truncate(scratch / "file", 4)
            return (scratch / "file").read_bytes() == b"kept"
    except OSError as error:
        return disk.is_full(error)  # then a copy would fail too
