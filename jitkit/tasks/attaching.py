"""Giving a head to a backbone: a model that ends in features, and has no last layer to replace."""

from __future__ import annotations

import functools
import inspect
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from jitkit.adapt.head import find_head, fresh_rows, is_affine
from jitkit.core.devices import device_of
from jitkit.core.isolation import evaluating
from jitkit.core.state import format_of, name_of, state_of
from jitkit.model import load
from jitkit.saving import save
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
    if (own := format_of(model)) is None:
        _extend(model, head)
    else:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            file = Path(folder, f"{state_of(model).path.stem}{own.suffixes[0]}")
            try:
                own.write_with_head(state_of(model).loaded, head, file)
            except NotImplementedError:
                _extend(model, head)
                save(model, file, context.probe, rebuild=True)
                context.progress.warn("To take a head, the model's code is rebuilt from its forward method alone.")
            _become(model, load(file, device_of(model)))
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


def _extend(model: nn.Module, head: PooledHead) -> None:
    name, backbone = "classifier", type(model)
    while hasattr(model, name):
        name = f"new_{name}"

    @functools.wraps(backbone.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        layer, outputs = cast(PooledHead, self.get_submodule(path)), backbone.forward(self, *args, **kwargs)
        inputs = inspect.signature(backbone.forward).bind(self, *args, **kwargs).args[1:] if kwargs else args
        return layer(layer.features(outputs, inputs).to(layer.weight.dtype))

    path = name
    model.add_module(name, head)
    if isinstance(model, nn.Sequential):  # It would call the head itself, without the pooling.
        model.add_module(name, nn.Identity())
        model.get_submodule(name).add_module("dense", head)
        path = f"{name}.dense"
    model.__class__ = type(backbone.__name__, (backbone,), {"forward": forward, "__module__": backbone.__module__})


def _become(model: nn.Module, other: nn.Module) -> None:
    """The caller holds `model`, so that object itself takes the other's class and contents."""
    before, state = state_of(model), state_of(other)
    off = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    model.__class__ = type(other)
    vars(model).clear()
    vars(model).update(vars(other))
    state.path, state.loaded = before.path, replace(state.loaded, module=model)
    state.metadata = replace(before.metadata, classes=None, loss=None, output=None)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and name not in off)
