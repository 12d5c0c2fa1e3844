"""Gradients against finite differences, along random directions."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from jitkit.core.isolation import unchanged
from jitkit.core.tolerances import FINITE_DIFFERENCES as TOLERANCE
from jitkit.probing.precision import Float64, widened
from jitkit.probing.running import tensors_in
from jitkit_converters.torch_compat import tree_map_only

_STEPS = (1e-7, 1e-9, 1e-5, 1e-11)
"""A step that crosses a kink, or drowns in rounding, fails by itself; a wrong gradient fails at all of them."""
_ROUNDING = 2e-14
_MOST_NAMED = 4
_LARGE_MODEL = 5_000_000


class IncomparableError(Exception):
    """Finite differences can tell nothing about this model. The message says why."""


def is_large(model: nn.Module) -> bool:
    return sum(parameter.numel() for parameter in model.parameters()) > _LARGE_MODEL


def jittered(model: nn.Module, share: float, seed: int, only: Sequence[str] | None = None) -> nn.Module:
    """A copy whose trained weights have each moved by about `share` of their usual size."""
    moved, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in moved.named_parameters():
            if parameter.requires_grad and (only is None or name in only):
                noise = torch.randn(parameter.shape, generator=generator).to(parameter)
                parameter.add_(noise, alpha=_size(parameter) * share)
    return moved


def _size(parameter: Tensor) -> float:
    return (float(parameter.detach().abs().mean()) if parameter.numel() else 0.0) or 0.1


def float_outputs(outputs: Any) -> list[Tensor]:
    real = [torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in tensors_in(outputs)]
    return [tensor for tensor in real if tensor.is_floating_point()]


def compare_with_differences(
    model: nn.Module, inputs: tuple[Any, ...], names: Sequence[str], training: bool, seed: int
) -> tuple[list[str], float]:
    """The parameters whose gradient is wrong, and the largest error. On a float64 copy, on the CPU."""
    # Zero biases and equal weights put values exactly on the kinks of ReLU and max-pooling; moved, none are.
    moved = jittered(model, 1e-3, seed).cpu().double().train(training)
    count = min(len(names), 3 if is_large(model) else 12)
    groups = [names[len(names) * index // count : len(names) * (index + 1) // count] for index in range(count)]
    lines = _Lines(moved, inputs, names, seed, smooth=False)
    if not lines.mode.rounds:
        return _search(lines, groups)
    # Quantized models train as if they did not round, so that is the function to compare with.
    error = _Lines(moved, inputs, names, seed, smooth=True).error(names)
    if error > TOLERANCE:
        error = lines.error(names)
    if error > TOLERANCE:
        raise IncomparableError("the model rounds its values, so its gradients are estimates by design")
    return [], error


def _search(lines: _Lines, groups: list[Sequence[str]]) -> tuple[list[str], float]:
    """Halve each group that fails, from the last layers back: a wrong operator spoils every gradient before it."""
    wrong: list[str] = []
    errors = [0.0]
    while groups and len(wrong) < _MOST_NAMED:
        group = groups.pop()
        error = lines.error(group)
        if error > TOLERANCE and len(group) > 1:
            groups += [group[: len(group) // 2], group[len(group) // 2 :]]
            continue
        errors.append(error)
        if error > TOLERANCE:
            wrong += group
    return wrong, max(errors)


class _Lines:
    """A fixed random sum of the model's outputs, as a function of steps along lines through its weights."""

    def __init__(
        self, model: nn.Module, inputs: tuple[Any, ...], names: Sequence[str], seed: int, smooth: bool
    ) -> None:
        self.model, self.inputs, self.seed = model, inputs, seed
        everything = dict(model.named_parameters())
        self.parameters = {name: everything[name] for name in names}
        self.generator = torch.Generator().manual_seed(seed + 1)
        self.mode = Float64(smooth)
        with unchanged(model), torch.enable_grad():
            outputs = self.outputs()
            self.weights, self.magnitude = self.random(outputs), float(outputs.detach().norm())
            with self.mode:
                gradients = torch.autograd.grad(
                    outputs, [*self.parameters.values()], self.weights, materialize_grads=True
                )
        self.gradient_of = dict(zip(self.parameters, gradients, strict=True))

    def outputs(self) -> Tensor:
        torch.default_generator.manual_seed(self.seed)  # The same dropout masks each time.
        inputs = tree_map_only(Tensor, lambda tensor: widened(tensor.detach().cpu()).clone(), self.inputs)
        with self.mode:
            outputs = float_outputs(self.model(*inputs))
        return torch.cat([output.reshape(-1).double() for output in outputs]).nan_to_num(0, 0, 0)

    def random(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self.generator).to(like)

    @torch.no_grad()
    def error(self, names: Sequence[str]) -> float:
        """The least gap at any step size, as a share of the slope that a random direction usually has."""
        parameters, gradients = [self.parameters[name] for name in names], [self.gradient_of[name] for name in names]
        directions = [self.random(parameter) * _size(parameter) for parameter in parameters]
        products = [(g.conj() * d).real for g, d in zip(gradients, directions, strict=True)]
        slope = sum(float(product.sum()) for product in products)
        usual = sum(float(product.square().sum()) for product in products) ** 0.5
        if not math.isfinite(slope):
            name = next((n for n, g in zip(names, gradients, strict=True) if not g.isfinite().all()), names[0])
            raise IncomparableError(f"the gradient of {name} is not finite in float64, with the weights slightly moved")
        errors = []
        for step in _STEPS:
            ahead, behind = (self.outputs_at(parameters, directions, signed) for signed in (step, -step))
            if ahead.shape == behind.shape == self.weights.shape:
                measured = float((ahead - behind) @ self.weights) / (2 * step)
                # Rounding counts as at the first step, so that a smaller step cannot excuse more.
                floor = _ROUNDING * self.magnitude / _STEPS[0] / TOLERANCE
                errors.append(abs(measured - slope) / (max(usual, abs(measured), floor) or 1.0))
                if errors[-1] <= TOLERANCE:
                    break
        if not errors:
            raise IncomparableError(f"every step in {names[0]} changes the shape of the output")
        return min(error if math.isfinite(error) else math.inf for error in errors)

    def outputs_at(self, parameters: Sequence[Tensor], directions: Sequence[Tensor], step: float) -> Tensor:
        stored = [parameter.data for parameter in parameters]
        for parameter, direction in zip(parameters, directions, strict=True):
            parameter.data = parameter.data + step * direction
        with unchanged(self.model):
            outputs = self.outputs()
        for parameter, data in zip(parameters, stored, strict=True):
            parameter.data = data
        return outputs
