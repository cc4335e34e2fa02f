"""Attributes of other libraries that are replaced for a while."""

from collections.abc import Callable
from functools import wraps
from typing import Any

_INHERITED = object()


class Patches:
    def __init__(self) -> None:
        self._before: dict[tuple[Any, str], Any] = {}

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._before.setdefault((owner, name), vars(owner).get(name, _INHERITED))
        setattr(owner, name, value)

    def tell(self, owner: Any, name: str, listener: Callable[..., None]) -> None:
        """Have `listener` called with the same arguments before each call. A second time changes nothing."""
        if (owner, name) in self._before:
            return
        function = getattr(owner, name)

        @wraps(function)
        def telling(*arguments: Any, **keywords: Any) -> Any:
            listener(*arguments, **keywords)
            return function(*arguments, **keywords)

        self.set(owner, name, telling)

    def undo(self) -> None:
        while self._before:
            (owner, name), value = self._before.popitem()
            delattr(owner, name) if value is _INHERITED else setattr(owner, name, value)
