"""Processes that load batches ahead.

Paddle's DataLoader will not do: its prefetch thread races for the global generators, its workers die of a signal to
the group, and they outlive a killed parent with files in /dev/shm. These talk through pipes and hold nothing else.
"""

import multiprocessing
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator
from itertools import cycle
from typing import Any

import paddle

from resumer.distributed.lifetime import STOP_SIGNALS, die_with_parent, signals_held
from resumer.errors import ResumerError

_AHEAD = 2  # batches per worker


class WorkerTraceback(Exception):
    """The cause given to an exception from a worker: its traceback there."""


def _context() -> Any:
    chosen = multiprocessing.get_start_method(allow_none=True) or ("fork" if sys.platform == "linux" else "spawn")
    if chosen != "fork" and os.name == "posix":
        from multiprocessing import resource_tracker

        resource_tracker.ensure_running()  # its first start lets signals through, so get that over with
    return multiprocessing.get_context("fork" if chosen == "fork" else "spawn")


def prefetched(
    work: Callable[..., Any], tasks: Iterator[tuple[Any, ...]], count: int, prepare: Callable[[int], None] | None
) -> Generator[Any, None, None]:
    """`work(*task)` for each task in order, done ahead by `count` processes. Closing the iterator ends them."""
    context, workers = _context(), []
    try:
        for number in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, work, prepare, number, os.getpid()), daemon=True)
            with signals_held(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)  # it uses none of them
                process.start()
                workers.append((process, ours))
            theirs.close()
        pending: deque[Any] = deque()
        for task, worker in zip(tasks, cycle(workers), strict=False):
            _talk(worker, lambda connection, task=task: connection.send(task))  # type: ignore[misc]
            pending.append(worker)
            if len(pending) > _AHEAD * count:
                yield _result(pending.popleft())
        while pending:
            yield _result(pending.popleft())
    finally:
        for process, _ in workers:
            process.kill()
        for process, connection in workers:
            process.join()
            connection.close()


def _talk(worker: Any, say: Callable[[Any], Any]) -> Any:
    process, connection = worker
    try:
        return say(connection)
    except (EOFError, OSError):
        process.join(5)
        hint = "; it was killed, perhaps because memory ran out" if process.exitcode == -9 else ""
        raise ResumerError(f"a data worker died with exit code {process.exitcode}{hint}") from None


def _result(worker: Any) -> Any:
    value, trace = pickle.loads(_talk(worker, lambda connection: connection.recv_bytes()))
    if trace is not None:
        raise value from WorkerTraceback("\n" + trace)
    return value


def _serve(connection: Any, work: Callable[..., Any], prepare: Any, number: int, parent: int) -> None:
    for number_of_signal in STOP_SIGNALS:  # the parent decides when a worker ends
        signal.signal(number_of_signal, signal.SIG_IGN)
    die_with_parent(parent)
    paddle.disable_static()  # a fork from any thread but the main one takes dynamic mode with it
    outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_send, args=(connection, outbox), daemon=True).start()
    while True:
        try:
            task = connection.recv()
        except (EOFError, OSError):
            os._exit(0)
        try:
            if prepare:
                prepare(number)
                prepare = None
            outbox.put(pickle.dumps((work(*task), None), pickle.HIGHEST_PROTOCOL))
        except Exception as error:
            outbox.put(_packed(error))


def _send(connection: Any, outbox: "queue.SimpleQueue[bytes]") -> None:
    """On a thread, so that a full pipe stops neither the loading nor the reading of tasks."""
    try:
        while True:
            connection.send_bytes(outbox.get())
    except OSError:
        os._exit(0)


def _packed(error: Exception) -> bytes:
    trace = "".join(traceback.format_exception(error))
    try:
        packed = pickle.dumps((error, trace))
        pickle.loads(packed)
    except Exception:
        return pickle.dumps((RuntimeError(f"{type(error).__name__}: {error}"), trace))
    return packed
