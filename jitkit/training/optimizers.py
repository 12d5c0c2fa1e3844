"""Optimizers and their schedules."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from jitkit.training.recipe import Recipe

OptimizerLike = str | Optimizer | Callable[[list[Tensor]], Optimizer]


def make_optimizer(recipe: Recipe, groups: Sequence[tuple[list[Tensor], float]]) -> Optimizer:
    """Each group is a list of parameters and their rate."""
    parameters = [parameter for members, _ in groups for parameter in members]
    options: dict[str, Any] = {} if recipe.weight_decay is None else {"weight_decay": recipe.weight_decay}
    if recipe.optimizer != "rmsprop" and recipe.fast and all(map(_can_fuse, parameters)):
        options["fused"] = True
    if recipe.optimizer == "sgd":
        options["momentum"] = 0.9
    if recipe.momentum is not None:
        adaptive = recipe.optimizer.startswith("adam")
        options |= {"betas": (recipe.momentum, 0.999)} if adaptive else {"momentum": recipe.momentum}
    kinds = {
        "adam": torch.optim.Adam,
        "adamw": torch.optim.AdamW,
        "sgd": torch.optim.SGD,
        "rmsprop": torch.optim.RMSprop,
    }
    optimizer: Optimizer = kinds[recipe.optimizer](
        [{"params": members, "lr": rate} for members, rate in groups if members], **options
    )
    if recipe.optimizer == "sgd" and options.get("fused") and options["momentum"]:
        # Fused SGD would fill these in its first step alone, which a scaler may skip and a late gradient may miss.
        for parameter in parameters:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def _can_fuse(tensor: Tensor) -> bool:
    is_dense = tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
    return is_dense and not tensor.is_complex()


def rate_factor(recipe: Recipe, step: int, steps_per_epoch: int) -> float:
    """What the rate is multiplied by at this step, counted from 0. It depends on nothing else, so a run can resume."""
    total = recipe.epochs * steps_per_epoch
    if recipe.warmup is None:
        rise = round(0.25 * total) if recipe.schedule == "one-cycle" else 0
    else:
        rise = round(recipe.warmup * steps_per_epoch)
    if step < rise:
        return (step + 1) / (rise + 1)
    # A DataLoader may give more batches than its length says, and the rate must not turn negative then.
    done = min((step - rise) / max(total - rise, 1), 1)
    if recipe.schedule == "step":
        return float(recipe.gamma ** (step // steps_per_epoch // (recipe.step_size or math.ceil(recipe.epochs / 3))))
    if recipe.schedule == "cosine":
        return (1 + math.cos(math.pi * done)) / 2
    return 1 - done if recipe.schedule == "one-cycle" else 1.0
