"""Operators that torch's exporter lacks, gets wrong, or would unroll over a fixed sequence length."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from onnxscript import opset18

aten = torch.ops.aten
_FIRST_WITH_GELU = 20
op: Any = opset18  # While exporting, it also takes lists where its annotations ask for tensors.


def _plain_rnn(
    activation: str, x: Any, state: Any, weights: Sequence[Any], layers: int, bidirectional: bool, batch_first: bool
) -> tuple[Any, Any]:
    directions = 2 if bidirectional else 1
    per_direction = len(weights) // (layers * directions)
    x = op.Transpose(x, perm=[1, 0, 2]) if batch_first else x
    finals = []
    for layer in range(layers):
        first = layer * directions
        groups = [weights[i * per_direction : (i + 1) * per_direction] for i in range(first, first + directions)]
        biases = _stack([op.Concat(*group[2:], axis=0) for group in groups]) if per_direction == 4 else None
        x, final = op.RNN(
            x,
            _stack([group[0] for group in groups]),
            _stack([group[1] for group in groups]),
            biases,
            None,
            op.Slice(state, [first], [first + directions], [0]),
            activations=[activation] * directions,
            direction="bidirectional" if bidirectional else "forward",
            hidden_size=state.shape[2],
        )
        x = op.Reshape(op.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, -1])
        finals.append(final)
    return op.Transpose(x, perm=[1, 0, 2]) if batch_first else x, op.Concat(*finals, axis=0)


def _stack(values: list[Any]) -> Any:
    return op.Concat(*(op.Unsqueeze(value, [0]) for value in values), axis=0)


def _rnn(activation: str) -> Callable[..., Any]:
    run = partial(_plain_rnn, activation)

    def translate(
        input: Any,
        hx: Any,
        params: Sequence[Any],
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> tuple[Any, Any]:
        return run(input, hx, params, num_layers, bidirectional, batch_first)

    return translate


def _copy(self: Any, src: Any, non_blocking: bool = False) -> Any:
    """The exporter's own does not broadcast, as `x[a:b] = 1` needs."""
    values = op.Cast(src, to=self.dtype)
    return values if src.shape == self.shape else op.Expand(values, op.Shape(self))


def _gelu(self: Any, approximate: str = "none") -> Any:
    """In the legacy exporter's order, which other runtimes know as one layer. OpenCV crashes on the new exporter's."""

    def number(value: float) -> Any:
        return op.CastLike(op.Constant(value_float=value), self)

    if approximate == "none":
        gate = op.Add(op.Erf(op.Div(self, number(math.sqrt(2)))), number(1))
        return op.Mul(op.Mul(self, gate), number(0.5))
    inner = op.Add(self, op.Mul(number(0.044715), op.Mul(self, op.Mul(self, self))))
    gate = op.Add(number(1), op.Tanh(op.Mul(number(math.sqrt(2 / math.pi)), inner)))
    return op.Mul(number(0.5), op.Mul(self, gate))


def translations_for(opset: int) -> dict[Any, Any]:
    return _TRANSLATIONS | ({aten.gelu.default: _gelu} if opset < _FIRST_WITH_GELU else {})


_TRANSLATIONS: dict[Any, Any] = {
    aten.rnn_tanh.input: _rnn("Tanh"),
    aten.rnn_relu.input: _rnn("Relu"),
    aten.copy.default: _copy,
}
