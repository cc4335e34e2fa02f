"""Finds the class that a section names, and calls it with the section's further keys."""

import inspect
from collections.abc import Mapping
from functools import partial
from types import ModuleType
from typing import Any

import paddle

from resumer.config import references
from resumer.config.mistakes import suggestion
from resumer.config.schema import Config

_FUNCTION_ARGUMENTS = ("_lambda", "_fn", "_fun", "lr_ratio")
_SINCE_PADDLE_3 = ("ASGD", "NAdam", "RAdam", "Rprop")


def find(config: Config, section: str, name: str, module: ModuleType, base: type) -> type:
    """One of Paddle's classes in any letter case, or the user's own as `module:Class`."""
    mistake = partial(config.mistake, f"{section}.name")
    if ":" in name:
        found = references.resolve(name, mistake)
        if not (isinstance(found, type) and issubclass(found, base)):
            raise mistake(f"{name} is not a subclass of Paddle's {base.__name__}")
        return found
    stock = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, base) and value is not base
    }
    for key, value in stock.items():
        if key.lower() == name.lower():
            return value
    if later := next((key for key in _SINCE_PADDLE_3 if section == "optimizer" and key.lower() == name.lower()), None):
        raise mistake(f"{later} needs Paddle 3, and this is {paddle.__version__}; choose among {', '.join(stock)}")
    raise mistake(f"{module.__name__} has no {name}; {suggestion(name, stock)}")


def parameters_of(kind: type) -> dict[str, inspect.Parameter]:
    """The named arguments of a class, and of its bases as far as it passes **kwargs on to them."""
    found: dict[str, inspect.Parameter] = {}
    for base in (base for base in kind.__mro__[:-1] if "__init__" in vars(base)):
        _, *own = inspect.signature(vars(base)["__init__"]).parameters.values()
        found = {p.name: p for p in own if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)} | found
        if not any(p.kind is p.VAR_KEYWORD for p in own):
            break
    return found


def as_paddle_wants(key: str, value: Any, parameter: inspect.Parameter | None) -> Any:
    """YAML writes 0 for 0.0 and has no tuples, and Paddle minds both."""
    default = parameter.default if parameter else None
    if type(value) is int and (isinstance(default, float) or key.endswith(("weight_decay", "learning_rate", "_lr"))):
        return float(value)
    if isinstance(value, list) and key == "values":
        return [float(item) if type(item) is int else item for item in value]
    return tuple(value) if isinstance(value, list) and isinstance(default, tuple) else value


def call(config: Config, section: str, kind: type, given: Mapping[str, Any], supplied: Mapping[str, Any]) -> Any:
    """`given` is what the user wrote; `supplied` fills in those of the rest that the class takes."""
    accepted = parameters_of(kind)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(kind).parameters.values())
    arguments = {key: value for key, value in supplied.items() if key in accepted}
    for key, value in given.items():
        mistake = partial(config.mistake, f"{section}.{key}")
        if key == "amsgrad" and key not in accepted and kind in (paddle.optimizer.Adam, paddle.optimizer.AdamW):
            raise mistake(f"needs Paddle 3, and this is {paddle.__version__} (null leaves a key out)")
        if key not in accepted and not (takes_any and section.startswith("callbacks")):
            own = {"optimizer": ["groups", "name"], "scheduler": ["warmup", "unit", "name"]}.get(section, [])
            hint = suggestion("learning_rate" if key == "lr" else key, [*accepted, *own])
            raise mistake(f"{kind.__name__} has no such argument; {hint} (null leaves a key out)")
        if isinstance(value, str) and ":" in value and key.endswith(_FUNCTION_ARGUMENTS):
            value = references.resolve(value, mistake)
        if isinstance(value, str) and type(getattr(accepted.get(key), "default", None)) in (int, float):
            raise mistake(f"must be a number, not the text {value!r}")
        arguments[key] = as_paddle_wants(key, value, accepted.get(key))
    if missing := [
        key for key, p in accepted.items() if p.default is p.empty and key not in arguments and not takes_any
    ]:
        raise config.mistake(section, f"{kind.__name__} needs {' and '.join(missing)}")
    try:
        return kind(**arguments)
    except (TypeError, ValueError, AssertionError, NotImplementedError, ZeroDivisionError) as error:
        if not kind.__module__.startswith("paddle."):
            raise
        raise config.mistake(section, f"{kind.__name__} refuses these settings: {str(error).strip()}") from None
