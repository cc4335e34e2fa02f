"""Reads an IterableDataset from a position: at once through its own state, or else by replaying it."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import islice
from typing import Any

from resumer.data.batches import Batch, Loader, Position
from resumer.state.stateful import has_state
from resumer.state.tracker import Tracker
from resumer.state.walk.baseline import DATA
from resumer.state.walk.changes import Records
from resumer.state.walk.digests import Digest
from resumer.state.walk.scope import Scope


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


class StreamMemory:
    """What has changed in a stream that has no state of its own. For a replay, it goes back to its epoch's start."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self.began_as: Records | None = None

    def begin_epoch(self) -> None:
        self.began_as = deepcopy(self._tracker.records())

    def go_back(self) -> Callable[[], Any]:
        """Gives the call for after the replay, which brings back what others than the reading had changed since."""
        tracker, began_as = self._tracker, self.began_as
        if began_as is None:
            return lambda: None
        present = deepcopy(tracker.records())
        tracker.undo()
        tracker.restore(deepcopy(began_as))

        def bring_back() -> None:
            now = tracker.records()
            by_reading = {name for name in now if checksum_of(now, name) != checksum_of(began_as, name)}
            as_built = now.keys() - by_reading - present.keys()  # again, so that they have no record
            tracker.baseline.undo([change for change in tracker.baseline.changes() if change.name in as_built])
            tracker.restore(present, except_for=by_reading)

        return bring_back


def checksum_of(records: Records, name: str) -> str:
    return Digest(records.get(name, {}).get("value"), Scope({}), most_items=10**6, most_bytes=DATA.bytes).text


class StreamReader:
    """Gives the batches of one epoch, one per call, here or in a worker. Each carries the state that follows it."""

    def __init__(self, loader: Loader, at: Position) -> None:
        self._loader, self._at = loader, at
        self._batches: Iterator[Batch] | None = None

    def open(self) -> None:
        """Go to the position now, and not at the first call."""
        self._batches = self._batches or self._read(self._at, self._source(self._at))

    def __call__(self, *_: object) -> Batch | None:
        self.open()
        return next(self._batches or iter(()), None)

    def _source(self, at: Position) -> Iterator[Any]:
        self._loader.seed_for("open", at.epoch, 0)
        source = iter(self._loader.recipe.dataset)
        if at.state is None:
            self._replay(source, at)
        return source

    def _read(self, at: Position, source: Iterator[Any]) -> Iterator[Batch]:
        recipe = self._loader.recipe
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
