"""Reads an IterableDataset from a position: at once through its own state, or else by replaying it."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import islice
from typing import Any

from resumer.data.batches import Batch, Loader, Position
from resumer.state.tracked import has_state


def keep_lists(dataset: object) -> Callable[[], None]:
    """Gives the call that undoes `random.shuffle(self.files)`, so that earlier epochs cannot affect the order.

    A worker's copy of the stream is thrown away after each epoch, and this makes reading in place come to the same.
    """
    before = [(value, list(value)) for value in getattr(dataset, "__dict__", {}).values() if type(value) is list]

    def put_back() -> None:
        for value, items in before:
            if len(value) == len(items) and set(map(id, value)) == set(map(id, items)):
                value[:] = items

    return put_back


class StreamReader:
    """Gives the batches of one epoch, one per call, here or in a worker. Each carries the state that follows it."""

    def __init__(self, loader: Loader, at: Position) -> None:
        self._loader, self._at = loader, at
        self._batches: Iterator[Batch] | None = None

    def __call__(self, *_: object) -> Batch | None:
        self._batches = self._batches or self._read(self._at)
        return next(self._batches, None)

    def _read(self, at: Position) -> Iterator[Batch]:
        recipe = self._loader.recipe
        self._loader.seed_for("open", at.epoch, 0)
        source = iter(recipe.dataset)
        if at.state is None:
            self._replay(source, at)
        if not at.cuts or at.cuts[-1][1] != recipe.batch_size:
            at = at._replace(cuts=(*at.cuts, (at.offset, recipe.batch_size)))
        least = recipe.batch_size if recipe.drop_last else 1
        samples = self._take(source, at.epoch, at.offset, recipe.batch_size)
        while len(samples) >= least:
            batch, state = self._loader.load(at, samples, last=False), self._state()
            # Only by reading on can one tell that this batch ends the epoch.
            try:
                samples = self._take(source, at.epoch, batch.after.offset, recipe.batch_size)
            except Exception:
                yield batch._replace(after=batch.after._replace(state=state))  # the error belongs to the next batch
                raise
            last = len(samples) < least
            at = at.after(batch.size, last)._replace(state=self._state() if last else state)
            yield batch._replace(after=at)

    def _state(self) -> Any:
        dataset = self._loader.recipe.dataset
        return deepcopy(dataset.state_dict()) if has_state(dataset) else None

    def _take(self, source: Iterator[Any], epoch: int, offset: int, count: int) -> list[Any]:
        self._loader.seed_for("read", epoch, offset)
        return list(islice(source, count))

    def _replay(self, source: Iterator[Any], at: Position) -> None:
        """In the same batches as the first time, so that a shuffle buffer draws the same."""
        ends = [start for start, _ in at.cuts[1:]] + [at.offset]
        for (start, size), end in zip(at.cuts, ends, strict=False):
            for offset in range(start, end, size):
                self._take(source, at.epoch, offset, size)
