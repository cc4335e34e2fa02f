"""What a file holds: its weights, optimizer slots and counters, told by their names, and the step that they show."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from resumer.importing.foreign import ForeignCheckpoint

MASTER = "master"

SLOTS_OF_OPTIMIZER = {
    "SGD": set(),
    "Momentum": {"velocity"},
    "Adagrad": {"moment"},
    "Adadelta": {"_avg_squared_grad", "_avg_squared_update"},
    "Adam": {"moment1", "moment2", "beta1_pow_acc", "beta2_pow_acc"},
    "AdamW": {"moment1", "moment2", "beta1_pow_acc", "beta2_pow_acc"},
    "Lamb": {"moment1", "moment2", "beta1_pow_acc", "beta2_pow_acc"},
    "Adamax": {"moment", "inf_norm", "beta1_pow_acc"},
    "NAdam": {"moment1", "moment2", "momentum_decay_pow", "beta2_pow", "mu_product"},
    "RAdam": {"moment1", "moment2", "beta1_pow", "beta2_pow", "rho"},
    "RMSProp": {"momentum", "mean_square"},
    "Rprop": {"prevs", "learning_rates"},
    "ASGD": {"d", "y", "m"},
}
OPTIONAL_SLOTS = {MASTER, "moment2_max", "mean_grad"}
"""Kept only under some settings: mixed precision, AMSGrad, centred RMSProp."""

_SLOT_NAMES = "|".join(sorted(OPTIONAL_SLOTS.union(*SLOTS_OF_OPTIMIZER.values())))
_PADDLE_SLOT = re.compile(rf"(?P<owner>.+?)(_fp32_master_\d+)?_(fp32_)?(?P<slot>{_SLOT_NAMES})_\d+")
_PADDLE_PARAMETER = re.compile(r".+\.[wb]_\d+")
_TENSORFLOW_SLOTS = {
    "Adam": "moment1",
    "Adam_1": "moment2",
    "Momentum": "velocity",
    "Adagrad": "moment",
    "Adadelta": "_avg_squared_grad",
    "Adadelta_1": "_avg_squared_update",
    "RMSProp": "mean_square",
    "RMSProp_1": "momentum",
}
_CENTRED_RMSPROP_SLOTS = {"RMSProp_1": "mean_grad", "RMSProp_2": "momentum"}
_TENSORFLOW_POWER = re.compile(r"(.*/)?(?P<beta>beta[12])_power(_\d+)?")
_BATCH_COUNT = r"(.*\.)?num_batches_tracked"  # of PyTorch's batch norm
_COUNTER = re.compile(rf"@\w+@|learning_rate(_\d+)?|(.*/)?global_step|{_TENSORFLOW_POWER.pattern}|{_BATCH_COUNT}")

DECAY_COUNTER = "@LR_DECAY_COUNTER@"

_USUAL_BETA1 = (0.9, 0.5)
_USUAL_BETA2 = (0.999, 0.99, 0.98, 0.95)
_UNDERFLOW = 1e-36


@dataclass(frozen=True)
class Inventory:
    """Names of a file's tensors, by what they are."""

    weights: list[str]
    counters: list[str]
    slots: dict[str, dict[str, str]]
    """By weight, then by Paddle 3's name for the slot."""
    orphans: list[str]
    """Slots of parameters that the file does not hold."""
    rivals: dict[str, str]
    """Slots for which a second optimizer kept one as well, and that one."""


def take_inventory(source: ForeignCheckpoint) -> Inventory:
    """Find out which tensor is which weight's slot."""
    if source.slots is not None:
        taken = {name for held in source.slots.values() for name in held.values()}
        return Inventory([name for name in source.tensors if name not in taken], [], source.slots, [], {})

    generated = {name: source.generated_name(name) for name in source.tensors}
    known = set(generated.values())
    weights, counters, rivals = [], [], {}
    by_owner: dict[str, dict[str, str]] = {}

    def assign(name: str, owner: str, slot: str) -> None:
        if (first := by_owner.setdefault(owner, {}).setdefault(slot, name)) != name:
            rivals[first] = name

    for name in source.tensors:
        if _COUNTER.fullmatch(name) or _COUNTER.fullmatch(generated[name]):
            counters.append(name)
        elif parsed := _parse_slot(generated[name], known):
            assign(name, *parsed)
        else:
            weights.append(name)
    for name in counters:
        if power := _TENSORFLOW_POWER.fullmatch(name):  # one pair serves all parameters
            for owner in [owner for owner, held in by_owner.items() if "moment1" in held]:
                assign(name, owner, f"{power['beta']}_pow_acc")

    slots = {name: by_owner[generated[name]] for name in weights if generated[name] in by_owner}
    orphans = [name for owner, held in by_owner.items() if owner not in known for name in held.values()]
    return Inventory(weights, counters, slots, orphans, rivals)


def parameters_among(names: Collection[str]) -> list[str]:
    """Those of a program's variables that belong to the network, not to its optimizer."""
    known = set(names)
    return [name for name in names if not _COUNTER.fullmatch(name) and not _parse_slot(name, known)]


def _parse_slot(name: str, known: set[str]) -> tuple[str, str] | None:
    if (found := _PADDLE_SLOT.fullmatch(name)) and (
        found["owner"] in known or _PADDLE_PARAMETER.fullmatch(found["owner"])
    ):
        return found["owner"], found["slot"]
    owner, _, suffix = name.rpartition("/")
    slots = _TENSORFLOW_SLOTS | (_CENTRED_RMSPROP_SLOTS if f"{owner}/RMSProp_2" in known else {})
    return (owner, slots[suffix]) if owner in known and suffix in slots else None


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
