"""Keeps Python's garbage collector away from what imports make. One search through Paddle's objects takes 0.1 s."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def not_collected() -> Iterator[None]:
    """No object that exists at the end of this block is searched for cycles, until `collect_all_at_exit`."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_collecting:
            gc.enable()


def collect_all_at_exit() -> None:
    """As the last exit handler, if a script's globals are among those objects: Python must free them as ever."""
    if gc.isenabled():
        gc.collect()  # in place of the search that Python would make next. It makes more as it empties the modules
        gc.disable()
    gc.unfreeze()
