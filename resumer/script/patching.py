"""Attributes of other libraries that are replaced for a while."""

from collections.abc import Callable
from functools import wraps
from types import BuiltinFunctionType, MethodType, ModuleType
from typing import Any

_INHERITED = object()


class _LikeABuiltin(staticmethod):  # type: ignore[type-arg]
    """It does not become a method in `class Reader: opener = open`, and is pickled by its name."""

    def __reduce__(self) -> str:
        return self.__name__


class Patches:
    def __init__(self) -> None:
        self._before: dict[tuple[Any, str], Any] = {}

    def set(self, owner: Any, name: str, value: Any) -> None:
        original = self._before.setdefault((owner, name), vars(owner).get(name, _INHERITED))
        if isinstance(owner, ModuleType):
            if isinstance(original, BuiltinFunctionType | MethodType):
                value = _LikeABuiltin(value)
            value.__module__, value.__name__, value.__qualname__ = owner.__name__, name, name  # where pickle looks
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
