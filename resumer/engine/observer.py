"""How a run is watched from outside, by `resumer check` and by the launcher."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the launcher does without Paddle
    from resumer.checkpoint.progress import Progress
    from resumer.data.batches import Batch
    from resumer.data.feed import Feed
    from resumer.state.objects import Objects
    from resumer.state.part import Captured


@dataclass(frozen=True)
class RunView:
    """What an observer may read."""

    progress: Progress
    capture: Callable[[], Captured]
    """Gives all that a checkpoint would hold just now."""
    objects: Objects
    request_stop: Callable[[], None]


class Observer:
    """It changes nothing, but may ask for a stop. Override the events that you need."""

    needs_each_step = False  # else a script's short steps may be told later, several at once

    def on_start(self, run: RunView) -> None:
        """Once the front end has dealt with a restore: at the start, and after a rollback."""

    def on_batch(self, stream: Feed, batch: Batch) -> None:
        """For each batch that is taken, in training and in validation."""

    def on_step(self, run: RunView, metrics: Mapping[str, Any]) -> None:
        """Once a step is counted, and before its tasks."""

    def on_validation(self, run: RunView, metrics: Mapping[str, float]) -> None:
        """Once a validation is complete."""

    def on_end(self, run: RunView) -> None:
        """After the last save of a start."""
