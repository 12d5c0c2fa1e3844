"""Telling a model that has never been trained."""

import math

from torch import nn


def is_untrained(model: nn.Module) -> bool:
    """Whether most tensors are as torch makes them: constant, or drawn uniformly."""
    tensors = [p.detach().float() for p in model.parameters() if p.is_floating_point() and p.numel() >= 32]
    constant = [bool(t.min() == t.max()) for t in tensors]
    uniform = [
        abs(float(t.abs().max() / t.square().mean().sqrt()) / math.sqrt(3) - 1) < 0.02 + t.numel() ** -0.5
        for t in tensors
    ]
    return bool(tensors) and sum(map(max, constant, uniform)) >= 0.5 * len(tensors) and not all(constant)
