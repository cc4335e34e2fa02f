"""A file that only grows, written straight through so that a kill or a fork finds nothing buffered."""

from collections.abc import Callable
from io import FileIO
from pathlib import Path

_MAX_BACKLOG = 64 * 2**20


class Appender:
    """While the disk is full, what is appended waits in memory, and training goes on."""

    def __init__(self, path: Path, on_failure: Callable[[Path, OSError], None] | None = None) -> None:
        self.path, self._on_failure = path, on_failure
        self._file: FileIO | None = None
        self._backlog = b""

    def append(self, data: bytes) -> bool:
        """False if the data had to be dropped."""
        was_failing, taken = bool(self._backlog), len(self._backlog) < _MAX_BACKLOG
        self._backlog += data if taken else b""
        try:
            if self._file is None:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self._file = FileIO(self.path, "a")
            while self._backlog:
                self._backlog = self._backlog[self._file.write(self._backlog) :]
        except OSError as error:
            if self._on_failure and not was_failing:
                self._on_failure(self.path, error)
        return taken

    def close(self) -> None:
        if self._backlog:
            self.append(b"")
        if self._file is not None:
            self._file.close()
            self._file = None
