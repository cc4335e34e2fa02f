"""The data streams of a run by name. The unnamed one defines the epoch, and with it the run's length."""

from collections.abc import Callable, Mapping
from typing import Any

from resumer.checkpoint.progress import Horizon
from resumer.config.edits import Edit
from resumer.config.schema import Config
from resumer.data.batches import Batch, Loader, Position
from resumer.data.feed import Feed
from resumer.data.recipe import Recipe
from resumer.distributed.group import Ranks


class Feeds:
    def __init__(self, config: Config, ranks: Ranks, say: Callable[[str], None]) -> None:
        self._config, self._ranks, self._say = config, ranks, say
        self._feeds: dict[str, Feed] = {}
        self._unbound: dict[str, Any] = {}  # saved positions of streams that this start has not asked for yet
        self._at_step_start: dict[str, Position] = {}
        self._head_start = 0
        self._steps = self._batches = 0  # of the unnamed stream, in this start
        self.taken: list[Batch] = []  # in this step

    @property
    def main(self) -> Feed | None:
        return self._feeds.get("")

    def bind(self, name: str, recipe: Recipe, stand_in: bool) -> tuple[Feed, list[Edit]]:
        """A feed at the position of its name, and how its batch size was edited."""
        feed = Feed(Loader(recipe, name, self._config.seed, self._ranks.rank, self._ranks.size, stand_in), self._say)
        saved = self._unbound.pop(name, None)
        if earlier := self._feeds.get(name):
            earlier.close()
            feed.set_state_dict(earlier.state_dict())
        elif saved:
            feed.set_state_dict(saved)
        elif not name:
            feed.skip(self._head_start)
        self._feeds[name] = feed
        return feed, self.edits(name, saved)

    def edits(self, name: str, saved: Mapping[str, Any] | None) -> list[Edit]:
        now = self._feeds[name].loader.recipe.batch_size
        if not saved or saved["batch_size"] == now:
            return []
        return [Edit(f"{name}.batch_size".lstrip("."), saved["batch_size"], now)]

    def skip(self, batches: int) -> None:
        """Begin where a run of another tool stood after that many steps."""
        self._head_start = batches
        if self.main:
            self.main.skip(batches)

    def take(self, name: str) -> Batch:
        feed = self._feeds[name]
        if name not in self._at_step_start:
            self._at_step_start[name] = feed.here()
        self.taken.append(feed.take())
        self._batches += not name
        return self.taken[-1]

    def put_back(self) -> None:
        """Untake the batches of a step that will not be finished."""
        for name, position in self._at_step_start.items():
            self._feeds[name].return_to(position)
        self._at_step_start, self.taken = {}, []

    def end_step(self) -> list[Batch]:
        taken, self._at_step_start, self.taken = self.taken, {}, []
        self._steps += 1
        return taken

    def horizon(self, step: int) -> Horizon:
        """The run's length, going on from here with the present settings."""
        train, feed = self._config.train, self.main
        per_epoch = feed.batches_per_epoch() if feed else None
        if not feed or not per_epoch:
            return Horizon(train.steps, train.epochs)
        epoch, left = feed.position.epoch, feed.batches_left() or 0
        batches_per_step = max(round(self._batches / self._steps), 1) if self._steps else 1
        by_epochs = train.epochs and step + -(-(left + (train.epochs - epoch - 1) * per_epoch) // batches_per_step)
        by_steps = train.steps and epoch + 1 + -(-(train.steps - step - left) // per_epoch)
        steps, epochs = (
            min(filter(None, pair), default=None) for pair in ((train.steps, by_epochs), (train.epochs, by_steps))
        )
        return Horizon(steps, epochs, per_epoch)

    def state_dict(self) -> dict[str, Any]:
        return self._unbound | {name: feed.state_dict() for name, feed in self._feeds.items()}

    def set_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._unbound = {name: position for name, position in saved.items() if name not in self._feeds}
        for name, feed in self._feeds.items():
            feed.set_state_dict(saved[name]) if name in saved else feed.rewind()

    def close(self) -> None:
        for feed in self._feeds.values():
            feed.close()
