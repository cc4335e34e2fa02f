"""One step of a run: its batches, its updates, and the counting and logging that close it."""

import math
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import paddle

from resumer.config.intervals import Moment
from resumer.data import collation
from resumer.data.batches import Batch, Piece
from resumer.data.feed import Feed
from resumer.engine.cadence import Cadence
from resumer.engine.guard import Guard
from resumer.engine.state import RunState
from resumer.errors import ConfigError
from resumer.metrics.logbook import Standing
from resumer.metrics.means import floats
from resumer.optim.update import Share

_CHECK_SHARE = 0.01  # of the time that may go into checking that `state` can be saved


class Unlogged(NamedTuple):
    """A finished step whose metrics wait for those of the other ranks."""

    metrics: dict[str, Any]
    samples: int
    rates: dict[str, float]
    batches: list[Batch]
    guarded: bool  # whether sv.minimize saw its loss


class Stepping:
    def __init__(self, state: RunState) -> None:
        self._state, self.guard = state, Guard(state)
        self.cadence = Cadence(Moment())
        self.unlogged: Unlogged | None = None
        self.chiefs_seconds: float | None = None
        self._started = self._began = time.monotonic()
        self._share, self._samples = Share(), 0
        self._leaves_ranks_idle = False
        self._rates: dict[str, float] | None = None
        self._checked: tuple[float, list[type]] = (0.0, [])

    @property
    def seconds(self) -> float:
        """Since this start."""
        return time.monotonic() - self._started

    def restart_cadence(self) -> None:
        """After the position has jumped."""
        progress = self._state.progress
        self.cadence = Cadence(Moment(max(progress.step - 1, 0), progress.epoch_before))
        self.cadence.advance(Moment(progress.step, progress.epoch))  # a body may ask sv.every() before its sv.step()
        self.guard.resume(self._state.progress.passed_over)

    def standing(self) -> Standing:
        progress, feeds = self._state.progress, self._state.feeds
        total = feeds.horizon(progress.step).steps
        left = None if total is None else max(total - progress.step, 0)
        return Standing(progress.step, progress.epoch if feeds.main else None, left, self.seconds)

    def begin(self) -> None:
        self._began = time.monotonic()
        self.guard.begin_step(self._state.progress.step + 1)

    def present(self, feed: Feed, batch: Batch, piece: Piece) -> Any:
        """A micro-batch as tensors, with the generators seeded for training on it."""
        data = collation.to_device(piece.data)
        if not feed.loader.name or not self._state.feeds.main:
            self._share = Share(piece.size / batch.size * self._state.ranks.size, piece is batch.pieces[-1])
            self._samples += piece.size
            self._leaves_ranks_idle = batch.leaves_ranks_idle and not feed.loader.stand_in
        feed.loader.seed_for("train", batch.epoch, piece.offset)
        return data

    def minimize(self, loss: paddle.Tensor | None, name: str | None) -> None:
        updater = self._state.updater
        if self._leaves_ranks_idle and self._share.last and loss is not None:
            self._state.ranks.exchange(name)
        if self._rates is None:
            self._rates = self._state.schedules.rates()
        if problem := updater.minimize(loss, name, self._share, self.guard.drops(updater.updates)):
            self.guard.trip(problem, updater.updates - 1, self._state.feeds.taken)

    def keep_ranks_in_step(self, batch: Batch, metrics: dict[str, Any]) -> dict[str, Any]:
        """After a batch too short for all ranks: the idle ones join the chief's updates, and take its metrics."""
        if batch.leaves_ranks_idle and batch.pieces:
            self._state.ranks.exchange(floats(metrics))
        elif batch.leaves_ranks_idle:
            while not isinstance(word := self._state.ranks.exchange(None)[0], dict):
                self.minimize(None, word)
            return word
        return metrics

    def finish(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """Count the step. Gives its metrics with those of the update."""
        state, now = self._state, time.monotonic()
        progress, guarded = state.progress, bool(state.updater.backward_passes)
        self._check_step(guarded)
        metrics |= state.updater.end_step()
        self.guard.end_step()
        if state.average and not self.guard.passed:
            state.average.update()
        rates, batches = self._rates or state.schedules.rates(), state.feeds.end_step()
        progress.step, progress.epoch_before = progress.step + 1, progress.epoch
        if state.feeds.main:
            progress.epoch = state.feeds.main.position.epoch
        state.schedules.move_to(progress.step, progress.epoch)
        seconds = now - self._started if self.chiefs_seconds is None else self.chiefs_seconds
        self.cadence.advance(Moment(progress.step, progress.epoch, seconds))
        state.logbook.count(sum(batch.size for batch in batches), now - self._began)
        self.unlogged = Unlogged(metrics, self._samples if batches else 1, rates, batches, guarded)
        self._share, self._samples, self._rates, self._leaves_ranks_idle = Share(), 0, None, False
        if state.ranks.size == 1:
            self.log(metrics)
        return metrics

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Take the finished step's metrics over all ranks."""
        step, self.unlogged = self.unlogged, None
        if step is None:
            return
        if not self.guard.passed:
            if not step.guarded and not math.isfinite(float(metrics.get("loss", 0.0))):
                self.guard.trip("loss", None, step.batches)
            else:
                self._state.logbook.add(metrics)
        if self.cadence.due("log", self._state.config.log.every):
            self._state.logbook.write_row(self.standing(), step.rates)

    def _check_step(self, guarded: bool) -> None:
        state, live = self._state, self._state.live
        train = state.config.train
        if not state.feeds.main and ((train.epochs and not train.steps) or state.config.scheduler.unit == "epoch"):
            raise ConfigError("epochs are counted by an unnamed sv.batches(), and this loop has none; count in steps")
        if guarded or self.guard.passed:
            return
        if train.clip_grad_norm or state.updater.loss_scale:
            raise ConfigError("clip_grad_norm and amp take effect in sv.minimize(), which this step did not call")
        wrapped = live.layers.are_wrapped or any(optimizer.is_wrapped for optimizer in live.optimizers.values())
        if state.ranks.size > 1 and live.optimizers and not wrapped:
            raise ConfigError("this step's gradients were not averaged: call sv.minimize(), or use paddle.DataParallel")

    def check_values(self) -> None:
        """Refuse a value as soon as `state` holds it. A large `state` is checked in full only now and then."""
        if not self._state.user and not self._state.live.tracked_names:
            return
        kinds, began = list(map(type, self._state.user.values())), time.monotonic()
        if began >= self._checked[0] or kinds != self._checked[1]:
            self._state.check_user_values()
            cost = time.monotonic() - began
            self._checked = began + (cost / _CHECK_SHARE if cost > 1e-4 else 0.0), kinds
