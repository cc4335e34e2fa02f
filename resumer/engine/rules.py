"""Decisions that follow from progress and settings alone."""

import math
from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass

from resumer.checkpoint.progress import PassedOver, Progress
from resumer.config.intervals import Cadence, Interval
from resumer.config.schema import Config

VALIDATION = "validation"


@dataclass(frozen=True)
class Task:
    """Work that a front end does after some steps. It belongs to the step, so a checkpoint records if it is owed."""

    name: str
    every: Interval | None
    also_at: Container[int] = ()


def tasks_due(tasks: Iterable[Task], cadence: Cadence, step: int) -> tuple[str, ...]:
    return tuple([task.name for task in tasks if cadence.due(task.name, task.every) or step in task.also_at])


def steps_before_due(intervals: Iterable[Interval | None], step: int) -> float:
    """How many after `step` fall on none of the intervals that count steps."""
    amounts = [interval.amount for interval in intervals if interval and interval.unit == "steps"]
    return min((amount - 1 - step % amount for amount in amounts), default=math.inf)


@dataclass(frozen=True)
class End:
    """When a run has had all its steps. It follows the config, so that an edit can lengthen a finished run."""

    steps: float
    epochs: float
    patience: float

    @classmethod
    def of(cls, config: Config) -> "End":
        return cls(
            *(limit or math.inf for limit in (config.train.steps, config.train.epochs, config.validate.patience))
        )

    def is_reached(self, progress: Progress) -> bool:
        return (
            progress.ended_for_good
            or progress.step >= self.steps
            or progress.epoch >= self.epochs
            or progress.scores.since_best >= self.patience
        )


def with_last_validation(progress: Progress) -> tuple[str, ...]:
    """The tasks that a run's last step owes: it is validated in any case, after the hook that ends a step."""
    owed = progress.owed
    if progress.validated_at == progress.step or VALIDATION in owed or "on_step_end" in owed:
        return owed
    return (VALIDATION, *owed)


def passes_to_repeat(step: int, *known: Collection[PassedOver], keep_later: bool) -> Iterable[PassedOver]:
    """Steps that were not finite are passed over again. Those after `step` only if the run takes the same path."""
    by_step = {passed.step: passed for passes in known for passed in passes}
    return [passed for number, passed in sorted(by_step.items()) if keep_later or number <= step]
