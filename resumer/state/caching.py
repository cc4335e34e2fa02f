"""For what is worked out once about each of the user's classes and functions."""

import atexit
from typing import Any, TypeVar

_Cached = TypeVar("_Cached", bound=Any)


def until_exit(cached: _Cached) -> _Cached:
    """A class keeps its module's variables alive, and Python would then be too late to finish an open file there."""
    atexit.register(cached.cache_clear)
    return cached
