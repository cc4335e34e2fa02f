"""The one message that ranks exchange per step, so that all save, stop and roll back at the same one."""

from typing import NamedTuple

from resumer.distributed.group import Ranks
from resumer.engine.stops import outranking
from resumer.metrics.means import Means


class Word(NamedTuple):
    """What a rank has to say at a boundary; or, once agreed, what holds for all."""

    stop: str | None
    finish: bool
    save: bool
    seconds: float  # the chief's clock decides what is due
    metrics: dict[str, float]
    samples: int  # behind the metrics
    validation: dict[str, float]  # what the user's own loop logged; the chief's counts


def agree(ranks: Ranks, own: Word) -> Word:
    words = ranks.exchange(own)
    means, stop = Means(), None
    for word in words:
        means.add(word.metrics, word.samples)
        stop = outranking(stop, word.stop)
    finish, save = any(word.finish for word in words), any(word.save for word in words)
    return words[0]._replace(stop=stop, finish=finish, save=save, metrics=means.values())
