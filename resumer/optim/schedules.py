"""The schedulers of all of a run's optimizers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from resumer.config.edits import Edit
from resumer.errors import ConfigError
from resumer.optim.schedule import Schedule
from resumer.state.live import LiveObjects
from resumer.state.optimizers import rate_of, scheduler_of


class Schedules:
    def __init__(self, live: LiveObjects, unit: str, run: Path) -> None:
        self._live, self._unit, self._run = live, unit, run
        self._optimizers = {name: optimizer.optimizer for name, optimizer in live.optimizers.items()}
        self.find()

    def _schedulers(self) -> dict[str, Any]:
        if self._live.program:
            return {"": self._live.program.scheduler}
        return {name: scheduler_of(optimizer) for name, optimizer in self._optimizers.items()}

    def find(self) -> None:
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
        return {f"lr/{name}" if name else "lr": rate_of(optimizer) for name, optimizer in self._optimizers.items()}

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

    def reset(self) -> None:
        for schedule in self._schedules:
            schedule.knobs.reset()

    def state_dict(self) -> dict[str, Any]:
        return {schedule.name: schedule.state_dict() for schedule in self._schedules}

    def edits(self, saved: Mapping[str, Any]) -> list[Edit]:
        now = self.state_dict()
        classes = [
            (saved.get(n, {}).get("start", {}), now.get(n, {}).get("start", {})) for n in saved.keys() ^ now.keys()
        ]
        came_or_went = [Edit("scheduler", old.get("class"), new.get("class")) for old, new in classes]
        return came_or_went + [e for s in self._schedules if s.name in saved for e in s.edits(saved[s.name])]

    def restore(self, saved: Mapping[str, Any], step: int, epoch: int) -> None:
        for schedule in self._schedules:
            schedule.restore(saved.get(schedule.name), step, epoch)

    def leave(self) -> None:
        for schedule in self._schedules:
            schedule.knobs.leave()
