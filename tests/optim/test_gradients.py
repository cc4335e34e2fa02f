import numpy as np
import paddle
import pytest
from paddle import nn

from resumer.state.gradients import Norm


def with_gradients(dtype, seed, size=1.0):
    draw = np.random.RandomState(seed)
    parameters = nn.Sequential(*(nn.Linear(7, 7) for _ in range(9))).to(dtype=dtype).parameters()
    for parameter in parameters:
        parameter.grad = paddle.to_tensor(size * draw.randn(*parameter.shape)).astype(dtype)
    parameters[0].need_clip = bool(seed % 2)
    return parameters


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_clipping_gives_paddles_bits(dtype):
    for seed in range(10):
        ours, theirs = with_gradients(dtype, seed), with_gradients(dtype, seed)
        Norm(ours).clip_to(0.3)
        expected = nn.ClipGradByGlobalNorm(0.3)([(parameter, parameter.grad) for parameter in theirs])
        assert [p.grad.numpy().tobytes() for p in ours] == [gradient.numpy().tobytes() for _, gradient in expected]


@pytest.mark.parametrize(("dtype", "size"), [("float16", 300), ("float32", 1e25)])
def test_gradients_whose_squares_overflow_are_clipped_too(dtype, size):
    parameters = with_gradients(dtype, 0, size)
    spared = parameters[0].grad.tolist()
    Norm(parameters).clip_to(2.0)
    assert Norm(parameters[1:]).value == pytest.approx(2.0, rel=0.01)
    assert parameters[0].grad.tolist() == spared
