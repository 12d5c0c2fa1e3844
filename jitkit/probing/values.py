"""Made-up values: every random input is drawn here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from jitkit.probing.running import tensors_in
from jitkit_converters.torch_compat import tree_flatten, tree_leaves


def draw(shape: Sequence[int], like: Tensor, generator: torch.Generator, span: tuple[Any, Any] | None = None) -> Tensor:
    """Uniform within `span`, or else picked from the elements of `like`, which are known to be valid as indices."""
    if span is None:
        valid = like.detach().flatten().cpu()
        return valid[torch.randint(len(valid), shape, generator=generator)].to(like.device)
    low, high = span
    drawn: Tensor = low + (high - low) * torch.rand(shape, generator=generator)
    return drawn.to(like.device, like.dtype)


def with_leaf(inputs: tuple[Any, ...], index: int, value: Any) -> tuple[Any, ...]:
    leaves, structure = tree_flatten(inputs)
    leaves[index] = value
    return tuple(structure.unflatten(leaves))


def with_padding(inputs: tuple[Any, ...], run: Callable[[tuple[Any, ...]], Any]) -> tuple[Any, ...] | None:
    """`inputs` with padding of another length in each sample, wherever `run` accepts it; None if that is nowhere.

    An example's mask is mostly all ones. On that, code that gives every sample the mask of the first looks right.
    """
    result = None
    for index, leaf in enumerate(tree_leaves(inputs)):
        if isinstance(leaf, Tensor) and leaf.numel() > 1 and (index or not leaf.is_floating_point()):
            with suppress(Exception):  # The model's own code may raise anything.
                candidate = with_leaf(result or inputs, index, _padded(leaf))
                if not any(output.isnan().any() for output in tensors_in(run(candidate))):
                    result = candidate
    return result


def _padded(tensor: Tensor) -> Tensor:
    """The first row stays whole, and so does the first entry of each, since a mask must leave something."""
    width = tensor.shape[-1]
    rows = tensor.reshape(-1, width)
    samples = torch.arange(len(rows)) * len(tensor) // len(rows) if len(rows) > 1 else torch.tensor([width // 2])
    is_kept = torch.arange(width) < (width - samples % max(width, 2)).clamp(min=1)[:, None]
    return torch.where(is_kept.to(tensor.device), rows, _filler(tensor)).reshape(tensor.shape)


def _filler(tensor: Tensor) -> Tensor:
    """Zero, unless all entries are equal: then the next lower number, which also suits a length, or else one."""
    first = tensor.flatten()[0]
    if tensor.is_floating_point() or not (tensor == first).all():
        return torch.zeros_like(first)
    return (first.long() - 1 if first > 0 else first.long() + 1).to(tensor.dtype)
