"""What may keep a checkpoint from resuming exactly. It is said at the first save that it concerns, and only then."""

import threading

from resumer.metrics.console import Console
from resumer.state.live import LiveObjects
from resumer.wording import listing


class Doubts:
    def __init__(self, live: LiveObjects, console: Console) -> None:
        self._objects, self._console = live.objects, console
        self._is_first, self._told_of_loader = True, False

    def tell(self) -> None:
        """After a save."""
        self._objects.tell_of_losses()
        if self._is_first and (names := [node.name for node in self._objects.tracker.baseline.unwatched]):
            self._console.note(f"too large to watch in full, and taken to stay as built: {listing(names)}")
        self._is_first = False
        if not self._told_of_loader and any(map(_loads_ahead, threading.enumerate())):
            self._told_of_loader = True
            self._console.warn(
                "a paddle.io.DataLoader is being read, and its thread draws from the global generators whenever it "
                "likes. The run may not repeat, and that loader's position is not saved.\n"
                "Hand the loader itself to resumer, and do not call iter() or next() on it."
            )


def _loads_ahead(thread: threading.Thread) -> bool:
    owner = getattr(getattr(thread, "_target", None), "__self__", None)
    return type(owner).__name__.startswith("_DataLoaderIter")
