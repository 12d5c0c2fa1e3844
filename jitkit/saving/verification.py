"""Comparing a converted file with the model that it came from."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from jitkit.core import tolerances
from jitkit.core.difference import difference
from jitkit.core.isolation import evaluating
from jitkit.probing.inputs import seen_inputs
from jitkit.probing.labelled import output_leaves
from jitkit.probing.noise import draws_noise, held_noise
from jitkit.probing.precision import is_rounding
from jitkit.probing.running import cloned, run, spelled_inputs, tensors_in
from jitkit.probing.samples import Samples, padded
from jitkit.probing.values import with_leaf
from jitkit.runtime.probes import stored_forward_of
from jitkit.saving.rewiring import State
from jitkit.saving.writing import Verified
from jitkit_converters.errors import JitkitError
from jitkit_converters.export.errors import CaptureError, first_line
from jitkit_converters.export.program import Capture, plain_output
from jitkit_converters.protocol import Finding, Format
from jitkit_converters.torch_compat import tree_leaves

_BATCH_SIZES = (2, 1, 5)
_STEPS = 10
_MOST_GUARDS = 12
_MOST_ELEMENTS = 1 << 23

ShapeGuards = list[tuple[str | int, int]]


@dataclass(frozen=True)
class Trial:
    inputs: tuple[Any, ...]
    expected: Any
    guard: str | None = None
    """The size that it was chosen for, where the model's code compares sizes."""


def verify(
    module: nn.Module,
    target: Format,
    samples: Samples,
    guards: ShapeGuards,
    more: Sequence[Any],
    file: Path,
    stream: tuple[nn.Module, State] | None = None,
) -> Verified:
    """`more` are inputs that take the model's other branches. `stream` is the model whose state `module` takes."""
    hold = draws_noise(module, samples.inputs)
    try:
        converted = target.open_runtime(file, hold)
    except Exception as error:  # Each runtime has its own errors.
        raise CaptureError(f"the result does not load: {first_line(error)}") from error
    largest, findings = _compare(module, converted, samples, guards, more, hold)
    if stream is not None:
        largest = max(largest, _compare_steps(*stream, converted, hold))
    return target.runtime, largest, findings


def _compare_steps(original: nn.Module, state: State, converted: Callable[..., Any], hold: bool) -> float:
    """The model with its own state, against the file that is given its last outputs."""
    largest, carried, samples = 0.0, state.start(), state.samples
    sizes = {name: samples.size(name) for free in samples.free for name in free.values()}
    with evaluating(original), held_noise(hold):
        for step in range(_STEPS):
            inputs = samples.make(sizes, step)
            expected = flat_outputs(stored_forward_of(original)(*cloned(inputs)))
            try:
                actual = flat_outputs(converted(*inputs, *carried))
            except JitkitError as error:
                raise CaptureError(f"the result fails on the model's state ({state}): {first_line(error)}") from error
            gap, carried = difference(actual[: len(expected)], expected), actual[len(expected) :]
            if not gap.within(tolerances.of_conversion(original, tolerances.NEW_FILE)):
                raise CaptureError(
                    f"with its state ({state}) passed in and out, call {step + 1} differs by {gap}. Its code may treat "
                    "the first calls apart. Keep the model in its own format."
                )
            largest = max(largest, gap.absolute)
    return largest


def _compare(
    module: nn.Module,
    converted: Callable[..., Any],
    samples: Samples,
    guards: ShapeGuards,
    more: Sequence[Any],
    hold: bool,
) -> tuple[float, list[Finding]]:
    """The largest difference. Both run the same inputs in the same order, so that state between calls shows."""
    cheap = [each for each in guards if _elements(samples, *each) <= _MOST_ELEMENTS][:_MOST_GUARDS]
    masked, seen = padded(module, samples), seen_inputs(module)
    with evaluating(module), held_noise(hold):
        trials = list(_trials(module, samples, cheap))
        trials += [Trial(masked, flat_outputs(run(module, masked)))] if masked else []
        trials += [Trial(seen, flat_outputs(run(module, seen)))] if seen and samples.allows(seen) else []
        for inputs in more:
            trials += _trials(module, replace(samples, inputs=inputs), cheap, drawn=False)
    largest, tolerance = 0.0, tolerances.of_conversion(module, tolerances.NEW_FILE)
    for trial in trials:
        shapes = spelled_inputs(trial.inputs)
        try:
            with torch.no_grad(), held_noise(hold):
                actual = converted(*cloned(trial.inputs))
        except Exception as error:  # Each runtime has its own errors.
            raise CaptureError(
                f"the result fails on inputs like {shapes}: {first_line(error)}\n{_cause(module, trial)}"
            ) from error
        gap = difference(flat_outputs(actual), trial.expected)
        if not gap.within(tolerance) and not (math.isfinite(gap.relative) and is_rounding(gap, module, trial.inputs)):
            raise CaptureError(
                f"on inputs like {shapes} the result differs from it by {gap} (allowed: {tolerance:g}).\n"
                f"{_cause(module, trial)}"
            )
        largest = max(largest, gap.absolute)
    unchecked = ", ".join(f"{axis}={size}" for axis, size in guards if (axis, size) not in cheap)
    message = f"The model's code may take another path at {unchecked}, where the new file was not compared with it."
    return largest, [Finding("size_unchecked", message)] if unchecked else []


