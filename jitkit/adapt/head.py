"""Finding a model's last layer, and replacing it with one for other classes.

The head is found by what it does, not by how a format spells it: its tensors are those in which slice k reaches
score k and no other. Gradients tell that.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from jitkit.adapt.usage import batch_norms, requiring_grad
from jitkit.core.isolation import evaluating, unchanged
from jitkit.core.state import find_state, name_of
from jitkit.probing.outputs import OutputSpec
from jitkit_converters.errors import JitkitError

_SPLITS = 2


@dataclass(frozen=True)
class Head:
    axes: dict[str, int]
    """The head's parameters, each with the axis that counts the outputs."""
    width: int


@dataclass(frozen=True)
class NewHead:
    """What the user asked for."""

    seed: int = 0
    pool: str | None = None
    add_classes: bool = False
    old_classes: tuple[str, ...] | None = None
    """The names of the outputs that the model has now."""

    def kept_rows(self, classes: Sequence[str] | None) -> dict[int, int]:
        """For each of `classes` that the model knows by name, its old row. A name may list synonyms, with commas."""
        old = list(enumerate(self.old_classes or ()))
        rows = {word.strip().casefold(): row for row, name in reversed(old) for word in name.split(",")}
        rows |= {name: row for row, name in reversed(old)}
        found = {new: rows.get(name, rows.get(name.casefold())) for new, name in enumerate(classes or ())}
        return {new: row for new, row in found.items() if row is not None}


def find_head(model: nn.Module, inputs: tuple[Any, ...], output: OutputSpec) -> Head | None:
    """None where no layer of its own makes the scores."""
    candidates = {name: p for name, p in model.named_parameters() if p.is_floating_point()}
    if output.num_classes > 1:
        candidates = {name: p for name, p in candidates.items() if output.num_classes in p.shape}
    with unchanged(model), requiring_grad(model, candidates.values()), torch.enable_grad():
        model.eval()
        logits = output.logits(model, *inputs)
        if not logits.requires_grad:
            return None
        axes = _by_gradient(logits, candidates) if output.num_classes > 1 else _nearest(logits, candidates)
    return (
        Head(axes, output.num_classes) if any(candidates[name].numel() > output.num_classes for name in axes) else None
    )


def required_head(model: nn.Module, inputs: tuple[Any, ...], output: OutputSpec) -> Head:
    head = find_head(model, inputs, output)
    if head is None:
        raise JitkitError(
            f"Cannot find the last layer of {name_of(model)}: no dense layer or convolution of its own makes its "
            f"{output.num_classes} outputs. `jitkit inspect` lists the parameters, and --freeze picks among them."
        )
    return head


def is_affine(model: nn.Module, inputs: tuple[Any, ...], output: OutputSpec, head: Head) -> bool:
    """Whether the logits are linear in the head's weights, so that no activation comes between."""
    weights = {name: p for name, p in model.named_parameters() if name in head.axes and p.numel() > head.width}

    def logits(factor: float) -> Tensor:
        scaled = {name: weight * factor for name, weight in weights.items()}
        return output.logits(lambda *values: functional_call(model, scaled, values), *inputs)

    with evaluating(model):
        zero, own, opposite = logits(0), logits(1), logits(-0.5)
    return bool((own - zero + 2 * (opposite - zero)).norm() <= 0.05 * (own - zero).norm())


def replace_head(
    model: nn.Module,
    inputs: tuple[Any, ...],
    output: OutputSpec,
    width: int,
    seed: int,
    kept: Mapping[int, int] | None = None,
) -> None:
    """Give `model` a last layer with `width` outputs, in place. The rows in `kept` are old ones; the rest are fresh."""
    head = required_head(model, inputs, output)
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    axes, names = dict(head.axes), {id(tensor): name for name, tensor in tensors.items()}
    for layer in batch_norms(model, inputs):
        if any(names.get(id(tensor)) in head.axes for tensor in layer):
            axes |= {names[id(tensor)]: 0 for tensor in layer if id(tensor) in names}
    generator = torch.Generator().manual_seed(seed)
    fresh = {
        name: fresh_rows(tensors[name].detach(), axis, width, generator, kept or {}) for name, axis in axes.items()
    }
    state = find_state(model)
    if state is None:
        for name, tensor in fresh.items():
            tensors[name].data, tensors[name].grad = tensor, None
    else:
        state.loaded = state.loaded.source_file.resize_head(model, fresh, head.width, width)
        state.metadata = replace(state.metadata, classes=None, loss=None)
    _check_resized(model, inputs, output, width)


