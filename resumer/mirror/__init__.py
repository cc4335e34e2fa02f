"""A second copy of a run, in a folder or behind an fsspec URL, laid out like a run folder."""

from typing import Protocol


class Reporter(Protocol):
    """Where the mirror's messages go."""

    def say(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...

    def note(self, text: str) -> None:
        """For the log alone."""
