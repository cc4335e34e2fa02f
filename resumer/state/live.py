"""All the live objects of a run, as named tensors and plain values."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import paddle
from paddle.nn import Layer
from paddle.optimizer.lr import LRScheduler

from resumer.checkpoint.fit import Difference, Expectation
from resumer.checkpoint.stored import Stored, StoredCheckpoint
from resumer.checkpoint.tensor_file import Blob
from resumer.config.edits import Edit
from resumer.errors import ConfigError
from resumer.state import gradients, memory, schedulers, tracked
from resumer.state.attributes import Attributes
from resumer.state.buffers import LooseBuffers
from resumer.state.layers import Layers
from resumer.state.optimizers import LiveOptimizer, Slots, is_optimizer, scheduler_of
from resumer.state.program import LiveProgram


def by_name(keyword: str, given: Any, belongs: Any, expected: str) -> dict[str, Any]:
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


class LiveObjects:
    """Sorts what the user hands over by kind, since each kind has its own way to be saved exactly."""

    def __init__(self, run: Path, model: Any, optimizer: Any, program: Any, track: Any) -> None:
        if model is not None and program is not None:
            raise ConfigError("give a model or a program, not both")
        if not isinstance(track, Mapping | None):
            raise ConfigError("track takes a dict, such as track={'scaler': scaler}")
        models = by_name("model", model, lambda value: isinstance(value, Layer), "a paddle.nn.Layer")
        optimizers = by_name("optimizer", optimizer, is_optimizer, "a Paddle optimizer")
        extra = by_name("track", track, _is_trackable, "a tensor, or have state_dict() and set_state_dict()")
        self.layers = Layers(models, {})
        known = [*models.values(), *(layer for _, layer in self.layers.sublayers()), *optimizers.values()]
        known += [*self.layers.tensors().values(), *map(scheduler_of, filter(is_optimizer, [*known, *extra.values()]))]
        extra = {name: value for name, value in extra.items() if not any(value is other for other in known)}
        if clash := extra.keys() & {*optimizers, *(name.split(".")[0] for name in self.layers.parameters())}:
            raise ConfigError(f"{clash.pop()!r} names both a tracked object and a part of the model or an optimizer")
        self.tracked_names = tuple(extra)
        self.program = None if program is None else LiveProgram(program)
        self.layers = Layers(models, {n: v for n, v in extra.items() if isinstance(v, Layer | paddle.Tensor)})
        self._buffers = LooseBuffers(self.layers)
        self._final_knobs: dict[str, Any] | None = None
        self.main_optimizers = tuple(optimizers)
        optimizers |= {name: value for name, value in extra.items() if is_optimizer(value)}
        parameters = self.layers.parameters()
        self.optimizers = {
            name: LiveOptimizer(name, value, parameters, run) for name, value in optimizers.items() if not self.program
        }
        self._knobs: dict[str, Attributes] = {"layers": flags} if (flags := self.layers.flags(run)) else {}
        for name, live in self.optimizers.items():
            self._knobs |= {_optimizer_prefix(name) + part: knobs for part, knobs in live.knobs.items()}
        self._knobs |= {
            f"{n}.": schedulers.attributes_of(v, run) for n, v in extra.items() if isinstance(v, LRScheduler)
        }
        special = (Layer, paddle.Tensor, LRScheduler)
        self._others = {name: v for name, v in extra.items() if not isinstance(v, special) and not is_optimizer(v)}

    @property
    def were_trained(self) -> bool:
        """Whether these very objects have been in this run before."""
        return any(knobs.were_trained for knobs in self._knobs.values())

    def unrepeatable(self) -> Iterator[str]:
        """What Paddle itself does not compute alike twice, stop or no stop."""
        sparse = {id(layer.weight) for _, layer in self.layers.sublayers() if getattr(layer, "_sparse", False) is True}
        for live in self.optimizers.values() if sparse else ():
            if (
                live.kind.startswith("Adam")
                and not getattr(live.optimizer, "_lazy_mode", True)
                and sparse & set(map(id, live.parameters))
            ):
                yield "Paddle's Adam does not repeat on a sparse Embedding; set lazy_mode: true, or sparse=False"

    def optimizer_kinds(self) -> dict[str, str]:
        return {"": self.program.optimizer_kind} if self.program else {n: o.kind for n, o in self.optimizers.items()}

    def expectation(self) -> Expectation:
        forms = {name: memory.form_of(tensor) for name, tensor in self.layers.tensors().items()}
        return Expectation(
            forms | (self.program.forms() if self.program else {}), self.optimizer_kinds(), self.tracked_names
        )

    def blobs(self, is_chief: bool) -> dict[str, Blob]:
        """The tensors that this rank saves, as `section/name`. The others save only what differs from the chief's."""
        if self.program:
            return self.program.blobs()
        parameters = {id(parameter) for parameter in self.layers.parameters().values()}
        tensors = self.layers.tensors() | self.layers.loose() if is_chief else self.layers.statistics()
        blobs = {name: memory.blob_of(tensor, id(tensor) in parameters) for name, tensor in tensors.items()}
        for name, live in self.optimizers.items():
            for parameter, slots in live.slots().items() if is_chief or live.is_sharded else ():
                blobs |= {f"{_slot_prefix(name)}{parameter}/{s}": memory.blob_of(t, True) for s, t in slots.items()}
        return blobs

    def tracked_values(self) -> dict[str, Any]:
        return {name: value.state_dict() for name, value in self._others.items()}

    def values(self) -> dict[str, Any]:
        zero, others = gradients.lingering(self.layers.parameters())
        return {
            "tracked": self.tracked_values(),
            "knobs": self._final_knobs or {name: knobs.state_dict() for name, knobs in self._knobs.items()},
            "as_built": self._buffers.as_built,
            "gradients": {"zero": zero, "others": dict(sorted(others.items()))},
        }

    def end_training(self) -> None:
        """What follows the loop, such as `model.eval()`, is no progress."""
        self._final_knobs = {name: knobs.state_dict() for name, knobs in self._knobs.items()}

    def edits(self, values: Mapping[str, Any]) -> list[Edit]:
        """The starting values that the code now builds differently."""
        saved = values["knobs"]
        found = [e for name in self._knobs if name in saved for e in self._knobs[name].edits(saved[name], name)]
        flags = [edit for edit in found if edit.key.startswith("layers")]
        found = [edit for edit in found if not edit.key.startswith("layers")]
        if any(edit.key.endswith(".frozen") for edit in flags):
            starts = (saved["layers"]["start"], self._knobs["layers"].start)
            counts = [sum(value is True for key, value in start.items() if key.endswith(".frozen")) for start in starts]
            found.append(Edit("tensors without gradients", *counts))
        return found + self._buffers.edits(values["as_built"])

    def restore(
        self, checkpoint: StoredCheckpoint, rank: int, values: Mapping[str, Any], fresh: Sequence[Difference]
    ) -> None:
        """Load a checkpoint that has passed the search."""
        stored = checkpoint.seen_by(rank)
        fresh_tensors = {difference.name for difference in fresh if difference.optimizer is None}
        fresh_optimizers = {difference.optimizer for difference in fresh}
        if self.program:
            self.program.restore(checkpoint, stored, fresh_tensors, slots="" not in fresh_optimizers)
        self.layers.restore(checkpoint, stored, fresh_tensors)
        if self.were_trained:  # so what they held on entering was not how they were built
            self._buffers.as_built = values["as_built"]
        self._buffers.restore(checkpoint, stored, values["as_built"], fresh_tensors)
        knobs = dict(self._knobs)
        for name, live in self.optimizers.items():
            live.attach({})  # free the old slots before reading the new
            if name in fresh_optimizers or name not in checkpoint.manifest.optimizers:
                knobs = {key: k for key, k in knobs.items() if k not in live.knobs.values()}
            else:
                live.attach(_read_slots(checkpoint, stored, live, fresh_tensors))
        for name, part in knobs.items():
            if name in values["knobs"]:
                part.restore(values["knobs"][name])
        self._restore_gradients(values["gradients"], fresh_tensors)
        self.restore_tracked(values["tracked"])

    def restore_tracked(self, saved: Mapping[str, Any]) -> None:
        for name in (name for name in self._others if name in saved):
            tracked.restore(self._others[name], saved[name])

    def _restore_gradients(self, saved: Mapping[str, Any], fresh: Collection[str]) -> None:
        parameters = self.layers.parameters()
        gradients.clear(parameters.values())
        for name in parameters.keys() & {*saved["zero"], *saved["others"]} - set(fresh):
            others = saved["others"]
            parameters[name].grad = others[name] if name in others else paddle.zeros_like(parameters[name])

    def leave(self) -> None:
        for knobs in self._knobs.values():
            knobs.leave()


def _optimizer_prefix(name: str) -> str:
    return f"optimizer.{name}." if name else "optimizer."


def _slot_prefix(name: str) -> str:
    return f"optimizer/{name}/" if name else "optimizer/"


def _read_slots(
    checkpoint: StoredCheckpoint, stored: Mapping[str, Stored], live: LiveOptimizer, fresh: Collection[str]
) -> Slots:
    slots: Slots = {}
    targets, prefix = [], _slot_prefix(live.name)
    for name, at in stored.items():
        parameter, _, slot = name.removeprefix(prefix).rpartition("/")
        if name.startswith(prefix) and parameter not in fresh and live.takes(parameter):
            tensor = slots.setdefault(parameter, {})[slot] = live.new_slot(slot, at.entry.dtype, at.entry.shape)
            targets.append((at, tensor))
    memory.fill(checkpoint, targets)
    return slots
