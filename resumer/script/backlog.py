"""Short steps wait here, so that the Engine counts many at once.

Code between two steps finds the processor's caches filled by training, and leaves them cold for the next step. With a
small model, a boundary after every step would so add a fifth to the time.
"""

from collections.abc import Collection
from time import perf_counter
from typing import Any

from resumer.engine.engine import Engine
from resumer.script.level import Level
from resumer.script.updates import Step, Updates

_LONGEST_WAIT = 0.1  # seconds, by which a save or a stop that the clock brings may come late


class Backlog:
    def __init__(self) -> None:
        self._steps: list[Step] = []
        self.level: Level | None = None  # whose tops need no boundary for now

    def open(self, engine: Engine, level: Level, optimizers: Collection[Any]) -> None:
        """After a boundary at which the run could have been saved. `optimizers` are those that have their names."""
        self.level, self._stops, self._optimizers = level, engine.stops, set(optimizers)
        self._room, self._until = engine.calm_steps(), perf_counter() + _LONGEST_WAIT

    def takes(self, updates: Updates) -> bool:
        """At a top of its level. False if a boundary is needed here, and then nothing is taken."""
        has_room = len(self._steps) < self._room and perf_counter() < self._until
        if not has_room or self._stops.reason or not self._optimizers.issuperset(updates.rates):
            return False
        if step := updates.take_step():
            self._steps.append(step)
        return True

    def close(self) -> list[Step]:
        steps, self._steps, self.level, self._optimizers = self._steps, [], None, set()
        return steps
