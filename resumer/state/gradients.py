"""Parameters' gradients: their norm, their scaling and their clearing."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import paddle

from resumer.state import readings

_HALVES = {paddle.float16, paddle.bfloat16}


def present(parameters: Iterable[paddle.Tensor]) -> list[tuple[paddle.Tensor, paddle.Tensor]]:
    """Each parameter that trains and has a gradient, with it."""
    return [(p, gradient) for p in parameters if not p.stop_gradient and (gradient := p._grad_ivar()) is not None]


def _values(gradient: paddle.Tensor) -> paddle.Tensor:
    """The gradient's own memory as a dense tensor. A sparse Embedding's has one row for each use of an entry."""
    return gradient._get_tensor_from_selected_rows() if gradient.is_selected_rows() else gradient.detach()


def _summands(gradient: paddle.Tensor) -> paddle.Tensor:
    """The values whose squares make up the norm, in a type that can hold those."""
    values = _values(paddle._C_ops.merge_selected_rows(gradient) if gradient.is_selected_rows() else gradient)
    return values.astype("float32") if values.dtype in _HALVES else values


def norm(parameters: Iterable[paddle.Tensor]) -> float:
    """The global norm. It is finite exactly if every gradient is. Only one gradient at a time is widened."""
    gradients = [gradient for _, gradient in present(parameters)]
    squares = [paddle._C_ops.squared_l2_norm(_summands(gradient)) for gradient in gradients]
    if squares and not squares[0].place.is_cpu_place():
        total = float(readings.of(paddle.add_n([square.astype("float32") for square in squares])))
    else:
        total = sum([square.item() for square in squares])
    if math.isinf(total):  # perhaps only the squares overflowed
        wide = [readings.of(_summands(gradient).astype("float64").square().sum()) for gradient in gradients]
        total = sum(map(float, wide))
    return math.sqrt(total)


@paddle.no_grad()
def scale(parameters: Iterable[paddle.Tensor], factor: float) -> None:
    for _, gradient in present(parameters):
        _values(gradient).scale_(factor)


@paddle.no_grad()
def clip_to(parameters: Iterable[paddle.Tensor], largest: float, present_norm: float) -> None:
    """Over all parameters at once; given to an optimizer, Paddle's clipping would go group by group."""
    pairs = present(parameters)
    if any(gradient.is_selected_rows() or gradient.dtype in _HALVES for _, gradient in pairs):
        # Paddle would square in half precision, which overflows at a norm of 256. On Windows it fails on sparse ones.
        scale([p for p, _ in pairs if getattr(p, "need_clip", True)], min(largest / present_norm, 1.0))
        return
    for (_, gradient), (_, clipped) in zip(pairs, paddle.nn.ClipGradByGlobalNorm(largest)(pairs), strict=True):
        if clipped is not gradient:
            gradient.copy_(clipped, False)


def filled_in(parameter: paddle.Tensor) -> paddle.Tensor:
    """The memory of its gradient, which is first made dense if it is sparse, and zero if there is none."""
    if (gradient := parameter._grad_ivar()) is None or gradient.is_selected_rows():
        parameter.backward(paddle.zeros_like(parameter))  # assigning to `grad` cannot change its kind
    return parameter._grad_ivar().detach()


def clear(parameters: Iterable[paddle.Tensor]) -> None:
    """Drop the gradients. A zero left in place would keep a rarely used parameter moving by momentum."""
    for parameter in parameters:
        parameter.clear_gradient(False)


def keep(parameters: Sequence[paddle.Tensor]) -> Callable[[], None]:
    """Copy the gradients. Gives the call that undoes what backward passes have added since."""
    before = [(parameter, gradient.clone()) for parameter, gradient in present(parameters)]

    def put_back() -> None:
        clear(parameters)
        for parameter, gradient in before:
            parameter.grad = gradient

    return put_back


def dense(parameters: Mapping[str, paddle.Tensor]) -> dict[str, paddle.Tensor]:
    """The dense gradient of each parameter that has one."""
    return {name: g for name, p in parameters.items() if (g := p._grad_ivar()) is not None and g.is_dense()}
