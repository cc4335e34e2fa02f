"""The iterator that a script's `DataLoader` gives in place of Paddle's, whose thread races for the generators.

It uses the loader's own sampler, collate function and number of workers. Its position can be saved and skipped to.
"""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain, count, islice
from numbers import Number
from typing import Any, Protocol

import numpy as np
import paddle
from paddle.io.dataloader import collate, worker

from resumer.data import collation, orders, seeding
from resumer.data.generators import OwnGenerators
from resumer.data.workers import Workers
from resumer.script import randomness
from resumer.state.walk.atoms import UnsavableError
from resumer.state.walk.baseline import DATA, Baseline, Limits, Node, Root
from resumer.state.walk.kinds import Record
from resumer.state.walk.scope import WideScope

_DRAWN_AT_ONCE = 2_000_000  # indices


class Host(Protocol):
    """What the iterator needs to know of the loop that it runs in."""

    def load(self, batches: Iterator[Any]) -> Any:
        """The next one, loaded so that the script's own draws are not affected."""

    def wants_no_batch(self) -> bool:
        """Whether the batch that is asked for would be dropped unseen."""


def _as_paddle_gives(batch: Any) -> Any:
    if type(batch) is np.ndarray:
        return batch
    if isinstance(batch, Mapping):
        return {key: _as_paddle_gives(value) for key, value in batch.items()}
    if isinstance(batch, Sequence) and not isinstance(batch, str | bytes):
        return list(map(_as_paddle_gives, batch))
    return batch.numpy() if isinstance(batch, paddle.Tensor) else batch


def stacked(samples: Sequence[Any]) -> Any:
    """What Paddle's default collate gives. For small arrays its `np.stack` takes twice as long as `np.array`."""
    kind = type(first := samples[0])
    try:
        if kind is tuple:
            return [stacked(field) for field in zip(*samples, strict=True)]
        if kind is int or issubclass(kind, np.number) or (kind is np.ndarray and first.dtype.kind in "biufc"):
            return np.array(samples)
    except ValueError:  # the samples differ, and Paddle's error for that is the one that users know
        pass
    return _as_paddle_gives(collate.default_collate_fn(samples))


def _is_a_pool(node: Node) -> bool:
    return not node.kind.is_mapping and all(item is not None for item in node.items or ())


class _Fetcher:
    """Loads batches, here or in a worker. Draws follow the batch's number."""

    def __init__(self, loader: Any, key: int) -> None:
        self.dataset, self._key, self._workers = loader.dataset, key, loader.num_workers
        self._is_batched, self._prepare = loader.auto_collate_batch, loader.worker_init_fn
        self._collate = loader.collate_fn or (None if self._is_batched else collate.default_convert_fn)
        self._size, self._drops_last = loader.batch_size or 1, loader.drop_last
        self._generators = OwnGenerators({"dataset": loader.dataset, "collate": loader.collate_fn})
        self._source: Iterator[Any] | None = None

    def prepare(self, number: int) -> None:
        seed = seeding.derive(self._key, "worker", number)
        seeding.seed(seed)
        worker._worker_info = worker.WorkerInfo(
            id=number, num_workers=self._workers, dataset=self.dataset, seed=seed % 2**32
        )
        if self._prepare:
            self._prepare(number)

    def _seed(self, number: int) -> None:
        seeding.seed(value := seeding.derive(self._key, "load", number))
        self._generators.seed(value, occasion=None)

    def _collated(self, samples: list[Any]) -> Any:
        if self._collate is None:
            return stacked(samples)
        return _as_paddle_gives(self._collate(samples if self._is_batched else samples[0]))

    def load(self, number: int, indices: Sequence[Any]) -> Any:
        self._seed(number)
        batch = self._collated([self.dataset[index] for index in indices])
        return self.load(number, indices) if self._generators.have_grown() else batch

    def remembers(self, number: int, indices: Sequence[Any]) -> bool:
        """Whether a load changes a counter or a pool of samples. To fill a dict or an empty place is only to cache."""
        watched = {"dataset": self.dataset, "collate": self._collate}
        roots = {name: Root(value, limits=Limits(DATA.objects, 0)) for name, value in watched.items()}
        baseline = Baseline(roots, WideScope(), copied_bytes=0)
        self.load(number, indices)
        return any(
            isinstance(change.before, Number) or (change.step == "items" and _is_a_pool(change.node))
            for change in baseline.changes(node for node in baseline.nodes.values() if not node.kind.has_content)
        )

    def read(self, number: int) -> list[Any]:
        """The next batch of this process's copy of a stream, or none."""
        self._seed(number)
        self._source = self._source or chain(self.dataset)
        samples = list(islice(self._source, self._size))
        return [self._collated(samples)] if len(samples) >= (self._size if self._drops_last else 1) else []


