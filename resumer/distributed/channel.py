"""Python values between the ranks, over sockets of their own.

Paddle's collectives will not do for these. They pass through the device, which must then be waited for and may be
full, and they give up on a rank that is only slow: gloo after 30 s, NCCL after 30 min. A socket waits for as long as
the other process lives, and tells at once when it does not.
"""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, TypeVar

import paddle
from paddle import distributed

from resumer.errors import ResumerError

T = TypeVar("T")


class Channel:
    """The chief has a connection to each other rank, in their order. One thread at a time may use it."""

    def __init__(self, connections: Sequence[Connection] = (), is_chief: bool = True) -> None:
        self._connections, self._is_chief = connections, is_chief

    def exchange(self, message: T) -> list[T]:
        """Every rank's message, in the order of the ranks."""
        try:
            if not self._is_chief:
                self._connections[0].send(message)
                return self._connections[0].recv()
            messages = [message, *(connection.recv() for connection in self._connections)]
            for connection in self._connections:
                connection.send(messages)
        except (EOFError, OSError):
            raise ResumerError("another rank has ended; the same command continues from the last checkpoint") from None
        return messages

    def tell_chief(self, message: Any) -> None:
        """Without waiting for it."""
        with suppress(OSError):  # if it has ended, the next exchange says so
            self._connections[0].send(message)

    def told_by(self, rank: int) -> Iterator[Any]:
        """What a rank has told the chief since the last call. Raises EOFError or OSError if it has ended."""
        while self._connections[rank - 1].poll():
            yield self._connections[rank - 1].recv()

    def close(self) -> None:
        for connection in self._connections:
            connection.close()


def connect(rank: int, size: int) -> Channel:
    """All ranks call it together, once Paddle's own group is set up."""
    host = (os.environ.get("PADDLE_MASTER") or os.environ["PADDLE_TRAINER_ENDPOINTS"]).partition(":")[0]
    if rank == 0:
        key = secrets.token_bytes()
        with Listener((host if host == "127.0.0.1" else "0.0.0.0", 0), backlog=size, authkey=key) as listener:
            distributed.broadcast_object_list([(listener.address[1], key)], src=0)
            channel = Channel(sorted((listener.accept() for _ in range(1, size)), key=Connection.recv))
    else:
        invitation: list[Any] = [None]
        distributed.broadcast_object_list(invitation, src=0)
        port, key = invitation[0]
        connection = Client((host, port), authkey=key)
        connection.send(rank)
        channel = Channel([connection], is_chief=False)
    if hasattr(os, "register_at_fork"):  # a data worker's copy of a socket would hide the death of its rank
        os.register_at_fork(after_in_child=channel.close)
    return channel


def wait_for_all(rank: int, size: int) -> None:
    """At Paddle's rendezvous server, which has no time limit either."""
    store = paddle.base.core.create_or_get_global_tcp_store()
    store.set(f"resumer/{rank}", "here")
    for other in range(size):
        store.wait(f"resumer/{other}")
