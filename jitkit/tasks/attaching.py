"""Giving a head to a backbone: a model that ends in features, and has no last layer to replace."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from jitkit.adapt.head import find_head, fresh_rows, is_affine
from jitkit.core.isolation import evaluating
from jitkit.core.state import name_of
from jitkit.modalities.text.preprocessor import TextPreprocessor
from jitkit.saving.attached_head import attach
from jitkit.tasks.protocol import Context
from jitkit_converters.errors import JitkitError
from jitkit_converters.pooled_head import PooledHead
from jitkit_converters.torch_compat import tree_leaves

_FEWEST_FEATURES = 16
_IMAGENET_CLASSES = 1000


def is_backbone(context: Context) -> bool:
    """Before a new head, also a model whose scores come from no layer that could be replaced."""
    model, output = context.model, context.output
    if output.rank != 2:
        return True
    named = context.saved.classes or (context.new_head and context.new_head.old_classes)
    like_scores = bool(named or output.kind != "logits" or output.final_activation)
    like_scores = like_scores or not _FEWEST_FEATURES <= output.num_classes != _IMAGENET_CLASSES
    if like_scores and not context.new_head:
        return False
    if (head := find_head(model, context.probe, output)) is None:
        return True
    if like_scores:
        return False
    weight = max((p for name, p in model.named_parameters() if name in head.axes), key=Tensor.numel)
    # SqueezeNet's scores come through a ReLU too, but from a 1 x 1 convolution that narrows.
    narrows = weight.shape[2:] == (1, 1) and weight.shape[0] < weight.shape[1]
    return not narrows and not is_affine(model, context.probe, output, head)


def attach_head(context: Context, width: int) -> None:
    """In place. The scores become the first output; a format that can be edited keeps the others after it."""
    model, asked = context.model, context.new_head
    assert asked is not None
    with evaluating(model):
        outputs = tree_leaves(model(*context.probe))
    head, source = _pooling(context, outputs, asked.pool)
    features = head.features(outputs, context.probe)
    blank = torch.zeros(width, features.shape[1], dtype=torch.promote_types(features.dtype, torch.float32))
    head.weight = nn.Parameter(fresh_rows(blank, 0, width, torch.Generator().manual_seed(asked.seed), {}))
    head.bias, (head.out_features, head.in_features) = nn.Parameter(blank.new_zeros(width)), blank.shape
    head.to(features.device)
    if attach(model, head, context.probe):
        context.progress.warn("To take a head, the model's code is rebuilt from its forward method alone.")
    context.progress.chose("new head", f"{width} output(s)", f"attached to {head.in_features} features: {source}")


def _pooling(context: Context, outputs: list[Any], pool: str | None) -> tuple[PooledHead, str]:
    """A head without weights, and in words what it takes."""
    count = len(next(value for value in tree_leaves(context.probe) if isinstance(value, Tensor)))
    asked = context.options.output_index
    usable = {
        i: value
        for i, value in enumerate(outputs)
        if isinstance(value, Tensor) and value.is_floating_point() and value.dim() > 1 and len(value) == count
        if asked in (None, i)
    }
    if not usable:
        raise JitkitError(f"{name_of(context.model)} returns no features with a row for each sample, for a head.")
    rows = [i for i, value in usable.items() if value[0].squeeze().dim() <= 1]
    spread = [i for i in usable if i not in rows]
    head = PooledHead(1, 1, device="meta")
    mask = _mask_among(context.probe, usable[spread[0]]) if spread else None
    if spread and isinstance(context.preprocessor, TextPreprocessor):
        mask = context.preprocessor.mask_input if usable[spread[0]].dim() == 3 else None
    # A text encoder's own pooled output is often untrained, and the mean of its tokens is the better start.
    if not spread or (rows and pool is None and mask is None):
        head.output = rows[0]
        return head, f"output {head.output}"
    head.output, shape = spread[0], usable[spread[0]].shape
    if pool == "cls":
        if len(shape) != 3:
            raise JitkitError(f"--pool cls takes the first token, but output {head.output} has the shape {[*shape]}.")
        head.first = True
        return head, f"the first token of output {head.output}"
    channels_last = len(shape) == 3 or shape[1] == shape[2] != shape[-1]
    head.axes, head.mask = tuple(range(1, len(shape) - 1) if channels_last else range(2, len(shape))), mask
    return head, f"the mean of output {head.output}" + ("" if mask is None else f" where input {mask} is 1")


def _mask_among(inputs: tuple[Any, ...], tokens: Tensor) -> int | None:
    """Token types are zeros and ones as well, but start with 0."""
    for index, value in enumerate(inputs):
        fits = index and isinstance(value, Tensor) and tokens.dim() == 3 and value.shape == tokens.shape[:2]
        if fits and ((value == 0) | (value == 1)).all() and value[:, 0].any():
            return index
    return None
