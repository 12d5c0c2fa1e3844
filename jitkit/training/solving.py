"""Solving a new head: with the body's features cached, a linear head is a convex problem that takes seconds."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from jitkit.adapt.head import find_head
from jitkit.core.intercept import call_name
from jitkit.core.isolation import evaluating
from jitkit.core.results import Evaluation
from jitkit.core.state import find_state
from jitkit.tasks.batches import Batches
from jitkit.tasks.protocol import Batch, Task
from jitkit.tasks.scores import ScoreTask
from jitkit.tasks.segmentation.rows import as_image, pixel_rows
from jitkit.tasks.segmentation.task import Segmentation
from jitkit_converters.torch_compat import tree_leaves, tree_map_only

_LAYERS = {"linear", "addmm", "mm", "matmul", "convolution", "conv1d", "conv2d", "conv3d"}
_MOST_SAMPLES = 8192
_MOST_WORK = 1 << 27
"""Samples times features times outputs: what one step of the solver may cost."""
_FOLDS = 4
_PENALTIES = tuple(10 ** (-power / 2) for power in range(13))
"""For features whose squares sum to 1 in a sample, divided by the number of samples."""
_STEPS = 40
_IMAGES, _PIXELS_OF_EACH = 32, 256


@dataclass(frozen=True)
class _Samples:
    features: Tensor
    logits: Tensor
    """Of the head as it starts. The solver finds what to add to that."""
    targets: Tensor
    as_batch: Callable[[Tensor, Tensor], tuple[Any, Any]] = lambda logits, targets: (logits, targets)
    """Some logits and their targets, as the task takes them."""


def solve_head(model: nn.Module, batches: Batches, frozen: Iterable[int], seed: int) -> Evaluation | None:
    """Tells how it does on held-out folds; None for a head that is no plain linear layer, and stays as it is.

    The rows in `frozen` keep their weights.
    """
    task, probe = batches.task, batches.probe()
    if not (
        isinstance(task, Segmentation)
        or (isinstance(task, ScoreTask) and task.output.rank == 2 and task.objective.takes != "outputs")
    ):
        return None
    head, named = find_head(model, probe, task.output), dict(model.named_parameters())
    rows = {name: named[name].detach().movedim(axis, 0) for name, axis in head.axes.items()} if head else {}
    weight, *biases = sorted(rows, key=lambda name: -rows[name].numel()) or [""]
    if not weight or len(biases) > 1 or any(rows[name][0].numel() > 1 for name in biases):
        return None
    wanted = min(max(_MOST_WORK // rows[weight].numel(), 8 * task.output.num_classes), _MOST_SAMPLES)

    def collect(some: Iterable[Batch]) -> _Samples | None:
        with evaluating(model):
            if isinstance(task, Segmentation):
                return _collect_pixels(model, task, named[weight], some)
            return _collect(model, task, named[weight], some, wanted)

    first = next(batches.in_parts(seed))[:1]
    start, samples = collect(first), collect(chain.from_iterable(batches.in_parts(seed)))
    if start is None or samples is None or len(samples.features) < 2:
        return None
    free = torch.ones(task.output.num_classes, device=samples.features.device)
    free[list(frozen)] = 0
    change, shift, held_out = _solve(samples, task, free, centred=bool(biases))
    before = {name: tensor.clone() for name, tensor in rows.items()}
    for name, update in zip((weight, *biases), (change.T, shift), strict=False):
        rows[name].add_(update.reshape(rows[name].shape).to(rows[name].dtype))
    actual, expected = collect(first), start.logits + start.features @ change + shift
    slack = 0.3 if isinstance(task, Segmentation) else 0.05  # A file may align its resize in another way.
    if actual is not None and (actual.logits - expected).norm() <= slack * expected.norm():
        return held_out
    for name, tensor in before.items():  # An activation or a rounding comes after the layer.
        rows[name].copy_(tensor)
    return None


def _collect(
    model: nn.Module, task: ScoreTask, weight: Tensor, batches: Iterable[Batch], wanted: int
) -> _Samples | None:
    width = weight.numel() // task.output.num_classes

    def run(inputs: tuple[Any, ...]) -> tuple[Tensor, Tensor] | None:
        with LayerInput(weight) as seen:
            logits = task.forward(model, *inputs)
        features = seen.features(len(logits), width)
        return None if features is None else (features, logits.float())

    parts, targets = [], list[Tensor]()
    for batch in batches:
        if not isinstance(batch.targets, Tensor):
            return None
        # No value can be carried out of a mapped call, and a single sample needs none.
        mapped = (state := find_state(model)) is not None and state.batch_method == "mapped"
        parts += [run(_row(batch.inputs, i)) for i in range(len(batch.targets))] if mapped else [run(batch.inputs)]
        targets.append(batch.targets)
        if parts[-1] is None or sum(map(len, targets)) >= wanted:
            break
    if None in parts:
        return None
    features, logits = (torch.cat(column) for column in zip(*parts, strict=True))
    return _Samples(features, logits, torch.cat(targets)) if features.isfinite().all() else None


def _collect_pixels(model: nn.Module, task: Segmentation, weight: Tensor, batches: Iterable[Batch]) -> _Samples | None:
    images = ((_row(batch.inputs, i), mask) for batch in batches for i, mask in enumerate(batch.targets.carried))
    parts = []
    for inputs, mask in islice(images, _IMAGES):
        with LayerInput(weight) as seen:
            logits = task.output.logits(model, *inputs).movedim(-1, 1)
        if len(seen.entered) != 1 or not (rows := pixel_rows(seen.entered[0], weight, logits, mask, _PIXELS_OF_EACH)):
            return None
        parts.append(rows)
    # The images take turns, so that each lies in one fold.
    parts = parts[: len(parts) // _FOLDS * _FOLDS or None]
    features, logits, labels = (torch.stack(column, 1).flatten(0, 1) for column in zip(*parts, strict=True))
    return _Samples(features, logits, labels, as_image) if features.isfinite().all() else None


def _row(inputs: tuple[Any, ...], index: int) -> tuple[Any, ...]:
    return tuple(tree_map_only(Tensor, lambda x: x[index : index + 1] if x.dim() else x, inputs))


class LayerInput(TorchFunctionMode):
    """Keeps what enters the layer that has `weight`, which may be transposed or reshaped on its way there."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self._forms, self.entered = [weight], list[Tensor]()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        tensors = [value for value in tree_leaves(args) if isinstance(value, Tensor)]
        places = [i for i, tensor in enumerate(tensors) if any(tensor is form for form in self._forms)]
        if places and call_name(function).strip("_") in _LAYERS:
            self.entered.append(tensors[places[0] - 1].float().clone())
        elif places and isinstance(result, Tensor) and result.numel() == self._forms[0].numel():
            self._forms.append(result)
        return result

    def features(self, count: int, width: int) -> Tensor | None:
        """A 1 x 1 convolution before a mean is a dense layer after it."""
        pooled = [x.flatten(2).mean(2) if x.dim() > 2 and x.shape[1] == width else x for x in self.entered]
        if sum(x.numel() for x in pooled) != count * width:
            return None
        return torch.cat([x.reshape(-1, width) for x in pooled])


def _solve(samples: _Samples, task: Task, free: Tensor, centred: bool) -> tuple[Tensor, Tensor, Evaluation]:
    """What to add to the weights and the bias. The ridge penalty is the one that does best on held-out folds."""
    count, width = samples.features.shape
    centre = samples.features.mean(0) * centred
    scale = (samples.features - centre).square().sum(1).mean().sqrt().clamp_min(1e-12)
    x = torch.cat([(samples.features - centre) / scale, samples.features.new_full((count, 1), centred)], 1)
    numbers = torch.arange(count, device=x.device) % _FOLDS
    folds = [numbers == fold for fold in range(min(_FOLDS, count) if count * width * len(free) < 1 << 24 else 1)]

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
