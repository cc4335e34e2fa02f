"""Parameters' gradients: their norm, their scaling and their clearing."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import paddle
from paddle.nn import clip

_HALVES = (paddle.float16, paddle.bfloat16)


def _dense(gradient: paddle.Tensor) -> paddle.Tensor:
    if gradient.is_selected_rows():  # from a sparse Embedding
        gradient = clip.get_tensor_from_selected_rows(clip.merge_selected_rows(gradient))
    return gradient.astype("float32") if gradient.dtype in _HALVES else gradient


def present(parameters: Iterable[paddle.Tensor]) -> list[tuple[paddle.Tensor, paddle.Tensor]]:
    """Each parameter that trains and has a gradient, with it."""
    return [(p, gradient) for p in parameters if not p.stop_gradient and (gradient := p._grad_ivar()) is not None]


def norm(parameters: Iterable[paddle.Tensor]) -> float:
    """The global norm. It is finite exactly if every gradient is."""
    gradients = [_dense(gradient).detach() for _, gradient in present(parameters)]
    squares = list(map(paddle._C_ops.squared_l2_norm, gradients))
    if squares and not squares[0].place.is_cpu_place():  # wait for the device once, not once a tensor
        squares = [paddle.add_n([square.astype("float32") for square in squares])]
    total = sum(square.item() for square in squares)
    if math.isinf(total):  # perhaps only the squares overflowed
        total = sum(gradient.astype("float64").square().sum().item() for gradient in gradients)
    return math.sqrt(total)


@paddle.no_grad()
def scale(parameters: Iterable[paddle.Tensor], factor: float) -> None:
    for _, gradient in present(parameters):
        gradient.scale_(factor)


@paddle.no_grad()
def clip_to(parameters: Iterable[paddle.Tensor], largest: float) -> None:
    """Paddle's own clipping, over all parameters at once; given to an optimizer it would clip group by group."""
    pairs = present(parameters)
    for (_, gradient), (_, clipped) in zip(pairs, paddle.nn.ClipGradByGlobalNorm(largest)(pairs), strict=True):
        if clipped is not gradient:
            gradient.copy_(clipped, False)


def clear(parameters: Iterable[paddle.Tensor]) -> None:
    """Drop the gradients. A zero left in place would keep a rarely used parameter moving by momentum."""
    for parameter in parameters:
        parameter.clear_gradient(False)


@contextmanager
def untouched(parameters: Sequence[paddle.Tensor]) -> Iterator[None]:
    """Undo what a backward pass adds to these parameters, as a generator's loss does to the discriminator."""
    before = [(parameter, gradient.clone()) for parameter, gradient in present(parameters)]
    yield
    clear(parameters)
    for parameter, gradient in before:
        parameter.grad = gradient


def dense(parameters: Mapping[str, paddle.Tensor]) -> dict[str, paddle.Tensor]:
    """The dense gradient of each parameter that has one."""
    return {name: g for name, p in parameters.items() if (g := p._grad_ivar()) is not None and g.is_dense()}
