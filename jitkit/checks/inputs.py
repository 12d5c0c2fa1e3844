"""Inputs for checking a model of which nothing else is known."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from jitkit.checks.doctor.verdict import reason_of
from jitkit.core.isolation import evaluating
from jitkit.core.state import find_state, name_of
from jitkit.probing.inputs import GivenShapes, make_inputs, working_inputs
from jitkit.runtime.batching import Batch
from jitkit_converters.errors import JitkitError
from jitkit_converters.protocol import Axis


def runnable_inputs(model: nn.Module, input_shapes: GivenShapes = None, seed: int = 0) -> tuple[Any, ...]:
    """Made-up inputs on which the model runs, or a refusal that says why none do."""
    if (inputs := working_inputs(model, input_shapes, seed)) is not None:
        return inputs
    inputs = make_inputs(model, None, seed, input_shapes)
    try:
        with evaluating(model):
            model(*inputs)
    except Exception as error:  # Stored code can raise anything.
        raise JitkitError(
            f"{name_of(model)} fails on made-up inputs ({spelled_inputs(inputs)}): {reason_of(error)}. "
            "Give --input-shape once for each input, as in 1,3,224,224 or 1,16:int64, or =16000 for a value."
        ) from error
    return inputs


def spelled_inputs(inputs: tuple[Any, ...]) -> str:
    spelled = (str(list(value.shape)) if isinstance(value, Tensor) and value.dim() else f"{value}" for value in inputs)
    return ", ".join(spelled)


def as_batch(model: nn.Module, inputs: tuple[Any, ...]) -> Batch | None:
    """`inputs` with the axis of each that counts samples; None if the first has none."""
    state = find_state(model)
    shapes = [spec.shape for spec in state.loaded.signature.inputs] if state else []
    shapes += [None] * len(inputs)
    if not inputs or not isinstance(inputs[0], Tensor) or inputs[0].dim() < 2:
        return None
    lead = _batch_axis(shapes[0], None)
    size, name = inputs[0].shape[lead], shapes[0][lead] if shapes[0] else None
    axes = [_batch_axis(shape, name) for shape in shapes]
    chosen = [
        axis if isinstance(value, Tensor) and value.dim() > axis and value.shape[axis] == size else None
        for value, axis in zip(inputs, axes, strict=False)
    ]
    return Batch(inputs, tuple(chosen), size)


def _batch_axis(shape: tuple[Axis, ...] | None, name: Axis) -> int:
    for axis, size in enumerate(shape or ()):
        if isinstance(size, str) and (size == name or size == "N" or "batch" in size.lower()):
            return axis
    # Recurrent inputs and states are [steps or layers, batch, features].
    if shape is None or len(shape) != 3 or shape[0] == 1:
        return 0
    return int(isinstance(shape[0], int) and not isinstance(shape[1], int))


def several_samples(model: nn.Module, inputs: tuple[Any, ...], count: int) -> Batch | None:
    """`count` made-up samples like `inputs`; None if the model does not take them."""
    batch = as_batch(model, inputs)
    if batch is None:
        return None
    try:
        with evaluating(model):
            batch = batch.made_up(count)
            model(*batch.values)
    except Exception:  # Stored code can raise anything.
        return None
    return batch
