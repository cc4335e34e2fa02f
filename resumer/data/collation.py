"""Samples to a batch of NumPy arrays, which can cross from a worker, and from there to tensors."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
import paddle

from resumer.data import slots
from resumer.errors import ConfigError
from resumer.state import memory

_SEQUENCES = (tuple, list)


def _rebuilt(like: Any, items: Any) -> Any:
    return type(like)(*items) if hasattr(like, "_fields") else tuple(items) if isinstance(like, tuple) else list(items)


def _stacked(arrays: Sequence[Any], empty: Callable[..., np.ndarray] | None) -> np.ndarray:
    if empty is None or any(type(array) is not np.ndarray or array.dtype != arrays[0].dtype for array in arrays):
        return np.stack(arrays)
    return np.stack(arrays, out=empty((len(arrays), *arrays[0].shape), np.result_type(arrays[0].dtype)))


def collate(samples: Sequence[Any], empty: Callable[..., np.ndarray] | None = None, where: str = "sample") -> Any:
    """Stack arrays, tensors and numbers, list texts, and keep the shape of the tuples and dicts around them.

    `empty` makes the arrays to stack into.
    """
    first = samples[0]
    if first is not None and any(sample is None for sample in samples):
        raise ConfigError(
            f"cannot make a batch: {where} is None in some samples. Fill it in, or give your own collate."
        )
    try:
        if isinstance(first, str | bytes | None):
            return list(samples)
        if isinstance(first, np.ndarray | np.generic):
            return _stacked(samples, empty)
        if isinstance(first, paddle.Tensor):
            return _stacked([sample.numpy() for sample in samples], empty)
        if isinstance(first, int | float | complex):
            stacked = np.array(samples)  # Python has no float32, so its floats take Paddle's default type
            wanted = {"f": paddle.get_default_dtype(), "i": "int64"}.get(stacked.dtype.kind, stacked.dtype)
            return stacked.astype(wanted, copy=False)
        if isinstance(first, Mapping):
            return {key: collate([sample[key] for sample in samples], empty, f"{where}[{key!r}]") for key in first}
        if isinstance(first, _SEQUENCES):
            columns = enumerate(zip(*samples, strict=True))
            return _rebuilt(first, [collate(column, empty, f"{where}[{index}]") for index, column in columns])
    except (ValueError, KeyError):
        problem = "differs in shape, length or keys from sample to sample"
    else:
        problem = f"is a {type(first).__name__}"
    raise ConfigError(
        f"cannot make a batch: {where} {problem}. Make it an array of one shape, or give your own collate."
    )


def _leaves(batch: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(batch, dict):
        changed = copy(batch)  # of its own kind
        changed.update({key: _leaves(value, change) for key, value in batch.items()})
        return changed
    if isinstance(batch, _SEQUENCES):
        return _rebuilt(batch, [change(item) if type(item) is np.ndarray else _leaves(item, change) for item in batch])
    return change(batch)


def to_host(batch: Any) -> Any:
    return _leaves(batch, lambda leaf: leaf.numpy() if isinstance(leaf, paddle.Tensor) else leaf)


def copied(batch: Any) -> Any:
    """For a second use. A tensor may take a worker's array as its own memory, and the user may change it there."""
    return _leaves(batch, lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf)


def _tensor(leaf: Any) -> Any:
    if not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in "biufc":
        return leaf
    if slots.is_lent(leaf) and paddle.get_device() == "cpu":  # no copy: the tensor's memory keeps the array alive
        return paddle.Tensor(leaf, paddle.CPUPlace(), False, True, None, True)
    return memory.from_array(leaf)


def to_device(batch: Any) -> Any:
    """Arrays become tensors, except for a static graph, whose Executor is fed with arrays."""
    return _leaves(batch, _tensor) if paddle.in_dynamic_mode() else batch
