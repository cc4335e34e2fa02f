"""A run's dealings with `checkpoint.mirror`."""

from collections.abc import Callable, Iterable
from pathlib import Path

from resumer.checkpoints.manifest import Manifest
from resumer.checkpoints.search import Choice
from resumer.run.state import RunState

Search = Callable[[Iterable[tuple[int, Path]]], Choice]


class Mirroring:
    def __init__(self, state: RunState) -> None:
        self._state = state

    def choose(self, search: Search) -> Choice:
        """The chief's search at a start, with the lock held."""
        return search(reversed(self._state.folder.steps().items()))

    def settled(self) -> None:
        """On every rank, once a start or a rollback has made the run folder what it is to be."""

    def committed(self, manifest: Manifest) -> None:
        """On the chief, perhaps off the training thread, after a checkpoint is durable and retention has run."""

    def close(self, abandon: bool) -> None:
        """On every rank, after the last save and before the lock goes. `abandon` is a second Ctrl-C."""
