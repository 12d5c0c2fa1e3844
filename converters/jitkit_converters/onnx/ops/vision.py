"""Sampling between pixels, regions of interest, and boxes."""

import io
import itertools
import math
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from jitkit_converters import regions
from jitkit_converters.onnx.ops.arguments import Ints, listed
from jitkit_converters.onnx.ops.registry import attributes_of, op
from jitkit_converters.onnx.ops.windows import place


@op("AffineGrid", since=20, static=(1,))
def affine_grid(theta: Tensor, size: list[int], *, align_corners: int = 0) -> Tensor:
    # ONNX's own definition of this function fails at a batch of one.
    return F.affine_grid(theta, [theta.shape[0], *size[1:]], bool(align_corners))


@op("GridSample", since=16)
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    """Two or three spatial axes; cubic only with two"""
    name = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    values = x if x.is_floating_point() else x.double()
    y = F.grid_sample(values, grid.to(values.dtype), name, padding_mode, bool(align_corners))
    return y if values is x else y.to(x.dtype)


@op("DeformConv", since=19, weights=(1, 3))
def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    b: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    """Two spatial axes"""
    if x.ndim != 4:
        raise ValueError(f"a deformable convolution over {x.ndim - 2} axes is not implemented")
    window = place(x.shape[2:], w.shape[2:], strides, dilations, pads, "NOTSET")
    pixels = [
        torch.arange(-before, size + after, dtype=x.dtype, device=x.device)
        for size, before, after in zip(x.shape[2:], window.before, window.after, strict=True)
    ]
    regular = window.patches(torch.stack(torch.meshgrid(pixels, indexing="ij"))[None]).movedim(-1, 1)
    moved = (regular + offset.reshape(-1, *regular.shape[1:])).movedim(2, -1)  # [groups, taps, rows, columns, 2]
    grid = ((2 * moved + 1) / x.new_tensor(x.shape[2:]) - 1).flip(-1).flatten(2, 3)
    samples = F.grid_sample(x.unflatten(1, (offset_group, -1)).flatten(0, 1), grid, align_corners=False)
    if mask is not None:
        samples = samples * mask.reshape(-1, 1, *samples.shape[2:])
    return F.conv2d(samples.reshape(x.shape[0], -1, *offset.shape[2:]), w.flatten(1)[..., None, None], b, groups=group)


@op("RoiAlign", since=16, static=(1, 2))
def roi_align(
    x: Tensor,
    rois: list[list[float]],
    batch_indices: list[int],
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    """No gradient to the boxes"""
    size, half_pixel = (output_height, output_width), coordinate_transformation_mode == "half_pixel"
    return regions.roi_align(x, rois, batch_indices, size, spatial_scale, sampling_ratio, half_pixel, mode)


@op("RoiAlign", since=10, static=(1, 2))
@attributes_of(roi_align)
def roi_align_unshifted(x: Tensor, rois: list[list[float]], batch_indices: list[int], **attributes: Any) -> Tensor:
    return roi_align(x, rois, batch_indices, **{"coordinate_transformation_mode": "output_half_pixel", **attributes})


def _cells(first: float, last: float, count: int) -> list[slice]:
    start, end = (int(math.copysign(abs(edge) + 0.5, edge)) for edge in (first, last))
    step = np.float32(max(end - start + 1, 1)) / np.float32(count)
    edges = np.arange(count + 1, dtype=np.float32) * step
    return [slice(max(start + math.floor(a), 0), max(start + math.ceil(b), 0)) for a, b in itertools.pairwise(edges)]


@op("MaxRoiPool", since=1, static=(1,))
def max_roi_pool(x: Tensor, rois: list[list[float]], *, pooled_shape: list[int], spatial_scale: float = 1.0) -> Tensor:
    pooled = []
    for index, *box in rois:
        left, top, right, bottom = (edge * spatial_scale for edge in box)
        for rows in _cells(top, bottom, pooled_shape[0]):
            for columns in _cells(left, right, pooled_shape[1]):
                cell = x[int(index), :, rows, columns]
                pooled.append(cell.amax((1, 2)) if cell.numel() else x.new_zeros(x.shape[1]))
    cells = torch.stack(pooled) if pooled else x.new_zeros(0, x.shape[1])
    return cells.reshape(len(rois), *pooled_shape, x.shape[1]).movedim(-1, 1)


@op("NonMaxSuppression", since=10, static=(2, 3, 4))
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: int | None = None,
    iou_threshold: float | None = None,
    score_threshold: float | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Tensor:
    limit, overlap, floor = (
        [*listed(most), 0][0],
        [*listed(iou_threshold), 0.0][0],
        [*listed(score_threshold), -math.inf][0],
    )
    a, b = boxes.detach().cpu().chunk(2, -1)
    low, high = (a - b / 2, a + b / 2) if center_point_box else (a.minimum(b), a.maximum(b))
    ranked, order = scores.detach().cpu().sort(dim=-1, descending=True, stable=True)
    selected = [
        (sample, label, box)
        for sample, label in np.ndindex(*scores.shape[:2])
        for box in regions.survivors(
            low[sample], high[sample], order[sample, label][ranked[sample, label] > floor], limit, overlap
        )
    ]
    return torch.tensor(selected, dtype=torch.int64, device=boxes.device).reshape(-1, 3)


@op("ImageDecoder", since=20)
def image_decoder(encoded: Tensor, *, pixel_format: Literal["RGB", "BGR", "Grayscale"] = "RGB") -> Tensor:
    formats = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")
    with Image.open(io.BytesIO(encoded.numpy(force=True).tobytes()), formats=formats) as image:
        pixels = np.atleast_3d(np.array(image.convert("L" if pixel_format == "Grayscale" else "RGB")))
    decoded = torch.from_numpy(pixels).to(encoded.device)
    return decoded.flip(-1) if pixel_format == "BGR" else decoded
