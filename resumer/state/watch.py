"""Tells whether a step has begun to change the training state, for a loop that may be left at any line."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import paddle

from resumer.state import memory
from resumer.state.live import LiveObjects


class _BackwardPasses:
    """Counts them for the process, in the one call through which all go. Paddle's own hook costs 1% of a small step."""

    def __init__(self) -> None:
        self.count, self._run = 0, paddle.base.core.eager.run_backward
        paddle.base.core.eager.run_backward = self

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        self.count += 1
        self._run(*arguments, **keywords)


_BACKWARD = _BackwardPasses()


class StepWatch:
    """A step has begun with a backward pass, an update, or a forward pass that moved any running statistic."""

    def __init__(self, live: LiveObjects) -> None:
        self._live, self._version, self._statistics = live, live.layers.version, live.layers.statistics_reader()
        self._updated, self._passes = False, _BACKWARD.count
        self._watched: list[tuple[paddle.Tensor, Callable[[], bool]]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for optimizer in self._live.optimizers.values():
                stack.enter_context(optimizer.intercepted(self._on_update))
            if self._live.program:
                stack.enter_context(self._live.program.watched(self._on_update))
            yield

    def _on_update(self) -> bool:
        self._updated = True
        return True

    def reset(self) -> None:
        """At the start of a step."""
        self._updated, self._passes = False, _BACKWARD.count
        if self._version != (layers := self._live.layers).version:
            self._version, self._statistics = layers.version, layers.statistics_reader()
        self._watched = [(tensor, memory.watch(tensor)) for tensor in self._statistics()]

    @property
    def has_begun(self) -> bool:
        if self._updated or self._passes != _BACKWARD.count:
            return True
        rebound = list(map(id, self._statistics())) != [id(tensor) for tensor, _ in self._watched]
        return rebound or any(has_changed() for _, has_changed in self._watched)
