"""Saves a model with `paddle.jit.save`, and proves with `paddle.inference` that the files answer as it does."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddle.inference
from paddle.static import InputSpec

from resumer.errors import ResumerError
from resumer.exporting import calls
from resumer.exporting.calls import Call

_TOLERANCE = 1e-3  # of an output's largest value; fused kernels round differently


@dataclass(frozen=True)
class Proof:
    files: list[str]
    inputs: list[str]
    largest_difference: float | None
    """None for a model that draws random numbers, of which only the shapes can be compared."""


class _Served(paddle.nn.Layer):
    """The model behind a flat list of tensors, which is all that a predictor can pass."""

    def __init__(self, model: paddle.nn.Layer, call: Call) -> None:
        super().__init__()
        self.model, self.fill = model, paddle.jit.not_to_static(lambda tensors: call.filled(tensors))

    def forward(self, tensors: Any) -> Any:
        arguments = self.fill(tensors)
        return self.model(*arguments.args, **arguments.kwargs)


def save(model: paddle.nn.Layer, call: Call, real: Call | None, prefix: Path) -> Proof:
    """`call` gives the inputs, and `real` the data to try them with. The model must be in eval mode."""
    served, specs = _Served(model, call), calls.specs_of(call)
    served.eval()
    first = calls.examples(specs, real)
    trials = [(first, _answer(served, first))]
    repeats = all(
        np.array_equal(a, b, equal_nan=True) for a, b in zip(trials[0][1], _answer(served, first), strict=True)
    )
    if any(tuple(spec.shape[:1]) == (-1,) for spec in specs):  # a length baked into the graph shows at another
        other = [_resized(t) if tuple(spec.shape[:1]) == (-1,) else t for spec, t in zip(specs, first, strict=True)]
        try:
            trials.append((other, _answer(served, other)))
        except (ValueError, RuntimeError) as error:
            raise _refusal("the model cannot take another batch size", error) from None
    paddle.jit.save(served, str(prefix), input_spec=[specs])
    gaps = [
        _gap(expected, _predicted(prefix, specs, tensors), repeats, _shapes(tensors)) for tensors, expected in trials
    ]
    inputs = [f"{s.name} {calls.dtype_name(s)} {[None if n < 0 else n for n in s.shape]}" for s in specs]
    return Proof(sorted(file.name for file in prefix.parent.iterdir()), inputs, max(gaps) if repeats else None)


def _resized(tensor: paddle.Tensor) -> paddle.Tensor:
    return paddle.concat([tensor, tensor[:1]])


def _shapes(tensors: Sequence[Any]) -> str:
    return ", ".join(str(list(tensor.shape)) for tensor in tensors)


def _answer(served: _Served, tensors: Sequence[paddle.Tensor]) -> list[np.ndarray]:
    outputs = paddle.utils.flatten(served([tensor.clone() for tensor in tensors]))
    return [output.numpy() for output in outputs if isinstance(output, paddle.Tensor)]


def _predicted(prefix: Path, specs: Sequence[InputSpec], tensors: Sequence[paddle.Tensor]) -> list[np.ndarray]:
    program = next(file for file in prefix.parent.iterdir() if file.suffix in (".json", ".pdmodel"))
    given = {spec.name: tensor.numpy() for spec, tensor in zip(specs, tensors, strict=True)}
    try:
        config = paddle.inference.Config(str(program), f"{prefix}.pdiparams")
        config.disable_glog_info()
        predictor = paddle.inference.create_predictor(config)
        for name in predictor.get_input_names():
            predictor.get_input_handle(name).copy_from_cpu(given[name])
        predictor.run()
        return [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]
    except (ValueError, RuntimeError, OSError) as error:  # Paddle's C++ errors, NotImplementedError among them
        raise _refusal(f"paddle.inference cannot run the saved model on {_shapes(tensors)}", error) from None


def _gap(expected: Sequence[np.ndarray], found: Sequence[np.ndarray], repeats: bool, inputs: str) -> float:
    if _shapes(expected) != _shapes(found):
        raise _refusal(f"on {inputs}, the saved model gives {_shapes(found)} and the live one {_shapes(expected)}")
    if not repeats:
        return 0.0
    largest = 0.0
    for live, saved in zip(expected, found, strict=True):
        finite, live, saved = np.isfinite(live), live.astype(np.float64), saved.astype(np.float64)
        gap = float(np.abs(live[finite] - saved[finite]).max(initial=0))
        allowed = _TOLERANCE * np.abs(live[finite]).max(initial=1e-3)
        if not np.allclose(saved, live, rtol=0, atol=allowed, equal_nan=True):
            raise _refusal(f"on {inputs}, the saved model's answer is {gap:.3g} away from the live one's")
        largest = max(largest, gap)
    return largest


def _refusal(problem: str, cause: Exception | None = None) -> ResumerError:
    said = [line.strip() for line in str(cause or "").splitlines() if line.strip()][-4:]
    advice = (
        "If a length must be fixed, say so in input_spec(). Python values that forward() computes are frozen "
        "into the graph.\nThe weights alone:  --format pdparams"
    )
    return ResumerError("\n".join([f"{problem}; nothing was written", *(f"  {line[:200]}" for line in said), advice]))
