"""Notices when a run changes the structure of its own models."""

from collections.abc import Callable

from resumer.engine import messages
from resumer.state.live import LiveObjects


class Structure:
    """`is_rebuilt` says that the front end can repeat such a change on a resume."""

    def __init__(self, live: LiveObjects, warn: Callable[[str], None], is_rebuilt: bool) -> None:
        self._live, self._warn, self._needs_warning = live, warn, not is_rebuilt
        self._version: int | None = None

    def has_changed(self, step: int) -> bool:
        """Since the last call, or the start's restore."""
        live = self._live
        before = live.layers.version if self._version is None else self._version
        live.follow()
        self._version = live.layers.version
        if self._version != before and self._needs_warning and (names := live.reshaped()):
            self._needs_warning = False
            self._warn(messages.reshaped(step, names))
        return self._version != before