def required_sizes(captured: Capture, samples: Samples) -> tuple[tuple[int, int], ...]:
    """The fixed axes at whose other sizes the graph runs but is not the model, as where it unrolled a loop.

    TorchScript and Python declare no shapes, so their code has to check these.
    """
    by_size: dict[int, list[tuple[int, int]]] = {}
    for position, (leaf, free) in enumerate(zip(tree_leaves(samples.inputs), samples.free, strict=True)):
        for axis, size in enumerate(leaf.shape if isinstance(leaf, Tensor) else ()):
            by_size.setdefault(size, []).extend([] if axis in free else [(position, axis)])
    required: dict[tuple[int, int], None] = {}
    for size, axes in by_size.items():
        groups = dict.fromkeys([*((each,) for each in axes), tuple(axes)]) if axes else {}
        for group, other in itertools.product(groups, {size + 1, 2 * size, size // 2 or 3}):
            if required.keys().isdisjoint(group) and _differs_at(captured, samples, group, other):
                required |= dict.fromkeys(group)
    return tuple(required)


def _differs_at(captured: Capture, samples: Samples, axes: tuple[tuple[int, int], ...], size: int) -> bool:
    free = tuple(each | {axis: "" for leaf, axis in axes if leaf == i} for i, each in enumerate(samples.free))
    inputs = replace(samples, free=free).make(samples.sizes(2) | {"": size}, 0)
    try:
        with evaluating(captured.module):
            expected = flat_outputs(run(captured.module, inputs))
        with evaluating(captured.module):
            actual = flat_outputs(captured.run(inputs))
    except Exception:  # A size that either of them refuses gives no wrong answer.
        return False
    return not difference(actual, expected).within(tolerances.of_conversion(captured.module))


def _trials(module: nn.Module, samples: Samples, guards: ShapeGuards, drawn: bool = True) -> Iterator[Trial]:
    """Without `drawn`, the samples' own values are repeated, which tends to keep the branches that they take."""
    yield Trial(samples.inputs, flat_outputs(run(module, samples.inputs)))
    plans: list[tuple[Samples, dict[str, int], str | None]] = [(samples, samples.sizes(n), None) for n in _BATCH_SIZES]
    if samples.other_axes:
        step = samples.size(samples.other_axes[0])
        plans += [(samples, samples.sizes(2, longer), None) for longer in (3, min(step, 64))]
    for axis, size in guards:
        if isinstance(axis, str):
            plans.append((samples, samples.with_size(axis, size), f"the size {size} of the axis '{axis}'"))
        else:
            changed = replace(samples, inputs=with_leaf(samples.inputs, axis, size))
            plans.append((changed, samples.sizes(2), f"the input value {size}"))
    for seed, (source, sizes, guard) in enumerate(plans):
        for inputs in (source.make(sizes, each) for each in ((seed, None) if drawn else (None,))):
            try:
                expected = flat_outputs(run(module, inputs))
            except Exception:  # What the model itself refuses, the new file need not take.
                continue
            yield Trial(inputs, expected, guard)
            break


def _elements(samples: Samples, axis: str | int, size: int) -> int:
    largest = max(map(Tensor.numel, tensors_in(samples.inputs)), default=1)
    return largest if isinstance(axis, int) else largest * size // max(samples.size(axis), 1)


def flat_outputs(outputs: Any) -> list[Any]:
    """Copies of the outputs in their order, since not every format has dicts, nesting or None."""
    return [leaf for leaf in output_leaves(cloned(plain_output(outputs))) if leaf is not None]


def _cause(module: nn.Module, trial: Trial) -> str:
    if trial.guard:
        return (
            f"The model's code takes another path at {trial.guard}, and a graph would keep only one. "
            "Keep the model in its own format, or fix that size with --input-shape."
        )
    with evaluating(module), held_noise():
        first, second = (flat_outputs(run(module, trial.inputs)) for _ in range(2))
    if not difference(first, second).within(tolerances.CONVERSION):
        return "The model gives other outputs each time: it keeps state between calls, or draws a rare kind of noise."
    return "If its code depends on the batch size, keep it in its own format; otherwise try another target format."
