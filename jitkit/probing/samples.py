"""Inputs that a model runs on: which of their axes are free, and more inputs like them."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from jitkit.core import tolerances
from jitkit.core.isolation import evaluating
from jitkit.core.state import find_state
from jitkit.probing.batch import Batch, batch_axes
from jitkit.probing.independence import sample_dependence
from jitkit.probing.inputs import GivenShapes, check_runs, input_specs, runnable_inputs, seen_inputs
from jitkit.probing.noise import held_outputs
from jitkit.probing.running import as_inputs, failure_on, run
from jitkit.probing.values import draw, with_padding
from jitkit_converters.errors import JitkitError
from jitkit_converters.export.program import Example
from jitkit_converters.protocol import Axis
from jitkit_converters.torch_compat import tree_flatten, tree_leaves, tree_map_only

BATCH = "batch"
_MOST_ATTEMPTS = 64
_USUAL_SIDE = 224
Axes = tuple[dict[int, str], ...]


@dataclass(frozen=True)
class Samples:
    inputs: tuple[Any, ...]
    """Inputs on which the model is known to run."""
    names: tuple[str, ...]
    free: Axes
    """For each leaf of `inputs`, the names of its free axes."""
    batch_axes: frozenset[str]
    """The names that mean the batch; a file may have several for it."""
    guessed: bool = False
    """Whether the shapes of `inputs` were found by trying."""

    def __str__(self) -> str:
        shapes = [
            ",".join(free.get(axis, str(size)) for axis, size in enumerate(leaf.shape))
            if isinstance(leaf, Tensor)
            else f"={leaf}"
            for leaf, free in zip(tree_leaves(self.inputs), self.free, strict=True)
        ]
        return " and ".join(shapes)

    def size(self, axis: str) -> int:
        pairs = zip(tree_leaves(self.inputs), self.free, strict=True)
        return next(leaf.shape[index] for leaf, free in pairs for index, name in free.items() if name == axis)

    @property
    def other_axes(self) -> list[str]:
        return list(dict.fromkeys(name for free in self.free for name in free.values() if name not in self.batch_axes))

    def sizes(self, batch: int, longer: int = 0) -> dict[str, int]:
        """Axes of equal size stay equal, since a file need not say which belong together."""
        return dict.fromkeys(self.batch_axes, batch) | {name: self.size(name) + longer for name in self.other_axes}

    def with_size(self, axis: str, size: int) -> dict[str, int]:
        if axis in self.batch_axes:
            return self.sizes(size)
        return self.sizes(2) | {name: size for name in self.other_axes if self.size(name) == self.size(axis)}

    def make(self, sizes: Mapping[str, int], seed: int | None) -> tuple[Any, ...]:
        """Without a seed the known inputs are repeated, which keeps what makes them valid; with one they are drawn."""
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        leaves, structure = tree_flatten(self.inputs)
        made = [
            _like(leaf, {index: sizes[name] for index, name in free.items()}, generator)
            for leaf, free in zip(leaves, self.free, strict=True)
        ]
        return tuple(structure.unflatten(made))

    def allows(self, inputs: tuple[Any, ...]) -> bool:
        """Whether `inputs` differ from the known ones only in their tensors' values and free axes."""

        def fixed(leaves: list[Any]) -> list[Any]:
            return [
                (x.dtype, [None if i in free else n for i, n in enumerate(x.shape)]) if isinstance(x, Tensor) else x
                for x, free in zip(leaves, self.free, strict=True)
            ]

        theirs = tree_leaves(inputs)
        return len(theirs) == len(self.free) and fixed(theirs) == fixed(tree_leaves(self.inputs))

    def without_batch(self) -> Samples:
        free = tuple({axis: name for axis, name in each.items() if name not in self.batch_axes} for each in self.free)
        return replace(self, free=free, batch_axes=frozenset())

    def example(self, output_names: tuple[str, ...] = ()) -> Example:
        # The tracer takes a size of 0 or 1 to be fixed.
        sizes = {name: max(size, 2) for name, size in self.sizes(3).items()}
        return Example(self.make(sizes, None), self.names, self.free, output_names)


