"""Whether a failed start is followed by another, and how soon."""

import signal
from dataclasses import dataclass

STOPPED = 75
RESTARTS_FOR_HANGS = 3  # if --hang-timeout comes without --restarts
MAX_FRUITLESS = 5  # failures in a row that left no newer checkpoint

# Finished, refused or asked to stop: another start would do the same, or go against somebody's wish.
_FINAL = {0, 2, 3, 4, STOPPED, 130, 143}


def exit_code_for(number: int) -> int:
    """Of a run that leaves because of this signal."""
    return 128 + number if number in (signal.SIGINT, signal.SIGTERM) else STOPPED


def is_final(exit_code: int) -> bool:
    return exit_code in _FINAL


@dataclass(frozen=True)
class Failures:
    """The failed starts so far."""

    count: int = 0
    fruitless: int = 0

    def after(self, saved_more: bool) -> "Failures":
        return Failures(self.count + 1, 0 if saved_more else self.fruitless + 1)

    def reason_to_give_up(self, restarts: int) -> str | None:
        if self.count > restarts:
            return f"giving up after {restarts} restart{'s' * (restarts != 1)}"
        if self.fruitless >= MAX_FRUITLESS:
            return f"giving up after {self.fruitless} failures in a row without a newer checkpoint"
        return None

    @property
    def pause(self) -> int:
        """Seconds before the next start."""
        return 3 ** max(self.fruitless - 1, 0)
