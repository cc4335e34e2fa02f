"""Changes a store only for as long as a claim on it holds, however long a process is frozen between any two lines.

A file is *staged* under a name of its own, then the claim is checked, and then the file is moved into its place.
The next owner removes the claim, and then all that is staged. So either the check fails, or the move finds nothing.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePosixPath

from resumer.mirror.stores import Store

STAGED = "owner/staged"


class Fence:
    def __init__(self, store: Store, token: str, check: Callable[[], None]) -> None:
        self._store, self._token, self._check, self._numbers = store, token, check, itertools.count()

    def write(self, name: str, chunks: Iterable[bytes], size: int) -> None:
        with self._staging(name) as via:
            self._store.write_via(via, name, chunks, size, self._check)

    def copy(self, source: str, target: str, size: int) -> None:
        with self._staging(target) as via:
            self._store.copy(source, via, size)
            self._check()
            self._store.move(via, target, size)

    def remove(self, name: str) -> None:
        """No store can take back a deletion that is about to be sent. copies.py makes up for that."""
        self._check()
        self._store.remove(name)

    def unstage(self, via: str) -> None:
        self._check()
        self._store.unstage(via)

    @contextmanager
    def _staging(self, name: str) -> Iterator[str]:
        path = PurePosixPath(name)
        via = str(PurePosixPath(STAGED, path.parent.name, f"{self._token}.{next(self._numbers)}.{path.name}"))
        try:
            yield via
        except Exception as error:
            with suppress(Exception):  # then the next pass does it
                self._store.unstage(via)
            if isinstance(error, FileNotFoundError):
                self._check()  # the likely cause
            raise