def samples_for(module: nn.Module, example_inputs: Any, input_shapes: GivenShapes) -> Samples:
    specs = input_specs(module, input_shapes)
    guessed = example_inputs is None and any(spec.shape is None and spec.value is None for spec in specs)
    seen = seen_inputs(module) if guessed and not input_shapes else None
    inputs = _known_inputs(module, example_inputs if seen is None else seen, input_shapes)
    declared = [spec.shape for spec in specs] + [None] * len(inputs)
    if not input_shapes and (state := find_state(module)):
        declared[: len(specs)] = [spec.shape for spec in state.loaded.signature.inputs[: len(specs)]]
    if guessed and (images := _usual_images(module, inputs)) is not None:
        inputs, declared = images, [(*images[0].shape[:2], "height", "width")]
    elif guessed and _are_sequences(module, inputs):
        declared = [(len(each), "length") for each in inputs]
    guessed = guessed and seen is None
    shapes = [
        shape if leaf is value else None
        for value, shape in zip(inputs, declared, strict=False)
        for leaf in tree_leaves(value)
    ]
    leaves, names = tree_leaves(inputs), _input_names(module, len(inputs))
    named = tuple(_named_axes(leaf, shape, i) for i, (leaf, shape) in enumerate(zip(leaves, shapes, strict=True)))
    for free, batch_names in itertools.islice(_readings(leaves, named), _MOST_ATTEMPTS):
        samples = Samples(inputs, names, free, batch_names, guessed)
        if is_batch(module, samples):
            return samples
    return Samples(inputs, names, named, frozenset(), guessed)


def are_separate(module: nn.Module, samples: Samples) -> bool:
    leaves, structure = tree_flatten(padded(module, samples) or samples.make(samples.sizes(3), 0))
    axes = tuple(next((axis for axis in free if free[axis] in samples.batch_axes), None) for free in samples.free)
    with suppress(Exception):  # The model's own code may raise anything.
        gap = sample_dependence(
            lambda *each: held_outputs(module, structure.unflatten(each)), Batch(tuple(leaves), axes, 3)
        )
        return gap <= tolerances.SAMPLEWISE_CAPTURE
    return False


def varied(samples: Samples, forward: Callable[[tuple[Any, ...]], Any], seed: int) -> Iterator[tuple[Any, ...]]:
    """Inputs of several batch sizes, ranges and paddings, as far as `forward` takes them."""
    yield samples.inputs
    for offset, size in enumerate((1, 2, 5, 8)):
        inputs = samples.make(samples.sizes(size), seed + offset)
        # Made-up floats lie in 0..1, where a difference in how negative or large values are treated would hide.
        for candidate in (inputs, tree_map_only(Tensor, lambda x: 6 * x - 3 if x.is_floating_point() else x, inputs)):
            with suppress(JitkitError):
                forward(candidate)
                yield candidate
    if masked := with_padding(samples.make(samples.sizes(3), seed), forward):
        yield masked


def padded(module: nn.Module, samples: Samples) -> tuple[Any, ...] | None:
    """Three samples with padding of different lengths, if the model takes anything that may be a mask."""
    with evaluating(module):
        return with_padding(samples.make(samples.sizes(3), 0), partial(run, module))


def _known_inputs(module: nn.Module, example: Any, input_shapes: GivenShapes) -> tuple[Any, ...]:
    if example is None:
        return runnable_inputs(module, input_shapes)
    inputs = as_inputs(_by_position(module, example) if isinstance(example, Mapping) else example)
    return check_runs(module, tree_map_only(Tensor, lambda x: x.detach().cpu(), inputs), "Check the example inputs.")


def _usual_images(module: nn.Module, found: tuple[Any, ...]) -> tuple[Tensor] | None:
    """Images of the usual size, if the model takes those as well as the smaller ones that were found by trying."""
    if len(found) != 1 or not isinstance(found[0], Tensor) or found[0].dim() != 4 or found[0].shape[2] == _USUAL_SIDE:
        return None
    shape = (*found[0].shape[:2], _USUAL_SIDE, _USUAL_SIDE)
    images = draw(shape, torch.empty(0), torch.Generator().manual_seed(0), (0, 1))
    return None if failure_on(module, (images,)) else (images,)


