"""Made-up inputs, for checking a model when there is no data."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from jitkit.core.devices import device_of
from jitkit.core.state import find_state, metadata_of, name_of
from jitkit.core.transfer import sent
from jitkit.probing.batch import names_batch
from jitkit.probing.running import failure_on, spelled_inputs
from jitkit.probing.values import draw
from jitkit_converters.errors import JitkitError
from jitkit_converters.export.errors import first_line
from jitkit_converters.protocol import Axis, ValueSpec
from jitkit_converters.torch_compat import tree_map_only

GivenShapes = Sequence[str | Sequence[Axis]] | None
"""One entry for each input: sizes, or text as `--input-shape` takes it."""

USUAL_IMAGES = tuple((channels, side, side) for side in (28, 32, 224, 64, 96, 128, 256, 299) for channels in (1, 3))
_OTHER_SIDES = (*range(4, 28, 2), 40, 48, 56, 112)
_SIGNAL_LENGTHS = (512, 576, 16000)
"""Frames and seconds of audio."""
_TOKENS = (16,)
_FREE_SIZES = (16, 64, 224)
_MAX_ELEMENTS = 1 << 28
_PLAIN_DTYPE = re.compile(r"torch\.(bool|(u?int|b?float|complex)(8|16|32|64|128))")


@dataclass(frozen=True)
class InputSpec(ValueSpec):
    value: Any = None
    """A value to use as it is, or a tensor whose elements are known to be valid."""


def parse_shape(text: str) -> InputSpec:
    """Reads "1,3,224,224", "1,length:int64" (a free axis and a dtype) or "=16000" (the value of a scalar input)."""
    sizes, _, dtype_name = text.replace(" ", "").partition(":")
    dtype = getattr(torch, dtype_name, None) if dtype_name else None
    if dtype_name and not (isinstance(dtype, torch.dtype) and _PLAIN_DTYPE.fullmatch(str(dtype))):
        raise JitkitError(f"The input shape {text} names no dtype of an input. Try float32, int64 or bool.")
    if re.fullmatch(r"=(-?\d{1,18}(\.\d*)?(e-?\d+)?|true|false)", sizes):
        word = sizes[1:]
        value = word == "true" if word.isalpha() else int(word) if word.lstrip("-").isdigit() else float(word)
        return InputSpec("", dtype, (), value=value)
    parts = sizes.split("x") if re.fullmatch(r"\d+(x\d+)+", sizes) else sizes.strip("[]()").split(",")
    if not all(re.fullmatch(r"[1-9]\d{0,9}|-1|[A-Za-z_]\w*", part, re.ASCII) for part in parts):
        raise JitkitError(f"Cannot read the input shape {text}. Write it as 1,3,224,224, or as 1,length:int64.")
    return InputSpec("", dtype, tuple(None if p == "-1" else int(p) if p.isdigit() else p for p in parts))


def by_position(model: nn.Module, input_shapes: GivenShapes) -> dict[int, str | Sequence[Axis]]:
    """Values that are given alone, as in "=16000", are for the inputs that are numbers."""
    given, state = list(input_shapes or ()), find_state(model)
    declared = state.loaded.signature.inputs if state else ()
    numbers = [i for i, spec in enumerate(declared) if spec.kind in ("int", "float", "bool") or spec.shape == ()]
    alone = len(given) <= len(numbers) and all(isinstance(each, str) and each.startswith("=") for each in given)
    given = [each if isinstance(each, str) else tuple(each) for each in given]
    return dict(zip(numbers, given, strict=False) if alone else enumerate(given))


def input_specs(model: nn.Module, input_shapes: GivenShapes = None) -> tuple[InputSpec, ...]:
    """The inputs to pass: from `input_shapes`, else from what the file declares, records or was traced with."""
    given = {
        index: parse_shape(shape) if isinstance(shape, str) else InputSpec("", shape=tuple(shape))
        for index, shape in by_position(model, input_shapes).items()
    }
    state = find_state(model)
    if state is None:
        if not given and (recorded := metadata_of(model).input_shape):
            given = {0: InputSpec("", shape=(None, *recorded))}
        return tuple(replace(spec, name=f"input{i}") for i, spec in given.items())
    declared, examples = state.loaded.signature.inputs, state.loaded.example_inputs or ()
    if len(given) > len(declared):
        raise JitkitError(f"{len(given)} input shapes were given, but {name_of(model)} has {len(declared)} input(s).")
    specs = []
    for i, stored in enumerate(declared):
        if not stored.required and i > max(*given, len(examples) - 1, 0):
            break
        spec = InputSpec(**vars(stored), value=examples[i] if i < len(examples) else None)
        if i == 0 and state.metadata.input_shape and not _is_concrete(spec.shape):
            spec = replace(spec, shape=(spec.shape[0] if spec.shape else None, *state.metadata.input_shape))
        elif isinstance(spec.value, Tensor) and not _is_concrete(spec.shape):
            spec = replace(spec, shape=tuple(spec.value.shape), dtype=spec.dtype or spec.value.dtype)
        if i in given:
            value = spec.value if given[i].value is None else given[i].value
            spec = replace(spec, shape=given[i].shape, dtype=given[i].dtype or spec.dtype, value=value)
        specs.append(spec)
    return tuple(specs)


def make_inputs(
    model: nn.Module, batch: int | None = None, seed: int = 0, input_shapes: GivenShapes = None, free: int = 16
) -> tuple[Any, ...]:
    """Random inputs on the model's device. Without `batch`, the declared batch size is kept, or else it is 2.

    Free axes other than the batch get the size `free`.
    """
    specs = input_specs(model, input_shapes)
    if not specs and find_state(model) is None:
        raise JitkitError("The shape of the model's input is not known. Give example inputs.")
    generator = torch.Generator().manual_seed(seed)
    lead = next((spec.shape[0] for spec in specs if spec.shape), None)
    inputs = []
    for spec in specs:
        if spec.value is not None and not isinstance(spec.value, Tensor):
            scalar = spec.kind == "tensor" and isinstance(spec.value, int | float)
            inputs.append(_scalar(spec) if scalar else spec.value)
        elif spec.kind != "tensor" or spec.shape is None:
            example = "--input-shape 1,1,28,28" if spec.kind == "tensor" else "--input-shape =1 for a number"
            raise JitkitError(f"{name_of(model)} does not say what its input {spec.name} is like. Give {example}.")
        else:
            shape = [_size(axis, i, lead, batch, free) for i, axis in enumerate(spec.shape)]
            inputs.append(_random(spec, shape, generator, inputs[0] if inputs else None))
    device = device_of(model)
    return tuple(tree_map_only(Tensor, lambda tensor: tensor.to(device), inputs))


def working_inputs(model: nn.Module, input_shapes: GivenShapes = None, seed: int = 0) -> tuple[Any, ...] | None:
    """Made-up inputs on which the model runs, or None. Where it does not say, usual shapes are tried."""
    input_specs(model, input_shapes)  # A mistake in the given shapes is the user's to see.
    for shapes, free in _guesses(model, input_shapes):
        with suppress(Exception):  # Not every guess can be made into tensors.
            if not failure_on(model, inputs := make_inputs(model, None, seed, shapes, free)):
                return inputs
    return None


def seen_inputs(model: nn.Module) -> tuple[Any, ...] | None:
    """A batch that training saw, if the model still runs on it."""
    state = find_state(model)
    inputs = sent(state.seen_inputs, device_of(model)) if state else None
    return None if inputs is None or failure_on(model, inputs) else inputs


def runnable_inputs(model: nn.Module, input_shapes: GivenShapes = None, seed: int = 0) -> tuple[Any, ...]:
    """Made-up inputs on which the model runs, or a refusal that says why none do."""
    if (inputs := working_inputs(model, input_shapes, seed)) is not None:
        return inputs
    advice = "Give --input-shape once for each input, as in 1,3,224,224 or 1,16:int64, or =16000 for a value."
    return check_runs(model, make_inputs(model, None, seed, input_shapes), advice)


def check_runs(model: nn.Module, inputs: tuple[Any, ...], advice: str) -> tuple[Any, ...]:
    if error := failure_on(model, inputs):
        cause = f"{name_of(model)} does not run on inputs like {spelled_inputs(inputs)}: {first_line(error)}"
        raise JitkitError(f"{cause}\n{advice}") from error
    return inputs


def _guesses(model: nn.Module, input_shapes: GivenShapes) -> Iterator[tuple[GivenShapes, int]]:
    """Shapes for all inputs, each time with the size of the free axes; the likeliest first."""
    specs, given = input_specs(model, input_shapes), by_position(model, input_shapes)
    concrete = all(_is_concrete(spec.shape) for spec in specs)
    yield from ((input_shapes, free) for free in (_FREE_SIZES[:1] if concrete else _FREE_SIZES))
    state = find_state(model)
    batch = (state and state.loaded.fixed_batch) or 2
    guesses = (
        tuple(given[i] if i in given else _guess(spec, batch, sample) for i, spec in enumerate(specs))
        for sample in usual_samples(model)
    )
    yield from ((guess, _FREE_SIZES[0]) for guess in dict.fromkeys(guesses) if len(given) < len(specs))


def usual_samples(model: nn.Module) -> list[tuple[int, ...]]:
    widths, lanes, planes = (
        list(dict.fromkeys(p.shape[1] for p in model.parameters() if p.dim() == rank)) for rank in (2, 3, 4)
    )
    vectors = [shape for width in widths[:1] for shape in ((width,), (8, width))]
    small_images = [(channels, side, side) for channels in planes[:1] for side in _OTHER_SIDES]
    # The first layer need not be stored first.
    others = [*((width,) for width in widths[1:8]), *((channels, side) for channels in lanes[:2] for side in (16, 512))]
    return [*USUAL_IMAGES, *vectors, *((length,) for length in _SIGNAL_LENGTHS), *small_images, _TOKENS, *others]


def _guess(spec: InputSpec, batch: int, sample: tuple[int, ...]) -> str | tuple[Axis, ...]:
    if spec.kind != "tensor" or spec.shape == ():
        return "=16000" if re.fullmatch(r"sr|(sampl\w*)?rate", spec.name.lower()) else "=1"
    if spec.shape is None:
        return f"{batch},{sample[0]}:int64" if sample is _TOKENS else (batch, *sample)
    if len(spec.shape) == 2 and not _is_concrete(spec.shape) and sample[0] in _SIGNAL_LENGTHS:
        return spec.shape[0], sample[0]
    # A free axis without a name, as in a recurrent state, may be the batch.
    return tuple(batch if size is None else size for size in spec.shape)


def _is_concrete(shape: tuple[Axis, ...] | None) -> bool:
    return shape is not None and all(isinstance(axis, int) for axis in shape[1:])


def _size(axis: Axis, position: int, lead: Axis, batch: int | None, free: int) -> int:
    """`lead` is the first axis of the first input, which is taken as the batch."""
    if isinstance(axis, int) and axis >= 0:
        return batch if batch is not None and position == 0 and axis == lead else axis
    named_batch = names_batch(axis) or (isinstance(axis, str) and axis == lead)
    return (batch or 2) if position == 0 or named_batch else free


def _scalar(spec: InputSpec) -> Tensor:
    try:
        return torch.tensor(spec.value, dtype=spec.dtype)
    except RuntimeError as error:
        raise JitkitError(f"The input {spec.name} is {spec.dtype}, which cannot hold {spec.value}.") from error


def _random(spec: InputSpec, shape: list[int], generator: torch.Generator, first: Any) -> Tensor:
    if math.prod(shape) > _MAX_ELEMENTS:
        raise JitkitError(f"The input {spec.name} of shape {shape} is too large to make up. Give a smaller shape.")
    dtype = spec.dtype or torch.float32
    if dtype.is_floating_point or dtype.is_complex:
        # A few numbers beside the data are settings, such as a speed, and near zero they may divide.
        low = 0.75 if first is not None and len(shape) < 2 else 0
        return draw(shape, torch.empty(0, dtype=dtype), generator, (low, 1))
    if isinstance(spec.value, Tensor) and spec.value.numel():
        return draw(shape, spec.value, generator).to(dtype)
    if re.search(r"len(gth)?s?$", spec.name.lower()) and len(shape) == 1 and getattr(first, "ndim", 0) > 1:
        return torch.full(shape, min(first.shape[1:]), dtype=dtype)
    if "mask" in spec.name.lower() or not shape:
        return torch.ones(shape, dtype=dtype)
    # Integers are mostly indices, and 0 and 1 are valid in any table; bytes with rows and columns are pixels.
    top = 256 if dtype == torch.uint8 and len(shape) > 2 else 2
    return draw(shape, torch.arange(top), generator).to(dtype)
