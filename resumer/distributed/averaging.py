"""Averages gradients over the ranks, once per update."""

import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import paddle

from resumer.distributed.group import Ranks, join
from resumer.errors import ConfigError
from resumer.state import gradients

_BUCKET = 32 * 2**20  # bytes; smaller tensors are joined, since each collective has a price of its own


@paddle.no_grad()
def average(ranks: Ranks, tensors: Sequence[paddle.Tensor]) -> None:
    """Replace each tensor's values by their mean over the ranks. The device is not waited for."""
    for bucket in _buckets(tensors):
        if len(bucket) == 1:
            paddle.distributed.all_reduce(bucket[0].scale_(1 / ranks.size))
            continue
        joined = paddle.concat([tensor.reshape([-1]) for tensor in bucket]).scale_(1 / ranks.size)
        paddle.distributed.all_reduce(joined)
        for tensor, mean in zip(bucket, joined.split([math.prod(t.shape) for t in bucket]), strict=True):
            tensor.copy_(mean.reshape(tensor.shape), False)


def _buckets(tensors: Sequence[paddle.Tensor]) -> Iterator[list[paddle.Tensor]]:
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        bucket: list[paddle.Tensor] = []
        filled = 0
        for tensor in (tensor for tensor in tensors if tensor.dtype == dtype):
            size = math.prod(tensor.shape) * tensor.element_size()
            if bucket and filled + size > _BUCKET:
                yield bucket
                bucket, filled = [], 0
            bucket.append(tensor)
            filled += size
        yield bucket


def reached(ranks: Ranks, parameters: Sequence[paddle.Tensor]) -> list[paddle.Tensor]:
    """The parameters that have a gradient on any rank."""
    own = {id(parameter) for parameter, _ in gradients.present(parameters)}
    anywhere = set().union(*ranks.exchange({i for i, parameter in enumerate(parameters) if id(parameter) in own}))
    return [parameters[index] for index in sorted(anywhere)]


def sharded(optimizer: Any, ranks: int) -> Any:
    """fleet's wrapper, under which each rank keeps the slots of its share of the parameters."""
    from paddle.distributed import fleet
    from paddle.distributed.fleet.utils.log_util import logger

    logger.setLevel(logging.WARNING)
    strategy = fleet.DistributedStrategy()
    if not hasattr(strategy, "hybrid_configs"):  # its getter fails on a name that protobuf 7 has removed
        raise ConfigError(
            f"train.shard_optimizer: the fleet of Paddle {paddle.__version__} does not work with this protobuf; "
            "upgrade Paddle, or install 'protobuf<7'"
        )
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 1, "pp_degree": 1, "sharding_degree": ranks}
    join().meet()
    fleet.init(is_collective=True, strategy=strategy, log_level="WARNING")
    return fleet.distributed_optimizer(optimizer)
