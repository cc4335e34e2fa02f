"""Telling from its first bytes what a file is."""

import re
from enum import Enum, auto
from pathlib import Path

from resumer.importing.formats.tensorflow import BUNDLE_FILE


class Kind(Enum):
    PICKLE = auto()
    SAFETENSORS = auto()
    NPZ = auto()
    RECORDS = auto()
    PROGRAM = auto()
    BUNDLE = auto()
    BUNDLE_POINTER = auto()


_SIGNATURES = {
    Kind.SAFETENSORS: rb"(?!\0{4}).{4}\0{4}\{",  # first: its length may begin like any of the others
    Kind.PICKLE: rb"\x80[\x02-\x05]",
    Kind.NPZ: rb"PK(\x03\x04|\x05\x06)",
    Kind.RECORDS: rb"\0{16}[^\0]\0{3}\x08|\0{4}[\x01-\x08]\0{7}",
    Kind.PROGRAM: rb"\x0a[\x80-\xff]*[\0-\x7f]\x08\0\x10",
    Kind.BUNDLE_POINTER: rb"model_checkpoint_path:",
}

# A file whose beginning is lost should be called damaged, not overlooked.
_USUAL_NAMES = {
    Kind.PICKLE: r".*\.(pdparams|pdopt)",
    Kind.SAFETENSORS: r".*\.safetensors",
    Kind.NPZ: r".*\.npz",
    Kind.RECORDS: r".*\.pdiparams|__params__|@\w+@|[^.].*\.[wb]_\d+(_\w+_\d+)?",
    Kind.PROGRAM: r".*\.pdmodel|__model__",
}


def recognise(file: Path) -> Kind | None:
    """What a file holds, or None if it is no part of a checkpoint."""
    if BUNDLE_FILE.fullmatch(file.name):
        return Kind.BUNDLE  # its data files are raw numbers, and may begin like anything
    with file.open("rb") as stream:
        head = stream.read(32)
    by_content = (kind for kind, signature in _SIGNATURES.items() if re.match(signature, head, re.DOTALL))
    by_name = (kind for kind, pattern in _USUAL_NAMES.items() if re.fullmatch(pattern, file.name))
    return next(by_content, None) or next(by_name, None)
