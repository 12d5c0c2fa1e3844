"""Normalization layers."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from jitkit_converters.onnx.ops.dtypes import known_type, torch_dtype, via_float32
from jitkit_converters.onnx.ops.registry import op
from jitkit_converters.onnx.ops.shapes import along


def _like(tensor: Tensor, x: Tensor) -> Tensor:
    # Under autocast the activations are narrower than the weights, and torch's kernels take that mix as it is.
    mixed = tensor.dtype == torch.float32 and x.itemsize == 2
    return tensor if tensor.dtype == x.dtype or mixed else tensor.to(x.dtype)


@op("BatchNormalization", since=14, weights=(1, 2), statistics=(3, 4))
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    training: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    if training_mode:
        return _on_batch_statistics(x, scale, bias, mean, var, epsilon, momentum, training)
    if x.ndim == 1:
        y = batch_normalization(
            x[:, None], scale, bias, mean, var, epsilon=epsilon, momentum=momentum, training=training
        )
        return y[:, 0]  # type: ignore[call-overload]
    if mean.requires_grad or var.requires_grad:
        # Statistics that the graph computes need a gradient, which torch's kernel does not give.
        factor = scale * torch.rsqrt(var + epsilon)
        return (x * along(factor, 1, x.ndim) + along(bias - mean * factor, 1, x.ndim)).to(x.dtype)
    if epsilon <= 0:
        epsilon = torch.finfo(torch.float32).tiny  # torch refuses 0, which files with folded statistics have.
    if scale.dtype == mean.dtype and (x.dtype == mean.dtype or (x.itemsize, mean.itemsize) == (2, 4)):
        return F.batch_norm(x, mean, var, scale, bias, training, 1 - momentum, epsilon)
    # The types may differ from opset 15 on. That of the statistics decides, since they are updated in place.
    y = F.batch_norm(x.to(mean), mean, var, scale.to(mean), bias.to(mean), training, 1 - momentum, epsilon)
    return y.to(x.dtype)


def _on_batch_statistics(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor, epsilon: float, momentum: float, update: bool
) -> tuple[Tensor, ...]:
    y = torch.native_batch_norm(x, _like(scale, x), _like(bias, x), None, None, True, 0.0, epsilon)[0]
    batch_var, batch_mean = torch.var_mean(x.detach().to(mean.dtype), [0, *range(2, x.ndim)], correction=0)
    running_mean, running_var = batch_mean.lerp(mean, momentum), batch_var.lerp(var, momentum)
    if update:
        with torch.no_grad():
            mean.copy_(running_mean)
            var.copy_(running_var)
    return y, running_mean, running_var, batch_mean, batch_var


@op("BatchNormalization", since=1, weights=(1, 2), statistics=(3, 4))
def batch_normalization_by_outputs(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    is_test: int = 0,
    spatial: int = 1,
    training: bool = False,
    num_results: int = 1,
) -> Tensor | tuple[Tensor, ...]:
    # Before opset 14, asking for the statistics is what selects training mode.
    training_mode = num_results > 1 and not is_test
    stored = [tensor if tensor.ndim == 1 else tensor.flatten() for tensor in (scale, bias, mean, var)]
    per_element = not spatial and x.ndim > 2 and scale.numel() != x.shape[1]
    source = x.flatten(1) if per_element else x
    result = batch_normalization(
        source, *stored, epsilon=epsilon, momentum=momentum, training_mode=training_mode, training=training
    )
    y, *statistics = (result, mean, var, mean, var) if isinstance(result, Tensor) else result
    y = y.reshape(x.shape) if per_element else y
    return y if num_results == 1 else (y, *(tensor.reshape(mean.shape) for tensor in statistics))


@op("InstanceNormalization", since=1, weights=(1, 2))
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return torch.group_norm(x, x.shape[1], scale, bias, epsilon)


@op("GroupNormalization", since=21, weights=(1, 2))
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    """Statistics are float32 or wider, whatever `stash_type` says"""
    return torch.group_norm(x, num_groups, scale, bias, epsilon)


@op("GroupNormalization", since=18, weights=(1, 2))
def group_normalization_by_group(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5
) -> Tensor:
    size = x.shape[1] // scale.shape[0]
    return torch.group_norm(x, num_groups, scale.repeat_interleave(size), bias.repeat_interleave(size), epsilon)


# onnxruntime's optimizer wrote this operator into the default domain long before opset 17 defined it.
@op("LayerNormalization", since=1, weights=(1, 2), check=known_type("stash_type"))
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    num_results: int = 1,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    shape = x.shape[axis:]
    if scale.shape == shape and (bias is None or bias.shape == shape):
        y = F.layer_norm(x, shape, scale, bias, epsilon)
    else:
        y = F.layer_norm(x, shape, eps=epsilon) * scale
        y = y if bias is None else y + bias
    if num_results == 1:
        return y
    axes = list(range(axis % x.ndim, x.ndim))
    var, mean = torch.var_mean(x.to(torch_dtype(stash_type)), axes, correction=0, keepdim=True)
    return y, mean, torch.rsqrt(var + epsilon)


@op("RMSNormalization", since=23, weights=(1,))
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    """Statistics are float32 or wider, whatever `stash_type` says"""
    shape = list(x.shape[axis:])
    if list(scale.shape) == shape and scale.dtype == x.dtype:
        return F.rms_norm(x, shape, scale, epsilon)
    return F.rms_norm(x, shape, eps=epsilon).to(scale.dtype) * scale


@op("MeanVarianceNormalization", since=9)
@via_float32
def mean_variance_normalization(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    deviation, mean = torch.std_mean(x, list(axes), correction=0, keepdim=True)
    return (x - mean) / (deviation + epsilon)


@op("LpNormalization", since=1)
@via_float32
def lp_normalization(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    norm = torch.linalg.vector_norm(x, p, axis, keepdim=True)
    return x / norm.masked_fill(norm == 0, 1)


@op("LRN", since=1)
@via_float32
def lrn(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    # torch's own puts the odd channel of an even window on the other side.
    squares = F.pad(x.square().flatten(2).unsqueeze(1), (0, 0, (size - 1) // 2, size // 2))
    return x / (bias + alpha * F.avg_pool2d(squares, (size, 1), stride=1).reshape(x.shape)) ** beta
