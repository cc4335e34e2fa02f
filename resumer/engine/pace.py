"""`checkpoint.every: auto`: save as often as costs about 1% of training time. The clock is passed in."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

SHARE = 0.01
SHORTEST, LONGEST = 1.0, 300.0  # seconds between saves
_SHORTEST_FOR_UPLOADS = 30.0
_GUESSED_SPEED = 500e6  # bytes a second, until a save has been measured


class Effort(NamedTuple):
    """Seconds that the writing of a save took in the background."""

    wall: float = 0.0
    cpu: float = 0.0


@dataclass
class _Steps:
    count: int = 0
    seconds: float = 0.0


class Pace:
    """A save costs the time for which it holds training, and what the steps beside its writing lose.

    That loss is measured against the steps before it. As steps vary, it counts as no less than the writer's CPU time,
    and no more than the writing took.
    """

    def __init__(self, now: float) -> None:
        self._saved_at, self._held = now, 0.0
        self._costs: deque[float] = deque(maxlen=3)
        self._usual: float | None = None  # seconds a step, with no save beside it
        self._steps, self._is_writing, self._has_stepped = _Steps(), False, False
        self._interval: float | None = None

    def step_took(self, seconds: float) -> None:
        self._steps.count += 1
        self._steps.seconds += seconds
        self._has_stepped = True

    def save_began(self, now: float, held: float) -> None:
        """For a save of any cause. Training was held from `now` on."""
        if self._steps.count and not self._is_writing:
            self._usual = self._steps.seconds / self._steps.count
        self._saved_at, self._held = now, held
        self._steps, self._is_writing, self._has_stepped = _Steps(), True, False

    def save_ended(self, effort: Effort) -> None:
        """At a boundary. Once for each save is enough, and more does no harm."""
        if self._is_writing:
            lost = effort.wall if self._usual is None else self._steps.seconds - self._steps.count * self._usual
            self._costs.append(self._held + min(max(lost, effort.cpu), effort.wall))
            # The median, so that one slow moment changes nothing. A script may have a `statistics.py` of its own.
            self._interval = _between(sorted(self._costs)[(len(self._costs) - 1) // 2], SHORTEST)
            self._steps, self._is_writing = _Steps(), False

    def is_due(self, now: float, size: Callable[[], int]) -> bool:
        """`size` gives the bytes of a checkpoint. It is asked at most once, when the optimizer has its slots."""
        if self._is_writing or not self._has_stepped or now - self._saved_at < SHORTEST:
            return False
        if self._interval is None:
            self._interval = _between(size() / _GUESSED_SPEED, SHORTEST)
        return now - self._saved_at >= self._interval


def rest_after_upload(seconds: float) -> float:
    """How long a mirror is left alone after an upload that took this long. It then gets only the newest checkpoint."""
    return max(_between(seconds, _SHORTEST_FOR_UPLOADS) - seconds, 0.0)


def _between(cost: float, shortest: float) -> float:
    return min(max(cost / SHARE, shortest), LONGEST)
