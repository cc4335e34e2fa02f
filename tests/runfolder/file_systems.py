"""Makes the system calls under a folder behave as other file systems do."""

import errno
import os
import shutil
import uuid
from pathlib import Path

import pytest

from resumer.checkpoint import writing


def error(number):
    return OSError(number, os.strerror(number))


def failing(number):
    def call(*_, **__):
        raise error(number)

    return call


def refuse_renames(patch, number, which=lambda source, _: os.path.isdir(source)):
    def refusing(real):
        def rename(source, target, **options):
            if which(source, target):
                raise error(number)
            return real(source, target, **options)

        return rename

    for name in ("rename", "replace"):
        patch.setattr(os, name, refusing(getattr(os, name)))


def bucket_mount(patch):
    """As gcsfuse documents it: no renaming of folders, no hard links."""
    refuse_renames(patch, errno.ENOSYS)
    patch.setattr(os, "link", failing(errno.ENOSYS))


def without_locks(patch, number=errno.ENOSYS):
    patch.setattr(pytest.importorskip("fcntl"), "flock", failing(number))


def with_trash(patch, trash):
    """What is deleted beside `trash` keeps its room there."""
    unlink = os.unlink

    def delete(path, *, dir_fd=None):
        folder = os.getcwd() if dir_fd is None else os.readlink(f"/proc/self/fd/{dir_fd}")
        if not Path(folder, path).is_relative_to(trash.parent):
            return unlink(path, dir_fd=dir_fd)
        return os.rename(path, trash / uuid.uuid4().hex, src_dir_fd=dir_fd)

    trash.mkdir()
    patch.setattr(os, "unlink", delete)


def used(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def with_quota(patch, folder, limit):
    """Only writing shows it: the disk itself has room."""

    class Limited(writing.FileIO):
        def write(self, data):
            if used(folder) + memoryview(data).nbytes > limit:
                raise error(errno.EDQUOT)
            return super().write(data)

    def reserve(descriptor, offset, size):
        if used(folder) + size > limit:
            raise error(errno.EDQUOT)
        os.ftruncate(descriptor, size)

    assert shutil.disk_usage(".").free > limit
    patch.setattr(writing, "FileIO", Limited)
    patch.setattr(os, "posix_fallocate", reserve, raising=False)
