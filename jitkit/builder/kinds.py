"""Each kind of layer as a torch module, sized for the shape of the samples that reach it."""

from __future__ import annotations

import math
from collections.abc import Callable

from torch import Tensor, nn

from jitkit.builder.parsing import Layer

Shape = tuple[int, ...]
"""Of one sample."""
Built = tuple[nn.Module, Shape]

_ELEMENTWISE: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "hardswish": nn.Hardswish,
    "softplus": nn.Softplus,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "softmax": lambda: nn.Softmax(1),
    "logsoftmax": lambda: nn.LogSoftmax(1),
}


class Recurrent(nn.Module):
    """An LSTM that gives its last step, or all steps where another LSTM follows."""

    def __init__(self, features: int, units: int, all_steps: bool) -> None:
        super().__init__()
        self.lstm = nn.LSTM(features, units, batch_first=True)
        self.all_steps = all_steps

    def forward(self, x: Tensor) -> Tensor:
        steps: Tensor = self.lstm(x)[0]
        return steps if self.all_steps else steps[:, -1]


def build_layer(layer: Layer, shape: Shape, lstm_follows: bool) -> Built:
    match layer.kind:
        case "input":
            raise layer.mistake("is a second input. A list has one, at its start.")
        case "flatten":
            return nn.Flatten(), (math.prod(shape),)
        case "dense":
            _require(layer, shape, 1, "a flat input", "Put flatten before it.")
            [units] = layer.sizes("units", 1)
            return nn.Linear(shape[0], units), (units,)
        case "conv" | "maxpool" | "avgpool" | "globalpool":
            _require(layer, shape, 3, "channels x height x width", "Start with, say, input 1x28x28; flatten later.")
            return (nn.AdaptiveAvgPool2d(1), (shape[0], 1, 1)) if layer.kind == "globalpool" else _window(layer, shape)
        case "batchnorm":
            return (nn.BatchNorm2d if len(shape) == 3 else nn.BatchNorm1d)(shape[0]), shape
        case "lstm":
            _require(layer, shape, 2, "steps x features", "Start with, say, input 28x28.")
            [units] = layer.sizes("units", 1)
            return Recurrent(shape[1], units, lstm_follows), (shape[0], units) if lstm_follows else (units,)
        case "dropout":
            return nn.Dropout(layer.share("rate")), shape
        case "leakyrelu":
            return nn.LeakyReLU(layer.share("slope")), shape
    return _ELEMENTWISE[layer.kind](), shape


def spelled(shape: Shape) -> str:
    return "x".join(map(str, shape))


def _require(layer: Layer, shape: Shape, rank: int, wanted: str, advice: str) -> None:
    if len(shape) != rank:
        raise layer.mistake(f"needs {wanted}, but gets {spelled(shape)}. {advice}")


def _window(layer: Layer, shape: Shape) -> Built:
    kernel, stride = layer.pair("kernel"), layer.pair("stride")
    if layer.settings["padding"] != "same":
        padding = layer.pair("padding", least=0)
    elif kernel[0] % 2 and kernel[1] % 2:
        padding = kernel[0] // 2, kernel[1] // 2
    else:
        raise layer.mistake(f"cannot pad a kernel of {spelled(kernel)} evenly. Use an odd kernel, or a number.")
    sides = [(n + 2 * p - k) // s + 1 for n, k, s, p in zip(shape[1:], kernel, stride, padding, strict=True)]
    if min(sides) < 1:
        raise layer.mistake(
            f"has a kernel of {spelled(kernel)}, which is larger than its input of {spelled(shape)}. "
            "Use a smaller kernel or padding, or pool less before it."
        )
    if layer.kind == "conv":
        [channels] = layer.sizes("channels", 1)
        return nn.Conv2d(shape[0], channels, kernel, stride, padding), (channels, *sides)
    if any(2 * p > k for p, k in zip(padding, kernel, strict=True)):
        raise layer.mistake(f"pads by more than half its kernel of {spelled(kernel)}. Pad less.")
    return (nn.MaxPool2d if layer.kind == "maxpool" else nn.AvgPool2d)(kernel, stride, padding), (shape[0], *sides)
