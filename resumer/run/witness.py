"""Tells whether a loop that left in the middle of a step had begun to change anything."""

import math

from resumer.state import memory
from resumer.state.live import LiveObjects


class Witness:
    """Watches a few small tensors: copying the whole state at every step would cost as much as a save."""

    def __init__(self, live: LiveObjects) -> None:
        self._live = live
        watched = [
            min(
                (p for p in optimizer.parameters if not p.stop_gradient), key=lambda p: math.prod(p.shape), default=None
            )
            for optimizer in live.optimizers.values()
        ]
        watched.append(next((t for name, t in live.layers.statistics().items() if name.endswith("._mean")), None))
        self._watched = [tensor for tensor in watched if tensor is not None]
        self._seen: list[bytes] = []

    def _look(self) -> list[bytes]:
        if self._live.program:
            return [self._live.program.smallest_weight()]
        return [memory.bytes_of(tensor).tobytes() for tensor in self._watched]

    def note(self) -> None:
        self._seen = self._look()

    @property
    def saw_no_change(self) -> bool:
        return self._seen == self._look()
