"""What a reader hands over: a checkpoint of another tool, as plain arrays."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Use:
    """A static program feeds the stored variable `name` to input `port` of an operator of type `op`."""

    op: str
    port: str
    name: str


@dataclass(frozen=True)
class ForeignCheckpoint:
    """The tensors of a checkpoint under the file's own names, and whatever else the file tells about them."""

    path: Path
    format: str
    tensors: dict[str, np.ndarray] = field(repr=False)
    step: int | None = None
    bfloat16: frozenset[str] = frozenset()
    """Names of the uint16 arrays that hold bfloat16."""
    schedule_position: int | None = None
    """How often the schedule had been stepped, where the file says so."""
    nameless: bool = False
    """The file stores no names: those in `tensors` only count its records."""
    channels_last: bool = False
    """Convolution kernels are [..., in, out], as in TensorFlow."""
    generated_names: dict[str, str] = field(default_factory=dict, repr=False)
    """Paddle's own name for a tensor (`fc1.weight`: `linear_2.w_0`), which its slots are named after."""
    uses: tuple[Use, ...] = field(default=(), repr=False)
    """In the order of the operators, if a program came with the tensors."""
    slots: dict[str, dict[str, str]] | None = field(default=None, repr=False)
    """Parameter, slot, name in `tensors`. None if that has to be read from the names."""
    notes: tuple[str, ...] = ()
    """What the reader chose, worked out or passed over."""

    @classmethod
    def structural(
        cls,
        path: Path,
        weights: dict[str, np.ndarray],
        slots: dict[str, dict[str, np.ndarray]],
        step: int | None,
        bfloat16: frozenset[str] = frozenset(),
    ) -> ForeignCheckpoint:
        """Wrap one of resumer's own checkpoints. `bfloat16` names weights; a uint16 slot is always bfloat16."""
        names = {owner: {slot: f"{owner}/{slot}" for slot in held} for owner, held in slots.items()}
        arrays = {names[owner][slot]: array for owner, held in slots.items() for slot, array in held.items()}
        halves = frozenset(bfloat16) | {name for name, array in arrays.items() if array.dtype == np.uint16}
        return cls(path, "resumer", weights | arrays, step, halves, slots=names)

    def generated_name(self, name: str) -> str:
        """The name that the writing framework knew this tensor by."""
        return self.generated_names.get(name, name)
