"""Reading a file without names: name the model as fluid would have, and see whether the records then line up."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from resumer.importing.foreign import ForeignCheckpoint
from resumer.importing.matching.alignment import Reading
from resumer.importing.matching.layers import ModelLayer, Target, model_layers
from resumer.importing.matching.record_order import Variable, name_records, possible_builds

_PREFIXES = {
    "batchnorm": "batch_norm",
    "conv1d": "conv1d",
    "conv2d": "conv2d",
    "conv2dtranspose": "conv2d_transpose",
    "conv3d": "conv3d",
    "embedding": "embedding",
    "groupnorm": "group_norm",
    "instancenorm": "instance_norm",
    "layernorm": "layer_norm",
}
_LINEAR_PREFIXES = ("fc", "linear")

# Numbering goes on from one build of a network to the next, even in a new program, and `fc_10` sorts before `fc_9`.
_EARLIER_BUILDS = range(10)


@dataclass(frozen=True)
class Naming:
    """One account of all the records in a file, and the copy of the network in it that is to be loaded."""

    generated_names: dict[str, str]
    reading: Reading


def namings(source: ForeignCheckpoint, targets: Sequence[Target], skipped: set[str]) -> list[Naming]:
    """The different ways in which the file could have been saved from this model.

    If there is none, one that differs only in the last or first layer, so that the refusal can show that layer.
    """
    layers = model_layers(targets)
    kept = [layer for layer in layers if any(target.name not in skipped for target in layer.targets.values())]
    found = list(_namings(source, layers, skipped))
    if kept != layers:
        found += _namings(source, kept, skipped)
    distinct: dict[frozenset, Naming] = {}
    for naming in found:
        loaded = {name: saved for name, saved in naming.reading.items() if name not in skipped}
        distinct.setdefault(frozenset(loaded.items()), Naming(naming.generated_names, loaded))
    if distinct:
        return list(distinct.values())
    for layer in layers[-1:] + layers[:1]:
        if nearest := next(_namings(source, layers, skipped | {t.name for t in layer.targets.values()}), None):
            return [nearest]
    return []


def _namings(source: ForeignCheckpoint, layers: list[ModelLayer], any_shape: set[str]) -> Iterator[Naming]:
    records = list(source.tensors.values())
    stored = [target for layer in layers for target in layer.targets.values() if not target.alias_of]
    for count, optimizers in possible_builds(len(records), len(stored), sum(target.trainable for target in stored)):
        for earlier, linear in product(_EARLIER_BUILDS, _LINEAR_PREFIXES):
            copies = [_generate_names(layers, earlier + copy, linear) for copy in range(count)]
            variables = [
                Variable(
                    name, None if target.name in any_shape else target.shape, target.trainable and age < optimizers
                )
                for age, copy in enumerate(reversed(copies))
                for name, target in copy.items()
            ]
            for names in name_records(records, variables, optimizers):
                placeholders = dict(zip(names, source.tensors, strict=True))
                table = dict(zip(source.tensors, names, strict=True))
                for copy in copies:
                    yield Naming(table, {target.name: placeholders[name] for name, target in copy.items()})


def _generate_names(layers: list[ModelLayer], build: int, linear: str) -> dict[str, Target]:
    """The names that the network's tensors get when it is built for the `build`th time."""
    known = _PREFIXES | {"linear": linear}
    prefixes = [
        next((known[family] for family in layer.families if family in known), (*layer.families, "")[0])
        for layer in layers
    ]
    numbers = Counter({prefix: build * count for prefix, count in Counter(prefixes).items()})
    names: dict[str, Target] = {}
    for prefix, layer in zip(prefixes, layers, strict=True):
        names |= {f"{prefix}_{numbers[prefix]}.{role}": t for role, t in layer.targets.items() if not t.alias_of}
        numbers[prefix] += 1
    return names
