"""Averages gradients over the ranks through `paddle.DataParallel`, once per update."""

import logging
from collections.abc import Sequence
from typing import Any

import paddle

from resumer.errors import ConfigError
from resumer.state import gradients


class _Carrier(paddle.nn.Layer):
    """Holds the parameters and passes a loss through, so the user's model is called as it is, in any way.

    The anchor takes part in every backward pass. That makes a rank without samples join the averaging, and its
    gradient tells all ranks whether any of them had a loss that was not finite.
    """

    def __init__(self, parameters: Sequence[paddle.Tensor]) -> None:
        super().__init__()
        self.carried = paddle.nn.ParameterList(parameters)
        self.anchor = self.create_parameter([1], dtype="float32", is_bias=True)

    def forward(self, loss: paddle.Tensor) -> paddle.Tensor:
        return loss


class Averaging:
    def __init__(self) -> None:
        # A reducer knows a fixed set of parameters, and its hooks stay on them, so each is kept for good.
        self._reducers: dict[tuple[int, ...], tuple[_Carrier, Any]] = {}

    def backward(self, loss: paddle.Tensor | None, parameters: Sequence[paddle.Tensor], sound: bool) -> bool:
        """A step's last backward pass. Says whether `sound` holds on every rank."""
        trainable = [parameter for parameter in parameters if not parameter.stop_gradient]
        key = tuple(map(id, trainable))
        if key not in self._reducers:
            new = _Carrier(trainable)
            self._reducers[key] = new, paddle.DataParallel(new, find_unused_parameters=True)
        carrier, parallel = self._reducers[key]
        total = carrier.anchor.sum() * float(not sound)
        # The reducer averages only what this pass reaches, which must include what earlier micro-batches reached.
        for parameter, gradient in gradients.present(trainable):
            if gradient.is_dense():
                total = total + parameter.sum().astype("float32") * 0.0
        parallel(total if loss is None else loss.sum() + total.astype(loss.dtype)).backward()
        all_sound = carrier.anchor.grad.item() == 0
        gradients.clear([carrier.anchor])
        return all_sound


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
    fleet.init(is_collective=True, strategy=strategy, log_level="WARNING")
    return fleet.distributed_optimizer(optimizer)
