"""Which axes of example inputs, beside the batch, are lengths that a model takes at any size."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import combinations, groupby
from typing import Any

from torch import Tensor, nn

from jitkit.core.state import find_state, format_of, state_of
from jitkit.probing.running import failure_on
from jitkit.probing.samples import Samples
from jitkit_converters.torch_compat import tree_leaves

Place = tuple[int, int]
"""A leaf of the inputs, and an axis of it."""
_MOST_PLACES = 6
_LONGER = 3


def with_free_lengths(module: nn.Module, samples: Samples) -> Iterator[Samples]:
    """For a module that declares no shapes: readings with more free axes, the freest first.

    Rows of tokens count, and axes that a loaded model inside the module declares free.
    """
    if samples.other_axes or ((own := format_of(module)) and own.declares_shapes):
        return
    inner, leaves = _sizes_free_inside(module, samples), tree_leaves(samples.inputs)
    tensors = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and 0 in samples.free[i]}
    inner |= {leaf.shape[1] for leaf in tensors.values() if leaf.dim() == 2 and not leaf.is_floating_point()}
    sized = sorted((n, i, axis) for i, x in tensors.items() for axis, n in enumerate(x.shape) if axis and n in inner)
    alike = [tuple(place[1:] for place in group) for size, group in groupby(sized, lambda each: each[0]) if size > 1]

    def runs(group: tuple[Place, ...]) -> bool:
        freed = _freed(samples, [group])
        return failure_on(module, freed.make(freed.sizes(2, _LONGER), None)) is None

    apart: list[tuple[Place, ...]] = []
    for places in alike:
        counts = range(1, len(places) + 1) if len(places) <= _MOST_PLACES else [len(places)]
        for group in (group for count in counts for group in combinations(places, count)):
            if set(group).isdisjoint(place for each in apart for place in each) and runs(group):
                apart.append(group)
    together = [places for places in alike if places in apart or runs(places)]
    if apart and sum(map(len, apart)) >= sum(map(len, together)):
        yield _freed(samples, apart)
    if together and together != apart:
        yield _freed(samples, together)


def _freed(samples: Samples, groups: list[tuple[Place, ...]]) -> Samples:
    free = tuple(dict(each) for each in samples.free)
    for number, group in enumerate(sorted(groups)):
        for leaf, axis in group:
            free[leaf][axis] = f"length_{number + 1}" if number else "length"
    return replace(samples, free=free)


def _sizes_free_inside(module: nn.Module, samples: Samples) -> set[int]:
    sizes: set[int] = set()

    def note(part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        specs = state_of(part).loaded.signature.inputs
        given = dict(zip((spec.name for spec in specs), args, strict=False)) | kwargs
        for spec in specs:
            pairs = list(zip(spec.shape or (), getattr(given.get(spec.name), "shape", ()), strict=False))
            sizes.update(size for declared, size in pairs[1:] if not isinstance(declared, int))

    if parts := [part for part in module.modules() if part is not module and find_state(part)]:
        with ExitStack() as hooks:
            for part in parts:
                hooks.enter_context(part.register_forward_pre_hook(note, with_kwargs=True))
            failure_on(module, samples.inputs)
    return sizes
