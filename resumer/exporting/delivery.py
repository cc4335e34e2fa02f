"""Puts what a command makes for the user in its place, completely or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from resumer.checkpoint import disk
from resumer.errors import ConfigError
from resumer.runfolder import locating


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Gives `out`'s name in a scratch folder. If the block succeeds, all files there move beside `out`."""
    if locating.checkpoint_folder(out.absolute().parent):
        raise ConfigError(f"{out} lies inside a checkpoint, which must stay as it is; choose another --out")
    with disk.reporting(f"write {out}"):
        nearest = next(parent for parent in out.absolute().parents if parent.exists())
        scratch = Path(tempfile.mkdtemp(prefix=".resumer-", suffix=".partial", dir=nearest))
    try:
        yield scratch / out.name
        with disk.reporting(f"write {out}"):
            disk.make_folder(out.parent)
            for file in sorted(scratch.iterdir()):
                disk.sync(file)
                disk.rename(file, out.parent / file.name)
    finally:
        disk.remove(scratch)
