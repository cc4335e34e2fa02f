"""The Supervisor: the front end for a loop that the user writes."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import wraps
from types import TracebackType
from typing import Any

import paddle
from tensorboardX import SummaryWriter

from resumer.config.intervals import Interval
from resumer.config.mistakes import validated
from resumer.config.schema import Places
from resumer.data.batches import Batch
from resumer.data.feed import Feed
from resumer.data.recipe import Recipe
from resumer.engine.engine import Engine, Next, Phase, Status, run_folder
from resumer.errors import ConfigError
from resumer.importing.opening import Checkpoint, public
from resumer.metrics.means import floats, scalars
from resumer.optim import precision
from resumer.state.live import LiveObjects
from resumer.state.watch import StepWatch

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
    `track` names further objects of any kind: what training changes in them comes back. The other keywords are the
    config's keys and sections of the same names.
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
        deterministic: bool = True,
        time_limit: str | None = None,
        scheduler_unit: str = "step",
        checkpoint: Section = None,
        validate: Section = None,
        log: Section = None,
        init: Section = None,
        resume: Section = None,
        guard: Section = None,
    ) -> None:
        train: dict[str, Any] = {"steps": steps, "epochs": epochs, "clip_grad_norm": clip_grad_norm}
        sections = {"checkpoint": checkpoint, "validate": validate, "log": log, "init": init, "resume": resume}
        train |= {"amp": amp, "ema": ema, "deterministic": deterministic, "time_limit": time_limit}
        settings = {"run_dir": run_dir or "", "seed": seed, "train": train, "guard": guard}
        settings |= sections | {"scheduler": {"unit": scheduler_unit}}
        config = validated(settings, Places({"": "Supervisor"}), of_own_loop=True)
        live = LiveObjects(run_folder(config).path, model, optimizer, program, track)
        self._engine, self._watch = Engine(config, live), StepWatch(live)
        self._context, self._idle = self._entered(), 0

    @contextmanager
    def _entered(self) -> Iterator[None]:
        engine = self._engine
        with self._watch.watching(), engine.running(), self._refusing_fit():
            try:
                yield
            except Exception as error:
                if not engine.stops.explains(error):
                    raise
                engine.console.warn("the signal also ended a DataLoader's workers; the loop is left here")
            if engine.status == "finished" and not engine.had_finished:
                engine.save_additions()
            elif engine.status == "running" and engine.leave_loop(self._watch.has_begun):
                self._cross_boundary()
            elif engine.phase is Phase.IN_STEP:
                engine.console.warn(
                    f"the loop was left in the middle of step {self.global_step + 1}, so the last checkpoint is "
                    "unchanged; to have it saved, break after sv.step() or call sv.request_stop()"
                )

    @contextmanager
    def _refusing_fit(self) -> Iterator[None]:
        """`Model.fit` in place of a loop would train to its end, and nothing would be counted or saved."""
        fit, engine = paddle.Model.fit, self._engine

        @wraps(fit)
        def unless_in_place_of_a_loop(model: Any, *arguments: Any, **keywords: Any) -> Any:
            models = engine.live.layers.models.values()
            if engine.phase is Phase.RESTORED and any(model.network is own for own in models):
                raise ConfigError(
                    "Model.fit has a loop of its own, which a Supervisor cannot follow.\n"
                    "Remove the Supervisor, and start the script as it was with:  resumer run SCRIPT.py"
                )
            return fit(model, *arguments, **keywords)

        paddle.Model.fit = unless_in_place_of_a_loop
        try:
            yield
        finally:
            paddle.Model.fit = fit

    def _cross_boundary(self) -> None:
        """Go on to the next step, or to the end of the run."""
        engine = self._engine
        while (next_ := engine.boundary()) is not Next.END:
            if next_ is Next.PENDING:  # left by a Trainer that used this folder
                list(engine.pending())
            elif next_ is Next.STEP:
                engine.begin_step()
                self._watch.reset()
                return
        if engine.had_finished:
            engine.curves.close()  # what the code after the loop logs is there already

    def __enter__(self) -> "Supervisor":
        if self.status != "ready":
            raise ConfigError("a Supervisor is entered once; make a new one to continue the run")
        self._context.__enter__()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool | None:
        return self._context.__exit__(kind, error, trace)

    @property
    def global_step(self) -> int:
        """The number of finished steps."""
        return self._engine.progress.step

    @property
    def epoch(self) -> int:
        """The number of finished epochs of the unnamed stream."""
        return self._engine.progress.epoch

    @property
    def status(self) -> Status:
        """After the loop: "finished" or "stopped", or "failed" if an exception ended it."""
        return self._engine.status

    @property
    def state(self) -> dict[Any, Any]:
        """Your own values. They are saved, and come back with their types."""
        return self._engine.live.objects.state

    @property
    def resumed_from(self) -> Checkpoint | None:
        """The checkpoint that this start continues, or None for a new run."""
        return public(self._engine.resumed_from) if self._engine.resumed_from else None

    @property
    def is_chief(self) -> bool:
        """Whether this process is the one that logs and commits. With one process it is."""
        return self._engine.ranks.is_chief

    @property
    def train_writer(self) -> SummaryWriter:
        """tensorboardX's `add_*` calls, on the training curve's run. The step defaults to `global_step`."""
        return self._engine.curves.writers["train"]

    @property
    def validation_writer(self) -> SummaryWriter:
        """The same, on the validation curve's run."""
        return self._engine.curves.writers["validation"]

    def should_stop(self) -> bool:
        """The boundary between two steps: saves if that is due, and says whether the loop must end."""
        is_crossing = self._engine.phase is not Phase.IN_STEP
        must_end = self._reach_step("should_stop")
        if is_crossing:
            self._engine.seed()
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
        """Batches for the rest of the run, epoch after epoch, from the position in the checkpoint.

        `dataset` has len() and [], or is an IterableDataset, a tuple of arrays, or a `paddle.io.DataLoader`, whose
        sampler and settings are then used. A further stream needs a `name`. With several processes, each gets its
        part of every batch.
        """
        self._check_entered("batches")
        if self.status != "running" and self._engine.feeds.main and not name:
            self._engine.console.warn("sv.batches() has already gone through all epochs; remove the loop around it")
        options = {"batch_size": batch_size, "shuffle": shuffle, "drop_last": drop_last, "workers": workers}
        train = validated({"train": options}, Places({"": "sv.batches"})).train
        recipe = Recipe(dataset, train.batch_size, None, train.shuffle, train.drop_last, train.workers, collate)
        self._engine.open_feed(name or "", recipe.checked("the dataset"), stand_in=True)
        return self._batches(name or "")

    def _batches(self, name: str) -> Iterator[Any]:
        engine = self._engine
        while not self._reach_step("batches"):
            feed = engine.feeds[name]
            batch = self._take(feed)
            yield engine.step.present(feed, batch, batch.pieces[0])
        engine.seed()

    def _take(self, feed: Feed) -> Batch:
        """If the batch cannot be loaded and the step has not begun, the run is saved first."""
        try:
            return self._engine.take(feed)
        except Exception:
            if not self._watch.has_begun:
                self._engine.save_before_error()
            raise

    def _reach_step(self, call: str) -> bool:
        """Cross the boundary, unless a step is under way. Says whether the loop must end."""
        self._check_entered(call)
        self._idle += 1
        if self._idle > _MAX_IDLE and self.status == "running":
            raise ConfigError(
                f"the loop went round {_MAX_IDLE:,} times without sv.step(), so nothing was counted or saved"
            )
        if self._engine.phase is not Phase.IN_STEP:
            self._cross_boundary()
        return self.status != "running"

    def _check_entered(self, call: str) -> None:
        if self._engine.status == "ready":
            raise ConfigError(f"sv.{call}() belongs inside `with Supervisor(...) as sv:`")

    def _check_running(self, call: str) -> None:
        if self._engine.status != "running":
            self._check_entered(call)
            raise ConfigError(f"sv.{call}() was called after the run has {self.status}")
        if self._engine.phase is Phase.RESTORED and self._engine.is_at_end:
            raise ConfigError("this run has already finished: ask sv.should_stop() before a step, not only after it")

    def minimize(self, loss: paddle.Tensor, name: str | None = None) -> None:
        """Backward, update, clear the gradients: for the optimizer of that name, or else for all."""
        self._check_running("minimize")
        if not isinstance(loss, paddle.Tensor) or math.prod(loss.shape) != 1:
            found = (
                f"has shape {list(loss.shape)}" if isinstance(loss, paddle.Tensor) else f"is a {type(loss).__name__}"
            )
            raise ConfigError(f"the loss must be a tensor with one value, such as a mean, but it {found}")
        if loss.stop_gradient:
            raise ConfigError("the loss depends on no trainable parameter: is it detached, or is everything frozen?")
        self._engine.step.minimize(loss, name)

    def step(self, /, **metrics: Any) -> None:
        """Count a finished step, move the schedule on, and log the metrics as means over `log.every`."""
        values = scalars(metrics, "sv.step")
        self._check_running("step")
        if self._engine.phase is Phase.STEPPED:
            raise ConfigError(
                "sv.step() was called twice with no boundary in between, so nothing could be saved or stopped.\n"
                "Loop with `for batch in sv.batches(...)` or `while not sv.should_stop()`."
            )
        self._idle = 0
        self._engine.end_step(values)

    def every(self, interval: int | str) -> bool:
        """Whether the step just finished falls on the interval, such as `500`, `"2 epochs"` or `"10 min"`."""
        try:
            parsed = Interval.parse(interval)
            if not parsed.amount:
                raise ValueError("an interval must be more than zero")
        except ValueError as error:
            raise ConfigError(f"sv.every: {error}") from None
        return self._engine.is_due("user", parsed)

    def log(self, split: str, /, **metrics: Any) -> None:
        """Write a "train" or a "validation" row. The latter drives the best score, patience and ReduceOnPlateau."""
        if split not in ("train", "validation"):
            raise ConfigError(f'sv.log: the split is "train" or "validation", not {split!r}')
        values = floats(scalars(metrics, "sv.log"))
        if split == "validation":
            self._engine.log_validation(values)
        else:
            self._engine.logbook.write(split, self.global_step, values)

    def autocast(self) -> AbstractContextManager[Any]:
        """The context for forward passes under `amp`. It does nothing if that is not set."""
        return precision.autocast(self._engine.config.train.amp)

    def averaged(self) -> AbstractContextManager[None]:
        """A context in which the model holds the moving average of `ema`. It does nothing if that is not set."""
        return self._engine.average.applied() if self._engine.average else nullcontext()

    def save(self) -> None:
        """Save now if the step is complete, or else at its boundary. Returns once training may go on."""
        self._check_entered("save")
        self._engine.save()

    def wait(self) -> None:
        """Return once every save is durable. Raises StorageError if the latest has failed."""
        self._engine.writer.wait()

    def request_stop(self) -> None:
        """Save and leave the loop at the next boundary, with status "stopped". Any thread may call it."""
        self._engine.stops.request("request_stop")

    def finish(self) -> None:
        """End the run for good at the next boundary, with status "finished"."""
        self._engine.finish()


class HookSupervisor(Supervisor):
    """`Trainer.supervisor`: the same calls, for hooks. The Trainer's loop has the boundaries, so these make none."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def __enter__(self) -> "Supervisor":
        raise ConfigError("a Trainer enters its Supervisor itself: call run()")

    def should_stop(self) -> bool:
        return self._reach_step("should_stop")

    def _reach_step(self, call: str) -> bool:
        self._check_entered(call)
        return self.status != "running"

    def _take(self, feed: Feed) -> Batch:
        if self._engine.live.layers.is_evaluating:
            raise ConfigError("validation would use up a training stream: define val_step, and take none there")
        return self._engine.take(feed)

    def minimize(self, loss: paddle.Tensor, name: str | None = None) -> None:
        if not self._engine.live.layers.is_evaluating:  # train_step serves as val_step by default
            super().minimize(loss, name)

    def step(self, /, **metrics: Any) -> None:
        raise ConfigError("a Trainer counts its steps itself: return the metrics from train_step")
