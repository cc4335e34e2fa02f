"""Connects a script's loops with an Engine, which is opened only once the script turns out to train."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

import paddle

from resumer.config.schema import Config
from resumer.engine.engine import Engine, Next
from resumer.engine.observer import Observer
from resumer.engine.stops import CTRL_C, SIGTERM
from resumer.errors import CheckpointError
from resumer.metrics.console import Console
from resumer.runfolder import search
from resumer.runfolder.folder import RunFolder
from resumer.script import modules, randomness, saving, settings
from resumer.script.backlog import Backlog
from resumer.script.catching_up import CatchUp
from resumer.script.level import Level
from resumer.script.logs import Logs
from resumer.script.notes import Notes
from resumer.script.outputs import Outputs
from resumer.script.rewriting import EXHAUSTED
from resumer.script.updates import Step
from resumer.state import memory
from resumer.state.layers import is_statistic
from resumer.state.live import LiveObjects
from resumer.state.part import Saved

if TYPE_CHECKING:
    from resumer.script.nest import Nest

_MOST_PHASES = 64
_LIFE_EVERY = 0.1  # seconds
_STOPPED = {CTRL_C: 130, SIGTERM: 143}


class Stopped(SystemExit):
    """Ends the script once the run is saved. `except Exception` and `except KeyboardInterrupt` let it pass."""


class Run:
    """`spent` gives the seconds that count towards the time limit so far."""

    def __init__(
        self,
        nest: Nest,
        config: Config,
        folder: RunFolder,
        observers: Sequence[Observer],
        spent: Callable[[], float],
        is_notebook: bool,
        logs: Logs,
        outputs: Outputs,
    ) -> None:
        self._config, self.folder, self._observers, self._spent = config, folder, observers, spent
        self._part = saving.ScriptPart(nest.replays, nest.updates, logs, outputs)
        self._logs = logs
        self.resumed_from = float("inf")  # the time of the checkpoint
        self.notes = Notes(nest.replays, self.warn, folder.path if is_notebook else None)
        self.engine: Engine | None = None
        self.catch_up: CatchUp | None = None
        self.backlog = Backlog()
        self.stopped: int | None = None  # the exit code
        self._stack, self._console = ExitStack(), Console(speaks=paddle.distributed.get_rank() == 0)
        self._first_loop, files = saving.peek(list(reversed(folder.steps().values())))
        outputs.set_state_dict(files)
        outputs.is_behind = lambda: self.is_behind
        if self._first_loop is None and config.checkpoint.mirror:
            self._first_loop = ""
        self._names: dict[int, str] = {}  # of optimizers
        self._trained: set[Any] = set()  # optimizers
        self._settings_of: Level | None = None
        self._compared: Level | None = None
        self._told: set[str] = set()
        self._has_started = False
        self._updates_outside, self._next_life = 0, 0.0
        self.after_open: Callable[[Engine], None] = lambda _: None

    def warn(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._console.warn(text)

    def _say(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._console.say(text)

    @property
    def is_behind(self) -> bool:
        """Whether the code that runs now has run before the checkpoint too."""
        return self.catch_up is not None or (self.engine is None and bool(self._first_loop))

    @property
    def is_stopping(self) -> bool:
        return bool(self.engine and self.engine.stops.reason)

    def _open(self) -> Engine:
        live = LiveObjects(self.folder.path)
        engine = Engine(
            self._config,
            live,
            observers=self._observers,
            seconds_spent=self._spent(),
            trained=self._part,
            folder=self.folder,
        )
        engine.console.shows_progress, engine.stops.deferring = False, False
        self._part.is_chief, self._console = engine.ranks.is_chief, engine.console
        engine.after_save.append(self._after_save)
        with randomness.aside():  # the Engine seeds as it starts, and a resume opens it earlier than a first start
            self._stack.enter_context(engine.running())
        self.engine = engine
        self.after_open(engine)
        if self._part.saved:
            self.catch_up = CatchUp(self._part, self.notes, self.folder.shown, self._open_step, engine.report)
        return engine

    def _open_step(self, step: int) -> Saved | None:
        assert self.engine
        with suppress(CheckpointError, KeyError):
            return Saved(search.open_verified(step, self.folder.steps()[step]), self.engine.ranks.rank)
        self.warn(f"the checkpoint of step {step}, at which a loop had finished, is lost; that loop runs again")
        return None

    def close(self, error: BaseException | None) -> None:
        """As the script ends. `error` is None if it has ended well."""
        engine, self._part.level = self.engine, None
        if engine and not error and self.catch_up:
            error = refusal = self.catch_up.refusal("the script has ended without reaching the saved place")
            self._stack.__exit__(type(error), error, None)
            raise refusal
        if engine and not error and not self.stopped:
            engine.complete()
        if not engine and not error and self._first_loop:
            raise saving.refusal(self.folder.shown, f"the script has ended without reaching `{self._first_loop}`")
        if not engine and not error and not self._updates_outside:
            self._console.warn("the script made no optimizer step, so nothing was saved")
        with suppress(KeyboardInterrupt, SystemExit):  # the stop has been dealt with
            self._stack.__exit__(type(error) if error else None, error, None)

    def stop_again(self) -> None:
        """If the script has caught its stop. The exception is not kept, as that would keep the script's variables."""
        if self.stopped:
            raise Stopped(self.stopped)

    # Events

    def at_entry(self, level: Level) -> CatchUp | None:
        self.stop_again()
        is_awaited = level.site.name == self._first_loop or (self._first_loop == "" and level.parent is None)
        if not self.engine and is_awaited and (self._first_loop or _ranks_are_ready(level)):
            self._open()
        return self.catch_up

    def training_has_begun(self, level: Level) -> None:
        if not self.engine:
            self._open()
            if self.catch_up:  # a loop that an exception had ended has no checkpoint of its end, and runs again
                self.catch_up.check_training(level.chain[0], has_begun=True)
        if self.engine and not self.catch_up:
            self.engine.stops.deferring = True

    def update_is_outside(self) -> None:
        self._updates_outside += 1
        if self._updates_outside == 3:
            frame, places = sys._getframe(), []
            while frame := frame.f_back:  # type: ignore[assignment]
                package = str(frame.f_globals.get("__name__")).partition(".")[0]
                is_foreign = package not in ("paddle", "resumer", "click", "decorator", *sys.stdlib_module_names)
                places += [(package, frame)] if is_foreign and frame.f_globals.get("__file__") else []
            hidden = [(name, frame) for name, frame in places if not modules.is_rewritten(frame.f_globals)]
            name, frame = (hidden or places or [("", sys._getframe())])[0]
            way = (
                f"Add:  --include {name}"
                if hidden and name != "__main__"
                else "It must be a `for` or `while` of the main thread, outside of a generator."
            )
            self.warn(
                f"{frame.f_code.co_filename}:{frame.f_lineno}: these steps are in no loop that resumer follows, "
                f"and are not saved.\n{way}"
            )

    def show_life(self) -> None:
        if (now := time.monotonic()) >= self._next_life and self.engine and self.engine.status == "running":
            self._next_life = now + _LIFE_EVERY
            self.engine.stop_reason()

    def note_settings(self, level: Level) -> dict[str, Any]:
        if self._settings_of is not level and level.tracker:
            self._settings_of, self._part.settings = level, settings.of(level)
        return self._part.settings

    def _start(self, engine: Engine, level: Level) -> None:
        self._part.level = level
        if not self._has_started:
            self._has_started = True
            self._logs.begin_training()
            engine.begin_training()

    def arrive(self, level: Level) -> None:
        assert self.engine and self._part.saved
        self._logs.set_state_dict(self._part.saved.values["script"]["logs"])
        self.resumed_from = self._part.saved.manifest.created
        self.catch_up = self._part.saved = None
        self.engine.stops.deferring = True
        self._start(self.engine, level)
        self.engine.begin_step()

    def ran_short(self, level: Level, count: int) -> None:
        assert self.catch_up and level.plan
        problem = f"the loop at {level.site.place} has {level.count} iterations now, and {count} are done"
        if level.parent is None and level.plan["exit"] != EXHAUSTED:
            raise self.catch_up.refusal(problem)
        self.warn(problem)

    def count(self, step: Step, level: Level) -> None:
        if (engine := self.engine) is None or self.stopped:
            return
        self._start(engine, level)
        steps = list(map(self._as_logged, self.backlog.close()))
        if not self._trained.issuperset(step.rates):
            self._trained.update(step.rates)
            self._names = {id(value): name for name, value in self._part.tensors(level).optimizers.items()}
        engine.end_steps([*steps, self._as_logged(step)])

    def count_backlog(self) -> None:
        if self.engine and (steps := self.backlog.close()):
            self.engine.end_steps(list(map(self._as_logged, steps)))

    def _as_logged(self, step: Step) -> tuple[dict[str, float], dict[str, float]]:
        rates = {f"lr/{self._names[id(each)]}": rate for each, rate in step.rates.items() if id(each) in self._names}
        return step.metrics, rates if len(rates) > 1 else {"lr": next(iter(step.rates.values()))}

    def boundary(self, level: Level, is_clean: bool) -> None:
        self.stop_again()
        if (engine := self.engine) is None:
            return None
        self._start(engine, level)
        self.note_settings(level.chain[0])
        if is_clean and not level.tracker and level.parent and (reason := self.notes.why_saves_wait(level)):
            self._say(f"{level.site.place}: saves may wait for the loop around this one, as {reason}")
        try:
            if engine.boundary(can_save := is_clean and level.tracker is not None) is Next.STEP:
                if can_save:
                    self.backlog.open(engine, level, self._trained)
                return engine.begin_step()
        except (KeyboardInterrupt, SystemExit):
            if engine.status == "running":
                raise
        self.stopped = _STOPPED.get(engine.stops.reason or "", 75)
        raise Stopped(self.stopped)

    def _after_save(self) -> None:
        if self._part.level:
            self.notes.tell_of_losses(self._part.level)
        if self._part.level and self._part.latest and self.engine and self.engine.ranks.size > 1:
            self._compare_ranks(self._part.level, self._part.latest, self.engine)

    def _compare_ranks(self, level: Level, tensors: saving.Tensors, engine: Engine) -> None:
        """Only the chief's weights are saved. Once for each nest, as it reads them all."""
        if self._compared is not level.chain[0]:
            self._compared, layers = level.chain[0], tensors.layers
            trained = [tensor for name, tensor in layers.parameters().items() if not is_statistic(name, tensor)]
            if len(set(engine.ranks.exchange(memory.checksum(trained)))) > 1:
                self.warn(f"{level.site.place}: the ranks have different weights, and only those of rank 0 are saved")

    def end_phase(self, level: Level) -> None:
        """The outermost loop has finished."""
        engine = self.engine
        if not engine or self.catch_up or self.stopped:
            return None
        if not all(engine.ranks.exchange(level.tracker is not None)):
            return self.warn(f"{level.site.place}: this loop ended before it could be saved; a resume runs it again")
        if len(self._part.phases) >= _MOST_PHASES:
            return self.warn(
                f"{level.site.place}: over {_MOST_PHASES} loops have trained; a resume runs the later ones again"
            )
        self._start(engine, level)
        self.note_settings(level)
        engine.end_phase([phase["step"] for phase in self._part.phases])
        return None

    def nest_is_left(self, level: Level) -> None:
        """Nothing here may keep its variables alive: a function's model and open files go as it returns."""
        engine, self._trained = self.engine, set()
        self._part.level = self._part.latest = self._settings_of = self._compared = None
        if level.tracker and level.has_backward:
            level.tracker.leave()
        if engine and not self.catch_up and engine.status == "running":
            if (
                level.has_backward
                and engine.progress.phase_ends[-1:] == (engine.progress.step,)
                and level.exit is not None
            ):
                self._part.phases.append({"site": level.site.name, "entry": level.entry, "step": engine.progress.step})
            engine.stops.deferring = False
            if level.has_backward and level.exit is not None and engine.stops.reason in _STOPPED:
                engine.stops.raise_deferred()


def _ranks_are_ready(level: Level) -> bool:
    """The Engine would else set up the ranks before the script does, or wait in a loop that only one of them has."""
    is_alone = paddle.distributed.get_world_size() == 1
    return is_alone or (paddle.distributed.is_initialized() and level.site.looks_like_training)
