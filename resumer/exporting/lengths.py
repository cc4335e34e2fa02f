"""Inputs of other sizes, to learn which sizes a model takes and to show any that its saved graph has fixed."""

from collections.abc import Callable, Collection, Iterator, Sequence

import paddle

Tensors = Sequence[paddle.Tensor]
Axes = Collection[tuple[int, int]]
"""Each is the number of an input, and one of its dimensions."""


def resized(tensors: Tensors, axes: Axes, change: Callable[[int], int]) -> list[paddle.Tensor]:
    """Cut short, or continued from their beginning, so that all values stay valid ones."""
    result = list(tensors)
    for index, axis in axes:
        length = result[index].shape[axis]
        array = result[index].numpy().take(range(change(length)), axis, mode="wrap")
        result[index] = paddle.to_tensor(array)
    return result


def other_lengths(tensors: Tensors, axes: Axes) -> Iterator[list[paddle.Tensor]]:
    """Shorter first, as a table of positions has an end. A model with strides may take only a multiple."""
    if all(tensors[index].shape[axis] > 1 for index, axis in axes):
        yield resized(tensors, axes, lambda length: length - 1)
    yield resized(tensors, axes, lambda length: 2 * length)


def equal_lengths(tensors: Tensors) -> list[Axes]:
    """The dimensions after the first, grouped as they may have to change together: tokens with their mask."""
    by_length: dict[int, list[tuple[int, int]]] = {}
    by_place: dict[tuple[int, int], list[tuple[int, int]]] = {}
    for index, tensor in enumerate(tensors):
        for axis, length in list(enumerate(tensor.shape))[1:]:
            by_length.setdefault(length, []).append((index, axis))
            by_place.setdefault((length, axis), []).append((index, axis))
    groups = [tuple(axes) for length, axes in by_length.items() if length > 1]
    return list(dict.fromkeys(groups + [tuple(axes) for (length, _), axes in by_place.items() if length > 1]))
