"""Mixed precision: casting, and the loss scale."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from typing import Any

import paddle

from resumer.config.edits import Edit
from resumer.config.schema import AmpSettings
from resumer.state.part import Captured, Fresh, Part, Saved

_GROW_AFTER = 2000


def prepare(amp: AmpSettings | None, models: Sequence[Any], optimizers: Sequence[Any]) -> None:
    """At level O2, cast the weights and have the optimizers keep master copies."""
    if amp and amp.level == "O2" and models:
        paddle.amp.decorate(list(models), list(optimizers) or None, level="O2", dtype=amp.dtype)


def autocast(amp: AmpSettings | None, enable: bool = True) -> AbstractContextManager[Any]:
    return paddle.amp.auto_cast(enable, level=amp.level, dtype=amp.dtype) if amp else nullcontext()


@dataclass
class LossScale(Part):
    """Dynamic loss scaling for float16, by GradScaler's rule and defaults.

    GradScaler turns itself off on a CPU, where none of this could then be tested, and loading its state overwrites
    its settings.
    """

    scale: float = 2.0**16
    good_steps: int = 0
    overflows: int = 0

    @property
    def can_shrink(self) -> bool:
        """Once it cannot, a gradient that is not finite is no fault of the scale."""
        return self.scale > 1

    def update(self, overflowed: bool) -> None:
        self.good_steps = 0 if overflowed else self.good_steps + 1
        if overflowed:
            self.scale, self.overflows = self.scale / 2, self.overflows + 1
        elif self.good_steps == _GROW_AFTER:
            self.scale, self.good_steps = self.scale * 2, 0

    def capture(self) -> Captured:
        return Captured({"loss_scale": asdict(self)})

    def restore(self, saved: Saved, fresh: Fresh) -> list[Edit]:
        vars(self).update(saved.values.get("loss_scale") or {})
        return []
