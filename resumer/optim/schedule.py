"""Moves schedulers along with the run, and puts them at the run's position on a resume."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from paddle.optimizer import lr

from resumer.checkpoint.progress import Horizon
from resumer.config.edits import Edit
from resumer.errors import ConfigError
from resumer.state import schedulers
from resumer.state.live import LiveObjects
from resumer.state.optimizers import rate_of, scheduler_of
from resumer.state.part import Captured, Fresh, Part, Saved

_BY_HAND = (
    "the scheduler was also stepped by hand, which would double the schedule. resumer steps it, so remove your call.\n"
    'If that came once an epoch, also set scheduler_unit="epoch" (in a config, scheduler.unit), '
    "and start over with `resumer rewind RUN --to 0`."
)


class Warmup(lr.LRScheduler):
    """Rises from zero over `steps` updates, and only then lets `schedule` begin.

    Paddle's LinearWarmup gives the same rates, but jumps its schedule with `step(k)`, which is wrong for LinearLR
    and ReduceOnPlateau, and cannot warm up by steps before a schedule that counts epochs.
    """

    def __init__(self, schedule: lr.LRScheduler | float, steps: int, epochs: int) -> None:
        self.schedule, self.steps, self.epochs, self.last_epoch = schedule, steps, epochs, 0

    def __call__(self) -> float:
        rate = self.schedule() if callable(self.schedule) else self.schedule
        return rate * self.last_epoch / self.steps if self.last_epoch < self.steps else rate

    get_lr = __call__
    last_lr = property(__call__)

    def step(self, *_: object) -> None:
        raise ConfigError(_BY_HAND)


class Schedule:
    """One scheduler of a run. Its position is a function of the run's step or epoch."""

    def __init__(self, name: str, scheduler: lr.LRScheduler, unit: str, run: Path) -> None:
        self.name, self.scheduler, self._unit = name, scheduler, unit
        self._warmup = scheduler if isinstance(scheduler, Warmup) else None
        self._inner: Any = self._warmup.schedule if self._warmup else scheduler
        self.follows_score = isinstance(self._inner, lr.ReduceOnPlateau)
        self.attributes = schedulers.attributes_of(scheduler, run)
        self._count = 0
        self.lead = 0  # how far a schedule that another tool began is ahead of the run
        self._note_position()

    def _note_position(self) -> None:
        self._left_at = getattr(self._inner, "last_epoch", None)

    def check_untouched(self) -> None:
        if getattr(self._inner, "last_epoch", None) != self._left_at:
            raise ConfigError(_BY_HAND)

    def _target(self, step: int, epoch: int) -> int:
        if self._unit == "epoch":
            return max(epoch + self.lead - (self._warmup.epochs if self._warmup else 0), 0)
        return max(step + self.lead - (self._warmup.steps if self._warmup else 0), 0)

    def move_to(self, step: int, epoch: int) -> None:
        self.check_untouched()
        if self._warmup:
            self._warmup.last_epoch = step
        inner, steps = self._inner, self._target(step, epoch) - self._count
        self._count += max(steps, 0)
        if self.follows_score or not callable(inner):
            return
        if isinstance(inner, lr.OneCycleLR):  # it turns round at its end, and raises past it
            steps = min(steps, inner.total_steps - 1 - inner.last_epoch)
        if type(inner) is lr.MultiplicativeDecay and steps > 1:  # each of its steps goes over all earlier ones
            inner.step(inner.last_epoch + steps)
        else:
            for _ in range(steps):
                inner.step()
        self._note_position()

    def take_score(self, score: float) -> None:
        if self.follows_score:
            self.check_untouched()
            worst = float("inf") if self._inner.mode == "min" else float("-inf")
            if score == score or self._inner.best is not None:  # a NaN as its best would block every later score
                self._inner.step(score if score == score else worst)
            self._note_position()

    def forget_scores(self) -> None:
        if self.follows_score:
            self._inner.best, self._inner.num_bad_epochs = None, 0

    def state_dict(self) -> dict[str, Any]:
        return self.attributes.state_dict() | {"unit": self._unit, "count": self._count, "lead": self.lead}

    def edits(self, saved: Mapping[str, Any]) -> list[Edit]:
        unit = [Edit("scheduler.unit", saved["unit"], self._unit)] if saved["unit"] != self._unit else []
        found = self.attributes.edits(saved, f"scheduler.{self.name}." if self.name else "scheduler.")
        return unit + ([edit for edit in found if not edit.key.endswith("last_lr")] or found)

    def restore(self, saved: Mapping[str, Any] | None, step: int, epoch: int) -> None:
        """Unedited, it is set to its saved state at once. Edited or new, it is run from its start to this position."""
        self.attributes.reset()
        self._count, self.lead = 0, saved["lead"] if saved and saved["unit"] == self._unit else 0
        if saved and not self.edits(saved):
            self.attributes.restore(saved)
            schedulers.refresh(self.scheduler)
            self._count = saved["count"]
        elif saved and self.follows_score:
            self._carry_plateau_over(saved)
        self._note_position()
        self.move_to(step, epoch)

    def _carry_plateau_over(self, saved: Mapping[str, Any]) -> None:
        """The scores cannot be had again, so the reductions so far apply to the new base rate."""
        prefix = next(
            (key.removesuffix("num_bad_epochs") for key in saved["now"] if key.endswith("num_bad_epochs")), None
        )
        if prefix is None:
            return
        before = {key.removeprefix(prefix): value for key, value in saved["now"].items() if key.startswith(prefix)}
        if before["mode"] == self._inner.mode:
            for key in ("best", "num_bad_epochs", "cooldown_counter", "last_epoch"):
                setattr(self._inner, key, before[key])
        if first := saved["start"][prefix + "last_lr"]:
            reduced = (
                before["last_lr"] if first == self._inner.last_lr else self._inner.last_lr * before["last_lr"] / first
            )
            self._inner.last_lr = max(reduced, self._inner.min_lr)