class Batches:
    host: Host

    def __init__(self, loader: Any) -> None:
        self.loader, self.taken = loader, 0
        self.key = seeding.derive(int(np.random.randint(2**31)), "loader", paddle.distributed.get_rank())
        self.order: list[Any] | None = None  # the batches' indices; None for a stream
        self._undrawn: Iterator[Any] | None = None
        self._running: Generator[Any, None, None] | None = None
        self._running_at = 0
        if not isinstance(loader.dataset, paddle.io.IterableDataset):
            sampler = loader.batch_sampler if loader.auto_collate_batch else ([i] for i in range(len(loader.dataset)))
            self.order, self._undrawn = [], iter(sampler)
            self._draw()

    def _draw(self) -> None:
        """All at once, unless the sampler is very long or has no end. It may then learn without changing the order."""
        assert self.order is not None and self._undrawn
        drawn = 0
        for indices in self._undrawn:
            self.order.append(list(indices))
            if (drawn := drawn + len(self.order[-1]) + 1) >= _DRAWN_AT_ONCE:
                return
        self._undrawn = None

    def _has(self, number: int) -> bool:
        assert self.order is not None
        while number >= len(self.order) and self._undrawn:
            with randomness.aside():
                seeding.seed_for(self.key, "order", len(self.order))
                self._draw()
        return number < len(self.order)

    def __iter__(self) -> "Batches":
        return self

    def __len__(self) -> int:
        return len(self.loader)

    def __next__(self) -> Any:
        if self.order is not None and self.host.wants_no_batch():
            if not self._has(self.taken):
                raise StopIteration
            self.taken += 1
            return None
        if self._running is None or self._running_at != self.taken:
            self._running_at = 0 if self._must_load_again() else self.taken
            self._running = _results(self.loader, self.key, self._tasks(self._running_at))
        for _ in range(self._running_at, self.taken + 1):
            batch = self.host.load(self._running)
        self.taken = self._running_at = self.taken + 1
        if self.order is not None and not self._has(self.taken):
            self._running = None  # which ends its workers
        return self._on_device(batch)

    next = __next__

    def _must_load_again(self) -> bool:
        """The finished batches. A stream has no other way on, and neither has the state of a worker's dataset."""
        if self.order is None:
            return True
        if not self.loader.num_workers or not self.taken or not self._has(self.taken):
            return False
        fetcher = _Fetcher(self.loader, self.key)
        with closing(Workers(1, fetcher.prepare)) as workers:
            return next(workers.results(fetcher.remembers, iter([(self.taken, self.order[self.taken])])))

    def _tasks(self, first: int) -> Iterator[tuple[Any, ...]]:
        """It does not hold on to the iterator, so that one which is dropped takes its workers along at once."""
        if self.order is None:
            return zip(count())
        return enumerate(self.order[first:], first) if not self._undrawn else self._endless_tasks(first)

    def _endless_tasks(self, first: int) -> Iterator[tuple[Any, ...]]:
        for number in count(first):
            if not self._has(number):
                return
            yield number, self.order[number]  # type: ignore[index]

    def _on_device(self, batch: Any) -> Any:
        if self.loader.return_list or paddle.in_dynamic_mode():
            return collation.to_device(batch)
        return [{feed.name: array for feed, array in zip(self.loader.feed_list, batch, strict=False)}]


def _results(loader: Any, key: int, tasks: Iterator[tuple[Any, ...]]) -> Generator[Any, None, None]:
    fetcher, is_stream = _Fetcher(loader, key), isinstance(loader.dataset, paddle.io.IterableDataset)
    work: Callable[..., Any] = fetcher.read if is_stream else fetcher.load
    with closing(Workers(loader.num_workers, fetcher.prepare)) as workers:
        results = workers.results(work, tasks) if workers.count else (work(*task) for task in tasks)
        yield from _until_all_end(results, max(workers.count, 1)) if is_stream else results


def _until_all_end(reads: Iterator[list[Any]], copies: int) -> Iterator[Any]:
    """Each worker reads a copy of a stream, as Paddle's do."""
    ended = 0
    for batches in reads:
        if (ended := 0 if batches else ended + 1) >= copies:
            return
        yield from batches


class BatchesKind(Record):
    """For an iterator that the script keeps in a variable."""

    has_content = True

    def attributes(self, value: Any) -> dict[str, Any]:
        return {"loader": value.loader}

    def content(self, value: Any) -> Any:
        order = None if value.order is None or value._undrawn else orders.packed(value.order, has_batches=True)
        return {"key": value.key, "taken": value.taken, "order": order, "is_stream": value.order is None}

    def put(self, value: Any, content: Any) -> bool:
        if content["order"]:
            value.order, value._undrawn = orders.unpacked(content["order"], True, 0, is_resized=False), None
        value.key, value.taken, value._running = content["key"], content["taken"], None
        return True

    def form(self, value: Any) -> Any:
        if value.order is not None and not self.content(value)["order"]:
            raise UnsavableError("is a new iterator over a sampler that is too long to be saved")

    def blank(self, cls: Any, form: Any) -> Any:
        made = object.__new__(Batches)
        made.order = made._undrawn = None
        return made
