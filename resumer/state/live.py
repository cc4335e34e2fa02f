"""The live objects of a run, sorted by kind, since each kind has its own way to be saved exactly."""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import paddle
from paddle.nn import Layer
from paddle.optimizer.lr import LRScheduler

from resumer.checkpoint.manifest import ITEM_SIZES
from resumer.errors import ConfigError
from resumer.state import schedulers, tracked
from resumer.state.layers import Layers
from resumer.state.model import Flags, Gradients, Weights
from resumer.state.optimizers import LiveOptimizer, Optimizers, is_optimizer, scheduler_of
from resumer.state.part import Parts
from resumer.state.program import LiveProgram


def by_name(keyword: str, given: Any, belongs: Callable[[Any], bool], expected: str) -> dict[str, Any]:
    """One object, or a dict of them, as a dict. The only one has the name ""."""
    named = dict(given) if isinstance(given, Mapping) else {} if given is None else {"": given}
    for name, value in named.items():
        if isinstance(given, Mapping) and not (isinstance(name, str) and name and not set(name) & set("./")):
            raise ConfigError(f"{keyword}: {name!r} cannot be a name; use text without '.' or '/'")
        if not belongs(value):
            raise ConfigError(f"{keyword} {name}".rstrip() + f" must be {expected}, not {type(value).__name__}")
    return named


def _is_trackable(value: object) -> bool:
    return isinstance(value, paddle.Tensor) or tracked.has_state(value)


def _beyond(models: Mapping[str, Layer], optimizers: Mapping[str, Any], track: Any) -> dict[str, Any]:
    """The tracked objects that are not saved anyway, as part of a model or an optimizer."""
    if not isinstance(track, Mapping | None):
        raise ConfigError("track takes a dict, such as track={'scaler': scaler}")
    extra = by_name("track", track, _is_trackable, "a tensor, or have state_dict() and set_state_dict()")
    layers = Layers(models, {})
    known = [*models.values(), *(layer for _, layer in layers.sublayers()), *optimizers.values()]
    known += [*layers.tensors().values(), *map(scheduler_of, filter(is_optimizer, [*known, *extra.values()]))]
    extra = {name: value for name, value in extra.items() if not any(value is other for other in known)}
    if clash := extra.keys() & {*optimizers, *(name.split(".")[0] for name in layers.parameters())}:
        raise ConfigError(f"{clash.pop()!r} names both a tracked object and a part of the model or an optimizer")
    return extra


class LiveObjects:
    """Takes what a front end was given. `run` is the run folder, by which objects that it trained are known again."""

    def __init__(
        self,
        run: Path,
        model: Any = None,
        optimizer: Any = None,
        program: Any = None,
        track: Any = None,
        state: dict[Any, Any] | None = None,
    ) -> None:
        if model is not None and program is not None:
            raise ConfigError("give a model or a program, not both")
        models = by_name("model", model, lambda value: isinstance(value, Layer), "a paddle.nn.Layer")
        optimizers = by_name("optimizer", optimizer, is_optimizer, "a Paddle optimizer")
        extra = _beyond(models, optimizers, track)
        self.tracked_names, self.main_optimizers = tuple(extra), tuple(optimizers)
        self.program = None if program is None else LiveProgram(program, self.tracked_names)
        self.layers = Layers(models, {n: v for n, v in extra.items() if isinstance(v, Layer | paddle.Tensor)})
        optimizers |= {name: value for name, value in extra.items() if is_optimizer(value)}
        parameters = self.layers.parameters()
        self.optimizers = {
            name: LiveOptimizer(name, value, parameters, run) for name, value in optimizers.items() if not self.program
        }
        stepped = {n: schedulers.attributes_of(v, run) for n, v in extra.items() if isinstance(v, LRScheduler)}
        special = (Layer, paddle.Tensor, LRScheduler)
        others = {name: v for name, v in extra.items() if not isinstance(v, special) and not is_optimizer(v)}
        self.user = tracked.UserValues({} if state is None else state, others, stepped, self.tracked_names)
        self._flags = self.layers.flags(run)
        of_optimizers = [part for live in self.optimizers.values() for part in live.attributes.values()]
        self._attributes = [*filter(None, [self._flags]), *of_optimizers, *stepped.values()]

    def parts(self, is_chief: bool) -> Parts:
        """Call it once, before training: it notes how the objects were built."""
        weights = Weights(self.layers, self.tracked_names, is_chief, self.were_trained)
        optimizers = Optimizers(self.optimizers, self.tracked_names, is_chief)
        trained = self.program or Parts(weights, optimizers)
        return Parts(trained, Flags(self._flags) if self._flags else None, Gradients(self.layers), self.user)

    @property
    def were_trained(self) -> bool:
        """Whether these very objects have been in this run before."""
        return any(attributes.were_trained for attributes in self._attributes)

    def forms(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The type and shape of each weight."""
        return self.program.forms() if self.program else self.layers.forms()

    def least_bytes(self) -> int:
        """How large a checkpoint will be, at the least."""
        weights = sum(math.prod(shape) * ITEM_SIZES[dtype] for dtype, shape in self.forms().values())
        return weights + sum(optimizer.least_slot_bytes for optimizer in self.optimizers.values())

    def unrepeatable(self) -> Iterator[str]:
        """What Paddle itself does not compute alike twice, stop or no stop."""
        sparse = {id(layer.weight) for _, layer in self.layers.sublayers() if getattr(layer, "_sparse", False) is True}
        if sparse and not all(optimizer.repeats_on(sparse) for optimizer in self.optimizers.values()):
            yield "Paddle's Adam does not repeat on a sparse Embedding; set lazy_mode: true, or sparse=False"

    def end_training(self) -> None:
        for attributes in self._attributes:
            attributes.end_training()

    def leave(self) -> None:
        for attributes in self._attributes:
            attributes.leave()
