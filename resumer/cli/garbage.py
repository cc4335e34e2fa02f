"""Keeps Python's garbage collector away from what imports make. One search through Paddle's objects takes 0.1 s."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def not_collected() -> Iterator[None]:
    """No object that exists at the end of this block is searched for cycles, until `collect_at_exit`."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_collecting:
            gc.enable()


def collect_at_exit(namespaces: Iterable[dict[str, Any]]) -> None:
    """The last exit handler of a script, whose modules have these variables.

    Python would now search all objects four times. Only the search that frees these variables is left as it is.
    """
    if gc.isenabled():
        gc.collect()  # the first, which is quick as long as the objects of imports are left out
        gc.disable()
    gc.unfreeze()
    witness = _Witness()
    for namespace in namespaces:
        namespace["__resumer_witness__"] = witness


class _Witness:
    """As it holds itself, only a search can free it, and only once all of the script's modules are garbage too."""

    def __init__(self) -> None:
        self._itself = self

    def __del__(self, freeze: Callable[[], None] = gc.freeze) -> None:
        freeze()
