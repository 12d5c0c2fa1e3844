"""Finding the output that holds values for each pixel, and the logits behind a final softmax or argmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from jitkit.core.intercept import Calls
from jitkit.core.state import find_state, name_of
from jitkit.probing.outputs import ENDINGS, KINDS, OutputSpec, find_output, shortest_period, trying
from jitkit_converters.errors import JitkitError
from jitkit_converters.torch_compat import tree_leaves

_DECISIONS = ("argmax", "max")
_STRIDES = (1, 2, 4, 8)
_SURE = 0.99
"""The probability that stands in for a decision."""
_MOST_LOGIT = 16.0
"""Beyond it, a sigmoid rounds to 1."""
Size = tuple[int, int]


@dataclass(frozen=True)
class MapSpec(OutputSpec):
    """Its scores and logits are [N, h, w, K], however the file lays them out."""

    channels_last: bool = False
    size: Size = (1, 1)
    """Of the map that the probe gave."""
    flat: bool = False
    """Whether the file gives all pixels along one axis."""
    decides: bool = False
    """Whether the file ends in an argmax, and so returns class numbers."""
    singly: bool = False
    """Whether its logits can be had for only one sample at a time."""

    def scores(self, outputs: Any) -> Tensor:
        leaf = tree_leaves(outputs)[self.output]
        if not self.decides:
            return self.arranged(leaf)
        numbers = _planes(leaf).long()[..., None]
        return (numbers == torch.arange(self.num_classes, device=numbers.device)).float()

    def arranged(self, values: Tensor) -> Tensor:
        values = values if values.dtype == torch.float64 else values.float()
        if self.flat:
            return values.reshape(len(values), *self.size, -1)
        return values[..., None] if values.dim() == 3 else values if self.channels_last else values.movedim(1, -1)

    def logits(self, model: Callable[..., Any], *inputs: Any) -> Tensor:
        """The ending is skipped, so that what comes after it, such as a resize, applies to the logits."""
        if not self.decides:
            return super().logits(model, *inputs)
        if self.singly and len(inputs[0]) > 1:
            return torch.cat([self.logits(model, *row) for row in zip(*(x.split(1) for x in inputs), strict=True)])
        skipped = range(self.period - 1 - len(self.final_activation), self.period - 1)
        with Calls((*ENDINGS, *_DECISIONS), lambda position: position % self.period in skipped) as calls:
            model(*inputs)
        logits = calls.last_inputs[-1]
        return self.arranged(logits if logits.dim() == 4 else logits[None])[: len(inputs[0])]

    def recovered(self, outputs: Any) -> Tensor:
        if self.decides:
            return self.scores(outputs) * math.log(_SURE / (1 - _SURE) * (self.num_classes - 1))
        logits = super().recovered(outputs)
        return logits.clamp(-_MOST_LOGIT, _MOST_LOGIT) if "sigmoid" in self.kind else logits


def find_map(
    model: nn.Module,
    inputs: tuple[Any, ...],
    size: Size,
    output: int | None = None,
    *,
    of_classes: bool = True,
    training: bool = False,
) -> MapSpec:
    """For inputs of this `size`. Of several outputs, the first of the finest maps is taken; scores go before decisions.

    Unless it is `of_classes`, the map is taken as the file gives it.
    """
    with trying(model, training):
        model(*inputs)  # The first call at a batch size makes trial calls of its own.
    with trying(model, training), Calls((*ENDINGS, *_DECISIONS)) as calls:
        leaves = tree_leaves(model(*inputs))
    method = state.batch_method if (state := find_state(model)) else None

    def period(names: Collection[str]) -> list[str]:
        among = [name for name in calls.seen if name in names]
        return shortest_period(among) if method == "looped" else among

    seen = period(calls.seen)
    maps = {index: spec for index, leaf in enumerate(leaves) if (spec := _laid_out(leaf, size))}
    decisions = {index for index in maps if of_classes and _holds_numbers(leaves[index], maps[index], seen)}
    maps = {index: spec for index, spec in maps.items() if index in decisions or leaves[index].is_floating_point()}
    if not maps or (output is not None and output not in maps):
        shapes = ", ".join(f"{list(leaf.shape)} ({leaf.dtype})" for leaf in leaves if isinstance(leaf, Tensor))
        which = name_of(model) if output is None else f"Output {output} of {name_of(model)}"
        raise JitkitError(
            f"{which} gives no scores for each pixel: for images of {size[0]} x {size[1]} the model returns {shapes}. "
            "Masks and target images need a model that returns a map, such as [N, channels, height, width]."
        )
    if output is None:
        output = min(maps, key=lambda index: (index in decisions, -math.prod(maps[index].size)))
    plain = replace(maps[output], output=output, outputs=len(leaves))
    if output in decisions:
        singly = method in ("looped", "mapped")
        return _before_argmax(replace(plain, singly=singly), model, inputs, size, seen, training)
    return _with_ending(plain, model, inputs, plain.scores(leaves), period(ENDINGS), training) if of_classes else plain


def find_scores(model: nn.Module, inputs: tuple[Any, ...], output: int | None = None, classes: int = 0) -> OutputSpec:
    """Those of each pixel where the model gives a map for an image, and else as `find_output` finds them."""
    with suppress(JitkitError):
        if (rows := find_output(model, inputs, output, classes)).rank == 2 or not image_size(inputs):
            return rows
    if size := image_size(inputs):
        with suppress(JitkitError):
            return find_map(model, inputs, size, output)
    return find_output(model, inputs, output, classes)


def image_size(inputs: tuple[Any, ...]) -> Size | None:
    """Of the first batch of images among them."""
    shape = next((x.shape for x in tree_leaves(inputs) if isinstance(x, Tensor) and x.dim() == 4), None)
    if shape is None:
        return None
    return (shape[1], shape[2]) if shape[3] < shape[1] and shape[3] <= 4 else (shape[2], shape[3])


def _laid_out(leaf: Any, size: Size) -> MapSpec | None:
    """The axes of a map have the input's proportions."""
    if not isinstance(leaf, Tensor) or leaf.dim() not in (2, 3, 4):
        return None
    shape, ways = leaf.shape, list[MapSpec]()
    if leaf.dim() > 2:
        ways.append(MapSpec(0, shape[1] if leaf.dim() == 4 else 1, rank=4, size=(shape[-2], shape[-1])))
    if leaf.dim() == 4:
        ways.append(MapSpec(0, shape[3], rank=4, channels_last=True, size=(shape[1], shape[2])))
    skew = {way: abs(math.log(way.size[0] * size[1] / (way.size[1] * size[0]))) for way in ways if min(way.size) > 1}
    fitting = [way for way in skew if skew[way] < 0.05 + 1 / min(way.size)]
    if fitting:
        return min(fitting, key=skew.__getitem__)
    flat = [(size[0] // stride, size[1] // stride) for stride in (_STRIDES if leaf.dim() == 3 else (1,))]
    found = next((each for each in flat if math.prod(each) == shape[1] and leaf.dim() < 4), None)
    return found and MapSpec(0, shape[2:].numel(), rank=4, size=found, flat=True)


def _holds_numbers(leaf: Tensor, spec: MapSpec, seen: list[str]) -> bool:
    decided = bool(seen) and seen[-1] in _DECISIONS and spec.num_classes == 1 and not spec.flat
    return decided and (not leaf.is_floating_point() or leaf.equal(leaf.round()))


def _planes(numbers: Tensor) -> Tensor:
    return numbers if numbers.dim() == 3 else numbers.squeeze(1 if numbers.shape[1] == 1 else 3)


def _before_argmax(
    plain: MapSpec, model: nn.Module, inputs: tuple[Any, ...], size: Size, seen: list[str], training: bool
) -> MapSpec:
    inputs = tuple(x[:1] for x in inputs) if plain.singly else inputs
    with trying(model, training), Calls(_DECISIONS) as calls:
        numbers = _planes(tree_leaves(model(*inputs))[plain.output])
    last = calls.last_inputs[-1]
    laid_out = _laid_out(last if last.dim() == 4 else last[None], size)
    endings = [cut for cut in KINDS if tuple(seen[-1 - len(cut) : -1]) == cut] if laid_out else []
    for cut in (*endings, ()) if laid_out and laid_out.num_classes > 1 else ():
        assert laid_out is not None
        spec = replace(laid_out, output=plain.output, outputs=plain.outputs, singly=plain.singly)
        spec = replace(spec, decides=True, final_activation=cut, period=len(seen))
        with trying(model, training):
            own = spec.logits(model, *inputs).argmax(-1)
        if (F.interpolate(own[:, None].float(), numbers.shape[1:])[:, 0] == numbers).float().mean() > 0.9:
            return spec
    raise JitkitError(
        f"{name_of(model)} returns class numbers that do not follow from its last argmax, so it has no scores to "
        "train or to measure by. If another output holds them, name it with --output-index."
    )


def _with_ending(
    plain: MapSpec, model: nn.Module, inputs: tuple[Any, ...], scores: Tensor, seen: list[str], training: bool
) -> MapSpec:
    for cut, kind in KINDS.items():
        if tuple(seen[-len(cut) :]) == cut:
            spec = replace(plain, kind=kind, final_activation=cut, period=len(seen))
            with trying(model, training):
                result = spec.logits(model, *inputs)
            for name in cut:
                result = ENDINGS[name](result, -1)
            # A resize after the ending makes the two differ at edges.
            if (result - scores).abs().mean() <= 0.25 * scores.std() + 1e-4:
                return spec
    sums_to_one = scores.shape[-1] > 1 and (scores >= 0).all() and ((scores.sum(-1) - 1).abs() < 2e-3).all()
    return replace(plain, kind="softmax") if sums_to_one else plain
