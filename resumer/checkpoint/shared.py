"""checkpoints/shared/: files of tensors that several checkpoints name.

A file is named after its contents and never changes, so it needs no commit: it counts once a manifest names it.
It has a spare copy, or damage to it would cost all of those checkpoints at once.
"""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from resumer.checkpoint.manifest import Manifest

FOLDER = "shared"
_COPY = re.compile(r"([0-9a-f]{32})(\.spare)?\.safetensors")


def copies(key: str) -> tuple[str, str]:
    """The names of a shared file and of its spare."""
    return f"{key}.safetensors", f"{key}.spare.safetensors"


def folder_for(checkpoint: Path) -> Path:
    """Beside the checkpoint, or in `checkpoints/` for one that was set aside. Its path may be a link."""
    parents = checkpoint.absolute().parent, checkpoint.resolve().parent
    places = [place / FOLDER for parent in parents for place in (parent, parent.parent.parent / "checkpoints")]
    return next(filter(Path.is_dir, places), places[0])


def unused(names: Collection[str], manifests: Iterable[Manifest]) -> set[str]:
    """The copies among `names` that no manifest names. It takes no more manifests than it needs."""
    left, manifests = set(filter(_COPY.fullmatch, names)), iter(manifests)
    while left and (manifest := next(manifests, None)):
        left -= {name for key in manifest.shared for name in copies(key)}
    return left
