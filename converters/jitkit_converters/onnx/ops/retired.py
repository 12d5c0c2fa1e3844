"""The experimental operators that left the specification, and live on in files from Core ML and Caffe2."""

import torch
import torch.nn.functional as F
from torch import Tensor

from jitkit_converters.onnx.ops.arguments import Ints
from jitkit_converters.onnx.ops.indexing import slice_of
from jitkit_converters.onnx.ops.registry import op

op("DynamicSlice", since=1, static=(1, 2, 3))(slice_of)


@op("Affine", since=1)
def affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return alpha * x + beta


@op("Scale", since=1)
def scaled(x: Tensor, *, scale: float = 1.0) -> Tensor:
    return scale * x


@op("ImageScaler", since=1)
def image_scaler(x: Tensor, *, bias: list[float] | None = None, scale: float = 1.0) -> Tensor:
    return scale * x + x.new_tensor(bias or [0.0]).reshape(-1, 1, 1)


@op("Crop", since=1)
def crop(x: Tensor, *, border: list[int], scale: Ints = None) -> Tensor:
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return x.narrow(2, top, height).narrow(3, left, width)


@op("ScaledTanh", since=1)
def scaled_tanh(x: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return alpha * torch.tanh(beta * x)


@op("ParametricSoftplus", since=1)
def parametric_softplus(x: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return alpha * F.softplus(beta * x)


@op("MeanVarianceNormalization", since=1)
def mean_variance_normalization(x: Tensor, *, across_channels: int = 0, normalize_variance: int = 1) -> Tensor:
    var, mean = torch.var_mean(x, [0, 1, 2, 3] if across_channels else [0, 2, 3], correction=0, keepdim=True)
    return (x - mean) / var.sqrt() if normalize_variance else x - mean
