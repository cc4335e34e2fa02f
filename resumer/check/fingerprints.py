"""Fingerprints of any Python value, and a walk through all that an object holds."""

import logging
import random
import reprlib
from collections import deque
from collections.abc import Iterator, Mapping
from enum import Enum
from itertools import count, islice
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import paddle
import xxhash
from paddle.nn import Layer

from resumer.check.trace import Print
from resumer.checkpoint.tensor_file import Blob
from resumer.data.recipe import Arrays
from resumer.state import memory

_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic, PurePath, Enum, range, count)
_COLLECTIONS = (list, tuple, deque, set, frozenset, dict)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_CODE = (type, ModuleType, FunctionType, BuiltinFunctionType, MethodType, logging.Logger)
_MACHINERY = ("resumer.", "paddle.optimizer", "paddle.jit", "paddle.base", "threading", "tensorboardX")
_LAYER_INTERNALS = frozenset(vars(Layer()))

# A dataset may be larger than memory, so large things are sampled.
_MOST_BYTES, _MOST_ITEMS = 2**28, 20_000
_MOST_NAMED, _DEEPEST = 32, 12


def digest(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def fingerprint(value: Any) -> Print:
    return Print(_digest(value, _MOST_ITEMS), _shown(value), isinstance(value, _GENERATORS))


def of_blob(blob: Blob) -> Print:
    checksum = digest(blob.read())
    return Print(checksum + str(blob.shape), f"{blob.dtype} {list(blob.shape)}, checksum {checksum[:6]}")


def _digest(value: Any, budget: int, depth: int = 0) -> str:
    if isinstance(value, _PLAIN):
        return digest(value if isinstance(value, bytes) else ascii(value).encode())
    if blob := memory.blob_if_tensor(value):
        return of_blob(blob).digest
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        taken = value if value.nbytes <= _MOST_BYTES else value.flat[:: value.size // _MOST_ITEMS]
        return digest(taken.tobytes()) + str(value.shape)
    if not budget or depth > _DEEPEST:
        return type(value).__name__
    parts = _parts(value)
    sample = list(islice(parts, 0, None, len(parts) // budget + 1))
    digests = [_digest(part, max(budget // (len(sample) + 1), min(budget // 2, 8)), depth + 1) for part in sample]
    return digest(repr((len(parts), sorted(digests) if isinstance(value, set | frozenset) else digests)).encode())


def _parts(value: Any) -> Any:
    if isinstance(value, np.random.Generator):
        return [repr(value.bit_generator.state)]
    if isinstance(value, np.random.RandomState):
        state: Any = value.get_state(legacy=False)
        return [repr(state)]
    if isinstance(value, random.Random):
        return [] if isinstance(value, random.SystemRandom) else [repr(value.getstate())]
    if isinstance(value, np.ndarray):
        return value.ravel()
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    return (
        value.items()
        if isinstance(value, dict)
        else value
        if isinstance(value, _COLLECTIONS)
        else _attributes(value).items()
    )


def _shown(value: Any) -> str:
    if isinstance(value, _GENERATORS):
        return f"{type(value).__name__} in state {_digest(value, 1)[:6]}"
    if blob := memory.blob_if_tensor(value):
        if blob.size > 8:
            return of_blob(blob).shown
        value = value.numpy()
    if isinstance(value, np.ndarray | np.generic):
        if value.size <= 2:
            return reprlib.repr(value.tolist())
        return f"{value.dtype} {list(value.shape)}, checksum {_digest(value, _MOST_ITEMS)[:6]}"
    if isinstance(value, _COLLECTIONS):
        head = list(islice(value, 4))
        if isinstance(value, dict) or not all(isinstance(item, _PLAIN) for item in head):
            return f"{type(value).__name__} of {len(value):,}"
        return "[" + ", ".join(map(_shown, head)) + (f", ... {len(value):,} in all]" if len(value) > 4 else "]")
    return reprlib.repr(value) if isinstance(value, _PLAIN) else f"a {type(value).__name__}"


def _is_opaque(value: Any) -> bool:
    is_machinery = str(type(value).__module__).startswith(_MACHINERY) and not isinstance(value, Arrays | paddle.Tensor)
    return is_machinery or isinstance(value, _CODE)


def _attributes(value: Any) -> dict[str, Any]:
    """Read without running any of the object's code."""
    if _is_opaque(value):
        return {}
    try:
        own = dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        own = {}
    if not isinstance(value, Layer):
        return own
    is_paddles = type(value).__module__.startswith("paddle.")  # whose attributes hold generated names
    return {name: item for name, item in own.items() if not is_paddles and name not in _LAYER_INTERNALS} | dict(
        value.named_children()
    )


def _members(name: str, value: Any) -> dict[str, Any]:
    """The parts of a value that deserve names of their own; none if it is best taken as one."""
    if isinstance(value, (*_PLAIN, *_GENERATORS, np.ndarray, paddle.Tensor)):
        return {}
    if not isinstance(value, _COLLECTIONS):
        return {f"{name}.{key}": item for key, item in _attributes(value).items()}
    if len(value) > _MOST_NAMED or isinstance(value, set | frozenset):
        return {}
    if isinstance(value, dict):
        named = all(isinstance(key, str) for key in value)
        return {f"{name}[{key!r}]": item for key, item in value.items() if named}
    is_a_record = isinstance(value, tuple) and not all(isinstance(item, _PLAIN) for item in value)
    holds_objects = any(not isinstance(item, (*_PLAIN, *_COLLECTIONS, np.ndarray, paddle.Tensor)) for item in value)
    return {f"{name}[{index}]": item for index, item in enumerate(value) if is_a_record or holds_objects}


def walk(roots: Mapping[str, Any], skipping: tuple[Any, ...] = ()) -> Iterator[tuple[str, Print]]:
    """Everything that the roots hold, each object under the shortest name that leads to it."""
    queue = deque((name, value, 0) for name, value in roots.items())
    seen = {id(value): value for value in skipping}
    while queue:
        name, value, depth = queue.popleft()
        if id(value) in seen or _is_opaque(value):
            continue
        members = _members(name, value) if depth < _DEEPEST else {}
        if members or isinstance(value, _GENERATORS):
            seen[id(value)] = value
        queue += ((member, item, depth + 1) for member, item in members.items())
        if not members and not (isinstance(value, dict) and not value):  # its keys are named as they come
            yield name, fingerprint(value)