def _are_sequences(module: nn.Module, found: tuple[Any, ...]) -> bool:
    """Whether the inputs that were found by trying are rows of tokens, and the model takes longer ones as well."""
    if not found or not all(isinstance(each, Tensor) and each.dim() == 2 for each in found):
        return False
    if found[0].is_floating_point() or len({each.shape for each in found}) > 1:
        return False
    return not failure_on(module, tuple(torch.cat([each, each[:, :3]], 1) for each in found))


def _by_position(module: nn.Module, given: Mapping[str, Any]) -> tuple[Any, ...]:
    """A dict holds the arguments by name, if its keys are the names of the first ones; otherwise it is one argument."""
    names = _input_names(module, len(given))
    return tuple(given[name] for name in names) if set(names) == set(given) else (dict(given),)


def _input_names(module: nn.Module, count: int) -> tuple[str, ...]:
    if state := find_state(module):
        names = [spec.name for spec in state.loaded.signature.inputs]
    else:
        parameters = inspect.signature(module.forward).parameters.values()
        names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return (*names, *(f"input{index}" for index in range(len(names), count)))[:count]


def _named_axes(leaf: Any, shape: tuple[Axis, ...] | None, position: int) -> dict[int, str]:
    if not isinstance(leaf, Tensor) or shape is None or len(shape) != leaf.dim():
        return {}
    unnamed = [BATCH if (position, axis) == (0, 0) else f"size_{position}_{axis}" for axis in range(len(shape))]
    return {axis: size or unnamed[axis] for axis, size in enumerate(shape) if not isinstance(size, int)}


def _readings(leaves: list[Any], named: Axes) -> Iterator[tuple[Axes, frozenset[str]]]:
    """The ways in which the inputs may hold a batch, the likeliest first."""
    first = next((i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.dim()), None)
    if first is None:
        return
    declared = [named[first].get(axis, size) for axis, size in enumerate(leaves[first].shape)]
    for lead in sorted(batch_axes(declared, tentative=True)):
        size, name = leaves[first].shape[lead], named[first].get(lead, BATCH)
        options = [_batch_options(leaf, free, size, name) for leaf, free in zip(leaves, named, strict=True)]
        options[first] = [lead]
        for choice in itertools.product(*options):
            free = tuple(
                axes if axis is None else {axis: name} | axes for axes, axis in zip(named, choice, strict=True)
            )
            yield free, frozenset(axes[axis] for axes, axis in zip(free, choice, strict=True) if axis is not None)


def _batch_options(leaf: Any, named: dict[int, str], size: int, name: str) -> list[int | None]:
    if name in named.values():
        return [axis for axis in named if named[axis] == name][:1]  # type: ignore[return-value]
    shape = leaf.shape[:2] if isinstance(leaf, Tensor) else ()
    return [*(axis for axis, length in enumerate(shape) if length == size), None]


def is_batch(module: nn.Module, samples: Samples) -> bool:
    if failure_on(module, samples.example().inputs) or failure_on(module, samples.make(samples.sizes(2), None)):
        return False
    state = find_state(module)
    return state is None or state.batch_method != "stored"


def _like(leaf: Any, sizes: dict[int, int], generator: torch.Generator | None) -> Any:
    if not isinstance(leaf, Tensor) or not leaf.numel():
        return leaf
    shape = [sizes.get(axis, length) for axis, length in enumerate(leaf.shape)]
    if generator is None or leaf.dtype == torch.bool:
        for axis, size in sizes.items():
            leaf = leaf.index_select(axis, torch.arange(size) % leaf.shape[axis])
        return leaf.clone()
    if not leaf.is_floating_point():
        return draw(shape, leaf, generator)
    # The example's own range is the one that the model is surely defined on.
    low, high = leaf.float().nan_to_num(0, 0, 0).aminmax()
    return draw(shape, leaf, generator, (low, high) if high > low else (0, 1))
