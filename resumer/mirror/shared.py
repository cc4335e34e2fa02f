"""The shared files of checkpoints on the mirror. Each is uploaded once, and the mirror makes its spare copy."""

import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from resumer.checkpoint import disk, shared
from resumer.checkpoint import manifest as manifests
from resumer.checkpoint.manifest import DamageError, FileEntry, Manifest
from resumer.checkpoint.stored import intact_copy, verify_file
from resumer.mirror import Reporter
from resumer.mirror.link import Link

_PLACE = f"checkpoints/{shared.FOLDER}"
_SET_ASIDE = re.compile(r"set-aside/[^/]+/step-[0-9]+/manifest\.json")


def _listed(link: Link) -> dict[str, int]:
    return {name.removeprefix(f"{_PLACE}/"): size for name, size in link.files(_PLACE).items()}


def send(link: Link, manifest: Manifest, folder: Path, upload: Callable[[str, Path, FileEntry], None]) -> None:
    """Give the mirror what it lacks of a checkpoint's shared files, which are in `folder`. Raises DamageError."""
    present = _listed(link) if manifest.shared else {}
    for key, entry in manifest.shared.items():
        names = shared.copies(key)
        there = [name for name in names if present.get(name) == entry.size]
        if not there:
            upload(f"{_PLACE}/{names[0]}", folder / intact_copy(folder, key, entry), entry)
            there = [names[0]]
        for name in set(names) - set(there):
            link.copy(f"{_PLACE}/{there[0]}", f"{_PLACE}/{name}", entry.size)


def fetch(link: Link, manifest: Manifest, folder: Path, reporter: Reporter) -> None:
    """Bring the shared files that `folder` has no intact copy of."""
    present = _listed(link) if manifest.shared else {}
    for key, entry in manifest.shared.items():
        with suppress(DamageError):
            intact_copy(folder, key, entry)
            continue
        disk.make_folder(folder)
        first, spare = (folder / name for name in shared.copies(key))
        for name in (name for name in shared.copies(key) if name in present):
            reporter.say(f"fetching shared tensors ({disk.size_text(entry.size)}) from the mirror {link.shown}")
            with first.open("wb") as file:
                file.writelines(link.chunks(f"{_PLACE}/{name}", present[name]))
            try:
                verify_file(first, entry)
            except DamageError:
                reporter.warn(f"{_PLACE}/{name} on the mirror is damaged")
                disk.remove(first)
            else:
                for path in (first, shutil.copyfile(first, spare), folder):
                    disk.sync(path)
                break


def prune(link: Link, kept: Iterable[Manifest]) -> None:
    """Remove the files that neither the `kept` checkpoints name nor those set aside."""
    for name in shared.unused(_listed(link), chain(kept, _set_aside(link))):
        link.remove(f"{_PLACE}/{name}")


def _set_aside(link: Link) -> Iterator[Manifest]:
    for name, size in link.files("set-aside").items():
        if _SET_ASIDE.fullmatch(name):
            with suppress(DamageError):
                yield manifests.decode(link.read(name, 0, min(size, manifests.MAX_BYTES + 1)), name)
