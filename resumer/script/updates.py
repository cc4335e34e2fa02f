"""Hears of the script's backward passes and updates, and makes steps of them."""

import inspect
import math
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import paddle
from paddle.optimizer import Optimizer

from resumer.script.patching import Patches
from resumer.state import memory, readings
from resumer.state.optimizers import rate_of
from resumer.state.program import is_started

_MANY_PASSES = 100


def _sort_slots(optimizer: Any) -> None:
    """A resume makes them in another order, which would show in the bytes of the script's own file."""
    for holder in (optimizer._accumulators, *optimizer._accumulators.values(), optimizer._master_weights):
        for name in sorted(holder):
            holder[name] = holder.pop(name)


class Step(NamedTuple):
    metrics: dict[str, float]
    rates: dict[Any, float]  # by optimizer


class _Static(NamedTuple):
    program: Any
    optimizer: Any
    loss: Any


class Updates:
    """A step is one or more updates after a backward pass. `for o in optimizers: o.step()` is one, not several."""

    def __init__(self, on_backward: Callable[[], None], on_update: Callable[[], None]) -> None:
        self._on_backward, self._on_update = on_backward, on_update
        self.has_optimizer = False
        self.warn: Callable[[str], None] = lambda _: None
        self._passes_alone = 0  # before there is an optimizer, as in a script that updates its weights by hand
        self.optimizers: WeakSet[Any] = WeakSet()
        self._static: dict[int, _Static] = {}  # by the id of the Program
        self._losses: list[Any] = []
        self.rates: dict[Any, float] = {}  # of the optimizers that have stepped, until the step is taken
        self._scaled: tuple[Any, Any] | None = None  # the latest scaled loss, and the plain one
        self._passes, self._has_had_backward = 0, False

    @property
    def programs(self) -> list[Any]:
        """The static ones that an optimizer was added to, and that were started. A GAN has several."""
        return [each.program for each in self._static.values() if is_started(each.program)]

    def listen(self, patches: Patches, optimizers_exist: bool) -> None:
        self._patches, self.has_optimizer = patches, optimizers_exist
        classes = [Optimizer]
        for cls in classes:
            classes += cls.__subclasses__()
            self._listen_to(cls)
        patches.tell(paddle.Tensor, "backward", self._backward)
        patches.tell(paddle.autograd, "backward", lambda *_, **__: self._backward(None))
        patches.tell(Optimizer, "state_dict", _sort_slots)
        self._listen_to_scaler()
        self._listen_to_executor()

    def _listen_to(self, cls: type) -> None:
        for name, listener in (("__init__", self._made), ("step", self._update), ("minimize", self._minimize)):
            if inspect.isfunction(vars(cls).get(name)):
                self._patches.tell(cls, name, listener)

    def _made(self, optimizer: Any, *_: Any, **__: Any) -> None:
        self.has_optimizer = True
        self.optimizers.add(optimizer)
        for cls in type(optimizer).__mro__:
            self._listen_to(cls) if issubclass(cls, Optimizer) else None

    def _backward(self, loss: Any, *_: Any, **__: Any) -> None:
        if not self.has_optimizer:
            return self._count_pass_alone()
        if not paddle.in_dynamic_mode():
            return None
        if self._scaled:
            loss, self._scaled = self._scaled[1] if loss is self._scaled[0] else loss, None
        if loss is not None and math.prod(loss.shape) == 1 and len(self._losses) < 10_000:
            self._losses.append(loss.item() if memory.HAS_ONLY_CPU else readings.of(loss))
        self._passes += 1
        self._has_had_backward = True
        return self._on_backward()

    def _count_pass_alone(self) -> None:
        self._passes_alone += 1
        if self._passes_alone == _MANY_PASSES:
            self.warn(f"after {_MANY_PASSES} backward passes the script has no Paddle optimizer, so nothing is saved")

    def _update(self, optimizer: Any, *_: Any, **__: Any) -> None:
        if not self._has_had_backward:  # its gradients come from `paddle.grad`, or it is LBFGS
            self._passes += 1
            self._on_backward()
        if optimizer not in self.rates:
            self.optimizers.add(optimizer)
            try:
                self.rates[optimizer] = rate_of(optimizer)
            except Exception:  # a subclass may keep its rate anywhere
                self.rates[optimizer] = math.nan
        self._on_update()

    def _minimize(self, optimizer: Any, loss: Any = None, *_: Any, **__: Any) -> None:
        if paddle.in_dynamic_mode():
            self._update(optimizer)
        else:
            program = loss.block.program
            self._static[id(program)] = _Static(program, optimizer, loss)

    def _listen_to_scaler(self) -> None:
        scale = paddle.amp.GradScaler.scale

        @wraps(scale)
        def noting(scaler: Any, var: Any) -> Any:
            self._scaled = scale(scaler, var), var
            return self._scaled[0]

        self._patches.set(paddle.amp.GradScaler, "scale", noting)

    def _listen_to_executor(self) -> None:
        run = paddle.static.Executor.run

        @wraps(run)
        def noting(
            executor: Any, program: Any = None, feed: Any = None, fetch_list: Any = None, *a: Any, **k: Any
        ) -> Any:
            given = paddle.static.default_main_program() if program is None else getattr(program, "_program", program)
            if id(given) not in self._static or sys._getframe(1).f_globals.get("__name__") == run.__module__:
                return run(executor, program, feed, fetch_list, *a, **k)
            _, optimizer, loss = self._static[id(given)]
            rate = optimizer._learning_rate
            self.rates[optimizer] = float(rate() if callable(rate) else rate)
            self._passes += 1
            self._on_backward()
            self._on_update()
            results = run(executor, program, feed, fetch_list, *a, **k)
            asked = fetch_list if isinstance(fetch_list, list | tuple) else [fetch_list]
            self._losses += [np.mean(result) for name, result in zip(asked, results, strict=False) if name is loss]
            return results

        self._patches.set(paddle.static.Executor, "run", noting)

    def state_dict(self) -> dict[str, Any]:
        """The backward passes that wait for their update."""
        return {"losses": list(map(float, self._losses)), "passes": self._passes, "any": self._has_had_backward}

    def set_state_dict(self, saved: dict[str, Any]) -> None:
        self._losses, self._passes, self._has_had_backward = list(saved["losses"]), saved["passes"], saved["any"]
        self.rates = {}

    def take_step(self) -> Step | None:
        """The one that has been made since the last call, if any has."""
        if not self.rates:
            return None
        rates, losses, passes = self.rates, self._losses, self._passes
        self.rates, self._losses, self._passes = {}, [], 0
        return Step({"loss": sum(map(float, losses)) / len(losses)} if losses else {}, rates) if passes else None
