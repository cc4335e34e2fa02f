"""Records what a trainer does, and has the start end at the appointed step."""

import sys
import time
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from resumer.check import planning
from resumer.check.fingerprints import fingerprint, of_blob, walk
from resumer.check.trace import Assignment, Kind, Print, Sighting, Trace
from resumer.data.batches import Batch
from resumer.data.feed import Feed
from resumer.engine.observer import Observer, RunView
from resumer.engine.rules import VALIDATION
from resumer.metrics.means import floats
from resumer.state.part import Captured
from resumer.state.walk.kinds import Kind as ObjectKind
from resumer.state.walk.kinds import own_dict
from resumer.trainer import Trainer, construction_of


class Tracer(Observer):
    def __init__(self, assignment: Assignment, trainer: Trainer) -> None:
        self._assignment, self._trainer, self._construction = assignment, trainer, construction_of(trainer)
        self.trace = Trace(planned_end=assignment.end)
        self._batches_per_epoch: int | None = None
        self._step_ends: list[float] = []
        self._unsaved_at_start: dict[str, Print] = {}
        self._construction.probe.observers.append(self)
        self._construction.probe.validation_batches = planning.VALIDATION_BATCHES

    def on_start(self, run: RunView) -> None:
        trace, assignment = self.trace, self._assignment
        if trace.at_start:  # after a rollback
            return
        trace.first_step = trace.last_step = run.progress.step
        if trace.planned_end is None and assignment.steps:
            trace.planned_end = trace.first_step + assignment.steps
        begin = trace.first_step if assignment.begin is None else assignment.begin
        self._construction.probe.validate_also_at.add(begin + planning.EARLY_VALIDATION)
        self._plan()
        trace.at_start = self._attributes(run.capture())
        self._unsaved_at_start = self._out_of_reach()
        if not assignment.resumes:
            self._note(trace.first_step, "tensor", _tensors(run.capture()))

    def on_batch(self, stream: Feed, batch: Batch) -> None:
        step = self._trainer.global_step
        if not stream.loader.name:
            self._batches_per_epoch = stream.batches_per_epoch()
            self._note(step + 1, "batch", _contents(batch, stream, ""))
        elif stream.loader.name == VALIDATION:
            where = f" from sample {batch.offset}" if batch.offset else ""
            self._note(step, "validation batch", _contents(batch, stream, where))

    def on_step(self, run: RunView, metrics: Mapping[str, Any]) -> None:
        trace, step, captured = self.trace, run.progress.step, run.capture()
        trace.last_step = step
        if run.progress.epoch > run.progress.epoch_before:
            trace.epoch_ends.append(step)
        self._note(step, "metric", {name: fingerprint(value) for name, value in floats(metrics).items()})
        self._note(step, "value", _values(captured, self._trainer.state))
        self._note(step, "tensor", _tensors(captured))
        self._note_unsaved()
        self._step_ends.append(time.monotonic())
        self._plan()
        if step == (self._assignment.stop or trace.planned_end):
            self._trainer.supervisor.request_stop()

    def on_validation(self, run: RunView, metrics: Mapping[str, float]) -> None:
        self.trace.validations.append(run.progress.step)
        self._note(run.progress.step, "validation metric", {name: fingerprint(v) for name, v in metrics.items()})

    def on_end(self, run: RunView) -> None:
        self.trace.at_end = self._attributes(run.capture())
        self._note_unsaved()

    def _out_of_reach(self) -> dict[str, Print]:
        """What a checkpoint's walk does not follow: private attributes, globals, closures, and what is too large."""
        built, baseline = self._construction.built, self._construction.built.live.objects.tracker.baseline
        owners = {"self": self._trainer} | {type(each).__name__: each for each in built.callbacks.values()}
        roots = {
            f"{o}.{name}": v for o, owner in owners.items() for name, v in own_dict(owner).items() if name[0] == "_"
        }
        roots |= _shared_by(type(self._trainer), type(built.train_data.dataset))
        followed = {
            key for key, node in baseline.nodes.items() if type(node.kind) is not ObjectKind or node.parent is None
        }
        found = dict(walk(roots, skipping=followed))
        for node in baseline.nodes.values():
            found |= dict(walk({node.name: node.value}, followed)) if type(node.value) is FunctionType else {}
        return found | {node.name: fingerprint(node.value) for node in baseline.unwatched}

    def _note_unsaved(self) -> None:
        """After a capture, which has found what it cannot hold."""
        before, now = self._unsaved_at_start, self._out_of_reach()
        changed = [name for name in {**before, **now} if before.get(name) != now.get(name)]
        changed = [name for name in changed if not now.get(name, Print("")).is_generator or name.startswith("self.")]
        lost = [loss.name for loss in self._construction.built.live.objects.tracker.losses]
        self.trace.unsaved = list(dict.fromkeys([*self.trace.unsaved, *changed, *lost]))

    def _plan(self) -> None:
        """Choose the length once the pace is known, and have the step before the last validated."""
        trace = self.trace
        if trace.planned_end is None and len(self._step_ends) == planning.TIMED_STEPS:
            pace = min(later - earlier for earlier, later in zip(self._step_ends, self._step_ends[1:], strict=False))
            trace.planned_end = trace.first_step + planning.length(self._batches_per_epoch, pace)
        if trace.planned_end is not None:
            self._construction.probe.validate_also_at.add(trace.planned_end - 1)

    def _note(self, step: int, kind: Kind, prints: Mapping[str, Print]) -> None:
        self.trace.sightings += (Sighting(step, kind, name, value) for name, value in prints.items())

    def _attributes(self, captured: Captured) -> dict[str, Print]:
        trainer, built = self._trainer, self._construction.built
        recipes = {name: r for name, r in (("train_data()", built.train_data), ("val_data()", built.val_data)) if r}
        datasets = {name: recipe.dataset for name, recipe in recipes.items()}
        samplers = {f"{name}.sampler": recipe.sampler for name, recipe in recipes.items()}
        own = {f"self.{name}": value for name, value in vars(trainer).items()}
        callbacks = {type(callback).__name__: callback for callback in built.callbacks.values()}
        roots = datasets | samplers | callbacks | own
        roots |= _shared_by(type(trainer), *map(type, datasets.values()))
        saved = dict(walk({"self.state": trainer.state})) | _tensors(captured)
        self.trace.saved = sorted({*self.trace.saved, *saved, *built.live.objects.restored_names})
        return dict(walk(roots, skipping={id(trainer.state), *map(id, built.live.layers.tensors().values())})) | saved


def _tensors(captured: Captured) -> dict[str, Print]:
    return {name: of_blob(blob) for name, blob in captured.tensors.items()}


def _values(captured: Captured, state: Mapping[Any, Any]) -> dict[str, Print]:
    values = captured.values
    tracked = {f"{name}.state_dict()": value for name, value in values["tracked"].items()}
    return dict(walk({"self.state": state} | tracked | values["rates"]))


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
