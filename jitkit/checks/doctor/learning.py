"""Whether a model can fit one small batch."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from jitkit.checks.doctor.finite_differences import float_outputs, is_large, jittered
from jitkit.checks.doctor.verdict import Outcome
from jitkit.core.devices import device_of, seed_devices
from jitkit.core.difference import difference
from jitkit.core.isolation import unchanged
from jitkit.probing.batch import Batch, several_samples
from jitkit.probing.noise import draws_noise, held_noise, held_outputs
from jitkit.probing.outputs import OutputSpec, find_output
from jitkit.probing.running import cloned, failure_on, outputs_of, run
from jitkit_converters.errors import JitkitError

_SAMPLES = 4
_RATES = (1e-3, 1e-2, 1e-4, 1e-1)
_LOW_RATES = (1e-5, 1e-6)
_STEPS = 100
_PATIENCE = 15
_PATCHES = 7

Goal = Callable[[nn.Module], tuple[Tensor, bool]]
"""Runs the model, and gives the loss and whether it is low enough."""


def check_fitting(model: nn.Module, inputs: tuple[Any, ...], seed: int) -> Outcome:
    if not any(parameter.requires_grad for parameter in model.parameters()):
        return "note", "The model has no parameters to train."
    if not float_outputs(outputs_of(model, inputs)):
        return "failed", "The model returns only decisions, so there is no loss. Export it with its scores."
    batch = several_samples(model, inputs, _SAMPLES)
    batch = batch and batch.mapped(_patterned, _SAMPLES)
    inputs = batch.values if batch else inputs
    if (nearby := _nearby_outputs(model, inputs, seed, 0.1)) is None:
        return "note", "The size of the outputs changes with the weights, so there is no fixed target to learn."
    spec = _classifier_output(model, inputs) if batch else None
    if spec and (how := _fit(model, _labels(model, inputs, spec), not failure_on(model, inputs, training=True))):
        return "passed", f"It learns made-up labels for {_SAMPLES} samples {how}."
    if spec and batch and _ignores_input(model, batch):
        return "failed", (
            "The model gives the same output for every input and cannot learn otherwise: a layer is dead or "
            "saturated, or its weights are all zero. Start from other weights."
        )
    # A steep model is thrown off by the usual rates, and so is its target by the usual distance.
    for rates in (_RATES, _LOW_RATES):
        goal = nearby if rates is _RATES else _nearby_outputs(model, inputs, seed, 1e-3)
        if goal and (how := _fit(model, goal, False, rates)):
            limit = " It does not learn arbitrary labels, which matters if it is a classifier." if spec else ""
            return "note" if spec else "passed", f"It learns the outputs of nearby weights {how}.{limit}"
    return "failed", (
        "The loss on one small batch does not fall far enough at any of several rates of Adam. "
        "Look at the gradient checks above, and at --input-shape."
    )


def _ignores_input(model: nn.Module, batch: Batch) -> bool:
    return difference(outputs_of(model, batch.values), outputs_of(model, batch.rows(1, batch.size).values)).within(0)


def _patterned(tensor: Tensor, batch_axis: int) -> Tensor:
    """Noise looks alike to a trained model, so each sample gets coarse patches of its own."""
    if not tensor.is_floating_point():
        return tensor
    cells = [size if axis == batch_axis else min(size, _PATCHES) for axis, size in enumerate(tensor.shape)]
    pattern = torch.rand(cells, generator=torch.Generator().manual_seed(0))
    for axis, size in enumerate(tensor.shape):
        pattern = pattern.index_select(axis, torch.arange(size) * cells[axis] // max(size, 1))
    return (3 * pattern**3).to(tensor) + tensor / 10


def _classifier_output(model: nn.Module, inputs: tuple[Any, ...]) -> OutputSpec | None:
    try:
        spec = find_output(model, inputs)
    except JitkitError:
        return None
    is_classifier = spec.num_classes > 1 and spec.scores(outputs_of(model, inputs)).shape[:-1] == (_SAMPLES,)
    return spec if is_classifier else None


def _labels(model: nn.Module, inputs: tuple[Any, ...], spec: OutputSpec) -> Goal:
    """Two classes in turn, so that a bias alone cannot fit them; and not the answers that it gives already."""
    scores = spec.scores(outputs_of(model, inputs))
    labels = scores.mean(0).topk(2).indices.repeat(_SAMPLES // 2)
    if (labels == scores.argmax(1)).sum() > (labels.flip(0) == scores.argmax(1)).sum():
        labels = labels.flip(0)

    def goal(trained: nn.Module) -> tuple[Tensor, bool]:
        logits = spec.logits(trained, *cloned(inputs))
        loss = nn.functional.cross_entropy(logits, labels)
        return loss, torch.equal(logits.argmax(1), labels) and bool(loss < 0.5)

    return goal


def _nearby_outputs(model: nn.Module, inputs: tuple[Any, ...], seed: int, share: float) -> Goal | None:
    """Targets that are surely within reach, whatever the outputs mean; None if they have another size."""

    def flat(outputs: Any) -> Tensor:
        return torch.cat([output.float().reshape(-1) for output in float_outputs(outputs)]).nan_to_num(0, 0, 0)

    hold = draws_noise(model, inputs)
    target, now = (flat(held_outputs(each, inputs)) for each in (jittered(model, share, seed), model))
    if target.shape != now.shape:
        return None
    start = (now - target).square().mean()

    def goal(trained: nn.Module) -> tuple[Tensor, bool]:
        with held_noise(hold):
            outputs = flat(run(trained, inputs))
        loss = (outputs - target).square().mean() / start if outputs.shape == target.shape else start * torch.nan
        return loss, bool(loss < 0.25)

    return goal


def _fit(model: nn.Module, goal: Goal, training: bool, rates: tuple[float, ...] = _RATES) -> str | None:
    """How a copy of the model reached the goal, if it did."""
    # A high rate collapses a large model, and each step is dear there.
    for rate in sorted(rates)[:2] if is_large(model) else rates:
        trained, losses = copy.deepcopy(model).train(training), []
        optimizer = torch.optim.Adam([p for p in trained.parameters() if p.requires_grad], rate)
        for step in range(_STEPS + 1):
            with unchanged(trained), torch.enable_grad():
                seed_devices(step, device_of(trained))
                loss, reached = goal(trained)
                if reached and step:
                    return f"in {step} step(s) of Adam at a rate of {rate:g}"
                losses.append(float(loss.detach()))
                if not (loss.requires_grad and loss.isfinite()) or _stalled(losses):
                    break
                optimizer.zero_grad()
                loss.backward()
            optimizer.step()
    return None


def _stalled(losses: list[float]) -> bool:
    return len(losses) > _PATIENCE and min(losses[-_PATIENCE:]) > 0.99 * min(losses[:-_PATIENCE])
