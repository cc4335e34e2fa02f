"""A serialised static program (`__model__`, `.pdmodel`): which variables were stored, and what they were for."""

from dataclasses import dataclass
from pathlib import Path

from resumer.importing.foreign import Use
from resumer.importing.formats.binary import parsing
from resumer.importing.formats.protobuf import Message

# Field numbers of ProgramDesc and the messages inside it.
_BLOCKS = 1
_BLOCK_VARS, _BLOCK_OPS = 3, 4
_VAR_NAME, _VAR_TYPE, _VAR_PERSISTABLE = 1, 2, 3
_TYPE_KIND, _TYPE_DENSE = 1, 3
_DENSE_TENSOR, _TENSOR_DIMS = 1, 2
_OP_INPUTS, _OP_TYPE = 1, 3
_INPUT_PORT, _INPUT_NAMES = 1, 2

_KIND_DENSE = 7


@dataclass(frozen=True)
class Program:
    path: Path
    shapes: dict[str, tuple[int, ...]]
    uses: tuple[Use, ...]


def read_program(path: Path) -> Program:
    """The stored variables of a program, and their uses in the order of the network."""
    with parsing(path):
        blocks = Message(path.read_bytes()).messages(_BLOCKS)
        shapes = {
            var.text(_VAR_NAME): _shape(var)
            for block in blocks
            for var in block.messages(_BLOCK_VARS)
            if var.number(_VAR_PERSISTABLE) and var.message(_VAR_TYPE).number(_TYPE_KIND) == _KIND_DENSE
        }
        if not shapes:
            raise ValueError("the program has no stored variables")
        uses = [use for block in blocks for op in block.messages(_BLOCK_OPS) for use in _uses(op)]
    return Program(path, shapes, tuple(use for use in uses if use.name in shapes))


def _shape(var: Message) -> tuple[int, ...]:
    return tuple(var.message(_VAR_TYPE).message(_TYPE_DENSE).message(_DENSE_TENSOR).numbers(_TENSOR_DIMS))


def _uses(op: Message) -> list[Use]:
    kind = op.text(_OP_TYPE)
    ports = [(port.text(_INPUT_PORT), port.texts(_INPUT_NAMES)) for port in op.messages(_OP_INPUTS)]
    return [Use(kind, port, name) for port, names in ports for name in names]
