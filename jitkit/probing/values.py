"""Made-up values: every random input is drawn here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from jitkit_converters.torch_compat import tree_flatten, tree_leaves


def draw(shape: Sequence[int], like: Tensor, generator: torch.Generator, span: tuple[Any, Any] | None = None) -> Tensor:
    """Uniform within `span`, or else picked from the elements of `like`, which are known to be valid as indices."""
    if span is None:
        valid = like.detach().flatten().cpu()
        return valid[torch.randint(len(valid), shape, generator=generator)].to(like.device)
    low, high = span
    drawn: Tensor = low + (high - low) * torch.rand(shape, generator=generator)
    return drawn.to(like.device, like.dtype)


def with_padding(inputs: tuple[Any, ...], run: Callable[[tuple[Any, ...]], Any]) -> tuple[Any, ...] | None:
    """`inputs` with padding of another length in each sample, wherever `run` accepts it; None if that is nowhere.

    An example's mask is mostly all ones. On that, code that gives every sample the mask of the first looks right.
    """
    leaves, structure = tree_flatten(inputs)
    result = None
    for index, leaf in enumerate(leaves):
        if not isinstance(leaf, Tensor) or leaf.numel() < 2 or (index == 0 and leaf.is_floating_point()):
            continue
        try:
            padded = _padded(leaf)
            candidate = tuple(structure.unflatten([*leaves[:index], padded, *leaves[index + 1 :]]))
            outputs = [each for each in tree_leaves(run(candidate)) if isinstance(each, Tensor)]
        except Exception:  # The model's own code may raise anything.
            continue
        if not any(output.isnan().any() for output in outputs):
            leaves[index], result = padded, candidate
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
