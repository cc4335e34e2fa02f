"""A dataset as a stream of batches, epoch after epoch, that can be taken up at any position."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import repeat
from typing import Any

from resumer.data import orders, seeding, streams
from resumer.data.batches import Batch, Loader, Position
from resumer.data.workers import Workers
from resumer.errors import ConfigError
from resumer.state.tracked import has_state, set_state


class Feed:
    """Nothing is loaded across the end of an epoch, so each epoch sees the dataset as the last one left it."""

    def __init__(self, loader: Loader, say: Callable[[str], None]) -> None:
        self.loader, self._recipe, self._say = loader, loader.recipe, say
        self._what = f"the {loader.name} data" if loader.name else "the dataset"
        self._sampled = None if self._recipe.sampler is None else orders.SampledOrder(loader)
        keeper = self._recipe.dataset if self._recipe.is_stream else self._recipe.sampler
        self._keeper = keeper if has_state(keeper) else None
        self._origin = self._live_state()
        self._epoch: Generator[Batch, None, None] | None = None
        count = min(self._recipe.workers, 1) if self._recipe.is_stream else self._recipe.workers
        self._workers = Workers(count, self._recipe.prepare_worker)
        self.position = Position()

    def _live_state(self) -> Any:
        return None if self._keeper is None else deepcopy(self._keeper.state_dict())

    def _set_state(self, state: Any) -> None:
        if self._keeper is not None and state is not None:
            set_state(self._keeper, deepcopy(state))

    def here(self) -> Position:
        """The position. Between epochs it is read off the objects themselves, since a hook may change them."""
        at = self.position
        return at if at.offset else at._replace(length=self.length(), state=self._live_state())

    def return_to(self, position: Position) -> None:
        self.pause()
        self.position = position
        self._set_state(position.state)

    def recut(self, **sizes: Any) -> None:
        """Go on from here with other sizes in the recipe."""
        if any(getattr(self._recipe, name) != size for name, size in sizes.items()):
            self.return_to(self.here())
            self._recipe = replace(self._recipe, **sizes)
            self.loader = replace(self.loader, recipe=self._recipe)

    def state_dict(self) -> dict[str, Any]:
        return self.here()._asdict() | {"origin": self._origin, "batch_size": self._recipe.batch_size}

    def set_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.return_to(Position(**{field: saved[field] for field in Position._fields}))
        self._origin = self._origin if saved["origin"] is None else saved["origin"]
        if self._recipe.is_stream and self._keeper is None and self.position.offset:
            self._say(
                f"{self._what} has no state_dict(), so its first {self.position.offset:,} samples "
                "of this epoch are read again and dropped"
            )

    def reconcile(self) -> bool:
        """Begin a new epoch if the saved one cannot go on. Says whether the dataset's length has changed."""
        at = self.position
        if (at.offset or at.epoch) and not self._recipe.is_stream:
            self._set_epoch(at.epoch if at.offset else at.epoch - 1)  # as it was when measured: that may set its length
        length = self.length()
        changed = None not in (at.length, length) and at.length != length
        if changed:
            self._say(f"the length of {self._what} changed: {at.length} → {length}; a new epoch begins")
        if at.offset and (changed or self.batches_left() == 0):
            self.position = Position(at.epoch + 1, length=length)
        return changed

    def skip(self, batches: int) -> None:
        """Go to where that many batches would have led, if the length of an epoch is known."""
        if (per_epoch := self.batches_per_epoch()) and not self._recipe.sampler_batches:
            epoch, taken = divmod(batches, per_epoch)
            self.position = self._begun(Position(epoch))._replace(offset=taken * self._recipe.batch_size, batches=taken)

    def rewind(self) -> None:
        """Go back to the very start."""
        self.return_to(Position(state=self._origin))

    def length(self) -> int | None:
        return None if self._recipe.is_stream else len(self._recipe.dataset)

    def batches_per_epoch(self) -> int | None:
        return self._batches_from(Position())

    def batches_left(self) -> int | None:
        """In this epoch."""
        return self._batches_from(self.position)

    def _batches_from(self, at: Position) -> int | None:
        recipe = self._recipe
        try:
            count = len(recipe.dataset if recipe.sampler is None else recipe.sampler)
        except (TypeError, RuntimeError, NotImplementedError):  # how Python and Paddle say that there is no length
            return None
        if recipe.sampler_batches:
            return max(count - at.batches, 1)
        full, rest = divmod(max(count - at.offset, 0), recipe.batch_size)
        return full + bool(rest and not recipe.drop_last)

    def take(self) -> Batch:
        """The next batch. If loading it fails, the position stays."""
        before = self.here()
        try:
            self._epoch = self._epoch or self._read(self.position)
            batch = next(self._epoch, None) or self._after_nothing()
        except BaseException:
            self.return_to(before)
            raise
        self.position = batch.after
        if batch.after.offset == 0:
            self._leave_epoch()
            self._workers.end_epoch()
            self._set_state(batch.after.state)  # a worker's copy of a stream did the reading
        return batch

    def _after_nothing(self) -> Batch:
        """A stream that stays at its end is put back to how it began; so is an epoch that has shrunk to nothing."""
        at = self.position
        if self._recipe.is_stream:
            self._set_state(self._origin)
        self._epoch = self._read(Position(at.epoch + bool(at.offset)))
        if batch := next(self._epoch, None):
            return batch
        if self._recipe.drop_last:
            size = self._recipe.batch_size
            raise ConfigError(f"{self._what} is empty or shorter than one batch of {size} (drop_last is set)")
        raise ConfigError(f"{self._what} is empty")

    def pause(self) -> None:
        """Stop loading. Spawned workers stay, unless they are in the middle of an epoch."""
        if self._epoch is not None:
            self.close()

    def close(self) -> None:
        self._leave_epoch()
        self._workers.close()

    def _leave_epoch(self) -> None:
        if self._epoch is not None:
            self._epoch.close()
            self._epoch = None

    def _set_epoch(self, epoch: int) -> None:
        if self._recipe.has_epochs and hasattr(self._recipe.dataset, "set_epoch"):
            self.loader.seed_for("set_epoch", epoch, 0)
            self._recipe.dataset.set_epoch(epoch)

    def _begun(self, at: Position) -> Position:
        order = seeding.derive(self.loader.seed, "order", self.loader.name, at.epoch) if self._recipe.shuffle else None
        return Position(at.epoch, length=self.length(), order=order, state=self._live_state())

    def _read(self, at: Position) -> Generator[Batch, None, None]:
        recipe, is_start = self._recipe, at.offset == 0
        if recipe.is_stream and is_start:
            self._set_state(self._live_state())  # as a resume does, in case the call itself matters to the stream
        self._set_epoch(at.epoch)
        if is_start:
            at = self._begun(at)
        work: Callable[..., Any]
        tasks: Iterator[tuple[Any, ...]]
        if recipe.is_stream:
            self._set_state(None if is_start else at.state)
            work, tasks = streams.StreamReader(self.loader, at), repeat(())
        else:
            indices = self._sampled.batches(at) if self._sampled else orders.computed(recipe, at)
            work, tasks = self.loader.load, _tasks(at._replace(state=None), indices)
        batches = self._workers.results(work, tasks) if self._workers.count else (work(*t) for t in tasks)
        put_back = streams.keep_lists(recipe.dataset) if recipe.is_stream and self._keeper is None else lambda: None
        try:
            for batch in iter(lambda: next(batches, None), None):
                keeps_state = self._sampled and batch.after.offset
                yield batch._replace(after=batch.after._replace(state=at.state)) if keeps_state else batch
        finally:
            batches.close()
            put_back()


def _tasks(at: Position, batches: Iterator[Sequence[Any]]) -> Iterator[tuple[Position, Sequence[Any], bool]]:
    indices = next(batches, None)
    while indices is not None:
        following = next(batches, None)
        yield at, indices, following is None
        at, indices = at.after(len(indices), last=False), following
