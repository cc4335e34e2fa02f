"""What happens when a loss or a gradient is not finite."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from resumer.checkpoint.progress import PassedOver
from resumer.data.batches import Batch
from resumer.engine.state import RunState
from resumer.errors import NotFiniteError
from resumer.runfolder import history
from resumer.state import gradients

MAX_IN_A_ROW = 10


class Guard:
    """A step that is passed over still counts, so the result does not depend on when checkpoints were taken."""

    def __init__(self, state: RunState) -> None:
        self._state, self._policy = state, state.config.guard.on_nan
        self._passes: dict[int, PassedOver] = {}
        self._put_back: Callable[[], None] | None = None
        self._disabled = ExitStack()
        self._step = 0
        self.rollback_due = False

    def resume(self, passes: Iterable[PassedOver]) -> None:
        """Take the path that an earlier start took."""
        self._passes = {passed.step: passed for passed in passes}
        self._state.progress.passed_over = tuple(self._passes.values())
        self.rollback_due = False

    def begin_step(self, step: int) -> None:
        self._step, live = step, self._state.live
        if (self._policy == "skip" and not live.program) or self.passed:
            self._put_back = live.program.keep() if live.program else live.layers.keep_statistics()
        for optimizer in live.optimizers.values() if self.drops(0) else ():
            self._disabled.enter_context(optimizer.disabled())

    @property
    def passed(self) -> PassedOver | None:
        """The record of the step at hand, if it is passed over."""
        return self._passes.get(self._step)

    def drops(self, update: int) -> bool:
        return self._step in self._passes and update >= self._passes[self._step].update

    def end_step(self) -> None:
        put_back, self._put_back = self._put_back, None
        if put_back and self.passed:
            self._disabled.close()
            put_back()
            gradients.clear(self._state.live.layers.parameters().values())

    def abandon_step(self) -> None:
        self._disabled.close()

    def trip(self, what: str, update: int | None, batches: Sequence[Batch]) -> None:
        """`update` numbers the update that was held back; None says that the user's own code has already made it."""
        step, policy = self._step, self._policy
        problem = f"the {what} is not finite at step {step}{_samples(batches)}"
        if policy == "fail" or (policy == "skip" and update is None):
            ways = "skip, or rollback" if update is not None else "rollback (skip needs sv.minimize)"
            raise NotFiniteError(
                f"{problem}\nThe last checkpoint stands. Lower the rate, mend the data, or set guard.on_nan: {ways}."
            )
        streak = range(step - MAX_IN_A_ROW, step)
        if all(earlier in self._passes for earlier in streak):
            self._record([passed for passed in self._passes.values() if passed.step not in streak])
            raise NotFiniteError(f"{problem}, nor was it in the {MAX_IN_A_ROW} steps before; giving up")
        first_dropped = update if policy == "skip" and update else 0
        self._record([*self._passes.values(), PassedOver(step, first_dropped, policy)])
        self.rollback_due = policy == "rollback"
        self._state.console.warn(f"{problem}; {'rolling back' if self.rollback_due else 'skipping its update'}")
        if self._state.ranks.is_chief:
            history.append(self._state.folder, "passed-over", step, problem)

    def _record(self, passes: Sequence[PassedOver]) -> None:
        """Written at once: were the fault a passing one, a resume would otherwise not meet it and go another way."""
        self.resume(passes)
        state = self._state
        state.record = replace(state.record, passed_over=tuple(passes))
        if state.ranks.is_chief:
            with suppress(OSError):  # the next checkpoint holds it too
                state.folder.write_record(state.record)


def _samples(batches: Sequence[Batch]) -> str:
    def describe(batch: Batch) -> str:
        if batch.indices is None:
            return f"samples {batch.offset} to {batch.offset + batch.size - 1} of the stream in epoch {batch.epoch}"
        indices: list[Any] = [getattr(index, "item", lambda index=index: index)() for index in batch.indices[:256]]
        return f"sample indices {indices}" + f" and {batch.size - 256} more" * (batch.size > 256)

    return f" ({'; '.join(map(describe, batches[:4]))})" if batches else ""
