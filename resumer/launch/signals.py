"""The launcher's signals, each passed on to the children once."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from resumer.distributed.lifetime import signals_to_handle
from resumer.launch.process import Process


class Signals:
    def __init__(self) -> None:
        self.received: list[int] = []
        self.children: list[Process] = []
        self._passed_on = 0

    @property
    def insist(self) -> bool:
        """Whether Ctrl-C was pressed twice."""
        return self.received.count(signal.SIGINT) > 1

    def pass_on(self) -> None:
        """Not done in the handler, which may run while only some of the children exist. One a call, lest two merge."""
        if self._passed_on < len(self.received):
            for child in self.children:
                child.send(self.received[self._passed_on])
            self._passed_on += 1

    @contextmanager
    def listening(self) -> Iterator[None]:
        previous = {n: signal.signal(n, lambda number, _: self.received.append(number)) for n in signals_to_handle()}
        if hasattr(signal, "SIGTSTP") and signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
            previous[signal.SIGTSTP] = signal.signal(signal.SIGTSTP, self._suspend)
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _suspend(self, number: int, _: FrameType | None) -> None:
        """Ctrl-Z, which like Ctrl-C reaches only the launcher."""
        running = [child for child in self.children if child.returncode is None]
        for child in running:
            child.send_to_group(signal.SIGSTOP)
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)  # returns on `fg` or `bg`
        signal.signal(number, self._suspend)
        for child in running:
            child.send_to_group(signal.SIGCONT)
