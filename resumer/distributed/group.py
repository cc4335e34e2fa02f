"""The processes of a job, and the small messages by which they agree."""

import io
import os
import pickle
from collections.abc import Callable, Iterable
from contextlib import redirect_stderr
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle import distributed

from resumer.distributed.lifetime import die_with_parent
from resumer.errors import ResumerError

T = TypeVar("T")
_MESSAGE = 2048  # a step's message fits, so it takes one collective; a longer one takes a second


@dataclass(frozen=True)
class Ranks:
    """This process's place in the job. With one process every method is plain and free."""

    rank: int = 0
    size: int = 1

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    def exchange(self, message: T) -> list[T]:
        """Every rank's message, in the order of the ranks."""
        if self.size == 1:
            return [message]
        body = pickle.dumps(message)
        packet = len(body).to_bytes(8, "little") + body
        packets = _gather(packet[:_MESSAGE], _MESSAGE)
        longest = 8 + max(int.from_bytes(other[:8], "little") for other in packets)
        if longest > _MESSAGE:
            packets = _gather(packet, longest)
        return [pickle.loads(other[8:]) for other in packets]

    def by_chief(self, work: Callable[[], T]) -> T:
        """The chief does `work`. Every rank gets its result, or raises its error and so ends with its exit code."""
        outcome: Any = None
        if self.is_chief:
            try:
                outcome = work()
            except ResumerError as error:
                self.exchange(error)
                raise
        outcome = self.exchange(outcome)[0]
        if isinstance(outcome, ResumerError):
            raise outcome
        return outcome

    def broadcast(self, tensors: Iterable[paddle.Tensor]) -> None:
        """Give the tensors the chief's values."""
        if self.size > 1:
            for tensor in tensors:
                distributed.broadcast(tensor.detach(), src=0)


def _gather(packet: bytes, length: int) -> list[bytes]:
    gathered: list[paddle.Tensor] = []
    distributed.all_gather(gathered, paddle.to_tensor(np.frombuffer(packet.ljust(length, b"\0"), np.uint8).copy()))
    return [tensor.numpy().tobytes() for tensor in gathered]


@cache
def join() -> Ranks:
    """Join the job that a launcher started this process for, if one did."""
    if int(os.environ.get("PADDLE_TRAINERS_NUM", "1")) < 2:
        return Ranks()
    die_with_parent(os.getppid(), even_if_hung=True)  # Paddle's ranks survive a kill -9 of their launcher
    if not distributed.is_initialized():
        os.environ.setdefault("PADDLE_DISTRI_BACKEND", "nccl" if paddle.get_device().startswith("gpu") else "gloo")
        with redirect_stderr(io.StringIO()):  # a table of flags
            distributed.init_parallel_env()
    return Ranks(distributed.get_rank(), distributed.get_world_size())