class Planner(Protocol):
    """Makes schedulers that depend on the run's length."""

    horizon: Horizon
    """The length that the present ones were made for."""

    def plan(self, horizon: Horizon) -> None:
        """Give the optimizers new schedulers."""


class Schedules(Part):
    """The schedulers of all of a run's optimizers. Without a planner, they are the user's, and are never made anew."""

    def __init__(self, live: LiveObjects, unit: str, run: Path, planner: Planner | None) -> None:
        self._live, self._unit, self._run, self._planner = live, unit, run, planner
        self._find()

    def _schedulers(self) -> dict[str, Any]:
        if self._live.program:
            return {"": self._live.program.scheduler}
        return {name: scheduler_of(live.optimizer) for name, live in self._live.optimizers.items()}

    def _find(self) -> None:
        """Take the schedulers that the optimizers have now. One that several share is stepped once."""
        self._found = self._schedulers()
        first = {id(scheduler): name for name, scheduler in reversed(self._found.items()) if scheduler is not None}
        self._schedules = [Schedule(name, self._found[name], self._unit, self._run) for name in sorted(first.values())]

    @property
    def follow_score(self) -> bool:
        return any(schedule.follows_score for schedule in self._schedules)

    def rates(self) -> dict[str, float]:
        """The rates of the next update, as they are logged."""
        if self._live.program:
            return {} if (rate := self._live.program.rate()) is None else {"lr": rate}
        return {f"lr/{name}" if name else "lr": rate_of(v.optimizer) for name, v in self._live.optimizers.items()}

    def check_untouched(self) -> None:
        if self._schedulers() != self._found:
            raise ConfigError(
                "the optimizer was given another scheduler during the run, which a resume could not build again; "
                "set it before the Supervisor, or write one scheduler for both phases"
            )
        for schedule in self._schedules:
            schedule.check_untouched()

    def move_to(self, step: int, epoch: int) -> None:
        for schedule in self._schedules:
            schedule.move_to(step, epoch)

    def begin_at(self, step: int, epoch: int, position: int) -> None:
        """For a run of another tool, whose schedule had been stepped `position` times."""
        for schedule in self._schedules:
            if position != step:  # else the file only knows its step, whatever the unit
                schedule.lead = position - (epoch if self._unit == "epoch" else step)
        self.move_to(step, epoch)

    def take_score(self, score: float) -> None:
        for schedule in self._schedules:
            schedule.take_score(score)

    def forget_scores(self) -> None:
        for schedule in self._schedules:
            schedule.forget_scores()

    @property
    def horizon(self) -> Horizon:
        return self._planner.horizon if self._planner else Horizon()

    def plan_for(self, horizon: Horizon) -> None:
        """Have the schedulers made for this length. They are then at their start."""
        if self._planner and horizon != self._planner.horizon:
            for schedule in self._schedules:
                schedule.attributes.reset()
            self._planner.plan(horizon)
            self._find()

    def jump(self, step: int, epoch: int, horizon: Horizon) -> None:
        """Go to another position, in a run of perhaps another length."""
        before = self._states()
        self.plan_for(horizon)
        self._restore(before, step, epoch)

    def _states(self) -> dict[str, Any]:
        return {schedule.name: schedule.state_dict() for schedule in self._schedules}

    def _restore(self, states: Mapping[str, Any], step: int, epoch: int) -> None:
        for schedule in self._schedules:
            schedule.restore(states.get(schedule.name), step, epoch)

    def capture(self) -> Captured:
        return Captured({"schedules": self._states(), "rates": self.rates()})

    def restore(self, saved: Saved, fresh: Fresh) -> list[Edit]:
        then, progress = saved.values["schedules"], saved.manifest.progress
        self._restore(then, progress.step, progress.epoch)
        now = self._states()
        classes = [[s.get(n, {}).get("start", {}).get("class") for s in (then, now)] for n in then.keys() ^ now.keys()]
        came_or_went = [Edit("scheduler", old, new) for old, new in classes]
        return came_or_went + [e for s in self._schedules if s.name in then for e in s.edits(then[s.name])]

    def leave(self) -> None:
        for schedule in self._schedules:
            schedule.attributes.leave()
