"""A program written against a release keeps working in every later one.

public_surface.txt may gain lines, and never lose one. Print the present ones with
`python -m tests.promises.test_public_surface`.
"""

import dataclasses
import inspect
from pathlib import Path

import click
from pydantic import BaseModel

import resumer
from resumer.cli import resumer_command
from resumer.config.mistakes import section_of


def signature(name, function):
    """A line an argument, so that a new optional one adds a line and changes none."""
    yield f"{name}()"
    for place, p in enumerate(p for p in inspect.signature(function).parameters.values() if p.name != "self"):
        where = f"argument {place}" if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) else p.kind.description
        yield f"{name}: {where} {p.name}" + ("" if p.default is p.empty else f" = {p.default!r}")


def python_names():
    for name in resumer.__all__:
        value = getattr(resumer, name)
        if not isinstance(value, type):
            yield from signature(name, value)
        elif issubclass(value, Exception):
            yield f"{name}({value.__base__.__name__}): exit code {value.exit_code}"
        elif dataclasses.is_dataclass(value) or issubclass(value, BaseModel):
            members = [*getattr(value, "__dataclass_fields__", ()), *(["tensors"] if hasattr(value, "tensors") else [])]
            yield from (name, *(f"{name}.{member}" for member in members if not member.startswith("_")))
        else:
            yield from signature(name, value.__init__)
            for member, item in (vars(value) | getattr(value, "__annotations__", {})).items():
                if not member.startswith("_"):
                    yield from signature(f"{name}.{member}", item) if inspect.isfunction(item) else [f"{name}.{member}"]


def config_keys(model=resumer.Config, prefix=""):
    for name, info in model.model_fields.items():
        key, default = prefix + (info.alias or name), info.get_default(call_default_factory=True)
        yield f"config {key}" + ("" if isinstance(default, BaseModel) or info.is_required() else f" = {default}")
        yield from config_keys(inner, f"{key}.") if (inner := section_of(info.annotation)) else ()


def flags():
    context = click.Context(resumer_command)
    for name in resumer_command.list_commands(context):
        for parameter in resumer_command.get_command(context, name).params:
            for spelling in parameter.opts:
                yield from (f"resumer {name} {spelling} {c}".strip() for c in getattr(parameter.type, "choices", [""]))


def surface():
    return [*python_names(), *config_keys(), *flags()]


def test_the_public_surface_is_the_recorded_one():
    recorded = set((Path(__file__).parent / "public_surface.txt").read_text(encoding="utf-8").splitlines())
    assert recorded - set(surface()) == set(), "this breaks programs written against a release"
    assert set(surface()) - recorded == set(), "record what is new, if it is meant to be kept for good"


if __name__ == "__main__":
    print("\n".join(surface()))
