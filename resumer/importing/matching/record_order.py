"""Naming the records of a combined fluid file. All it keeps of the names is that they were sorted."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from resumer.importing.matching.inventory import DECAY_COUNTER

_LAYOUTS = (
    (),
    ("velocity",),
    ("moment",),
    ("_avg_squared_grad", "_avg_squared_update"),
    ("beta1_pow_acc", "inf_norm", "moment"),
    ("mean_grad", "mean_square", "momentum"),
    ("beta1_pow_acc", "beta2_pow_acc", "moment1", "moment2"),
)
"""The slots that follow each trained parameter, for each of fluid's optimizers."""

_MAX_COPIES = 20


@dataclass(frozen=True)
class Variable:
    """A tensor of the network that the file should hold."""

    name: str
    shape: tuple[int, ...] | None
    """None if any will do."""
    trained: bool


def possible_builds(records: int, variables: int, trained: int) -> list[tuple[int, int]]:
    """How many copies of a network could make up that many records, and how many of them have an optimizer.

    That is all of them, or only the last: in a notebook the optimizer may have a cell of its own.
    """
    return [
        (copies, optimizers)
        for copies in range(1, _MAX_COPIES + 1)
        for optimizers in sorted({copies, 1})
        if any(
            0 <= records - copies * variables - optimizers * trained * len(layout) <= optimizers + 1
            for layout in _LAYOUTS
        )
    ]


def name_records(
    records: Sequence[np.ndarray], variables: Sequence[Variable], optimizers: int = 1
) -> list[tuple[str, ...]]:
    """Every way to name all `records` as `variables` and the state of their optimizers."""
    counters = [DECAY_COUNTER] if records[0].shape == (1,) and records[0].dtype == np.int64 else []
    trained = [variable.name for variable in variables if variable.trained]
    namings = []
    for layout in _LAYOUTS:
        # A constant learning rate is stored as well, a scheduled one is not.
        rate_count = len(records) - len(counters) - len(variables) - len(trained) * len(layout)
        if rate_count not in (0, 1, optimizers):
            continue
        rates = [f"learning_rate_{index}" for index in range(rate_count)]
        slots = {f"{owner}_{slot}_0": (owner, slot) for owner in trained for slot in layout}
        names = sorted({*counters, *rates, *slots, *(variable.name for variable in variables)})
        named = dict(zip(names, records, strict=False))
        if (
            len(names) == len(records)
            and all(variable.shape in (None, named[variable.name].shape) for variable in variables)
            and all(named[rate].size == 1 for rate in rates)
            and all(_is_slot(named[name], slot, named[owner]) for name, (owner, slot) in slots.items())
            and _signs_agree(layout, [named[name] for name in slots])
        ):
            namings.append(tuple(names))
    return namings


def _is_slot(record: np.ndarray, slot: str, parameter: np.ndarray) -> bool:
    return record.shape == ((1,) if slot.endswith("_pow_acc") else parameter.shape)


def _signs_agree(layout: tuple[str, ...], slots: list[np.ndarray]) -> bool:
    """Shapes cannot tell Momentum from Adagrad, but Adagrad's one slot is a sum of squares."""
    if len(layout) != 1:
        return True
    squares = not any((slot < 0).any() for slot in slots) and any(slot.any() for slot in slots)
    return squares == (layout == ("moment",))
