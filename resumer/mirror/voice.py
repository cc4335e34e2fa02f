"""How the mirror speaks to whoever uses it."""

from typing import Protocol


class Voice(Protocol):
    def say(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...

    def note(self, text: str) -> None:
        """For the log alone."""
