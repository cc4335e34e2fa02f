"""A dataset as a stream of batches, epoch after epoch, that can be taken up at any position."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from itertools import repeat, takewhile
from typing import Any

from resumer.config.edits import Edit
from resumer.data import likeness, orders, seeding, streams
from resumer.data.batches import Batch, Loader, Position
from resumer.data.epoch_start import EpochStart
from resumer.data.generators import OwnGenerators
from resumer.data.workers import Workers
from resumer.errors import ConfigError
from resumer.state import memory, tracker
from resumer.state.objects import Objects
from resumer.state.part import Remark
from resumer.state.stateful import has_state, set_state
from resumer.state.tracker import Tracker
from resumer.state.walk.baseline import DATA, Root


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
        self.seeds_generators = True
        self._announced: int | None = None  # the latest epoch that the dataset's set_epoch was told of
        self._tracker: Tracker | None = None
        self._memory: streams.StreamMemory | None = None
        self._epoch_start: EpochStart | None = None
        self._likeness = ""

    def begin(self, objects: Objects) -> None:
        """Note how the data is built, before anything is restored."""
        recipe = self._recipe
        roots = recipe.roots(self._what)
        if is_replayed := recipe.is_stream and self._keeper is None:
            roots[self._what] = roots[self._what]._replace(kind=None)
        self._tracker, self._likeness = objects.tracker_for(roots), likeness.of(recipe.dataset)
        self._memory = streams.StreamMemory(self._tracker) if is_replayed else None
        self._epoch_start = None if recipe.is_stream else EpochStart(self._tracker, roots)

    def leave_generators_alone(self) -> None:
        """For a run that was begun when only the global generators were seeded, and must draw as it would have."""
        self.seeds_generators, self.loader = False, replace(self.loader, generators=OwnGenerators({}))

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
        if not (self._sampled and self._sampled.has_drawn(position.epoch)):
            self._set_state(position.state)

    def recut(self, **sizes: Any) -> None:
        """Go on from here with other sizes in the recipe."""
        if any(getattr(self._recipe, name) != size for name, size in sizes.items()):
            self.return_to(self.here())
            self._recipe = replace(self._recipe, **sizes)
            self.loader = replace(self.loader, recipe=self._recipe)

    def state_dict(self) -> dict[str, Any]:
        at = self.here()
        return at._asdict() | {
            "origin": self._origin,
            "batch_size": self._recipe.batch_size,
            "seeds_generators": self.seeds_generators,
            "announced": self._announced,
            "likeness": self._likeness,
            "sampler": self._sampled and self._sampled.state_dict(at.epoch),
            "objects": self._tracker.records() if self._tracker else {},
            "began_as": self._memory.began_as if self._memory and at.offset else None,
            "workers_saw": self._epoch_start.records if self._epoch_start and at.offset else None,
        }

    def take_over(self, earlier: "Feed") -> None:
        """Go on where another feed of this start has got to. Its dataset may be this one's, as it is by now."""
        if is_same := earlier._recipe.dataset is self._recipe.dataset:
            self._tracker, self._memory, self._likeness = earlier._tracker, earlier._memory, earlier._likeness
            self._epoch_start = earlier._epoch_start
        saved = earlier.state_dict() | {"objects": None, "likeness": self._likeness}
        self.set_state_dict(
            saved if is_same else saved | dict.fromkeys(("announced", "began_as", "workers_saw", "sampler"))
        )

    @property
    def has_begun(self) -> bool:
        return self._tracker is not None

    def set_state_dict(self, saved: Mapping[str, Any]) -> list[Edit | Remark]:
        said: list[Edit | Remark] = []
        if self._tracker and saved.get("objects") is not None:
            self._tracker.undo()
            said += self._tracker.restore(saved["objects"])
        if self._sampled:
            self._sampled.forget()
        self.return_to(Position(**{field: saved[field] for field in Position._fields}))
        self._origin, self._announced = (
            self._origin if saved["origin"] is None else saved["origin"],
            saved.get("announced"),
        )
        if self._sampled:
            is_resized = saved["batch_size"] != self._recipe.batch_size
            self._sampled.set_state_dict(saved.get("sampler"), self.position.epoch, is_resized)
        if self._memory:
            self._memory.began_as = saved.get("began_as")
        if self._epoch_start:
            self._epoch_start.records = saved.get("workers_saw")
        if not saved.get("seeds_generators"):
            self.leave_generators_alone()
        if saved.get("likeness", self._likeness) != self._likeness and saved["length"] == self.length():
            said.append(Remark(f"{self._what} differs from what the checkpoint was trained on"))
        if self._recipe.is_stream and self._keeper is None and self.position.offset:
            self._say(
                f"{self._what} has no state_dict(), so its first {self.position.offset:,} samples "
                "of this epoch are read again and dropped"
            )
        return said

    def reconcile(self) -> bool:
        """Begin a new epoch if the saved one cannot go on. Says whether the dataset's length has changed."""
        at = self.position
        if (at.offset or at.epoch) and not self._recipe.is_stream:
            self._set_epoch(at.epoch if at.offset else at.epoch - 1)  # as it was when measured: that may set its length
        length = self.length()
        changed = None not in (at.length, length) and at.length != length
        if changed:
            if self._sampled:
                self._sampled.forget()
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
        if self._sampled:
            self._sampled.forget()
        self._announced = None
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
        """A second call for one epoch makes again what could not be saved, and leaves the rest as it was."""
        recipe = self._recipe
        if not recipe.has_epochs or not hasattr(recipe.dataset, "set_epoch"):
            return
        is_repeated = epoch == self._announced and not recipe.is_stream
        put_back = tracker.keep({"dataset": Root(recipe.dataset, None, DATA)}) if is_repeated else lambda: None
        self.loader.seed_for("set_epoch", epoch, 0)
        recipe.dataset.set_epoch(epoch)
        put_back()
        self._announced = epoch

    def _begun(self, at: Position) -> Position:
        order = seeding.derive(self.loader.seed, "order", self.loader.name, at.epoch) if self._recipe.shuffle else None
        return Position(at.epoch, length=self.length(), order=order, state=self._live_state())

    def _read(self, at: Position) -> Generator[Batch, None, None]:
        recipe, is_start = self._recipe, at.offset == 0
        if recipe.is_stream and is_start:
            self._set_state(self._live_state())  # as a resume does, in case the call itself matters to the stream
        bring_back = self._memory.go_back() if self._memory and not is_start else None
        if self._memory and is_start:
            self._memory.begin_epoch()
        if self._epoch_start and is_start:
            self._epoch_start.records = None
        self._set_epoch(at.epoch)
        put_back = streams.keep_lists(recipe.dataset) if recipe.is_stream and self._keeper is None else lambda: None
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
        batches = (memory.on_the_cpu(work, *task) for task in tasks)
        try:
            if self._workers.count:
                with self._epoch_start.shown() if self._epoch_start else nullcontext():
                    batches = self._workers.results(work, tasks)
            elif bring_back and isinstance(work, streams.StreamReader):
                memory.on_the_cpu(work.open)
            if bring_back:
                bring_back()
            for batch in takewhile(bool, batches):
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
