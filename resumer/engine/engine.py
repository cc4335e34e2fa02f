"""The Engine: owns a run's progress, and decides between two steps whether to restore, save or stop."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from functools import partial
from typing import Any, Literal

from resumer.checkpoint import fit
from resumer.checkpoint.progress import Progress, Scores
from resumer.checkpoint.stored import StoredCheckpoint
from resumer.config.edits import Edit
from resumer.config.intervals import Cadence, Interval, Moment
from resumer.config.schema import Config
from resumer.data import seeding
from resumer.data.batches import Batch
from resumer.data.feed import Feed
from resumer.data.feeds import Feeds
from resumer.data.recipe import Recipe
from resumer.distributed import group
from resumer.engine import environment, messages, rules
from resumer.engine.agreement import Agreement
from resumer.engine.doubts import Doubts
from resumer.engine.guard import Guard
from resumer.engine.journal import Journal
from resumer.engine.mirroring import Mirroring
from resumer.engine.observer import Observer, RunView
from resumer.engine.restore import Rebuild, Restored, Restorer, RunLength, rate_lines
from resumer.engine.rules import VALIDATION, Task
from resumer.engine.saver import Saver
from resumer.engine.scored_with import ScoredWith
from resumer.engine.scoring import Scoring
from resumer.engine.step import Outcome, Step
from resumer.engine.stops import Stops, is_from_a_signal
from resumer.engine.structure import Structure
from resumer.engine.writer import Writer
from resumer.errors import CheckpointError, ConfigError, ResumerError
from resumer.metrics.console import Console
from resumer.metrics.curves import Curves
from resumer.metrics.logbook import Logbook, Place
from resumer.optim import precision
from resumer.optim.average import Average
from resumer.optim.schedule import Planner, Schedules
from resumer.runfolder.folder import RunFolder
from resumer.runfolder.search import Choice
from resumer.state.frozen import FrozenWeights
from resumer.state.live import LiveObjects
from resumer.state.part import Part, Parts, Remark
from resumer.wording import listing

Status = Literal["ready", "running", "finished", "stopped", "failed"]


class Next(Enum):
    """What the front end is to do after a boundary."""

    RESTORED = auto()  # nothing, but it should know that the state has jumped: at the start, and after a rollback
    PENDING = auto()  # the tasks of `pending()`
    STEP = auto()
    END = auto()


class Phase(Enum):
    RESTORED = auto()  # the front end has not heard of it yet
    STARTING = auto()  # it has, and may be running its hooks
    STARTED = auto()  # no step has begun since
    IN_STEP = auto()  # the loop may be changing anything
    STEPPED = auto()  # a step is counted, and the next has not begun


def run_folder(config: Config) -> RunFolder:
    if config.run_dir is None:
        raise config.mistake("run_dir", "a config that is not a file has no name to derive it from; set it")
    return RunFolder.at(config.run_dir)


class Engine:
    """One start of a run. Making it touches nothing on disk; `running()` locks the folder and restores.

    `seconds_spent` count towards the time limit, as they do towards a queue's. `trained` stands in for the parts of
    `live`, for a front end that finds its models only as it goes. `folder` is the config's, as it was found earlier.
    """

    def __init__(
        self,
        config: Config,
        live: LiveObjects,
        *,
        planner: Planner | None = None,
        tasks: Sequence[Task] = (),
        observers: Sequence[Observer] = (),
        rebuild: Rebuild | None = None,
        seconds_spent: float = 0.0,
        trained: Part | None = None,
        folder: RunFolder | None = None,
    ) -> None:
        self.config, self.live, self._tasks, self._observers = config, live, tasks, observers
        self.folder, self.ranks, train = folder or run_folder(config), group.join(), config.train
        folder, ranks = self.folder, self.ranks
        if live.program and (train.amp or train.ema or train.clip_grad_norm or ranks.size > 1):
            raise ConfigError(
                "amp, ema, clip_grad_norm and several processes need a model; a program must build them in"
            )
        precision.prepare(train.amp, list(live.layers.models.values()), [o.plain for o in live.optimizers.values()])

        self.console = console = Console(speaks=ranks.is_chief)
        self.curves = curves = Curves(folder.path, lambda: self._progress.step, console.warn, config.log.visualdl)
        self.logbook = Logbook(console, curves)
        self.feeds = Feeds(config, ranks, console.say, live.objects)
        self.schedules = Schedules(live, config.scheduler.unit, folder.path, planner)
        self.average = Average(live.layers, train.ema.decay, ranks.is_chief) if train.ema else None
        self.stops = Stops(folder, train.time_limit, seconds_spent, ranks.is_chief)
        self._journal = Journal(folder, config, ranks, console, curves)
        self.guard = Guard(config.guard.on_nan, live, self._journal, console)
        self.step = Step(config, live, ranks, self.feeds, self.schedules, self.guard)
        frozen = FrozenWeights(live.layers, ranks.rank, ranks.exchange)
        self._parts = Parts(
            Parts(live.objects, trained) if trained else live.parts(ranks.is_chief),
            frozen,
            self.average,
            self.step.parts,
            self.logbook,
            ScoredWith(config, lambda: self._progress.step) if planner else None,
            self.feeds,
            RunLength(config, self.feeds, self.schedules) if planner else None,
            self.schedules,
        )
        self._restorer = Restorer(config, self._parts, self.schedules, live, ranks, rebuild)
        self._structure = Structure(live, console.warn, is_rebuilt=rebuild is not None)
        self._mirroring = Mirroring(
            folder, config.checkpoint, ranks.is_chief, console, self.stops, self._journal.beat_again
        )
        self.writer = Writer(folder, config.checkpoint, ranks, console, self._mirroring.committed)
        self.after_save: list[Callable[[], None]] = [Doubts(live, console).tell]
        self._saver = Saver(
            config, self._parts, self.writer, ranks, self._journal, curves, frozen.compare, self.after_save
        )

        self._scoring = Scoring(config.checkpoint.keep_best, self.schedules, self.logbook, console.warn)
        self._agreement, self._end = Agreement(ranks), rules.End.of(config)
        self._save_every = config.checkpoint.every if isinstance(config.checkpoint.every, Interval) else None

        scores = Scores(config.validate.monitor, config.validate.mode)
        self._move_to(Progress(scores=scores, horizon=self.schedules.horizon))
        self.status: Status = "ready"
        self.phase = Phase.RESTORED
        self.resumed_from: StoredCheckpoint | None = None
        self.had_finished = False  # before this start
        self._began, self._cadence = time.monotonic(), Cadence(Moment())
        self._unlogged: Outcome | None = None  # a step whose metrics wait for those of the other ranks
        self._tasks_are_postponed = False
        self._ending = ""  # how this start ended, for the history

    @property
    def progress(self) -> Progress:
        return self._progress

    def _move_to(self, progress: Progress) -> None:
        self._progress, self.is_at_end = progress, self._end.is_reached(progress)

    def _update(self, **changes: Any) -> None:
        self._move_to(self._progress.but(changes))

    # Entering and leaving

    @contextmanager
    def running(self) -> Iterator[None]:
        """Lock the run folder and restore. Leaving lets everything go, and does not save."""
        with self.stops.listening(), ExitStack() as stack:
            stack.callback(self.console.close)
            self.ranks.by_chief(lambda: stack.enter_context(self._journal.locked()))
            stack.callback(self._note_end)
            for release in (self.curves.close, self.feeds.close, self.schedules.leave, self.live.leave):
                stack.callback(release)
            stack.enter_context(self._mirroring.uploading())
            stack.callback(lambda: self.writer.close(abandon=self.stops.forced))
            stack.enter_context(environment.deterministic(self.config.train.deterministic, self.console))
            try:
                self._start()
                yield
            except BaseException as error:
                self._fail(error)
                raise
        self.stops.raise_deferred()

    def _note_end(self) -> None:
        kind: Any = self.status
        self._journal.note(kind, self._progress.step, self._ending, self.logbook.since_start.seconds)

    def _fail(self, error: BaseException) -> None:
        self.guard.abandon_step()
        self.console.hide_bar()
        if self.status in ("finished", "stopped"):
            return
        if is_from_a_signal(error):
            self.status, self._ending = "stopped", "left at once, without saving"
            self.console.say("left at once; the same command continues from the last checkpoint")
        else:
            self.status, self._ending = "failed", messages.cause(error)
            self.console.note(f"failed at step {self._progress.step}: {self._ending}")

    # Restoring

    def _start(self) -> None:
        self._note_objects()
        self.step.check_values()
        search = partial(self._restorer.choose, self.folder, reinit=self.config.resume.reinit)
        choice = self._restorer.settle(self.folder, self.ranks.by_chief(lambda: self._mirroring.choose(search)))
        self.resumed_from = checkpoint = choice.checkpoint
        restored = self._continue_from(choice)
        self._restorer.end_start()
        for conflict in (*environment.conflicts(), *self.live.unrepeatable()):
            self.console.warn(conflict)
        if checkpoint is None:
            self.console.say(messages.starting(self.folder.shown, self._progress))
            self.curves.text("model", messages.model_summary(self.live))
        elif not self.had_finished:
            also = self.live.objects.restored
            self.console.say(messages.resumed(self.folder.shown, self._progress, self.feeds.are_in_use, also))
        elif self.ranks.is_chief:
            self.writer.complete_pruning(checkpoint.manifest)
        self._report(restored)
        if checkpoint:
            self._saver.note_resumed(checkpoint, self._progress)
        self.status = "running"
        self.seed()

    def _note_objects(self) -> None:
        """How the code has built them, before anything is restored."""
        self.live.follow()
        self.live.objects.begin(self.console.warn, may_roll_back=self.config.guard.on_nan == "rollback")
        self.feeds.begin()

    def _roll_back(self) -> None:
        """Return to the last good checkpoint, as a new start would."""
        self.writer.join()
        steps = self.folder.steps
        choice = self.ranks.by_chief(lambda: self._restorer.choose(self.folder, reversed(steps().items()), ()))
        if choice.checkpoint is None:
            raise CheckpointError(f"{self.folder.shown} has no checkpoint to roll back to")
        self._agreement.wants_to_finish = False
        restored = self._continue_from(choice)
        self.console.say(f"rolled back to step {choice.checkpoint.step}")
        self._report(restored)
        self._saver.note_resumed(choice.checkpoint, self._progress)

    def _continue_from(self, choice: Choice) -> Restored:
        """Bring the objects, the run folder and the mirror to the chosen checkpoint, or to the run's beginning."""
        restored = self._restorer.restore(choice.checkpoint, choice.fresh) if choice.checkpoint else self._begin()
        self._move_to(progress := restored.progress)
        self.had_finished = progress.finished and self.is_at_end
        edits_come_too_late = self.had_finished and restored.is_steered
        self._journal.continue_from(choice, progress.step, self.live.least_bytes(), copy_config=not edits_come_too_late)
        self._mirroring.start_uploads(self._journal.record.generation)
        same_path = not restored.is_steered and self.config.guard.on_nan != "fail"
        known = progress.passed_over, self._journal.record.passed_over
        self.guard.resume(
            [*rules.passes_to_repeat(progress.step, *known, keep_later=same_path), *self.guard.passed_over_steps]
        )
        self._update(passed_over=self.guard.passed_over_steps)
        self._restart_cadence()
        self.phase = Phase.RESTORED
        return restored

    def _begin(self) -> Restored:
        if self.live.were_trained:
            self.console.warn(
                "this model was trained before, but the run has no checkpoint; build it anew to start afresh"
            )
        restored = Restored(self._progress)
        if self.config.init.source:
            from resumer.engine.init_from import initialise  # the readers of other tools' files are rarely needed

            restored = initialise(self.config, self._progress, self.live, self._restorer, self.feeds, self.schedules)
        if not restored.progress.step:
            self.ranks.broadcast(self.live.layers.parameters().values())
        if self.average and not self.average.count:
            self.average.reset()
        return restored

    def report(self, said: Sequence[Edit | Remark]) -> None:
        """What turns out after the restore."""
        self._report(Restored.of(self._progress, said))

    def _report(self, restored: Restored) -> None:
        """Show the changes everywhere, and keep the checkpoint from which an edit can be undone."""
        step = self._progress.step
        if self.had_finished and restored.is_steered:
            self._saver.is_off = True
            self.console.warn(messages.nothing_trained(self.folder.shown, restored.edits))
            return
        self._journal.report(step, restored.edits, restored.lines, restored.warnings)
        if restored.is_steered:
            self._update(edited_at=tuple(sorted({*self._progress.edited_at, step})))

    def _restart_cadence(self) -> None:
        progress = self._progress
        self._cadence = Cadence(Moment(max(progress.step - 1, 0), progress.epoch_before))
        self._cadence.advance(Moment(progress.step, progress.epoch))  # a body may ask what is due before its step ends

    def load(self, checkpoint: StoredCheckpoint) -> None:
        """Take a checkpoint to look at, not to train from: no lock, no optimizer, nothing written."""
        self._note_objects()
        if misfits := [d for d in self._restorer.differences(checkpoint) if d.optimizer is None]:
            lines = [f"{checkpoint.path} does not fit this model", *fit.table(misfits)]
            raise CheckpointError("\n".join([*lines, "Use the config that it was trained with."]))
        optimizers = [fit.Difference(name, "", "", optimizer=name) for name in self.live.optimizers]
        self._move_to(self._restorer.restore(checkpoint, optimizers).progress)
        self.live.objects.leave()

    # Data

    def open_feed(self, name: str, recipe: Recipe, stand_in: bool = False) -> Feed:
        """A stream of batches at the saved position of its name. The unnamed one counts the epochs."""
        feed, said = self.feeds.bind(name, recipe, stand_in)
        if self.status != "ready":
            self.report(said)
            self._follow_feeds(name)
        return feed

    def _follow_feeds(self, name: str | None = None) -> None:
        """The unnamed stream jumps if an edit has ended the epoch that was saved. The run's length may then change."""
        is_resized, main, step = self.feeds.reconcile(name), self.feeds.main, self._progress.step
        if main and not name and not self.feeds.taken and (is_resized or main.position.epoch != self._progress.epoch):
            rates = self.schedules.rates()
            self.schedules.jump(step, main.position.epoch, self.feeds.horizon(step))
            self._update(epoch=main.position.epoch, horizon=self.schedules.horizon)
            self._restart_cadence()
            for line in rate_lines(rates, self.schedules.rates()):
                self.console.say(line)

    def take(self, feed: Feed) -> Batch:
        """The next batch of a stream. If it cannot be loaded, the stream stays where it was."""
        batch = self.feeds.take(feed)
        self._agreement.note_batch(feed.loader.name, batch)
        for observer in self._observers:
            observer.on_batch(feed, batch)
        return batch

    def seed(self) -> None:
        """Seed the generators for code that runs at this step without a batch."""
        seeding.seed_for(self.config.seed, "step", self._progress.step)

    # The boundary

    def boundary(self, can_save: bool = True) -> Next:
        """Call it between steps, and again after doing what it says. All ranks get the same answer.

        Where any rank cannot save, a save or a stop that is due waits for a later boundary.
        """
        if self.status != "running":
            return Next.END
        if self.phase is Phase.RESTORED:
            self.phase = Phase.STARTING
            return Next.RESTORED
        if self.phase is Phase.STARTING:
            self._complete_start()
        if self._has_tasks():
            return Next.PENDING
        self._check_between_steps()
        self._agree(can_save)
        if self.guard.rollback_due:
            self._roll_back()
            return self.boundary()
        if self._has_tasks():  # the ranks may only now have heard that this step is the last
            return Next.PENDING
        if self._agreement.can_save and (self.is_at_end or self._agreement.stop):
            self._conclude()
            return Next.END
        due = self._is_milestone() | self._cadence.due("checkpoint", self._save_every)
        if self._progress.finished:  # an edit has made the run longer
            self._update(finished=False)
        self._saver.at_boundary(self._progress, due, self._agreement.can_save)
        return Next.STEP

    def begin_training(self) -> None:
        """For a front end that has no use for `Next.RESTORED`."""
        self._complete_start()

    def _complete_start(self) -> None:
        self.phase = Phase.STARTED
        if overwritten := self.live.objects.note_start():
            self.console.say(f"  restored, and then set anew as the run started: {listing(overwritten)}")
        for observer in self._observers:
            observer.on_start(self._view())
        self._follow_feeds()
        self._saver.note_start(self._progress)
        if self.config.guard.on_nan == "rollback":  # it needs a checkpoint that holds all of this very state
            self._saver.requested |= self._saver.differs_from_resumed()

    def _view(self) -> RunView:
        return RunView(
            self._progress, self._parts.capture, self.live.objects, partial(self.stops.request, "request_stop")
        )

    @property
    def _holds_other_weights(self) -> bool:
        return self.live.layers.is_evaluating or bool(self.average and self.average.is_applied)

    def _check_between_steps(self) -> None:
        if self._holds_other_weights:
            raise ConfigError("a step cannot end inside sv.averaged(): the average would be saved as the model")
        self.schedules.check_untouched()
        self.step.check_values()
        if self._structure.has_changed(self._progress.step):
            self._update(reshaped=bool(self.live.reshaped()))
            self._saver.requested = True  # or a rollback would find no checkpoint that fits

    def _agree(self, can_save: bool = True) -> None:
        """Settle what holds for all ranks, with one message."""
        stop, save = self.stop_reason(), self._saver.is_wanted()
        agreed = self._agreement.reach(stop, save, can_save, self._seconds, self._unlogged)
        if self._unlogged:
            self._log_step(self._unlogged, agreed.metrics)
        self._saver.requested = agreed.save
        self.stops.request(self._agreement.stop)
        if agreed.finish:
            self._update(ended_for_good=True)
        if agreed.validation:
            self._take_score(agreed.validation)

    def _is_milestone(self) -> bool:
        progress, every = self._progress, self.config.checkpoint.keep_every
        due = self._cadence.due("keep", every)
        if due and every and every.unit != "steps" and progress.step not in progress.milestones:
            self._update(milestones=(*progress.milestones, progress.step))
        return due

    def _save_last(self, finished: bool) -> None:
        self._is_milestone()
        self._update(finished=finished)
        self._saver.save_last(self._progress)
        self.ranks.by_chief(self._mirroring.check_claim)

    def _conclude(self) -> None:
        self.console.hide_bar()
        self._save_last(finished=self.is_at_end and not self._progress.owed)
        self._close("finished" if self._progress.finished else "stopped")

    def _close(self, status: Status) -> None:
        progress, self.status = self._progress, status
        self.stops.deferring = False
        self.feeds.close()
        if status == "finished":
            patience = self.config.validate.patience
            self.console.say(messages.finished(self.folder.shown, progress, patience, self.had_finished))
            self.live.end_training()
        else:
            self._ending = self._agreement.stop or ""
            self.console.say(messages.stopped(progress.step, self._agreement.stop))
            self.curves.close()  # a resume would cut off whatever is logged from here on
        for observer in self._observers:
            observer.on_end(self._view())
        self.stops.raise_deferred()

    # Tasks

    def _has_tasks(self) -> bool:
        if self._tasks_are_postponed or self.guard.rollback_due:
            return False
        if self.is_at_end and any(task.name == VALIDATION for task in self._tasks):
            self._update(owed=rules.with_last_validation(self._progress))
        return bool(self._progress.owed)

    def pending(self) -> Iterator[str]:
        """The names of the tasks that this step owes. Each counts as done once the next is asked for."""
        while self._has_tasks():
            if self._unlogged and self._progress.owed[0] == VALIDATION:
                self._agree()  # the step's row comes first, whether or not a stop puts the validation off
                continue
            yield self._progress.owed[0]
            if not self._tasks_are_postponed:
                self._update(owed=self._progress.owed[1:])

    def postpone_tasks(self, stop: str) -> None:
        """All ranks have cut the task at hand short for this stop. The next start does it, and those after it."""
        self._agreement.stop, self._tasks_are_postponed = stop, True

    # The step

    def begin_step(self) -> None:
        self.phase = Phase.IN_STEP
        self.step.begin(self._progress.step + 1)

    def end_step(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """Count the step, and note the tasks that are due. Gives its metrics with those of the update."""
        self.phase = Phase.STEPPED
        outcome = self.step.end(metrics)
        self._count(outcome)
        return outcome.metrics

    def end_steps(self, steps: Sequence[tuple[dict[str, Any], Mapping[str, float]]]) -> None:
        """For updates that are the user's own business altogether, and so not guarded: their metrics and rates.

        All but the last must be calm steps.
        """
        self.phase, seconds = Phase.STEPPED, self.step.seconds / len(steps)
        for metrics, rates in steps:
            self._count(Outcome(metrics, 1, rates, [], seconds, guarded=True))

    def calm_steps(self) -> float:
        """How many of the next steps can do without a boundary, unless the clock or a stop request asks for one."""
        is_watched = any(observer.needs_each_step for observer in self._observers)
        if is_watched or self.ranks.size > 1 or not self.logbook.since_start.steps:
            return 0
        return rules.steps_before_due([self._save_every, self.config.checkpoint.keep_every], self._progress.step)

    def _count(self, outcome: Outcome) -> None:
        before, main = self._progress, self.feeds.main
        if self.average and not self.guard.passed_over:
            self.average.update()
        step, epoch = before.step + 1, main.position.epoch if main else before.epoch
        self.schedules.move_to(step, epoch)
        self._cadence.advance(Moment(step, epoch, self._seconds if self.ranks.size == 1 else self._agreement.seconds))
        owed = rules.tasks_due(self._tasks, self._cadence, step)
        self._update(step=step, epoch=epoch, epoch_before=before.epoch, owed=owed)
        self._saver.step_took(outcome.seconds)
        self.logbook.count(sum([batch.size for batch in outcome.batches]), outcome.seconds)
        if self.ranks.size == 1:
            self._log_step(outcome, outcome.metrics)
        else:
            self._unlogged = outcome
        if not self.guard.rollback_due:
            for observer in self._observers:
                observer.on_step(self._view(), outcome.metrics)

    def _log_step(self, step: Outcome, metrics: Mapping[str, Any]) -> None:
        """`metrics` are the finished step's, over all ranks."""
        self._unlogged = None
        if not self.guard.passed_over:
            if not step.guarded and not math.isfinite(float(metrics.get("loss", 0.0))):
                self.guard.trip("loss", None, step.batches)
            else:
                self.logbook.add(metrics)
        if self.guard.passed_over_steps is not self._progress.passed_over:
            self._update(passed_over=self.guard.passed_over_steps)
        if self._cadence.due("log", self.config.log.every):
            self.logbook.write_row(self._place(), step.rates)

    def is_due(self, purpose: str, interval: Interval | None) -> bool:
        """Whether the step just finished falls on the interval. Each purpose has a clock of its own."""
        return self._cadence.due(purpose, interval)

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._began

    def _place(self) -> Place:
        progress = self._progress
        total = self.feeds.horizon(progress.step).steps
        left = None if total is None else max(total - progress.step, 0)
        return Place(progress.step, progress.epoch if self.feeds.main else None, left, self._seconds)

    # Validation

    def log_validation(self, metrics: dict[str, float]) -> None:
        """Of this rank alone, at any time. It counts as a score once the step is complete and the ranks agree."""
        if self.ranks.size > 1 or self.phase is Phase.IN_STEP:
            self._agreement.unscored |= metrics
            self.logbook.write("validation", self._progress.step, metrics)
        else:
            self._write_validation(metrics)

    def end_validation(self, metrics: dict[str, float]) -> None:
        """The result of the validation task, the same on all ranks."""
        self._update(validated_at=self._progress.step)
        self._write_validation(metrics)
        for observer in self._observers:
            observer.on_validation(self._view(), metrics)

    def _write_validation(self, metrics: dict[str, float]) -> None:
        before = self._progress.scores
        self._take_score(metrics)
        self._scoring.write(self._progress, metrics, before)

    def _take_score(self, metrics: Mapping[str, float]) -> None:
        before, scores = self._progress.scores, self._scoring.count(self._progress, metrics)
        self._update(scores=scores)
        self._saver.requested |= self._scoring.is_among_the_best(before, scores)

    # Requests

    def stop_reason(self) -> str | None:
        """Why this rank would stop. Also shows the outside that the run is alive, so call it during long tasks."""
        seconds = self._seconds
        if self._journal.beat_due(seconds):
            self._journal.beat(seconds, self._progress.step, self._place().total, self.logbook.since_start.seconds)
        if self.logbook.wants_drawing(seconds):
            self.logbook.draw(self._place())
        return self.stops.pending(seconds)

    def finish(self) -> None:
        """End the run for good at the next boundary."""
        self._agreement.wants_to_finish = True
        if self.ranks.size == 1:
            self._update(ended_for_good=True)

    def end_phase(self, earlier: Sequence[int]) -> None:
        """A script's training loop has finished, as others did at those steps. For now, so has the run."""
        self._agree()
        self._update(phase_ends=(*earlier, self._progress.step))
        self._save_last(finished=True)

    def complete(self) -> None:
        """The script has ended, with all of its training saved."""
        self.had_finished = not self.logbook.since_start.steps
        self._close("finished")

    def save(self) -> None:
        """Save now if the step is complete, or else at its boundary, where other ranks hear of it too."""
        is_complete = self.phase is not Phase.IN_STEP and not self._progress.owed and not self.guard.rollback_due
        if self.status == "running" and is_complete and not self._holds_other_weights and self.ranks.size == 1:
            self._saver.save_early(self._progress)
        else:
            self._saver.requested = True

    def save_before_error(self, on_all_ranks: bool = False) -> None:
        """An error is on its way, and no step has begun to change anything. One rank alone cannot save."""
        self.feeds.put_back()
        if self.ranks.size == 1 or on_all_ranks:
            try:
                self._save_last(finished=False)
            except ResumerError as error:  # the first error is the one to raise
                self.console.warn(str(error))

    def leave_loop(self, step_has_begun: bool) -> bool:
        """Stop, as the loop was left before its end. Says whether a boundary can follow, which then saves."""
        self.stops.request("the loop was left")
        self.guard.abandon_step()
        if self.phase is Phase.IN_STEP:
            if any(self.ranks.exchange(step_has_begun)):
                self.writer.wait()
                self.status, self._ending = "stopped", "left in the middle of a step"
                return False
            self.phase = Phase.STEPPED
        self.feeds.put_back()
        return True

    def save_additions(self) -> None:
        """Add to a run that has just finished what was logged or put into `state` since, but never other weights."""
        if self.ranks.size == 1 and not self._saver.amend(self._progress):
            self.console.warn("the model was changed after the loop, so nothing from after it is saved")
