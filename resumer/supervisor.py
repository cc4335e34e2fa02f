"""The Supervisor: owns the step, and decides when to restore, save, log and stop."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import TracebackType
from typing import Any

import paddle
from tensorboardX import SummaryWriter

from resumer.config.intervals import Interval
from resumer.config.mistakes import validated
from resumer.config.schema import Config, Places
from resumer.data.feed import Feed
from resumer.data.recipe import Recipe
from resumer.engine import resuming
from resumer.engine.assembly import assemble
from resumer.engine.lifecycle import Host, Lifecycle, Phase, Status
from resumer.errors import ConfigError
from resumer.importing.opening import Checkpoint, public
from resumer.metrics.means import floats, scalars
from resumer.optim import precision

_MAX_IDLE = 10_000  # batches and calls of should_stop() without a step
Section = Mapping[str, Any] | None


class Supervisor:
    """Makes your own training loop resumable, bit for bit.

    >>> with Supervisor("runs/a", model=model, optimizer=opt, steps=10_000) as sv:   # locks, restores
    ...     for x, y in sv.batches(dataset, batch_size=64):
    ...         loss = F.cross_entropy(model(x), y)
    ...         sv.minimize(loss)
    ...         sv.step(loss=loss)

    `model` and `optimizer` are each one object or a dict of them; `program` stands in for both in a static graph.
    `track` names further objects that have `state_dict` and `set_state_dict`. The other keywords are the config's
    keys and sections of the same names.
    """

    def __init__(
        self,
        run_dir: str | os.PathLike[str],
        *,
        model: Any = None,
        optimizer: Any = None,
        program: Any = None,
        track: Mapping[str, Any] | None = None,
        seed: int = 0,
        steps: int | None = None,
        epochs: int | None = None,
        clip_grad_norm: float | None = None,
        amp: Section = None,
        ema: Section = None,
        time_limit: str | None = None,
        scheduler_unit: str = "step",
        checkpoint: Section = None,
        validate: Section = None,
        log: Section = None,
        init: Section = None,
        resume: Section = None,
        guard: Section = None,
    ) -> None:
        train = {"steps": steps, "epochs": epochs, "clip_grad_norm": clip_grad_norm, "amp": amp, "ema": ema}
        sections = {"checkpoint": checkpoint, "validate": validate, "log": log, "init": init, "resume": resume}
        settings = {"run_dir": run_dir or "", "seed": seed, "train": train | {"time_limit": time_limit}, "guard": guard}
        config = validated(settings | sections | {"scheduler": {"unit": scheduler_unit}}, Places({"": "Supervisor"}))
        config._of_own_loop = True
        self._set_up(config, None, {}, model=model, optimizer=optimizer, program=program, track=track)

    def _set_up(self, config: Config, host: Host | None, user_state: dict[Any, Any], **objects: Any) -> None:
        self._state = assemble(config, user_state, **objects)
        self._life = Lifecycle(self._state, host)
        self._context = self._life.entered()
        self._is_hosted, self._idle = host is not None, 0
        self._told_of_monitor = False

    @classmethod
    def _hosted(cls, config: Config, host: Host, user_state: dict[Any, Any], **objects: Any) -> "Supervisor":
        supervisor = cls.__new__(cls)
        supervisor._set_up(config, host, user_state, **objects)
        return supervisor

    def __enter__(self) -> "Supervisor":
        if self._life.status != "ready":
            raise ConfigError("a Supervisor is entered once; make a new one to continue the run")
        self._context.__enter__()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._context.__exit__(kind, error, trace)

    @property
    def global_step(self) -> int:
        """The number of finished steps."""
        return self._state.progress.step

    @property
    def epoch(self) -> int:
        """The number of finished epochs of the unnamed stream."""
        return self._state.progress.epoch

    @property
    def status(self) -> Status:
        """After the loop: "finished" or "stopped", or "failed" if an exception ended it."""
        return self._life.status

    @property
    def state(self) -> dict[Any, Any]:
        """Your own values. They are saved, and come back with their types."""
        return self._state.user

    @property
    def resumed_from(self) -> Checkpoint | None:
        """The checkpoint that this start continues, or None for a new run."""
        return public(self._life.resumed_from) if self._life.resumed_from else None

    @property
    def is_chief(self) -> bool:
        """Whether this process is the one that logs and commits. With one process it is."""
        return self._state.ranks.is_chief

    @property
    def train_writer(self) -> SummaryWriter:
        """tensorboardX's `add_*` calls, on the training curve's run. The step defaults to `global_step`."""
        return self._state.curves.writers["train"]

    @property
    def validation_writer(self) -> SummaryWriter:
        """The same, on the validation curve's run."""
        return self._state.curves.writers["validation"]

    def should_stop(self) -> bool:
        """The boundary between two steps: saves if that is due, and says whether the loop must end."""
        crossing = self._life.phase is not Phase.IN_STEP and not self._is_hosted
        must_end = self._reach_boundary("should_stop")
        if crossing:
            self._life.seed()
        return must_end

    def batches(
        self,
        dataset: Any,
        batch_size: int = 32,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        workers: int = 0,
        collate: Callable[[list[Any]], Any] | None = None,
        name: str | None = None,
    ) -> Iterator[Any]:
        """Batches for the rest of the run, epoch after epoch, from where the checkpoint stood.

        `dataset` has len() and [], or is an IterableDataset, a tuple of arrays, or a `paddle.io.DataLoader`, whose
        sampler and settings are then used. A further stream needs a `name`. With several processes, each gets its
        part of every batch.
        """
        self._life.check_entered("batches")
        if self.status != "running" and self._state.feeds.main and not name:
            self._state.console.warn("sv.batches() has already gone through all epochs; remove the loop around it")
        options = {"batch_size": batch_size, "shuffle": shuffle, "drop_last": drop_last, "workers": workers}
        train = validated({"train": options}, Places({"": "sv.batches"})).train
        recipe = Recipe(dataset, train.batch_size, None, train.shuffle, train.drop_last, train.workers, collate)
        feed, edits = self._state.feeds.bind(name or "", recipe.checked("the dataset"), stand_in=True)
        resuming.report(self._state, resuming.Changes(edits))
        self._align(feed, None)
        return self._batches(feed)

    def _align(self, feed: Feed, plan: resuming.Planner | None) -> None:
        """The epoch is the unnamed stream's, which jumps if an edit has ended the epoch that was saved."""
        resized = feed.reconcile()
        if (
            feed is self._state.feeds.main
            and (resized or feed.position.epoch != self.epoch)
            and not self._state.feeds.taken
        ):
            resuming.follow_the_data(self._state, plan)
            self._life.stepping.restart_cadence()

    def _batches(self, feed: Feed) -> Iterator[Any]:
        while not self._reach_boundary("batches"):
            if self._state.validating:
                raise ConfigError("validation would use up a training stream: define val_step, and take none there")
            batch = self._life.take(feed.loader.name)
            yield self._life.stepping.present(feed, batch, batch.pieces[0])
        self._life.seed()

    def _reach_boundary(self, call: str) -> bool:
        self._life.check_entered(call)
        if self._is_hosted:  # the Trainer's loop has the boundaries, so a hook must not make one
            return self.status != "running"
        self._idle += 1
        if self._idle > _MAX_IDLE and self.status == "running":
            raise ConfigError(
                f"the loop went round {_MAX_IDLE:,} times without sv.step(), so nothing was counted or saved"
            )
        return self._life.boundary()

    def minimize(self, loss: paddle.Tensor, name: str | None = None) -> None:
        """Backward, update, clear the gradients: for the optimizer of that name, or else for all."""
        if self._state.validating:  # train_step serves as val_step by default
            return
        self._life.check_running("minimize")
        if not isinstance(loss, paddle.Tensor) or math.prod(loss.shape) != 1:
            found = (
                f"has shape {list(loss.shape)}" if isinstance(loss, paddle.Tensor) else f"is a {type(loss).__name__}"
            )
            raise ConfigError(f"the loss must be a tensor with one value, such as a mean, but it {found}")
        if loss.stop_gradient:
            raise ConfigError("the loss depends on no trainable parameter: is it detached, or is everything frozen?")
        self._life.stepping.minimize(loss, name)

    def step(self, /, **metrics: Any) -> None:
        """Count a finished step, move the schedule on, and log the metrics as means over `log.every`."""
        self._step(scalars(metrics, "sv.step"))

    def _step(self, metrics: dict[str, Any]) -> dict[str, Any]:
        self._life.check_running("step")
        if self._life.phase is Phase.STEPPED:
            raise ConfigError(
                "sv.step() was called twice with no boundary in between, so nothing could be saved or stopped.\n"
                "Loop with `for batch in sv.batches(...)` or `while not sv.should_stop()`."
            )
        self._life.phase, self._idle = Phase.STEPPED, 0
        return self._life.stepping.finish(metrics)

    def every(self, interval: int | str) -> bool:
        """Whether the step just finished falls on the interval, such as `500`, `"2 epochs"` or `"10 min"`."""
        try:
            parsed = Interval.parse(interval)
            if not parsed.amount:
                raise ValueError("an interval must be more than zero")
        except ValueError as error:
            raise ConfigError(f"sv.every: {error}") from None
        return self._life.stepping.cadence.due("user", parsed)

    def log(self, split: str, /, **metrics: Any) -> None:
        """Write a "train" or a "validation" row. The latter drives the best score, patience and ReduceOnPlateau."""
        if split not in ("train", "validation"):
            raise ConfigError(f'sv.log: the split is "train" or "validation", not {split!r}')
        values = floats(scalars(metrics, "sv.log"))
        if split == "validation" and (self._state.ranks.size > 1 or self._life.phase is Phase.IN_STEP):
            self._life.unscored |= values  # only the boundary has every rank's word, and a step that can be saved
            self._state.logbook.write(split, self.global_step, values)
        elif split == "validation":
            self._log_validation(values)
        else:
            self._state.logbook.write(split, self.global_step, values)

    def _log_validation(self, metrics: dict[str, float]) -> None:
        state, monitor = self._state, self._state.config.validate.monitor
        place = state.take_score(metrics)
        self._life.checkpointing.requested |= place is not None
        state.logbook.write("validation", self.global_step, metrics, "  (best)" * (place == 0))
        if monitor not in metrics and state.progress.scores.scored_at is None and not self._told_of_monitor:
            self._told_of_monitor = True
            state.console.warn(
                f"no best checkpoint is kept, as this validation has no {monitor!r}; "
                f"set validate's monitor to one of {list(metrics)}, and its mode to min or max"
            )

    def autocast(self) -> AbstractContextManager[Any]:
        """The context for forward passes under `amp`. It does nothing if that is not set."""
        return precision.autocast(self._state.config.train.amp)

    def averaged(self) -> AbstractContextManager[None]:
        """A context in which the model holds the moving average of `ema`. It does nothing if that is not set."""
        return self._state.average.applied() if self._state.average else nullcontext()

    def save(self) -> None:
        """Save now if the step is whole, or else at its boundary. Returns once training may go on."""
        self._life.check_entered("save")
        self._life.save()

    def wait(self) -> None:
        """Return once every save is durable. Raises StorageError if the latest has failed."""
        self._life.checkpointing.wait()

    def request_stop(self) -> None:
        """Save and leave the loop at the next boundary, with status "stopped". Any thread may call it."""
        self._life.stops.request("request_stop")

    def finish(self) -> None:
        """End the run for good at the next boundary, with status "finished"."""
        self._life.finish()
