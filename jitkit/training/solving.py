"""Solving a new head: with the body's features cached, a linear head is a convex problem that takes seconds."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain

import torch
from torch import Tensor, nn

from jitkit.adapt.features import FOLDS, HeadSamples
from jitkit.core.isolation import evaluating
from jitkit.core.results import Evaluation
from jitkit.tasks.batches import Batches
from jitkit.tasks.protocol import Batch, Task

_MOST_SAMPLES = 8192
_MOST_WORK = 1 << 27
"""Samples times features times outputs: what one step of the solver may cost."""
_PENALTIES = tuple(10 ** (-power / 2) for power in range(13))
"""For features whose squares sum to 1 in a sample, divided by the number of samples."""
_STEPS = 40


def solve_head(model: nn.Module, batches: Batches, frozen: Iterable[int], seed: int) -> Evaluation | None:
    """Tells how it does on held-out folds; None for a head that is no plain linear layer, and stays as it is.

    The rows in `frozen` keep their weights.
    """
    task = batches.task
    head, named = task.solvable_head(model, batches.probe()), dict(model.named_parameters())
    rows = {name: named[name].detach().movedim(axis, 0) for name, axis in head.axes.items()} if head else {}
    weight, *biases = sorted(rows, key=lambda name: -rows[name].numel()) or [""]
    if head is None or len(biases) > 1 or any(rows[name][0].numel() > 1 for name in biases):
        return None
    wanted = min(max(_MOST_WORK // rows[weight].numel(), 8 * head.width), _MOST_SAMPLES)

    def collect(some: Iterable[Batch]) -> HeadSamples | None:
        with evaluating(model):
            samples = task.head_samples(model, named[weight], some, wanted)
        return samples if samples and samples.features.isfinite().all() else None

    first = next(batches.in_parts(seed))[:1]
    start, samples = collect(first), collect(chain.from_iterable(batches.in_parts(seed)))
    if start is None or samples is None or len(samples.features) < 2:
        return None
    free = torch.ones(head.width, device=samples.features.device)
    free[list(frozen)] = 0
    change, shift, held_out = _solve(samples, task, free, centred=bool(biases))
    before = {name: tensor.clone() for name, tensor in rows.items()}
    for name, update in zip((weight, *biases), (change.T, shift), strict=False):
        rows[name].add_(update.reshape(rows[name].shape).to(rows[name].dtype))
    actual, expected = collect(first), start.logits + start.features @ change + shift
    if actual is not None and (actual.logits - expected).norm() <= start.slack * expected.norm():
        return held_out
    for name, tensor in before.items():  # An activation or a rounding comes after the layer.
        rows[name].copy_(tensor)
    return None


def _solve(samples: HeadSamples, task: Task, free: Tensor, centred: bool) -> tuple[Tensor, Tensor, Evaluation]:
    """What to add to the weights and the bias. The ridge penalty is the one that does best on held-out folds."""
    count, width = samples.features.shape
    centre = samples.features.mean(0) * centred
    scale = (samples.features - centre).square().sum(1).mean().sqrt().clamp_min(1e-12)
    x = torch.cat([(samples.features - centre) / scale, samples.features.new_full((count, 1), centred)], 1)
    numbers = torch.arange(count, device=x.device) % FOLDS
    folds = [numbers == fold for fold in range(min(FOLDS, count) if count * width * len(free) < 1 << 24 else 1)]

    def loss(solution: Tensor, rows: Tensor) -> Tensor:
        return task.loss(*samples.as_batch((samples.logits + x @ (solution * free))[rows], samples.targets[rows]))

    def fitted(start: Tensor, parts: list[Tensor], penalty: float) -> Tensor:
        solutions = start.clone().requires_grad_()
        solver = torch.optim.LBFGS([solutions], max_iter=_STEPS, history_size=10, line_search_fn="strong_wolfe")

        def total() -> Tensor:
            solver.zero_grad()
            value = sum(map(loss, solutions, parts), solutions[:, :-1].square().sum() * penalty / (2 * count))
            value.backward()
            return value

        solver.step(total)
        return solutions.detach()

    solutions = best = x.new_zeros(len(folds), width + 1, len(free))
    lowest, chosen = float("inf"), _PENALTIES[0]
    for penalty in _PENALTIES:
        solutions = fitted(solutions, [~fold for fold in folds], penalty)
        held_out = float(sum(map(loss, solutions, folds)))
        if not held_out < 0.99 * lowest:
            break
        best, lowest, chosen = solutions, held_out, penalty
    solution = fitted(best.mean(0, keepdim=True), [numbers >= 0], chosen)[0] * free
    change = solution[:-1] / scale
    metric = task.metric()
    for each, rows in zip(best, folds, strict=True):
        logits, targets = samples.as_batch((samples.logits + x @ (each * free))[rows], samples.targets[rows])
        metric.add(logits, Batch((), targets, None))
    return change, solution[-1] * centred - centre @ change, metric.result()
