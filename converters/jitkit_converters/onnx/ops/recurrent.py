"""RNN, GRU and LSTM: torch's fused layers where they compute the same, and a loop over time elsewhere."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from jitkit_converters.onnx.ops import activations as functions
from jitkit_converters.onnx.ops import retired
from jitkit_converters.onnx.ops.arguments import Floats
from jitkit_converters.onnx.ops.dtypes import without_autocast
from jitkit_converters.onnx.ops.registry import attributes_of, op

# "foward" is the default of GRU as opset 1 spells it.
Direction = Literal["forward", "reverse", "bidirectional", "foward"]
LSTM_DEFAULTS = ["sigmoid", "tanh", "tanh"]
_GRU_DEFAULTS = ["sigmoid", "tanh"]
_States = tuple[Tensor, ...]
_Step = Callable[[int, Tensor, _States], _States]
"""From the direction's index, one step's projected input and the states, to the next states."""

_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "affine": (retired.affine, ("alpha", "beta")),
    "elu": (functions.elu, ("alpha",)),
    "hardsigmoid": (functions.hard_sigmoid, ("alpha", "beta")),
    "leakyrelu": (functions.leaky_relu, ("alpha",)),
    "relu": (functions.relu, ()),
    "scaledtanh": (retired.scaled_tanh, ("alpha", "beta")),
    "sigmoid": (functions.sigmoid, ()),
    "softplus": (functions.softplus, ()),
    "softsign": (functions.softsign, ()),
    "tanh": (functions.tanh, ()),
    "thresholdedrelu": (functions.thresholded_relu, ("alpha",)),
}


def known_activations(attributes: dict[str, Any]) -> str | None:
    unknown = [name for name in attributes.get("activations", ()) if name.lower() not in _ACTIVATIONS]
    return f"the activation {unknown[0]}" if unknown else None


class RecurrentLayer:
    """The inputs and attributes that the three operators share, with time first and nothing omitted."""

    def __init__(
        self,
        x: Tensor,
        weights: tuple[Tensor, Tensor, Tensor | None],
        lengths: Tensor | None,
        states: Sequence[Tensor | None],
        default_activations: list[str],
        *,
        activation_alpha: Floats = None,
        activation_beta: Floats = None,
        activations: Sequence[str] | None = None,
        clip: float | None = None,
        direction: Direction = "forward",
        hidden_size: int | None = None,
        layout: Literal[0, 1] = 0,
        output_sequence: int = 0,
    ) -> None:
        self.x = x.transpose(0, 1) if layout else x
        self.w, self.r, bias = weights
        self.directions, gates, hidden = self.r.shape
        self.w_bias, self.r_bias = (x.new_zeros(self.directions, 2 * gates) if bias is None else bias).chunk(2, 1)
        zeros = x.new_zeros(self.directions, self.x.shape[1], hidden)
        self.states = tuple(zeros if s is None else s.transpose(0, 1) if layout else s for s in states)
        # torch's fused kernels check neither, and write past the end of a state that is too small.
        if self.x.shape[2] != self.w.shape[2] or any(state.shape != zeros.shape for state in self.states):
            raise ValueError(f"The input of shape {list(x.shape)} does not fit the weights or the initial state.")
        self.lengths, self.reverse, self.layout = lengths, direction == "reverse", layout
        names = [name.lower() for name in activations or default_activations] * self.directions
        self._names = names[: len(default_activations) * self.directions]
        self._alphas, self._betas, self._clip = activation_alpha, activation_beta, clip

    def is_plain(self, names: list[str]) -> bool:
        """Whether a layer of torch's with these activations computes the same."""
        return self.lengths is None and self._clip is None and self._names == names * self.directions

    def activations(self) -> list[Callable[[Tensor], Tensor]]:
        """Each takes the next alpha and the next beta, if it has a use for them."""
        unused = {"alpha": list(self._alphas or ()), "beta": list(self._betas or ())}
        return [
            partial(function, **{key: unused[key].pop(0) for key in keys if unused[key]})
            for function, keys in map(_ACTIVATIONS.__getitem__, self._names)
        ]

    def clipped(self, x: Tensor) -> Tensor:
        return x if self._clip is None else x.clamp(-self._clip, self._clip)

    def fused(self, kernel: Callable[..., _States], order: Sequence[int]) -> _States:
        """Run one of torch's layers, which stacks ONNX's gates in this `order`."""
        parameters = []
        for direction in range(self.directions):
            for tensor in (self.w, self.r, self.w_bias, self.r_bias):
                gates = tensor[direction].chunk(len(order))
                parameters.append(torch.cat([gates[index] for index in order]))
        states = [state.to(self.w.dtype).contiguous() for state in self.states]
        x, initial = self.x.flip(0) if self.reverse else self.x, states if len(states) > 1 else states[0]
        trains = torch.is_grad_enabled()  # cuDNN keeps what its backward pass needs only when told so.
        with without_autocast(x):  # Many processors have no fused LSTM in bfloat16.
            y, *final = kernel(
                x.to(self.w.dtype), initial, parameters, True, 1, 0.0, trains, self.directions == 2, False
            )
        y = y.flip(0) if self.reverse else y
        return self._results(y.unflatten(2, (self.directions, -1)).transpose(1, 2), final)

    def unrolled(self, step: _Step) -> _States:
        outputs, finals = zip(*(self._one_way(step, direction) for direction in range(self.directions)), strict=True)
        return self._results(torch.stack(outputs, 1), [torch.stack(state) for state in zip(*finals, strict=True)])

    def project(self, direction: int) -> Tensor:
        return F.linear(self.x, self.w[direction], self.w_bias[direction])

    def recur(self, direction: int, h: Tensor) -> Tensor:
        return F.linear(h, self.r[direction], self.r_bias[direction])

    def _one_way(self, step: _Step, direction: int) -> tuple[Tensor, _States]:
        inputs = list(enumerate(self.project(direction).unbind(0)))
        backwards = self.reverse or direction == 1
        states, outputs = tuple(state[direction] for state in self.states), []
        for time, projected in reversed(inputs) if backwards else inputs:
            following = step(direction, projected, states)
            if self.lengths is None:
                states = following
                outputs.append(states[0])
            else:
                running = (time < self.lengths)[:, None]
                states = tuple(torch.where(running, new, old) for new, old in zip(following, states, strict=True))
                outputs.append(states[0].masked_fill(~running, 0))
        if self.lengths is not None:
            states = tuple(state.masked_fill(self.lengths[:, None] == 0, 0) for state in states)
        return torch.stack(outputs[::-1] if backwards else outputs), states

    def _results(self, y: Tensor, states: Sequence[Tensor]) -> _States:
        return (y.permute(2, 0, 1, 3), *(state.transpose(0, 1) for state in states)) if self.layout else (y, *states)


