"""Decisions that follow from progress and settings alone."""

import math
from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass

from resumer.checkpoint.progress import PassedOver, Progress
from resumer.config.intervals import Interval
from resumer.config.schema import Config

VALIDATION = "validation"


@dataclass(frozen=True)
class Task:
    """Work that a front end does after some steps. It belongs to the step, so a checkpoint records if it is owed."""

    name: str
    every: Interval | None
    also_at: Container[int] = ()


def is_at_end(progress: Progress, config: Config) -> bool:
    """Whether the run has had all its steps. Worked out anew, so that an edit can lengthen a finished run."""
    return (
        progress.ended_for_good
        or progress.step >= (config.train.steps or math.inf)
        or progress.epoch >= (config.train.epochs or math.inf)
        or progress.scores.since_best >= (config.validate.patience or math.inf)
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
