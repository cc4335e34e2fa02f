"""What is due at this step."""

from resumer.config.intervals import Interval, Moment


class Cadence:
    """Steps and epochs are due on their multiples. Time counts from when the last thing due was over."""

    def __init__(self, start: Moment) -> None:
        self._before = self._now = start
        self._since: dict[tuple[str, Interval], float] = {}
        self._fired: set[tuple[str, Interval]] = set()

    def advance(self, now: Moment) -> None:
        self._before, self._now = self._now, now
        if self._fired:
            self._since |= dict.fromkeys(self._fired, now.seconds)
            self._fired.clear()

    @property
    def epoch_ended(self) -> bool:
        return self._now.epochs > self._before.epochs

    def due(self, purpose: str, interval: Interval | None) -> bool:
        if interval is None:
            return False
        if interval.unit != "seconds":
            return interval.due(self._before, self._now)
        if self._now.seconds - self._since.get((purpose, interval), 0.0) >= interval.amount:
            self._fired.add((purpose, interval))
        return (purpose, interval) in self._fired
