"""Fingerprints of values, and names for all that some objects hold."""

import reprlib
from collections import deque
from collections.abc import Container, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import paddle
import xxhash

from resumer.check.trace import Print
from resumer.checkpoint.tensor_file import Blob
from resumer.data.recipe import Arrays
from resumer.state import memory
from resumer.state.walk import atoms
from resumer.state.walk.digests import Digest
from resumer.state.walk.kinds import GENERATORS, OPAQUE, Kind, Stateful
from resumer.state.walk.paddle_kinds import FreeLayer, FreeOptimizer, ManagedLayer
from resumer.state.walk.scope import RECORD, WideScope

_COLLECTIONS = (list, tuple, deque, set, frozenset, dict)
# A dataset may be larger than memory, so large things are sampled.
_MOST_BYTES, _MOST_ITEMS = 2**28, 20_000
_MOST_NAMED, _DEEPEST = 32, 12


class _Sublayers(ManagedLayer):
    """A checkpoint's tensors are compared by themselves, and Paddle's own layers hold generated names."""

    def attributes(self, value: Any) -> dict[str, Any]:
        own = {} if type(value).__module__.startswith("paddle.") else super().attributes(value)
        return own | dict(value._sub_layers)


class _Everything(WideScope):
    """Also what an object's own `state_dict` leaves out."""

    def kind(self, value: Any) -> Kind:
        kind = super().kind(value)
        if isinstance(kind, FreeLayer | FreeOptimizer) or isinstance(value, paddle.optimizer.lr.LRScheduler):
            return _Sublayers() if isinstance(kind, FreeLayer) else OPAQUE
        return RECORD if isinstance(kind, Stateful) or type(value) is Arrays else kind


_SCOPE = _Everything()


def _digest(value: Any) -> str:
    return Digest(value, _SCOPE, _MOST_ITEMS, _MOST_BYTES).text


def fingerprint(value: Any) -> Print:
    return Print(_digest(value), _shown(value), isinstance(value, GENERATORS))


def of_blob(blob: Blob) -> Print:
    checksum = xxhash.xxh3_64_hexdigest(blob.read().data)
    return Print(checksum + str(blob.shape), f"{blob.dtype} {list(blob.shape)}, checksum {checksum[:6]}")


def _shown(value: Any) -> str:
    if isinstance(value, GENERATORS):
        return f"{type(value).__name__} in state {_digest(value)[:6]}"
    if blob := memory.blob_if_tensor(value):
        if blob.size > 8:
            return of_blob(blob).shown
        value = value.numpy()
    if isinstance(value, np.ndarray | np.generic):
        if value.size <= 2:
            return reprlib.repr(value.tolist())
        return f"{value.dtype} {list(value.shape)}, checksum {_digest(value)[-6:]}"
    if isinstance(value, _COLLECTIONS):
        head = list(islice(value, 4))
        if isinstance(value, dict) or not all(map(atoms.is_atom, head)):
            return f"{type(value).__name__} of {len(value):,}"
        return "[" + ", ".join(map(_shown, head)) + (f", ... {len(value):,} in all]" if len(value) > 4 else "]")
    return reprlib.repr(value) if atoms.is_atom(value) else f"a {type(value).__name__}"


def _members(name: str, value: Any) -> dict[str, Any]:
    """The parts of a value that deserve names of their own; none if it is best taken as one."""
    kind = _SCOPE.kind(value)
    if atoms.is_atom(value) or kind.has_content:
        return {}
    if not isinstance(value, _COLLECTIONS):
        return {f"{name}.{key}": item for key, item in kind.attributes(value).items()}
    if len(value) > _MOST_NAMED or not kind.is_ordered:
        return {}
    if isinstance(value, dict):
        named = all(isinstance(key, str) for key in value)
        return {f"{name}[{key!r}]": item for key, item in value.items() if named}
    is_data = all(atoms.is_atom(item) or isinstance(item, (*_COLLECTIONS, np.ndarray, paddle.Tensor)) for item in value)
    return {} if is_data and not kind.is_fixed else {f"{name}[{index}]": item for index, item in enumerate(value)}


def walk(roots: Mapping[str, Any], skipping: Container[int] = ()) -> Iterator[tuple[str, Print]]:
    """Everything that the roots hold, each object under the shortest name that leads to it. `skipping` has ids."""
    queue, seen = deque((name, value, 0) for name, value in roots.items()), dict[int, Any]()
    while queue:
        name, value, depth = queue.popleft()
        is_closed = not atoms.is_atom(value) and type(_SCOPE.kind(value)) is Kind
        if id(value) in seen or id(value) in skipping or is_closed:
            continue
        members = _members(name, value) if depth < _DEEPEST else {}
        if members or isinstance(value, GENERATORS):
            seen[id(value)] = value
        queue += ((member, item, depth + 1) for member, item in members.items())
        is_empty = callable(value) or (isinstance(value, dict) and not value)  # its keys are named as they come
        if not members and not is_empty:
            yield name, fingerprint(value)
