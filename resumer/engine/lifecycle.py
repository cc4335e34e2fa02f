"""A run from entering to leaving, and the boundary between two steps, where all saving and stopping happens."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from resumer.checkpoint.stored import StoredCheckpoint
from resumer.config.recording import redacted
from resumer.data import seeding
from resumer.data.batches import Batch
from resumer.engine import farewell, resuming, startup
from resumer.engine.agreement import Word, agree
from resumer.engine.checkpointing import Checkpointing
from resumer.engine.mirroring import Mirroring
from resumer.engine.state import RunState
from resumer.engine.stepping import Stepping
from resumer.engine.stops import Stops, outranking
from resumer.engine.tenancy import Tenancy
from resumer.engine.witness import Witness
from resumer.errors import ConfigError, ResumerError
from resumer.metrics.means import floats
from resumer.runfolder import lock

Status = Literal["ready", "running", "finished", "stopped", "failed"]


class Phase(Enum):
    ENTERED = auto()  # no boundary yet
    STEPPED = auto()  # a step is counted, and its boundary is still to come
    IN_STEP = auto()  # past a boundary: the loop may be changing anything


@dataclass(frozen=True)
class Host:
    """What the Trainer adds to a plain loop."""

    plan: resuming.Planner
    restored: Callable[[], None]  # after a rollback
    settle: Callable[[], None]  # does what the step still owes
    build_seconds: float  # which count towards the time limit, as they do towards the queue's


class Lifecycle:
    def __init__(self, state: RunState, host: Host | None) -> None:
        self.state, self._host, self._plan = state, host, host.plan if host else None
        self.stepping, self.checkpointing, self._tenancy = Stepping(state), Checkpointing(state), Tenancy(state)
        self._mirroring = Mirroring(state)
        self.checkpointing.saver.on_commit = self._mirroring.committed
        spent = host.build_seconds if host else 0.0
        self.stops = Stops(state.folder, state.config.train.time_limit, spent, state.ranks.is_chief)
        self.status: Status = "ready"
        self.phase = Phase.ENTERED
        self.resumed_from: StoredCheckpoint | None = None
        self.agreed_stop: str | None = None
        self.finish_requested = False
        self.unscored: dict[str, float] = {}  # a validation that counts only at the boundary
        self._witness: Witness | None = None
        self._had_finished = False

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Lock and restore; on the way out, make the state durable if it is whole, and let everything go."""
        state = self.state
        with self.stops.listening(), ExitStack() as stack:
            stack.callback(state.console.close)
            state.ranks.by_chief(lambda: self._move_in(stack))
            for release in (state.curves.close, state.feeds.close, state.schedules.leave, state.live.leave):
                stack.callback(release)
            stack.callback(lambda: self._mirroring.close(abandon=self.stops.forced))
            stack.callback(lambda: self.checkpointing.saver.close(abandon=self.stops.forced))
            try:
                self._start()
                yield
                self._leave_cleanly()
            except BaseException as error:
                self._leave_on(error)
                raise
        self.stops.raise_deferred()

    def _move_in(self, stack: ExitStack) -> None:
        stack.enter_context(lock.holding(self.state.folder))
        self._tenancy.announce()
        stack.callback(lambda: self._tenancy.leave(self.status))  # type: ignore[arg-type]

    def _start(self) -> None:
        state = self.state
        self.resumed_from = startup.start(state, self._tenancy, self._mirroring, self._plan)
        self._mirroring.settled()
        self._had_finished = state.progress.finished and state.at_end
        if self.resumed_from:
            self.checkpointing.note_resumed(self.resumed_from)
            if self._had_finished and state.ranks.is_chief:
                self.checkpointing.saver.complete_pruning(self.resumed_from.manifest)
        else:  # a rollback needs somewhere to go
            self.checkpointing.requested = state.config.guard.on_nan == "rollback"
        self._witness = None if self._host else Witness(state.live)
        self.stepping.restart_cadence()
        self.status = "running"
        self.seed()

    def seed(self) -> None:
        seeding.seed_for(self.state.config.seed, "step", self.state.progress.step)

    def pending_stop(self) -> str | None:
        """Why this rank would stop. Also shows the outside that the run is alive."""
        seconds = self.stepping.seconds
        if self._tenancy.beat_due(seconds):
            self._tenancy.beat(seconds, self.stepping.standing().total)
        if self.state.logbook.wants_drawing(seconds):
            self.state.logbook.draw(self.stepping.standing())
        return self.stops.pending(seconds)

    def boundary(self) -> bool:
        """Do what is due between two steps, unless a step is under way. Says whether the loop must end."""
        if self.status != "running" or self.phase is Phase.IN_STEP:
            return self.status != "running"
        state = self.state
        if state.is_borrowed:
            raise ConfigError("a step cannot end inside sv.averaged(): the average would be saved as the model")
        state.schedules.check_untouched()
        self.stepping.check_values()
        save = self._agree()
        if self.stepping.guard.rollback_due:
            self._roll_back()
        if self._host and state.at_end and not self.agreed_stop:
            self._host.settle()  # the ranks may only now have heard that this step is the last
        state.progress.finished = state.at_end and not state.progress.owed
        if state.progress.finished or self.agreed_stop:
            self._conclude()
            self.stops.raise_deferred()
            return True
        self.checkpointing.at_boundary(self.stepping.cadence, save)
        self.phase = Phase.IN_STEP
        if self._witness:
            self._witness.note()
        state.live.layers.recompile_if_refrozen()
        self.stepping.begin()
        return False

    def _agree(self) -> bool:
        """Settle what holds for all ranks. Says whether any of them wants a save."""
        state, step, stop = self.state, self.stepping.unlogged, self.pending_stop()
        save = self.checkpointing.saver.retry_due() or self.checkpointing.requested
        if state.ranks.size > 1:
            metrics, samples = (floats(step.metrics), step.samples) if step else ({}, 0)
            own = Word(stop, self.finish_requested, save, self.stepping.seconds, metrics, samples, self.unscored)
            word = agree(state.ranks, own)
            self.stepping.log(word.metrics)
            self.stepping.chiefs_seconds, stop, save = word.seconds, word.stop, word.save
            state.progress.ended_for_good |= word.finish
            self.unscored = word.validation
        if self.unscored:
            save, self.unscored = state.take_score(self.unscored) is not None or save, {}
        self.agreed_stop = outranking(self.agreed_stop, stop)
        self.stops.request(self.agreed_stop)
        return save

    def _roll_back(self) -> None:
        self.checkpointing.saver.join()
        self.checkpointing.note_resumed(startup.roll_back(self.state, self._plan))
        self._mirroring.settled()
        self.stepping.restart_cadence()
        self.finish_requested = False
        if self._host:
            self._host.restored()

    def save(self) -> None:
        state = self.state
        is_whole = self.phase is not Phase.IN_STEP and not state.progress.owed and not self.stepping.guard.rollback_due
        if self.status == "running" and is_whole and not state.is_borrowed and state.ranks.size == 1:
            self.checkpointing.save_now()
        else:  # other ranks hear of it at the boundary
            self.checkpointing.requested = True

    def finish(self) -> None:
        self.finish_requested = True
        if self.state.ranks.size == 1:
            self.state.progress.ended_for_good = True

    def take(self, name: str) -> Batch:
        """The next batch of a stream. If it cannot be loaded and the step has not begun, that is saved first."""
        try:
            return self.state.feeds.take(name)
        except Exception:
            if self._step_can_be_undone() and not (self._host and name):  # else a hook is half done
                self.state.feeds.put_back()
                self.save_before_failing()
            raise

    def save_before_failing(self) -> None:
        """The state is whole, and an error is on its way. One rank alone cannot save."""
        if self.state.ranks.size == 1:
            self.state.progress.finished = False
            try:
                self.checkpointing.save_last(self.stepping.cadence)
            except ResumerError as error:  # the first error is the one to raise
                self.state.console.warn(str(error))

    def _step_can_be_undone(self) -> bool:
        return not self.state.updater.backward_passes and (self._witness is None or self._witness.saw_no_change)

    def _conclude(self) -> None:
        state = self.state
        state.console.hide_bar()
        self.checkpointing.save_last(self.stepping.cadence)
        self.status = "finished" if state.progress.finished else "stopped"
        self.stops.deferring = False
        state.feeds.close()
        if state.progress.finished:
            state.console.say(farewell.finished(state, already=self._had_finished))
        else:
            self._tenancy.detail = self.agreed_stop or ""
            state.console.say(farewell.stopped(state.progress.step, self.agreed_stop))
        if self.status == "stopped" or (self._had_finished and not self._host):
            state.curves.close()  # what is logged from here on would be an orphan, or is there already
        else:
            self.checkpointing.end_training()

    def _leave_cleanly(self) -> None:
        state = self.state
        if self.status == "finished" and not self._had_finished and not self._host:
            self.checkpointing.save_afterthoughts(self.stepping.cadence)
        if self.status != "running":
            return
        self.stops.request("the loop was left")
        self.stepping.guard.abandon_step()
        if self.phase is Phase.IN_STEP and not all(state.ranks.exchange(self._step_can_be_undone())):
            self.checkpointing.wait()
            self.status, self._tenancy.detail = "stopped", "left in the middle of a step"
            state.console.warn(
                f"the loop was left in the middle of step {state.progress.step + 1}, so the last checkpoint stands; "
                "to have it saved, break after sv.step() or call sv.request_stop()"
            )
            return
        state.feeds.put_back()
        self.phase = Phase.STEPPED
        self.boundary()

    def _leave_on(self, error: BaseException) -> None:
        self.stepping.guard.abandon_step()
        self.state.console.hide_bar()
        if self.status in ("finished", "stopped"):
            return
        if isinstance(error, KeyboardInterrupt):
            self.status, self._tenancy.detail = "stopped", "left at once, without saving"
            self.state.console.say("left at once; the same command continues from the last checkpoint")
        else:
            self.status = "failed"
            cause = "another rank is gone" if "gloo/transport" in str(error) else f"{type(error).__name__}: {error}"
            self._tenancy.detail = redacted(cause.splitlines()[0])[:500]
            self.state.console.note(f"failed at step {self.state.progress.step}: {self._tenancy.detail}")

    def check_entered(self, call: str) -> None:
        if self.status == "ready":
            raise ConfigError(f"sv.{call}() belongs inside `with Supervisor(...) as sv:`")

    def check_running(self, call: str) -> None:
        self.check_entered(call)
        if self.status != "running":
            raise ConfigError(f"sv.{call}() was called after the run has {self.status}")
        if self.phase is Phase.ENTERED and self.state.at_end:
            raise ConfigError("this run has already finished: ask sv.should_stop() before a step, not only after it")
