"""The Trainer: a config and a subclass become a loop."""

import math
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from resumer.checkpoint.progress import Score
from resumer.config.loading import ConfigSource, load_config
from resumer.data import collation
from resumer.data.batches import Batch
from resumer.engine import evaluation
from resumer.engine.construction import Construction, metrics_of
from resumer.engine.lifecycle import Host
from resumer.engine.validation import Validation
from resumer.errors import ConfigError
from resumer.metrics.means import Means, floats, scalars
from resumer.supervisor import Supervisor


@dataclass(frozen=True)
class Result:
    """How a start ended. `metrics` are those of the latest validation, or else of the latest training row."""

    status: Literal["finished", "stopped"]
    step: int
    metrics: dict[str, float]
    best: Score | None


class Trainer:
    """Subclass it with `build_model`, `train_data` and `train_step`, and call `run()`.

    Saved without being asked: the dict `self.state`, and every attribute not starting with `_` that has
    `state_dict` and `set_state_dict` once the `build_*` and `*_data` hooks have run.
    """

    model: Any = None
    optimizer: Any = None
    supervisor: Supervisor

    def __init__(self, config: ConfigSource, overrides: Iterable[str] = (), callbacks: Sequence[Any] = ()) -> None:
        self.config = load_config(config, overrides)
        if self.config.run_dir is None:
            self.config = load_config(self.config, [f"run_dir=runs/{type(self).__name__.lower()}"])
        self._state: dict[Any, Any] = {}
        self._made = Construction(self, Trainer, callbacks)

    # What a subclass describes

    def build_model(self) -> Any:
        """A `paddle.nn.Layer`, or a dict of them. Becomes `self.model`."""
        raise ConfigError(f"{type(self).__name__} must define build_model(self)")

    def train_data(self) -> Any:
        """A Dataset, an IterableDataset, a tuple of arrays, a DataLoader, or anything with len() and []."""
        raise ConfigError(f"{type(self).__name__} must define train_data(self)")

    def val_data(self) -> Any:
        """The same for validation; None for none."""

    def train_step(self, batch: Any) -> Any:
        """A loss tensor, or a dict of scalars that has "loss". It may call `self.supervisor.minimize` itself."""
        raise ConfigError(f"{type(self).__name__} must define train_step(self, batch)")

    def val_step(self, batch: Any) -> Any:
        """A dict of scalars and `paddle.metric.Metric` objects. Runs in eval mode, without gradients."""
        return self.train_step(batch)

    def build_optimizer(self) -> Any:
        """An optimizer, or a dict of them. Becomes `self.optimizer`. By default, the `optimizer` section's."""
        return self._made.configured_optimizer()

    def build_scheduler(self) -> Any:
        """A scheduler for `self.optimizer`, a dict of them, or None. By default, the `scheduler` section's."""
        return self._made.scheduling.configured()

    def collate(self, samples: list[Any]) -> Any:
        """A list of samples as one batch. Runs in the workers, if there are any."""
        return collation.collate(samples)

    def input_spec(self) -> Any:
        """The model's inputs as a list of `paddle.static.InputSpec`, for export. None takes them from a batch."""

    def on_start(self) -> None:
        """After the restore, at every start."""

    def on_step_end(self, metrics: dict[str, float]) -> None:
        """After each update."""

    def on_validation_end(self, metrics: dict[str, float]) -> None:
        """After each validation."""

    def on_epoch_end(self) -> None:
        """After the step that ends an epoch, and its validation."""

    def on_end(self) -> None:
        """After the last save of a start, be it finished or stopped."""

    # What it can read

    @property
    def state(self) -> dict[Any, Any]:
        """Your own values. They are saved, and come back with their types."""
        return self._state

    @state.setter
    def state(self, values: dict[Any, Any]) -> None:
        values = dict(values)
        self._state.clear()
        self._state.update(values)

    @property
    def global_step(self) -> int:
        """The number of finished steps."""
        return self.supervisor.global_step if hasattr(self, "supervisor") else 0

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return self.supervisor.epoch if hasattr(self, "supervisor") else 0

    @property
    def total_steps(self) -> int | None:
        """The run's length, for `build_scheduler`; None for epochs of a stream."""
        return self._made.scheduling.horizon.steps

    # The loop

    def run(self) -> Result:
        """Start the run, or continue it."""
        with self._build() as sv:
            try:
                self._start()
                while not self._life.boundary():
                    metrics = sv._step(self._train_on(self._life.take("")))
                    self._close_step(metrics)
            finally:
                if sv.status in ("finished", "stopped"):
                    self._emit("on_end")
        latest = self._run.logbook.latest
        status: Any = sv.status
        return Result(
            status, sv.global_step, dict(latest["validation"] or latest["train"]), self._run.progress.scores.best
        )

    def _train_on(self, batch: Batch) -> dict[str, Any]:
        sv, stepping, updater = self.supervisor, self._life.stepping, self._run.updater
        self._made.check_unreplaced()
        if stepping.guard.passed and stepping.guard.passed.policy == "rollback":
            return {"loss": math.nan}
        means = Means()
        for piece in batch.pieces:
            passes = updater.backward_passes
            with sv.autocast():
                metrics = metrics_of(self.train_step(stepping.present(self._feed, batch, piece)), "train_step")
            if updater.backward_passes == passes:
                if "loss" not in metrics:
                    raise ConfigError(
                        f'train_step must return a loss, or a dict that has "loss"; it gave {list(metrics)}'
                    )
                sv.minimize(metrics["loss"])
            metrics = scalars(metrics, "train_step")
            means.add(metrics, piece.size)
        return stepping.keep_ranks_in_step(batch, dict(metrics) if len(batch.pieces) == 1 else means.values())

    def _close_step(self, metrics: dict[str, Any]) -> None:
        stepping, progress = self._life.stepping, self._run.progress
        if stepping.guard.rollback_due:
            return
        validates = stepping.cadence.due("validate", self.config.validate.every)
        progress.owed = (
            ("on_step_end",) + ("validation",) * validates + ("on_epoch_end",) * stepping.cadence.epoch_ended
        )
        if self._made.hooks.has("on_step_end"):
            self._emit("on_step_end", floats(metrics))
        progress.owed = progress.owed[1:]
        self._settle()

    def _settle(self) -> None:
        """Do what the step still owes. A stop may cut the validation short; the checkpoint then records the rest."""
        progress = self._run.progress
        while True:
            ends_unvalidated = self._run.at_end and self._made.validation and progress.validated_at != progress.step
            if ends_unvalidated and "validation" not in progress.owed:
                progress.owed = ("validation", *progress.owed)
            if not progress.owed:
                return
            if progress.owed[0] != "validation":
                self._emit(progress.owed[0])
            elif self._made.validation and not self._validate(self._made.validation):
                return
            progress.owed = progress.owed[1:]

    def _validate(self, validation: Validation) -> bool:
        try:
            outcome = validation.run(self._life.pending_stop)
        except Exception:
            self._life.save_before_failing()
            raise
        if isinstance(outcome, str):
            self._life.agreed_stop = outcome
            return False
        self._run.progress.validated_at = self.global_step
        self.supervisor._log_validation(outcome)
        self._emit("on_validation_end", dict(outcome))
        return True

    def _emit(self, event: str, *arguments: Any) -> None:
        self._made.hooks.call(event, self.global_step, *arguments)

    def _build(self) -> Supervisor:
        if hasattr(self, "supervisor"):
            if self.supervisor.status == "running":
                raise ConfigError("run() and evaluate() cannot be called while this trainer runs")
            del self.supervisor
        began, objects = time.monotonic(), self._made.build()
        host = Host(self._made.plan, self._start, self._settle, time.monotonic() - began)
        self.supervisor = Supervisor._hosted(self.config, host, self._state, **objects)
        self._life, self._run = self.supervisor._life, self.supervisor._state
        self._feed = self._made.connect(self._run)
        return self.supervisor

    def _start(self) -> None:
        self._made.announce(self._run.console)
        self._emit("on_start")
        self.supervisor._align(self._feed, self._made.plan)
        self._settle()

    def evaluate(self, at: int | str | os.PathLike[str] | None = "best") -> dict[str, float]:
        """Validate a checkpoint: "best", a step, a path, or None for the latest. The run folder is only read.

        Afterwards `self.model` holds that checkpoint's weights.
        """
        self._restore(at)
        if not self._made.validation:
            raise ConfigError(f"{type(self).__name__} must define val_data(self) to be evaluated")
        outcome = self._made.validation.run(lambda: None)
        assert not isinstance(outcome, str)
        return outcome

    def _restore(self, at: int | str | os.PathLike[str] | None) -> None:
        """Build everything, and load a checkpoint without entering the run."""
        self._build()
        evaluation.load(self._run, at)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker gets the trainer for the sake of `collate`, and has no use for the run's live objects."""
        live = {"model", "optimizer", "supervisor", "_made", "_life", "_run", "_feed"}
        return {name: value for name, value in vars(self).items() if name not in live}
