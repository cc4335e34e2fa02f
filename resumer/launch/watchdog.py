"""Tells a hung run from a busy one."""

from collections.abc import Hashable
from contextlib import suppress

from resumer.config.intervals import Interval
from resumer.launch.child_status import Phase
from resumer.runfolder import lock
from resumer.runfolder.folder import RunFolder

QUIET_PHASES = Interval(600, "seconds")  # the least allowed for starting and for leaving, which have no heartbeat
_BEAT = 1.0  # a healthy run is silent for this long
_LONGEST_TICK = 1.0


def sign_of_life(folder: RunFolder) -> Hashable:
    """Changes for as long as the run takes steps, validates, or writes a checkpoint."""
    beat, writing = lock.read_heartbeat(folder), []
    with suppress(OSError):
        writing = [(file.stat().st_size, file.stat().st_mtime) for file in folder.checkpoints.glob(".step-*/*")]
    return beat and beat.time, tuple(writing)


class Watchdog:
    def __init__(self, timeout: Interval, now: float) -> None:
        self._timeout, self._looked_at = timeout, now
        self._seen: Hashable = None
        self._silence = 0.0

    def complaint(self, phase: Phase, sign: Hashable, now: float) -> str | None:
        """None unless the run has hung. Ask several times a second."""
        # A long gap means that the launcher was suspended, and most likely the run with it.
        tick, self._looked_at = min(now - self._looked_at, _LONGEST_TICK), now
        self._silence = self._silence + tick if (phase, sign) == self._seen else 0.0
        self._seen = (phase, sign)
        limit = self._timeout if phase == "training" or self._timeout.amount > QUIET_PHASES.amount else QUIET_PHASES
        if self._silence <= limit.amount + _BEAT:
            return None
        return f"no progress for {limit}" + f" while {phase}" * (phase != "training")
