"""Notices data that differs by rank. resumer shares each batch out, so a share of a share would skip samples."""

from collections.abc import Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import paddle
import xxhash

from resumer.errors import ConfigError

Fingerprints = dict[tuple[str, int, int], int]  # by the feed's name, the epoch and the offset


def of(value: Any) -> int:
    """Equal in two processes for equal values, which a pickle or a repr is not."""
    digest = xxhash.xxh3_64()
    for piece in _pieces(value):
        digest.update(piece)
    return digest.intdigest()


def _pieces(value: Any) -> Iterator[bytes]:
    if isinstance(value, str | bytes | Number):
        yield repr(value).encode()
    elif isinstance(value, paddle.Tensor) or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        yield from _pieces(array.tolist()) if array.dtype.hasobject else [array.tobytes()]
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from _pieces(value[key])
    elif isinstance(value, Sequence):
        for item in value:
            yield from _pieces(item)
    else:  # an object, such as a dataclass; what it points to may have no end
        fields = getattr(value, "__dict__", {}).values()
        yield from _pieces([field for field in fields if isinstance(field, str | bytes | Number | np.ndarray)])


def check_equal(of_ranks: Sequence[Fingerprints]) -> None:
    for rank, own in enumerate(of_ranks):
        for place, fingerprint in own.items():
            if of_ranks[0].get(place, fingerprint) != fingerprint:
                what = f"the {place[0]} data" if place[0] else "the dataset"
                raise ConfigError(
                    f"{what} gives rank {rank} other samples than rank 0, so some would be skipped\n"
                    "resumer shares out each batch itself. Give every rank all of the data: build samplers and streams "
                    "as for one process, and seed their generators alike."
                )
