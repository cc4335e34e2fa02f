"""From a loss to new weights: accumulate, average over ranks, unscale, check, clip, step."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import paddle

from resumer.config.mistakes import suggestion
from resumer.config.schema import TrainSettings
from resumer.distributed.averaging import Averaging
from resumer.errors import ConfigError
from resumer.optim import precision
from resumer.state import gradients
from resumer.state.live import LiveObjects
from resumer.state.optimizers import LiveOptimizer


class Share(NamedTuple):
    """What the micro-batch at hand means for the step."""

    weight: float = 1.0  # its part of the batch, times the number of ranks, since those are averaged
    last: bool = True


class Updater:
    def __init__(self, live: LiveObjects, settings: TrainSettings, ranks: int) -> None:
        self._live, self._amp, self._largest_norm = live, settings.amp, settings.clip_grad_norm
        self.loss_scale = precision.LossScale() if settings.amp and settings.amp.dtype == "float16" else None
        self._averaging = Averaging() if ranks > 1 and not live.layers.are_wrapped else None
        self._ranks_hear_of_losses = ranks == 1 or self._averaging is not None
        self._targets: dict[str | None, tuple[list[LiveOptimizer], list[paddle.Tensor], list[paddle.Tensor]]] = {}
        self._unsound: set[str | None] = set()
        self._overflowed = False
        self.updates = 0  # in this step, made or dropped
        self.backward_passes = 0
        self.metrics: dict[str, float] = {}

    def _target(self, name: str | None) -> tuple[list[LiveOptimizer], list[paddle.Tensor], list[paddle.Tensor]]:
        """The optimizers that `name` means, their parameters, and those of the others."""
        if name not in self._targets:
            every = self._live.optimizers
            if name is not None and name not in every:
                raise ConfigError(f"there is no optimizer {name!r}; {suggestion(str(name), filter(None, every))}")
            chosen = [every[key] for key in (self._live.main_optimizers if name is None else [name]) if key in every]
            if not chosen:
                raise ConfigError("sv.minimize() needs a dynamic-graph optimizer: give one as optimizer=")
            if any(optimizer.needs_closure for optimizer in chosen):
                raise ConfigError("LBFGS needs a closure: call optimizer.step(closure) in place of sv.minimize()")
            own = {id(p): p for optimizer in chosen for p in optimizer.parameters}
            # Without a name, the gradients of a tracked optimizer are left for the user to step it with.
            spared = own.keys() | {id(p) for optimizer in every.values() for p in optimizer.parameters if not name}
            others = [p for p in self._live.layers.parameters().values() if id(p) not in spared]
            self._targets[name] = chosen, list(own.values()), others
        return self._targets[name]

    def minimize(self, loss: paddle.Tensor | None, name: str | None, share: Share, dropped: bool) -> str | None:
        """Take a micro-batch's loss (None on a rank without samples), and update after the last one.

        Gives what was not finite, if anything was; the weights are then as they were.
        """
        optimizers, parameters, others = self._target(name)
        with precision.autocast(self._amp, enable=False):
            with gradients.untouched(others) if others else nullcontext():
                self._backward(loss, name, parameters, share)
            if not share.last:
                return None
            self.updates += 1
            try:
                return None if dropped else self._update(name, optimizers, parameters)
            finally:
                self._unsound.discard(name)
                gradients.clear(parameters)

    def _backward(
        self, loss: paddle.Tensor | None, name: str | None, parameters: Sequence[paddle.Tensor], share: Share
    ) -> None:
        self.backward_passes += 1
        scaled = loss
        if loss is not None:
            factor = share.weight * (self.loss_scale.scale if self.loss_scale else 1.0)
            if self.loss_scale and loss.dtype == paddle.float16:
                loss = loss.astype("float32")
            scaled = loss if factor == 1 else loss * factor
        if self._averaging and share.last:
            sound = name not in self._unsound and (loss is None or math.isfinite(loss.item()))
            sound = self._averaging.backward(scaled, parameters, sound)
        else:
            assert loss is not None and scaled is not None
            scaled.backward()
            sound = math.isfinite(loss.item()) or not self._ranks_hear_of_losses
        if not sound:
            self._unsound.add(name)

    def _update(
        self, name: str | None, optimizers: Sequence[LiveOptimizer], parameters: Sequence[paddle.Tensor]
    ) -> str | None:
        if name in self._unsound:
            return "loss"
        if self.loss_scale:
            gradients.scale(parameters, 1 / self.loss_scale.scale)
        norm = gradients.norm(parameters)
        if not math.isfinite(norm):
            if self.loss_scale and self.loss_scale.can_shrink:
                self._overflowed = True
                return None
            return "gradient"
        if self._largest_norm:
            self.metrics[f"grad_norm/{name}" if name else "grad_norm"] = norm
            if norm > self._largest_norm * 0.999:  # below that, Paddle's factor is exactly one
                gradients.clip_to(parameters, self._largest_norm)
        for optimizer in optimizers:
            optimizer.step()
        return None

    def end_step(self) -> dict[str, float]:
        """Gives the step's own metrics. The scale changes only here, as one step's gradients must share it."""
        if self.loss_scale and self.updates:
            self.metrics["loss_scale"] = self.loss_scale.scale
            self.loss_scale.update(self._overflowed)
        metrics, self.metrics = self.metrics, {}
        self.updates, self.backward_passes, self._overflowed = 0, 0, False
        return metrics