def _by_gradient(logits: Tensor, candidates: dict[str, nn.Parameter]) -> dict[str, int]:
    width, generator = logits.shape[-1], torch.Generator().manual_seed(0)
    possible = {name: {a for a, size in enumerate(p.shape) if size == width} for name, p in candidates.items()}
    reached = set()
    for _ in range(_SPLITS):
        half = (torch.randperm(width, generator=generator) < width // 2).to(logits.device)
        for chosen in (half, ~half):
            direction = (torch.rand(logits.shape, generator=generator).to(logits) + 0.5) * chosen
            gradients = torch.autograd.grad(logits, [*candidates.values()], direction, True, allow_unused=True)
            for name, gradient in zip(candidates, gradients, strict=True):
                if gradient is not None and gradient.any():
                    reached.add(name)
                    possible[name] = {a for a in possible[name] if not gradient.movedim(a, 0)[~chosen].any()}
    return {name: min(axes) for name, axes in possible.items() if axes and name in reached}


def _nearest(logits: Tensor, candidates: dict[str, nn.Parameter]) -> dict[str, int]:
    """With one output all slices are alike, so the head is the weight nearest to it, with the biases on the way."""
    names = {id(parameter): name for name, parameter in candidates.items()}
    level, found = [logits.grad_fn], dict[str, int]()
    while level and not any(candidates[name].numel() > 1 for name in found):
        for node in level:
            name = names.get(id(getattr(node, "variable", None)))
            if name is not None:
                shape = list(candidates[name].shape)
                if 1 not in shape:
                    return {}
                found[name] = len(shape) - 1 if len(shape) == 2 and shape[1] == 1 else shape.index(1)
        level = list({_past_unary(child): None for node in level for child in _children(node)})
    return found


def _children(node: Any) -> list[Any]:
    return [child for child, _ in node.next_functions if child is not None]


def _past_unary(node: Any) -> Any:
    """Transposes and activations put no distance between a weight and the output."""
    while len(children := _children(node)) == 1:
        node = children[0]
    return node


def fresh_rows(old: Tensor, axis: int, width: int, generator: torch.Generator, kept: Mapping[int, int]) -> Tensor:
    """`old` with `width` slices along `axis`. `kept` has the old position of each one that is not to be fresh."""
    shape = [width if i == axis else size for i, size in enumerate(old.shape)]
    fan_in = old.numel() // old.shape[axis]
    if fan_in == 1:
        # The old mean favours no class, and suits a bias, a scale and a variance alike.
        fresh = old.new_full(shape, float(old.mean()))
    else:
        # Small weights, so that the first steps do not push the body towards a random head.
        fresh = ((torch.rand(shape, generator=generator) * 2 - 1) * 0.1 / math.sqrt(fan_in)).to(old)
    fresh.movedim(axis, 0)[list(kept)] = old.movedim(axis, 0)[list(kept.values())]
    return fresh


def _check_resized(model: nn.Module, inputs: tuple[Any, ...], output: OutputSpec, width: int) -> None:
    try:
        with evaluating(model):
            shape = output.logits(model, *inputs).shape
    except Exception as error:  # Stored code can raise anything.
        problem = str(error)
    else:
        if shape[-1] == width:
            return
        problem = f"it returns the shape {list(shape)}"
    raise JitkitError(
        f"{name_of(model)} repeats its {output.num_classes} outputs where --new-head cannot follow: {problem}"
    )
