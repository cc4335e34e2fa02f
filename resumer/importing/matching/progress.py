"""How many steps lie behind a checkpoint that does not say so outright."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from resumer.importing.foreign import ForeignCheckpoint
from resumer.importing.matching.inventory import take_inventory

DECAY_COUNTER = "@LR_DECAY_COUNTER@"

_USUAL_BETA1 = (0.9, 0.5)
_USUAL_BETA2 = (0.999, 0.99, 0.98, 0.95)
_UNDERFLOW = 1e-36


def with_step(source: ForeignCheckpoint, weights: Collection[str] | None = None) -> ForeignCheckpoint:
    """`source` with its step filled in from the best evidence it has, among the slots of `weights` if given."""
    if source.step is not None:
        return source
    inventory = take_inventory(source)
    for name in inventory.counters:
        array = source.tensors[name]
        if array.size == 1 and array.dtype.kind in "iu" and array.item() >= 0:
            if name.rpartition("/")[2] == "global_step":
                return replace(source, step=array.item())
            if source.generated_name(name) == DECAY_COUNTER:  # the index of the last step taken
                return replace(source, step=array.item() + 1)

    slots = [held for owner, held in inventory.slots.items() if weights is None or owner in weights]
    powers = [_powers(source, held) for held in slots]
    # A layer that was frozen for a while has counted fewer steps than the run.
    if steps := [step for pair in powers if pair and (step := _steps_from_powers(*pair)) is not None]:
        note = "the step is worked out from Adam's beta powers"
        return replace(source, step=max(steps), notes=(*source.notes, note))
    if source.schedule_position is not None:
        note = "the step is the schedule's position, which is too low if the schedule was stepped once an epoch"
        return replace(source, step=source.schedule_position, notes=(*source.notes, note))
    return source


def _powers(source: ForeignCheckpoint, slots: dict[str, str]) -> tuple[float, float] | None:
    arrays = [source.tensors[slots[slot]] for slot in ("beta1_pow_acc", "beta2_pow_acc") if slot in slots]
    values = [array.item() for array in arrays if array.size == 1 and array.dtype.kind == "f"]
    return (values[0], values[1]) if len(values) == 2 else None


def _steps_from_powers(first: float, second: float) -> int | None:
    """Each is beta ** (steps + 1). No file has the betas, so usual ones are tried, and both must tell the same."""
    if first < _UNDERFLOW:  # after some 800 steps; then only the default beta2 is believed
        exponents = {_exponent(second, _USUAL_BETA2[0])}
    else:
        exponents = {_exponent(first, beta) for beta in _USUAL_BETA1}
        exponents &= {_exponent(second, beta) for beta in _USUAL_BETA2}
    return next((exponent - 1 for exponent in exponents if exponent), None)


def _exponent(power: float, beta: float) -> int | None:
    if not _UNDERFLOW < power < 1:
        return None
    exponent = math.log(power) / math.log(np.float32(beta))
    return round(exponent) if abs(exponent - round(exponent)) < 0.05 else None
