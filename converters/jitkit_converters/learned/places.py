"""Tensors that are used as weights are, and yet were not learned. Each format describes its code as `Step`s."""

import enum
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from torch import Tensor

from jitkit_converters.errors import listed, printable
from jitkit_converters.learned.patterns import (
    formula_of,
    has_random_signs,
    holds_bins,
    is_diagonal,
    is_meshgrid,
    is_regular,
    is_typed_in,
)
from jitkit_converters.protocol import Finding

K = TypeVar("K", bound=Hashable)

_LEARNED_NAME = re.compile(
    r"(^|[./])(weight|bias|gamma|beta)(_?\d+|:0)?$|_emb(ed(ding)?)?s?$|pos\w*_emb|token|layer_scale|logit_scale"
)
_FIXED_NAME = re.compile(r"(^|[._])(?<!log_)(std|mean|anchors?|priors?|strides?|grid|action)(_[a-z]+)?$")
_LITERAL_NAME = re.compile(r"Constant(_\d+)?_output_0$|^val_\d+$")
_INPUT, _OUTPUT = "normalization of the input", "scaling of the output"
_MOST_NAMES = 64
_GRID, _RAMP = "a grid, strides or prior boxes", "a ramp"


class Kind(enum.Enum):
    LAYER = enum.auto()
    """A contraction, which is a layer if a stored tensor is among its operands."""
    OPAQUE = enum.auto()
    """Learned, though its weights are not in sight: they are packed, or in the body of a loop."""
    LOOKUP = enum.auto()
    NORM = enum.auto()
    SCALE = enum.auto()
    DIVIDE = enum.auto()
    SHIFT = enum.auto()
    JOIN = enum.auto()
    SQUASH = enum.auto()
    """Tanh, sigmoid, softmax, exp, a clamp: what makes a layer's result an action, a size or a probability."""
    RECIPROCAL = enum.auto()
    VIEW = enum.auto()
    OTHER = enum.auto()


class _After(enum.Enum):
    """What last happened to an activation, views and arithmetic with single numbers aside."""

    LAYER = enum.auto()
    BIAS = enum.auto()
    NORM = enum.auto()
    GAIN = enum.auto()
    FIXED = enum.auto()
    SQUASH = enum.auto()
    RECIPROCAL = enum.auto()
    OTHER = enum.auto()


@dataclass(frozen=True)
class Step:
    kind: Kind
    inputs: tuple[Hashable, ...]
    outputs: tuple[Hashable, ...]
    grouped: bool = False
    """Whether it is a convolution in groups."""


def fixed_tensors(
    steps: Sequence[Step], inputs: Collection[Hashable], varying: Collection[Hashable], tensors: Mapping[K, Tensor]
) -> dict[K, str]:
    """Those of `tensors` that should not train, each with what it seems to be. A key that is a string is a name.

    `steps` are in the order of the code, and `varying` are the values that depend on the elements of `inputs`.
    """
    found = _Analysis(steps, inputs, varying, dict(tensors.items())).fixed()
    return {key: found[key] for key in tensors if key in found}


def fixed_finding(fixed: Mapping[str, str]) -> Iterator[Finding]:
    groups = defaultdict(list)
    for name, reason in fixed.items():
        groups[reason].append(printable(name))
    if groups:
        listing = "; ".join(f"{listed(names, _MOST_NAMES)} ({reason})" for reason, names in groups.items())
        yield Finding("held_fixed", f"These stay fixed in training: {listing}. --unfreeze trains them all the same.")


def left_out_finding(names: Sequence[str]) -> Iterator[Finding]:
    if names:
        shown = listed([printable(name) for name in names], _MOST_NAMES)
        yield Finding("constants_left_out", f"These floats are taken for constants, and are no parameters: {shown}.")


