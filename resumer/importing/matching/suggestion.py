"""A guess at the `init.rename` for a file whose names are not the model's. It is only ever printed, never applied."""

import glob
from collections import Counter
from collections.abc import Sequence

from resumer.importing.foreign import ForeignCheckpoint
from resumer.importing.matching.conversion import misfit
from resumer.importing.matching.inventory import take_inventory
from resumer.importing.matching.target import Target


def suggest_renames(source: ForeignCheckpoint, missing: Sequence[Target], unused: list[str]) -> dict[str, str]:
    """Patterns that would fill `missing` from `unused`; empty if nothing suggests itself."""
    weights = take_inventory(source).weights
    names = {target.name for target in missing}
    for (old, new), count in _prefix_changes(names, unused).most_common(1):
        # The change must not carry off tensors that have found their place.
        if 2 * count > len(names) and {name for name in weights if name.startswith(old)} <= set(unused):
            return {f"{glob.escape(old)}*": f"{new}*"}
    return _as_patterns(_pairs_by_shape(source, missing, unused), weights)


def _prefix_changes(names: set[str], unused: list[str]) -> Counter[tuple[str, str]]:
    """How many names each added or dropped prefix would bring together."""
    saved = set(unused)
    changes = Counter((prefix, "") for name in unused for prefix, rest in _splits(name) if rest in names)
    return changes + Counter(("", prefix) for name in sorted(names) for prefix, rest in _splits(name) if rest in saved)


def _pairs_by_shape(source: ForeignCheckpoint, missing: Sequence[Target], unused: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for target in missing:
        fitting = [name for name in unused if name not in pairs and not misfit(source, name, target)]
        alike = [name for name in fitting if name.rpartition(".")[2] == target.name.rpartition(".")[2]]
        # Names of another style may have been sorted, so their order is no evidence.
        if alike or len(fitting) == 1:
            pairs[(alike or fitting)[0]] = target.name
    return pairs


def _as_patterns(pairs: dict[str, str], weights: list[str]) -> dict[str, str]:
    """`pairs` by the widest patterns that move nothing else."""
    patterns, covered = {}, set()
    for saved, name in pairs.items():
        if saved in covered:
            continue
        for old, rest in _splits(saved):
            new = name.removesuffix(rest)
            moved = [other for other in weights if other.startswith(old)]
            if all(pairs.get(other) == new + other.removeprefix(old) for other in moved):
                patterns[f"{glob.escape(old)}*"] = f"{new}*"
                covered.update(moved)
                break
        else:
            patterns[glob.escape(saved)] = name
    return patterns


def _splits(name: str) -> list[tuple[str, str]]:
    return [(name[: index + 1], name[index + 1 :]) for index, letter in enumerate(name) if letter in "./"]
