"""torchvision's operators for detectors, for where that package has not been imported."""

import torch
from torch import Tensor

from jitkit_converters import regions
from jitkit_converters.torchscript.ops.registry import builtin


@builtin("torchvision::nms")
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    low, high = boxes.detach().cpu().chunk(2, -1)
    order = scores.detach().cpu().sort(descending=True, stable=True).indices
    kept = regions.survivors(low, high, order, len(order), iou_threshold)
    return torch.tensor(kept, dtype=torch.int64, device=boxes.device)


@builtin("torchvision::roi_align")
def roi_align(
    x: Tensor, rois: Tensor, spatial_scale: float, height: int, width: int, sampling_ratio: int, aligned: bool = False
) -> Tensor:
    boxes, samples = rois[:, 1:].tolist(), rois[:, 0].long().tolist()
    return regions.roi_align(x, boxes, samples, (height, width), spatial_scale, max(sampling_ratio, 0), aligned, "avg")