class _Analysis:
    def __init__(
        self,
        steps: Sequence[Step],
        inputs: Collection[Hashable],
        varying: Collection[Hashable],
        tensors: Mapping[Hashable, Tensor],
    ) -> None:
        self._tensors, self._varying = tensors, varying
        self._formulas = {key: formula for key, tensor in tensors.items() if (formula := formula_of(tensor))}
        self._origins: dict[Hashable, list[Hashable]] = {key: [key] for key in tensors}
        self._steps: list[Step] = []
        self._readers: dict[Hashable, list[Step]] = defaultdict(list)
        for step in steps:
            if any(value in varying for value in step.inputs):
                if step.kind is Kind.LAYER and not self._stored(step) and any(x not in varying for x in step.inputs):
                    step = replace(step, kind=Kind.OPAQUE)
                self._steps.append(step)
                for value in step.inputs:
                    self._readers[value].append(step)
            elif stored := self._stored(step):
                self._origins |= {value: stored for value in step.outputs if value not in tensors}
        self._before_layers: set[Hashable] = set()
        for step in reversed(self._steps):
            if self._is_surely_learned(step) or not self._before_layers.isdisjoint(step.outputs):
                self._before_layers.update(step.inputs)
        self._raw = set(inputs)
        """The values that no learned layer has had a part in."""
        self._after: dict[Hashable, _After] = {}
        self._held: dict[Hashable, str] = {}

    def fixed(self) -> dict[Hashable, str]:
        learned = set[Hashable]()
        for step in self._steps:
            active, stored = [value for value in step.inputs if value in self._varying], self._stored(step)
            raw, before = self._raw.issuperset(active), self._state_of(active, step)
            last = self._before_layers.isdisjoint(step.outputs)
            reason = self._judge(step, stored, before, raw, last) if stored else None
            if reason:
                self._held |= dict.fromkeys(stored, reason)
            else:
                learned.update(stored)
            trains = not reason and any(key not in self._formulas for key in stored)
            is_layer = step.kind is Kind.OPAQUE or (trains and step.kind in (Kind.LAYER, Kind.LOOKUP, Kind.NORM))
            if raw and not is_layer:
                self._raw.update(step.outputs)
            self._after |= dict.fromkeys(step.outputs, self._state_after(step, active, stored, before, trains))
        return {key: reason for key, reason in self._held.items() if key not in learned} | self._formulas

    def _stored(self, step: Step) -> list[Hashable]:
        return list(dict.fromkeys(key for value in step.inputs for key in self._origins.get(value, ())))

    def _main(self, stored: list[Hashable]) -> Hashable:
        return max(stored, key=lambda key: (self._tensors[key].numel(), self._tensors[key].ndim))

    def _is_surely_learned(self, step: Step) -> bool:
        if step.kind not in (Kind.LAYER, Kind.NORM) or not (stored := self._stored(step)):
            return step.kind is Kind.OPAQUE
        tensor = self._tensors[main := self._main(stored)]
        is_simple = step.kind is Kind.LAYER and (holds_bins(tensor) or is_diagonal(tensor, step.grouped))
        return main not in self._formulas and not is_simple

    def _state_of(self, active: list[Hashable], step: Step) -> _After:
        states = {self._after.get(value, _After.OTHER) for value in active}
        if step.kind in (Kind.JOIN, Kind.VIEW) and _After.SQUASH in states:
            return _After.SQUASH
        return states.pop() if len(states) == 1 else _After.OTHER

    def _state_after(
        self, step: Step, active: list[Hashable], stored: list[Hashable], before: _After, trains: bool
    ) -> _After:
        kind = step.kind
        if kind in (Kind.SQUASH, Kind.RECIPROCAL, Kind.NORM):
            return _After.BIAS if kind is Kind.NORM and trains else _After[kind.name]
        if kind is Kind.OPAQUE or (kind is Kind.LAYER and trains):
            return _After.BIAS if len(stored) > 1 else _After.LAYER
        if kind in (Kind.VIEW, Kind.JOIN):
            return before
        if kind is Kind.OTHER or (kind in (Kind.LAYER, Kind.LOOKUP) and (trains or not stored)):
            return _After.OTHER
        if len(active) > 1:
            divides = kind is Kind.DIVIDE or any(self._after.get(value) is _After.RECIPROCAL for value in active)
            return _After.NORM if divides else _After.OTHER
        if not stored:
            return before
        return _After.FIXED if not trains else _After.BIAS if kind is Kind.SHIFT else _After.GAIN

    def _judge(self, step: Step, stored: list[Hashable], before: _After, raw: bool, last: bool) -> str | None:
        """Why the tensors of a step are fixed. It is `raw` before the first learned layer, `last` after the last."""
        tensor = self._tensors[main := self._main(stored)]
        if step.kind in (Kind.LAYER, Kind.SCALE) and before is _After.SQUASH and holds_bins(tensor):
            return _RAMP
        if step.kind is Kind.LAYER:
            if raw != last and is_diagonal(tensor, step.grouped) and (raw or (tensor.ndim > 2 and len(tensor) <= 4)):
                return _INPUT if raw else _OUTPUT
            return self._formulas.get(main)
        if step.kind is Kind.NORM:
            is_absent = all(_LITERAL_NAME.search(str(key)) and _is_neutral(self._tensors[key]) for key in stored)
            return "the ones and zeros of a norm that has no weights" if is_absent else None
        if step.kind is Kind.LOOKUP:
            return _GRID if last and not raw and is_regular(tensor) else None
        if step.kind is Kind.OPAQUE or any(_LEARNED_NAME.search(str(key)) for key in stored):
            return None
        if (_holds_boxes(tensor) and is_regular(tensor)) or is_meshgrid(tensor):
            return _GRID
        if last and self._held.get(main) == _INPUT and not _is_neutral(tensor):
            return _INPUT
        if before is _After.NORM or (step.kind is Kind.SHIFT and before in (_After.LAYER, _After.GAIN)):
            return None
        if last != raw and is_regular(tensor):
            return _INPUT if raw and step.kind is not Kind.JOIN else _GRID
        if step.kind not in (Kind.SCALE, Kind.SHIFT, Kind.DIVIDE) or raw == last:
            return None
        if step.kind is Kind.SCALE and all(has_random_signs(self._tensors[key]) for key in stored):
            return None
        if raw:
            return None if self._embeds_positions(step, tensor, before) else _INPUT
        decodes = before in (_After.SQUASH, _After.FIXED) or _FIXED_NAME.search(str(main))
        is_configured = before is _After.BIAS and is_typed_in(tensor)
        return _OUTPUT if decodes or is_configured or self._undoes_normalization(step, tensor, before) else None

    def _embeds_positions(self, step: Step, tensor: Tensor, before: _After) -> bool:
        if step.kind is not Kind.SHIFT or before is _After.FIXED or self._is_followed_by(step, Kind.SCALE, Kind.DIVIDE):
            return False
        return tensor.squeeze().ndim > 1 and (tensor.is_complex() or bool(tensor.min() <= 0 <= tensor.max()))

    def _undoes_normalization(self, step: Step, tensor: Tensor, before: _After) -> bool:
        """A layer that has its bias needs no second one, so a positive scale and a shift after it are the targets'."""
        if step.kind is not Kind.SCALE or tensor.is_complex() or tensor.min() <= 0 or _is_neutral(tensor):
            return False
        return (before is _After.BIAS or _holds_boxes(tensor)) and self._is_followed_by(step, Kind.SHIFT)

    def _is_followed_by(self, step: Step, *kinds: Kind) -> bool:
        return any(after.kind in kinds and self._stored(after) for y in step.outputs for after in self._readers[y])


def _is_neutral(tensor: Tensor) -> bool:
    return bool((tensor == 1).all() or not tensor.any())


def _holds_boxes(tensor: Tensor) -> bool:
    return tensor.ndim > 1 and tensor.shape[-1] in (2, 4) and tensor.shape[-2] >= 16
