"""The indices of an epoch's batches, from any position on."""

import io
import pickle
from collections import deque
from collections.abc import Iterator, Sequence
from copy import deepcopy
from itertools import count, islice
from typing import Any

import numpy as np

from resumer.data import permutation
from resumer.data.batches import Loader, Position
from resumer.data.recipe import Recipe
from resumer.state.tracked import has_state, set_state

_BLOCK = 4096  # indices that are computed, or drawn from a sampler, at a time


def computed(recipe: Recipe, at: Position) -> Iterator[Sequence[int]]:
    """In order, or shuffled by the epoch's key."""
    assert at.length is not None
    size = recipe.batch_size
    end = at.length - (at.length - at.offset) % size if recipe.drop_last else at.length
    block = max(_BLOCK // size, 1) * size
    for start in range(at.offset, end, block):
        stop = min(start + block, end)
        indices: Any = (
            np.arange(start, stop) if at.order is None else permutation.shuffled(at.order, at.length, start, stop)
        )
        yield from (indices[i : i + size] for i in range(0, stop - start, size))


class SampledOrder:
    """The user's sampler, drawn again from the start of the epoch under the same seeds. No sample is loaded for it."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._sampler = loader, loader.recipe.sampler
        self._has_state = has_state(self._sampler)
        self._pristine = None if self._has_state else self._attributes()
        self._epochs_drawn = 0

    def batches(self, at: Position) -> Iterator[Sequence[Any]]:
        if self._has_state and at.state is not None:
            set_state(self._sampler, deepcopy(at.state))
        else:
            self._catch_up(at.epoch)
        self._epochs_drawn = at.epoch + 1
        recipe, drawn = self._loader.recipe, self._draw(at.epoch)
        if recipe.sampler_batches:
            skip = at.offset
            for batch in drawn:  # by samples, in case the sampler's batches were edited
                rest, skip = list(batch)[skip:], max(skip - len(batch), 0)
                if rest:
                    yield rest
            return
        indices = islice(drawn, at.offset, None)
        while batch := list(islice(indices, recipe.batch_size)):
            if len(batch) == recipe.batch_size or not recipe.drop_last:
                yield batch

    def _draw(self, epoch: int) -> Iterator[Any]:
        """Block by block, each under its own seed, as training uses the generators in between."""
        self._loader.seed_for("order", epoch, 0)
        for target in (self._sampler, getattr(self._sampler, "sampler", None)):
            if hasattr(target, "set_epoch"):
                target.set_epoch(epoch)  # type: ignore[union-attr]
        source = iter(self._sampler)
        for number in count(1):
            # Copied, since a batch sampler may yield one list again and again.
            block = [list(item) if isinstance(item, list) else item for item in islice(source, _BLOCK)]
            yield from block
            if len(block) < _BLOCK:
                return
            self._loader.seed_for("order", epoch, number)

    def _catch_up(self, epoch: int) -> None:
        """A sampler with a generator or a counter of its own has to live through the earlier epochs again."""
        if self._epochs_drawn > epoch and self._pristine:  # a rollback
            unpickler = pickle.Unpickler(io.BytesIO(self._pristine))
            unpickler.persistent_load = lambda _: self._loader.recipe.dataset  # type: ignore[method-assign]
            vars(self._sampler).update(unpickler.load())
            self._epochs_drawn = 0
        for earlier in range(self._epochs_drawn, epoch):
            deque(self._draw(earlier), maxlen=0)
            if earlier == 0 and self._pristine and self._attributes() == self._pristine:
                return

    def _attributes(self) -> bytes | None:
        buffer = io.BytesIO()
        dataset = self._loader.recipe.dataset

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: object) -> str | None:
                return "dataset" if value is dataset else None

        try:
            Pickler(buffer).dump(getattr(self._sampler, "__dict__", {}))
        except Exception:  # whatever it holds, it then only counts as changing
            return None
        return buffer.getvalue()
