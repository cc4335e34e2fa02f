"""Tells whether a loop that left in the middle of a step had begun to change anything."""

import math

from resumer.state import memory
from resumer.state.live import LiveObjects


class Witness:
    """Watches a few small tensors: copying the whole state at every step would cost as much as a save."""

    def __init__(self, live: LiveObjects) -> None:
        watched = [
            min(
                (p for p in optimizer.parameters if not p.stop_gradient), key=lambda p: math.prod(p.shape), default=None
            )
            for optimizer in live.optimizers.values()
        ]
        watched.append(next((t for name, t in live.layers.statistics().items() if name.endswith("._mean")), None))
        self._watchers = [memory.watcher(tensor) for tensor in watched if tensor is not None]
        self._watchers += [live.program.smallest_weight] if live.program else []
        self._seen: list[bytes] = []

    def _look(self) -> list[bytes]:
        return [watcher() for watcher in self._watchers]

    def note(self) -> None:
        self._seen = self._look()

    @property
    def saw_no_change(self) -> bool:
        return self._seen == self._look()