@op("RNN", since=1, weights=(1, 2, 3), check=known_activations)
@attributes_of(RecurrentLayer)
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    **shared: Any,
) -> _States:
    layer = RecurrentLayer(x, (w, r, b), sequence_lens, [initial_h], ["tanh"], **shared)
    if (tanh := layer.is_plain(["tanh"])) or layer.is_plain(["relu"]):
        return layer.fused(torch.rnn_tanh if tanh else torch.rnn_relu, [0])
    chosen = layer.activations()
    return layer.unrolled(lambda way, given, states: (chosen[way](layer.clipped(given + layer.recur(way, states[0]))),))


@op("GRU", since=1, weights=(1, 2, 3), check=known_activations)
@attributes_of(RecurrentLayer)
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **shared: Any,
) -> _States:
    layer = RecurrentLayer(x, (w, r, b), sequence_lens, [initial_h], _GRU_DEFAULTS, **shared)
    if linear_before_reset and layer.is_plain(_GRU_DEFAULTS):
        return layer.fused(torch.gru, [1, 0, 2])
    chosen, sizes = layer.activations(), [2 * r.shape[2], r.shape[2]]
    weights = [tensor.split(sizes) for tensor in layer.r.unbind(0)]
    biases = [tensor.split(sizes) for tensor in layer.r_bias.unbind(0)]

    def step(way: int, given: Tensor, states: _States) -> _States:
        (h,), (f, g), (to_gates, to_candidate) = states, chosen[2 * way : 2 * way + 2], given.split(sizes, 1)
        update, reset = f(layer.clipped(to_gates + F.linear(h, weights[way][0], biases[way][0]))).chunk(2, 1)
        recurrence = F.linear(h if linear_before_reset else reset * h, weights[way][1], biases[way][1])
        candidate = g(layer.clipped(to_candidate + (reset * recurrence if linear_before_reset else recurrence)))
        return ((1 - update) * candidate + update * h,)

    return layer.unrolled(step)


@op("LSTM", since=1, weights=(1, 2, 3, 7), check=known_activations)
@attributes_of(RecurrentLayer)
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **shared: Any,
) -> _States:
    layer = RecurrentLayer(x, (w, r, b), sequence_lens, [initial_h, initial_c], LSTM_DEFAULTS, **shared)
    if peepholes is None and not input_forget and layer.is_plain(LSTM_DEFAULTS):
        return layer.fused(torch.lstm, [0, 2, 3, 1])
    return unrolled_lstm(layer, peepholes, input_forget)


def unrolled_lstm(layer: RecurrentLayer, peepholes: Tensor | None, input_forget: int) -> _States:
    chosen = layer.activations()

    def step(way: int, given: Tensor, states: _States) -> _States:
        (h, c), (f, g, squash) = states, chosen[3 * way : 3 * way + 3]
        to_input, to_output, to_forget, to_cell = (given + layer.recur(way, h)).chunk(4, 1)

        def gate(value: Tensor, index: int, cell: Tensor) -> Tensor:
            return f(layer.clipped(value if peepholes is None else value + peepholes[way].chunk(3)[index] * cell))

        admit = gate(to_input, 0, c)
        keep = 1 - admit if input_forget else gate(to_forget, 2, c)
        c = keep * c + admit * g(layer.clipped(to_cell))
        return gate(to_output, 1, c) * squash(c), c

    return layer.unrolled(step)
