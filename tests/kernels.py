"""A real notebook kernel."""

import os
import sys
from contextlib import contextmanager

from jupyter_client import KernelManager


class Kernel:
    def __init__(self, manager, client):
        self._manager, self._client = manager, client

    def send(self, cell):
        self._client.execute(cell, stop_on_error=False)

    def outcome(self):
        """Of the cell that was sent: "ok", or the name of its exception."""
        while (reply := self._client.get_shell_msg(timeout=180))["msg_type"] != "execute_reply":
            pass
        return reply["content"].get("ename", reply["content"]["status"])

    def run(self, *cells):
        for cell in cells:
            self.send(cell)
            assert self.outcome() == "ok", cell

    def interrupt(self):
        self._manager.interrupt_kernel()


@contextmanager
def started(folder):
    """It is killed at the end."""
    manager = KernelManager(transport="ipc", ip=str(folder / "k")) if os.name == "posix" else KernelManager()
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=folder)
    client = manager.client()
    client.start_channels()
    try:
        client.wait_for_ready(120)
        yield Kernel(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
