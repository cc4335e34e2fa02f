"""A batch, the position that it leads to, and the loading of this rank's micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from resumer.data import collation, fingerprints, seeding, slots
from resumer.data.generators import OwnGenerators
from resumer.data.recipe import Arrays, Recipe
from resumer.distributed.group import Ranks
from resumer.errors import ConfigError
from resumer.state.stateful import has_state


class Position(NamedTuple):
    """Where a stream of batches is. It counts samples, so the batch size may be edited at any point."""

    epoch: int = 0
    offset: int = 0  # samples taken in this epoch
    batches: int = 0  # batches taken in this epoch
    length: int | None = None  # of the dataset, as this epoch began
    order: int | None = None  # the key of this epoch's shuffle, which holds to its end whatever is edited
    state: Any = None  # a stream's own at this offset, or a sampler's as this epoch began
    cuts: tuple[tuple[int, int], ...] = ()  # for replaying a stream: (offset, batch size from there on)

    def after(self, samples: int, last: bool) -> "Position":
        if last:
            return Position(self.epoch + 1, length=self.length)
        return Position(self.epoch, self.offset + samples, self.batches + 1, *self[3:])


class Piece(NamedTuple):
    """A micro-batch, as NumPy arrays. `size` is 0 for a stand-in that must add nothing to the update."""

    data: Any
    offset: int
    size: int


class Batch(NamedTuple):
    """The samples of one step over all ranks, of which this rank has loaded `pieces`."""

    epoch: int
    offset: int
    size: int
    indices: Sequence[Any] | None
    pieces: list[Piece]
    leaves_ranks_idle: bool
    after: Position
    fingerprint: int = 0  # with several ranks: of what must be the same on all


@dataclass(frozen=True)
class Loader:
    """Cuts batches into micro-batches and loads every `ranks`-th. Draws follow the offset, so no rank owns them."""

    recipe: Recipe
    name: str
    seed: int
    rank: int = 0
    ranks: int = 1
    stand_in: bool = False  # give a rank that is left empty the first micro-batch, for loops that must have one
    generators: OwnGenerators = field(default_factory=lambda: OwnGenerators({}))

    @classmethod
    def of(cls, recipe: Recipe, name: str, seed: int, ranks: Ranks, stand_in: bool) -> "Loader":
        keeps_its_own = type(recipe.dataset) is Arrays or (recipe.is_stream and has_state(recipe.dataset))
        generators = OwnGenerators({"dataset": None if keeps_its_own else recipe.dataset, "collate": recipe.collate})
        return cls(recipe, name, seed, ranks.rank, ranks.size, stand_in, generators)

    def seed_for(self, purpose: str, epoch: int, offset: int) -> None:
        seeding.seed(value := seeding.derive(self.seed, purpose, self.name, epoch, offset))
        self.generators.seed(value, occasion=(epoch, purpose in ("set_epoch", "order", "open")))

    def load(self, at: Position, items: Sequence[Any], last: bool) -> Batch:
        """`items` are indices, or a stream's samples."""
        recipe, size = self.recipe, len(items)
        full = size if recipe.sampler_batches else recipe.batch_size
        width = recipe.micro_batch_size or -(-full // self.ranks)
        starts = range(0, size, width)
        # Before collate, which may change a sample in place. Shares of a stream differ in their first sample already.
        fingerprint = self.ranks > 1 and fingerprints.of([at.length, items[0] if recipe.is_stream else items])
        pieces = [self._piece(at, start, items[start : start + width]) for start in starts[self.rank :: self.ranks]]
        if self.stand_in and not pieces:
            pieces = [self._piece(at, 0, items[:width])._replace(size=0)]
        indices = None if recipe.is_stream else items
        after = at.after(size, last)
        return Batch(at.epoch, at.offset, size, indices, pieces, len(starts) < self.ranks, after, fingerprint)

    def _piece(self, at: Position, start: int, items: Sequence[Any]) -> Piece:
        recipe, dataset, offset = self.recipe, self.recipe.dataset, at.offset + start
        if type(dataset) is Arrays and recipe.collate is None:
            return Piece(dataset[np.asarray(items)], offset, len(items))
        self.seed_for("load", at.epoch, offset)
        piece = self._loaded(offset, items)
        if not recipe.is_stream and self.generators.have_grown():
            self.seed_for("load", at.epoch, offset)
            return self._loaded(offset, items)
        return piece

    def _loaded(self, offset: int, items: Sequence[Any]) -> Piece:
        recipe, dataset = self.recipe, self.recipe.dataset
        items = items.tolist() if isinstance(items, np.ndarray) else list(items)
        if recipe.is_stream:
            samples = items
        elif hasattr(dataset, "__getitems__"):
            samples = dataset.__getitems__(items)
            if not isinstance(samples, list):  # not a list of samples, so a finished batch
                return Piece(collation.to_host(samples), offset, len(items))
        else:
            samples = [dataset[index] for index in items]
        if not recipe.collate and any(holes := [sample is None for sample in samples]):
            which = f"{offset + holes.index(True)} of the stream" if recipe.is_stream else items[holes.index(True)]
            raise ConfigError(
                f"cannot make a batch: sample {which} is None. "
                "Have the dataset give another sample in its place, or give your own collate, which leaves it out."
            )
        data = collation.to_host(recipe.collate(samples)) if recipe.collate else collation.collate(samples, slots.empty)
        return Piece(data, offset, len(items))
