"""Frozen weights that a forward pass changes all the same, as it does a codebook. No gradient keeps them equal."""

from collections.abc import Callable

import paddle

from resumer.config.edits import Edit
from resumer.state import memory
from resumer.state.layers import Layers, is_statistic
from resumer.state.part import Captured, Fresh, Part, Saved


class FrozenWeights(Part):
    """A rank saves those that differ from the chief's. `Weights` restores them with the rest."""

    def __init__(self, layers: Layers, rank: int, exchange: Callable[[dict[str, str]], list[dict[str, str]]]) -> None:
        self._layers, self._rank, self._exchange = layers, rank, exchange
        self._own: set[str] = set()

    def _tensors(self) -> dict[str, paddle.Tensor]:
        return {name: t for name, t in self._layers.tensors().items() if t.stop_gradient and not is_statistic(name, t)}

    def compare(self) -> None:
        """All ranks call it together, before a save."""
        checksums = {name: memory.checksum([tensor]) for name, tensor in self._tensors().items()}
        of_chief = self._exchange(checksums)[0]
        self._own = {name for name, checksum in checksums.items() if checksum != of_chief.get(name)}

    def capture(self) -> Captured:
        tensors = self._tensors() if self._own else {}
        return Captured({}, {name: memory.blob_of(t, True) for name, t in tensors.items() if name in self._own})

    def restore(self, saved: Saved, fresh: Fresh) -> list[Edit]:
        self._own = {name for name in saved.tensors if f"rank-{self._rank}/{name}" in saved.checkpoint.index}
        return []
