"""Whether anyone is at work in a run, as seen from outside and from any host."""

import socket
import time
from dataclasses import dataclass

from resumer.checkpoints import lock
from resumer.checkpoints.folder import RunFolder
from resumer.checkpoints.lock import Heartbeat

FRESH = 120.0  # seconds; allows for a slow step, a file system's caching and two clocks that disagree


@dataclass(frozen=True)
class Presence:
    """A heartbeat without `running` is that of a run that was killed."""

    running: bool
    heartbeat: Heartbeat | None

    @property
    def elsewhere(self) -> bool:
        return self.heartbeat is not None and self.heartbeat.host != socket.gethostname()


def look(folder: RunFolder) -> Presence:
    """The lock decides. Where it may not reach, a fresh heartbeat does."""
    while True:
        heartbeat = lock.read_heartbeat(folder)
        try:
            if lock.is_locked(folder):
                return Presence(True, heartbeat)
            lock_tells = not Presence(False, heartbeat).elsewhere  # not every file system shares locks
        except OSError:  # someone else's run, or a read-only mount
            lock_tells = False
        if not lock_tells:
            return Presence(heartbeat is not None and time.time() - heartbeat.time < FRESH, heartbeat)
        if lock.read_heartbeat(folder) == heartbeat:  # else the run left or began just now
            return Presence(False, heartbeat)
