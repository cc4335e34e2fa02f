"""A checkpoint's weights as a file for other tools. Needs neither the model nor Paddle."""

import pickle
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from resumer.checkpoint.tensor_file import Blob, TensorFile, raw_bytes
from resumer.errors import CheckpointError, ConfigError
from resumer.importing.contents import Contents
from resumer.importing.matching.conversion import cast
from resumer.wording import listing


def has_average(checkpoint: Contents) -> bool:
    return any(name.startswith("ema/") for name in checkpoint.forms)


def weights(checkpoint: Contents, averaged: bool, part: str | None) -> Contents:
    """`model.state_dict()`, or that of the model or sublayer named `part`."""
    saved, prefix = checkpoint.weights(), f"{part}." if part else ""
    if not saved.forms:
        raise CheckpointError(f"{checkpoint.path} holds no model")
    forms = {name.removeprefix(prefix): form for name, form in saved.forms.items() if name.startswith(prefix)}
    if not forms:
        parts = dict.fromkeys(name.partition(".")[0] for name in saved.forms if "." in name)
        only = f", only {listing(parts)}" if parts else ""
        raise ConfigError(f"--model {part}: the checkpoint has no such part{only}")

    def read(name: str) -> np.ndarray:
        if averaged and (average := f"ema/{prefix}{name}") in checkpoint.forms:
            return cast(checkpoint.read(average), checkpoint.forms[average].dtype, forms[name].dtype)  # kept wider
        return saved.read(prefix + name)

    return replace(saved, forms=forms, read=read)


def write_pdparams(model: Contents, path: Path) -> None:
    """A pickled dict of arrays, as `paddle.save` writes; Paddle takes uint16 for bfloat16."""
    with path.open("wb") as file:
        pickle.dump({name: model.read(name) for name in model.forms}, file, protocol=4)


def write_safetensors(model: Contents, path: Path) -> None:
    """One tensor is in memory at a time."""

    def read(name: str) -> np.ndarray:
        return raw_bytes(model.read(name))

    layout = TensorFile.of({name: Blob(*form, partial(read, name)) for name, form in model.forms.items()})
    with path.open("wb") as file:
        file.write(layout.header)
        for blob in layout.blobs.values():
            file.write(blob.read().data)


WRITERS: dict[str, Callable[[Contents, Path], None]] = {"pdparams": write_pdparams, "safetensors": write_safetensors}
