"""What an optimizer holds beside its slots: its settings, LBFGS's history, and a subclass's own attributes."""

import inspect
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.optimizer import Optimizer

from resumer.state.attributes import Attributes, is_data
from resumer.state.caching import until_exit

_STOCK_STATE = ("state", "_global_step_var")  # of LBFGS and of LookAhead
_LEFT_OUT = ("name", "parameters", "use_multi_tensor", "multi_precision", "amsgrad")
_SCALARS = (type(None), bool, int, float, np.number, np.bool_)


@until_exit
@cache
def stock_names(kind: type) -> tuple[frozenset[str], frozenset[str]]:
    """The arguments of Paddle's classes among the bases of `kind`, and every attribute that their code mentions."""
    stock = [base for base in kind.__mro__ if base.__module__.startswith("paddle.")]
    methods = [inspect.unwrap(value) for base in stock for value in vars(base).values() if inspect.isfunction(value)]
    arguments = {name for base in stock for name in inspect.signature(base).parameters}
    mentioned = {name for method in methods for name in method.__code__.co_names}
    return frozenset(arguments - set(_LEFT_OUT)), frozenset(mentioned)


def _places(optimizer: Optimizer) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each attribute's name, and the dict and key under which it lives. Of two with one name the later counts."""
    arguments, mentioned = stock_names(type(optimizer))  # type: ignore[arg-type]
    attributes = vars(optimizer)
    for attribute in sorted(attributes):
        if attribute.lstrip("_") in arguments and isinstance(attributes[attribute], _SCALARS):
            yield attribute.lstrip("_"), attributes, attribute
        elif attribute in _STOCK_STATE or (attribute not in mentioned and is_data(attributes[attribute])):
            yield attribute, attributes, attribute
    if "_regularization_coeff" in attributes:
        yield "weight_decay", attributes, "_regularization_coeff"
    if hasattr(optimizer.regularization, "_coeff"):
        yield "weight_decay", vars(optimizer.regularization), "_coeff"
    for index, group in enumerate(optimizer._param_groups or ()):
        if not isinstance(group, dict):
            break
        yield from ((f"groups.{index}.{key}", group, key) for key in group if isinstance(group[key], _SCALARS))


def saved_attributes(optimizer: Optimizer) -> set[str]:
    """The names of those of its own attributes that count as hyperparameters."""
    return {key for _, holder, key in _places(optimizer) if holder is vars(optimizer)}


def _rekeyed(value: Any, keys: Mapping[Any, Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_rekeyed(item, keys) for item in value)
    if not isinstance(value, dict):
        return value
    return {keys.get(key, key): _rekeyed(item, keys) for key, item in value.items()}


def attributes_of(optimizer: Optimizer, parameters: Mapping[str, paddle.Tensor], run: Path) -> Attributes:
    """Where a subclass keys a dict by `p.name` or `id(p)`, the structural name is saved."""
    structural: dict[Any, str] = {p.name: f"name of {name}" for name, p in parameters.items()}
    structural |= {id(p): f"id of {name}" for name, p in parameters.items()}
    generated = {saved: live for live, saved in structural.items()}

    def read() -> dict[str, Any]:
        values = {name: _rekeyed(holder[key], structural) for name, holder, key in _places(optimizer)}
        return values if "lamb_weight_decay" in values else {"weight_decay": None} | values

    def write(name: str, value: Any) -> None:
        places = {known: (holder, key) for known, holder, key in _places(optimizer)}
        holder, key = places.get(name, (vars(optimizer), name))
        value = _rekeyed(value, generated)
        if key == "_learning_rate" and paddle.in_dynamic_mode():
            optimizer.set_lr(float(value))  # also refreshes the tensor that the kernels read
        elif isinstance(holder.get(key), dict) and isinstance(value, dict):
            holder[key].clear()  # in place, as it may be a defaultdict
            holder[key].update(value)
        elif name in places or name != "weight_decay":
            holder[key] = value

    return Attributes(optimizer, run, read, write)
