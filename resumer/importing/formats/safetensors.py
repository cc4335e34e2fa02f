"""A `.safetensors` file. The library checks it; its NumPy loader is of no use here, for it has no bfloat16."""

from pathlib import Path

import numpy as np
from safetensors import SafetensorError, deserialize

from resumer.errors import CheckpointError
from resumer.importing.foreign import ForeignCheckpoint
from resumer.importing.formats.binary import damaged, parsing, view_array
from resumer.wording import natural_order

_INTEGERS = {f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)}
_DTYPES = {"BOOL": "?", "BF16": "<u2", "F16": "<f2", "F32": "<f4", "F64": "<f8", "C64": "<c8", **_INTEGERS}


def read_safetensors(path: Path) -> ForeignCheckpoint:
    """Read every tensor, in the order of their names."""
    try:
        stored = dict(deserialize(path.read_bytes()))
    except SafetensorError as error:
        raise damaged(path, str(error)[:200]) from error
    tensors = {}
    for name in sorted(stored, key=natural_order):
        entry = stored[name]
        if entry["dtype"] not in _DTYPES:
            raise CheckpointError(f"{name} in {path} is {entry['dtype']}, which NumPy lacks\nSave it as F16 or F32.")
        with parsing(path):
            tensors[name] = view_array(entry["data"], np.dtype(_DTYPES[entry["dtype"]]), entry["shape"])
    halves = frozenset(name for name, entry in stored.items() if entry["dtype"] == "BF16")
    return ForeignCheckpoint(path, "safetensors", tensors, bfloat16=halves)
