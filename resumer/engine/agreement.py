"""The one message that ranks exchange per step, so that all save, stop and roll back at the same one."""

from typing import NamedTuple

from resumer.data import fingerprints
from resumer.distributed.group import Ranks
from resumer.engine.stops import outranking
from resumer.metrics.means import Means


class RankMessage(NamedTuple):
    """What a rank knows at a boundary; or, once agreed, what holds for all."""

    stop: str | None
    finish: bool
    save: bool
    seconds: float  # the chief's clock decides what is due
    metrics: dict[str, float]
    samples: int  # behind the metrics
    validation: dict[str, float]  # what the user's own loop logged; the chief's counts
    batches: fingerprints.Fingerprints  # taken since the last boundary
    can_save: bool = True


def agree(ranks: Ranks, own: RankMessage) -> RankMessage:
    messages = ranks.exchange(own)
    fingerprints.check_equal([message.batches for message in messages])
    means, stop = Means(), None
    for message in messages:
        means.add(message.metrics, message.samples)
        stop = outranking(stop, message.stop)
    finish, save = any(message.finish for message in messages), any(message.save for message in messages)
    can_save = all(message.can_save for message in messages)
    return messages[0]._replace(stop=stop, can_save=can_save, finish=finish, save=save, metrics=means.values())
