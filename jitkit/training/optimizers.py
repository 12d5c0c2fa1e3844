"""Optimizers, their schedules, and the rate that is picked when none is given."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from jitkit.core.results import Evaluation
from jitkit.training.recipe import BATCH_SIZE, Recipe

OptimizerLike = str | Optimizer | Callable[[list[Tensor]], Optimizer]


def make_optimizer(recipe: Recipe, groups: Sequence[tuple[list[Tensor], float]]) -> Optimizer:
    """Each group is a list of parameters and their rate."""
    parameters = [parameter for members, _ in groups for parameter in members]
    options: dict[str, Any] = {} if recipe.weight_decay is None else {"weight_decay": recipe.weight_decay}
    if recipe.optimizer != "rmsprop" and recipe.fast and all(map(_is_dense, parameters)):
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
    return optimizer


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)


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


def default_batch_size(samples: int) -> int:
    """No rate makes up for a run of a few steps, so small data gets batches down to 16."""
    size = BATCH_SIZE
    while size > 16 and samples < 32 * size:
        size //= 2
    return size


@torch.no_grad()
def default_rate(recipe: Recipe, weights: Iterable[Tensor], steps: int, start: Evaluation) -> tuple[float, str]:
    """The peak rate for a run of this many steps, and the reason.

    `weights` are the tensors that will change, and `start` is how the model does on some training data.
    """
    matrices = [weight for weight in weights if sum(size > 1 for size in weight.shape) > 1 and weight.any()]
    # Small batches have noisy gradients.
    calm = min((recipe.batch_size or BATCH_SIZE) * recipe.accumulate / BATCH_SIZE, 1) ** 0.5
    if recipe.optimizer == "sgd":
        rate, reason = calm * (0.05 if len(matrices) <= 8 else 0.01), f"for SGD on {len(matrices)} layers"
    elif recipe.head_only:
        rate, reason = 0.01, "for a head alone"
    else:
        # An adaptive step moves each weight by about the rate, so the rate follows the size of the weights. The
        # layers' changes add up, so it falls with their number; a short run needs longer steps.
        sizes = sorted(float(weight.square().mean().sqrt()) for weight in matrices) or [0.05]
        size = sizes[(len(sizes) - 1) // 2]
        rate = calm * min(0.1 * size * min(4 / len(sizes), 1) * min(max(1000 / steps, 0.25), 4) ** 0.25, 0.02)
        reason = f"for {len(sizes)} layers with weights of about {size:.2g}"
    if recipe.optimizer == "rmsprop":
        rate *= 0.3  # It has no momentum to average its steps.
    if (accuracy := start.accuracy) is not None and accuracy > 0.6:
        # A model that is mostly right has more to lose than to learn.
        rate *= max((1 - accuracy) / 0.4, 0.05)
        reason += f", in a model that starts at {accuracy:.0%}"
    return float(f"{max(rate, 1e-5):.1e}"), reason
