"""One loss for every layout, on the boxes and scores of the candidates.

Positives and their targets follow Feng et al., "TOOD: Task-aligned One-stage Object Detection" (2021), section 3.2. A
file does not tell its anchors, so a candidate's own centre stands in for its anchor's.
"""

import torch
from torch import Tensor

from jitkit.data.boxes import CROWD, LABEL
from jitkit.tasks.detection.boxes import centres, complete_iou, iou

POSITIVES = 10
_SCORE_POWER, _OVERLAP_POWER = 1 / 6, 2
"""The paper's 1 and 6 leave little to all but the best positive, and a short run then learns rare classes too late."""
_BOX_WEIGHT = 2.0
_TINY = 1e-12
_OUTSIDE = 1000.0
"""More than the logarithm of any alignment is below 0."""


def summed_loss(candidates: Tensor, truth: Tensor, positives: int) -> Tensor:
    """Of one image: `candidates` is [K, 4 + classes], and `truth` [M, 6], with the label -1 in rows to pass over."""
    boxes, scores = candidates[:, :4], candidates[:, 4:]
    targets, counted, box_loss = torch.zeros_like(scores), None, boxes[0].sum() * 0
    if len(truth):
        labels = truth[:, LABEL].long().clamp(min=0)
        inside = _holds(truth, centres(boxes.detach()))
        chosen, alignment, best = _assigned(boxes.detach(), scores.detach()[:, labels].T, truth, inside, positives)
        targets.index_put_((chosen, labels[:, None].expand_as(chosen)), alignment * best, accumulate=True)
        box_loss = (alignment * (1 - complete_iou(boxes[chosen], truth[:, None, :4]))).sum()
        in_crowd = inside & (truth[:, CROWD, None] > 0) & (truth[:, LABEL, None] >= 0)
        counted = (torch.zeros_like(scores).index_add_(1, labels, in_crowd.T.to(scores)) == 0) | (targets > 0)
    entropy = -(targets * (scores + _TINY).log() + (1 - targets) * ((1 - scores).clamp(min=0) + _TINY).log())
    return (entropy if counted is None else entropy * counted).sum() + _BOX_WEIGHT * box_loss


def _holds(truth: Tensor, points: Tensor) -> Tensor:
    x, y = points.T
    left, top, right, bottom = truth[:, :4, None].unbind(1)
    return (left <= x) & (x <= right) & (top <= y) & (y <= bottom)


def _assigned(
    boxes: Tensor, scores: Tensor, truth: Tensor, inside: Tensor, positives: int
) -> tuple[Tensor, Tensor, Tensor]:
    """For each true box: its best candidates, their alignment (1 for the best, 0 for no positive), and the best IoU."""
    overlap = iou(truth[:, None, :4], boxes[None])
    logs = _SCORE_POWER * (scores + _TINY).log() + _OVERLAP_POWER * (overlap + _TINY).log()
    # A box too small to hold a centre takes the nearest candidate.
    distance = torch.cdist(centres(truth), centres(boxes), p=1)
    logs, chosen = logs.where(inside, -_OUTSIDE - distance).nan_to_num(-2 * _OUTSIDE).topk(min(positives, len(boxes)))
    valid = (logs > -_OUTSIDE) | (torch.arange(chosen.shape[1], device=chosen.device) == 0)
    valid &= (truth[:, LABEL, None] >= 0) & (truth[:, CROWD, None] == 0)
    overlap = overlap.gather(1, chosen)
    # A candidate that several boxes want goes to the one that it overlaps most.
    claims = torch.full_like(inside, -1, dtype=overlap.dtype).scatter_(1, chosen, overlap.where(valid, -1))
    valid &= claims.max(0).indices[chosen] == torch.arange(len(truth), device=chosen.device)[:, None]
    logs = logs.where(valid, -torch.inf)
    alignment = (logs - logs.amax(1, keepdim=True)).exp().where(valid, 0)
    return chosen, alignment, (overlap * valid).amax(1, keepdim=True)
