"""The tensors and flags of models, under their structural names."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import paddle
from paddle.nn import Layer

from resumer.checkpoints.checkpoint import Stored, StoredCheckpoint
from resumer.state import memory
from resumer.state.knobs import Knobs


def unwrapped(layer: Layer) -> Layer:
    """The user's own layer inside a `DataParallel` or one of fleet's wrappers."""
    while type(layer).__module__.startswith("paddle.distributed") and hasattr(layer, "_layers"):
        layer = layer._layers
    return layer


class Layers:
    """Models and tracked layers as one tree. A run's only model has no name; any other's name starts its keys."""

    def __init__(self, models: Mapping[str, Layer], tracked: Mapping[str, Layer | paddle.Tensor]) -> None:
        self.are_wrapped = any(unwrapped(model) is not model for model in models.values())
        self.models = {name: unwrapped(model) for name, model in models.items()}
        self._roots = {f"model/{name}." if name else "model/": model for name, model in self.models.items()}
        self._roots |= {f"tracked/{name}.": unwrapped(v) for name, v in tracked.items() if isinstance(v, Layer)}
        self._bare = {f"tracked/{name}": value for name, value in tracked.items() if not isinstance(value, Layer)}

    def tensors(self) -> dict[str, paddle.Tensor]:
        """What `state_dict()` holds, as `model/head.weight`. Asked anew each time, as a forward may rebind buffers."""
        named = {root + key: value for root, layer in self._roots.items() for key, value in layer.state_dict().items()}
        return named | self._bare

    def loose(self) -> dict[str, paddle.Tensor]:
        """Buffers outside `state_dict()`, which is where a plain `self.x = tensor` goes."""
        return {
            path + key: buffer
            for path, layer in self.sublayers()
            for key, buffer in layer._buffers.items()
            if key in layer._non_persistable_buffer_names_set and memory.blob_if_tensor(buffer)
        }

    def sublayers(self) -> Iterator[tuple[str, Layer]]:
        """Every layer with the prefix of its tensors' names, such as `model/head.`."""
        for root, top in self._roots.items():
            for path, layer in top.named_sublayers(include_self=True):
                yield root + path + "." * bool(path), layer

    def parameters(self) -> dict[str, paddle.Tensor]:
        """Each parameter once, as `head.weight`. A tied one goes by its first name in the alphabet, not in the code."""
        tensors = {n: t for n, t in self.tensors().items() if isinstance(t, paddle.base.framework.EagerParamBase)}
        tensors |= self._bare
        first = {id(tensors[name]): name for name in sorted(tensors, reverse=True)}
        return {name.partition("/")[2]: tensor for name, tensor in tensors.items() if first[id(tensor)] == name}

    def matching(self, pattern: str) -> list[paddle.Tensor]:
        """The parameters that have a name which matches."""
        known = {id(parameter) for parameter in self.parameters().values()}
        found = {id(t): t for n, t in self.tensors().items() if fnmatchcase(n.partition("/")[2], pattern)}
        return [tensor for key, tensor in found.items() if key in known]

    def statistics(self) -> dict[str, paddle.Tensor]:
        """What a forward pass may change, and what so differs by rank: buffers, and batch norm's running values."""
        return {name: tensor for name, tensor in self.tensors().items() if is_statistic(name, tensor)} | self.loose()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode, after which each layer is in the mode that it was in."""
        modes = [(layer, layer.training) for _, layer in self.sublayers()]
        for root in self._roots.values():
            root.eval()
        try:
            yield
        finally:
            for root in self._roots.values():
                root.train()  # also sets a flag of the process, which functional dropout reads
            for layer, training in modes:
                layer.training = training

    def keep_statistics(self) -> Callable[[], None]:
        """Gives the call that undoes what forward passes do to them, be it in place or by binding another tensor."""
        bound = [(layer, dict(layer._buffers)) for _, layer in self.sublayers()]
        put_back_values = memory.keep(self.statistics().values())

        def put_back() -> None:
            put_back_values()
            for layer, buffers in bound:
                for key in layer._buffers:
                    layer._buffers[key] = buffers.get(key)

        return put_back

    def freeze(self, parameters: Collection[paddle.Tensor]) -> None:
        frozen = {id(parameter) for parameter in parameters}
        for parameter in parameters:
            parameter.stop_gradient = True
        for _, layer in self.sublayers():
            if id(getattr(layer, "_mean", None)) in frozen:
                layer._use_global_stats = True

    def flags(self, run: Path) -> Knobs | None:
        """Which parameters are frozen and which layers are in eval mode."""
        parameters, layers = self.parameters(), {path.partition("/")[2]: layer for path, layer in self.sublayers()}
        knobs = {f"{name}.frozen": (p, "stop_gradient") for name, p in parameters.items()}
        knobs |= {f"{path}training": (layer, "training") for path, layer in layers.items()}
        knobs |= {f"{p}use_global_stats": (v, "_use_global_stats") for p, v in layers.items() if hasattr(v, "_mean")}

        def read() -> dict[str, Any]:
            return {key: getattr(*place, None) for key, place in knobs.items()}

        def write(key: str, value: Any) -> None:
            if key in knobs and getattr(*knobs[key], None) != value:
                setattr(*knobs[key], value)

        return Knobs(next(iter(self._roots.values())), run, read, write) if self._roots else None

    def restore(self, checkpoint: StoredCheckpoint, stored: Mapping[str, Stored], fresh: Collection[str]) -> None:
        """Fill all tensors that the checkpoint has, except those named in `fresh`."""
        live = self.tensors() | self.loose()
        fitting = {name for name, t in live.items() if name in stored and stored[name].entry[:2] == memory.form_of(t)}
        wanted = {name for name in fitting if name.partition("/")[2] not in fresh}
        loose, owners = set(checkpoint.manifest.loose) & stored.keys(), dict(self.sublayers())
        shared = _ids_seen_twice(live.values())
        for name in loose:
            path = name[: max(name.rfind("."), name.find("/")) + 1]
            renewed = any(other.startswith(path.partition("/")[2]) for other in fresh)
            # Rebind what the forward pass creates or resizes, and what only began as another tensor's alias.
            if path in owners and (id(live[name]) in shared if name in fitting else not renewed):
                setattr(owners[path], name.removeprefix(path), memory.load(checkpoint, stored[name]))
                wanted.discard(name)
        memory.fill(checkpoint, [(stored[name], tensor) for name, tensor in live.items() if name in wanted])


def is_statistic(name: str, tensor: paddle.Tensor) -> bool:
    """Paddle keeps batch norm's running values as parameters without gradients, just as it does frozen weights."""
    if not isinstance(tensor, paddle.base.framework.EagerParamBase):
        return tensor.stop_gradient
    return tensor.stop_gradient and not name.endswith(("weight", "bias"))


def _ids_seen_twice(tensors: Collection[paddle.Tensor]) -> set[int]:
    seen: set[int] = set()
    return {id(tensor) for tensor in tensors if id(tensor) in seen or seen.add(id(tensor))}  # type: ignore[func-returns-value]
