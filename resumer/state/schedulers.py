"""A scheduler's state, read from its attributes.

`state_dict()` will not do: it loses the cycle of CosineAnnealingWarmRestarts and whatever a subclass adds, and it
holds no settings, so an edit could not be told from progress.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paddle.optimizer import lr

from resumer.state.attributes import Attributes, is_data

_LEFT_OUT = ("keys", "_var_name", "verbose")


def family(scheduler: lr.LRScheduler, path: str = "") -> Iterator[tuple[str, lr.LRScheduler]]:
    """A scheduler and those inside it, innermost first, each with the prefix of its attributes."""
    for attribute, value in vars(scheduler).items():
        members = dict(enumerate(value)) if isinstance(value, list | tuple) else {"": value}
        for index, member in members.items():
            if isinstance(member, lr.LRScheduler):
                yield from family(member, f"{path}{attribute}{index}.")
    yield path, scheduler


def attributes_of(scheduler: lr.LRScheduler, run: Path) -> Attributes:
    members = dict(family(scheduler))

    def read() -> dict[str, Any]:
        values: dict[str, Any] = {}
        for path, member in members.items():
            values[f"{path}class"] = type(member).__name__
            for key, value in vars(member).items():
                if key not in _LEFT_OUT and is_data(value):
                    values[path + key] = value
                elif getattr(value, "__self__", None) is member:  # OneCycleLR's anneal_strategy
                    values[f"{path}{key} class"] = value.__name__
        return values

    def write(name: str, value: Any) -> None:
        path, dot, key = name.rpartition(".")
        if key.split()[-1] != "class" and path + dot in members:
            setattr(members[path + dot], key, value)

    return Attributes(scheduler, run, read, write)


def refresh(scheduler: lr.LRScheduler) -> None:
    """Work the rate out again where a function gives it, as an edit to a function shows in no attribute."""
    for _, member in family(scheduler):
        if type(member) in (lr.LambdaDecay, lr.MultiplicativeDecay, lr.CyclicLR):
            member.last_lr = member.get_lr()
        elif type(member) is lr.LinearWarmup and member.last_epoch >= member.warmup_steps:
            member.last_lr = member.learning_rate() if callable(member.learning_rate) else member.learning_rate
