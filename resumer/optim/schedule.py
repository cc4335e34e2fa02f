"""Moves a scheduler along with the run, and puts it at the run's position on a resume."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paddle.optimizer import lr

from resumer.config.edits import Edit
from resumer.errors import ConfigError
from resumer.state import schedulers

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
        self.knobs = schedulers.attributes_of(scheduler, run)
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
        return self.knobs.state_dict() | {"unit": self._unit, "count": self._count, "lead": self.lead}

    def edits(self, saved: Mapping[str, Any]) -> list[Edit]:
        unit = [Edit("scheduler.unit", saved["unit"], self._unit)] if saved["unit"] != self._unit else []
        found = self.knobs.edits(saved, f"scheduler.{self.name}." if self.name else "scheduler.")
        return unit + ([edit for edit in found if not edit.key.endswith("last_lr")] or found)

    def restore(self, saved: Mapping[str, Any] | None, step: int, epoch: int) -> None:
        """Unedited, it is set to its saved state at once. Edited or new, it is run from its start to this position."""
        self.knobs.reset()
        self._count, self.lead = 0, saved["lead"] if saved and saved["unit"] == self._unit else 0
        if saved and not self.edits(saved):
            self.knobs.restore(saved)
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
