"""A callback that records what a trainer does, and ends the start at the appointed step."""

import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from resumer.check import planning
from resumer.check.fingerprints import fingerprint, of_blob, walk
from resumer.check.trace import Assignment, Kind, Print, Sighting, Trace
from resumer.data.batches import Batch, Position
from resumer.data.feed import Feed
from resumer.trainer import Trainer


class Tracer:
    """Comes after the user's callbacks, so it sees what each event has left behind."""

    trainer: Trainer

    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self.trace = assignment, Trace(planned_end=assignment.end)
        self._feeds: dict[str, Feed] = {}
        self._step_ends: list[float] = []

    def on_start(self) -> None:
        trainer, trace = self.trainer, self.trace
        if self._feeds:  # after a rollback
            return
        trace.first_step = trace.last_step = trainer.global_step
        if trace.planned_end is None and self._assignment.steps:
            trace.planned_end = trace.first_step + self._assignment.steps
        self._tap("train_data", trainer._feed, self._on_batch)
        if trainer._made.validation:
            self._tap("val_data", trainer._made.validation._feed, self._on_validation_batch)
        trace.at_start = self._attributes()
        if not self._assignment.resumes:
            self._note(trace.first_step, "tensor", self._tensors())

    def _tap(self, name: str, feed: Feed, listener: Callable[[Batch], None]) -> None:
        take = feed.take

        def tapped() -> Batch:
            listener(batch := take())
            return batch

        self._feeds[name] = feed
        feed.take = tapped  # type: ignore[method-assign]

    def _on_batch(self, batch: Batch) -> None:
        self._note(self.trainer.global_step + 1, "batch", _contents(batch, self._feeds["train_data"], ""))

    def _on_validation_batch(self, batch: Batch) -> None:
        feed = self._feeds["val_data"]
        where = f" from sample {batch.offset}" * bool(batch.offset)
        self._note(self.trainer.global_step, "validation batch", _contents(batch, feed, where))
        if feed.position.batches >= planning.VALIDATION_BATCHES:
            feed.position = Position(epoch=1)

    def on_step_end(self, metrics: dict[str, float]) -> None:
        trace, step = self.trace, self.trainer.global_step
        trace.last_step = step
        self._note(step, "metric", {name: fingerprint(value) for name, value in metrics.items()})
        self._note(step, "value", self._values())
        self._note(step, "tensor", self._tensors())
        self._plan()
        begin = trace.first_step if self._assignment.begin is None else self._assignment.begin
        if step == begin + planning.EARLY_VALIDATION or step + 1 == trace.planned_end:
            self._have_validated()
        if self._is_last(step):
            self.trainer.supervisor.request_stop()
            trace.at_end = self._attributes()

    def on_validation_end(self, metrics: dict[str, float]) -> None:
        step = self.trainer.global_step
        self.trace.validations.append(step)
        self._note(step, "validation metric", {name: fingerprint(value) for name, value in metrics.items()})

    def on_epoch_end(self) -> None:
        self.trace.epoch_ends.append(self.trainer.global_step)
        if self._is_last(self.trainer.global_step):
            self.trace.at_end = self._attributes()

    def on_end(self) -> None:
        self.trace.at_end = self.trace.at_end or self._attributes()  # the run is shorter than the check

    def _is_last(self, step: int) -> bool:
        return step == (self._assignment.stop or self.trace.planned_end)

    def _plan(self) -> None:
        self._step_ends.append(time.monotonic())
        if self.trace.planned_end is None and len(self._step_ends) == planning.TIMED_STEPS:
            pace = min(later - earlier for earlier, later in zip(self._step_ends, self._step_ends[1:], strict=False))
            per_epoch = self._feeds["train_data"].batches_per_epoch()
            self.trace.planned_end = self.trace.first_step + planning.length(per_epoch, pace)

    def _have_validated(self) -> None:
        progress = self.trainer._run.progress
        if "validation" not in progress.owed:
            progress.owed = (progress.owed[0], "validation", *progress.owed[1:])  # the first is this very event

    def _note(self, step: int, kind: Kind, prints: Mapping[str, Print]) -> None:
        self.trace.sightings += (Sighting(step, kind, name, value) for name, value in prints.items())

    def _tensors(self) -> dict[str, Print]:
        run = self.trainer._run
        blobs = run.live.blobs(is_chief=True) | (run.average.blobs() if run.average else {})
        return {name: of_blob(blob) for name, blob in blobs.items()}

    def _values(self) -> dict[str, Print]:
        run = self.trainer._run
        tracked = {f"{name}.state_dict()": value for name, value in run.live.tracked_values().items()}
        return dict(walk({"self.state": run.user} | tracked | run.schedules.rates()))

    def _attributes(self) -> dict[str, Print]:
        trainer = self.trainer
        datasets = {f"{name}()": feed.loader.recipe.dataset for name, feed in self._feeds.items()}
        samplers = {f"{name}().sampler": feed.loader.recipe.sampler for name, feed in self._feeds.items()}
        own = {f"self.{name}": value for name, value in vars(trainer).items()}
        listeners = (
            getattr(hook, "__self__", None) for event in trainer._made.hooks._hooks.values() for _, hook in event
        )
        callbacks = {type(listener).__name__: listener for listener in listeners if listener is not None}
        roots = datasets | samplers | callbacks | own
        roots |= _shared_by(type(trainer), *map(type, datasets.values()))
        saved = dict(walk({"self.state": trainer.state})) | self._tensors()
        self.trace.saved = sorted({*self.trace.saved, *saved})
        return dict(walk(roots, skipping=(trainer, trainer.state, self))) | saved


def _contents(batch: Batch, feed: Feed, where: str) -> dict[str, Print]:
    order = {"the length": feed.length(), f"the sample indices{where}": _listed(batch.indices)}
    pieces = {
        "batch" if len(batch.pieces) == 1 else f"micro-batch {number}": piece.data
        for number, piece in enumerate(batch.pieces, 1)
    }
    return {name: fingerprint(value) for name, value in order.items()} | {
        name + where: value for name, value in walk(pieces)
    }


def _listed(indices: Any) -> list[Any] | None:
    return None if indices is None else list(indices)


def _shared_by(*classes: type) -> dict[str, Any]:
    """Class attributes and module globals of the user's classes, where counters and generators hide too."""
    found: dict[str, Any] = {}
    for kind in (base for each in classes for base in each.__mro__):
        if kind.__module__.partition(".")[0] not in ("resumer", "paddle", *sys.stdlib_module_names):
            module = vars(sys.modules[kind.__module__]) if kind.__module__ in sys.modules else {}
            for owner, names in ((kind.__name__, vars(kind)), (kind.__module__, module)):
                found |= {f"{owner}.{name}": value for name, value in names.items() if not name.startswith("__")}
    return found
