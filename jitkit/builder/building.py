"""`new`: a list of layers as a module with fresh weights."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from jitkit.builder.kinds import Shape, build_layer, spelled
from jitkit.builder.parsing import Layer, parse
from jitkit.core.devices import device_of
from jitkit.saving import Saved, save
from jitkit_converters.errors import JitkitError

MAX_VALUES = 1_000_000_000
"""The most parameters in a model, and the most values that a layer may make of one sample."""

Fill = Callable[[Tensor], Any]
_RANDOM_FILLS: dict[str, Fill] = {
    "xavier": nn.init.xavier_uniform_,
    "kaiming": partial(nn.init.kaiming_normal_, nonlinearity="relu"),
}


@dataclass(frozen=True)
class Plan:
    input_shape: Shape
    layers: dict[str, nn.Module]
    """On the meta device, so that they take no memory."""
    shapes: dict[str, Shape]


class Network(nn.Sequential):
    """Layers named dense1, relu1, dense2 and so on."""

    input_shape: Shape
    output_shapes: dict[str, Shape]

    def save(self, path: str | os.PathLike[str]) -> Saved:
        """Write, check and rename into place, in the format that the suffix names."""
        example = torch.rand(2, *self.input_shape, generator=torch.Generator().manual_seed(0))
        return save(self, path, (example.to(device_of(self)),))


def new(layers: str | Sequence[str], *, init: str | float = "default", seed: int = 0) -> Network:
    """A model from a line such as "input 1x28x28, flatten, dense 10", a list of such layers, or a preset.

    `init` is "default" (torch's own), "xavier", "kaiming", a number for every weight, or "constant:WEIGHT,BIAS".
    """
    if not -(2**63) <= seed < 2**64:
        raise JitkitError(f"The seed {seed} does not fit in 64 bits. Choose a smaller one.")
    fills, plan = _fills(init), plan_of(layers)
    network = Network()
    network.input_shape, network.output_shapes = plan.input_shape, plan.shapes
    for name, layer in plan.layers.items():
        network.add_module(name, layer.to_empty(device="cpu"))
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        for module in network.modules():
            if reset := getattr(module, "reset_parameters", None):
                reset()
            if fills and isinstance(module, nn.Linear | nn.Conv2d | nn.LSTM):
                for parameter in module.parameters():
                    fills[parameter.dim() == 1](parameter)
    return network


def plan_of(layers: str | Sequence[str]) -> Plan:
    first, *rest = parse(layers)
    shape = _within_limit(first, first.sizes("shape", 3))
    plan, counts, parameters = Plan(shape, {}, {}), Counter[str](), 0
    last_lstm = max((layer.position for layer in rest if layer.kind == "lstm"), default=0)
    for layer in rest:
        try:
            with torch.device("meta"):
                module, shape = build_layer(layer, shape, layer.position < last_lstm)
            parameters += sum(parameter.numel() for parameter in module.parameters())
        except RuntimeError:  # The size of a weight overflows.
            parameters = MAX_VALUES + 1
        if parameters > MAX_VALUES:
            raise layer.mistake(f"takes the model past {MAX_VALUES:,} parameters. Make it or its input smaller.")
        counts[layer.kind] += 1
        name = f"{layer.kind}{'_' * layer.kind[-1].isdigit()}{counts[layer.kind]}"
        plan.layers[name], plan.shapes[name] = module, _within_limit(layer, shape)
    return plan


def _within_limit(layer: Layer, shape: Shape) -> Shape:
    if math.prod(shape) > MAX_VALUES:
        raise layer.mistake(f"makes {spelled(shape)} values of each sample, past the limit of {MAX_VALUES:,}.")
    return shape


def _fills(init: str | float) -> tuple[Fill, Fill] | None:
    """For weights and for biases."""
    name = str(init).strip().lower()
    if name == "default":
        return None
    if name in _RANDOM_FILLS:
        return _RANDOM_FILLS[name], nn.init.zeros_
    weight, _, bias = name.removeprefix("constant").lstrip(":= ").partition(",")
    try:
        values = float(weight), float(bias or 0)
    except ValueError:
        values = math.nan, math.nan
    if not all(abs(value) <= torch.finfo(torch.float32).max for value in values):
        raise JitkitError(f"There is no init {init!r}. Use default, xavier, kaiming, or a constant as in constant:0.5.")
    return partial(nn.init.constant_, val=values[0]), partial(nn.init.constant_, val=values[1])
