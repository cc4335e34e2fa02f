"""Sorts parameters into groups by name, and refuses options that the optimizer would silently ignore."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import paddle

from resumer.config.mistakes import suggestion
from resumer.config.schema import Config
from resumer.optim import classes
from resumer.state.layers import Layers
from resumer.wording import listing

_ADAM = ("lr_scale", "weight_decay", "beta1", "beta2", "epsilon")

# Paddle takes any key in a group. These are the ones that change the update; a test holds each to that.
HONOURED = {
    "Adadelta": ("lr_scale", "weight_decay", "rho", "epsilon"),
    "Adagrad": ("lr_scale", "weight_decay", "epsilon", "initial_accumulator_value"),
    "Adam": (*_ADAM, "lazy_mode"),
    "Adamax": _ADAM,
    "AdamW": (*_ADAM, "lazy_mode"),
    "ASGD": ("lr_scale", "weight_decay"),
    "Lamb": ("lr_scale", "lamb_weight_decay", "epsilon"),
    "LBFGS": (),
    "Momentum": ("lr_scale", "weight_decay", "momentum", "use_nesterov"),
    "NAdam": (*_ADAM, "momentum_decay"),
    "RAdam": _ADAM,
    "RMSProp": ("lr_scale", "weight_decay", "rho", "epsilon", "momentum", "centered"),
    "Rprop": (),
    "SGD": ("lr_scale", "weight_decay"),
}


@dataclass(frozen=True)
class Group:
    label: str
    parameters: list[paddle.Tensor]
    options: dict[str, Any]

    def as_paddle_wants(self) -> dict[str, Any]:
        options = {"learning_rate" if key == "lr_scale" else key: value for key, value in self.options.items()}
        return {"params": self.parameters} | options

    def __str__(self) -> str:
        trained = [parameter for parameter in self.parameters if not parameter.stop_gradient]
        options = "".join(f", {key} {value}" for key, value in self.options.items())
        values = sum(math.prod(parameter.shape) for parameter in trained)
        return f"group {self.label}: {len(trained)} tensors, {values:,} values{options}"


def matched(config: Config, key: str, layers: Layers, patterns: Sequence[str]) -> list[paddle.Tensor]:
    """The parameters that any of the patterns matches, in the model's order. Each pattern must match one."""
    names, found = layers.parameters(), set()
    for pattern in patterns:
        if not (matches := layers.matching(pattern)):
            sample = listing(names)
            raise config.mistake(key, f"{pattern!r} matches no parameter; the names are {sample}")
        found |= set(map(id, matches))
    return [parameter for parameter in names.values() if id(parameter) in found]


def sort(config: Config, kind: type, layers: Layers) -> list[Group]:
    """The configured groups, then one for the rest. The first match wins."""
    rest, groups = {id(parameter): parameter for parameter in layers.parameters().values()}, []
    for index, settings in enumerate(config.optimizer.groups):
        key = f"optimizer.groups.{index}"
        options = ({"lr_scale": settings.lr_scale} if settings.lr_scale != 1 else {}) | settings.arguments
        members = [rest.pop(id(p)) for p in matched(config, f"{key}.match", layers, settings.match) if id(p) in rest]
        if not members:
            raise config.mistake(f"{key}.match", "earlier groups take all that this matches; the first match wins")
        groups.append(Group(", ".join(settings.match), members, _checked(config, key, kind, options)))
    return [*groups, Group("of the rest", list(rest.values()), {})] if groups and rest else groups


def _checked(config: Config, key: str, kind: type, options: dict[str, Any]) -> dict[str, Any]:
    accepted = classes.parameters_of(kind)
    stock = next((base for base in kind.__mro__ if base.__name__ in HONOURED), None)
    own = set(accepted) - set(classes.parameters_of(stock)) if stock else {*accepted, "lr_scale"}
    honoured = [*HONOURED[stock.__name__], *own] if stock else sorted(own)
    for option, value in options.items():
        if option not in honoured:
            hint = suggestion(option, honoured) if honoured else "it treats all parameters alike"
            raise config.mistake(f"{key}.{option}", f"{kind.__name__} would ignore this in a group; {hint}")
        if stock and not isinstance(value, int | float) and option not in own:
            raise config.mistake(f"{key}.{option}", f"must be a number, not {value!r}")
    return {option: classes.as_paddle_wants(option, value, accepted.get(option)) for option, value in options.items()}
